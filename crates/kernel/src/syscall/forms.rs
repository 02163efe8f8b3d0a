//! Gives each of a system call's parameters its form.

use callscope_model::{Capture, Expr, Shape, UnaryOp};
use callscope_values::forms::{self, fields::words};

use super::Parameter;
use crate::declared::integer;

/// Adds the parameter at `index` to the entry, and also to the exit if the call fills it in.
pub(super) fn show(
    parameters: &[Parameter],
    index: usize,
    entry: &mut Capture,
    exit: &mut Capture,
) {
    let parameter = &parameters[index];
    let name = parameter.name();
    let value = Expr::Argument(index as u8);
    // Every length follows the pointer that it belongs to.
    let length = || match integer(parameters[index + 1].type_name()) {
        Some((4, _)) => {
            Expr::Unary(UnaryOp::ZeroExtend(4), Box::new(Expr::Argument(index as u8 + 1)))
        }
        _ => Expr::Argument(index as u8 + 1),
    };
    let form = parameter.form.or((parameter.type_name() == "const char *").then_some("string"));
    let plan = &mut entry.plan;
    let followed = form.and_then(|form| forms::input(plan, name, form, &value, length));
    let plain = || words(plan, name, scalar(parameter.type_name(), form), [value.clone()]);
    entry.args.push(followed.unwrap_or_else(plain));
    if let Some(form) = form.and_then(|form| form.strip_prefix("output")) {
        exit.args.push(forms::output(&mut exit.plan, name, form, value, Expr::Result(0), length));
    }
}

/// The shape of a value that is all in its register.
pub(super) fn scalar(type_name: &str, form: Option<&str>) -> Shape {
    let Some((size, signed)) = integer(type_name) else { return Shape::Pointer };
    match form {
        None => Shape::Int { size, signed },
        Some("address") => Shape::Pointer,
        Some("hex") => Shape::Hex { size },
        Some("octal") => Shape::Octal { size },
        Some(set) => {
            forms::constants_shape(set, size, signed).expect("the table names only known sets")
        }
    }
}
