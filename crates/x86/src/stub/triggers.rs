//! The routines that keep a thread's table of open triggers. Each takes a stack pointer in `rax`.

use iced_x86::code_asm::*;

use super::writer::{Emit, Saves, Writer, own, own_at};

/// A landing ends the triggers that lie no further than this below it.
const SAME_STACK: i32 = 8 << 20;

/// The number of open triggers is one byte, so that no value of it can index out of their table.
pub fn open_count() -> AsmMemoryOperand {
    byte_ptr(own(offset!(open)))
}

pub fn trigger(index: AsmRegister64) -> AsmMemoryOperand {
    qword_ptr(own_at(index * 8, offset!(triggers)))
}

pub fn open_gate(w: &mut Writer) -> Emit<CodeLabel> {
    w.routine("ROUTINE open_gate", Saves::OnStack(&[]), |w| {
        let [mut done] = w.labels();
        w.code.movzx(edx, open_count())?;
        w.comment("a tail call from a trigger to a trigger opens nothing more");
        w.code.cmp(trigger(rdx), rax)?;
        w.code.je(done)?;
        w.comment("one that does not fit in the table is inside others that keep the gate open");
        w.code.inc(dl)?;
        w.code.jz(done)?;
        w.code.mov(trigger(rdx), rax)?;
        w.code.mov(open_count(), dl)?;
        w.place(&mut done)
    })
}

pub fn close_gate(w: &mut Writer) -> Emit<CodeLabel> {
    w.routine("ROUTINE close_gate", Saves::OnStack(&[]), |w| {
        let [mut search, mut done] = w.labels();
        w.code.movzx(edi, open_count())?;
        w.code.lea(edx, dword_ptr(rdi + 1))?;
        w.place(&mut search)?;
        w.comment("search from the latest: with coroutines, another may be the one that ends");
        w.code.dec(edx)?;
        w.code.jz(done)?;
        w.code.cmp(trigger(rdx), rax)?;
        w.code.jne(search)?;
        w.comment("the latest takes its place");
        w.code.mov(rax, trigger(rdi))?;
        w.code.mov(trigger(rdx), rax)?;
        w.code.dec(open_count())?;
        w.place(&mut done)
    })
}

pub fn land(w: &mut Writer) -> Emit<CodeLabel> {
    w.routine("ROUTINE land", Saves::OnStack(&[]), |w| {
        let [mut again, mut done] = w.labels();
        w.place(&mut again)?;
        w.code.movzx(edx, open_count())?;
        w.code.test(edx, edx)?;
        w.code.jz(done)?;
        w.comment("drop the latest if it is a little below: a longjmp to another stack ends none");
        w.code.lea(rdi, qword_ptr(rax - 1))?;
        w.code.sub(rdi, trigger(rdx))?;
        w.code.cmp(rdi, SAME_STACK)?;
        w.code.jae(done)?;
        w.code.dec(open_count())?;
        w.code.jmp(again)?;
        w.place(&mut done)
    })
}
