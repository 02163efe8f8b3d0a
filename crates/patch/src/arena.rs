//! Lays out one object's generated code, within reach of a jump from all of that object.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use callscope_contract::Setting;
use callscope_keeper::protocol::{ArenaPlan, Config};
use callscope_model::Address;
use callscope_sites::ObjectSites;
use callscope_sys::page_size;
use callscope_sys::procfs::Mapping;

use crate::arch::{self, FILLER, JUMP_REACH, STACK_ROOM, Stubs, USER_END};
use crate::recipes::recipes;

/// No page is larger.
const MARGIN: u64 = 1 << 16;
const REACH: u64 = JUMP_REACH - MARGIN;
/// Left alone, so that a nearly null pointer still faults.
const LOWEST: u64 = 1 << 20;
const HIGHEST: u64 = USER_END - MARGIN;

/// The addresses of a process that are in use, or about to be.
pub struct AddressSpace(Vec<Range<u64>>);

impl AddressSpace {
    pub fn new(mappings: &[Mapping]) -> AddressSpace {
        let reserved = |mapping: &Mapping| {
            let room = if mapping.path == Path::new("[stack]") { STACK_ROOM } else { 0 };
            mapping.range.start.saturating_sub(room)..mapping.range.end
        };
        AddressSpace(mappings.iter().map(reserved).collect())
    }

    /// Takes these very addresses, if they are free.
    pub fn take_at(&mut self, base: u64, size: u64) -> bool {
        let end = base.saturating_add(size);
        let is_apart = |used: &Range<u64>| used.end <= base || end <= used.start;
        let is_free = LOWEST <= base && end <= HIGHEST && self.0.iter().all(is_apart);
        if is_free {
            self.0.push(base..end);
        }
        is_free
    }

    /// Takes the nearest room below the object. Failing that it takes the farthest above, which
    /// leaves the heap the most room to grow.
    fn take(&mut self, object: &Range<u64>, size: u64) -> Option<u64> {
        let lowest = object.end.saturating_sub(REACH).max(LOWEST);
        let highest = object.start.saturating_add(REACH).min(HIGHEST);
        self.0.sort_unstable_by_key(|range| range.start);
        let mut free_from = lowest.next_multiple_of(page_size());
        let mut bases = Vec::new();
        for used in self.0.iter().chain([&(highest..u64::MAX)]) {
            let base = used.start.min(highest).saturating_sub(size) / page_size() * page_size();
            if base >= free_from {
                bases.push(base);
            }
            free_from = free_from.max(used.end);
        }
        let base = *bases.iter().rfind(|base| **base < object.start).or(bases.last())?;
        self.0.push(base..base + size);
        Some(base)
    }
}

pub fn lay_out(
    sites: &ObjectSites,
    object: &Range<u64>,
    setting: Setting,
    config: Config,
    free: &mut AddressSpace,
) -> Result<ArenaPlan, String> {
    let stubs = Stubs::generate(&recipes(&sites.points, config), setting)
        .map_err(|error| format!("its stubs cannot be assembled: {error}"))?;
    let thunks_at = stubs.code.len().next_multiple_of(64);
    let bound = thunks_at + sites.plan.code_size_bound() + sites.points.len() * Stubs::PROBE_BOUND;
    let base = free.take(object, (bound as u64).next_multiple_of(page_size()));
    let base = Address(base.ok_or("there is no free memory within a jump's reach of it")?);

    let emitted = sites.plan.emit(setting.bias, base.0 + thunks_at as u64, &mut |slot, code| {
        stubs.emit_probe(slot, base, code);
    });
    let semaphores = sites.points.iter().filter_map(|point| point.semaphore);
    let semaphores: BTreeSet<Address> = semaphores.map(|it| setting.bias.to_process(it)).collect();
    let absolutes = arch::absolutes(&stubs, emitted.absolutes.iter().map(|at| thunks_at + at));
    let Stubs { mut code, fixups, .. } = stubs;
    code.resize(thunks_at, FILLER);
    code.extend(emitted.code);
    Ok(ArenaPlan {
        base,
        header: setting.header,
        absolutes,
        code,
        stubs: base..base + thunks_at as u64,
        fixups: fixups.into_iter().map(|(load, then)| (base + load, base + then)).collect(),
        patches: emitted.patches,
        displaced: emitted.displaced,
        sites: sites.points.iter().map(|point| point.site.id.0).collect(),
        semaphores: semaphores.into_iter().collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arenas_go_just_below_their_object_and_then_below_each_other() {
        let object = 0x5555_0000_0000..0x5555_0010_0000;
        let mut free = AddressSpace(vec![object.clone()]);
        assert_eq!(free.take(&object, 0x2000), Some(object.start - 0x2000));
        assert_eq!(free.take(&object, 0x1000), Some(object.start - 0x3000));
    }

    #[test]
    fn an_arena_too_large_to_go_below_leaves_the_heap_its_room() {
        let object = 0x40_0000..0x90_0000;
        let mut free = AddressSpace(vec![object.clone(), 0x100_0000..0x110_0000]);
        assert_eq!(free.take(&object, 0x80_0000), Some(object.start + REACH - 0x80_0000));
        assert_eq!(free.take(&object, JUMP_REACH), None);
    }
}
