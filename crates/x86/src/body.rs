//! How control arrives at each instruction, and so which instructions can be moved together.

use callscope_code::module::within;
use callscope_model::FileAddress;

use crate::instruction::{Instruction, Kind, Mobility};
use crate::listing::Listing;
use crate::module::{Module, Part};

/// The least predictable way in which control can reach an instruction. Over-approximate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Arrival {
    /// It is padding.
    Never,
    /// Only from the instruction before.
    Fall,
    /// By direct branches too.
    Direct,
    /// By a return, an unwinder or a caller in another module.
    Unseen,
    /// Through an address that code or data holds.
    Pointer,
    /// At one of its later bytes, so that it must stay as it is.
    Inside,
}

/// One [`Arrival`] for each instruction of a part. For a function's first instruction, what lies
/// in other parts is left out: it starts a window in any case, and it may have many callers.
#[derive(Debug)]
pub(crate) struct Arrivals(Vec<Arrival>);

impl Arrivals {
    pub fn new(module: &Module, part: &Part) -> Arrivals {
        let listing = module.listing(part);
        let range = &part.range;
        let family = || module.relatives(part).chain([part]).map(|part| module.listing(part));
        let is_opaque = family().any(|listing| listing.tables.unresolved || listing.undecodable);
        let least = if is_opaque { Arrival::Unseen } else { Arrival::Fall };
        let mut arrivals = vec![least; listing.instructions.len()];

        let mut mark = |address: FileAddress, arrival: Arrival| {
            if range.contains(&address)
                && let Some(index) = listing.index_holding(address)
            {
                let arrival = match arrival {
                    _ if listing.instructions[index].address == address => arrival,
                    // A number that only looks like an address.
                    Arrival::Pointer => return,
                    _ => Arrival::Inside,
                };
                arrivals[index] = arrivals[index].max(arrival);
            }
        };
        let interior = range.start + u64::from(part.is_function)..range.end;
        let foreign = module.references_into(part, &interior);
        for source in listing.instructions.iter().chain(&foreign) {
            let is_direct = source.is_direct_transfer();
            mark(source.target, if is_direct { Arrival::Direct } else { Arrival::Pointer });
        }
        for address in within(module.entries(), range).iter().chain(&listing.doubtful_targets) {
            mark(*address, Arrival::Unseen);
        }
        // A part that jumps into the middle of this one may be its parent, though no symbol says so.
        let jumpers = foreign.iter().filter(|source| source.is_direct_jump());
        let mut jumpers: Vec<&Part> = jumpers.filter_map(|it| module.part_at(it.address)).collect();
        jumpers.dedup_by_key(|part| part.range.start);
        let tables = family().chain(jumpers.into_iter().map(|part| module.listing(part)));
        let cases = tables.flat_map(|listing| within(&listing.tables.targets, range));
        for address in cases.chain(within(module.pointers(), range)) {
            mark(*address, Arrival::Pointer);
        }
        if part.is_function {
            mark(range.start, Arrival::Direct);
        }
        mark_after_breaks(module, &listing.instructions, &mut arrivals);
        Arrivals(arrivals)
    }
}

/// Marks return addresses and padding. Code that nothing is known to reach is reached unseen.
fn mark_after_breaks(module: &Module, instructions: &[Instruction], arrivals: &mut [Arrival]) {
    let mut after_terminator = true;
    let mut previous: Option<&Instruction> = None;
    for (instruction, arrival) in instructions.iter().zip(arrivals) {
        match previous {
            // It is there for the branches to it. It starts a window all the same, so no harm is
            // done should the call return after all.
            Some(call)
                if call.is_call() && *arrival == Arrival::Direct && module.never_returns(call) => {}
            Some(it) if it.is_call() || matches!(it.kind, Kind::Stop | Kind::Data) => {
                *arrival = Arrival::Unseen.max(*arrival);
            }
            _ if after_terminator && *arrival == Arrival::Fall => {
                let is_padding = instruction.kind == Kind::Filler;
                *arrival = if is_padding { Arrival::Never } else { Arrival::Unseen };
            }
            _ => {}
        }
        after_terminator = instruction.is_terminator() || *arrival == Arrival::Never;
        previous = Some(instruction);
    }
}

/// A part, with all that is known about it.
#[derive(Clone, Copy)]
pub(crate) struct Body<'a> {
    pub module: &'a Module,
    pub part: &'a Part,
    pub listing: &'a Listing,
    pub arrivals: &'a Arrivals,
}

