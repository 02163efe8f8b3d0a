//! The routines that stubs share. They make no system call but `futex` and, for `$comm`, `prctl`;
//! and none at all once the process has sandboxed itself.

use callscope_keeper::layout::{GAP_SITE, RESERVE, block, header};
use callscope_model::SiteId;
use callscope_model::record::{self, HEADER_WORDS};
use iced_x86::code_asm::*;

use super::{Emit, Writer, own};

/// How long a stub sleeps before it looks again whether the keeper is alive.
const WAIT_NS: i32 = 100_000_000;
/// The most sleeps for which the loader is held, where the target must not wait on the front end.
const LOADER_WAITS: u32 = 20;
/// What `copy` leaves in `edx`.
pub const ENDED_AT_NUL: u32 = 0;
pub const REACHED_LIMIT: u32 = 1;
pub const FAULTED: u32 = 2;
/// In `r8`, has `copy` stop at a NUL. With zero there it copies every byte.
pub const STOP_AT_NUL: u64 = 0x8080_8080_8080_8080;

/// Each routine may change `rax`, `rdx` and the flags, and no other register unless it says so.
pub struct Runtime {
    /// Waits for room in the ring. Sets the zero flag if there is some, else counts a loss.
    pub make_room: CodeLabel,
    /// Sets the zero flag if the address in `rdx` can be read. Keeps `rax`, and changes `r11`.
    pub readable: CodeLabel,
    /// Copies up to `rcx` bytes from `rsi` to offset `r10` of the block, and leaves the count in
    /// `rax`. It may write up to a word past them. Changes `r11`.
    pub copy: CodeLabel,
    /// Each takes a stack pointer in `rax`, and changes `rdi`.
    pub open_gate: CodeLabel,
    pub close_gate: CodeLabel,
    pub land: CodeLabel,
    /// Asks for newly loaded objects to be patched, and waits for that.
    pub await_patches: CodeLabel,
    /// Brings the thread's name in its block up to date.
    pub refresh_comm: CodeLabel,
}

impl Runtime {
    pub fn emit(w: &mut Writer) -> Emit<Runtime> {
        let sleep = sleep(w)?;
        let readable = readable(w)?;
        Ok(Runtime {
            make_room: make_room(w, sleep)?,
            readable,
            copy: copy(w, readable)?,
            open_gate: open_gate(w)?,
            close_gate: close_gate(w)?,
            land: land(w)?,
            await_patches: await_patches(w, sleep)?,
            refresh_comm: refresh_comm(w)?,
        })
    }
}

/// Emits a routine that saves and restores `saved`. Its code ends by running off its end, and pops
/// leave the flags alone.
fn routine(
    w: &mut Writer,
    saved: &[AsmRegister64],
    code: impl FnOnce(&mut Writer) -> Emit,
) -> Emit<CodeLabel> {
    let [mut entry] = w.labels();
    w.place(&mut entry)?;
    saved.iter().try_for_each(|register| w.code.push(*register))?;
    code(w)?;
    saved.iter().rev().try_for_each(|register| w.code.pop(*register))?;
    w.code.ret()?;
    Ok(entry)
}

/// Each of these two changes `rax`.
fn jump_if_dead(w: &mut Writer, to: CodeLabel) -> Emit {
    w.code.mov(rax, w.setting.header)?;
    w.code.test(dword_ptr(rax + header::DEAD_MAN), header::DIED)?;
    w.code.jnz(to)
}

fn jump_if_sandboxed(w: &mut Writer, to: CodeLabel) -> Emit {
    w.code.mov(rax, w.setting.header)?;
    w.code.cmp(qword_ptr(rax + header::SANDBOXED), 0)?;
    w.code.jne(to)
}

/// Makes the call, marked so that kernel probes do not take it for the program's.
fn system_call(w: &mut Writer, number: i64) -> Emit {
    w.code.mov(eax, number as u32)?;
    w.code.mov(own(block::IN_STUB), 1)?;
    w.code.syscall()?;
    w.code.mov(own(block::IN_STUB), 0)
}

