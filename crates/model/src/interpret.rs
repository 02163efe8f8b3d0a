//! The reference interpreter for plans. Both engines are tested against it.

use rustc_hash::FxHashMap;

use crate::record::{Status, push_bytes, push_memory};
use crate::{Bias, BinaryOp, Expr, Plan, Read, Reg, UnaryOp};

/// A thread stopped at a site.
#[derive(Clone, Debug, Default)]
pub struct Machine {
    /// The registers that are known. Reading any other faults.
    pub registers: FxHashMap<Reg, u64>,
    /// The low 32 bytes of each vector register.
    pub vectors: [[u8; 32]; 32],
    /// The floating-point stack, from its top.
    pub float_stack: [[u8; 16]; 8],
    /// What [`Expr::Argument`] gives.
    pub arguments: Vec<u64>,
    /// What [`Expr::Result`] gives.
    pub results: Vec<u64>,
    /// What [`Expr::ReturnAddress`] gives, if it can be read.
    pub return_address: Option<u64>,
    /// What [`Expr::StackPointer`] gives.
    pub stack_pointer: u64,
    /// What [`Expr::Context`] gives.
    pub context: u64,
    /// The arguments as they were on entry, as far as they are known.
    pub entry: Vec<u64>,
    /// What [`Expr::Address`] is moved by.
    pub bias: Bias,
    /// What [`Expr::ThreadPointer`] gives.
    pub thread_pointer: u64,
    /// What [`Expr::Task`] gives. Any other value is zero.
    pub task: FxHashMap<crate::TaskValue, u64>,
    /// The thread's name, padded with NULs.
    pub comm: [u8; 16],
    /// The readable memory: start addresses and contents.
    pub memory: Vec<(u64, Vec<u8>)>,
}

impl Machine {
    /// The payload that `plan` writes, or `None` if its condition fails. Stacks come out empty,
    /// and walks are not run.
    pub fn run(&self, plan: &Plan) -> Option<Vec<u64>> {
        if let Some(condition) = &plan.condition {
            self.evaluate(condition).filter(|value| *value != 0)?;
        }
        let mut words = Vec::new();
        for read in &plan.reads {
            self.read(read, &mut words);
        }
        Some(words)
    }

    /// The value of `expr`, or `None` if it faults.
    pub fn evaluate(&self, expr: &Expr) -> Option<u64> {
        Some(match expr {
            Expr::Const(value) => *value,
            Expr::Reg(register) => *self.registers.get(register)?,
            Expr::Argument(index) => *self.arguments.get(usize::from(*index))?,
            Expr::Result(index) => *self.results.get(usize::from(*index))?,
            Expr::ReturnAddress => self.return_address?,
            Expr::StackPointer => self.stack_pointer,
            Expr::Local(_) => return None,
            Expr::Context => self.context,
            Expr::Vector(register) => {
                u64::from_le_bytes(*self.vectors.get(usize::from(*register))?.first_chunk()?)
            }
            Expr::Address(address) => self.bias.to_process(*address).0,
            Expr::ThreadPointer => self.thread_pointer,
            // This machine has no modules.
            Expr::Section { .. } => 0,
            Expr::Task(which) => self.task.get(which).copied().unwrap_or(0),
            Expr::Entry(index) => *self.entry.get(usize::from(*index))?,
            Expr::Load(address, size) => {
                let address = self.evaluate(address)?;
                (0..u64::from(*size)).try_fold(0, |value, index| {
                    Some(value | u64::from(self.byte(address, index)?) << (8 * index))
                })?
            }
            Expr::Unary(op, operand) => unary(*op, self.evaluate(operand)?),
            Expr::Binary(op, left, right) => {
                binary(*op, self.evaluate(left)?, self.evaluate(right)?)?
            }
            Expr::Select(parts) => {
                self.evaluate(&parts[if self.evaluate(&parts[0])? != 0 { 1 } else { 2 }])?
            }
            Expr::TextIs(address, test) => {
                let address = self.evaluate(address)?;
                for (index, wanted) in (0..).zip(&test.prefix) {
                    if self.byte(address, index)? != *wanted {
                        return Some(0);
                    }
                }
                1
            }
            Expr::Errno => return None,
            Expr::StringConversions(address) => {
                let address = self.evaluate(address)?;
                let byte = |index| self.byte(address, index).filter(|byte| *byte != 0);
                string_conversions(&Vec::from_iter((0..FORMAT_LIMIT.into()).map_while(byte)))
            }
            Expr::CommIs(test) => self.comm.starts_with(&test.prefix).into(),
        })
    }

