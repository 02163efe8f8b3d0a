//! Compiles a plan to the steps that `machine.h` runs.

use callscope_arch::x86_64;
use callscope_model::record::{self, MAX_WORDS};
use callscope_model::{BinaryOp, Expr, Plan, Read, UnaryOp};

use crate::abi::{
    MAX_OPERANDS, MAX_PLAIN_READS, NO_OPERAND, Op, REG_BIAS, REG_COMM, REG_FLAGS, REG_FS_BASE,
    REG_ZERO, Step,
};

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

/// If a plan is plain, which is by far the most common kind: its reads, as `Slot` lists them.
pub fn plain_reads(plan: &Plan) -> Option<Vec<u8>> {
    if plan.condition.is_some() || plan.keeps_arguments || plan.reads.len() > MAX_PLAIN_READS {
        return None;
    }
    let number = |read: &Read| {
        let mut registers = x86_64::ARGUMENTS.into_iter().chain([x86_64::RAX]);
        let Read::Word(expr) = read else { return None };
        let wanted = x86_64::REGISTERS.register_of(expr)?;
        registers.position(|register| register == wanted).map(|at| at as u8)
    };
    plan.reads.iter().map(number).collect()
}

pub fn compile(plan: &Plan, setting: Setting) -> Result<Vec<Step>, Unfit> {
    if record::max_words(plan) > MAX_WORDS {
        return Err(Unfit::TooLong);
    }
    let mut compiler = Compiler { steps: Vec::new(), landing: 0, setting };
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
    /// The latest index to which a step skips.
    landing: usize,
    setting: Setting,
}

impl Compiler {
    fn read(&mut self, read: &Read) -> Result<(), Unfit> {
        match read {
            Read::Word(expr) => {
                self.expression(expr, 0)?;
                self.emit(if expr.can_fault() { Op::CheckedWord } else { Op::Word });
            }
            Read::Vector { .. } | Read::FloatStack(_) => return Err(Unfit::VectorRegister),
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
                let in_user = self.setting == Setting::User;
                self.emit(if in_user { Op::UserStack } else { Op::KernelStack });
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
            Expr::Const(value) => self.push(REG_ZERO, *value),
            Expr::Reg(x86_64::FLAGS) => {
                self.register(REG_FLAGS);
                self.with_constant(BinaryOp::And, x86_64::FLAGS_MASK);
            }
            Expr::Reg(_)
            | Expr::Argument(_)
            | Expr::Result(_)
            | Expr::StackPointer
            | Expr::Context => {
                self.register(general_register(expr).unwrap_or(REG_ZERO));
            }
            Expr::ReturnAddress => self.expression(&Expr::StackPointer.load(8), pending)?,
            Expr::Vector(_) => return Err(Unfit::VectorRegister),
            Expr::Address(address) if self.setting == Setting::User => {
                self.push(REG_BIAS, address.0)
            }
            Expr::Address(address) => self.push(REG_ZERO, address.0),
            // The word at fs:0 is the base itself.
            Expr::ThreadPointer => self.register(REG_FS_BASE),
            Expr::Entry(index) if self.setting == Setting::Syscall => {
                self.expression(&Expr::Argument(*index), pending)?;
            }
            Expr::Entry(index) => self.emit(Op::Entry).small = *index,
            Expr::Load(address, size) => {
                self.expression(address, pending)?;
                self.emit(Op::Load).small = *size;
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
            Expr::Binary(BinaryOp::Add, left, right)
                if let Some(base) = general_register(left)
                    && let Expr::Const(offset) = &**right =>
            {
                self.push(base, *offset);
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
        self.steps.extend((0..).zip(prefix).map(|(offset, byte)| Step {
            value: offset,
            small: *byte,
            ..bare(Op::MatchByte)
        }));
        // Every byte matched, and this turns any address into 1.
        self.with_constant(BinaryOp::LeUnsigned, u64::MAX);
        for mismatch in first..first + prefix.len() {
            self.land(mismatch);
        }
    }

    fn comm_is(&mut self, prefix: &[u8]) {
        self.push(REG_ZERO, (prefix.len() <= 16).into());
        for (half, bytes) in [REG_COMM, REG_COMM + 1].into_iter().zip(prefix.chunks(8)) {
            let wanted = bytes.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte));
            self.register(half);
            self.with_constant(BinaryOp::And, u64::MAX >> (64 - 8 * bytes.len()));
            self.with_constant(BinaryOp::Eq, wanted);
            self.binary(BinaryOp::And);
        }
    }

    /// Steps are costly, so one that only pushes takes on the next, unless that is skipped to.
    fn emit(&mut self, op: Op) -> &mut Step {
        let can_merge = self.landing != self.steps.len();
        let pushed = self.steps.pop_if(|last| can_merge && last.op == Op::Push as u16);
        self.steps.push_mut(Step { op: op as u16, ..pushed.unwrap_or(bare(op)) })
    }

    fn push(&mut self, register: u8, plus: u64) {
        self.steps.push(Step { operand: register, value: plus, ..bare(Op::Push) });
    }

    fn register(&mut self, number: u8) {
        self.push(number, 0);
    }

    fn binary(&mut self, op: BinaryOp) {
        self.emit(Op::Binary).small = op as u8;
    }

    fn with_constant(&mut self, op: BinaryOp, right: u64) {
        self.push(REG_ZERO, right);
        self.binary(op);
    }

    /// Emits a step that skips forward, to wherever [`Self::land`] is called with the result.
    fn forward(&mut self, op: Op) -> usize {
        self.emit(op);
        self.steps.len() - 1
    }

    fn land(&mut self, from: usize) {
        self.landing = self.steps.len();
        self.steps[from].count = (self.landing - from - 1) as u32;
    }
}

/// The machine's register that `expr` reads, if it does nothing else.
fn general_register(expr: &Expr) -> Option<u8> {
    let expr = if *expr == Expr::Context { &Expr::Argument(0) } else { expr };
    let register = x86_64::REGISTERS.register_of(expr)?;
    (register != x86_64::FLAGS).then_some(register.0 as u8)
}

fn bare(op: Op) -> Step {
    Step { op: op as u16, operand: NO_OPERAND, ..Step::default() }
}
