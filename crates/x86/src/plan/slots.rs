//! Finds *slots*: bytes near a short jump that nothing else needs.

use std::ops::Range;

use callscope_model::FileAddress;

use super::{Door, JUMP, Planner, SHORT_JUMP};
use crate::emit::Route;

/// How far before some bytes the terminator or window that frees them is looked for.
const LOOK_BACK: u64 = 64;

impl Planner<'_> {
    /// Finds a way to a thunk that starts within `starts`.
    pub(super) fn claim_route(&mut self, starts: Range<FileAddress>) -> Option<Route> {
        if let Some(slot) = self.claim(starts.clone(), JUMP) {
            return Some(Route { relay: None, slot });
        }
        // The lowest and the highest relay reach the furthest.
        let upper_half = starts.start + (starts.end - starts.start) / 2..starts.end;
        [starts, upper_half].into_iter().find_map(|starts| {
            let relay = self.claim(starts, SHORT_JUMP)?;
            let from = relay + SHORT_JUMP;
            let slot = self.claim(from.saturating_sub(128)..from + 128, JUMP);
            if slot.is_none() {
                self.slots.remove(&relay);
            }
            Some(Route { relay: Some(relay), slot: slot? })
        })
    }

    /// The start of the first slot that overlaps `bytes`.
    pub(super) fn slot_in(&self, bytes: Range<FileAddress>) -> Option<FileAddress> {
        let mut near = self.slots.range(bytes.start.saturating_sub(JUMP)..bytes.end);
        near.find(|(_, end)| bytes.start < **end).map(|(start, _)| *start)
    }

    /// Takes `length` bytes that start within `starts`: in padding or in the unused end of a
    /// window, or else by moving other instructions out of the way.
    fn claim(&mut self, starts: Range<FileAddress>, length: u64) -> Option<FileAddress> {
        let free = self.free_bytes(starts.start..starts.end + length - 1);
        let offset = free.windows(length as usize).position(|bytes| !bytes.contains(&false));
        let slot = match offset {
            Some(offset) => starts.start + offset as u64,
            // A call that is moved this way upsets the return predictor, so calls come last.
            None => [false, true].into_iter().find_map(|with_call| {
                FileAddress::each_in(&starts)
                    .find(|slot| self.evict(*slot..*slot + length, with_call).is_some())
            })?,
        };
        self.slots.insert(slot, slot + length);
        Some(slot)
    }

    /// For each byte of `range`, whether it is neither run nor used.
    fn free_bytes(&self, range: Range<FileAddress>) -> Vec<bool> {
        let mut free = vec![false; (range.end - range.start) as usize];
        let mut set = |bytes: Range<FileAddress>, is_free: bool| {
            for byte in
                FileAddress::each_in(&(bytes.start.max(range.start)..bytes.end.min(range.end)))
            {
                free[(byte - range.start) as usize] = is_free;
            }
        };
        self.module.spare().iter().for_each(|spare| set(spare.clone(), true));
        let around = range.start.saturating_sub(LOOK_BACK)..range.end;
        for part in self.module.parts_in(&around).filter(|part| part.is_function) {
            let body = self.module.body(part);
            let first = body.listing.index_holding(around.start).unwrap_or(0);
            let instructions = body.listing.instructions.iter().enumerate().skip(first);
            for (index, instruction) in instructions.take_while(|(_, it)| it.address < range.end) {
                if !body.listing.undecodable {
                    set(instruction.end()..body.end_of_padding(index), true);
                }
            }
        }
        for (start, window) in self.windows.range(around.clone()) {
            let last = self.module.instruction_holding(window.end - 1);
            if window.door == Door::Jump && last.is_some_and(|last| !last.is_call()) {
                set(*start..window.end, true);
            }
            set(*start..*start + window.door_length(), false);
        }
        for (start, end) in self.slots.range(around) {
            set(*start..*end, false);
        }
        let must_stay = |it: &FileAddress| self.frozen.contains(it) || self.module.is_sealed(*it);
        for byte in FileAddress::each_in(&range).filter(must_stay) {
            set(byte..byte + 1, false);
        }
        free
    }

    /// Opens a window whose unused end holds `slot`.
    fn evict(&mut self, slot: Range<FileAddress>, with_call: bool) -> Option<()> {
        let door = slot.start - JUMP;
        self.module.part_at(door).filter(|part| part.is_function)?;
        let first = self.module.instruction_holding(door)?.address;
        let run = self.run_at(first).filter(|run| slot.end <= run.limit)?;
        let last = &run.instructions[run.index_holding(slot.end - 1)];
        let door_end = self.windows.get(&first).map_or(first, |it| first + it.door_length());
        let is_clear = door_end <= slot.start && self.slot_in(slot).is_none();
        (last.is_call() == with_call && is_clear && self.open(run, first..last.end())).then_some(())
    }
}
