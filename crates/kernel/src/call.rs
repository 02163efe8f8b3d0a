//! What a call of a kernel function shows unless the user asks for more.

use callscope_model::{Capture, Expr, Field, Plan, Read, Shape, TypeSource, UnaryOp};
use callscope_probe::VarKind;
use callscope_probe::capture::{Scope, Variable};
use callscope_values as values;

use crate::scope::{KernelScope, OPTIONS};
use callscope_values::forms::fields::{BUFFER_LIMIT, whole};

pub fn parameters(scope: &dyn Scope) -> impl Iterator<Item = &Variable> {
    scope.variables().iter().filter(|variable| variable.kind == VarKind::Parameter)
}

/// Every parameter at the entry, and the result at the exit.
pub fn captures(scope: &KernelScope<'_>) -> (Capture, Capture) {
    let mut entry = Capture::default();
    let mut exit = Capture::default();
    let Some(types) = scope.types() else { return (entry, exit) };
    let mut parameters = parameters(scope).peekable();
    while let Some(parameter @ Variable { name, ty, location, .. }) = parameters.next() {
        let plan = &mut entry.plan;
        let field = parameters.peek().and_then(|next| buffer(plan, types, parameter, next));
        let mut field =
            field.unwrap_or_else(|| values::field(plan, types, name, *ty, location, &OPTIONS));
        scope.apply_notation(*ty, &mut field);
        entry.args.push(field);
    }
    if let Some(Variable { ty, location, .. }) = scope.result() {
        exit.value = values::result_field(&mut exit.plan, types, ty, &location, &OPTIONS);
    }
    (entry, exit)
}

/// A `char *` buffer that comes with its length is not a string: nothing need end it. If it is not
/// `const` either, it is usually still to be filled, and only the pointer is shown.
fn buffer(
    plan: &mut Plan,
    types: &dyn TypeSource,
    pointer: &Variable,
    length: &Variable,
) -> Option<Field> {
    let is_buffer = ["buf", "page", "data"].iter().any(|word| pointer.name.contains(word));
    let is_length =
        ["len", "count", "cnt", "size", "bytes"].iter().any(|end| length.name.ends_with(end));
    if !is_buffer || !is_length || values::shape_of(types, pointer.ty) != Shape::CString {
        return None;
    }
    let Shape::Int { size, .. } = values::shape_of(types, length.ty) else { return None };
    let Variable { name, ty, location, .. } = pointer;
    if !values::type_name(types, *ty).starts_with("const ") {
        return Some(values::shaped_field(plan, name, Shape::Pointer, 8, location, &OPTIONS));
    }
    let address = values::word_at(location, 0, 8)?;
    let word = values::word_at(&length.location, 0, size)?;
    let length = if size < 8 { Expr::Unary(UnaryOp::ZeroExtend(size), word.into()) } else { word };
    Some(whole(plan, name, Shape::Buffer, Read::Bytes { address, length, limit: BUFFER_LIMIT }))
}
