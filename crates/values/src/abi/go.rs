//! Go's register ABI, as `src/cmd/compile/abi-internal.md` in the Go tree specifies it.

use callscope_arch::Registers;
use callscope_model::{Encoding, Expr, Location, Storage, Type, TypeId, TypeSource};

use super::{in_memory, register};
use crate::types::{MAX_DEPTH, align_of, element_count, size_of, strip};

/// On every processor, the word at the stack pointer is for a return address.
const RETURN_ADDRESS: i64 = 8;

/// Assigns places to parameters, and then to results.
#[derive(Clone)]
pub(crate) struct Assigner {
    registers: &'static Registers,
    integers: usize,
    floats: u8,
    stack: u64,
    /// The space that the caller sets aside for spilling the parameters in registers.
    spill: u64,
    in_results: bool,
}

impl Assigner {
    pub(crate) fn new(registers: &'static Registers) -> Assigner {
        Assigner { registers, integers: 0, floats: 0, stack: 0, spill: 0, in_results: false }
    }

    pub(crate) fn assign(&mut self, types: &dyn TypeSource, ty: TypeId) -> Option<Location> {
        let size = u64::from(u32::try_from(size_of(types, ty)?).ok()?);
        let reserve = |used: &mut u64| {
            let start = used.next_multiple_of(align_of(types, ty).min(8));
            *used = start + size;
            start
        };
        let mut attempt = self.clone();
        let mut pieces = Vec::new();
        if size == 0 || attempt.take(types, ty, 0, 0, &mut pieces).is_none() {
            let offset = RETURN_ADDRESS.wrapping_add_unsigned(reserve(&mut self.stack));
            return Some(in_memory(Expr::Reg(self.registers.stack_pointer).offset(offset)));
        }
        *self = attempt;
        if !self.in_results {
            reserve(&mut self.spill);
        }
        Some(Location::from_pieces(pieces))
    }

    /// Passes over a parameter of one word whose type is not known.
    pub(crate) fn skip_word(&mut self) {
        self.integers += 1;
        self.spill = self.spill.next_multiple_of(8) + 8;
    }

    /// Goes on from the registers that `location` starts with, passing over any before them.
    pub(crate) fn skip_to(&mut self, location: &Location) {
        let storages = super::storages(location);
        let position = |storage| {
            self.registers.go.integers.iter().position(|integer| register(*integer) == storage)
        };
        let vector =
            |storage| if let Storage::Vector(vector) = storage { Some(vector) } else { None };
        self.integers = storages.clone().cloned().find_map(position).unwrap_or(self.integers);
        self.floats = storages.cloned().find_map(vector).unwrap_or(self.floats);
    }

    pub(crate) fn start_results(&mut self) {
        self.integers = 0;
        self.floats = 0;
        self.in_results = true;
        self.stack = self.stack.next_multiple_of(8);
    }

    /// The size of the arguments' part of the caller's frame.
    pub(crate) fn frame_size(&self) -> u64 {
        self.stack.next_multiple_of(8) + self.spill.next_multiple_of(8)
    }

    /// Gives each word of a value a register. `None` if it has to go on the stack.
    fn take(
        &mut self,
        types: &dyn TypeSource,
        ty: TypeId,
        offset: u32,
        depth: usize,
        pieces: &mut Vec<(Storage, u32)>,
    ) -> Option<()> {
        if depth >= MAX_DEPTH {
            return None;
        }
        let size = u32::try_from(size_of(types, ty)?).ok()?;
        let (is_float, parts) = match &*strip(types, ty) {
            _ if size == 0 => return Some(()),
            Type::Aggregate(aggregate) => {
                return aggregate.members.iter().try_for_each(|member| {
                    let start = offset.checked_add(u32::try_from(member.bit_offset / 8).ok()?)?;
                    self.take(types, member.ty, start, depth + 1, pieces)
                });
            }
            Type::Array { element, counts, .. } if element_count(counts) == Some(1) => {
                return self.take(types, *element, offset, depth + 1, pieces);
            }
            _ if size > 16 => return None,
            Type::Array { .. } => return None,
            Type::Base { encoding: Encoding::Complex, .. } => (true, 2),
            Type::Base { encoding: Encoding::Float, .. } => (true, 1),
            _ => (false, 1),
        };
        let padding = offset
            .checked_sub(pieces.iter().try_fold(0u32, |end, (_, size)| end.checked_add(*size))?)?;
        if padding != 0 {
            pieces.push((Storage::Missing, padding));
        }
        for _ in 0..parts {
            let storage = if is_float {
                self.floats += 1;
                (self.floats <= self.registers.go.floats)
                    .then_some(Storage::Vector(self.floats - 1))?
            } else {
                self.integers += 1;
                register(*self.registers.go.integers.get(self.integers - 1)?)
            };
            pieces.push((storage, size / parts));
        }
        Some(())
    }
}
