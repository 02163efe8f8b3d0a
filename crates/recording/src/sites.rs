//! The little that the writer needs to know about each site.

use std::sync::Arc;

use callscope_model::record::Reading;
use callscope_model::{Read, Record, Role, Site, SiteId, Space};
use zerocopy::IntoBytes;

/// What is asked about every record.
#[derive(Clone, Copy, Default)]
pub struct Brief {
    pub begins_call: bool,
    /// Its records are user records, on the stack that their stack pointer names.
    pub is_native: bool,
}

#[derive(Default)]
pub struct Sites {
    /// By id, and small enough to stay in the cache.
    brief: Vec<Brief>,
    /// By id too: the sites whose records can have padding after some text.
    padded: Vec<Option<Arc<Site>>>,
}

impl Sites {
    pub fn define(&mut self, site: &Arc<Site>) {
        let index = site.id.0 as usize;
        if self.brief.len() <= index {
            self.brief.resize(index + 1, Brief::default());
            self.padded.resize(index + 1, None);
        }
        self.brief[index] = Brief {
            begins_call: matches!(site.role, Role::Entry | Role::LibraryCall),
            is_native: site.space == Space::User && site.layout.runtime.is_none(),
        };
        let pads = |read: &Read| matches!(read, Read::Bytes { .. } | Read::Text { .. });
        self.padded[index] = site.capture.plan.reads.iter().any(pads).then(|| site.clone());
    }

    #[inline(always)]
    pub fn brief(&self, site: SiteId) -> Brief {
        self.brief.get(site.0 as usize).copied().unwrap_or_default()
    }

    /// The site, if its records can have padding.
    #[inline(always)]
    pub fn padded(&self, site: SiteId) -> Option<&Site> {
        self.padded.get(site.0 as usize)?.as_deref()
    }
}

/// Copies a record's payload to `buffer`, with zeros for the padding after its text. That padding
/// is whatever the ring held before, which compresses badly and was not asked for.
#[inline(never)]
pub fn scrub(site: &Site, record: Record<'_>, buffer: &mut Vec<u64>) {
    let mut payload = record.payload();
    payload.clone_into(buffer);
    for read in &site.capture.plan.reads {
        let Some((reading, rest)) = Reading::split(read, payload) else { return };
        payload = rest;
        let end = (buffer.len() - rest.len()) * 8;
        let padding = reading.bytes.len().wrapping_neg() % 8;
        buffer.as_mut_bytes()[end - padding..end].fill(0);
    }
}
