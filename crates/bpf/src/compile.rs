//! Compiles a plan to the steps that `machine.h` runs.

use callscope_model::record::{self, MAX_WORDS};
use callscope_model::{BinaryOp, Expr, Plan, Read, Reg, UnaryOp};

use crate::abi::{MAX_OPERANDS, MAX_PLAIN_READS, Op, REG_BIAS, REG_COMM, REG_FS_BASE, Step};

/// What a plan's meaning depends on, besides the plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    Kernel,
    /// The arguments stay in their registers until the return.
    Syscall,
    User,
}

/// Why a plan cannot run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unfit {
    #[error("BPF cannot read floating-point registers")]
    VectorRegister,
    #[error("an expression is too deeply nested")]
    TooDeep,
    #[error("its values do not fit in one record")]
    TooLong,
}

/// If a plan only copies a few registers, which is by far the most common kind: their numbers.
pub fn plain_reads(plan: &Plan) -> Option<Vec<u8>> {
    if plan.condition.is_some() || plan.keeps_arguments || plan.reads.len() > MAX_PLAIN_READS {
        return None;
    }
    let number = |read: &Read| match read {
        Read::Word(Expr::Reg(Reg::Flags | Reg::Rsp)) => None,
        Read::Word(Expr::Reg(register)) => Some(*register as u8),
        _ => None,
    };
    plan.reads.iter().map(number).collect()
}

pub fn compile(plan: &Plan, setting: Setting) -> Result<Vec<Step>, Unfit> {
    if record::max_words(plan) > MAX_WORDS {
        return Err(Unfit::TooLong);
    }
    let mut compiler = Compiler { steps: Vec::new(), setting };
    if let Some(condition) = &plan.condition {
        compiler.expression(condition, 0)?;
        compiler.emit(Op::Require);
    }
    for read in &plan.reads {
        compiler.read(read)?;
    }
    compiler.emit(Op::End);
    Ok(compiler.steps)
}

struct Compiler {
    steps: Vec<Step>,
    setting: Setting,
}

impl Compiler {
    fn read(&mut self, read: &Read) -> Result<(), Unfit> {
        match read {
            Read::Word(expr) => {
                self.expression(expr, 0)?;
                self.emit(if expr.can_fault() { Op::CheckedWord } else { Op::Word });
            }
            Read::Vector { .. } | Read::X87(_) => return Err(Unfit::VectorRegister),
            Read::Bytes { address, length, limit } => {
                self.expression(address, 0)?;
                self.expression(length, 1)?;
                self.emit(Op::Bytes).count = *limit;
            }
            Read::Text { address, limit } => {
                self.expression(address, 0)?;
                self.emit(Op::Text).count = *limit;
            }
            Read::Comm => {
                for half in [REG_COMM, REG_COMM + 1] {
                    self.register(half);
                    self.emit(Op::Word);
                }
            }
            Read::Stack => {
                let in_kernel = self.setting == Setting::Kernel;
                self.emit(if in_kernel { Op::KernelStack } else { Op::UserStack });
            }
        }
        Ok(())
    }

    /// Leaves the value of `expr` on top of `pending` other operands.
    fn expression(&mut self, expr: &Expr, pending: usize) -> Result<(), Unfit> {
        // No case below needs more than three operands of its own.
        if pending + 3 > MAX_OPERANDS {
            return Err(Unfit::TooDeep);
        }
        match expr {
            Expr::Const(value) => self.emit(Op::Const).value = *value,
            Expr::Reg(register) => {
                self.register(*register as u8);
                if *register == Reg::Flags {
                    self.with_constant(BinaryOp::And, Reg::FLAGS_MASK);
                }
            }
            Expr::Xmm(_) => return Err(Unfit::VectorRegister),
            Expr::Address(address) if self.setting == Setting::User => {
                self.register(REG_BIAS);
                self.with_constant(BinaryOp::Add, *address);
            }
            Expr::Address(address) => self.emit(Op::Const).value = *address,
            // The word at fs:0 is the base itself.
            Expr::ThreadPointer => self.register(REG_FS_BASE),
            Expr::Entry(register) => match Reg::ARGUMENTS.iter().position(|r| r == register) {
                Some(_) if self.setting == Setting::Syscall => self.register(*register as u8),
                Some(index) => self.emit(Op::Entry).small = index as u16,
                None => self.expression(&Expr::Const(0).load(1), pending)?,
            },
            Expr::Load(address, size) => {
                self.expression(address, pending)?;
                self.emit(Op::Load).small = (*size).into();
            }
            Expr::Unary(op, operand) => {
                self.expression(operand, pending)?;
                let (size, shift_back) = match *op {
                    UnaryOp::ZeroExtend(size) => (size, BinaryOp::Shr),
                    UnaryOp::SignExtend(size) => (size, BinaryOp::Sar),
                };
                let spare_bits = 64 - 8 * u64::from(size.clamp(1, 8));
                self.with_constant(BinaryOp::Shl, spare_bits);
                self.with_constant(shift_back, spare_bits);
            }
            Expr::Binary(op, left, right) => {
                self.expression(left, pending)?;
                self.expression(right, pending + 1)?;
                self.binary(*op);
            }
            Expr::Select(parts) => {
                let [test, then, otherwise] = &**parts;
                self.expression(test, pending)?;
                let to_otherwise = self.forward(Op::SkipIfZero);
                self.expression(then, pending)?;
                let to_end = self.forward(Op::Skip);
                self.land(to_otherwise);
                self.expression(otherwise, pending)?;
                self.land(to_end);
            }
            Expr::TextIs(address, test) => {
                self.expression(address, pending)?;
                self.text_is(&test.prefix);
            }
            Expr::CommIs(test) => self.comm_is(&test.prefix),
        }
        Ok(())
    }

    fn text_is(&mut self, prefix: &[u8]) {
        let first = self.steps.len();
        for (offset, byte) in (0..).zip(prefix) {
            let step = self.emit(Op::MatchByte);
            (step.value, step.small) = (offset, (*byte).into());
        }
        // Every byte matched, and this turns any address into 1.
        self.with_constant(BinaryOp::LeUnsigned, u64::MAX);
        for mismatch in first..first + prefix.len() {
            self.land(mismatch);
        }
    }

    fn comm_is(&mut self, prefix: &[u8]) {
        self.emit(Op::Const).value = (prefix.len() <= 16).into();
        for (half, bytes) in [REG_COMM, REG_COMM + 1].into_iter().zip(prefix.chunks(8)) {
            let wanted = bytes.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte));
            self.register(half);
            self.with_constant(BinaryOp::And, u64::MAX >> (64 - 8 * bytes.len()));
            self.with_constant(BinaryOp::Eq, wanted);
            self.binary(BinaryOp::And);
        }
    }

    fn emit(&mut self, op: Op) -> &mut Step {
        self.steps.push_mut(Step { op: op as u16, ..Step::default() })
    }

    fn register(&mut self, number: u8) {
        self.emit(Op::Register).small = number.into();
    }

    fn binary(&mut self, op: BinaryOp) {
        self.emit(Op::Binary).small = op as u16;
    }

    fn with_constant(&mut self, op: BinaryOp, right: u64) {
        self.emit(Op::Const).value = right;
        self.binary(op);
    }

    /// Emits a step that skips forward, to wherever [`Self::land`] is called with the result.
    fn forward(&mut self, op: Op) -> usize {
        self.emit(op);
        self.steps.len() - 1
    }

    fn land(&mut self, from: usize) {
        self.steps[from].count = (self.steps.len() - from - 1) as u32;
    }
}
