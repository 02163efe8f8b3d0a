//! Marks as unavailable what a probe would read from a register that the kernel does not give it.

use callscope_model::{Capture, Expr, Piece, Place, Read, Reg, Source, Target};

use crate::arch;

/// Why a condition cannot be tested.
pub struct MissingRegister(pub &'static str);

const AT_FUNCTION: &str = "this kernel does not save that register for a function probe; \
                           a probe at FUNCTION+0 gets them all";
const AT_RETURN: &str = "this kernel does not save that register at a return";
const AT_TRACEPOINT: &str = "a tracepoint has no registers";

/// `whole_at_functions` is whether function probes get every register. Probes on instructions and
/// on syscalls always do.
pub fn withhold(target: &mut Target, whole_at_functions: bool) -> Result<(), MissingRegister> {
    match target.place {
        Place::Call(_) if !whole_at_functions => {
            withhold_in(&mut target.capture, arch::is_saved_at_entry, AT_FUNCTION)?;
            withhold_in(&mut target.function.exit, arch::is_saved_at_return, AT_RETURN)
        }
        Place::Tracepoint { .. } => withhold_in(&mut target.capture, |_| false, AT_TRACEPOINT),
        _ => Ok(()),
    }
}

fn withhold_in(
    capture: &mut Capture,
    is_saved: fn(Reg) -> bool,
    why: &'static str,
) -> Result<(), MissingRegister> {
    let is_missing =
        |part: &Expr| arch::REGISTERS.register_of(part).is_some_and(|it| !is_saved(it));
    let is_unsound = |expr: &Expr| expr.contains(&is_missing);
    let plan = &capture.plan;
    if !plan.expressions().any(is_unsound) {
        return Ok(());
    }
    let is_unsound_read = |index: usize| match &plan.reads[index] {
        Read::Word(address) | Read::Text { address, .. } => is_unsound(address),
        Read::Bytes { address, length, .. } => is_unsound(address) || is_unsound(length),
        _ => false,
    };
    if plan.condition.as_ref().is_some_and(is_unsound)
        || capture.keep_if.is_some_and(is_unsound_read)
    {
        return Err(MissingRegister(why));
    }
    for field in capture.args.iter_mut().chain(&mut capture.value) {
        let must_go = match &field.source {
            Source::Whole(read) => is_unsound_read(*read),
            Source::Pieces(pieces) => pieces
                .iter()
                .any(|piece| matches!(piece, Piece::Read { read, .. } if is_unsound_read(*read))),
            Source::Unavailable(_) => false,
        };
        if must_go {
            field.source = Source::Unavailable(why.into());
        }
    }
    Ok(())
}
