//! The references from one part of a module to another.

use std::ops::Range;

use callscope_code::module::{Mention, Use};
use callscope_model::FileAddress;

use crate::emit::CALL;
use crate::instruction::{Instruction, Kind};
use crate::listing::Listing;
use crate::module::{Module, Part};
use crate::references::{self, Candidate, SHORT_REACH};
use crate::scan::use_of;

impl Module {
    /// The functions and PLT stubs whose address the module's code or data holds.
    pub(crate) fn find_address_taken(&self) -> Vec<FileAddress> {
        let is_mention = |candidate: &Candidate| {
            // Cheaper than decoding every caller, and a false candidate only adds a function.
            let bytes = self.bytes_from(candidate.from);
            let is_branch = matches!(bytes, [0x80..=0x8f | 0xe8 | 0xe9, ..]);
            let constant = bytes.first_chunk().copied();
            !is_branch || constant.map(u32::from_le_bytes).map(u64::from) == Some(candidate.to.0)
        };
        let by_target = self.crossings().chunk_by(|a, b| a.to == b.to);
        let mentioned = by_target.filter(|all| all.iter().any(is_mention)).map(|all| all[0].to);
        let mut taken: Vec<FileAddress> =
            mentioned.chain(self.pointers().iter().copied()).collect();
        if let Some(table) = self.offset_table() {
            let offsets = self.code().iter().flat_map(|it| references::negative(self.bytes(it)));
            taken.extend(offsets.map(|offset| table.offset(offset)));
        }
        taken.sort_unstable();
        taken.dedup();
        let is_stub = |address: FileAddress| {
            self.part_at(address).is_some_and(|part| !part.is_function)
                && self.decode(self.past_endbr(address)).is_jmp_near_indirect()
        };
        taken.retain(|address| self.is_function_start(*address) || is_stub(*address));
        taken
    }

    /// The return addresses of the direct calls that other parts make to an address. A few may be
    /// those of bytes that only look like a call.
    pub(crate) fn returns_from(&self, function: FileAddress) -> impl Iterator<Item = FileAddress> {
        let crossings = self.crossings();
        let first = crossings.partition_point(|candidate| candidate.to < function);
        let own = crossings[first..].iter().take_while(move |it| it.to == function);
        own.filter(|it| self.bytes_from(it.from).first() == Some(&CALL)).map(|it| it.from + 5)
    }

    /// The instructions of other parts that refer to `targets`, which lie in `part`. Where bytes
    /// could not be decoded but look like a reference, a data byte with that target stands in.
    pub(crate) fn references_into(
        &self,
        part: &Part,
        targets: &Range<FileAddress>,
    ) -> Vec<Instruction> {
        let crossings = self.crossings();
        let first = crossings.partition_point(|candidate| candidate.to < targets.start);
        let far = crossings[first..].iter().copied().take_while(|it| it.to < targets.end);
        let before = targets.start.saturating_sub(SHORT_REACH)..part.range.start;
        let after = part.range.end..targets.end + SHORT_REACH;
        let near = self.code().iter().flat_map(|code| {
            [&before, &after].into_iter().flat_map(|side| {
                let side = side.start.max(code.start)..side.end.min(code.end);
                references::short(self.bytes(&side), side.start, targets)
            })
        });
        let confirm = |candidate: Candidate| {
            let listing = self.listing(self.part_at(candidate.from)?);
            let source = &listing.instructions[listing.index_holding(candidate.from)?];
            if listing.undecodable || source.kind == Kind::Data {
                return Some(Instruction {
                    target: candidate.to,
                    ..Instruction::data(source.address)
                });
            }
            targets.contains(&source.target).then_some(*source)
        };
        far.chain(near).filter_map(confirm).collect()
    }

    /// What may name one of `slots`, which is sorted, relative to `rip`. Sorted by slot.
    pub(crate) fn find_mentions(&self, slots: &[FileAddress]) -> Vec<Mention> {
        let (Some(first), Some(last)) = (slots.first(), slots.last()) else { return Vec::new() };
        let is_slot = |to| (*first..=*last).contains(&to) && slots.binary_search(&to).is_ok();
        let mut found = Vec::new();
        for code in self.code() {
            references::relative(self.bytes(code), code.start, is_slot, &mut found);
        }
        found.sort_unstable();
        found
    }

    /// The instruction that a candidate is part of, if it really names that address.
    pub(crate) fn use_behind(&self, candidate: &Mention) -> Option<Use> {
        self.instruction_holding(candidate.from).filter(|it| it.target == candidate.to).map(use_of)
    }

    /// All that may be a reference from one part to another, sorted by target.
    pub(crate) fn find_crossings(&self) -> Vec<Candidate> {
        let (Some(first), Some(last)) = (self.parts().first(), self.parts().last()) else {
            return Vec::new();
        };
        let span = first.range.start..last.range.end;
        let mut all = Vec::new();
        let mut found = Vec::new();
        for part in self.parts() {
            let range = &part.range;
            let crosses = |to| span.contains(&to) && !range.contains(&to);
            references::relative(self.bytes(range), range.start, crosses, &mut found);
            if self.is_position_dependent() {
                references::absolute(self.bytes(range), range.start, crosses, &mut found);
            }
            // It is much cheaper to weed them out now, in order, than when each is asked about.
            if let Some(listing) = part.known.listing_so_far() {
                found.retain(|candidate| self.may_matter(candidate, listing, crosses));
            }
            all.append(&mut found);
        }
        all.sort_unstable_by_key(|candidate| candidate.to);
        all
    }

    /// False only for a candidate that no question's answer depends on. `listing` holds its bytes.
    fn may_matter(
        &self,
        candidate: &Candidate,
        listing: &Listing,
        crosses: impl Fn(FileAddress) -> bool,
    ) -> bool {
        let Some(index) = listing.index_holding(candidate.from) else { return true };
        let source = &listing.instructions[index];
        let is_inside = |part: &Part| part.is_function && part.range.start != candidate.to;
        crosses(source.target)
            || source.kind == Kind::Data
            || listing.undecodable
            || !self.part_at(candidate.to).is_some_and(is_inside)
    }
}
