//! What the probes cost the target.

use std::sync::atomic::Ordering::Relaxed;

use callscope_contract::Block;
use callscope_model::{Nanos, ProbeCost, Ticks};
use callscope_sys::clock;

use crate::arch::call_cost;
use crate::engine::Engine;

/// What stubs have measured of their own reads of memory.
#[derive(Clone, Copy, Default)]
pub struct ReadTimes {
    records: u64,
    ticks: u64,
}

impl ReadTimes {
    pub fn add(&mut self, block: &Block) {
        self.records = self.records.saturating_add(block.reads_timed.load(Relaxed));
        self.ticks = self.ticks.saturating_add(block.read_ticks.load(Relaxed));
    }
}

impl Engine {
    /// What a probe has cost so far. The first call takes a moment, to time some stubs.
    pub fn probe_cost(&mut self) -> ProbeCost {
        let call = *self.call_cost.get_or_insert_with(|| {
            let failed = |error: &_| log::info!("cannot measure what a probe costs: {error}");
            call_cost().inspect_err(failed).unwrap_or_default()
        });
        let times = self.threads.read_times();
        // A larger mean has been scribbled on.
        let mean = Ticks(times.ticks.checked_div(times.records).unwrap_or(0).min(1 << 20));
        let now = clock::ticks();
        let mean = self.clock.to_nanos(now + mean).since(self.clock.to_nanos(now));
        // That time includes one reading of the clock, which is most of what any probe costs.
        ProbeCost { call, reading: mean.since(Nanos(call.0 / 2)) }
    }
}
