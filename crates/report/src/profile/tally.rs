//! The figures of one row, as they are added up.

use std::sync::Arc;

use callscope_model::{CallTotals, Nanos, ProbeCost, Value};
use callscope_tree::{End, Spent};

use super::histogram::{Bucket, Histogram};

/// The calls counted under one name. Compiled copies of a function share a row.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Row {
    /// The function's name.
    pub function: Box<str>,
    /// The object that it is in.
    pub object: Arc<str>,
    /// The value of each key. Empty if there are no keys, and in the row for all further values.
    pub by: Vec<Value>,
    /// Calls, whether they returned or not.
    pub calls: u64,
    /// Hits of its lines, or of a tracepoint.
    pub hits: u64,
    /// Without keys, a call inside another of the same row adds nothing, so recursion counts once.
    pub total: Nanos,
    /// The time not spent in traced callees.
    pub own: Nanos,
    /// The mean duration of a call.
    pub mean: Nanos,
    /// The shortest.
    pub min: Nanos,
    /// The median.
    pub p50: Nanos,
    /// The 90th percentile.
    pub p90: Nanos,
    /// The 99th.
    pub p99: Nanos,
    /// The longest.
    pub max: Nanos,
    /// An estimate of how much of `total` the probes themselves took.
    pub probes: Nanos,
    /// The durations, in powers of two.
    pub buckets: Vec<Bucket>,
    /// The trace has the times off the CPU, so the next two mean something.
    pub has_scheduling: bool,
    /// How much of `total` its thread was blocked.
    pub blocked: Nanos,
    /// How much of `total` its thread was preempted.
    pub preempted: Nanos,
    /// Its probes were taken out during the trace, so its later calls are missing.
    pub is_partial: bool,
}

/// What is added to for every call. The rest of a row is kept apart, so that this stays small.
#[derive(Default)]
pub(super) struct Tally {
    pub calls: u64,
    pub hits: u64,
    total: Nanos,
    own: Nanos,
    /// Of every call, inside another or not.
    sum: Nanos,
    /// `None` until a call has ended.
    extremes: Option<(Nanos, Nanos)>,
    /// Within `total`.
    spent: Spent,
    durations: Histogram,
    /// The lane that last made one of these calls, and how many it has open.
    pub lane: u64,
    pub open: u32,
}

impl Tally {
    /// `is_outermost` says that the call is not inside another that is counted here.
    #[inline(always)]
    pub fn add(&mut self, end: &End, is_outermost: bool) {
        if is_outermost {
            self.total += end.duration;
            self.spent += end.spent;
        }
        self.own += end.own;
        self.sum += end.duration;
        self.widen(end.duration, end.duration);
        self.durations.add(end.duration.0, 1);
    }

    /// `counts_recursion` says that a call inside another of its function adds to the total.
    pub fn add_totals(&mut self, totals: &CallTotals, counts_recursion: bool) {
        self.calls += totals.calls;
        self.hits += totals.hits;
        let Some(durations) = totals.durations.filter(|it| it.count > 0) else { return };
        self.total += if counts_recursion { durations.total } else { durations.outermost };
        self.own += durations.own;
        self.sum += durations.total;
        self.widen(durations.min, durations.max);
        self.durations.add(durations.min.0, durations.count);
    }

    #[inline(always)]
    fn widen(&mut self, shortest: Nanos, longest: Nanos) {
        let (min, max) = self.extremes.unwrap_or((shortest, longest));
        self.extremes = Some((min.min(shortest), max.max(longest)));
    }

    pub fn row(&self, function: &str, object: &Arc<str>, by: &[Value], cost: ProbeCost) -> Row {
        let (min, max) = self.extremes.unwrap_or_default();
        let max = max.max(min);
        let percentile = |percent| Nanos(self.durations.percentile(percent)).clamp(min, max);
        let buckets = self.durations.buckets();
        let ended: u64 = buckets.iter().map(|bucket| bucket.count).sum();
        Row {
            function: function.into(),
            object: object.clone(),
            by: by.to_vec(),
            calls: self.calls,
            hits: self.hits,
            total: self.total,
            own: self.own,
            mean: Nanos(self.sum.0 / ended.max(1)),
            min,
            p50: percentile(50),
            p90: percentile(90),
            p99: percentile(99),
            max,
            probes: cost.of(self.spent.probes, self.spent.reading_probes).min(self.total),
            buckets,
            blocked: self.spent.blocked,
            preempted: self.spent.preempted,
            ..Row::default()
        }
    }
}
