//! Records, stored as their differences from what the earlier ones in the block predict.
//!
//! Reading needs no definitions, so any whole record comes back as it went in, but for padding.
//! Times have a column of their own: they are noise, and without them the rest repeats as the program's
//! loops do, which LZ4 finds quickly.

mod read;
mod write;

use callscope_model::record::HEADER_WORDS;

pub use self::read::Columns;
pub use self::write::{Progress, RecordWriter, Run};
use crate::sites::Weight;

/// The sections that records take in a payload.
pub const SECTIONS: usize = 5;

/// Words past these are most likely text, and are stored as they are.
const PREDICTED_WORDS: usize = 14;
/// Sites share a slot if their ids are equal modulo this, which costs only space.
const SLOTS: usize = 4096;
/// Time runs forwards, and other words move either way.
const TIME_BIAS: u64 = 0;
const WORD_BIAS: u64 = 127;

/// What the last record of a site held.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
struct Slot {
    /// The site of the record that followed it.
    successor: u32,
    /// For the writer: what such a record counts as, and how it can be coded.
    weight: Weight,
    way: Way,
    /// The reader keeps only the upper half, which has the record's length and context.
    header: u64,
    payload: [u64; PREDICTED_WORDS],
}

/// How the writer can code a site's next record, if it has the same header as the last.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Way {
    #[default]
    General,
    /// It has few words, and no padding.
    Short,
    /// All its words are predicted.
    Long,
}

impl Slot {
    #[inline(always)]
    fn upper(&self) -> u32 {
        (self.header >> 32) as u32
    }

    /// Words past the last record's end are predicted as zero.
    #[cold]
    fn set_upper(&mut self, upper: u32) {
        let held = usize::from(self.upper() as u16).saturating_sub(HEADER_WORDS);
        self.payload[held.min(PREDICTED_WORDS)..].fill(0);
        self.header = u64::from(upper) << 32;
    }
}

#[derive(Clone, Copy, Default)]
struct Previous {
    site: u32,
    time_ns: u64,
    stack_pointer: u64,
}

struct Slots(Box<[Slot; SLOTS]>);

impl Slots {
    fn new() -> Slots {
        let slots = vec![Slot::default(); SLOTS].try_into();
        Slots(slots.unwrap_or_else(|_| unreachable!("the lengths are equal")))
    }

    #[inline(always)]
    fn of(&mut self, site: u32) -> &mut Slot {
        &mut self.0[site as usize % SLOTS]
    }
}

/// Keeps a small negative difference small.
#[inline(always)]
fn sign_extend(number: u32) -> u64 {
    i64::from(number.cast_signed()).cast_unsigned()
}
