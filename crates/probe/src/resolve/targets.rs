//! The target for a place before any captures, and the scope in which those are compiled.

use callscope_dwarf::{Body, Language, Subprogram};
use callscope_lines::Point;
use callscope_model::{
    BinaryOp, Call, Capture, Expr, FileAddress, Function, Layout, Place, Provider, Space, Target,
};
use callscope_names::source_name;
use callscope_values::{Conventions, Options, Parameter, library_call, library_pointees};

use super::merged;
use super::object::Object;
use super::selector::Callee;
use super::thunk::Thunk;
use crate::VarKind;
use crate::capture::Variable;
use crate::source::Spot;
use crate::source::{self, DwarfScope};

pub(super) type Placed<'a> = (Target, DwarfScope<'a>);

pub(super) struct Builder<'a> {
    pub object: &'a Object,
    pub conventions: Conventions<'a>,
    options: Options,
}

impl<'a> Builder<'a> {
    /// Loads the object's debug info.
    pub fn new(object: &'a Object, options: Options) -> Builder<'a> {
        let options = Options { architecture: object.elf.architecture(), ..options };
        Builder {
            object,
            conventions: Conventions::new(object.code(), object.dwarf(), options),
            options,
        }
    }

    pub fn call(&self, callee: &Callee) -> Placed<'a> {
        let own = merged::subprogram(self.object, callee);
        let thunk = callee.symbol.as_ref().and_then(|symbol| Thunk::of(&self.object.elf, symbol));
        let (values, subprogram) = match thunk {
            Some(thunk)
                if thunk.holds_copy(self.object)
                    && let Some(method) = self.object.subprogram(thunk.method.address) =>
            {
                let adjust = |this| thunk.adjust(this);
                (self.conventions.call_of_copy(callee.entry, &method, &adjust), Some(method))
            }
            _ => (self.conventions.call(callee.entry, own.as_ref()), own.clone()),
        };
        let mut known = None;
        if self.has_known_prototype(callee, subprogram.as_ref()) {
            known = library_call(callee.symbol_name(), &self.options);
        }
        let is_library_function = known.is_some();
        let (mut capture, exit) = known.unwrap_or((values.at_entry, values.at_exit));
        capture.plan.condition = self.not_from_head(callee);
        let target = Target {
            function: Function {
                file: subprogram.as_ref().and_then(|it| it.file.clone()),
                line: subprogram.as_ref().and_then(|it| it.line),
                ..self.function(&callee.name, exit)
            },
            place: Place::Call(Call {
                entry: values.entry,
                ranges: own.as_ref().map(|it| it.ranges.clone()).unwrap_or_default(),
                compiled: subprogram.as_ref().is_some_and(|it| it.language != Language::Assembly),
                exit_layout: values.exit_layout,
            }),
            trigger: false,
            capture,
            layout: values.layout,
        };
        let variable =
            |kind| move |Parameter { name, ty, location }| Variable { name, ty, location, kind };
        let parameters = values.parameters.into_iter().map(variable(VarKind::Parameter)).collect();
        let scope = match subprogram {
            Some(subprogram) => self.scope(&Point::entry(&Body::of(subprogram))),
            None => self.bare_scope(callee.entry),
        };
        let result = values.result.map(variable(VarKind::Result));
        let results = values.several_results.into_iter().map(variable(VarKind::Result)).collect();
        let mut scope = scope.of_call(parameters, result).with_several_results(results);
        if is_library_function {
            scope = scope.of_library_function(library_pointees(callee.symbol_name()));
        }
        (target, scope)
    }

    /// Only a system library's exports are sure to be the standard functions of those names. Those
    /// of libc read the same with its debug info as without.
    pub fn has_known_prototype(&self, callee: &Callee, subprogram: Option<&Subprogram>) -> bool {
        let is_described = subprogram.is_some_and(|it| it.typed);
        callee.symbol.as_ref().is_some_and(|symbol| symbol.exported)
            && self.object.is_system_library()
            && (!is_described || self.object.is_runtime_library())
    }

    /// A call of a part is a call of its function only where the head was inlined: the head's own
    /// probe has seen the others.
    fn not_from_head(&self, part: &Callee) -> Option<Expr> {
        let elf = &self.object.elf;
        let heads = elf.symbols_named(part.head()?).filter(|symbol| symbol.is_code());
        let is_elsewhere = |symbol: &callscope_elf::Symbol| {
            let caller = Expr::ReturnAddress;
            let offset = Expr::binary(BinaryOp::Sub, caller, Expr::Address(symbol.address + 1));
            Expr::binary(BinaryOp::LeUnsigned, Expr::Const(symbol.size), offset)
        };
        heads.map(is_elsewhere).reduce(|a, b| Expr::binary(BinaryOp::And, a, b))
    }

    pub fn spot(&self, spot: &Spot) -> Placed<'a> {
        let (mut target, scope) = match spot {
            Spot::Described(point) | Spot::InlinedCall(point) => {
                (source::hit(point, self.object.name(), Space::User), self.scope(point))
            }
            Spot::Bare(address) => {
                let place =
                    Place::Point { address: *address, file: None, line: None, inlined: false };
                (
                    self.plain(self.function("", Capture::default()), place),
                    self.bare_scope(*address),
                )
            }
        };
        if !spot.is_inlined()
            && let Some(entry) = self.object.entry_of(spot.address())
        {
            target.function.name = self.object.function_name(entry).into();
        }
        if let Spot::InlinedCall(_) = spot {
            source::mark_inlined(&mut target, &scope);
        }
        target.layout = self.conventions.point_layout(&mut target.capture.plan, spot.address());
        (target, scope)
    }

    pub fn import(&self, symbol: &str) -> Target {
        let (capture, exit) = library_call(symbol, &self.options).unwrap_or_default();
        let place = Place::Import { symbol: symbol.into() };
        Target { capture, ..self.plain(self.function(&source_name(symbol), exit), place) }
    }

    fn plain(&self, function: Function, place: Place) -> Target {
        Target {
            function,
            place,
            trigger: false,
            capture: Capture::default(),
            layout: Layout::default(),
        }
    }

    fn function(&self, name: &str, exit: Capture) -> Function {
        let object = self.object.name().clone();
        Function {
            name: name.into(),
            object,
            provider: Provider::User,
            space: Space::User,
            file: None,
            line: None,
            exit,
        }
    }

    fn scope(&self, point: &Point) -> DwarfScope<'a> {
        match self.object.lines() {
            Some(lines) => {
                DwarfScope::at_point(lines, point, self.options).with_errno(&self.object.errno)
            }
            None => self.bare_scope(point.address),
        }
    }

    fn bare_scope(&self, address: FileAddress) -> DwarfScope<'a> {
        DwarfScope::bare(&self.object.elf, &self.object.cfi, address, self.options)
            .with_errno(&self.object.errno)
    }
}
