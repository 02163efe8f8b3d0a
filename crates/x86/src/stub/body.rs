//! A stub's body: saving registers, deciding whether to act, and getting room for a record.
//!
//! On entry the stack holds the return address into the thunk, the site's id and, if the body
//! keeps everything, the red zone that was skipped. Every body pushes three registers. One that
//! *computes* needs more, and saves those in the block once it has claimed that.

use callscope_arch::x86_64::{self, FLAGS, R8, R9, R10, R11, RAX, RBP, RCX, RDI, RDX, RSI};
use callscope_contract::{Awaiting, Block, Gate, Hook, KeptArguments, Recipe};
use callscope_model::{Expr, Read, Reg};
use iced_x86::code_asm::*;

use super::runtime::Runtime;
use super::triggers::{open_count, trigger};
use super::writer::{Emit, Writer, own, own_at};

/// The bytes below the stack pointer that a function may use.
pub const RED_ZONE: i32 = 128;
/// In DWARF's order.
pub const GENERAL: [AsmRegister64; 16] =
    [rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15];
const SAVED_TO_COMPUTE: [Reg; 7] = [RCX, RSI, RBP, R8, R9, R10, R11];
/// In the awaited table: two stack pointers have met in this entry, so it matches any.
const ANY: i32 = -1;

/// What a probe needs to know of a body.
#[derive(Clone, Copy)]
pub struct Emitted {
    pub entry: CodeLabel,
    /// Just after it has pushed its registers.
    pub after_pushes: CodeLabel,
    /// It keeps the flags, and the probe must skip the red zone.
    pub keeps_everything: bool,
}

/// A body being written. While it writes a record, `rdi` is the record's offset in the ring.
pub struct Body<'a> {
    pub w: &'a mut Writer,
    pub runtime: &'a Runtime,
    pub recipe: Recipe<'a>,
    /// How many of the block's temporaries are in use.
    pub temporaries: usize,
    /// In the order pushed.
    pushed: &'static [Reg],
    keeps_everything: bool,
    computes: bool,
}

pub fn emit(w: &mut Writer, runtime: &Runtime, recipe: Recipe<'_>) -> Emit<Emitted> {
    Body::new(w, runtime, recipe).emit()
}

/// Whether a read needs no register but `rax`, and cannot go wrong.
fn is_plain(read: &Read) -> bool {
    match read {
        Read::Word(expr) => {
            is_return_address(expr)
                || x86_64::REGISTERS.register_of(expr).is_some()
                || matches!(expr, Expr::Const(_) | Expr::Address(_))
        }
        Read::Vector { .. } => true,
        _ => false,
    }
}

/// The word at the stack pointer is always there to be read.
pub fn is_return_address(expr: &Expr) -> bool {
    match expr {
        Expr::ReturnAddress => true,
        Expr::Load(address, 8) => x86_64::REGISTERS.register_of(address) == Some(x86_64::RSP),
        _ => false,
    }
}

