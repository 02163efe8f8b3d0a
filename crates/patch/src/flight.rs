//! When a flight recorder reads a ring, and when it leaves the records there.
//!
//! A thread that would soon write over all that is wanted keeps its newest records in its ring, and
//! the rest are skimmed. Any other costs little to read, and is read as usual.

use callscope_model::Nanos;

/// A thread keeps no fewer bytes than this, and one that has no more is not counted as busy.
pub const LEAST_KEPT: u64 = 256 << 10;
/// This many busy threads each keep all that is wanted. More of them share what those would have.
const WHOLE_SHARES: u64 = 4;
/// A thread is busy if it writes what it keeps within this time.
const LAP: Nanos = Nanos(1_000_000_000);
/// Its rate is judged only once its oldest record is this old.
const SETTLING: Nanos = Nanos(20_000_000);

/// What holds for every thread in one pass.
#[derive(Clone, Copy)]
pub struct Holding {
    /// The bytes that a busy thread keeps.
    pub keep: u64,
    /// There are too many busy threads for each to fill the whole of its ring in time.
    pub frees_pages: bool,
}

/// What is to be done with a ring.
#[derive(PartialEq, Eq)]
pub enum Treatment {
    Leave,
    Skim,
    Read,
}

impl Holding {
    pub fn new(wanted: u64, busy_threads: u64) -> Holding {
        let keep = wanted * WHOLE_SHARES / busy_threads.max(WHOLE_SHARES);
        Holding { keep: keep.max(LEAST_KEPT), frees_pages: busy_threads > WHOLE_SHARES }
    }

    /// For a ring that has `unread` bytes, of which the oldest have this `age`.
    pub fn treatment(self, unread: u64, age: Nanos) -> Treatment {
        if unread > self.keep + self.keep / 4 {
            Treatment::Skim
        } else if age < SETTLING || unread.saturating_mul(LAP.0) > self.keep.saturating_mul(age.0) {
            Treatment::Leave
        } else {
            Treatment::Read
        }
    }
}
