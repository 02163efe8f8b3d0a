//! The routines that the bodies share.
//!
//! Their system calls are `futex`, `rt_sigprocmask` to read the mask and, for `$comm` and `$cpu`,
//! `prctl` and `getcpu`. They make none at all once the process has sandboxed itself.

use super::writer::{Argument, BLOCK, OTHER, VALUE, Writer};
use super::{linux, pointers, triggers, waiting};
use crate::assembler::{Label, TEMP};

/// Each routine may change `VALUE`, `OTHER` and `TEMP`, and no other register unless it says so.
/// Those from `ask` on are only for a stub that has claimed the block.
pub struct Runtime {
    /// Waits for room in the ring. Leaves `VALUE` zero if there is some, else counts a loss.
    /// Changes `RECORD`.
    pub make_room: Label,
    /// Each of these three takes a stack pointer in `VALUE`, and changes `RECORD`.
    pub open_gate: Label,
    pub close_gate: Label,
    pub land: Label,
    /// Makes the demand that is in the block, and waits for the answer. Changes `COUNT` and `RECORD`.
    pub ask: Label,
    /// Must come before a record's first `readable`. Takes the clock in `VALUE`.
    pub set_epoch: Label,
    /// Leaves `OTHER` zero if the address there can be read. Keeps `VALUE`, and changes `SCRATCH`.
    pub readable: Label,
    /// Copies up to `COUNT` bytes from `SOURCE` to `DESTINATION`. Leaves their number in `VALUE`, and
    /// a status in `OTHER`. It may write up to a word past them. Changes `SCRATCH`.
    pub copy: Label,
    /// Brings the thread's name in its block up to date.
    pub refresh_comm: Label,
    /// Leaves the CPU's number in `OTHER`, if it leaves `VALUE` zero.
    pub find_cpu: Label,
}

impl Runtime {
    pub fn emit(w: &mut Writer) -> Runtime {
        let readable = pointers::readable(w);
        Runtime {
            make_room: waiting::make_room(w),
            open_gate: triggers::open_gate(w),
            close_gate: triggers::close_gate(w),
            land: triggers::land(w),
            ask: waiting::ask(w),
            set_epoch: pointers::set_epoch(w),
            readable,
            copy: pointers::copy(w, readable),
            refresh_comm: refresh_comm(w),
            find_cpu: find_cpu(w),
        }
    }
}

fn refresh_comm(w: &mut Writer) -> Label {
    let entry = w.routine("ROUTINE refresh_comm");
    let [done] = w.labels();
    w.if_keeper_is_dead(done);
    w.if_no_system_calls(done);
    w.system_call(
        linux::PRCTL,
        &[Argument::Constant(linux::PR_GET_NAME), Argument::Buffer([0, 0])],
    );
    w.store_pair([OTHER, TEMP], BLOCK, field!(comm).cast_signed());
    w.place(done);
    w.ret();
    entry
}

fn find_cpu(w: &mut Writer) -> Label {
    let entry = w.routine("ROUTINE find_cpu");
    let [done] = w.labels();
    w.constant(VALUE, 1);
    w.if_keeper_is_dead(done);
    w.if_no_system_calls(done);
    w.system_call(linux::GETCPU, &[Argument::Buffer([0, 0]), Argument::Constant(0)]);
    w.place(done);
    w.ret();
    entry
}
