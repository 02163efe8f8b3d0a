//! The routines that read through the program's pointers, which may dangle.
//!
//! The kernel is asked once about each page, and its answer is kept in the thread's block. Hooks in
//! the C library void the answers for memory that is unmapped. If a page goes in some other way,
//! the load faults and the keeper steps in. That is harmless unless the thread blocks the signal:
//! the kernel then resets the program's handler. So such a thread trusts an answer only for one
//! *step* of a few milliseconds, and any other for about a second.

use callscope_contract::{Block, Header};
use iced_x86::code_asm::*;

use super::writer::{Emit, Saves, Writer, own_at};
use crate::linux::{
    EAGAIN, FUTEX_CMP_REQUEUE, FUTEX_PRIVATE_FLAG, SIGBUS, SIGSEGV, SYS_FUTEX, SYS_RT_SIGPROCMASK,
};

/// What `copy` leaves in `edx`.
pub const ENDED_AT_NUL: u32 = 0;
pub const REACHED_LIMIT: u32 = 1;
pub const FAULTED: u32 = 2;
/// In `r8`, has `copy` stop at a NUL. With zero there it copies every byte.
pub const STOP_AT_NUL: u64 = 0x8080_8080_8080_8080;

/// A step is two to the power of this many ticks.
const STEP_BITS: u32 = 23;
/// Every answer expires after two to the power of this many steps.
const EXPIRY_BITS: u32 = 8;
const PAGE_BITS: u32 = 12;
/// An entry of the cache is for 64 pages.
const ENTRY_BITS: u32 = PAGE_BITS + 6;
/// With five levels of page tables, a user address has this many bits.
const ADDRESS_BITS: u32 = 56;

pub fn set_epoch(w: &mut Writer) -> Emit<CodeLabel> {
    let new_step = new_step(w)?;
    w.routine("ROUTINE set_epoch", Saves::OnStack(&[]), |w| {
        let [mut sum] = w.labels();
        w.code.shrd(eax, edx, STEP_BITS)?;
        w.code.cmp(rax, field!(step))?;
        w.code.je(sum)?;
        w.code.call(new_step)?;
        w.place(&mut sum)?;
        w.comment("the epoch is the sum of all that voids every answer");
        w.load_header(rdx)?;
        w.code.mov(rax, field!(expiries))?;
        w.code.add(rax, header!(rdx, unmaps))?;
        w.code.add(rax, header!(rdx, dead_man))?;
        w.code.mov(field!(epoch), rax)
    })
}

/// Takes the step in `rax`, and decides whether the answers have expired.
fn new_step(w: &mut Writer) -> Emit<CodeLabel> {
    const FAULTS: i32 = 1 << (SIGSEGV - 1) | 1 << (SIGBUS - 1);
    w.routine("ROUTINE new_step", Saves::InBlock(&[rcx, rsi, rdi, r10, r11]), |w| {
        let [mut expire, mut done] = w.labels();
        w.code.mov(rdx, field!(step))?;
        w.code.mov(field!(step), rax)?;
        w.code.xor(rdx, rax)?;
        w.code.shr(rdx, EXPIRY_BITS)?;
        w.code.jnz(expire)?;
        w.jump_if_keeper_is_dead(expire)?;
        w.jump_if_sandboxed(expire)?;
        w.comment("rt_sigprocmask(any, NULL, the stack, 8). If it fails, all seem blocked");
        w.code.push(-1)?;
        w.code.xor(edi, edi)?;
        w.code.xor(esi, esi)?;
        w.code.mov(rdx, rsp)?;
        w.code.mov(r10d, 8)?;
        w.system_call(SYS_RT_SIGPROCMASK)?;
        w.code.pop(rax)?;
        w.code.test(eax, FAULTS)?;
        w.code.jz(done)?;
        w.place(&mut expire)?;
        w.code.inc(field!(expiries))?;
        w.place(&mut done)
    })
}

pub fn readable(w: &mut Writer) -> Emit<CodeLabel> {
    let ask_kernel = ask_kernel(w)?;
    w.routine("ROUTINE readable", Saves::OnStack(&[]), |w| {
        let [mut known, mut done] = w.labels();
        w.comment("neither the first page nor the kernel's half is readable");
        w.code.lea(r11, qword_ptr(rdx - (1 << PAGE_BITS)))?;
        w.code.shr(r11, ADDRESS_BITS)?;
        w.code.jnz(done)?;
        w.comment("rbp becomes the key: the epoch and the region's unmaps, over the address");
        w.code.mov(r11, rdx)?;
        w.code.shr(r11, Header::REGION_BITS)?;
        w.code.movzx(r11d, r11b)?;
        w.load_header(rbp)?;
        w.code.mov(rbp, header!(rbp + r11 * 8, region_unmaps))?;
        w.code.add(rbp, field!(epoch))?;
        w.code.shl(rbp, ADDRESS_BITS - ENTRY_BITS)?;
        w.code.mov(r11, rdx)?;
        w.code.shr(r11, ENTRY_BITS)?;
        w.code.or(rbp, r11)?;
        w.comment("r11 becomes the entry's offset, and rdx the page's number");
        w.code.and(r11d, Block::READABLE as u32 - 1)?;
        w.code.shl(r11d, 4)?;
        w.code.shr(rdx, PAGE_BITS)?;
        w.code.cmp(entry_key(), rbp)?;
        w.code.je(known)?;
        w.code.mov(entry_bits(), 0)?;
        w.code.mov(entry_key(), rbp)?;
        w.place(&mut known)?;
        w.code.mov(rbp, entry_bits())?;
        w.code.bts(rbp, rdx)?;
        w.code.jnc(ask_kernel)?;
        w.code.xor(ebp, ebp)?;
        w.place(&mut done)
    })
}

