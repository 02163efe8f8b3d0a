//! Percentiles of any number of durations, in little memory.

/// Each power of two is divided into 2 to this power buckets, so the middle of a bucket is within
/// 1.6% of all its values.
const PRECISION: u32 = 5;

#[derive(Clone, Default)]
pub(super) struct Histogram {
    /// The bucket that `counts` starts with.
    first: usize,
    counts: Vec<u64>,
}

impl Histogram {
    #[inline(always)]
    pub fn add(&mut self, value: u64) {
        let shift = value.max(1).ilog2().saturating_sub(PRECISION);
        let bucket = ((shift as usize) << PRECISION) + (value >> shift) as usize;
        match self.counts.get_mut(bucket.wrapping_sub(self.first)) {
            Some(count) => *count += 1,
            None => self.grow_to(bucket),
        }
    }

    #[cold]
    fn grow_to(&mut self, bucket: usize) {
        if self.counts.is_empty() {
            self.first = bucket;
        }
        if bucket < self.first {
            self.counts.splice(..0, std::iter::repeat_n(0, self.first - bucket));
            self.first = bucket;
        }
        self.counts.resize(self.counts.len().max(bucket - self.first + 1), 0);
        self.counts[bucket - self.first] = 1;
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
    fn percentiles_are_close_to_the_exact_ones() {
        let mut values: Vec<u64> = (0..10_000u64).map(|i| (i * 7919 % 10_007).pow(3)).collect();
        values.push(u64::MAX);
        let mut histogram = Histogram::default();
        values.iter().rev().for_each(|value| histogram.add(*value));
        values.sort_unstable();
        for percent in [1, 50, 90, 99, 100] {
            let exact = values[(values.len() * percent).div_ceil(100) - 1];
            let found = histogram.percentile(percent as u64);
            assert!(found.abs_diff(exact) <= exact / 64, "{percent}%: {found}, not {exact}");
        }
    }
}
