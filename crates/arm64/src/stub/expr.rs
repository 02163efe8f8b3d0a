//! Compiles a plan's expressions. Each leaves its value in `VALUE`, and keeps `RECORD` and `START`.

use callscope_arch::arm64::{self, REGISTERS};
use callscope_contract::Block;
use callscope_model::{BinaryOp, Expr, Reg, TaskValue, TextTest, UnaryOp};

use super::BLOCK_WORD;
use super::body::Body;
use super::writer::{BLOCK, COUNT, DESTINATION, MODE, OTHER, SOURCE, VALUE};
use crate::assembler::{Label, TEMP, encode};
use crate::decode::{FLAGS, LINK, Operation, Register, STRIP_LINK, THREAD_POINTER, ZERO};

impl Body<'_> {
    /// A register that holds what the program had in `register`. It may be `VALUE`.
    pub fn register(&mut self, register: Reg) -> Register {
        let number = register.0 as Register;
        match self.slot(number) {
            _ if register == arm64::SP => self.stack_pointer(VALUE),
            _ if register == arm64::FLAGS => self.w.put(encode::read_system(VALUE, FLAGS)),
            Some((base, offset)) => self.w.load(VALUE, base, offset),
            None => return number,
        }
        VALUE
    }

    /// Jumps to `fault` if the expression has no value.
    pub fn evaluate(&mut self, expr: &Expr, fault: Label) {
        match expr {
            Expr::Const(value) => self.w.constant(VALUE, *value),
            Expr::Address(address) => {
                let address = self.w.setting.bias.to_process(*address);
                self.w.constant(VALUE, address.0);
            }
            _ if let Some(register) = REGISTERS.register_of(expr).filter(is_readable) => {
                let value = self.register(register);
                self.w.copy(VALUE, value);
            }
            Expr::Task(TaskValue::Pid) => self.w.load(VALUE, BLOCK, field!(pid)),
            Expr::Task(TaskValue::Tid) => self.w.load(VALUE, BLOCK, field!(tid)),
            Expr::Task(TaskValue::Cpu) => {
                self.w.call(self.runtime.find_cpu);
                self.w.if_not_zero(VALUE, fault);
                self.w.copy(VALUE, OTHER);
            }
            Expr::ReturnAddress => {
                let signed = self.register(arm64::X30);
                self.w.copy(LINK, signed);
                self.w.put(encode::hint(STRIP_LINK));
                self.w.copy(VALUE, LINK);
            }
            Expr::Vector(number) => {
                self.w.store_vector(8, *number, BLOCK, field!(spilled));
                self.w.load(VALUE, BLOCK, field!(spilled));
            }
            Expr::ThreadPointer => self.thread_pointer(),
            Expr::Entry(index) if usize::from(*index) < REGISTERS.kept.len() => {
                self.find_kept_arguments();
                self.w.load(TEMP, OTHER, field!(kept));
                self.w.if_different(TEMP, VALUE, fault);
                self.w.load(VALUE, OTHER, field!(kept) + 8 * (u64::from(*index) + 1));
            }
            Expr::Load(address, size) => {
                self.evaluate(address, fault);
                self.load(*size, fault);
            }
            Expr::Unary(op @ (UnaryOp::ZeroExtend(size) | UnaryOp::SignExtend(size)), operand) => {
                self.evaluate(operand, fault);
                let top = 8 * u32::from(*size).clamp(1, 8) - 1;
                self.w.put(encode::bitfield(
                    VALUE,
                    VALUE,
                    0,
                    top,
                    *op == UnaryOp::SignExtend(*size),
                ));
            }
            Expr::Binary(op, left, right) => {
                self.evaluate(left, fault);
                if let Expr::Const(value) = **right {
                    self.w.constant(COUNT, value);
                } else {
                    self.keep_value();
                    self.evaluate(right, fault);
                    self.w.copy(COUNT, VALUE);
                    self.take_back(VALUE);
                }
                self.combine(*op, fault);
            }
            Expr::Select(parts) => {
                let [otherwise, done] = self.w.labels();
                self.evaluate(&parts[0], fault);
                self.w.if_zero(VALUE, otherwise);
                self.evaluate(&parts[1], fault);
                self.w.jump(done);
                self.w.place(otherwise);
                self.evaluate(&parts[2], fault);
                self.w.place(done);
            }
            Expr::TextIs(address, test) => {
                self.evaluate(address, fault);
                self.copy_to_scratch(test.prefix.len().min(Block::SCRATCH_BYTES) as u64, 0);
                self.compare_text(test, Some(fault));
            }
            Expr::StringConversions(address) => {
                self.evaluate(address, fault);
                self.string_conversions();
            }
            Expr::CommIs(test) if test.prefix.len() > 16 => self.w.constant(VALUE, 0),
            Expr::CommIs(test) => {
                self.w.call(self.runtime.refresh_comm);
                self.w.add_constant(DESTINATION, BLOCK, field!(comm).cast_signed());
                self.compare_text(test, None);
            }
            // No function of a program has these.
            _ => self.w.jump(fault),
        }
    }

    /// Before the C library has set up a thread, the keeper's stand-in is there, and this gives zero.
    fn thread_pointer(&mut self) {
        let [done] = self.w.labels();
        self.w.put(encode::read_system(VALUE, THREAD_POINTER));
        self.w.add_constant(OTHER, BLOCK, (field!(address) - BLOCK_WORD).cast_signed());
        self.w.if_different(VALUE, OTHER, done);
        self.w.constant(VALUE, 0);
        self.w.place(done);
    }

    /// Puts `VALUE` in the next free temporary. [`Body::take_back`] frees them in the reverse order.
    pub fn keep_value(&mut self) {
        self.w.store(VALUE, BLOCK, field!(temporaries) + 8 * self.temporaries);
        self.temporaries += 1;
    }

    pub fn take_back(&mut self, to: Register) {
        self.temporaries -= 1;
        self.w.load(to, BLOCK, field!(temporaries) + 8 * self.temporaries);
    }

    /// One instruction does the load, so a value that another thread is changing is never torn.
    fn load(&mut self, size: u8, fault: Label) {
        let ends = [0, i64::from(size) - 1];
        for offset in &ends[..ends.len().min(size.into())] {
            self.w.add_constant(OTHER, VALUE, *offset);
            self.w.call(self.runtime.readable);
            self.w.if_not_zero(OTHER, fault);
        }
        self.w.risky(fault);
        self.w.load_part(if matches!(size, 1 | 2 | 4) { size } else { 8 }, VALUE, VALUE, 0);
    }

    /// The operands are `VALUE` and `COUNT`.
    fn combine(&mut self, op: BinaryOp, fault: Label) {
        use BinaryOp::*;
        let operation = match op {
            Add => Operation::Add,
            Sub => Operation::Subtract,
            And => Operation::And,
            Or => Operation::Or,
            Xor => Operation::Xor,
            Shl => Operation::ShiftLeft,
            Shr => Operation::ShiftRight,
            Sar => Operation::ShiftSigned,
            DivSigned | RemSigned => Operation::DivideSigned,
            DivUnsigned | RemUnsigned => Operation::DivideUnsigned,
            Mul => return self.w.put(encode::multiply(VALUE, [VALUE, COUNT], ZERO, false)),
            Eq | Ne | LtSigned | LeSigned | LtUnsigned | LeUnsigned => return self.compare(op),
        };
        if matches!(operation, Operation::DivideSigned | Operation::DivideUnsigned) {
            self.w.if_zero(COUNT, fault);
        }
        if matches!(op, RemSigned | RemUnsigned) {
            self.w.compute(operation, OTHER, VALUE, COUNT);
            self.w.put(encode::multiply(VALUE, [OTHER, COUNT], VALUE, true));
        } else {
            self.w.compute(operation, VALUE, VALUE, COUNT);
        }
    }

    /// Each comparison is one between unsigned numbers, or the opposite of that.
    fn compare(&mut self, op: BinaryOp) {
        use BinaryOp::{Eq, LeSigned, LeUnsigned, LtSigned, Ne};
        if matches!(op, LtSigned | LeSigned) {
            self.w.constant(OTHER, 1 << 63);
            self.w.compute(Operation::Xor, VALUE, VALUE, OTHER);
            self.w.compute(Operation::Xor, COUNT, COUNT, OTHER);
        }
        match op {
            Eq | Ne => {
                self.w.compute(Operation::Xor, VALUE, VALUE, COUNT);
                self.w.is_below(OTHER, ZERO, VALUE);
            }
            LeSigned | LeUnsigned => self.w.is_below(OTHER, COUNT, VALUE),
            _ => self.w.is_below(OTHER, VALUE, COUNT),
        }
        self.w.constant(VALUE, matches!(op, Eq | LeSigned | LeUnsigned).into());
        self.w.compute(Operation::Xor, VALUE, VALUE, OTHER);
    }

    /// Copies from the address in `VALUE`, and leaves `DESTINATION` pointing to the copy.
    pub fn copy_to_scratch(&mut self, most: u64, mode: u64) {
        self.w.copy(SOURCE, VALUE);
        self.w.constant(COUNT, most);
        self.w.add_constant(DESTINATION, BLOCK, field!(scratch).cast_signed());
        self.w.constant(MODE, mode);
        self.w.call(self.runtime.copy);
    }

    /// Compares the bytes at `DESTINATION`. With `short`, only `VALUE` of them are there, and
    /// needing another jumps to it.
    fn compare_text(&mut self, test: &TextTest, short: Option<Label>) {
        let [decided] = self.w.labels();
        self.w.copy(COUNT, VALUE);
        self.w.constant(VALUE, 0);
        for (index, byte) in (0..).zip(&test.prefix) {
            if let Some(short) = short {
                self.w.if_zero(COUNT, short);
                self.w.add_constant(COUNT, COUNT, -1);
            }
            self.w.load_part(1, OTHER, DESTINATION, index);
            self.w.add_constant(OTHER, OTHER, -i64::from(*byte));
            self.w.if_not_zero(OTHER, decided);
        }
        self.w.constant(VALUE, 1);
        self.w.place(decided);
    }
}

pub fn is_readable(register: &Reg) -> bool {
    REGISTERS.general.contains(&register.0) || *register == arm64::FLAGS
}
