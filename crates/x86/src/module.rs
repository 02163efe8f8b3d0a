//! An executable or library, cut into parts that are analysed when first needed.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use callscope_model::FileAddress;
use iced_x86::{Decoder, DecoderOptions};

use crate::body::{Arrivals, Body};
use crate::instruction::{Instruction, Kind};
use crate::listing::Listing;
use crate::part_index::PartIndex;
use crate::references::Candidate;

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
    /// The start of its global offset table, from which the large code model counts addresses.
    pub offset_table: Option<FileAddress>,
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

    /// Its instructions, if they have been decoded.
    pub fn listing_so_far(&self) -> Option<&Listing> {
        self.listing.get().map(Box::as_ref)
    }
}

/// The code of one executable or library. Addresses are file addresses.
pub struct Module {
    memory: Box<dyn Memory>,
    description: Description,
    /// Sorted. Together they cover the code.
    parts: Vec<Part>,
    index: PartIndex,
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
        let start = parts.first().map_or(FileAddress::ZERO, |part| part.range.start);
        let index = PartIndex::new(start, parts.iter().map(|part| part.range.end).collect());
        let mut module = Module { memory, description, parts, index, crossings: OnceLock::new() };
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

    /// Decodes the function at this address now, and not when it is first asked about.
    pub fn prepare_function(&self, address: FileAddress) {
        if let Some(part) = self.part_at(address) {
            self.listing(part);
        }
    }

    pub(crate) fn crossings(&self) -> &[Candidate] {
        self.crossings.get_or_init(|| self.find_crossings())
    }

    pub(crate) fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// `address`, or the next instruction if an `endbr64`, which stays in place, is there.
    pub fn past_endbr(&self, address: FileAddress) -> FileAddress {
        const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
        address + if self.bytes_from(address).starts_with(&ENDBR64) { 4 } else { 0 }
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

    pub(crate) fn offset_table(&self) -> Option<FileAddress> {
        self.description.offset_table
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
        let index = self.index.first_ending_after(address);
        self.parts.get(index)?.range.contains(&address).then_some(index)
    }

    pub(crate) fn part_at(&self, address: FileAddress) -> Option<&Part> {
        self.index_of(address).map(|index| &self.parts[index])
    }

    pub(crate) fn parts_in(&self, range: &Range<FileAddress>) -> impl Iterator<Item = &Part> {
        let first = self.index.first_ending_after(range.start);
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