fn entry_key() -> AsmMemoryOperand {
    qword_ptr(own_at(r11, offset!(readable)))
}

fn entry_bits() -> AsmMemoryOperand {
    qword_ptr(own_at(r11, offset!(readable) + 8))
}

/// The end of `readable`, for a page that is not known. `rbp` has the bits to keep if it is there.
fn ask_kernel(w: &mut Writer) -> Emit<CodeLabel> {
    w.routine("ROUTINE ask_kernel", Saves::InBlock(&[rax, rcx, rsi, rdi, r8, r9, r10]), |w| {
        let [mut yes, mut done] = w.labels();
        w.comment("without the keeper, a page that went just after the test would be fatal");
        w.jump_if_keeper_is_dead(done)?;
        w.comment("in a sandbox the load is just tried");
        w.jump_if_sandboxed(yes)?;
        w.comment("a futex call that moves no waiter, and fails if the page cannot be read");
        w.code.push(r11)?;
        w.code.mov(rdi, rdx)?;
        w.code.shl(rdi, PAGE_BITS)?;
        w.code.mov(r8, rdi)?;
        w.code.mov(esi, FUTEX_CMP_REQUEUE | FUTEX_PRIVATE_FLAG)?;
        for register in [edx, r9d, r10d] {
            w.code.xor(register, register)?;
        }
        w.system_call(SYS_FUTEX)?;
        w.code.pop(r11)?;
        w.code.cmp(eax, -EAGAIN)?;
        w.code.je(yes)?;
        w.code.test(eax, eax)?;
        w.code.jnz(done)?;
        w.place(&mut yes)?;
        w.code.mov(entry_bits(), rbp)?;
        w.code.xor(eax, eax)?;
        w.place(&mut done)
    })
}

pub fn copy(w: &mut Writer, readable: CodeLabel) -> Emit<CodeLabel> {
    w.routine("ROUTINE copy", Saves::InBlock(&[rdi]), |w| {
        let [mut page, mut words, mut bytes, mut next, mut full, mut fault, mut done] = w.labels();
        w.comment("rdi is 0x0101.. for text and else zero, and rax counts the bytes copied");
        w.code.mov(rdi, r8)?;
        w.code.shr(rdi, 7)?;
        w.code.xor(eax, eax)?;

        w.place(&mut page)?;
        w.comment("for each page");
        w.code.cmp(rax, rcx)?;
        w.code.jae(full)?;
        w.code.lea(rdx, qword_ptr(rsi + rax))?;
        w.code.call(readable)?;
        w.code.jne(fault)?;
        w.comment("r11 is the count at which this page, or the whole copy, ends");
        w.code.lea(rdx, qword_ptr(rsi + rax))?;
        w.code.or(rdx, -(1 << PAGE_BITS))?;
        w.code.mov(r11, rax)?;
        w.code.sub(r11, rdx)?;
        w.code.cmp(r11, rcx)?;
        w.code.cmova(r11, rcx)?;

        w.place(&mut words)?;
        w.comment("for each whole word");
        w.code.lea(rdx, qword_ptr(rax + 8))?;
        w.code.cmp(rdx, r11)?;
        w.code.ja(bytes)?;
        w.risky(fault)?;
        w.code.mov(rdx, qword_ptr(rsi + rax))?;
        w.code.mov(qword_ptr(own_at(r10 + rax, 0)), rdx)?;
        w.comment("(word - 0x0101..) & !word & 0x8080.. is not zero if a byte of the word is");
        w.code.mov(rbp, rdx)?;
        w.code.sub(rbp, rdi)?;
        w.code.not(rdx)?;
        w.code.and(rdx, rbp)?;
        w.code.test(rdx, r8)?;
        w.code.jnz(bytes)?;
        w.code.add(rax, 8)?;
        w.code.jmp(words)?;

        w.place(&mut bytes)?;
        w.comment("for each byte that is left");
        w.code.cmp(rax, r11)?;
        w.code.jae(page)?;
        w.risky(fault)?;
        w.code.movzx(edx, byte_ptr(rsi + rax))?;
        w.code.mov(byte_ptr(own_at(r10 + rax, 0)), dl)?;
        w.code.cmp(edx, ENDED_AT_NUL)?;
        w.code.jne(next)?;
        w.code.test(r8, r8)?;
        w.code.jnz(done)?;
        w.place(&mut next)?;
        w.code.inc(rax)?;
        w.code.jmp(bytes)?;

        w.place(&mut fault)?;
        w.comment("edx says how the copy ended");
        w.code.mov(edx, FAULTED)?;
        w.code.jmp(done)?;
        w.place(&mut full)?;
        w.code.mov(edx, REACHED_LIMIT)?;
        w.place(&mut done)
    })
}
