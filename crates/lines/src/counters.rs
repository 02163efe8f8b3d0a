//! What the expressions for a loop's counter say about its steps.

use callscope_model::{BinaryOp, Expr, Reg, interpret};

/// The most that a counter is taken to grow or shrink by in one iteration.
const LARGEST_STEP: u32 = 256;

/// No processor has more general registers.
const MOST_REGISTERS: u16 = 32;

/// Whether two values differ by a little when the registers hold round numbers that are far apart.
pub(crate) fn is_step(before: &Expr, after: &Expr) -> bool {
    sample(before, 1).zip(sample(after, 1)).is_some_and(|(before, after)| {
        (1..=LARGEST_STEP).contains(&(after.wrapping_sub(before) as i32).unsigned_abs())
    })
}

/// Whether the first is how LLVM computes a counter from one that has replaced it, and the second is
/// what it leaves for the next iteration.
pub(crate) fn is_first_step(before: &Expr, after: &Expr) -> bool {
    let is_shared = |part: &Expr| matches!(part, Expr::Reg(_)) && after.contains(&|it| it == part);
    divides(before) && !divides(after) && before.contains(&is_shared)
}

/// Whether the step from a counter's first value in a loop to its second is unlike the other steps.
pub(crate) fn begins_unevenly(values: &[Expr]) -> bool {
    let mut values = values.iter().filter_map(|value| Some((only_register(value)?, value)));
    let Some((register, first)) = values.next() else { return false };
    let later = values.filter(|(own, value)| *own == register && *value != first);
    let iterations: Vec<&Expr> = [first].into_iter().chain(later.map(|it| it.1).take(3)).collect();
    let step = |[from, to]: &[&Expr; 2]| {
        [1, 2].map(|round| Some(sample(to, round)?.wrapping_sub(sample(from, round)?) as u32))
    };
    let steps: Vec<_> = iterations.array_windows().map(step).collect();
    match steps[..] {
        // Two equal later steps show what the step is.
        [first, second, third] if second == third => first != second,
        // A pointer that is kept in a register may well go on by uneven steps.
        _ if sample(first, 1) == sample(register, 1) => false,
        [first, second, ..] => first != second,
        // A lone step is uneven if it depends on what the register holds.
        [[here, there]] => here != there,
        _ => false,
    }
}

/// The register to which a value adds a constant, if that is all that it does.
pub(crate) fn stepped_register(value: &Expr) -> Option<&Expr> {
    let register = only_register(value).filter(|_| !scales(value))?;
    is_step(register, value).then_some(register)
}

/// Whether a value is computed by multiplying or dividing.
pub(crate) fn scales(value: &Expr) -> bool {
    value.contains(&|part| matches!(part, Expr::Binary(BinaryOp::Mul | BinaryOp::DivSigned, ..)))
}

/// What a value would be if each register held its own multiple of a number that every likely step
/// of a loop divides. Each `round` has other multiples.
fn sample(value: &Expr, round: u64) -> Option<u64> {
    const ROUND_NUMBER: u64 = 256 * 9 * 5 * 7 * 11 * 13;
    let multiple = |number: u16| (Reg(number), (u64::from(number) + 1) * round * ROUND_NUMBER);
    let registers = (0..MOST_REGISTERS).map(multiple).collect();
    interpret::Machine { registers, ..interpret::Machine::default() }.evaluate(value)
}

/// Whether a value is computed by dividing, as LLVM does to undo the scaling of a counter.
pub(crate) fn divides(value: &Expr) -> bool {
    value.contains(&|part| matches!(part, Expr::Binary(BinaryOp::DivSigned, ..)))
}

/// The register that a value is computed from, if it needs nothing else.
fn only_register(value: &Expr) -> Option<&Expr> {
    fn first(value: &Expr) -> Option<&Expr> {
        matches!(value, Expr::Reg(_)).then_some(value).or_else(|| value.operands().find_map(first))
    }
    let register = first(value)?;
    let is_other = |part: &Expr| matches!(part, Expr::Reg(_) | Expr::Load(..)) && part != register;
    (!value.contains(&is_other)).then_some(register)
}
