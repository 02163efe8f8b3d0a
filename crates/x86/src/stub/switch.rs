//! A body for a `syscall` instruction that can make any call. It begins as every body does, and
//! then goes on in the body of the site whose number it finds.

use callscope_arch::x86_64::RAX;
use callscope_contract::{Block, Recipe};
use callscope_model::{Plan, SiteId};
use iced_x86::code_asm::*;

use super::body::Body;
use super::runtime::Runtime;
use super::writer::{Emit, Writer, own_at};

/// The bits of an entry of [`Block::syscalls`] that hold the number.
const NUMBER_BITS: u32 = 16;

/// One way out of a switch.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Arm {
    pub number: u32,
    pub site: SiteId,
    /// Where the site's body has pushed its registers. It must keep everything.
    pub body: CodeLabel,
}

/// Returns the switch's entry.
pub fn emit(w: &mut Writer, runtime: &Runtime, arms: &[Arm], is_return: bool) -> Emit<CodeLabel> {
    let plan = Plan::default();
    Body::new(w, runtime, Recipe::recording(&plan)).switch(arms, is_return)
}

impl Body<'_> {
    fn switch(mut self, arms: &[Arm], is_return: bool) -> Emit<CodeLabel> {
        let [mut entry, mut done] = self.w.labels();
        self.w.place(&mut entry)?;
        self.push_registers()?;
        self.w.comment("is GS still ours?");
        self.w.code.cmp(dword_ptr(field!(magic)), Block::MAGIC as u32)?;
        self.w.code.jne(done)?;
        self.hash_stack_pointer(Block::SYSCALLS)?;
        self.w.code.shl(rax, NUMBER_BITS)?;
        let remembered = qword_ptr(own_at(rdx * 8, offset!(syscalls)));
        if is_return {
            self.w.comment("this leaves the number, or more if a signal handler took the entry");
            self.w.code.xor(rax, remembered)?;
        } else {
            self.w.comment("remember the number, or all ones for one that is too large");
            let number = self.slot(RAX).expect("every body pushes rax");
            self.w.code.mov(edi, (1 << NUMBER_BITS) - 1)?;
            self.w.code.cmp(dword_ptr(number), edi)?;
            self.w.code.cmovb(edi, dword_ptr(number))?;
            self.w.code.or(rax, rdi)?;
            self.w.code.mov(remembered, rax)?;
            self.w.code.mov(eax, edi)?;
        }

        self.w.comment("find the site for that number");
        let mut labels = Vec::with_capacity(arms.len());
        for arm in arms {
            let [label] = self.w.labels();
            self.w.code.cmp(rax, arm.number as i32)?;
            self.w.code.je(label)?;
            labels.push(label);
        }
        self.w.place(&mut done)?;
        self.pop_registers()?;
        for (arm, label) in arms.iter().zip(&mut labels) {
            self.w.place(label)?;
            self.w.code.mov(self.site_id(), arm.site.0)?;
            self.w.code.jmp(arm.body)?;
        }
        Ok(entry)
    }
}
