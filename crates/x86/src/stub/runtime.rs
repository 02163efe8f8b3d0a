//! The routines that the bodies share.
//!
//! Their system calls are `futex`, `rt_sigprocmask` to read the mask and, for `$comm`, `prctl`.
//! They make none at all once the process has sandboxed itself.

use iced_x86::code_asm::*;

use super::writer::{Emit, Saves, Writer, own};
use super::{pointers, triggers, waiting};
use crate::linux::{PR_GET_NAME, SYS_PRCTL};

/// Each routine may change `rax`, `rdx` and the flags, and no other register unless it says so.
/// Those from `ask` on are only for a stub that has claimed the block.
pub struct Runtime {
    /// Waits for room in the ring. Sets the zero flag if there is some, else counts a loss. Changes
    /// `rdi`.
    pub make_room: CodeLabel,
    /// Each of these three takes a stack pointer in `rax`, and changes `rdi`.
    pub open_gate: CodeLabel,
    pub close_gate: CodeLabel,
    pub land: CodeLabel,
    /// Makes the demand that is in the block, and waits for the answer. Changes `rcx` and `rdi`.
    pub ask: CodeLabel,
    /// Must come before a record's first `readable`. Takes the time-stamp counter in `edx:eax`.
    pub set_epoch: CodeLabel,
    /// Sets the zero flag if the address in `rdx` can be read. Keeps `rax`, and changes `rbp` and
    /// `r11`.
    pub readable: CodeLabel,
    /// Copies up to `rcx` bytes from `rsi` to offset `r10` of the block, and leaves the count in
    /// `rax`. It may write up to a word past them. Changes `rbp` and `r11`.
    pub copy: CodeLabel,
    /// Brings the thread's name in its block up to date.
    pub refresh_comm: CodeLabel,
}

impl Runtime {
    pub fn emit(w: &mut Writer) -> Emit<Runtime> {
        let sleep = waiting::sleep(w)?;
        let readable = pointers::readable(w)?;
        Ok(Runtime {
            make_room: waiting::make_room(w, sleep)?,
            open_gate: triggers::open_gate(w)?,
            close_gate: triggers::close_gate(w)?,
            land: triggers::land(w)?,
            ask: waiting::ask(w, sleep)?,
            set_epoch: pointers::set_epoch(w)?,
            readable,
            copy: pointers::copy(w, readable)?,
            refresh_comm: refresh_comm(w)?,
        })
    }
}

fn refresh_comm(w: &mut Writer) -> Emit<CodeLabel> {
    w.routine("ROUTINE refresh_comm", Saves::InBlock(&[rcx, rsi, rdi, r11]), |w| {
        let [mut done] = w.labels();
        w.jump_if_keeper_is_dead(done)?;
        w.jump_if_sandboxed(done)?;
        w.comment("prctl(PR_GET_NAME) to the stack, as the block's own address could be damaged");
        w.code.push(0)?;
        w.code.push(0)?;
        w.code.mov(edi, PR_GET_NAME)?;
        w.code.mov(rsi, rsp)?;
        w.system_call(SYS_PRCTL)?;
        for half in [0, 8] {
            w.code.pop(rax)?;
            w.code.mov(qword_ptr(own(offset!(comm) + half)), rax)?;
        }
        w.place(&mut done)
    })
}
