//! A stub's body: saving registers, the gate, and the frame of a record.
//!
//! On entry the stack holds the return address into the thunk, the site's id and, away from a
//! function's boundary, the red zone that was skipped.

use callscope_arch::x86_64;
use callscope_keeper::layout::{block, header};
use callscope_model::{Expr, Read, Reg};
use iced_x86::code_asm::*;

use super::runtime::{Runtime, open_count, trigger};
use super::{Awaiting, Emit, Gate, Hook, RED_ZONE, Recipe, Writer, own};

/// All that a body needs if it only copies registers.
const SAVED_ALWAYS: [Reg; 3] = [x86_64::RAX, x86_64::RDX, x86_64::RDI];
const SAVED_TO_COMPUTE: [Reg; 7] =
    [x86_64::RCX, x86_64::RSI, x86_64::R8, x86_64::R9, x86_64::R10, x86_64::R11, x86_64::RBP];
/// In DWARF's order.
pub const GENERAL: [AsmRegister64; 16] =
    [rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15];
/// In the awaited table: two stack pointers have met in this entry, so it matches any.
const ANY: i32 = -1;

/// A body being written. While it writes a record, `rdi` is the record's offset in the ring.
pub struct Body<'a> {
    pub w: &'a mut Writer,
    pub runtime: &'a Runtime,
    pub recipe: Recipe<'a>,
    /// In the order pushed.
    saved: Vec<Reg>,
    /// Points at the last saved register: `rbp` if the body computes, and so pushes more.
    frame: AsmRegister64,
}