/// Sleeps while the low half of the block's word at offset `rax` is `edx`, or until the time is up.
/// Under a sandbox it spins for the same time, by the time-stamp counter's rough reckoning.
fn sleep(w: &mut Writer) -> Emit<CodeLabel> {
    routine(w, &[rcx, rsi, rdi, r10, r11], |w| {
        let [mut spin, mut again, mut done] = w.labels();
        w.code.mov(rdi, rax)?;
        jump_if_sandboxed(w, spin)?;
        w.code.add(rdi, own(block::ADDRESS))?;
        w.code.mov(esi, libc::FUTEX_WAIT as u32)?;
        w.code.push(WAIT_NS)?;
        w.code.push(0)?;
        w.code.mov(r10, rsp)?;
        system_call(w, libc::SYS_futex)?;
        w.code.add(rsp, 16)?;
        w.code.jmp(done)?;

        w.place(&mut spin)?;
        // A pause takes some tens of nanoseconds.
        w.code.mov(ecx, WAIT_NS / 32)?;
        w.place(&mut again)?;
        w.code.cmp(dword_ptr(rdi).gs(), edx)?;
        w.code.jne(done)?;
        w.code.pause()?;
        w.code.dec(ecx)?;
        w.code.jnz(again)?;
        w.place(&mut done)
    })
}

fn make_room(w: &mut Writer, sleep: CodeLabel) -> Emit<CodeLabel> {
    routine(w, &[rdi], |w| {
        let [mut again, mut room, mut lose, mut done] = w.labels();
        w.place(&mut again)?;
        w.code.mov(rdx, own(block::TAIL))?;
        w.code.lea(rax, qword_ptr(rdx + (w.setting.ring_bytes - RESERVE)))?;
        w.code.cmp(own(block::HEAD), rax)?;
        w.code.jb(room)?;
        w.code.cmp(own(block::DROPS), 0)?;
        w.code.jne(lose)?;
        jump_if_dead(w, lose)?;
        w.code.mov(own(block::WAITING), 1)?;
        w.code.mov(eax, block::TAIL as u32)?;
        w.code.call(sleep)?;
        w.code.jmp(again)?;

        w.place(&mut lose)?;
        // Threads without a ring of their own share one counter.
        w.code.lock().inc(own(block::LOST))?;
        w.code.or(eax, 1)?;
        w.code.jmp(done)?;

        w.place(&mut room)?;
        w.code.mov(own(block::LIMIT), rax)?;
        w.code.mov(rax, own(block::LOST))?;
        w.code.cmp(rax, own(block::NOTED))?;
        w.code.je(done)?;
        w.code.mov(own(block::NOTED), rax)?;
        w.code.mov(rdi, own(block::HEAD))?;
        w.code.and(edi, (w.setting.ring_bytes - 8) as u32)?;
        let word = |index: u64| qword_ptr(rdi + block::RING + 8 * index).gs();
        w.code.mov(word(2), rax)?;
        w.code.mov(rax, record::header(SiteId(GAP_SITE), HEADER_WORDS, 0))?;
        w.code.mov(word(0), rax)?;
        w.code.rdtsc()?;
        w.code.shl(rdx, 32)?;
        w.code.or(rax, rdx)?;
        w.code.mov(word(1), rax)?;
        w.code.add(own(block::HEAD), 8 * HEADER_WORDS as i32)?;
        w.code.xor(eax, eax)?;
        w.place(&mut done)
    })
}

