//! An executable or library of arm64 code.

mod hazards;
mod layout;
mod outline;
mod slots;
mod system_calls;

use std::ops::Range;
use std::sync::OnceLock;

use callscope_code::module::{
    self, Description, Memory, Mention, Obstacle, Outline, Parts, SystemCall, Use,
};
use callscope_model::FileAddress;
use rustc_hash::FxHashSet;

use self::layout::Layout;
use crate::INSTRUCTION;
use crate::decode::{Op, Word, words};
use crate::processor::kernel_can_step;

/// The most landing pads in a row: one for each kind of branch, and one that signs.
const MOST_PADS: usize = 3;

type Part = module::Part<OnceLock<Box<Layout>>>;

/// The code of one executable or library. Addresses are file addresses.
pub struct Module {
    memory: Box<dyn Memory>,
    description: Description,
    parts: Parts<OnceLock<Box<Layout>>>,
    /// The starts of the parts in which scalable vectors may be live.
    scalable: OnceLock<FxHashSet<FileAddress>>,
}

impl Module {
    /// Decodes nothing yet.
    pub fn new(memory: Box<dyn Memory>, mut description: Description) -> Module {
        description.normalise(&*memory);
        let parts = Parts::new(&description.code, std::mem::take(&mut description.functions));
        Module { memory, description, parts, scalable: OnceLock::new() }
    }

    /// `None` where no instruction can start.
    pub(crate) fn word(&self, address: FileAddress) -> Option<Word> {
        Word::of(self.memory.bytes_from(address)).filter(|_| address.0.is_multiple_of(INSTRUCTION))
    }

    pub(crate) fn op(&self, address: FileAddress) -> Op {
        self.word(address).map_or(Op::Invalid, |word| word.decode(address))
    }

    /// The aligned part of a range, and where that starts.
    fn code(&self, range: &Range<FileAddress>) -> (&[u8], FileAddress) {
        let start = FileAddress(range.start.0.next_multiple_of(INSTRUCTION));
        let bytes = self.memory.bytes_from(start);
        (&bytes[..bytes.len().min(range.end.beyond(start).unwrap_or(0) as usize)], start)
    }

    fn words_of(&self, part: &Part) -> impl Iterator<Item = (FileAddress, Word)> {
        let (bytes, start) = self.code(&part.range);
        words(bytes, start)
    }

    fn layout<'a>(&self, part: &'a Part) -> &'a Layout {
        part.known.get_or_init(|| Box::new(Layout::of(self.words_of(part), &part.range)))
    }

    /// The landing pads from an address on.
    pub(crate) fn pads_at(&self, address: FileAddress) -> impl Iterator<Item = Word> {
        let all = words(self.memory.bytes_from(address), address).map(|(_, word)| word);
        all.take(MOST_PADS).take_while(|word| word.is_landing_pad())
    }
}

impl module::Module for Module {
    fn prepare(&self) {
        self.scalable_parts();
    }

    fn prepare_function(&self, address: FileAddress) {
        if let Some(part) = self.parts.at(address) {
            self.layout(part);
        }
    }

    fn past_landing_pad(&self, address: FileAddress) -> FileAddress {
        address + INSTRUCTION * self.pads_at(address).count() as u64
    }

    fn outline(&self, entry: FileAddress, others: &[FileAddress]) -> Result<Outline, Obstacle> {
        self.find_outline(entry, others)
    }

    fn replaces_a_branch(&self, _entry: FileAddress) -> bool {
        false
    }

    /// No stub changes the flags.
    fn passes_flags(&self, _entry: FileAddress) -> bool {
        false
    }

    fn address_taken_functions(&self) -> Vec<FileAddress> {
        self.find_address_taken()
    }

    fn mentions_of(&self, slots: &[FileAddress]) -> Vec<Mention> {
        self.find_mentions(slots)
    }

    fn confirm(&self, mention: &Mention) -> Option<Use> {
        self.use_behind(mention)
    }

    fn system_calls(&self) -> Vec<SystemCall> {
        self.find_system_calls()
    }

    fn ways_to_system_call(&self, address: FileAddress) -> Vec<FileAddress> {
        self.ways_to_svc(address)
    }

    fn uprobe_address(&self, address: FileAddress) -> Result<FileAddress, Obstacle> {
        let word = self.check_place(address)?;
        if kernel_can_step(word) { Ok(address) } else { Err(Obstacle::NoUprobe) }
    }
}