impl<'a> Body<'a> {
    pub fn new(w: &'a mut Writer, runtime: &'a Runtime, recipe: Recipe<'a>) -> Body<'a> {
        let plan = recipe.plan;
        let reads_flags =
            plan.expressions().any(|it| it.contains(&|part| *part == Expr::Reg(FLAGS)));
        let keeps_everything = !recipe.at_boundary || reads_flags;
        let pushed: &[Reg] =
            if keeps_everything { &[RAX, FLAGS, RDX, RDI] } else { &[RAX, RDX, RDI] };
        let computes = plan.condition.is_some()
            || !plan.reads.iter().all(is_plain)
            || recipe.hook.is_some_and(|hook| !matches!(hook, Hook::Unmap | Hook::Count));
        Body { w, runtime, recipe, temporaries: 0, pushed, keeps_everything, computes }
    }

    /// The usual way through has no taken jump. The rare ways follow it.
    fn emit(mut self) -> Emit<Emitted> {
        let [mut entry, mut foreign, mut busy, mut full] = self.w.labels();
        let [mut room, mut recorded, mut acted, mut done] = self.w.labels();
        self.w.place(&mut entry)?;
        self.push_registers()?;
        let [mut after_pushes] = self.w.labels();
        self.w.place(&mut after_pushes)?;
        self.w.comment("is GS still ours?");
        self.w.code.cmp(dword_ptr(field!(magic)), Block::MAGIC as u32)?;
        self.w.code.jne(foreign)?;
        self.skip_if_idle(done)?;
        if self.computes {
            self.prefetch_pointees()?;
            self.claim_block(busy)?;
        }
        if let Some(condition) = &self.recipe.plan.condition {
            self.test_condition(condition, acted)?;
        }
        if let Some(hook) = self.recipe.hook {
            self.run_hook(hook)?;
        } else {
            self.before_record()?;
            self.w.comment("is there room?");
            self.w.code.mov(rdi, field!(cursor))?;
            self.w.code.cmp(rdi, field!(limit))?;
            self.w.code.jae(full)?;
            self.w.place(&mut room)?;
            self.write_record()?;
            self.w.place(&mut recorded)?;
            self.after_record(acted)?;
        }
        self.w.place(&mut acted)?;
        if self.computes {
            self.release_block()?;
        }
        self.w.place(&mut done)?;
        self.pop_registers()?;

        if self.recipe.hook.is_none() {
            self.w.place(&mut full)?;
            self.w.comment("rare: the limit has been reached");
            self.w.code.call(self.runtime.make_room)?;
            self.w.code.mov(rdi, field!(cursor))?;
            self.w.code.je(room)?;
            self.w.code.jmp(recorded)?;
        }
        if self.computes {
            self.w.place(&mut busy)?;
            self.w.comment("rare: another stub has the block");
            if matches!(self.recipe.hook, None | Some(Hook::Count)) {
                self.w.code.lock().inc(field!(lost))?;
            }
            self.w.code.jmp(done)?;
        }
        self.w.place(&mut foreign)?;
        self.w.comment("rare: the program has taken GS");
        self.w.load_header(rax)?;
        self.w.code.lock().inc(header!(rax, foreign))?;
        self.w.code.jmp(done)?;
        Ok(Emitted { entry, after_pushes, keeps_everything: self.keeps_everything })
    }

    /// The flags go by way of `lahf` and `seto`, which take a tenth of the time of `pushf`.
    pub fn push_registers(&mut self) -> Emit {
        self.w.comment("BODY");
        for register in self.pushed {
            if *register == FLAGS {
                self.w.code.lahf()?;
                self.w.code.seto(al)?;
                self.w.code.push(rax)?;
            } else {
                self.w.code.push(GENERAL[usize::from(register.0)])?;
            }
        }
        Ok(())
    }

    pub fn pop_registers(&mut self) -> Emit {
        self.w.comment("back to the thunk, dropping what the probe pushed");
        for register in self.pushed.iter().rev() {
            if *register == FLAGS {
                self.w.code.pop(rax)?;
                // This overflows exactly if `al` is 1.
                self.w.code.add(al, 127)?;
                self.w.code.sahf()?;
            } else {
                self.w.code.pop(GENERAL[usize::from(register.0)])?;
            }
        }
        self.w.code.ret_1(8 + self.skipped())
    }

    fn claim_block(&mut self, busy: CodeLabel) -> Emit {
        self.w.comment("claim the block, and save more registers there");
        self.w.code.mov(eax, 1)?;
        self.w.code.xchg(field!(claimed), rax)?;
        self.w.code.test(rax, rax)?;
        self.w.code.jnz(busy)?;
        for register in SAVED_TO_COMPUTE {
            self.w.code.mov(saved_in_block(register), GENERAL[usize::from(register.0)])?;
        }
        Ok(())
    }

    fn release_block(&mut self) -> Emit {
        self.w.comment("restore those registers, and release the block");
        for register in SAVED_TO_COMPUTE {
            self.w.code.mov(GENERAL[usize::from(register.0)], saved_in_block(register))?;
        }
        self.w.code.mov(field!(claimed), 0)
    }

    fn skipped(&self) -> i32 {
        if self.keeps_everything { RED_ZONE } else { 0 }
    }

    /// Where a register was saved, if it was.
    pub fn slot(&self, register: Reg) -> Option<AsmMemoryOperand> {
        if let Some(index) = self.pushed.iter().rev().position(|pushed| *pushed == register) {
            return Some(qword_ptr(rsp + 8 * index as i32));
        }
        (self.computes && SAVED_TO_COMPUTE.contains(&register)).then(|| saved_in_block(register))
    }

    /// As [`Body::register`], before the block has been claimed.
    pub fn unclaimed_register(&mut self, register: Reg) -> Emit<AsmRegister64> {
        if SAVED_TO_COMPUTE.contains(&register) {
            return Ok(GENERAL[usize::from(register.0)]);
        }
        self.register(register)
    }

    pub fn site_id(&self) -> AsmMemoryOperand {
        dword_ptr(rsp + 8 * (self.pushed.len() as i32 + 1))
    }

    /// The top of the program's stack, as the plan sees it.
    pub fn stack_top(&self) -> AsmMemoryOperand {
        let above = 8 * (self.pushed.len() as i32 + 2) + self.skipped();
        qword_ptr(rsp + if self.recipe.as_callee { above - 8 } else { above })
    }

    /// Takes the time-stamp counter in `edx:eax`.
    pub fn set_epoch(&mut self) -> Emit {
        self.w.code.call(self.runtime.set_epoch)
    }

    /// Leaves the stack pointer in `rax`, and in `rdx` its index in a table of this many entries.
    pub fn hash_stack_pointer(&mut self, entries: usize) -> Emit {
        self.w.code.lea(rax, self.stack_top())?;
        self.w.code.mov(edx, eax)?;
        self.w.code.shr(edx, 4)?;
        self.w.code.and(edx, entries as u32 - 1)
    }

    /// Leaves the stack pointer in `rax`, and in `rdx` the offset of its entry in `kept`.
    pub fn find_kept_arguments(&mut self) -> Emit {
        self.hash_stack_pointer(Block::KEPT)?;
        self.w.code.shl(edx, size_of::<KeptArguments>().ilog2())
    }

    /// Jumps to `idle` outside a trigger, or at a hidden exit that nothing awaits.
    fn skip_if_idle(&mut self, idle: CodeLabel) -> Emit {
        // Otherwise the probe has tested the gate.
        if self.recipe.needs_open_gate() && self.keeps_everything {
            self.w.comment("is a trigger open?");
            self.w.code.cmp(open_count(), 0)?;
            self.w.code.je(idle)?;
        }
        if self.recipe.awaiting == Awaiting::Needed {
            let [mut awaited] = self.w.labels();
            self.w.comment("is a return awaited at this stack pointer?");
            self.hash_stack_pointer(Block::AWAITED)?;
            self.w.code.cmp(awaited_entry(), ANY)?;
            self.w.code.je(awaited)?;
            self.w.code.cmp(awaited_entry(), rax)?;
            self.w.code.jne(idle)?;
            self.w.code.mov(awaited_entry(), 0)?;
            self.w.place(&mut awaited)?;
        }
        Ok(())
    }

    fn test_condition(&mut self, condition: &Expr, declined: CodeLabel) -> Emit {
        self.w.comment("the condition");
        if condition.can_fault() && self.recipe.plan.walk().is_none() {
            self.w.code.rdtsc()?;
            self.set_epoch()?;
        }
        self.evaluate(condition, declined)?;
        self.w.code.test(rax, rax)?;
        self.w.code.jz(declined)
    }

    /// What is done here and in [`Body::after_record`] is done even if the record is dropped.
    fn before_record(&mut self) -> Emit {
        if self.recipe.gate == Gate::Opens {
            self.w.comment("open a trigger");
            self.gate_key()?;
            self.w.code.call(self.runtime.open_gate)?;
        }
        match self.recipe.awaiting {
            Awaiting::Begins => self.begin_awaiting()?,
            Awaiting::Ends => self.end_awaiting()?,
            Awaiting::Needed | Awaiting::No => {}
        }
        if self.recipe.plan.keeps_arguments {
            self.w.comment("keep the arguments for the return");
            self.find_kept_arguments()?;
            self.w.code.mov(qword_ptr(own_at(rdx, offset!(kept))), rax)?;
            for (index, register) in (1..).zip(x86_64::ARGUMENTS) {
                let value = self.register(register)?;
                self.w.code.mov(qword_ptr(own_at(rdx, offset!(kept) + 8 * index)), value)?;
            }
        }
        Ok(())
    }

    fn begin_awaiting(&mut self) -> Emit {
        let [mut store] = self.w.labels();
        self.w.comment("await a return at this stack pointer, or at any if the entry is taken");
        self.hash_stack_pointer(Block::AWAITED)?;
        self.w.code.cmp(awaited_entry(), 0)?;
        self.w.code.je(store)?;
        self.w.code.cmp(awaited_entry(), rax)?;
        self.w.code.je(store)?;
        self.w.code.or(rax, ANY)?;
        self.w.place(&mut store)?;
        self.w.code.mov(awaited_entry(), rax)
    }

    /// An entry that was left behind would in time meet another, and match any from then on.
    fn end_awaiting(&mut self) -> Emit {
        self.w.comment("clear the entry if it awaits this return");
        self.hash_stack_pointer(Block::AWAITED)?;
        self.w.code.sub(rax, awaited_entry())?;
        self.w.code.cmovne(rax, awaited_entry())?;
        self.w.code.mov(awaited_entry(), rax)
    }

    fn after_record(&mut self, done: CodeLabel) -> Emit {
        let routine = match self.recipe.gate {
            Gate::Closes | Gate::ClosesInnermost => self.runtime.close_gate,
            Gate::Lands => self.runtime.land,
            Gate::Ignores | Gate::Obeys | Gate::Opens => return Ok(()),
        };
        self.w.comment("close the triggers that end here");
        self.gate_key()?;
        if self.recipe.gate == Gate::ClosesInnermost {
            self.w.code.movzx(edx, open_count())?;
            self.w.code.cmp(trigger(rdx), rax)?;
            self.w.code.jne(done)?;
        }
        self.w.code.call(routine)
    }
}

fn saved_in_block(register: Reg) -> AsmMemoryOperand {
    qword_ptr(own(offset!(saved) + 8 * u64::from(register.0)))
}

/// The entry whose index is in `rdx`.
fn awaited_entry() -> AsmMemoryOperand {
    qword_ptr(own_at(rdx * 8, offset!(awaited)))
}
