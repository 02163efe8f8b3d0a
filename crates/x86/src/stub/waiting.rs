//! The routines that wait for the front end: for room in the ring, or for a demand to be met.

use callscope_contract::Block;
use callscope_contract::ring::{GAP_SITE, RESERVE};
use callscope_model::SiteId;
use callscope_model::record::{self, HEADER_WORDS};
use iced_x86::code_asm::*;

use super::writer::{Emit, Saves, Writer, own_at};
use crate::linux::{FUTEX_WAIT, SYS_FUTEX};

/// How long a stub sleeps before it looks again whether the keeper is alive.
const SLEEP_NS: u32 = 100_000_000;
/// The most sleeps for one demand, where the target must not wait on the front end.
const MOST_SLEEPS: u32 = 20;

/// Sleeps while the low half of the block's word at offset `rdi` is `edx`, or until the time is up.
/// Changes `rdi`.
pub fn sleep(w: &mut Writer) -> Emit<CodeLabel> {
    let [mut timeout] = w.labels();
    w.place(&mut timeout)?;
    w.comment("DATA the timespec for a sleep");
    w.code.dq(&[0, SLEEP_NS.into()])?;
    w.routine("ROUTINE sleep", Saves::OnStack(&[rcx, rsi, r10, r11]), |w| {
        let [mut spin, mut again, mut done] = w.labels();
        w.jump_if_sandboxed(spin)?;
        w.comment("futex(the word, FUTEX_WAIT, edx, the timespec)");
        w.code.add(rdi, field!(address))?;
        w.code.mov(esi, FUTEX_WAIT)?;
        w.code.lea(r10, ptr(timeout))?;
        w.system_call(SYS_FUTEX)?;
        w.code.jmp(done)?;

        w.place(&mut spin)?;
        w.comment("in a sandbox, spin for about as long: a pause takes some tens of nanoseconds");
        w.code.mov(ecx, SLEEP_NS / 32)?;
        w.place(&mut again)?;
        w.code.cmp(dword_ptr(own_at(rdi, 0)), edx)?;
        w.code.jne(done)?;
        w.code.pause()?;
        w.code.dec(ecx)?;
        w.code.jnz(again)?;
        w.place(&mut done)
    })
}

pub fn make_room(w: &mut Writer, sleep: CodeLabel) -> Emit<CodeLabel> {
    w.routine("ROUTINE make_room", Saves::OnStack(&[]), |w| {
        let [mut again, mut room, mut lose, mut done] = w.labels();
        w.place(&mut again)?;
        w.comment("rax is the new limit. On x86 every load is an acquire");
        w.code.mov(rdx, field!(consumed))?;
        w.code.lea(rax, qword_ptr(rdx + (w.setting.ring_bytes - RESERVE)))?;
        w.code.mov(rdi, field!(cursor))?;
        w.code.cmp(rdi, rax)?;
        w.code.jb(room)?;
        w.comment("the ring is full: the reader must be able to take all of it");
        w.code.mov(field!(committed), rdi)?;
        w.code.cmp(field!(drops), 0)?;
        w.code.jne(lose)?;
        w.jump_if_keeper_is_dead(lose)?;
        w.code.mov(field!(waiting), 1)?;
        w.code.mov(edi, offset!(consumed) as u32)?;
        w.code.call(sleep)?;
        w.code.jmp(again)?;

        w.place(&mut lose)?;
        w.comment("count a loss, atomically, as threads without a ring share one block");
        w.code.lock().inc(field!(lost))?;
        w.code.or(eax, 1)?;
        w.code.jmp(done)?;

        w.place(&mut room)?;
        w.comment("there is room");
        w.code.mov(field!(limit), rax)?;
        w.code.mov(rax, field!(lost))?;
        w.code.cmp(rax, field!(lost_noted))?;
        w.code.je(done)?;
        write_gap(w)?;
        w.code.xor(eax, eax)?;
        w.place(&mut done)
    })
}

/// Takes the count of losses in `rax`, and the cursor in `rdi`.
fn write_gap(w: &mut Writer) -> Emit {
    let word = |index: u64| qword_ptr(own_at(rdi, Block::BYTES + 8 * index));
    w.comment("records have been lost since the last one: write a gap record");
    w.code.mov(field!(lost_noted), rax)?;
    w.code.and(edi, (w.setting.ring_bytes - 8) as u32)?;
    w.code.mov(word(2), rax)?;
    w.code.mov(rax, record::header(SiteId(GAP_SITE), HEADER_WORDS, 0))?;
    w.code.mov(word(0), rax)?;
    w.code.rdtsc()?;
    w.code.shl(rdx, 32)?;
    w.code.or(rax, rdx)?;
    w.code.mov(word(1), rax)?;
    w.code.mov(edi, 8 * HEADER_WORDS as u32)?;
    w.commit_rdi_bytes()
}

pub fn ask(w: &mut Writer, sleep: CodeLabel) -> Emit<CodeLabel> {
    w.routine("ROUTINE ask", Saves::OnStack(&[]), |w| {
        let [mut request, mut again, mut done] = w.labels();
        w.comment("rcx is the sleeps allowed when dropping: none if the last demand is still open");
        w.code.mov(ecx, MOST_SLEEPS)?;
        w.code.mov(rax, field!(requested))?;
        w.code.cmp(rax, field!(answered))?;
        w.code.je(request)?;
        w.code.xor(ecx, ecx)?;
        w.place(&mut request)?;
        w.code.inc(field!(requested))?;

        w.place(&mut again)?;
        w.comment("wait for the answer");
        w.code.mov(rdx, field!(answered))?;
        w.code.cmp(rdx, field!(requested))?;
        w.code.je(done)?;
        w.jump_if_keeper_is_dead(done)?;
        w.code.sub(rcx, field!(drops))?;
        w.code.js(done)?;
        w.code.mov(edi, offset!(answered) as u32)?;
        w.code.call(sleep)?;
        w.code.jmp(again)?;
        w.place(&mut done)
    })
}
