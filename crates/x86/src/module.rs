//! An executable or library, cut into parts that are analysed when first needed.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use callscope_model::FileAddress;
use iced_x86::{Decoder, DecoderOptions};

use crate::body::{Arrivals, Body};
use crate::emit::CALL;
use crate::instruction::{Instruction, Kind};
use crate::listing::Listing;
use crate::references::{self, Candidate, SHORT_REACH};
use crate::scan::Use;

/// The contents of a module, by file address.
pub trait Memory: Send + Sync {
    /// The bytes from `address` to the end of its segment. Empty if there are none.
    fn bytes_from(&self, address: FileAddress) -> &[u8];
}

/// The extent of a function, or of a cold part of one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bounds {
    /// Its code.
    pub range: Range<FileAddress>,
    /// For a cold part, where its function starts.
    pub parent: Option<FileAddress>,
}

/// What a module's headers and tables say about its code. Nothing needs to be sorted.
#[derive(Clone, Debug, Default)]
pub struct Description {
    /// All that is loaded.
    pub extent: Range<FileAddress>,
    /// Where instructions may be. Each range starts with one.
    pub code: Vec<Range<FileAddress>>,
    /// Bytes beside the code that are mapped executable, and that nothing uses. Those that lie
    /// beyond a segment are zero.
    pub spare: Vec<Range<FileAddress>>,
    /// The functions that symbols and unwind tables tell of.
    pub functions: Vec<Bounds>,
    /// Where control may arrive unseen: exported symbols, landing pads, the entry point.
    pub entries: Vec<FileAddress>,
    /// The code addresses that data holds.
    pub pointers: Vec<FileAddress>,
    /// The words among the code that the loader writes to.
    pub text_relocations: Vec<FileAddress>,
    /// The critical sections of restartable sequences, with the instruction that arms each, and
    /// the signatures before their abort handlers. The kernel knows these by their addresses.
    pub restartable: Vec<Range<FileAddress>>,
    /// The code that the program hashes or copies, in which no byte may change.
    pub sealed: Vec<Range<FileAddress>>,
    /// Functions that never return, and the slots through which such functions are called.
    pub never_return: Vec<FileAddress>,
    /// It is always loaded at its file addresses, so constants may be addresses.
    pub position_dependent: bool,
    /// It is marked for indirect branch tracking, so a processor may insist on its `endbr64`s.
    pub tracks_indirect_branches: bool,
}

/// A function, a cold part of one, or whatever lies between two of those.
#[derive(Debug)]
pub(crate) struct Part {
    pub range: Range<FileAddress>,
    pub is_function: bool,
    pub is_cold: bool,
    /// The indexes of all the parts of its function, if that has several.
    family: Option<Arc<[usize]>>,
    listing: OnceLock<Box<Listing>>,
    arrivals: OnceLock<Box<Arrivals>>,
}

impl Part {
    fn new(range: Range<FileAddress>, is_function: bool) -> Part {
        Part {
            range,
            is_function,
            is_cold: false,
            family: None,
            listing: OnceLock::new(),
            arrivals: OnceLock::new(),
        }
    }
}

/// The code of one executable or library. Addresses are file addresses.
pub struct Module {
    memory: Box<dyn Memory>,
    description: Description,
    /// Sorted. Together they cover the code.
    parts: Vec<Part>,
    /// Where each part ends: a search reads far less memory here.
    ends: Vec<FileAddress>,
    /// References from one part to another, sorted by target.
    crossings: OnceLock<Vec<Candidate>>,
}

