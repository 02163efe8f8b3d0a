//! Decodes one part of a module, and tells its code from any data in it.

use std::collections::BTreeSet;
use std::ops::Range;

use callscope_code::module::within;
use callscope_model::FileAddress;
use iced_x86::{Decoder, DecoderOptions, Mnemonic, Register};

use crate::instruction::{Instruction, Kind, Mobility, wide_constant};
use crate::jump_table::{self, Tables};
use crate::module::{Module, Part};

/// The instructions of a part. They cover it without holes.
#[derive(Debug, Default)]
pub(crate) struct Listing {
    pub instructions: Vec<Instruction>,
    pub tables: Tables,
    /// Where the bytes that were taken for data would jump or point, if they are code after all.
    pub doubtful_targets: Vec<FileAddress>,
    /// It is a function whose code cannot be told from its data.
    pub undecodable: bool,
}

impl Listing {
    pub fn new(module: &Module, part: &Part) -> Listing {
        let instructions = sweep(module, &part.range, |_| true);
        let mut listing = Listing { instructions, ..Listing::default() };
        let has_computed_jump = listing
            .instructions
            .iter()
            .any(|it| it.is_computed_jump() || module.retpoline_jump(it).is_some());
        if has_computed_jump {
            listing.tables = jump_table::resolve(module, part, &mut listing.instructions);
        }
        if !part.is_function {
            return listing;
        }
        if has_computed_jump {
            listing.undecodable = listing.tables.inline || listing.is_garbled(&part.range);
        } else if listing.is_garbled(&part.range) || listing.points_at_own_data(&part.range) {
            listing.keep_only_reachable(module, &part.range);
        }
        listing
    }

    /// The index of the instruction that holds this byte.
    pub fn index_holding(&self, address: FileAddress) -> Option<usize> {
        let index = self.instructions.partition_point(|it| it.address <= address).checked_sub(1)?;
        (address < self.instructions[index].end()).then_some(index)
    }

    pub fn index_at(&self, address: FileAddress) -> Option<usize> {
        index_at(&self.instructions, address)
    }

    /// Whether the sweep met bytes that are not instructions, or fell out of step with a branch.
    pub fn is_garbled(&self, range: &Range<FileAddress>) -> bool {
        // Old C libraries jump over a `lock` prefix, one byte into an instruction.
        let misses = |target| self.index_at(target).or_else(|| self.index_at(target - 1)).is_none();
        self.instructions.iter().any(|it| {
            it.kind == Kind::Data
                || it.is_direct_transfer() && range.contains(&it.target) && misses(it.target)
        })
    }

    /// Whether the function takes an address within itself that control does not flow into.
    fn points_at_own_data(&self, range: &Range<FileAddress>) -> bool {
        let is_flowed_into = |index: usize| {
            let mut before = self.instructions[..index].iter().rev();
            before.find(|it| it.kind != Kind::Filler).is_none_or(Instruction::falls_through)
        };
        let mentions = self.instructions.iter().filter(|it| !it.is_direct_transfer());
        mentions
            .filter(|it| range.contains(&it.target))
            .any(|it| !self.index_at(it.target).is_some_and(is_flowed_into))
    }

    fn keep_only_reachable(&mut self, module: &Module, range: &Range<FileAddress>) {
        let Some(starts) = reachable(module, range) else {
            self.undecodable = true;
            return;
        };
        let doubtful = self.instructions.iter().filter(|it| !starts.contains(&it.address));
        self.doubtful_targets =
            doubtful.map(|it| it.target).filter(|target| *target != FileAddress::ZERO).collect();
        self.instructions = sweep(module, range, |address| starts.contains(&address));
        self.undecodable = self.instructions.iter().any(Instruction::is_computed_jump);
    }
}

pub(crate) fn index_at(instructions: &[Instruction], address: FileAddress) -> Option<usize> {
    instructions.binary_search_by_key(&address, |it| it.address).ok()
}

/// Decodes `range` from its first byte to its last. Bytes where `is_code` fails become data.
fn sweep(
    module: &Module,
    range: &Range<FileAddress>,
    is_code: impl Fn(FileAddress) -> bool,
) -> Vec<Instruction> {
    let bytes = module.bytes(range);
    let mut decoder = Decoder::with_ip(64, bytes, range.start.0, DecoderOptions::NONE);
    let mut instructions = Vec::with_capacity(bytes.len() / 4 + 1);
    let mut full = iced_x86::Instruction::default();
    let mut frame = Frame::Untouched;
    while decoder.can_decode() {
        decoder.decode_out(&mut full);
        let mut instruction = Instruction::new(&full, frame == Frame::Pointer);
        if instruction.kind == Kind::Data || !is_code(instruction.address) {
            instruction = Instruction::data(instruction.address);
            decoder.set_ip(instruction.end().0);
            if decoder.set_position((instruction.end() - range.start) as usize).is_err() {
                break;
            }
        }
        frame = frame.after(&full, &instruction);
        if !module.can_move(&instruction) {
            instruction.mobility = Mobility::Fixed;
        }
        if module.is_position_dependent()
            && let Some(address) = wide_constant(&full).filter(|it| module.is_code(*it))
        {
            instruction.target = address;
        }
        instructions.push(instruction);
    }
    instructions.shrink_to_fit();
    instructions
}

/// How far a function has come with `push rbp; mov rbp, rsp`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Frame {
    Untouched,
    Saved,
    Pointer,
    NoPointer,
}

impl Frame {
    fn after(self, full: &iced_x86::Instruction, instruction: &Instruction) -> Frame {
        let is = |mnemonic| full.mnemonic() == mnemonic && full.op0_register() == Register::RBP;
        match self {
            Frame::Untouched if is(Mnemonic::Push) => Frame::Saved,
            Frame::Saved if is(Mnemonic::Mov) && full.op1_register() == Register::RSP => {
                Frame::Pointer
            }
            Frame::Untouched | Frame::Saved if instruction.growth != 0 => Frame::NoPointer,
            _ => self,
        }
    }
}

/// The instructions that direct flow reaches from the known entries, unless one does not decode.
fn reachable(module: &Module, range: &Range<FileAddress>) -> Option<BTreeSet<FileAddress>> {
    let mut pending = vec![range.start];
    pending.extend(within(module.entries(), range));
    let mut starts = BTreeSet::new();
    while let Some(address) = pending.pop() {
        if !range.contains(&address) || !starts.insert(address) {
            continue;
        }
        let instruction = Instruction::new(&module.decode(address), false);
        if instruction.kind == Kind::Data {
            return None;
        }
        pending.extend(instruction.is_direct_transfer().then_some(instruction.target));
        pending.extend(instruction.falls_through().then(|| instruction.end()));
    }
    Some(starts)
}
