//! Compiles a [`Walk`]. While it runs, `rdi` moves past each word that it writes.

use callscope_contract::Block;
use callscope_model::record::Status;
use callscope_model::{Expr, Read, Step, Walk};
use iced_x86::code_asm::*;

use super::body::Body;
use super::reads::ring;
use super::writer::{Emit, own, own_at};

/// The locals are the last of the temporaries, far beyond what a walk's expressions need.
pub fn local(index: u8) -> AsmMemoryOperand {
    let index = Block::TEMPORARIES as u64 - 1 - u64::from(index % Walk::LOCALS);
    qword_ptr(own(offset!(temporaries) + 8 * index))
}

impl Body<'_> {
    /// `at` is where the read starts, past `rdi`.
    pub fn write_walk(&mut self, walk: &Walk, at: u64) -> Emit {
        let [mut no_frame, mut fault, mut ended] = self.w.labels();
        self.w.code.mov(eax, edi)?;
        let start = self.keep_rax()?;
        self.evaluate(&walk.frame, no_frame)?;
        self.w.code.mov(qword_ptr(ring(at)), rax)?;
        self.steps(&walk.steps, at + 16, fault)?;
        self.w.code.mov(edx, Status::Whole as u32)?;
        self.w.code.jmp(ended)?;

        self.w.place(&mut no_frame)?;
        self.w.code.mov(edx, Status::NoAddress as u32)?;
        self.w.code.jmp(ended)?;
        self.w.place(&mut fault)?;
        self.w.code.mov(edx, Status::Fault as u32)?;
        self.w.place(&mut ended)?;
        self.w.comment("the count of bytes that the walk wrote, and its status");
        self.take_back(rcx, start)?;
        self.w.code.mov(eax, edi)?;
        self.w.code.sub(eax, ecx)?;
        self.w.code.mov(dword_ptr(own_at(rcx, Block::BYTES + at + 8)), eax)?;
        self.w.code.mov(dword_ptr(own_at(rcx, Block::BYTES + at + 12)), edx)
    }

    /// Leaves in `rax` what the table of triggers knows the site's frame by.
    pub fn gate_key(&mut self) -> Emit {
        let Some(walk) = self.recipe.plan.walk() else {
            return self.w.code.lea(rax, self.stack_top());
        };
        let [mut done] = self.w.labels();
        self.evaluate(&walk.frame, done)?;
        self.w.place(&mut done)?;
        self.w.code.bts(rax, Walk::GATE_MARK.ilog2())
    }

    /// The next word goes `at` bytes past `rdi`.
    fn steps(&mut self, steps: &[Step], at: u64, fault: CodeLabel) -> Emit {
        steps.iter().try_for_each(|step| self.step(step, at, fault))
    }

    fn step(&mut self, step: &Step, at: u64, fault: CodeLabel) -> Emit {
        match step {
            Step::Let(index, value) => {
                self.evaluate(value, fault)?;
                self.w.code.mov(local(*index), rax)
            }
            Step::Word(value) => {
                self.evaluate(value, fault)?;
                self.w.code.mov(qword_ptr(ring(at)), rax)?;
                self.w.code.add(edi, 8)
            }
            Step::Copy(Read::Bytes { address, length, limit }) => {
                self.write_memory(address, Some(length), *limit, at)?;
                self.w.code.add(edi, 16)
            }
            Step::Copy(Read::Text { address, limit }) => {
                self.write_memory(address, None, *limit, at)?;
                self.w.code.add(edi, 16)
            }
            Step::Copy(_) => self.w.code.jmp(fault),
            Step::If(test, then, otherwise) => {
                let [mut second, mut done] = self.w.labels();
                self.evaluate(test, fault)?;
                self.w.code.test(rax, rax)?;
                self.w.code.jz(second)?;
                self.steps(then, at, fault)?;
                self.w.code.jmp(done)?;
                self.w.place(&mut second)?;
                self.steps(otherwise, at, fault)?;
                self.w.place(&mut done)
            }
            Step::Repeat { counter, count, limit, steps } => {
                let [mut again, mut done] = self.w.labels();
                self.w.code.mov(local(*counter), 0)?;
                self.w.place(&mut again)?;
                self.evaluate(count, fault)?;
                self.w.code.mov(rcx, local(*counter))?;
                self.w.code.cmp(rcx, rax)?;
                self.w.code.jae(done)?;
                self.w.code.cmp(rcx, *limit as i32)?;
                self.w.code.jae(done)?;
                self.steps(steps, at, fault)?;
                self.w.code.inc(local(*counter))?;
                self.w.code.jmp(again)?;
                self.w.place(&mut done)
            }
            Step::Once { key, steps } => self.once(key, steps, at, fault),
        }
    }

    /// The keys share [`Block::readable`] with the pages, as both hold for one epoch.
    fn once(&mut self, key: &Expr, steps: &[Step], at: u64, fault: CodeLabel) -> Emit {
        let [mut new, mut done] = self.w.labels();
        let entry = |word: u64| qword_ptr(own_at(rdx, offset!(readable) + 8 * word));
        self.w.comment("has this key been seen in this epoch?");
        self.find_key(key, fault)?;
        self.w.code.cmp(entry(0), rax)?;
        self.w.code.jne(new)?;
        self.w.code.cmp(entry(1), rcx)?;
        self.w.code.je(done)?;
        self.w.place(&mut new)?;
        self.steps(steps, at, fault)?;
        self.w.comment("remember the key");
        self.find_key(key, fault)?;
        self.w.code.mov(entry(0), rax)?;
        self.w.code.mov(entry(1), rcx)?;
        self.w.place(&mut done)
    }

    /// Leaves the offset of a key's entry in `rdx`, and what the entry should hold in `rax` and `rcx`.
    fn find_key(&mut self, key: &Expr, fault: CodeLabel) -> Emit {
        /// The keys are the addresses of objects that are at least this far apart.
        const SPACING_BITS: u32 = 6;
        self.evaluate(key, fault)?;
        self.w.code.mov(rdx, rax)?;
        self.w.code.shr(rdx, Block::READABLE.ilog2())?;
        self.w.code.xor(edx, eax)?;
        self.w.code.shr(edx, SPACING_BITS)?;
        self.w.code.and(edx, Block::READABLE as u32 - 1)?;
        self.w.code.shl(edx, 4)?;
        self.w.code.not(rax)?;
        self.w.code.mov(rcx, field!(epoch))
    }
}
