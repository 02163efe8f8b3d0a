//! Tells which locations depend on the stack frame of the probed function.

use callscope_arch::Registers;
use callscope_model::{BinaryOp, Expr, Location, Storage};

/// Whether a value is read from below the stack pointer or the frame pointer. Once an epilogue has
/// begun, that is where the function's own variables lie.
pub(crate) fn reads_own_frame(location: &Location, registers: &Registers) -> bool {
    let bases = [registers.stack_pointer, registers.frame_pointer].map(Expr::Reg);
    let is_slot = |address: &Expr| match address {
        Expr::Binary(BinaryOp::Add, base, by) => {
            bases.contains(base) && matches!(**by, Expr::Const(by) if by.cast_signed() < 0)
        }
        _ => false,
    };
    let loads_slot = |part: &Expr| matches!(part, Expr::Load(address, _) if is_slot(address));
    let reads = |storage: &Storage| match storage {
        Storage::Memory(address) => is_slot(address) || address.contains(&loads_slot),
        Storage::Value(value) => value.contains(&loads_slot),
        _ => false,
    };
    match location {
        Location::Whole(storage) => reads(storage),
        Location::Pieces(pieces) => pieces.iter().any(|(storage, _)| reads(storage)),
        Location::Unavailable(_) => false,
    }
}
