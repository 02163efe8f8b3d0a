//! Finds five bytes near a short jump that nothing else needs.

use std::ops::Range;

use super::{Door, JUMP, Planner};

/// How far before some bytes the terminator or window that frees them is looked for.
const LOOK_BACK: u64 = 64;

impl Planner<'_> {
    /// Takes a slot that starts within `starts`: in padding or in the unused end of a window, or
    /// else by moving other instructions out of the way.
    pub(super) fn claim_slot(&mut self, starts: Range<u64>) -> Option<u64> {
        let free = self.free_bytes(starts.start..starts.end + JUMP - 1);
        let offset = free.windows(JUMP as usize).position(|bytes| !bytes.contains(&false));
        let slot = match offset {
            Some(offset) => starts.start + offset as u64,
            // A call that is moved this way upsets the return predictor, so calls come last.
            None => [false, true].into_iter().find_map(|with_call| {
                starts.clone().find(|slot| self.evict(*slot, with_call).is_some())
            })?,
        };
        self.slots.insert(slot);
        Some(slot)
    }

    /// For each byte of `range`, whether it is neither run nor used.
    fn free_bytes(&self, range: Range<u64>) -> Vec<bool> {
        let mut free = vec![false; (range.end - range.start) as usize];
        let mut set = |bytes: Range<u64>, is_free: bool| {
            for byte in bytes.start.max(range.start)..bytes.end.min(range.end) {
                free[(byte - range.start) as usize] = is_free;
            }
        };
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
            set(*start..start + window.door_length(), false);
        }
        for slot in self.slots.range(around) {
            set(*slot..slot + JUMP, false);
        }
        free
    }

    /// Opens a window whose unused end holds `slot`.
    fn evict(&mut self, slot: u64, with_call: bool) -> Option<()> {
        let door = slot.checked_sub(JUMP)?;
        self.module.part_at(door).filter(|part| part.is_function)?;
        let first = self.module.instruction_holding(door)?.address;
        let run = self.run_at(first).filter(|run| slot + JUMP <= run.limit)?;
        let last = &run.instructions[run.index_holding(slot + JUMP - 1)];
        let hits_slot = self.slots.range(door + 1..slot + JUMP).next().is_some();
        let hits_door = self.windows.get(&first).is_some_and(|it| first + it.door_length() > slot);
        (last.is_call() == with_call
            && !hits_slot
            && !hits_door
            && self.open(run, first..last.end()))
        .then_some(())
    }
}
