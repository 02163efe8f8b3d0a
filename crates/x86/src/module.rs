//! An executable or library of x86-64 code.

use std::ops::Range;
use std::sync::OnceLock;

use callscope_code::module::{Description, Memory, Parts};
use callscope_model::FileAddress;
use iced_x86::{Decoder, DecoderOptions};

use crate::body::{Arrivals, Body};
use crate::instruction::{Instruction, Kind};
use crate::listing::Listing;
use crate::references::Candidate;

pub(crate) type Part = callscope_code::module::Part<Known>;

/// What has been found out about a part.
#[derive(Debug, Default)]
pub(crate) struct Known {
    listing: OnceLock<Box<Listing>>,
    arrivals: OnceLock<Box<Arrivals>>,
}

impl Known {
    /// Its instructions, if they have been decoded.
    pub fn listing_so_far(&self) -> Option<&Listing> {
        self.listing.get().map(Box::as_ref)
    }
}

/// The code of one executable or library. Addresses are file addresses.
pub struct Module {
    memory: Box<dyn Memory>,
    description: Description,
    parts: Parts<Known>,
    /// References from one part to another, sorted by target.
    crossings: OnceLock<Vec<Candidate>>,
}

impl Module {
    /// Decodes nothing yet.
    pub fn new(memory: Box<dyn Memory>, mut description: Description) -> Module {
        description.normalise(&*memory);
        let parts = Parts::new(&description.code, std::mem::take(&mut description.functions));
        Module { memory, description, parts, crossings: OnceLock::new() }
    }

    pub(crate) fn crossings(&self) -> &[Candidate] {
        self.crossings.get_or_init(|| self.find_crossings())
    }

    pub(crate) fn parts(&self) -> &[Part] {
        self.parts.all()
    }

    /// `address`, or the next instruction if an `endbr64`, which stays in place, is there.
    pub(crate) fn past_endbr(&self, address: FileAddress) -> FileAddress {
        const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
        address + if self.bytes_from(address).starts_with(&ENDBR64) { 4 } else { 0 }
    }

    pub(crate) fn is_function_start(&self, address: FileAddress) -> bool {
        self.parts.is_function_start(address)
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
        self.description.is_as_in_file(bytes)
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
        self.description.is_sealed(address)
    }

    /// Whether the kernel must find an instruction at its own address, to restart a sequence.
    pub(crate) fn is_restartable(&self, instruction: &Instruction) -> bool {
        self.description.is_restartable(&(instruction.address..instruction.end()))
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

    pub(crate) fn part_at(&self, address: FileAddress) -> Option<&Part> {
        self.parts.at(address)
    }

    pub(crate) fn parts_in(&self, range: &Range<FileAddress>) -> impl Iterator<Item = &Part> {
        self.parts.overlapping(range)
    }

    pub(crate) fn relatives<'a>(&'a self, part: &'a Part) -> impl Iterator<Item = &'a Part> {
        self.parts.relatives(part)
    }

    pub(crate) fn listing<'a>(&self, part: &'a Part) -> &'a Listing {
        part.known.listing.get_or_init(|| Box::new(Listing::new(self, part)))
    }

    pub(crate) fn body<'a>(&'a self, part: &'a Part) -> Body<'a> {
        let arrivals = part.known.arrivals.get_or_init(|| Box::new(Arrivals::new(self, part)));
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
