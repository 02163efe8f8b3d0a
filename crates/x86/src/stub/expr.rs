//! Compiles a plan's expressions. Each leaves its value in `rax`, and keeps `rdi` and `r9`.

use callscope_arch::x86_64;
use callscope_contract::Block;
use callscope_model::{BinaryOp, Expr, Reg, TaskValue, TextTest, UnaryOp};
use iced_x86::code_asm::*;

use super::body::{Body, GENERAL, is_return_address};
use super::reads::XMM;
use super::writer::{Emit, own, own_at};

impl Body<'_> {
    /// A register that holds what the program had in `register`. It may be `rax`.
    pub fn register(&mut self, register: Reg) -> Emit<AsmRegister64> {
        match (register, self.slot(register)) {
            (x86_64::RSP, _) => self.w.code.lea(rax, self.stack_top())?,
            // The slot has the overflow flag in its first byte, and the others in its second.
            (x86_64::FLAGS, Some(slot)) => {
                self.w.code.movzx(eax, word_ptr(slot))?;
                self.w.code.shl(al, 3)?;
                self.w.code.rol(ax, 8)?;
                self.w.code.and(eax, x86_64::FLAGS_MASK as u32)?;
            }
            (_, Some(slot)) => self.w.code.mov(rax, qword_ptr(slot))?,
            (_, None) => return Ok(GENERAL[usize::from(register.0)]),
        }
        Ok(rax)
    }

    /// Jumps to `fault` if the expression has no value.
    pub fn evaluate(&mut self, expr: &Expr, fault: CodeLabel) -> Emit {
        match expr {
            Expr::Const(value) => self.w.code.mov(rax, *value),
            Expr::Address(address) => self.w.load_address(rax, *address),
            _ if let Some(register) = x86_64::REGISTERS.register_of(expr) => {
                match self.register(register)? {
                    value if value == rax => Ok(()),
                    value => self.w.code.mov(rax, value),
                }
            }
            Expr::Task(TaskValue::Pid) => self.w.code.mov(rax, qword_ptr(own(offset!(pid)))),
            Expr::Task(TaskValue::Tid) => self.w.code.mov(rax, qword_ptr(own(offset!(tid)))),
            Expr::Task(TaskValue::Cpu) => self.cpu_number(fault),
            // No function has these.
            Expr::Reg(_)
            | Expr::Argument(_)
            | Expr::Result(_)
            | Expr::StackPointer
            | Expr::Task(_)
            | Expr::Section { .. }
            | Expr::Context => self.w.code.jmp(fault),
            Expr::ReturnAddress => self.w.code.mov(rax, self.stack_top()),
            Expr::Vector(register) => {
                self.w.code.movq(rax, XMM[usize::from(*register) % XMM.len()])
            }
            Expr::Local(index) => self.w.code.mov(rax, super::walk::local(*index)),
            Expr::ThreadPointer => self.thread_pointer(),
            Expr::Entry(index) => self.kept_argument(*index, fault),
            _ if is_return_address(expr) => self.w.code.mov(rax, self.stack_top()),
            Expr::Load(address, size) => {
                self.evaluate(address, fault)?;
                self.load(*size, fault)
            }
            Expr::Unary(op, operand) => {
                self.evaluate(operand, fault)?;
                self.extend(*op, fault)
            }
            Expr::Binary(op, left, right) => {
                self.evaluate(left, fault)?;
                if let Expr::Const(value) = **right {
                    self.w.code.mov(rcx, value)?;
                } else {
                    let left = self.keep_rax()?;
                    self.evaluate(right, fault)?;
                    self.w.code.mov(rcx, rax)?;
                    self.take_back(rax, left)?;
                }
                self.combine(*op, fault)
            }
            Expr::Select(parts) => {
                let [mut otherwise, mut done] = self.w.labels();
                self.evaluate(&parts[0], fault)?;
                self.w.code.test(rax, rax)?;
                self.w.code.jz(otherwise)?;
                self.evaluate(&parts[1], fault)?;
                self.w.code.jmp(done)?;
                self.w.place(&mut otherwise)?;
                self.evaluate(&parts[2], fault)?;
                self.w.place(&mut done)
            }
            Expr::TextIs(address, test) => {
                self.evaluate(address, fault)?;
                self.w.code.mov(rsi, rax)?;
                self.w.code.mov(ecx, test.prefix.len().min(Block::SCRATCH_BYTES) as u32)?;
                self.w.code.mov(r10d, offset!(scratch) as u32)?;
                self.w.code.xor(r8d, r8d)?;
                self.w.code.call(self.runtime.copy)?;
                self.compare_text(offset!(scratch), test, Some(fault))
            }
            Expr::Errno => self.w.code.jmp(fault),
            Expr::StringConversions(address) => {
                self.evaluate(address, fault)?;
                self.string_conversions()
            }
            Expr::CommIs(test) if test.prefix.len() > 16 => self.w.code.xor(eax, eax),
            Expr::CommIs(test) => {
                self.w.code.call(self.runtime.refresh_comm)?;
                self.compare_text(offset!(comm), test, None)
            }
        }
    }

    /// Before the C library has set up a thread, there is none, and this gives zero.
    fn thread_pointer(&mut self) -> Emit {
        let [mut done] = self.w.labels();
        self.w.code.xor(eax, eax)?;
        self.w.risky(done)?;
        self.w.code.mov(rax, qword_ptr(rax).fs())?;
        self.w.place(&mut done)
    }

    /// Linux keeps each CPU's number in the limit of a segment, for the vDSO's `getcpu`.
    fn cpu_number(&mut self, fault: CodeLabel) -> Emit {
        const CPU_SEGMENT: u32 = 15 << 3 | 3;
        const CPU_MASK: u32 = 0xfff;
        self.w.code.mov(eax, CPU_SEGMENT)?;
        // The keeper would get its own CPU, so it takes this for a fault.
        self.w.risky(fault)?;
        self.w.code.lsl(eax, eax)?;
        self.w.code.jnz(fault)?;
        self.w.code.and(eax, CPU_MASK)
    }

    fn kept_argument(&mut self, index: u8, fault: CodeLabel) -> Emit {
        if usize::from(index) >= x86_64::ARGUMENTS.len() {
            return self.w.code.jmp(fault);
        }
        self.find_kept_arguments()?;
        self.w.code.cmp(qword_ptr(own_at(rdx, offset!(kept))), rax)?;
        self.w.code.jne(fault)?;
        let argument = offset!(kept) + 8 * (u64::from(index) + 1);
        self.w.code.mov(rax, qword_ptr(own_at(rdx, argument)))
    }

    /// Puts `rax` in the next free temporary. [`Body::take_back`] frees them in the reverse order.
    pub fn keep_rax(&mut self) -> Emit<AsmMemoryOperand> {
        assert!(self.temporaries < Block::TEMPORARIES, "the depth of each plan is checked first");
        let temporary = qword_ptr(own(offset!(temporaries) + 8 * self.temporaries as u64));
        self.temporaries += 1;
        self.w.code.mov(temporary, rax)?;
        Ok(temporary)
    }

    pub fn take_back(&mut self, to: AsmRegister64, temporary: AsmMemoryOperand) -> Emit {
        self.temporaries -= 1;
        self.w.code.mov(to, temporary)
    }

    /// One instruction does the load, so a value that another thread is changing is never torn.
    fn load(&mut self, size: u8, fault: CodeLabel) -> Emit {
        let ends = [0, i32::from(size) - 1];
        let checked = match size {
            _ if self.recipe.plan.walk().is_some() => 0,
            1 => 1,
            _ => 2,
        };
        for offset in &ends[..checked] {
            self.w.code.lea(rdx, qword_ptr(rax + *offset))?;
            self.w.code.call(self.runtime.readable)?;
            self.w.code.jne(fault)?;
        }
        self.w.risky(fault)?;
        match size {
            1 => self.w.code.movzx(eax, byte_ptr(rax)),
            2 => self.w.code.movzx(eax, word_ptr(rax)),
            4 => self.w.code.mov(eax, dword_ptr(rax)),
            _ => self.w.code.mov(rax, qword_ptr(rax)),
        }
    }

    fn extend(&mut self, op: UnaryOp, fault: CodeLabel) -> Emit {
        let (UnaryOp::ZeroExtend(size) | UnaryOp::SignExtend(size)) = op else {
            return self.w.code.jmp(fault);
        };
        let spare = 64 - 8 * u32::from(size.clamp(1, 8));
        self.w.code.shl(rax, spare)?;
        if op == UnaryOp::SignExtend(size) {
            return self.w.code.sar(rax, spare);
        }
        self.w.code.shr(rax, spare)
    }

    /// The operands are `rax` and `rcx`.
    fn combine(&mut self, op: BinaryOp, fault: CodeLabel) -> Emit {
        let code = &mut self.w.code;
        let mut compare = |set: fn(&mut CodeAssembler, AsmRegister8) -> Emit| {
            code.cmp(rax, rcx)?;
            set(code, al)?;
            code.movzx(eax, al)
        };
        match op {
            BinaryOp::Eq => compare(CodeAssembler::sete),
            BinaryOp::Ne => compare(CodeAssembler::setne),
            BinaryOp::LtSigned => compare(CodeAssembler::setl),
            BinaryOp::LeSigned => compare(CodeAssembler::setle),
            BinaryOp::LtUnsigned => compare(CodeAssembler::setb),
            BinaryOp::LeUnsigned => compare(CodeAssembler::setbe),
            BinaryOp::Add => code.add(rax, rcx),
            BinaryOp::Sub => code.sub(rax, rcx),
            BinaryOp::Mul => code.imul_2(rax, rcx),
            BinaryOp::And => code.and(rax, rcx),
            BinaryOp::Or => code.or(rax, rcx),
            BinaryOp::Xor => code.xor(rax, rcx),
            BinaryOp::Shl => code.shl(rax, cl),
            BinaryOp::Shr => code.shr(rax, cl),
            BinaryOp::Sar => code.sar(rax, cl),
            BinaryOp::DivSigned | BinaryOp::DivUnsigned => {
                self.divide(op == BinaryOp::DivSigned, fault)
            }
            BinaryOp::RemSigned | BinaryOp::RemUnsigned => {
                self.divide(op == BinaryOp::RemSigned, fault)?;
                self.w.code.mov(rax, rdx)
            }
        }
    }

    /// Leaves the quotient in `rax` and the remainder in `rdx`. Neither `div` can trap.
    fn divide(&mut self, signed: bool, fault: CodeLabel) -> Emit {
        self.w.code.test(rcx, rcx)?;
        self.w.code.jz(fault)?;
        self.w.code.xor(edx, edx)?;
        if !signed {
            return self.w.code.div(rcx);
        }
        let [mut ordinary, mut done] = self.w.labels();
        self.w.code.cmp(rcx, -1)?;
        self.w.code.jne(ordinary)?;
        self.w.code.neg(rax)?;
        self.w.code.jmp(done)?;
        self.w.place(&mut ordinary)?;
        self.w.code.cqo()?;
        self.w.code.idiv(rcx)?;
        self.w.place(&mut done)
    }

    /// Compares the bytes at an offset of the block. With `short`, only `rax` of them are there, and
    /// needing another jumps to it.
    fn compare_text(&mut self, offset: u64, test: &TextTest, short: Option<CodeLabel>) -> Emit {
        let [mut decided] = self.w.labels();
        self.w.code.cmp(eax, eax)?;
        for (index, byte) in (0u32..).zip(&test.prefix) {
            if let Some(short) = short {
                self.w.code.cmp(eax, index)?;
                self.w.code.jbe(short)?;
            }
            self.w.code.cmp(byte_ptr(own(offset + u64::from(index))), u32::from(*byte))?;
            self.w.code.jne(decided)?;
        }
        self.w.place(&mut decided)?;
        self.w.code.sete(al)?;
        self.w.code.movzx(eax, al)
    }
}
