//! The little that the writer needs to know about each site.

use std::sync::Arc;

use callscope_model::record::Reading;
use callscope_model::{Read, Record, Role, Site, SiteId, Space};
use zerocopy::IntoBytes;

/// What a record does to its stack of open frames: its [`Role`], less what does not matter here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Effect {
    Entry,
    LibraryCall,
    LibraryEntry,
    Tail,
    Loop,
    Return,
    Landing,
    #[default]
    None,
}

#[derive(Clone, Default)]
pub struct SiteFacts {
    pub effect: Effect,
    pub is_kernel: bool,
    pub has_padding: bool,
    site: Option<Arc<Site>>,
}

impl SiteFacts {
    /// Of a Go record: the goroutine's id, and what stands for its stack pointer.
    pub fn goroutine_place(&self, record: Record<'_>) -> Option<(u64, u64)> {
        let site = self.site.as_ref()?;
        let word = |index| {
            let (reading, _) = self.readings(record).nth(index)?;
            Some(u64::from_le_bytes(*reading.bytes.first_chunk()?))
        };
        let frame = site.layout.runtime?;
        Some((word(frame.lane)?, word(frame.key)?))
    }

    /// The record's payload, copied to `buffer` if there is padding after its text to be zeroed.
    /// That padding is whatever the ring held before, which compresses badly and was not asked for.
    #[inline]
    pub fn scrubbed_payload<'a>(&self, record: Record<'a>, buffer: &'a mut Vec<u64>) -> &'a [u64] {
        if !self.has_padding {
            return record.payload();
        }
        self.scrub(record, buffer);
        buffer
    }

    #[inline(never)]
    fn scrub(&self, record: Record<'_>, buffer: &mut Vec<u64>) {
        record.payload().clone_into(buffer);
        for (reading, words_after) in self.readings(record) {
            let end = (buffer.len() - words_after) * 8;
            let padding = reading.bytes.len().wrapping_neg() % 8;
            buffer.as_mut_bytes()[end - padding..end].fill(0);
        }
    }

    /// Each reading of the record, and how many words follow it.
    fn readings<'a>(&self, record: Record<'a>) -> impl Iterator<Item = (Reading<'a>, usize)> {
        let reads = self.site.as_ref().map_or(&[][..], |site| &site.capture.plan.reads);
        reads.iter().scan(record.payload(), |payload, read| {
            let (reading, rest) = Reading::split(read, payload)?;
            *payload = rest;
            Some((reading, rest.len()))
        })
    }
}

/// What is asked about every record.
#[derive(Clone, Copy, Default)]
pub struct Brief {
    pub begins_call: bool,
    /// Its records are user records, on the stack that their stack pointer names.
    pub is_on_user_stack: bool,
}

#[derive(Default)]
pub struct Sites {
    by_id: Vec<SiteFacts>,
    /// By id too, and small enough to stay in the cache.
    brief: Vec<Brief>,
    unknown: SiteFacts,
}

impl Sites {
    pub fn define(&mut self, site: &Arc<Site>) {
        let effect = match site.role {
            Role::Entry => Effect::Entry,
            Role::LibraryCall => Effect::LibraryCall,
            Role::LibraryEntry => Effect::LibraryEntry,
            Role::Tail => Effect::Tail,
            Role::Loop => Effect::Loop,
            Role::Return => Effect::Return,
            Role::Landing => Effect::Landing,
            Role::Hit { .. } | Role::Loader | Role::Sandbox | Role::Unmap => Effect::None,
        };
        let pads = |read: &Read| matches!(read, Read::Bytes { .. } | Read::Text { .. });
        let has_padding = site.capture.plan.reads.iter().any(pads);
        let is_kernel = site.space == Space::Kernel;
        let is_on_user_stack = !is_kernel && site.layout.runtime.is_none();
        let index = site.id.0 as usize;
        if self.by_id.len() <= index {
            self.by_id.resize_with(index + 1, SiteFacts::default);
            self.brief.resize(index + 1, Brief::default());
        }
        let begins_call = matches!(effect, Effect::Entry | Effect::LibraryCall);
        self.brief[index] = Brief { begins_call, is_on_user_stack };
        self.by_id[index] = SiteFacts { effect, is_kernel, has_padding, site: Some(site.clone()) };
    }

    #[inline(always)]
    pub fn brief(&self, site: SiteId) -> Brief {
        self.brief.get(site.0 as usize).copied().unwrap_or_default()
    }

    #[inline(always)]
    pub fn of(&self, record: Record<'_>) -> &SiteFacts {
        self.by_id.get(record.site().0 as usize).unwrap_or(&self.unknown)
    }
}