impl Module {
    /// Decodes nothing yet.
    pub fn new(memory: Box<dyn Memory>, mut description: Description) -> Module {
        let Description { code, entries, pointers, text_relocations, never_return, .. } =
            &mut description;
        for addresses in [entries, pointers, text_relocations, never_return] {
            addresses.sort_unstable();
            addresses.dedup();
        }
        code.sort_unstable_by_key(|range| range.start);
        let mut floor = FileAddress(1);
        code.retain_mut(|range| {
            range.start = range.start.max(floor);
            let present = memory.bytes_from(range.start).len() as u64;
            range.end = range
                .end
                .min(range.start.saturating_add(present))
                .min(FileAddress(i64::MAX as u64));
            floor = floor.max(range.end);
            !range.is_empty()
        });
        let mut functions = std::mem::take(&mut description.functions);
        functions.sort_by_key(|function| function.range.start);
        let parts = cut(&description.code, &functions);
        let ends = parts.iter().map(|part| part.range.end).collect();
        let mut module = Module { memory, description, parts, ends, crossings: OnceLock::new() };
        module.link_cold_parts(&functions);
        module
    }

    fn link_cold_parts(&mut self, functions: &[Bounds]) {
        let mut families = BTreeMap::<usize, Vec<usize>>::new();
        for Bounds { range, parent } in functions {
            let parent = parent.and_then(|parent| self.index_of(parent));
            if let Some((parent, cold)) = parent.zip(self.index_of(range.start))
                && parent != cold
            {
                families.entry(parent).or_insert_with(|| vec![parent]).push(cold);
                self.parts[cold].is_cold = true;
            }
        }
        for family in families.into_values().map(Arc::<[usize]>::from) {
            for index in family.iter() {
                self.parts[*index].family = Some(Arc::clone(&family));
            }
        }
    }

    /// Does now the pass over all the code that the first question about any of it would need.
    pub fn prepare(&self) {
        self.crossings();
    }

    /// Analyses every function now, and not when it is first asked about.
    pub fn prepare_functions(&self) {
        for part in self.parts.iter().filter(|part| part.is_function) {
            self.body(part);
        }
    }

    /// `address`, or the next instruction if an `endbr64`, which stays in place, is there.
    pub fn past_endbr(&self, address: FileAddress) -> FileAddress {
        const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
        address + if self.bytes_from(address).starts_with(&ENDBR64) { 4 } else { 0 }
    }

    /// The functions and PLT stubs whose address the module's code or data holds.
    pub fn address_taken_functions(&self) -> Vec<FileAddress> {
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
        taken.sort_unstable();
        taken.dedup();
        let is_stub = |address: FileAddress| {
            self.part_at(address).is_some_and(|part| !part.is_function)
                && self.decode(self.past_endbr(address)).is_jmp_near_indirect()
        };
        taken.retain(|address| self.is_function_start(*address) || is_stub(*address));
        taken
    }

    pub(crate) fn is_function_start(&self, address: FileAddress) -> bool {
        let part = self.part_at(address);
        part.is_some_and(|part| part.is_function && !part.is_cold && part.range.start == address)
    }

    pub(crate) fn is_code(&self, address: FileAddress) -> bool {
        self.description.code.iter().any(|range| range.contains(&address))
    }

    pub(crate) fn code(&self) -> &[Range<FileAddress>] {
        &self.description.code
    }

    pub(crate) fn is_position_dependent(&self) -> bool {
        self.description.position_dependent
    }

    pub(crate) fn tracks_indirect_branches(&self) -> bool {
        self.description.tracks_indirect_branches
    }

    pub(crate) fn spare(&self) -> &[Range<FileAddress>] {
        &self.description.spare
    }

    pub(crate) fn entries(&self) -> &[FileAddress] {
        &self.description.entries
    }

    pub(crate) fn pointers(&self) -> &[FileAddress] {
        &self.description.pointers
    }

    /// Whether the loader leaves these bytes as the file has them.
    pub(crate) fn is_as_in_file(&self, bytes: &Range<FileAddress>) -> bool {
        let relocations = &self.description.text_relocations;
        relocations.is_empty()
            || within(relocations, &(bytes.start.saturating_sub(7)..bytes.end)).is_empty()
    }

