//! What one instruction may change.

use callscope_arch::x86_64;
use callscope_model::{Expr, Read, Reg};
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, OpAccess};

/// A probe that stands on an instruction, for a statement that comes just after it, cannot read these.
#[derive(Clone, Debug, Default)]
pub struct Effects {
    registers: Vec<Reg>,
    /// Any vector or x87 register.
    vectors: bool,
    pub memory: bool,
}

impl Effects {
    pub(crate) fn of(instruction: &Instruction) -> Effects {
        if instruction.flow_control() != FlowControl::Next {
            let registers = x86_64::REGISTERS.caller_saved.to_vec();
            return Effects { registers, vectors: true, memory: true };
        }
        let writes =
            |access| !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess);
        let mut factory = InstructionInfoFactory::new();
        let info = factory.info(instruction);
        let written = info.used_registers().iter().filter(|it| writes(it.access()));
        let (general, others): (Vec<_>, Vec<_>) =
            written.map(|it| it.register().full_register()).partition(|it| it.is_gpr64());
        let flags = (instruction.rflags_modified() != 0).then_some(x86_64::FLAGS);
        Effects {
            registers: general.iter().map(|it| x86_64::GENERAL[it.number()]).chain(flags).collect(),
            vectors: !others.is_empty() || instruction.fpu_stack_increment_info().writes_top(),
            memory: info.used_memory().iter().any(|it| writes(it.access())),
        }
    }

    /// What either may change.
    pub(crate) fn and(mut self, other: Effects) -> Effects {
        for register in other.registers {
            if !self.registers.contains(&register) {
                self.registers.push(register);
            }
        }
        Effects {
            vectors: self.vectors || other.vectors,
            memory: self.memory || other.memory,
            ..self
        }
    }

    pub fn reach(&self, expr: &Expr) -> bool {
        expr.contains(&|part| match part {
            Expr::Reg(register) => self.registers.contains(register),
            Expr::Argument(_) | Expr::Result(_) | Expr::StackPointer => {
                x86_64::REGISTERS.register_of(part).is_some_and(|it| self.registers.contains(&it))
            }
            Expr::ReturnAddress => self.memory || self.registers.contains(&x86_64::RSP),
            Expr::Vector(_) => self.vectors,
            Expr::Load(..) | Expr::TextIs(..) => self.memory,
            _ => false,
        })
    }

    pub fn reach_read(&self, read: &Read) -> bool {
        match read {
            Read::Word(expr) => self.reach(expr),
            Read::Vector { .. } | Read::FloatStack(_) => self.vectors,
            Read::Bytes { address, length, .. } => {
                self.memory || self.reach(address) || self.reach(length)
            }
            Read::Text { address, .. } => self.memory || self.reach(address),
            Read::Comm | Read::Stack => false,
        }
    }
}
