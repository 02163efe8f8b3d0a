//! Finds the part that holds an address, in about one step.

use callscope_model::FileAddress;

/// Cuts the addresses into equal buckets, about as many as there are parts.
pub(crate) struct PartIndex {
    /// Where each part ends. Sorted.
    ends: Vec<FileAddress>,
    start: FileAddress,
    /// A bucket holds two to this power of addresses.
    shift: u32,
    /// For each bucket, how many parts end at or before its start.
    before: Vec<u32>,
}

impl PartIndex {
    /// `start` is that of the first part.
    pub fn new(start: FileAddress, ends: Vec<FileAddress>) -> PartIndex {
        let span = ends.last().map_or(0, |end| *end - start);
        let shift = (span / ends.len().max(1) as u64).max(1).ilog2();
        let mut count = 0;
        let mut before = Vec::new();
        for bucket in 0..=span >> shift {
            while ends.get(count).is_some_and(|end| *end - start <= bucket << shift) {
                count += 1;
            }
            before.push(count as u32);
        }
        before.push(ends.len() as u32);
        PartIndex { ends, start, shift, before }
    }

    /// The index of the first part that ends after `address`, or the number of parts.
    pub fn first_ending_after(&self, address: FileAddress) -> usize {
        let bucket = (address.beyond(self.start).unwrap_or(0) >> self.shift) as usize;
        let Some(&[low, high]) = self.before.get(bucket..).and_then(<[u32]>::first_chunk) else {
            return self.ends.len();
        };
        let near = &self.ends[low as usize..high as usize];
        low as usize + near.partition_point(|end| *end <= address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_search_of_all_parts() {
        for ends in [&[][..], &[11], &[11, 12, 13, 14, 900], &[50, 51, 300, 301, 302, 640]] {
            let ends: Vec<FileAddress> = ends.iter().copied().map(FileAddress).collect();
            let index = PartIndex::new(FileAddress(10), ends.clone());
            for address in (0..2000).chain([u64::MAX]).map(FileAddress) {
                let expected = ends.partition_point(|end| *end <= address);
                assert_eq!(index.first_ending_after(address), expected, "{address:#x}");
            }
        }
    }
}
