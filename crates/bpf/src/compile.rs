//! Compiles a plan to the steps that `machine.h` runs.

use callscope_model::record::{self, MAX_WORDS};
use callscope_model::{BinaryOp, Expr, Plan, Read, UnaryOp};

use crate::abi::{
    MAX_ARGUMENTS, MAX_OPERANDS, MAX_PLAIN_READS, NO_OPERAND, Op, REG_BIAS, REG_COMM, REG_CONTEXT,
    REG_FLAGS, REG_SYSCALL_ARGUMENTS, REG_THREAD_POINTER, REG_ZERO, STEP_USER_ONLY, Step,
    TaskValue,
};
use crate::arch::{FLAGS_MASK, REGISTERS};

/// What a plan's meaning depends on, besides the plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    Kernel,
    /// The registers are those of the caller, and the arguments are kept until the return.
    Syscall,
    User,
}

/// Why a plan cannot run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unfit {
    #[error("BPF cannot read floating-point registers")]
    VectorRegister,
    #[error("it names a register that BPF cannot read")]
    UnknownRegister,
    #[error("an expression is too deeply nested")]
    TooDeep,
    #[error("its values do not fit in one record")]
    TooLong,
    #[error("BPF cannot read an interpreter's frames")]
    Walk,
}

/// If a plan is plain, which is by far the most common kind: its reads, as `Slot` lists them.
pub fn plain_reads(plan: &Plan) -> Option<Vec<u8>> {
    if plan.condition.is_some() || plan.keeps_arguments || plan.reads.len() > MAX_PLAIN_READS {
        return None;
    }
    let number = |read: &Read| {
        let Read::Word(expr) = read else { return None };
        let register = REGISTERS.register_of(expr)?;
        if register == REGISTERS.results[0] {
            return Some(MAX_ARGUMENTS as u8);
        }
        REGISTERS.argument_index(register).filter(|index| usize::from(*index) < MAX_ARGUMENTS)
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
                self.emit_read(Op::Bytes, address).count = *limit;
            }
            Read::Text { address, limit } => {
                self.expression(address, 0)?;
                self.emit_read(Op::Text, address).count = *limit;
            }
            Read::Comm => {
                for half in [REG_COMM, REG_COMM + 1] {
                    self.register(half);
                    self.emit(Op::Word);
                }
            }
            Read::Walk(_) => return Err(Unfit::Walk),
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
            Expr::Reg(register) if *register == REGISTERS.flags => {
                self.register(REG_FLAGS);
                self.with_constant(BinaryOp::And, FLAGS_MASK);
            }
            Expr::Reg(_)
            | Expr::Argument(_)
            | Expr::Result(_)
            | Expr::StackPointer
            | Expr::Context => {
                let register = self.machine_register(expr).ok_or(Unfit::UnknownRegister)?;
                self.register(register);
            }
            Expr::ReturnAddress => {
                let signed = REGISTERS.link.map_or(Expr::StackPointer.load(8), Expr::Reg);
                self.expression(&REGISTERS.unsigned(signed), pending)?;
            }
            Expr::Local(_) => return Err(Unfit::Walk),
            Expr::Vector(_) => return Err(Unfit::VectorRegister),
            Expr::Address(address) if self.setting == Setting::User => {
                self.push(REG_BIAS, address.0)
            }
            Expr::Address(address) => self.push(REG_ZERO, address.0),
            Expr::ThreadPointer if self.setting == Setting::User => {
                self.register(REG_THREAD_POINTER);
            }
            Expr::Task(which) => self.emit(Op::Task).small = task_value(*which) as u8,
            Expr::Section { build, index } => {
                let step = self.emit(Op::Section);
                step.count = *build;
                step.small = *index;
            }
            // Per-CPU variables are the kernel's thread-local storage.
            Expr::ThreadPointer => self.emit(Op::Task).small = TaskValue::CpuOffset as u8,
            Expr::Entry(index) if self.setting == Setting::Syscall => {
                self.expression(&Expr::Argument(*index), pending)?;
            }
            Expr::Entry(index) => self.emit(Op::Entry).small = *index,
            Expr::Load(address, size) => {
                self.expression(address, pending)?;
                self.emit_read(Op::Load, address).small = *size;
            }
            Expr::Unary(op, operand) => {
                self.expression(operand, pending)?;
                let (size, shift_back) = match *op {
                    UnaryOp::ZeroExtend(size) => (size, BinaryOp::Shr),
                    UnaryOp::SignExtend(size) => (size, BinaryOp::Sar),
                    UnaryOp::NamePath | UnaryOp::NameDentry => {
                        let has_mount = *op == UnaryOp::NamePath;
                        self.emit_read(Op::BeginPath, operand).small = has_mount.into();
                        self.emit(Op::WalkPath);
                        return Ok(());
                    }
                };
                let spare_bits = 64 - 8 * u64::from(size.clamp(1, 8));
                self.with_constant(BinaryOp::Shl, spare_bits);
                self.with_constant(shift_back, spare_bits);
            }
            Expr::Binary(BinaryOp::Add, left, right)
                if let Some(base) = self.machine_register(left)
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
                self.text_is(&test.prefix, self.access_flags(address));
            }
            Expr::Errno => self.expression(&Expr::fault(), pending)?,
            // No string is followed, and so each is shown as its address.
            Expr::StringConversions(_) => self.push(REG_ZERO, 0),
            Expr::CommIs(test) => self.comm_is(&test.prefix),
        }
        Ok(())
    }

    /// The machine's register that `expr` reads, if it does nothing else.
    fn machine_register(&self, expr: &Expr) -> Option<u8> {
        match *expr {
            Expr::Context => Some(REG_CONTEXT),
            Expr::Argument(index) if self.setting == Setting::Syscall => {
                (usize::from(index) < MAX_ARGUMENTS).then(|| REG_SYSCALL_ARGUMENTS + index)
            }
            _ => {
                let register = REGISTERS.register_of(expr)?;
                REGISTERS.general.contains(&register.0).then_some(register.0 as u8)
            }
        }
    }

    /// A program chooses the pointers that it passes, so they must not lead to kernel memory.
    fn access_flags(&self, address: &Expr) -> u8 {
        let may_read_kernel = match self.setting {
            Setting::Kernel => true,
            Setting::Syscall => address.contains(&|part| {
                matches!(part, Expr::ThreadPointer | Expr::Task(callscope_model::TaskValue::Task))
            }),
            Setting::User => false,
        };
        if may_read_kernel { 0 } else { STEP_USER_ONLY }
    }

    /// Emits a step that reads the memory at `address`.
    fn emit_read(&mut self, op: Op, address: &Expr) -> &mut Step {
        let flags = self.access_flags(address);
        let step = self.emit(op);
        step.flags = flags;
        step
    }

    fn text_is(&mut self, prefix: &[u8], flags: u8) {
        let first = self.steps.len();
        self.steps.extend((0..).zip(prefix).map(|(offset, byte)| Step {
            value: offset,
            small: *byte,
            flags,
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
        let pushed = self.steps.pop_if(|last| can_merge && last.op == Op::Push as u8);
        self.steps.push_mut(Step { op: op as u8, ..pushed.unwrap_or(bare(op)) })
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

fn task_value(which: callscope_model::TaskValue) -> TaskValue {
    use callscope_model::TaskValue::{Cgroup, Cpu, Pid, Task, Tid, Uid};
    match which {
        Pid => TaskValue::Pid,
        Tid => TaskValue::Tid,
        Uid => TaskValue::Uid,
        Cpu => TaskValue::Cpu,
        Cgroup => TaskValue::Cgroup,
        Task => TaskValue::Task,
    }
}

fn bare(op: Op) -> Step {
    Step { op: op as u8, operand: NO_OPERAND, ..Step::default() }
}
