//! The Microsoft x64 ABI, which a function takes with `__attribute__((ms_abi))`.

use callscope_arch::x86_64;
use callscope_model::{Encoding, Expr, Location, Reg, Storage, Type, TypeId, TypeSource};

use crate::abi::{Locations, UNCERTAIN, in_memory, register, unavailable};
use crate::types::{size_of, strip};

const INTEGERS: [Reg; 4] = [x86_64::RCX, x86_64::RDX, x86_64::R8, x86_64::R9];

/// Each parameter takes one slot, and the first four slots are registers.
pub(super) fn locate(types: &dyn TypeSource, parameters: &[TypeId], result: TypeId) -> Locations {
    let fits = |ty| matches!(size_of(types, ty), Some(1 | 2 | 4 | 8));
    let is_float =
        |ty| matches!(*strip(types, ty), Type::Base { encoding: Encoding::Float, size: 4 | 8, .. });
    let (result, first_slot) = match *strip(types, result) {
        _ if is_float(result) => (Location::Whole(Storage::Vector(0)), 0),
        _ if fits(result) => (Location::Whole(register(x86_64::RAX)), 0),
        Type::Aggregate(_) => (in_memory(Expr::Reg(x86_64::RAX)), 1),
        _ => (unavailable(UNCERTAIN), 0),
    };
    let locate = |(&ty, slot): (&TypeId, usize)| {
        let on_stack = x86_64::REGISTERS.stack_argument(8 * slot as u64);
        match INTEGERS.get(slot) {
            Some(_) if is_float(ty) => Location::Whole(Storage::Vector(slot as u8)),
            Some(integer) if fits(ty) => Location::Whole(register(*integer)),
            Some(pointer) => in_memory(Expr::Reg(*pointer)),
            None if fits(ty) => in_memory(on_stack),
            None => in_memory(on_stack.load(8)),
        }
    };
    Locations { parameters: parameters.iter().zip(first_slot..).map(locate).collect(), result }
}
