//! Runs a few instructions on symbols, to say what they store in terms of the state before them.

use callscope_arch::x86_64::GENERAL;
use callscope_code::Store;
use callscope_model::{BinaryOp, Expr, UnaryOp};
use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

/// A value that has more parts than this is taken to be unknown.
const LARGEST_EXPRESSION: usize = 64;

pub(super) fn stores(path: impl Iterator<Item = Instruction>) -> Vec<Store> {
    let mut machine =
        Machine { registers: GENERAL.map(|it| Some(Expr::Reg(it))), stores: Vec::new() };
    let mut factory = InstructionInfoFactory::new();
    for instruction in path {
        let result = machine.result(&instruction).filter(|it| size(it) <= LARGEST_EXPRESSION);
        let info = factory.info(&instruction);
        let is_write =
            |access| !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::None);
        if instruction.op0_kind() == OpKind::Memory
            && is_write(info.op0_access())
            && let Some(address) = machine.address(&instruction)
        {
            let size = instruction.memory_size().size() as u8;
            machine.stores.push(Store { address, size, value: result.clone() });
        }
        for used in info.used_registers() {
            if used.register().is_gpr() && is_write(used.access()) {
                machine.registers[used.register().full_register().number()] = None;
            }
        }
        let register = instruction.op0_register();
        if let Some(value) = result.filter(|_| register.is_gpr64() || register.is_gpr32()) {
            machine.registers[register.number()] = Some(low_bytes(value, register.size()));
        }
    }
    machine.stores
}

struct Machine {
    /// In the order of [`GENERAL`]. `None` for one whose value is not known.
    registers: [Option<Expr>; 16],
    stores: Vec<Store>,
}

impl Machine {
    /// What an instruction puts in its first operand, for the few that are followed.
    fn result(&self, instruction: &Instruction) -> Option<Expr> {
        let operand = |index| self.operand(instruction, index);
        let binary = |op| Some(Expr::binary(op, operand(0)?, operand(1)?));
        let constant = || match operand(1)? {
            Expr::Const(value) => Some(value),
            _ => None,
        };
        match instruction.mnemonic() {
            Mnemonic::Mov | Mnemonic::Movzx => operand(1),
            Mnemonic::Movsxd => Some(Expr::Unary(UnaryOp::SignExtend(4), operand(1)?.into())),
            Mnemonic::Lea => self.address(instruction),
            Mnemonic::Add => binary(BinaryOp::Add),
            Mnemonic::And => binary(BinaryOp::And),
            Mnemonic::Or => binary(BinaryOp::Or),
            Mnemonic::Sub => Some(operand(0)?.offset(constant()?.wrapping_neg() as i64)),
            Mnemonic::Shl => Some(times(operand(0)?, 1 << (constant()? % 64))),
            Mnemonic::Inc => Some(operand(0)?.offset(1)),
            Mnemonic::Dec => Some(operand(0)?.offset(-1)),
            _ => None,
        }
    }

    fn operand(&self, instruction: &Instruction, index: u32) -> Option<Expr> {
        match instruction.op_kind(index) {
            OpKind::Register => self.register(instruction.op_register(index)),
            OpKind::Memory => {
                let address = self.address(instruction)?;
                let size = instruction.memory_size().size() as u8;
                match self.stores.iter().rfind(|store| store.address == address) {
                    Some(store) => store.value.clone().filter(|_| store.size == size),
                    None => Some(address.load(size)),
                }
            }
            _ => instruction.try_immediate(index).ok().map(Expr::Const),
        }
    }

    fn register(&self, register: Register) -> Option<Expr> {
        let is_second_byte = (Register::AH..=Register::BH).contains(&register);
        if !register.is_gpr() || is_second_byte {
            return None;
        }
        let whole = self.registers[register.full_register().number()].clone()?;
        Some(low_bytes(whole, register.size()))
    }

    fn address(&self, instruction: &Instruction) -> Option<Expr> {
        if instruction.segment_prefix() != Register::None {
            return None;
        }
        let mut terms = Vec::new();
        if instruction.memory_base() != Register::None {
            terms.push(self.register(instruction.memory_base())?);
        }
        if instruction.memory_index() != Register::None {
            let index = self.register(instruction.memory_index())?;
            terms.push(times(index, instruction.memory_index_scale().into()));
        }
        let sum = terms.into_iter().reduce(|left, right| Expr::binary(BinaryOp::Add, left, right));
        Some(sum?.offset(instruction.memory_displacement64() as i64))
    }
}

fn low_bytes(value: Expr, size: usize) -> Expr {
    if size == 8 { value } else { Expr::Unary(UnaryOp::ZeroExtend(size as u8), value.into()) }
}

fn times(value: Expr, factor: u64) -> Expr {
    Expr::binary(BinaryOp::Mul, value, Expr::Const(factor))
}

fn size(expr: &Expr) -> usize {
    1 + expr.operands().map(size).sum::<usize>()
}
