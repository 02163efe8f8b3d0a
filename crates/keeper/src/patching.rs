//! Changing the code of a stopped address space, and changing it back.

use std::io;
use std::ops::Range;
use std::rc::Rc;

use callscope_model::Patch;
use callscope_sys::memory::Memory;
use callscope_sys::procfs::Status;
use callscope_sys::ptrace::Tracee;
use rustc_hash::FxHashSet;

use crate::arena::Arena;
use crate::layout::block;
use crate::pages::Pages;
use crate::protocol::{Applied, Edit, SpaceId};
use crate::state::{Keeper, State};
use crate::step::{Goal, Outcome};

/// Attempts before a window that a signal frame leads into is left unpatched.
const PATIENT_ATTEMPTS: u32 = 50;
/// How much of each stack is searched for signal frames.
const STACK_SEARCHED: usize = 256 * 1024;

pub enum Attempt<T> {
    Done(T),
    /// Nothing was changed. The threads need to run a little first.
    Later,
}

impl Keeper {
    pub fn apply(
        &mut self,
        id: SpaceId,
        members: &[u32],
        edit: &Edit,
        attempts: u32,
    ) -> io::Result<Attempt<Applied>> {
        let is_removed = |arena: &Rc<Arena>| edit.remove.contains(&arena.plan.base);
        let removed: Vec<_> =
            self.space(id)?.arenas.iter().filter(|arena| is_removed(arena)).cloned().collect();
        if !self.vacate(members, &removed)? {
            return Ok(Attempt::Later);
        }
        let mut added: Vec<_> = edit.add.iter().cloned().map(Arena::new).collect();
        let mut in_use = interrupted_addresses(&self.space(id)?.memory, members)?;
        in_use.retain(|pc| added.iter().any(|arena| arena.holds(*pc)));
        for tid in members {
            let pc = Tracee(*tid).registers()?.rip;
            let is_stranded = |arena: &Arena| {
                arena.patch_at(pc).is_some_and(|patch| patch.address != pc)
                    && arena.original(pc).is_none()
            };
            in_use.extend(added.iter().any(is_stranded).then_some(pc));
        }
        if !in_use.is_empty() && attempts < PATIENT_ATTEMPTS {
            return Ok(Attempt::Later);
        }

        self.map_arenas(id, members, &added)?;
        self.take_out(id, members, &removed)?;
        let memory = &self.space(id)?.memory;
        let (mut changed, mut busy) = (Vec::new(), Vec::new());
        let written = added.iter_mut().try_for_each(|arena| {
            let mut pages = Pages::new(memory);
            changed.extend(leave_out(arena, |patch| !pages.holds(patch.address, &patch.original)));
            busy.extend(leave_out(arena, |patch| {
                in_use.iter().any(|pc| patch.range().contains(pc))
            }));
            // A thread inside a window moves to the thunk first: it can run there either way.
            for tid in members {
                move_thread(*tid, |pc| {
                    arena.original(pc).filter(|at| !at.first).map(|at| at.probes)
                })?;
            }
            pages.write(
                arena.plan.patches.iter().map(|patch| (patch.address, &patch.replacement[..])),
            )
        });
        // Even after a failure, since what was written must be known and undone.
        self.space(id)?.arenas.extend(added.into_iter().map(Rc::new));
        written?;
        self.unmap(id, members, removed.iter().map(|arena| arena.range()).collect());
        Ok(Attempt::Done(Applied::Done { changed, busy }))
    }

    /// Takes everything of ours out of a space.
    pub fn restore(&mut self, id: SpaceId, members: &[u32]) -> io::Result<Attempt<()>> {
        let (arenas, pools) =
            self.space(id).map(|space| (space.arenas.clone(), space.pools.clone()))?;
        if !self.vacate(members, &arenas)? {
            return Ok(Attempt::Later);
        }
        self.take_out(id, members, &arenas)?;
        let pools: Vec<_> = pools
            .iter()
            .map(|(pool, address)| *address..address + self.pools.bytes(*pool))
            .collect();
        if !self.space(id)?.pinned {
            for tracee in members.iter().copied().map(Tracee) {
                let mut registers = tracee.registers()?;
                if pools.iter().any(|pool| pool.contains(&registers.gs_base)) {
                    registers.gs_base = 0;
                    tracee.set_registers(&registers)?;
                }
            }
        }
        self.unmap(id, members, arenas.iter().map(|arena| arena.range()).chain(pools).collect());
        Ok(Attempt::Done(()))
    }