    fn read(&self, read: &Read, words: &mut Vec<u64>) {
        match read {
            Read::Word(expr) => {
                let value = self.evaluate(expr);
                if expr.can_fault() {
                    words.push(if value.is_some() { Status::Whole } else { Status::Fault } as u64);
                }
                words.push(value.unwrap_or(0));
            }
            Read::Vector { register, size } => {
                push_bytes(words, &self.vectors[usize::from(*register)][..usize::from(*size)]);
            }
            Read::FloatStack(register) => {
                push_bytes(words, &self.float_stack[usize::from(*register)])
            }
            Read::Bytes { address, length, limit } => {
                let Some((address, length)) = self.evaluate(address).zip(self.evaluate(length))
                else {
                    return push_memory(words, 0, Status::NoAddress, &[]);
                };
                let wanted = length.min(u64::from(*limit));
                let bytes: Vec<u8> = (0..wanted).map_while(|at| self.byte(address, at)).collect();
                let status = match bytes.len() as u64 {
                    got if got < wanted => Status::Fault,
                    got if got < length => Status::Cut,
                    _ => Status::Whole,
                };
                push_memory(words, address, status, &bytes);
            }
            Read::Text { address, limit } => {
                let Some(address) = self.evaluate(address) else {
                    return push_memory(words, 0, Status::NoAddress, &[]);
                };
                let mut bytes = Vec::new();
                let status = loop {
                    match self.byte(address, bytes.len() as u64) {
                        _ if bytes.len() == *limit as usize => break Status::Cut,
                        None => break Status::Fault,
                        Some(0) => break Status::Whole,
                        Some(byte) => bytes.push(byte),
                    }
                };
                push_memory(words, address, status, &bytes);
            }
            Read::Walk(_) => push_memory(words, 0, Status::NoAddress, &[]),
            Read::Comm => push_bytes(words, &self.comm),
            Read::Stack => push_memory(words, 0, Status::Whole, &[]),
        }
    }

    fn byte(&self, base: u64, index: u64) -> Option<u8> {
        let address = base.wrapping_add(index);
        let within = |(start, bytes): &(u64, Vec<u8>)| {
            bytes.get(usize::try_from(address.checked_sub(*start)?).ok()?).copied()
        };
        self.memory.iter().find_map(within)
    }
}

/// How much of a format [`Expr::StringConversions`] looks at.
pub const FORMAT_LIMIT: u32 = 256;
/// The letters that come between a `%` and its conversion.
pub const FORMAT_MODIFIERS: &[u8] = b"hlLqjzZtI";
/// The conversions that take a float, or no argument.
pub const FORMAT_NON_INTEGERS: &[u8] = b"aAeEfFgGm";

/// What [`Expr::StringConversions`] gives for a format. It is zero if that numbers its arguments.
pub fn string_conversions(format: &[u8]) -> u64 {
    let mut strings = 0;
    let mut argument = 1u64;
    let mut is_in_conversion = false;
    for &byte in format {
        match byte {
            b'%' => is_in_conversion = !is_in_conversion,
            _ if !is_in_conversion => {}
            b'$' => return 0,
            b'*' => argument <<= 1,
            ..64 => {}
            128.. => break,
            _ if FORMAT_MODIFIERS.contains(&byte) => {}
            _ if FORMAT_NON_INTEGERS.contains(&byte) => is_in_conversion = false,
            _ => {
                if byte == b's' {
                    strings |= argument;
                }
                argument <<= 1;
                is_in_conversion = false;
            }
        }
    }
    strings
}

/// What a unary operator gives.
pub fn unary(op: UnaryOp, value: u64) -> u64 {
    let spare = |size: u8| 64 - 8 * u32::from(size.clamp(1, 8));
    match op {
        UnaryOp::ZeroExtend(size) => value << spare(size) >> spare(size),
        UnaryOp::SignExtend(size) => ((value << spare(size)) as i64 >> spare(size)) as u64,
        // This machine has no files, and nothing can be read at zero.
        UnaryOp::NamePath | UnaryOp::NameDentry => 0,
    }
}

/// What a binary operator gives, or `None` if it faults.
pub fn binary(op: BinaryOp, left: u64, right: u64) -> Option<u64> {
    let signed_left = left as i64;
    let signed_right = right as i64;
    Some(match op {
        BinaryOp::Add => left.wrapping_add(right),
        BinaryOp::Sub => left.wrapping_sub(right),
        BinaryOp::Mul => left.wrapping_mul(right),
        BinaryOp::DivSigned => (right != 0).then(|| signed_left.wrapping_div(signed_right))? as u64,
        BinaryOp::DivUnsigned => left.checked_div(right)?,
        BinaryOp::RemSigned => (right != 0).then(|| signed_left.wrapping_rem(signed_right))? as u64,
        BinaryOp::RemUnsigned => left.checked_rem(right)?,
        BinaryOp::And => left & right,
        BinaryOp::Or => left | right,
        BinaryOp::Xor => left ^ right,
        BinaryOp::Shl => left.wrapping_shl(right as u32),
        BinaryOp::Shr => left.wrapping_shr(right as u32),
        BinaryOp::Sar => signed_left.wrapping_shr(right as u32) as u64,
        BinaryOp::Eq => (left == right).into(),
        BinaryOp::Ne => (left != right).into(),
        BinaryOp::LtSigned => (signed_left < signed_right).into(),
        BinaryOp::LeSigned => (signed_left <= signed_right).into(),
        BinaryOp::LtUnsigned => (left < right).into(),
        BinaryOp::LeUnsigned => (left <= right).into(),
    })
}
