//! Changing the code of a space whose threads are all stopped, and changing it back.

use std::ops::Range;
use std::rc::Rc;

use callscope_contract::Patch;
use callscope_model::Address;
use callscope_sys::ptrace::Tracee;
use rustc_hash::FxHashSet;

use crate::arena::Arena;
use crate::error::{Error, Result};
use crate::inject::{IfFiltered, inject};
use crate::job::{Attempt, Edit};
use crate::pages::{Found, Pages};
use crate::protocol::Miss;
use crate::space::Space;
use crate::step::{self, Goal, Outcome};
use crate::tools::Tools;
use crate::{arch, blocks, semaphores};

/// Attempts before a window that a signal frame leads into is left unpatched.
const PATIENT_ATTEMPTS: u32 = 50;
/// How much of each stack is searched for signal frames.
const STACK_SEARCHED: usize = 256 * 1024;

/// Makes an edit. Returns the patches that had to be left out.
pub fn apply(
    space: &mut Space,
    tools: &mut Tools,
    edit: &Edit,
    attempts: u32,
) -> Result<Attempt<Vec<(Address, Miss)>>> {
    let members = space.members();
    let mut removed = space.added.arenas.clone();
    removed.retain(|arena| edit.remove.contains(&arena.plan.base));
    if !vacate(space, tools, &members, &removed)? {
        return Ok(Attempt::Later);
    }
    let in_use = addresses_in_use(space, &members, &edit.add)?;
    if !in_use.is_empty() && attempts < PATIENT_ATTEMPTS {
        return Ok(Attempt::Later);
    }

    if edit.reserve {
        blocks::reserve(space, tools)?;
    }
    map_arenas(space, tools, &edit.add)?;
    take_out(space, &members, &removed)?;
    let mut misses = Vec::new();
    for arena in &edit.add {
        put_in(space, &members, arena.clone(), &in_use, &mut misses)?;
    }
    unmap(space, tools, removed.iter().map(|arena| arena.range()).collect())?;
    Ok(Attempt::Done(misses))
}

/// Takes everything of ours out of a space, as far as that is safe.
pub fn restore(space: &mut Space, tools: &mut Tools) -> Result<Attempt<()>> {
    let members = space.members();
    if members.is_empty() {
        return Ok(Attempt::Done(()));
    }
    let arenas = space.added.arenas.clone();
    if !arenas.is_empty() && !space.memory.is_open() {
        return Err(Error::failed("its memory cannot be opened, as when it is not dumpable"));
    }
    if !vacate(space, tools, &members, &arenas)? {
        return Ok(Attempt::Later);
    }
    take_out(space, &members, &arenas)?;
    let pools: Vec<_> = space.added.pools.iter().map(|pool| pool.range.clone()).collect();
    if !space.added.pinned {
        for tid in members {
            let pointer = arch::block_pointer(tid, &space.memory)?;
            if pools.iter().any(|pool| pool.contains(&pointer)) {
                arch::set_block_pointer(tid, &space.memory, Address::ZERO)?;
            }
        }
    }
    unmap(space, tools, arenas.iter().map(|arena| arena.range()).chain(pools).collect())?;
    Ok(Attempt::Done(()))
}

