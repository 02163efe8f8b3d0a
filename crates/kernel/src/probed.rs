//! A place as it is before the user's captures: its target, and what can be named there.

use std::sync::Arc;

use callscope_dwarf::Body;
use callscope_lines::Point;
use callscope_model::{
    BinaryOp, Call, Capture, Expr, FileAddress, Layout, Place, Space, Target, Type, TypeId,
    TypeSource,
};
use callscope_probe::VarKind;
use callscope_probe::capture::{Scope, Variable};
use callscope_probe::source::{self, DwarfScope};
use callscope_values::{self as values, Conventions, Parameter};

use crate::declared::Declared;
use crate::event::Event;
use crate::image::Image;
use crate::places::{Kind, Match};
use crate::scope::{KernelScope, Known, OPTIONS, Plain, is_unhooked};
use crate::select::Found;
use crate::{Kernel, call};

/// Where the types of functions are sought. DWARF knows more, and takes far longer to read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Typing {
    DwarfFirst,
    BtfFirst,
    BtfOnly,
}

impl Typing {
    pub fn for_functions(count: usize) -> Typing {
        match count {
            ..=50 => Typing::DwarfFirst,
            51..=5000 => Typing::BtfFirst,
            _ => Typing::BtfOnly,
        }
    }
}

pub struct Probed<'a> {
    pub target: Target,
    pub scope: KernelScope<'a>,
    /// `None` for a syscall or a tracepoint.
    pub image: Option<&'a Image>,
    variadic: bool,
}