pub fn emit(w: &mut Writer, runtime: &Runtime, recipe: Recipe<'_>) -> Emit<CodeLabel> {
    let computes = recipe.plan.condition.is_some() || !recipe.plan.reads.iter().all(is_plain);
    let mut saved = SAVED_ALWAYS.to_vec();
    if !recipe.at_boundary {
        saved.insert(1, x86_64::FLAGS);
    }
    saved.extend(SAVED_TO_COMPUTE.iter().filter(|_| computes));
    Body { w, runtime, recipe, saved, frame: if computes { rbp } else { rsp } }.emit()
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

pub fn is_return_address(expr: &Expr) -> bool {
    *expr == Expr::ReturnAddress
        || matches!(expr, Expr::Load(address, 8) if **address == Expr::Reg(x86_64::RSP))
}

impl Body<'_> {
    fn emit(mut self) -> Emit<CodeLabel> {
        let [mut entry, mut full, mut room, mut recorded, mut done, mut foreign, mut declined] =
            self.w.labels();
        let recipe = self.recipe;
        self.w.place(&mut entry)?;
        self.save()?;
        self.w.code.cmp(dword_ptr(block::MAGIC).gs(), block::MAGIC_WORD as u32)?;
        self.w.code.jne(foreign)?;
        if recipe.needs_open_gate() && !recipe.at_boundary {
            self.w.code.cmp(open_count(), 0)?;
            self.w.code.je(done)?;
        }
        if recipe.awaiting == Awaiting::Needed {
            self.claim_awaited(done)?;
        }
        if let Some(condition) = &recipe.plan.condition {
            if condition.can_fault() {
                self.w.code.rdtsc()?;
                self.set_epoch()?;
            }
            self.evaluate(condition, declined)?;
            self.w.code.test(rax, rax)?;
            self.w.code.jz(done)?;
        }

        if let Some(hook) = recipe.hook {
            self.run_hook(hook)?;
        } else {
            self.before_record()?;
            self.w.code.mov(rdi, own(block::HEAD))?;
            self.w.code.cmp(rdi, own(block::LIMIT))?;
            self.w.code.jae(full)?;
            self.w.place(&mut room)?;
            self.write_record()?;
            self.w.place(&mut recorded)?;
            self.after_record(done)?;
        }
        self.w.place(&mut done)?;
        self.restore()?;

        if recipe.hook.is_none() {
            self.w.place(&mut full)?;
            self.w.code.call(self.runtime.make_room)?;
            self.w.code.mov(rdi, own(block::HEAD))?;
            self.w.code.je(room)?;
            self.w.code.jmp(recorded)?;
        }
        if recipe.plan.condition.is_some() {
            self.w.place(&mut declined)?;
            self.w.code.mov(rsp, rbp)?;
            self.w.code.jmp(done)?;
        }
        self.w.place(&mut foreign)?;
        self.w.code.mov(rax, self.w.setting.header)?;
        self.w.code.lock().inc(qword_ptr(rax + header::FOREIGN))?;
        self.w.code.jmp(done)?;
        Ok(entry)
    }

    /// The flags go by way of `lahf` and `seto`, which take a tenth of the time of `pushf`.
    fn save(&mut self) -> Emit {
        for register in &self.saved {
            if *register == x86_64::FLAGS {
                self.w.code.lahf()?;
                self.w.code.seto(al)?;
            }
            self.w.code.push(*GENERAL.get(usize::from(register.0)).unwrap_or(&rax))?;
        }
        if self.frame == rbp { self.w.code.mov(rbp, rsp) } else { Ok(()) }
    }

    fn restore(&mut self) -> Emit {
        for register in self.saved.iter().rev() {
            self.w.code.pop(*GENERAL.get(usize::from(register.0)).unwrap_or(&rax))?;
            if *register == x86_64::FLAGS {
                self.w.code.add(al, 127)?;
                self.w.code.sahf()?;
            }
        }
        self.w.code.ret_1(8 + self.skipped())
    }

    fn skipped(&self) -> i32 {
        if self.recipe.at_boundary { 0 } else { RED_ZONE }
    }

    /// Where a register was saved, if it was.
    pub fn slot(&self, register: Reg) -> Option<AsmMemoryOperand> {
        let index = self.saved.iter().rev().position(|saved| *saved == register)?;
        Some(self.frame + 8 * index as i32)
    }

    pub fn site_id(&self) -> AsmMemoryOperand {
        dword_ptr(self.frame + 8 * (self.saved.len() as i32 + 1))
    }

    /// The top of the program's stack, as the plan sees it.
    pub fn stack_top(&self) -> AsmMemoryOperand {
        let pushed = 8 * (self.saved.len() as i32 + 2) + self.skipped();
        qword_ptr(self.frame + (pushed - if self.recipe.as_callee { 8 } else { 0 }))
    }

    /// Sets the page cache's epoch, from the time-stamp counter in `edx:eax`. It lasts a few
    /// milliseconds, and less if memory is unmapped or the keeper dies.
    pub fn set_epoch(&mut self) -> Emit {
        self.w.code.shrd(eax, edx, 23)?;
        self.w.code.mov(rdx, self.w.setting.header)?;
        self.w.code.add(eax, dword_ptr(rdx + header::UNMAPS))?;
        self.w.code.add(eax, dword_ptr(rdx + header::DEAD_MAN))?;
        self.w.code.shl(rax, 44)?;
        self.w.code.mov(own(block::EPOCH), rax)
    }

    /// Leaves the stack pointer in `rax`, and in `rdx` its index in a table of this many entries.
    pub fn hash_stack_pointer(&mut self, entries: u32) -> Emit {
        self.w.code.lea(rax, self.stack_top())?;
        self.w.code.mov(edx, eax)?;
        self.w.code.shr(edx, 4)?;
        self.w.code.and(edx, entries - 1)
    }

    fn claim_awaited(&mut self, not_awaited: CodeLabel) -> Emit {
        let ([mut awaited], entry) = (self.w.labels(), qword_ptr(rdx * 8 + block::AWAITED).gs());
        self.hash_stack_pointer(block::AWAITED_ENTRIES)?;
        self.w.code.cmp(entry, ANY)?;
        self.w.code.je(awaited)?;
        self.w.code.cmp(entry, rax)?;
        self.w.code.jne(not_awaited)?;
        self.w.code.mov(entry, 0)?;
        self.w.place(&mut awaited)
    }

    fn begin_awaiting(&mut self) -> Emit {
        let ([mut store], entry) = (self.w.labels(), qword_ptr(rdx * 8 + block::AWAITED).gs());
        self.hash_stack_pointer(block::AWAITED_ENTRIES)?;
        self.w.code.cmp(entry, 0)?;
        self.w.code.je(store)?;
        self.w.code.cmp(entry, rax)?;
        self.w.code.je(store)?;
        self.w.code.or(rax, ANY)?;
        self.w.place(&mut store)?;
        self.w.code.mov(entry, rax)
    }

    /// What is done here and in [`Body::after_record`] is done even if the record is dropped.
    fn before_record(&mut self) -> Emit {
        if self.recipe.gate == Gate::Opens {
            self.w.code.lea(rax, self.stack_top())?;
            self.w.code.call(self.runtime.open_gate)?;
        }
        if self.recipe.awaiting == Awaiting::Begins {
            self.begin_awaiting()?;
        }
        if self.recipe.plan.keeps_arguments {
            self.hash_stack_pointer(block::KEPT_ENTRIES)?;
            self.w.code.shl(edx, 6)?;
            self.w.code.mov(qword_ptr(rdx + block::KEPT).gs(), rax)?;
            for (index, register) in (1..).zip(x86_64::ARGUMENTS) {
                let value = self.register(register)?;
                self.w.code.mov(qword_ptr(rdx + block::KEPT + 8 * index).gs(), value)?;
            }
        }
        Ok(())
    }

    fn after_record(&mut self, done: CodeLabel) -> Emit {
        let routine = match self.recipe.gate {
            Gate::Closes | Gate::ClosesInnermost => self.runtime.close_gate,
            Gate::Lands => self.runtime.land,
            _ => return Ok(()),
        };
        self.w.code.lea(rax, self.stack_top())?;
        if self.recipe.gate == Gate::ClosesInnermost {
            self.w.code.movzx(edx, open_count())?;
            self.w.code.cmp(trigger(rdx), rax)?;
            self.w.code.jne(done)?;
        }
        self.w.code.call(routine)
    }

    fn run_hook(&mut self, hook: Hook) -> Emit {
        let counter = match hook {
            Hook::Loader => return self.w.code.call(self.runtime.await_patches),
            Hook::Sandbox => header::SANDBOXED,
            Hook::Unmap => header::UNMAPS,
        };
        self.w.code.mov(rax, self.w.setting.header)?;
        self.w.code.inc(qword_ptr(rax + counter))
    }
}