    /// Whether a copy of the instruction anywhere near the module can do the same.
    pub(crate) fn can_move(&self, instruction: &Instruction) -> bool {
        let extent = &self.description.extent;
        (instruction.target == FileAddress::ZERO
            || (extent.start..=extent.end).contains(&instruction.target))
            && self.is_as_in_file(&(instruction.address..instruction.end()))
            && !self.is_restartable(instruction)
            && !self.is_sealed(instruction.address)
    }

    pub(crate) fn is_sealed(&self, address: FileAddress) -> bool {
        self.description.sealed.iter().any(|range| range.contains(&address))
    }

    /// Whether the kernel must find an instruction at its own address, to restart a sequence.
    pub(crate) fn is_restartable(&self, instruction: &Instruction) -> bool {
        let overlaps = |range: &Range<FileAddress>| {
            range.start < instruction.end() && instruction.address < range.end
        };
        self.description.restartable.iter().any(overlaps)
    }

    /// Whether a call is of a function that never returns, directly or by way of a PLT stub.
    pub(crate) fn never_returns(&self, call: &Instruction) -> bool {
        let is_listed = |address| self.description.never_return.binary_search(&address).is_ok();
        let through_stub = || {
            let jump = self.decode(self.past_endbr(call.target));
            jump.is_jmp_near_indirect() && is_listed(FileAddress(jump.ip_rel_memory_address()))
        };
        is_listed(call.target) || call.kind == Kind::Call && through_stub()
    }

    /// The return addresses of the direct calls that other parts make to an address. A few may be
    /// those of bytes that only look like a call.
    pub(crate) fn returns_from(&self, function: FileAddress) -> impl Iterator<Item = FileAddress> {
        let crossings = self.crossings();
        let first = crossings.partition_point(|candidate| candidate.to < function);
        let own = crossings[first..].iter().take_while(move |it| it.to == function);
        own.filter(|it| self.bytes_from(it.from).first() == Some(&CALL)).map(|it| it.from + 5)
    }

    pub(crate) fn bytes_from(&self, address: FileAddress) -> &[u8] {
        self.memory.bytes_from(address)
    }

    /// As much of `range` as there is.
    pub(crate) fn bytes(&self, range: &Range<FileAddress>) -> &[u8] {
        let bytes = self.bytes_from(range.start);
        &bytes[..bytes.len().min(range.end.beyond(range.start).unwrap_or(0) as usize)]
    }

