//! Notes in a stopped thread's ring what has happened to it, so that it has its exact place among
//! the thread's calls.

use std::sync::atomic::Ordering::Relaxed;

use callscope_model::SiteId;
use callscope_model::record::{self, HEADER_WORDS};
use callscope_sys::clock;
use callscope_sys::ptrace::Tracee;

use crate::space::Space;
use crate::tools::Tools;

/// Writes a marker with this site and this third word, or counts it as lost.
pub fn note(space: &Space, tools: &Tools, tid: u32, site: u32, word: u64) {
    let Some(own) = space.tasks.get(&tid).and_then(|task| task.own) else { return };
    let Some(ring) = tools.pools.get(own.slot.pool).and_then(|pool| pool.ring(own.slot.index))
    else {
        return;
    };
    let marker = [record::header(SiteId(site), HEADER_WORDS, 0), clock::ticks().0, word];
    if may_be_writing(space, tid) || !ring.append(&marker) {
        ring.block.lost.fetch_add(1, Relaxed);
    }
}

/// A thread that could not be got out of a stub may be half way through a record.
fn may_be_writing(space: &Space, tid: u32) -> bool {
    if !space.added.pinned {
        return false;
    }
    let Ok(registers) = Tracee(tid).registers() else { return true };
    let pc = registers.pc();
    space.arena_holding(pc).is_some_and(|arena| arena.is_instrumentation(pc))
}
