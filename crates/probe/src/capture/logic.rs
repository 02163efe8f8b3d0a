//! Conditions built from conditions. Any word but zero is true.

use callscope_model::{BinaryOp, Expr, Plan};

use super::operand::fold;

pub(super) const TRUE: Expr = Expr::Const(1);
pub(super) const FALSE: Expr = Expr::Const(0);

/// Linux never maps the first page.
const NULL_PAGE_END: u64 = 4096;

/// `right` is evaluated only if `left` holds.
pub(super) fn and(left: Expr, right: Expr) -> Expr {
    if left == TRUE {
        right
    } else if right == TRUE {
        left
    } else {
        Expr::select(left, right, FALSE)
    }
}

/// `right` is evaluated only if `left` does not hold.
pub(super) fn or(left: Expr, right: Expr) -> Expr {
    Expr::select(left, TRUE, right)
}

pub(super) fn not(test: Expr) -> Expr {
    fold(BinaryOp::Eq, test, FALSE)
}

/// Makes a plan's condition demand `test` too.
pub(super) fn narrow(plan: &mut Plan, test: Option<Expr>) {
    plan.condition = plan.condition.take().into_iter().chain(test).reduce(and);
}

/// Whether any of the tests of several probes holds. `None` is a test that always does.
pub(super) fn any(tests: Vec<Option<Expr>>) -> Option<Expr> {
    let tests: Vec<Expr> = tests.into_iter().collect::<Option<_>>()?;
    Some(any_of(&tests))
}

/// The tests are halved, so that the depth of the expression grows slowly with their number.
fn any_of(tests: &[Expr]) -> Expr {
    match tests {
        [] => FALSE,
        [only] => only.clone(),
        [earlier @ .., last] => or(any_without_fault(earlier), last.clone()),
    }
}

fn any_without_fault(tests: &[Expr]) -> Expr {
    if let [only] = tests {
        return false_on_null(only.clone());
    }
    let (first, second) = tests.split_at(tests.len() / 2);
    or(any_without_fault(first), any_without_fault(second))
}

/// Makes a test false where it would follow a null pointer. A fault would fail the whole condition
/// of a site, which may also hold the tests of other probes.
pub(super) fn false_on_null(test: Expr) -> Expr {
    and(follows_no_null(&test), test)
}

fn follows_no_null(expr: &Expr) -> Expr {
    match expr {
        Expr::Load(address, _) | Expr::TextIs(address, _) => {
            let mapped = fold(BinaryOp::LeUnsigned, Expr::Const(NULL_PAGE_END), *address.clone());
            and(follows_no_null(address), mapped)
        }
        Expr::Select(parts) => {
            let [test, then, otherwise] = parts.each_ref().map(follows_no_null);
            if then == TRUE && otherwise == TRUE {
                return test;
            }
            and(test, Expr::select(parts[0].clone(), then, otherwise))
        }
        _ => expr.operands().map(follows_no_null).fold(TRUE, and),
    }
}
