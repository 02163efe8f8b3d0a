//! What a call of a kernel function captures.

use callscope_model::{
    BinaryOp, Call, Capture, Expr, Field, Layout, Place, Plan, Read, Reg, Shape, Target,
    TypeSource, UnaryOp,
};
use callscope_probe::VarKind;
use callscope_probe::capture::Variable;
use callscope_values::{self as values, Options, sysv};

use crate::fields::{BUFFER_LIMIT, whole};
use crate::select::Found;

pub const OPTIONS: Options = Options { vector_registers: false, kernel: true, string_limit: 256 };

/// A function's parameters as they are at its entry, and its result.
pub struct Signature<'a> {
    pub types: &'a dyn TypeSource,
    pub parameters: Vec<Variable>,
    pub result: Variable,
    pub variadic: bool,
}

impl<'a> Signature<'a> {
    /// `None` unless BTF surely describes this very function.
    pub fn from_btf(found: Found<'a>) -> Option<Signature<'a>> {
        let prototype = found.image.prototype(found.code)?;
        let types: &dyn TypeSource = &**found.image.btf()?;
        let ids: Vec<_> = prototype.parameters.iter().map(|(_, ty)| *ty).collect();
        let at = sysv::locate(types, &ids, prototype.result);
        let located = prototype.parameters.into_iter().zip(at.parameters);
        let kind = VarKind::Parameter;
        Some(Signature {
            types,
            parameters: located
                .map(|((name, ty), location)| Variable { name, ty, location, kind })
                .collect(),
            result: Variable {
                name: "$retval".into(),
                ty: prototype.result,
                location: at.result,
                kind: VarKind::Result,
            },
            variadic: prototype.variadic,
        })
    }

    pub fn text(&self, name: &str) -> String {
        let parameters: Vec<_> = self.parameters.iter().map(|p| (&*p.name, p.ty)).collect();
        values::signature(self.types, name, &parameters, self.result.ty, self.variadic)
    }

    /// Every parameter at the entry, and the result at the exit.
    pub fn captures(&self) -> (Capture, Capture) {
        let (mut entry, mut exit) = (Capture::default(), Capture::default());
        for (index, Variable { name, ty, location, .. }) in self.parameters.iter().enumerate() {
            let plan = &mut entry.plan;
            let field = self.buffer(plan, index);
            let plain = || values::field(plan, self.types, name, *ty, location, &OPTIONS);
            entry.args.push(field.unwrap_or_else(plain));
        }
        let Variable { ty, location, .. } = &self.result;
        exit.value = values::result_field(&mut exit.plan, self.types, *ty, location, &OPTIONS);
        (entry, exit)
    }

    /// A `char *` that comes with its length is not a string: nothing need end it. If it is not
    /// `const` either, it is usually still to be filled, and only the pointer is shown.
    fn buffer(&self, plan: &mut Plan, index: usize) -> Option<Field> {
        let [pointer, length] = self.parameters[index..].first_chunk()?;
        let is_length =
            ["len", "count", "cnt", "size", "bytes"].iter().any(|end| length.name.ends_with(end));
        let is_buffer = ["buf", "page", "data"].iter().any(|word| pointer.name.contains(word));
        if !is_length || !is_buffer || values::shape_of(self.types, pointer.ty) != Shape::CString {
            return None;
        }
        let Shape::Int { size, .. } = values::shape_of(self.types, length.ty) else { return None };
        if !values::type_name(self.types, pointer.ty).starts_with("const ") {
            let (name, location) = (&pointer.name, &pointer.location);
            return Some(values::shaped_field(plan, name, Shape::Pointer, 8, location, &OPTIONS));
        }
        let address = values::word_at(&pointer.location, 0, 8)?;
        let word = values::word_at(&length.location, 0, size)?;
        let length =
            if size < 8 { Expr::Unary(UnaryOp::ZeroExtend(size), word.into()) } else { word };
        let read = Read::Bytes { address, length, limit: BUFFER_LIMIT };
        Some(whole(plan, &pointer.name, Shape::Buffer, read))
    }
}

/// The target for a call, with all the parameters and the result that `signature` knows.
pub fn target(found: Found<'_>, signature: Option<&Signature<'_>>) -> Target {
    let mut function = found.function();
    let (mut capture, exit) = signature.map(Signature::captures).unwrap_or_default();
    function.exit = exit;
    capture.plan.condition = not_from_head(found);
    let call = Call {
        entry: found.address(),
        ranges: vec![found.code.range.clone()],
        compiled: true,
        exit_layout: Layout::default(),
    };
    Target {
        function,
        place: Place::Call(call),
        trigger: false,
        capture,
        layout: Layout::default(),
    }
}

/// A `.part` counts as a call only from callers that inlined its head, for the head's own probe has
/// seen the others. If the head jumps to it, that probe has already replaced the return address.
fn not_from_head(part: Found<'_>) -> Option<Expr> {
    let head = &part.head()?.range;
    let caller = || Expr::Reg(Reg::Rsp).load(8);
    let offset = Expr::binary(BinaryOp::Sub, caller(), Expr::Const(head.start));
    let elsewhere = Expr::binary(BinaryOp::LtUnsigned, Expr::Const(head.end - head.start), offset);
    let Some(trampoline) = part.image.return_trampoline() else { return Some(elsewhere) };
    let untouched = Expr::binary(BinaryOp::Ne, caller(), Expr::Const(trampoline));
    Some(Expr::binary(BinaryOp::And, elsewhere, untouched))
}