    pub(crate) fn decoder(&self, address: FileAddress) -> Decoder<'_> {
        Decoder::with_ip(64, self.bytes_from(address), address.0, DecoderOptions::NONE)
    }

    pub(crate) fn decode(&self, address: FileAddress) -> iced_x86::Instruction {
        self.decoder(address).decode()
    }

    fn index_of(&self, address: FileAddress) -> Option<usize> {
        let index = self.ends.partition_point(|end| *end <= address);
        self.parts.get(index)?.range.contains(&address).then_some(index)
    }

    pub(crate) fn part_at(&self, address: FileAddress) -> Option<&Part> {
        self.index_of(address).map(|index| &self.parts[index])
    }

    pub(crate) fn parts_in(&self, range: &Range<FileAddress>) -> impl Iterator<Item = &Part> {
        let first = self.ends.partition_point(|end| *end <= range.start);
        self.parts[first..].iter().take_while(|part| part.range.start < range.end)
    }

    pub(crate) fn relatives<'a>(&'a self, part: &'a Part) -> impl Iterator<Item = &'a Part> {
        let family = part.family.iter().flat_map(|all| all.iter()).map(|index| &self.parts[*index]);
        family.filter(move |other| other.range != part.range)
    }

    pub(crate) fn listing<'a>(&self, part: &'a Part) -> &'a Listing {
        part.listing.get_or_init(|| Box::new(Listing::new(self, part)))
    }

    pub(crate) fn body<'a>(&'a self, part: &'a Part) -> Body<'a> {
        let arrivals = part.arrivals.get_or_init(|| Box::new(Arrivals::new(self, part)));
        Body { module: self, part, listing: self.listing(part), arrivals }
    }

    /// The instruction that starts at `address`: its part, and its index there.
    pub(crate) fn locate(&self, address: FileAddress) -> Option<(Body<'_>, usize)> {
        let body = self.body(self.part_at(address)?);
        Some((body, body.listing.index_at(address)?))
    }

    pub(crate) fn instruction_holding(&self, address: FileAddress) -> Option<&Instruction> {
        let listing = self.listing(self.part_at(address)?);
        Some(&listing.instructions[listing.index_holding(address)?])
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
        let near = self.description.code.iter().flat_map(|code| {
            [&before, &after].into_iter().flat_map(|side| {
                let side = side.start.max(code.start)..side.end.min(code.end);
                references::short(self.bytes(&side), side.start, targets)
            })
        });
        let confirm = |candidate: Candidate| {
            let source = self.instruction_holding(candidate.from)?;
            let is_garbled = self.listing(self.part_at(candidate.from)?).undecodable;
            if is_garbled || source.kind == Kind::Data {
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
    pub fn mentions_of(&self, slots: &[FileAddress]) -> Vec<Candidate> {
        let (Some(first), Some(last)) = (slots.first(), slots.last()) else { return Vec::new() };
        let is_slot = |to| (*first..=*last).contains(&to) && slots.binary_search(&to).is_ok();
        let mut found = Vec::new();
        for code in &self.description.code {
            references::relative(self.bytes(code), code.start, is_slot, &mut found);
        }
        found.sort_unstable();
        found
    }

    /// The instruction that a candidate is part of, if it really names that address.
    pub fn confirm(&self, candidate: &Candidate) -> Option<Use> {
        self.instruction_holding(candidate.from).filter(|it| it.target == candidate.to).map(Use::of)
    }

    fn crossings(&self) -> &[Candidate] {
        self.crossings.get_or_init(|| {
            let mut found = Vec::new();
            let start = self.parts.first().map_or(FileAddress::ZERO, |part| part.range.start);
            let span = start..self.parts.last().map_or(FileAddress::ZERO, |part| part.range.end);
            for Part { range, .. } in &self.parts {
                let crosses = |to| span.contains(&to) && !range.contains(&to);
                references::relative(self.bytes(range), range.start, crosses, &mut found);
                if self.is_position_dependent() {
                    references::absolute(self.bytes(range), range.start, crosses, &mut found);
                }
            }
            found.sort_unstable_by_key(|candidate| candidate.to);
            found
        })
    }
}

/// Covers `code` with parts. A function ends early if another starts inside it.
fn cut(code: &[Range<FileAddress>], functions: &[Bounds]) -> Vec<Part> {
    let mut parts = Vec::with_capacity(functions.len() * 2);
    for code in code {
        let first = functions.partition_point(|function| function.range.start < code.start);
        let ranges = functions[first..].iter().map(|function| &function.range);
        let mut ranges = ranges.take_while(|range| range.start < code.end).peekable();
        let mut done = code.start;
        while let Some(range) = ranges.next() {
            let end = range.end.min(ranges.peek().map_or(code.end, |next| next.start));
            if done < range.start {
                parts.push(Part::new(done..range.start, false));
            }
            if range.start < end {
                parts.push(Part::new(range.start..end, true));
            }
            done = end.max(range.start);
        }
        if done < code.end {
            parts.push(Part::new(done..code.end, false));
        }
    }
    parts
}

/// Those of the sorted `addresses` that lie in `range`.
pub(crate) fn within<'a>(
    addresses: &'a [FileAddress],
    range: &Range<FileAddress>,
) -> &'a [FileAddress] {
    let rest = &addresses[addresses.partition_point(|address| *address < range.start)..];
    &rest[..rest.partition_point(|address| *address < range.end)]
}
