//! What instructions may change.

use callscope_arch::Registers;
use callscope_model::{Expr, Read};

use crate::instruction::{Carrier, CarrierSet, Control, Instruction};

/// The state that one or more instructions may change. A probe that stands on an instruction, for
/// a statement that comes just after it, must not read any of that.
#[derive(Clone, Copy, Debug)]
pub struct Effects {
    registers: &'static Registers,
    changed: CarrierSet,
    /// Any vector or floating-point register.
    vectors: bool,
    /// Any memory.
    pub memory: bool,
}

impl Effects {
    /// The effects of no instruction at all.
    pub fn none(registers: &'static Registers) -> Effects {
        Effects { registers, changed: CarrierSet::default(), vectors: false, memory: false }
    }

    /// Adds those of an instruction. One that passes control on is taken to do what a call may.
    #[must_use]
    pub fn with(mut self, instruction: &Instruction) -> Effects {
        if instruction.control == Control::Next {
            self.changed = self.changed.union(instruction.writes);
            self.vectors |= instruction.writes.has_vectors() || instruction.writes_other_state;
            self.memory |= instruction.writes_memory;
        } else {
            for register in self.registers.caller_saved {
                self.changed.insert(Carrier::General(*register));
            }
            self.vectors = true;
            self.memory = true;
        }
        self
    }

    /// Whether they can change the value of an expression.
    pub fn reach(&self, expr: &Expr) -> bool {
        let is_changed = |register| self.changed.contains(Carrier::General(register));
        expr.contains(&|part| match part {
            Expr::Vector(_) => self.vectors,
            Expr::Load(..) | Expr::TextIs(..) => self.memory,
            Expr::ReturnAddress => match self.registers.link {
                Some(link) => is_changed(link),
                None => self.memory || is_changed(self.registers.stack_pointer),
            },
            _ => self.registers.register_of(part).is_some_and(is_changed),
        })
    }

    /// Whether they can change what a read gives.
    pub fn reach_read(&self, read: &Read) -> bool {
        match read {
            Read::Word(expr) => self.reach(expr),
            Read::Vector { .. } | Read::FloatStack(_) => self.vectors,
            Read::Bytes { address, length, .. } => {
                self.memory || self.reach(address) || self.reach(length)
            }
            Read::Text { address, .. } => self.memory || self.reach(address),
            Read::Comm | Read::Stack => false,
            Read::Walk(_) => true,
        }
    }
}