/// A page is looked up in the thread's cache, and else tested by a futex call that moves no waiter
/// and fails for memory that cannot be read.
fn readable(w: &mut Writer) -> Emit<CodeLabel> {
    let entry = qword_ptr(r11 * 8 + block::PAGES).gs();
    let ask_kernel = routine(w, &[rax, rcx, rsi, rdi, r8, r9, r10], |w| {
        let [mut yes, mut done] = w.labels();
        // Without the keeper, a page that is unmapped just after the test would be fatal.
        jump_if_dead(w, done)?;
        // Under a sandbox the load is just tried, and the keeper steps in if it faults.
        jump_if_sandboxed(w, yes)?;
        w.code.push(rdx)?;
        w.code.push(r11)?;
        w.code.mov(rdi, rdx)?;
        w.code.shl(rdi, 20)?;
        w.code.shr(rdi, 8)?;
        w.code.mov(r8, rdi)?;
        w.code.mov(esi, (libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG) as u32)?;
        [edx, r9d, r10d].into_iter().try_for_each(|register| w.code.xor(register, register))?;
        system_call(w, libc::SYS_futex)?;
        w.code.pop(r11)?;
        w.code.pop(rdx)?;
        w.code.cmp(eax, -libc::EAGAIN)?;
        w.code.je(yes)?;
        w.code.test(eax, eax)?;
        w.code.jnz(done)?;
        w.place(&mut yes)?;
        w.code.mov(entry, rdx)?;
        w.code.xor(eax, eax)?;
        w.place(&mut done)
    })?;
    routine(w, &[], |w| {
        let [mut done] = w.labels();
        // The key is the page's number, in 44 bits, under the epoch. Page 0 is never readable.
        w.code.shr(rdx, 12)?;
        w.code.lea(r11, qword_ptr(rdx - 1))?;
        w.code.shr(r11, 44)?;
        w.code.jnz(done)?;
        w.code.mov(r11d, edx)?;
        w.code.and(r11d, block::PAGE_ENTRIES - 1)?;
        w.code.or(rdx, own(block::EPOCH))?;
        w.code.cmp(entry, rdx)?;
        w.code.jne(ask_kernel)?;
        w.place(&mut done)
    })
}

fn copy(w: &mut Writer, readable: CodeLabel) -> Emit<CodeLabel> {
    routine(w, &[rbx, rdi], |w| {
        let [mut page, mut words, mut bytes, mut next, mut full, mut fault, mut done] = w.labels();
        w.code.mov(rdi, r8)?;
        w.code.shr(rdi, 7)?;
        w.code.xor(eax, eax)?;

        w.place(&mut page)?;
        w.code.cmp(rax, rcx)?;
        w.code.jae(full)?;
        w.code.lea(rdx, qword_ptr(rsi + rax))?;
        w.code.call(readable)?;
        w.code.jne(fault)?;
        // r11 is the count at which this page, or the whole copy, ends.
        w.code.lea(rdx, qword_ptr(rsi + rax))?;
        w.code.or(rdx, -4096)?;
        w.code.mov(r11, rax)?;
        w.code.sub(r11, rdx)?;
        w.code.cmp(r11, rcx)?;
        w.code.cmova(r11, rcx)?;

        w.place(&mut words)?;
        w.code.lea(rdx, qword_ptr(rax + 8))?;
        w.code.cmp(rdx, r11)?;
        w.code.ja(bytes)?;
        w.risky(fault)?;
        w.code.mov(rdx, qword_ptr(rsi + rax))?;
        w.code.mov(qword_ptr(r10 + rax).gs(), rdx)?;
        // (word - 0x0101..) & !word & 0x8080.. is not zero if a byte of the word is.
        w.code.mov(rbx, rdx)?;
        w.code.sub(rbx, rdi)?;
        w.code.not(rdx)?;
        w.code.and(rdx, rbx)?;
        w.code.test(rdx, r8)?;
        w.code.jnz(bytes)?;
        w.code.add(rax, 8)?;
        w.code.jmp(words)?;

        w.place(&mut bytes)?;
        w.code.cmp(rax, r11)?;
        w.code.jae(page)?;
        w.risky(fault)?;
        w.code.movzx(edx, byte_ptr(rsi + rax))?;
        w.code.mov(byte_ptr(r10 + rax).gs(), dl)?;
        w.code.cmp(edx, ENDED_AT_NUL)?;
        w.code.jne(next)?;
        w.code.test(r8, r8)?;
        w.code.jnz(done)?;
        w.place(&mut next)?;
        w.code.inc(rax)?;
        w.code.jmp(bytes)?;

        w.place(&mut fault)?;
        w.code.mov(edx, FAULTED)?;
        w.code.jmp(done)?;
        w.place(&mut full)?;
        w.code.mov(edx, REACHED_LIMIT)?;
        w.place(&mut done)
    })
}

/// The number of open triggers is one byte, so that no value of it can index out of their table.
pub fn open_count() -> AsmMemoryOperand {
    byte_ptr(block::OPEN).gs()
}

