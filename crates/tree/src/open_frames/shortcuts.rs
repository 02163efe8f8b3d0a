//! Leaves out the records of a run that have no effect on what is open after it.

use std::io;

use callscope_model::{Record, Role, Space};
use smallvec::SmallVec;

use super::Run;
use super::entries::Entries;
use crate::RuntimeLane;
use crate::definitions::{Definitions, Payload};
use crate::nesting::{FAR, NEAR, Nesting, ThreadState};

/// Applies a run, or as few of its records as have the same effect.
pub(super) fn apply(
    nesting: &mut Nesting<Entries>,
    thread: &mut ThreadState,
    run: Run<'_>,
    known: &Definitions,
) -> io::Result<()> {
    let mut payloads = Record::all(run.words).filter_map(|record| known.payload(record));
    if nesting.may_repeat(thread) {
        return payloads.try_for_each(|payload| nesting.apply(thread, payload));
    }
    if run.is_native && takes_small_steps(run.stack_pointers) {
        // The first record takes the thread to the stack that all of them are on.
        let Some(first) = payloads.next() else { return Ok(()) };
        nesting.apply(thread, first)?;
        if nesting.is_on_current_stack(thread, first.record.stack_pointer()) {
            return apply_outermost(nesting, thread, run, known);
        }
    }
    for (payload, _) in without_leaves(payloads) {
        nesting.apply(thread, payload)?;
    }
    Ok(())
}

/// Whether each stack pointer is so near the one before that both are on the same stack.
fn takes_small_steps(stack_pointers: &[u64]) -> bool {
    // With no branch, this is done several at a time. It relies on `NEAR` being a power of two.
    let step = |[from, to]: &[u64; 2]| to.wrapping_sub(*from).wrapping_add(NEAR);
    stack_pointers.array_windows().map(step).fold(0, |bits, step| bits | step) < 2 * NEAR
}

/// Applies all but the first of some records that are on the thread's current stack.
///
/// A record has no more effect once a later one is further out, or returns at the same place. So
/// the run is searched from its end, and only a few of its records are looked at.
fn apply_outermost(
    nesting: &mut Nesting<Entries>,
    thread: &mut ThreadState,
    run: Run<'_>,
    known: &Definitions,
) -> io::Result<()> {
    let mut left = SmallVec::<[Payload<'_>; 32]>::new();
    let mut earlier = &run.stack_pointers[1..];
    let mut lowest_in_effect = earlier.last().copied().unwrap_or(0);
    while let Some(index) = last_at_or_above(earlier, lowest_in_effect)
        && let Some((record, _)) = Record::split(&run.words[run.starts[index + 1]..])
        && let Some(payload) = known.payload(record)
    {
        let is_return = payload.site().role == Role::Return;
        lowest_in_effect = record.stack_pointer().saturating_add(is_return.into());
        earlier = &earlier[..index];
        left.push(payload);
    }
    if let Some(outermost) = left.last() {
        nesting.end_frames_below(thread, outermost.record.stack_pointer())?;
    }
    left.into_iter().rev().try_for_each(|payload| nesting.apply(thread, payload))
}

/// The index of the last stack pointer that is no lower than `lowest`, which is near them all.
#[inline]
fn last_at_or_above(stack_pointers: &[u64], lowest: u64) -> Option<usize> {
    // The signs of the differences can be tested several at a time.
    let are_below = |group: &&[u64; 16]| {
        group.iter().fold(u64::MAX, |signs, sp| signs & sp.wrapping_sub(lowest)).cast_signed() < 0
    };
    let (_, groups) = stack_pointers.as_rchunks();
    let passed = groups.iter().rev().take_while(are_below).count();
    stack_pointers[..stack_pointers.len() - 16 * passed].iter().rposition(|sp| *sp >= lowest)
}

/// The sequence of frames that a record belongs to, as far as the record itself says.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Track {
    Native,
    Kernel { context: u16 },
    Runtime(RuntimeLane),
}

/// A record's track, and its stack pointer or what stands for that.
type Place = (Track, u64);

#[inline]
fn place_of(payload: Payload<'_>) -> Option<Place> {
    let Payload { known, record } = payload;
    if known.site.space == Space::Kernel {
        Some((Track::Kernel { context: record.context() }, record.stack_pointer()))
    } else if known.site.layout.runtime.is_some() {
        payload.runtime_place().map(|(lane, key)| (Track::Runtime(lane), key))
    } else {
        Some((Track::Native, record.stack_pointer()))
    }
}

/// Leaves out each call whose return comes straight after it, once its own callees are left out,
/// if the record before it shows that it neither switched stacks nor replaced a frame.
fn without_leaves<'a>(payloads: impl Iterator<Item = Payload<'a>>) -> Vec<(Payload<'a>, Place)> {
    let mut left: Vec<(Payload<'a>, Place)> = Vec::with_capacity(64);
    for payload in payloads {
        let Some(place) = place_of(payload) else { continue };
        let site = payload.site();
        if site.role == Role::Return
            && let [.., before, (entry, entry_place)] = &left[..]
            && *entry_place == place
            && is_ended_by(*entry, payload)
            && is_plain_callee(place, before)
        {
            left.pop();
        } else {
            left.push((payload, place));
        }
    }
    left
}

/// Whether `entry` begins a call that this return at the same place is sure to end.
#[inline]
fn is_ended_by(entry: Payload<'_>, exit: Payload<'_>) -> bool {
    match entry.site().role {
        Role::Entry => entry.site().function == exit.site().function,
        Role::LibraryCall => true,
        _ => false,
    }
}

#[inline]
fn is_plain_callee(
    (track, sp): Place,
    (before, (its_track, its_sp)): &(Payload<'_>, Place),
) -> bool {
    if track != *its_track {
        // A thread that has just run user code has no kernel frames.
        return track == Track::Kernel { context: 0 } && *its_track == Track::Native;
    }
    let Some(gap) = its_sp.checked_sub(sp) else { return false };
    let is_same_stack = track != Track::Native || gap < FAR;
    match before.site().role {
        Role::Entry => is_same_stack && gap > 0,
        Role::Return => is_same_stack && before.site().function.is_some(),
        _ => false,
    }
}
