//! Evidence that a register really carries a value into or out of an optimised function.
//!
//! An optimiser drops parameters that the function does not use, and results that no caller uses.
//! It reads no register that holds nothing, so a read is proof. A write is only a hint, because a
//! volatile load or inline assembly leaves values that nothing uses.

use std::ops::Range;
use std::sync::OnceLock;

use callscope_model::FileAddress;

use crate::callers::Callers;
use crate::instruction::{Carrier, Class, Control, Instruction};
use crate::processor::{Caller, Code};

/// The most instructions visited in the search for one read.
const SEARCH_STEPS: usize = 256;
const MAX_CALLERS: usize = 32;

/// One function, for questions about what it does with registers.
pub struct RegisterUse<'a> {
    /// The file that holds it.
    pub code: Code<'a>,
    /// Its first instruction.
    pub entry: FileAddress,
    /// All of its code.
    pub ranges: &'a [Range<FileAddress>],
    /// Shared by the functions of the object, and filled when one first needs it.
    pub callers: &'a OnceLock<Callers>,
}

/// What becomes of the value in a register, from least to most use.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    Overwritten,
    /// It is still there when the code returns or calls a function that could take it.
    PassedOn,
    Read,
}

impl RegisterUse<'_> {
    /// Whether the function uses what the register holds on entry.
    pub fn receives(&self, carrier: Carrier) -> bool {
        self.fate(self.entry, carrier) == Fate::Read
    }

    /// Whether the function leaves a value in the register for its callers.
    pub fn returns(&self, carrier: Carrier) -> bool {
        let callers = self.callers.get_or_init(|| Callers::find(self.code)).of(self.entry);
        let fates = callers.take(MAX_CALLERS).map(|caller| match caller {
            Caller::Call(after) => self.fate(after, carrier),
            Caller::Jump => Fate::PassedOn,
        });
        // A load may be made only because the memory is volatile.
        let is_no_load = |at: &Instruction| !matches!(at.class, Class::Load { .. });
        match fates.max() {
            Some(Fate::Read) => self.may_change(carrier),
            Some(Fate::Overwritten) => false,
            Some(Fate::PassedOn) | None => self.scan_returns(carrier, is_no_load),
        }
    }

    /// Whether the function was compiled for wider vectors than the calling convention's usual ones.
    pub fn uses_wide_vectors(&self) -> bool {
        self.instructions().any(|at| at.has_wide_vector)
    }

    /// The function's instructions, range by range.
    pub fn instructions(&self) -> impl Iterator<Item = Instruction> {
        self.ranges.iter().flat_map(|range| self.code.instructions_in(range))
    }

    /// Whether some return follows a write that nothing else has a use for.
    pub fn sets_before_return(&self, carrier: Carrier) -> bool {
        self.scan_returns(carrier, |_| true)
    }

    /// A caller that knows the function leaves a register alone may keep its own value there.
    pub fn may_change(&self, carrier: Carrier) -> bool {
        self.instructions().any(|instruction| match instruction.control {
            Control::Call(_) | Control::IndirectCall | Control::IndirectJump | Control::System => {
                true
            }
            Control::Jump(to) | Control::Branch(to) => {
                !self.ranges.iter().any(|range| range.contains(&to))
            }
            _ => instruction.uses.disturbs(carrier),
        })
    }

    /// As [`Self::sets_before_return`], for the writes that `counts` accepts.
    fn scan_returns(&self, carrier: Carrier, counts: impl Fn(&Instruction) -> bool) -> bool {
        let flags = Carrier::General(self.code.registers().flags);
        let mut is_set = false;
        // The write may have been made for the sake of the flags.
        let mut write_set_flags = false;
        for instruction in self.instructions() {
            let uses = &instruction.uses;
            if instruction.control == Control::Return && is_set {
                return true;
            } else if instruction.control != Control::Next {
                is_set = false;
            } else if uses.sets(carrier) {
                // No function returns an address in its own frame. Rust's `black_box` takes one.
                is_set = counts(&instruction) && !instruction.takes_stack_address;
                write_set_flags = instruction.writes.contains(flags);
            } else if uses.needs(carrier)
                || uses.disturbs(carrier)
                || write_set_flags && instruction.reads_flags
            {
                is_set = false;
            }
        }
        false
    }

    /// The most use that any path from `address` makes of the register, up to its first call.
    fn fate(&self, address: FileAddress, carrier: Carrier) -> Fate {
        let registers = self.code.registers();
        let can_be_argument = match carrier {
            Carrier::General(register) => {
                registers.arguments.contains(&register) || !registers.results.contains(&register)
            }
            Carrier::Vector(_) => true,
        };
        let mut starts = vec![address];
        let mut next = 0;
        let mut steps = 0;
        let mut fate = Fate::Overwritten;
        while let Some(&start) = starts.get(next) {
            next += 1;
            for instruction in self.code.instructions_from(start).take(SEARCH_STEPS - steps) {
                steps += 1;
                if instruction.uses.needs(carrier) {
                    return Fate::Read;
                }
                if instruction.uses.disturbs(carrier) {
                    break;
                }
                match instruction.control {
                    Control::Next => {}
                    Control::Branch(to) | Control::Jump(to) if starts.contains(&to) => {}
                    Control::Branch(to) | Control::Jump(to) => starts.push(to),
                    Control::Return => fate = Fate::PassedOn,
                    _ if can_be_argument => fate = Fate::PassedOn,
                    _ => {}
                }
                if !matches!(instruction.control, Control::Next | Control::Branch(_)) {
                    break;
                }
            }
        }
        fate
    }
}