pub fn trigger(index: AsmRegister64) -> AsmMemoryOperand {
    qword_ptr(index * 8 + block::TRIGGERS).gs()
}

/// A trigger that does not fit in the table is nested in others that keep the gate open.
fn open_gate(w: &mut Writer) -> Emit<CodeLabel> {
    routine(w, &[], |w| {
        let [mut done] = w.labels();
        w.code.movzx(edx, open_count())?;
        w.code.cmp(trigger(rdx), rax)?;
        w.code.je(done)?;
        w.code.inc(dl)?;
        w.code.jz(done)?;
        w.code.mov(trigger(rdx), rax)?;
        w.code.mov(open_count(), dl)?;
        w.place(&mut done)
    })
}

/// With coroutines, the trigger that ends need not be the latest.
fn close_gate(w: &mut Writer) -> Emit<CodeLabel> {
    routine(w, &[], |w| {
        let [mut search, mut done] = w.labels();
        w.code.movzx(edi, open_count())?;
        w.code.lea(edx, dword_ptr(rdi + 1))?;
        w.place(&mut search)?;
        w.code.dec(edx)?;
        w.code.jz(done)?;
        w.code.cmp(trigger(rdx), rax)?;
        w.code.jne(search)?;
        w.code.mov(rax, trigger(rdi))?;
        w.code.mov(trigger(rdx), rax)?;
        w.code.dec(open_count())?;
        w.place(&mut done)
    })
}

/// Only the latest triggers are dropped, and only while they lie a little below the landing: a
/// `longjmp` to another stack leaves this one's frames alive.
fn land(w: &mut Writer) -> Emit<CodeLabel> {
    const SAME_STACK: i32 = 8 << 20;
    routine(w, &[], |w| {
        let [mut again, mut done] = w.labels();
        w.place(&mut again)?;
        w.code.movzx(edx, open_count())?;
        w.code.test(edx, edx)?;
        w.code.jz(done)?;
        w.code.lea(rdi, qword_ptr(rax - 1))?;
        w.code.sub(rdi, trigger(rdx))?;
        w.code.cmp(rdi, SAME_STACK)?;
        w.code.jae(done)?;
        w.code.dec(open_count())?;
        w.code.jmp(again)?;
        w.place(&mut done)
    })
}

fn await_patches(w: &mut Writer, sleep: CodeLabel) -> Emit<CodeLabel> {
    routine(w, &[rcx], |w| {
        let [mut asked, mut again, mut done] = w.labels();
        // A front end that has not answered the last request is not waited for again.
        w.code.mov(ecx, LOADER_WAITS)?;
        w.code.mov(rax, own(block::REQUEST))?;
        w.code.cmp(rax, own(block::ANSWER))?;
        w.code.je(asked)?;
        w.code.xor(ecx, ecx)?;
        w.place(&mut asked)?;
        w.code.inc(own(block::REQUEST))?;

        w.place(&mut again)?;
        w.code.mov(rdx, own(block::ANSWER))?;
        w.code.cmp(rdx, own(block::REQUEST))?;
        w.code.je(done)?;
        jump_if_dead(w, done)?;
        w.code.sub(rcx, own(block::DROPS))?;
        w.code.js(done)?;
        w.code.mov(eax, block::ANSWER as u32)?;
        w.code.call(sleep)?;
        w.code.jmp(again)?;
        w.place(&mut done)
    })
}

/// This is the one call that is not `futex`, made only for a probe that uses `$comm`.
fn refresh_comm(w: &mut Writer) -> Emit<CodeLabel> {
    routine(w, &[rcx, rsi, rdi, r11], |w| {
        let [mut done] = w.labels();
        jump_if_dead(w, done)?;
        jump_if_sandboxed(w, done)?;
        w.code.push(0)?;
        w.code.push(0)?;
        w.code.mov(edi, libc::PR_GET_NAME as u32)?;
        w.code.mov(rsi, rsp)?;
        system_call(w, libc::SYS_prctl)?;
        for offset in [0, 8] {
            w.code.pop(rax)?;
            w.code.mov(own(block::COMM + offset), rax)?;
        }
        w.place(&mut done)
    })
}