/// Gets every thread out of these arenas' stubs. Returns false if one waits for room in its ring.
fn vacate(space: &Space, tools: &mut Tools, members: &[u32], arenas: &[Rc<Arena>]) -> Result<bool> {
    for tid in members {
        let registers = Tracee(*tid).registers()?;
        if arenas.iter().any(|arena| arena.holds(registers.pc())) {
            // The front end would answer a demand only after this job.
            step::answer(space, tools, *tid);
            if step::step_out(space, tools, *tid, registers, Goal::Program)? == Outcome::Blocked {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

/// The addresses inside new patches at which some thread will go on, and cannot be moved from.
fn addresses_in_use(space: &Space, members: &[u32], arenas: &[Rc<Arena>]) -> Result<Vec<Address>> {
    let mut in_use = Vec::new();
    if arenas.is_empty() {
        return Ok(in_use);
    }
    let mut stack = vec![0; STACK_SEARCHED];
    for tid in members {
        let registers = Tracee(*tid).registers()?;
        let length = space.memory.read_some(Address(registers.sp().0 & !7), &mut stack);
        let returns = arch::interrupted_addresses(&stack[..length]);
        in_use.extend(returns.filter(|pc| arenas.iter().any(|arena| arena.holds(*pc))));

        let pc = registers.pc();
        let strands = |arena: &Rc<Arena>| {
            arena.patch_at(pc).is_some_and(|patch| patch.address != pc)
                && arena.original(pc).is_none()
        };
        if arenas.iter().any(strands) {
            in_use.push(pc);
        }
    }
    Ok(in_use)
}

/// Writes the patches of an arena that is mapped, but for the windows where that is not safe.
fn put_in(
    space: &mut Space,
    members: &[u32],
    mut arena: Rc<Arena>,
    in_use: &[Address],
    misses: &mut Vec<(Address, Miss)>,
) -> Result {
    let mut pages = Pages::read(&space.memory, &arena.plan.patches);
    let mut unfit = FxHashSet::default();
    for patch in &arena.plan.patches {
        let miss = if !pages.holds_original(patch) {
            Miss::Changed
        } else if in_use.iter().any(|pc| patch.range().contains(pc)) {
            Miss::Busy
        } else {
            continue;
        };
        misses.push((patch.address, miss));
        unfit.insert(patch.window);
    }
    if !unfit.is_empty() {
        arena = Rc::new(arena.with_patches(|patch| !unfit.contains(&patch.window)));
    }
    if !arena.plan.semaphores.is_empty() {
        let raised = semaphores::raise(&space.memory, &arena.plan.semaphores);
        Rc::make_mut(&mut arena).plan.semaphores = raised;
    }
    // It goes in the undo log first, since whatever is written must be undone even after a failure.
    space.added.arenas.push(arena.clone());
    // A thread inside a window moves to the thunk, where it can run either way.
    for tid in members {
        move_thread(*tid, |pc| arena.original(pc).filter(|at| !at.first).map(|at| at.probes))?;
    }
    let patches = arena.plan.patches.iter();
    Ok(pages.write(patches.map(|patch| (patch.address, &patch.replacement[..])))?)
}

/// Restores the code that leads to these arenas, and brings back the threads still in them.
fn take_out(space: &mut Space, members: &[u32], arenas: &[Rc<Arena>]) -> Result {
    for arena in arenas {
        let patches = &arena.plan.patches;
        let mut pages = Pages::read(&space.memory, patches);
        // A program that has written over a patch, as a mocking library does, may have kept its
        // bytes to put back later. So the rest of that window stays, and all that it leads to.
        let overwritten = patches.iter().filter(|patch| pages.find(patch) == Found::Other);
        let kept: FxHashSet<usize> = overwritten.map(|patch| patch.window).collect();
        let is_undone = |patch: &&Patch| {
            !kept.contains(&patch.window) && pages.find(patch) == Found::Replacement
        };
        let undone: Vec<&Patch> = patches.iter().rev().filter(is_undone).collect();
        pages.write(undone.iter().map(|patch| (patch.address, &patch.original[..])))?;
        // With no patch left, the object has been unloaded, and that memory may be another's.
        if !undone.is_empty() {
            semaphores::lower(&space.memory, &arena.plan.semaphores);
        }

        space.added.arenas.retain(|other| !Rc::ptr_eq(other, arena));
        if !kept.is_empty() {
            log::info!("process {} has written over a patch, so its stubs stay", space.pid());
            space.added.pinned = true;
            let mut rest = arena.with_patches(|patch| kept.contains(&patch.window));
            rest.plan.semaphores.clear();
            space.added.arenas.push(Rc::new(rest));
        }
        for tid in members {
            let original = |pc| arena.displaced(pc).map(|at| at.original);
            let is_whole = |pc: &Address| {
                arena.patch_at(*pc).is_none_or(|patch| !kept.contains(&patch.window))
            };
            let pc = move_thread(*tid, |pc| original(pc).filter(is_whole))?;
            space.added.pinned |= arena.range().contains(&pc);
        }
    }
    Ok(())
}

fn map_arenas(space: &mut Space, tools: &Tools, arenas: &[Rc<Arena>]) -> Result {
    if arenas.is_empty() {
        return Ok(());
    }
    let access = (libc::PROT_READ | libc::PROT_EXEC) as u64;
    let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE) as u64;
    // Loading a library takes the same call, so a filter must allow it.
    inject(space, &tools.signals, space.injector()?, IfFiltered::Proceed, |injection| {
        for (done, arena) in arenas.iter().enumerate() {
            let Range { start, end } = arena.range();
            let arguments = [start.0, end - start, access, flags, u64::MAX, 0];
            if let Err(error) = injection.call(libc::SYS_mmap, &arguments) {
                for mapped in &arenas[..done] {
                    injection.unmap(&mapped.range())?;
                }
                return Err(error);
            }
        }
        Ok(())
    })?;
    for arena in arenas {
        space.memory.write(arena.plan.base, &arena.plan.code)?;
    }
    Ok(())
}

/// What cannot be unmapped safely stays, and costs only memory.
fn unmap(space: &mut Space, tools: &Tools, ranges: Vec<Range<Address>>) -> Result {
    if ranges.is_empty() || space.added.pinned {
        return Ok(());
    }
    let tid = space.injector()?;
    let unmapped = inject(space, &tools.signals, tid, IfFiltered::Refuse, |injection| {
        ranges.iter().try_for_each(|range| injection.unmap(range))
    });
    if let Err(Error::Failed(why)) = &unmapped {
        log::info!("process {}: memory that is no longer used stays mapped: {why}", space.pid());
        return Ok(());
    }
    unmapped
}

/// Sets a thread's program counter if `to` gives one for it, and returns what it then is.
fn move_thread(tid: u32, to: impl FnOnce(Address) -> Option<Address>) -> Result<Address> {
    let mut registers = Tracee(tid).registers()?;
    if let Some(pc) = to(registers.pc()) {
        registers.set_pc(pc);
        Tracee(tid).set_registers(&registers)?;
    }
    Ok(registers.pc())
}