impl<'a> Probed<'a> {
    pub fn new(kernel: &'a Kernel, place: &Match<'a>, typing: Typing) -> Probed<'a> {
        let found = place.found;
        match &place.kind {
            Kind::Line(point) | Kind::Inlined(point) if let Ok(debug) = found.image.debug() => {
                let known = Known::Dwarf(DwarfScope::at_point(&debug.lines, point, OPTIONS).into());
                let scope = KernelScope { kernel, known };
                let mut target = source::hit(point, &found.image.name, Space::Kernel);
                if let Kind::Inlined(_) = place.kind {
                    source::mark_inlined(&mut target, &scope);
                }
                if let Place::Point { address, .. } = &mut target.place {
                    *address += debug.bias;
                }
                Probed { target, scope, image: Some(found.image), variadic: false }
            }
            &Kind::Instruction(address) => {
                let place = Place::Point {
                    address: FileAddress(address),
                    file: None,
                    line: None,
                    inlined: false,
                };
                let types = found.image.btf().map(|btf| btf.clone() as _);
                let known =
                    Known::Plain(Plain { types, address: Some(address), ..Plain::default() });
                let scope = KernelScope { kernel, known };
                Probed {
                    target: bare_target(found, place),
                    scope,
                    image: Some(found.image),
                    variadic: false,
                }
            }
            _ => Probed::call(kernel, found, typing),
        }
    }

    pub fn call(kernel: &'a Kernel, found: Found<'a>, typing: Typing) -> Probed<'a> {
        let ranges = vec![FileAddress(found.code.range.start)..FileAddress(found.code.range.end)];
        let call = Call {
            entry: FileAddress(found.address()),
            ranges,
            compiled: true,
            exit_layout: Layout::default(),
        };
        let plain = Plain { address: Some(found.address()), is_entry: true, ..Plain::default() };
        let mut probed = Probed {
            target: bare_target(found, Place::Call(call)),
            scope: KernelScope { kernel, known: Known::Plain(plain) },
            image: Some(found.image),
            variadic: false,
        };
        // A module that is built against a distribution's headers gets no BTF.
        let has_only_dwarf = found.image.origin.build().is_some() && found.image.btf().is_none();
        let typed = match typing {
            _ if has_only_dwarf => probed.type_by_dwarf(found),
            Typing::DwarfFirst => probed.type_by_dwarf(found).or_else(|| probed.type_by_btf(found)),
            Typing::BtfFirst => probed.type_by_btf(found).or_else(|| probed.type_by_dwarf(found)),
            Typing::BtfOnly => probed.type_by_btf(found),
        };
        if typed.is_some() {
            (probed.target.capture, probed.target.function.exit) = call::captures(&probed.scope);
        }
        probed.target.capture.plan.condition = not_from_head(found);
        probed
    }

    /// `with_types` is whether the scope will be used, for which BTF has to be read.
    pub fn event(kernel: &'a Kernel, event: &dyn Event, with_types: bool) -> Probed<'a> {
        let mut plain = Plain::default();
        if with_types {
            let mut types = Declared::new(kernel.vmlinux_btf());
            plain.variables = event.variables(&mut types);
            plain.result = plain.variables.pop_if(|last| last.kind == VarKind::Result);
            plain.types = Some(Arc::new(types));
            plain.constants = event.constants();
        }
        let scope = KernelScope { kernel, known: Known::Plain(plain) };
        Probed { target: event.target(), scope, image: None, variadic: false }
    }

    fn type_by_btf(&mut self, found: Found<'a>) -> Option<()> {
        let prototype = found.image.prototype(found.code)?;
        let types: Arc<dyn TypeSource> = found.image.btf()?.clone();
        let ids: Vec<_> = prototype.parameters.iter().map(|(_, ty)| *ty).collect();
        let locations = values::locate(found.image.architecture(), &*types, &ids, prototype.result);
        let located = prototype.parameters.into_iter().zip(locations.parameters);
        let kind = VarKind::Parameter;
        let name = "$retval".into();
        let ty = prototype.result;
        let location = locations.result;
        let is_void = *values::strip(&*types, ty) == Type::Void;
        self.variadic = prototype.variadic;
        self.scope.known = Known::Plain(Plain {
            types: Some(types),
            variables: located
                .map(|((name, ty), location)| Variable { name, ty, location, kind })
                .collect(),
            result: (!is_void).then_some(Variable { name, ty, location, kind: VarKind::Result }),
            address: Some(found.address()),
            is_entry: true,
            constants: Vec::new(),
        });
        Some(())
    }

    fn type_by_dwarf(&mut self, found: Found<'a>) -> Option<()> {
        let function = found.subprogram().filter(|function| function.typed)?;
        let debug = found.image.debug().ok()?;
        let conventions = Conventions::new(debug.lines.code(), Some(debug.dwarf()), OPTIONS);
        let call = conventions.call(function.entry, Some(&function));
        let variable =
            |kind| move |Parameter { name, ty, location }| Variable { name, ty, location, kind };
        let parameters = call.parameters.into_iter().map(variable(VarKind::Parameter)).collect();
        (self.target.function.file, self.target.function.line) =
            (function.file.clone(), function.line);
        self.variadic = function.variadic;
        let scope = DwarfScope::at_point(&debug.lines, &Point::entry(&Body::of(function)), OPTIONS);
        let scope = scope.of_call(parameters, call.result.map(variable(VarKind::Result)));
        self.scope.known = Known::Dwarf(scope.into());
        Some(())
    }

    /// The declaration of a called function, if its types are known.
    pub fn signature(&self) -> Option<String> {
        let parameters = call::parameters(&self.scope).map(|p| (&*p.name, p.ty));
        let result = self.scope.result().map_or(TypeId::VOID, |result| result.ty);
        let types = self.scope.types()?;
        let name = &self.target.function.name;
        let text =
            || values::signature(types, name, &Vec::from_iter(parameters), result, self.variadic);
        matches!(self.target.place, Place::Call(_)).then(text)
    }
}

fn bare_target(found: Found<'_>, place: Place) -> Target {
    let capture = Capture::default();
    let layout = Layout::default();
    Target { function: found.function(), place, trigger: false, capture, layout }
}

/// A `.part` counts as a call only from callers that inlined its head, for the head's own probe has
/// seen the others. If the head jumps to it, that probe has already replaced the return address.
fn not_from_head(part: Found<'_>) -> Option<Expr> {
    let head = &part.head()?.range;
    let caller = || Expr::ReturnAddress;
    let offset = Expr::binary(BinaryOp::Sub, caller(), Expr::Const(head.start));
    let elsewhere = Expr::binary(BinaryOp::LtUnsigned, Expr::Const(head.end - head.start), offset);
    Some(Expr::binary(BinaryOp::And, elsewhere, is_unhooked(part.image, &caller())))
}
