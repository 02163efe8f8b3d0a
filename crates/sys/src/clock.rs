//! The monotonic clock, and the processor's counter that stubs read in its place.

use std::time::Duration;

use callscope_model::{Nanos, Ticks};
use rustix::time::{ClockId, clock_gettime};

pub use crate::arch::ticks;

/// The least time over which the counter's rate is measured.
const SETTLE: Nanos = Nanos(1_000_000);
/// The longest time between two measurements.
const LONGEST_PERIOD: Nanos = Nanos(1_000_000_000);
/// If the two clocks differ by more than this, one has jumped. The monotonic clock stands still
/// while the machine is suspended, and the counter runs on or starts again.
const JUMP: Nanos = Nanos(50_000_000);

/// `CLOCK_MONOTONIC`.
pub fn now() -> Nanos {
    let now = clock_gettime(ClockId::Monotonic);
    Nanos(now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64)
}

/// [`now`], as the number that a stream holds.
pub fn now_ns() -> u64 {
    now().0
}

/// Both clocks at one moment.
#[derive(Clone, Copy)]
struct Sample {
    ticks: Ticks,
    time: Nanos,
}

impl Sample {
    /// The tightest of a few tries, as any one may be interrupted.
    fn take() -> Sample {
        let attempt = || {
            let before = ticks();
            let time = now();
            let spread = ticks().since(before);
            (spread, Sample { ticks: before + Ticks(spread.0 / 2), time })
        };
        let mut best = attempt();
        for _ in 0..5 {
            let next = attempt();
            if next.0 < best.0 {
                best = next;
            }
        }
        best.1
    }
}

/// Converts ticks to `CLOCK_MONOTONIC` nanoseconds.
///
/// The line is bent now and then toward the real clock, and never jumps, so durations stay right.
#[derive(Clone, Copy)]
pub struct TickClock {
    /// The rate is measured from here.
    first: Sample,
    /// A point on the line.
    origin: Sample,
    /// Nanoseconds a tick, times 2^56. Zero until it has been measured.
    rate: i64,
}

impl TickClock {
    /// Begins to measure the counter's rate.
    pub fn start() -> TickClock {
        let first = Sample::take();
        TickClock { first, origin: first, rate: 0 }
    }

    /// Call before converting a batch. It does nothing unless a new measurement is due.
    pub fn adjust(&mut self) {
        if self.rate == 0 {
            let missing = SETTLE.since(now().since(self.first.time));
            std::thread::sleep(Duration::from_nanos(missing.0));
        } else {
            let rough = Sample { ticks: ticks(), time: now() };
            if !self.is_due(rough.time) && !self.has_jumped(rough) {
                return;
            }
        }
        self.fit(Sample::take());
    }

    /// The time at which the counter read `ticks`.
    #[inline]
    pub fn to_nanos(&self, ticks: Ticks) -> Nanos {
        // Scaled so that the result is the upper half of one multiplication. It holds months.
        let since = (ticks.0.wrapping_sub(self.origin.ticks.0) << 8) as i64;
        let elapsed = (i128::from(since) * i128::from(self.rate)) >> 64;
        Nanos(self.origin.time.0.wrapping_add(elapsed as u64))
    }

    /// Each period is as long as all before it, up to a limit.
    fn is_due(&self, now: Nanos) -> bool {
        let measured = self.origin.time.since(self.first.time);
        now.since(self.origin.time) >= measured.clamp(SETTLE, LONGEST_PERIOD)
    }

    /// The line may drift by a part in a hundred, if it has not been fitted for long.
    fn has_jumped(&self, sample: Sample) -> bool {
        let drift = sample.time.since(self.origin.time).0 / 100;
        self.to_nanos(sample.ticks).0.abs_diff(sample.time.0) > JUMP.0 + drift
    }

    fn fit(&mut self, sample: Sample) {
        if self.rate != 0 && self.has_jumped(sample) {
            self.first = sample;
            self.origin = sample;
            return;
        }
        let span = sample.time.since(self.first.time).max(Nanos(1));
        let span_ticks = sample.ticks.since(self.first.ticks).max(Ticks(1));
        let rate = (i128::from(span.0) << 56) / i128::from(span_ticks.0);
        let on_line = if self.rate == 0 { sample.time } else { self.to_nanos(sample.ticks) };
        // Make up the error over the next period, at no more than a part in a thousand.
        let error = i128::from(sample.time.0) - i128::from(on_line.0);
        let bend = rate * error / i128::from(span.min(LONGEST_PERIOD).0);
        self.origin = Sample { ticks: sample.ticks, time: on_line.max(self.first.time) };
        self.rate = ((rate + bend.clamp(-rate / 1000, rate / 1000)) as i64).max(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: u64 = 1_000_000_000;

    #[test]
    fn times_are_right_after_a_suspend() {
        let sample = |ticks, time| Sample { ticks: Ticks(ticks), time: Nanos(time) };
        // A counter of 2 GHz, which runs on for an hour or starts again.
        for at_resume in [7200 * SECOND, 0] {
            let first = sample(100 * SECOND, 50 * SECOND);
            let mut clock = TickClock { first, origin: first, rate: 0 };
            clock.fit(sample(102 * SECOND, 51 * SECOND));
            clock.fit(sample(at_resume, 52 * SECOND));
            assert_eq!(clock.to_nanos(Ticks(at_resume + 2 * SECOND)), Nanos(53 * SECOND));
            clock.fit(sample(at_resume + 2 * SECOND, 53 * SECOND));
            assert_eq!(clock.to_nanos(Ticks(at_resume + 4 * SECOND)), Nanos(54 * SECOND));
        }
    }
}
