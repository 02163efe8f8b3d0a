//! The monotonic clock, and the time-stamp counter that stubs read in its place.
#![allow(unsafe_code)]

use rustix::time::{ClockId, clock_gettime};

/// `CLOCK_MONOTONIC`, in nanoseconds.
pub fn now_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

pub fn ticks() -> u64 {
    // SAFETY: rdtsc has no operands, and every x86-64 processor has it.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// Both clocks at one moment.
#[derive(Clone, Copy)]
struct Sample {
    ticks: u64,
    ns: u64,
}

impl Sample {
    /// The tightest of a few tries, as any one may be interrupted.
    fn take() -> Sample {
        let attempt = |_| {
            let (before, ns, after) = (ticks(), now_ns(), ticks());
            let spread = after.wrapping_sub(before);
            (spread, Sample { ticks: before.wrapping_add(spread / 2), ns })
        };
        (1..6)
            .map(attempt)
            .fold(attempt(0), |best, next| if next.0 < best.0 { next } else { best })
            .1
    }
}

/// Converts ticks to `CLOCK_MONOTONIC` nanoseconds.
///
/// The line is bent now and then toward the real clock, and never jumps, so durations stay right.
#[derive(Clone, Copy)]
pub struct TickClock {
    first: Sample,
    origin: Sample,
    /// Nanoseconds a tick, times 2^56.
    rate: i64,
}

impl TickClock {
    /// The least time over which the rate is measured.
    const SETTLE_NS: u64 = 1_000_000;

    pub fn start() -> TickClock {
        let first = Sample::take();
        TickClock { first, origin: first, rate: 0 }
    }

    /// Call before converting a batch. It does nothing unless a new measurement is due.
    pub fn adjust(&mut self) {
        let measured = self.origin.ns - self.first.ns;
        if self.rate == 0 {
            let short = Self::SETTLE_NS.saturating_sub(now_ns() - self.first.ns);
            std::thread::sleep(std::time::Duration::from_nanos(short));
        } else if now_ns().saturating_sub(self.origin.ns) < measured.min(1_000_000_000) {
            return;
        }
        let now = Sample::take();
        let (span_ns, span_ticks) =
            (now.ns - self.first.ns, now.ticks.wrapping_sub(self.first.ticks));
        let rate = (i128::from(span_ns) << 56) / i128::from(span_ticks.max(1));
        let ns = if self.rate == 0 { now.ns } else { self.to_ns(now.ticks) };
        // Make up the error over the next period, at no more than a part in a thousand.
        let error = i128::from(now.ns) - i128::from(ns);
        let bend = (rate * error / i128::from(span_ns.min(1_000_000_000)))
            .clamp(-rate / 1000, rate / 1000);
        self.origin = Sample { ticks: now.ticks, ns: ns.max(self.first.ns) };
        self.rate = ((rate + bend) as i64).max(1);
    }

    #[inline]
    pub fn to_ns(&self, ticks: u64) -> u64 {
        // Scaled so that the result is the upper half of one multiplication. It holds months.
        let since = (ticks.wrapping_sub(self.origin.ticks) << 8) as i64;
        self.origin.ns.wrapping_add(((i128::from(since) * i128::from(self.rate)) >> 64) as u64)
    }
}
