//! Tells a live stage how far the engines have been read.

use callscope_model::Nanos;
use callscope_sys::clock;

/// How often calls that are held back are looked at again.
const INTERVAL: Nanos = Nanos(100_000_000);

/// Paces the catching up of a stage that holds calls back until they have lasted long enough.
#[derive(Default)]
pub struct CatchUp {
    earlier_flush: Nanos,
}

impl CatchUp {
    /// At a flush: if it is time to catch up, gives the time of an earlier flush. The engines have
    /// been read since, so no older record is to come.
    pub fn due(&mut self) -> Option<Nanos> {
        let now = Nanos(clock::now_ns());
        let is_due = now.since(self.earlier_flush) >= INTERVAL;
        is_due.then(|| std::mem::replace(&mut self.earlier_flush, now))
    }
}
