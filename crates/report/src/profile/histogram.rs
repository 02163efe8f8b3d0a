//! Percentiles of any number of durations, in little memory.

use callscope_model::Nanos;

/// Each power of two is divided into 2 to this power buckets, so the middle of a bucket is within
/// 1.6% of all its values.
const PRECISION: u32 = 5;

/// How many durations lie in a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bucket {
    /// The least duration that it takes.
    pub from: Nanos,
    /// The least that is too long for it.
    pub to: Nanos,
    /// How many it has.
    pub count: u64,
}

#[derive(Clone, Default)]
pub(super) struct Histogram {
    /// The bucket that `counts` starts with.
    first: usize,
    counts: Vec<u64>,
}

impl Histogram {
    #[inline(always)]
    pub fn add(&mut self, value: u64, times: u64) {
        let shift = value.max(1).ilog2().saturating_sub(PRECISION);
        let bucket = ((shift as usize) << PRECISION) + (value >> shift) as usize;
        match self.counts.get_mut(bucket.wrapping_sub(self.first)) {
            Some(count) => *count += times,
            None => self.grow_to(bucket, times),
        }
    }

    #[cold]
    fn grow_to(&mut self, bucket: usize, times: u64) {
        if self.counts.is_empty() {
            self.first = bucket;
        }
        if bucket < self.first {
            self.counts.splice(..0, std::iter::repeat_n(0, self.first - bucket));
            self.first = bucket;
        }
        self.counts.resize(self.counts.len().max(bucket - self.first + 1), 0);
        self.counts[bucket - self.first] = times;
    }

    /// The counts between each power of two and the next, from the least value to the greatest.
    pub fn buckets(&self) -> Vec<Bucket> {
        let mut buckets: Vec<Bucket> = Vec::new();
        for (index, count) in self.counts.iter().enumerate() {
            // The middle of a fine bucket has the same highest bit as all its values.
            let from = middle(self.first + index).checked_ilog2().map_or(0, |power| 1 << power);
            match buckets.last_mut() {
                Some(last) if last.from == Nanos(from) => last.count += count,
                _ => {
                    let to = Nanos(from.saturating_mul(2).max(1));
                    buckets.push(Bucket { from: Nanos(from), to, count: *count });
                }
            }
        }
        buckets
    }

    /// The least value that `percent` of them do not exceed, or 0 if there are none.
    pub fn percentile(&self, percent: u64) -> u64 {
        let rank = (self.counts.iter().sum::<u64>() * percent).div_ceil(100);
        let mut seen = 0;
        let reaches_rank = |count: &u64| {
            seen += count;
            seen >= rank
        };
        self.counts.iter().position(reaches_rank).map_or(0, |index| middle(self.first + index))
    }
}

fn middle(bucket: usize) -> u64 {
    let shift = (bucket >> PRECISION).saturating_sub(1);
    let lowest = ((bucket - (shift << PRECISION)) as u64) << shift;
    lowest + ((1 << shift) >> 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_powers_of_two_with_no_gaps() {
        let mut histogram = Histogram::default();
        for value in [0, 1, 2, 3, 63, 64, 127, 128] {
            histogram.add(value, 1);
        }
        let buckets = histogram.buckets();
        let counts = buckets.iter().map(|bucket| (bucket.from.0, bucket.count));
        let expected =
            [(0, 1), (1, 1), (2, 2), (4, 0), (8, 0), (16, 0), (32, 1), (64, 2), (128, 1)];
        assert_eq!(Vec::from_iter(counts), expected);
        assert!(buckets.array_windows().all(|[low, high]| low.to == high.from));
    }

    #[test]
    fn percentiles_are_close_to_the_exact_ones() {
        let mut values: Vec<u64> = (0..10_000u64).map(|i| (i * 7919 % 10_007).pow(3)).collect();
        values.push(u64::MAX);
        let mut histogram = Histogram::default();
        values.iter().rev().for_each(|value| histogram.add(*value, 1));
        values.sort_unstable();
        for percent in [1, 50, 90, 99, 100] {
            let exact = values[(values.len() * percent).div_ceil(100) - 1];
            let found = histogram.percentile(percent as u64);
            assert!(found.abs_diff(exact) <= exact / 64, "{percent}%: {found}, not {exact}");
        }
    }
}
