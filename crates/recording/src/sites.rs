//! The little that the writer needs to know about each site.

use callscope_model::{Read, Role, Site, SiteId, Space, record};

/// What one record adds to [`Counts`].
#[derive(Clone, Copy, Default)]
pub struct Weight(u16);

const CALL: u16 = 1;
const NOT_NATIVE: u16 = 1 << 15;

/// What is counted among the records of one run. One addition serves both figures.
#[derive(Clone, Copy, Default)]
pub struct Counts(u32);

impl Counts {
    #[inline(always)]
    pub fn add(&mut self, weight: Weight) {
        self.0 += u32::from(weight.0);
    }

    /// How many of them begin a call.
    pub fn calls(self) -> u64 {
        u64::from(self.0) % u64::from(NOT_NATIVE)
    }

    /// Whether all are user records of known sites, and none is a runtime's.
    pub fn are_native(self) -> bool {
        self.0 < NOT_NATIVE.into()
    }
}

/// Both tables are indexed by a site's id.
#[derive(Default)]
pub struct Sites {
    weights: Vec<Weight>,
    /// The words of fixed length between each read that copies memory and the one before.
    /// Empty unless some read can end in padding.
    gaps: Vec<Box<[u16]>>,
}

impl Sites {
    pub fn define(&mut self, site: &Site) {
        let index = site.id.0 as usize;
        if self.weights.len() <= index {
            self.weights.resize(index + 1, Weight(NOT_NATIVE));
            self.gaps.resize(index + 1, Box::default());
        }
        let mut weight = 0;
        if matches!(site.role, Role::Entry | Role::LibraryCall) {
            weight += CALL;
        }
        if site.space != Space::User || site.layout.runtime.is_some() {
            weight += NOT_NATIVE;
        }
        self.weights[index] = Weight(weight);
        self.gaps[index] = gaps_of(&site.capture.plan.reads);
    }

    #[inline(always)]
    pub fn weight(&self, site: SiteId) -> Weight {
        self.weights.get(site.0 as usize).copied().unwrap_or(Weight(NOT_NATIVE))
    }

    pub fn begins_call(&self, site: SiteId) -> bool {
        self.weight(site).0 & CALL != 0
    }

    #[inline(always)]
    pub fn has_padding(&self, site: SiteId) -> bool {
        self.gaps.get(site.0 as usize).is_some_and(|all| !all.is_empty())
    }

    /// Gives the index of each word of a payload that ends in padding, and the bits of that.
    /// Padding may hold what followed a string in the program's memory, and is never stored.
    #[inline(always)]
    pub fn find_padding(&self, site: SiteId, payload: &[u64], mut found: impl FnMut(usize, u64)) {
        let Some(gaps) = self.gaps.get(site.0 as usize) else { return };
        let mut end = 0;
        for gap in gaps {
            // An address and a count come before the bytes.
            end += usize::from(*gap) + 2;
            let Some(count) = payload.get(end - 1).map(|word| *word as u32) else { return };
            end += count.div_ceil(8) as usize;
            let Some(last) = payload.get(end - 1) else { return };
            let kept = u64::MAX >> (8 * (count.wrapping_neg() % 8));
            found(end - 1, last & !kept);
        }
    }
}

fn gaps_of(reads: &[Read]) -> Box<[u16]> {
    // A stack or a walk is made of whole words.
    let pads = |read: &Read| matches!(read, Read::Bytes { .. } | Read::Text { .. });
    if !reads.iter().any(pads) {
        return Box::default();
    }
    let mut gaps = Vec::new();
    let mut gap = 0;
    for read in reads {
        if pads(read) || matches!(read, Read::Stack | Read::Walk(_)) {
            gaps.push(std::mem::take(&mut gap) as u16);
        } else {
            gap += record::words_of(read).0;
        }
    }
    gaps.into()
}