/// A longest sequence of instructions that one window may hold.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Run<'a> {
    /// Never empty. Only the last can be a call or a terminator.
    pub instructions: &'a [Instruction],
    /// The end of the last instruction, or of the padding after it.
    pub limit: FileAddress,
}

impl Run<'_> {
    pub fn start(&self) -> FileAddress {
        self.instructions[0].address
    }

    pub fn end(&self) -> FileAddress {
        self.instructions[self.instructions.len() - 1].end()
    }

    /// The index of the instruction that holds this byte, or of the last if it lies beyond.
    pub fn index_holding(&self, address: FileAddress) -> usize {
        self.instructions.partition_point(|it| it.address <= address).saturating_sub(1)
    }
}

impl<'a> Body<'a> {
    pub fn arrival(&self, index: usize) -> Arrival {
        self.arrivals.0[index]
    }

    /// The run around an instruction, if it can be moved. No run crosses an address that `is_cut`.
    pub fn run(&self, index: usize, is_cut: impl Fn(FileAddress) -> bool) -> Option<Run<'a>> {
        let instructions = &self.listing.instructions[..];
        let is_movable = |index: usize| {
            instructions[index].mobility != Mobility::Fixed
                && !matches!(self.arrival(index), Arrival::Never | Arrival::Inside)
        };
        if self.listing.undecodable || !is_movable(index) {
            return None;
        }
        let joins_previous = |index: &usize| {
            self.arrival(*index) == Arrival::Fall
                && instructions[*index].mobility == Mobility::Free
                && is_movable(index - 1)
                && !is_cut(instructions[*index].address)
        };
        let first = index - (1..=index).rev().take_while(joins_previous).count();
        let last = index + (index + 1..instructions.len()).take_while(joins_previous).count();
        Some(Run { instructions: &instructions[first..=last], limit: self.end_of_padding(last) })
    }

    /// The end of an instruction, or of the padding after it.
    pub fn end_of_padding(&self, index: usize) -> FileAddress {
        let instruction = &self.listing.instructions[index];
        if !instruction.is_terminator() {
            return instruction.end();
        }
        let end = self.skip_padding(index + 1);
        let gap = self.module.part_at(end).filter(|gap| gap.range.start == end && !gap.is_function);
        let end = gap.map_or(end, |gap| self.module.body(gap).skip_padding(0));
        let spare = self.module.spare().iter().find(|spare| spare.start == end);
        spare.map_or(end, |spare| spare.end)
    }

    fn skip_padding(&self, from: usize) -> FileAddress {
        let mut rest = self.listing.instructions.iter().zip(&self.arrivals.0).skip(from);
        let stop =
            rest.find(|(it, arrival)| **arrival != Arrival::Never || !self.module.can_move(it));
        stop.map_or(self.part.range.end, |(instruction, _)| instruction.address)
    }

    /// The instructions from which control is known to come to this one, and whether that is all.
    pub fn predecessors(&self, index: usize) -> (Vec<FileAddress>, bool) {
        let instructions = &self.listing.instructions;
        let after_endbr = index > 0 && instructions[index - 1].kind == Kind::Endbr;
        let first = index - usize::from(after_endbr);
        let targets = instructions[first].address..instructions[index].address + 1;

        let mut is_all = (first..=index).all(|index| self.arrival(index) <= Arrival::Direct);
        let mut sources = Vec::new();
        let foreign = self.module.references_into(self.part, &targets);
        for source in instructions.iter().chain(&foreign).filter(|it| targets.contains(&it.target))
        {
            if source.is_direct_transfer() {
                sources.push(source.address);
            } else {
                is_all = false;
            }
        }
        match first.checked_sub(1) {
            Some(before) if self.arrival(before) == Arrival::Never => {}
            Some(before) => {
                let before = &instructions[before];
                if before.falls_through()
                    && !(before.is_call() && self.module.never_returns(before))
                {
                    sources.push(before.address);
                }
            }
            None => is_all &= !self.is_fallen_into(),
        }
        (sources, is_all)
    }

    /// Whether the code before this part runs on into it. A call there is taken not to return.
    fn is_fallen_into(&self) -> bool {
        let previous = |address: FileAddress| self.module.instruction_holding(address - 1);
        let mut before =
            std::iter::successors(previous(self.part.range.start), |it| previous(it.address));
        before
            .find(|it| it.kind != Kind::Filler)
            .is_some_and(|it| it.falls_through() && !it.is_call())
    }
}