    /// Gets every thread out of these arenas' stubs. Returns false if one waits for room in its ring.
    fn vacate(&mut self, members: &[u32], arenas: &[Rc<Arena>]) -> io::Result<bool> {
        for tid in members {
            let registers = Tracee(*tid).registers()?;
            if arenas.iter().any(|arena| arena.holds(registers.rip)) {
                // The front end answers the loader only after this job.
                if let Some(own) =
                    self.task(*tid)?.block.and_then(|(slot, _)| self.pools.block(slot))
                {
                    own.answer(own.get(block::REQUEST));
                }
                if self.step_out(*tid, registers, Goal::Program)? == Outcome::Blocked {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Restores the code that leads to these arenas, and brings back the threads still in them.
    fn take_out(&mut self, id: SpaceId, members: &[u32], arenas: &[Rc<Arena>]) -> io::Result<()> {
        let space = self.space(id)?;
        for arena in arenas {
            let mut pages = Pages::new(&space.memory);
            // Bytes that are no longer ours belong to whatever has been mapped there since.
            let ours = arena
                .plan
                .patches
                .iter()
                .rev()
                .filter(|patch| pages.holds(patch.address, &patch.replacement));
            let ours: Vec<_> = ours.map(|patch| (patch.address, &patch.original[..])).collect();
            pages.write(ours)?;
            for tid in members {
                let pc = move_thread(*tid, |pc| arena.displaced(pc).map(|at| at.original))?;
                space.pinned |= arena.range().contains(&pc);
            }
            space.arenas.retain(|kept| !Rc::ptr_eq(kept, arena));
        }
        Ok(())
    }

    fn map_arenas(&mut self, id: SpaceId, members: &[u32], arenas: &[Arena]) -> io::Result<()> {
        if arenas.is_empty() {
            return Ok(());
        }
        // Loading a library takes the same call, so it is made even if a filter cannot be suspended.
        let tid = self.injector(members);
        let past_seccomp =
            Status::of(tid)?.is_sandboxed() && Tracee(tid).suspend_seccomp(true).is_ok();
        self.inject(tid, past_seccomp, |injection| {
            let access = (libc::PROT_READ | libc::PROT_EXEC) as u64;
            let flags =
                (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE) as u64;
            for (count, Range { start, end }) in arenas.iter().map(Arena::range).enumerate() {
                if let Err(error) = injection
                    .call(libc::SYS_mmap, &[start, end - start, access, flags, u64::MAX, 0])
                {
                    for Range { start, end } in arenas[..count].iter().map(Arena::range) {
                        injection.call(libc::SYS_munmap, &[start, end - start])?;
                    }
                    return Err(error);
                }
            }
            Ok(())
        })?;
        let memory = &self.space(id)?.memory;
        arenas.iter().try_for_each(|arena| memory.write(arena.plan.base, &arena.plan.code))
    }

    /// What cannot be unmapped safely stays, and costs only memory.
    fn unmap(&mut self, id: SpaceId, members: &[u32], ranges: Vec<Range<u64>>) {
        if !ranges.is_empty()
            && !members.is_empty()
            && self.space(id).is_ok_and(|space| !space.pinned)
        {
            let tid = self.injector(members);
            let sandboxed = Status::of(tid).is_ok_and(|status| status.is_sandboxed());
            let _ = self.inject(tid, sandboxed, |injection| {
                let unmap = |Range { start, end }| {
                    injection.call(libc::SYS_munmap, &[start, end - start]).map(drop)
                };
                ranges.into_iter().try_for_each(unmap)
            });
        }
    }

    fn injector(&self, members: &[u32]) -> u32 {
        let is_held = |tid: &&u32| matches!(self.tasks[tid].state, State::Held { .. });
        *members.iter().find(is_held).unwrap_or(&members[0])
    }
}

/// Sets a thread's program counter if `to` gives one for it, and returns what it then is.
fn move_thread(tid: u32, to: impl FnOnce(u64) -> Option<u64>) -> io::Result<u64> {
    let mut registers = Tracee(tid).registers()?;
    if let Some(pc) = to(registers.rip) {
        registers.rip = pc;
        Tracee(tid).set_registers(&registers)?;
    }
    Ok(registers.rip)
}

/// Drops the windows that have a patch which is `unfit`, and returns those patches' addresses.
fn leave_out(arena: &mut Arena, mut unfit: impl FnMut(&Patch) -> bool) -> Vec<u64> {
    let unfit = arena.plan.patches.iter().filter(|patch| unfit(patch));
    let (addresses, windows): (Vec<_>, FxHashSet<_>) =
        unfit.map(|patch| (patch.address, patch.window)).unzip();
    if !windows.is_empty() {
        let mut plan = arena.plan.clone();
        Rc::make_mut(&mut plan).patches.retain(|patch| !windows.contains(&patch.window));
        *arena = Arena::new(plan);
    }
    addresses
}

/// Where the signal handlers that are now running will return to.
fn interrupted_addresses(memory: &Memory, members: &[u32]) -> io::Result<Vec<u64>> {
    /// The saved code and stack segments, which come two words after the saved `rip`.
    const SEGMENTS: u64 = 0x002b_0000_0000_0033;
    let mut stack = vec![0; STACK_SEARCHED];
    let mut addresses = Vec::new();
    for tid in members {
        let length = memory.read_some(Tracee(*tid).registers()?.rsp & !7, &mut stack);
        let frames = stack[..length]
            .as_chunks()
            .0
            .windows(3)
            .filter(|words| words[2] == SEGMENTS.to_le_bytes());
        addresses.extend(frames.map(|words| u64::from_le_bytes(words[0])));
    }
    Ok(addresses)
}
