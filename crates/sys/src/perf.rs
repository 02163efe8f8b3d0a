//! Perf events, and the rings that the kernel writes their records to: see perf_event_open(2).
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::shared::SharedMemory;
use crate::{checked, page_size};

const TYPE_SOFTWARE: u32 = 1;
const TYPE_TRACEPOINT: u32 = 2;
const SOFTWARE_DUMMY: u64 = 9;
const SAMPLE_TID: u64 = 1 << 1;
const SAMPLE_TIME: u64 = 1 << 2;
const SAMPLE_RAW: u64 = 1 << 10;
const INHERIT: u64 = 1 << 1;
const EXCLUDE_KERNEL: u64 = 1 << 5;
const SAMPLE_ID_ALL: u64 = 1 << 18;
const USE_CLOCKID: u64 = 1 << 25;
const CONTEXT_SWITCH: u64 = 1 << 26;
const FLAG_FD_CLOEXEC: libc::c_ulong = 1 << 3;
const IOC_SET_OUTPUT: u32 = 0x2405;
/// Where `data_head` and `data_tail` are in a ring's first page.
const HEAD: u64 = 1024;
const TAIL: u64 = 1032;

/// The first 96 bytes of `struct perf_event_attr`.
#[derive(Default)]
#[repr(C)]
struct Attributes {
    kind: u32,
    size: u32,
    config: u64,
    sample_period: u64,
    sample_type: u64,
    read_format: u64,
    flags: u64,
    unused: [u32; 11],
    clock: i32,
}

/// What an event records. Each record has the running thread's ids and then a time, on
/// `CLOCK_MONOTONIC`: a sample at its start, and any other record at its end.
#[derive(Clone, Copy)]
pub enum Source {
    /// Each time that a thread leaves a CPU or comes to one.
    ContextSwitches,
    /// The tracepoint with this id, as samples that end in its fields.
    Tracepoint(u64),
}

/// Opens an event on one CPU: for a thread and all that it starts, or with `None` for every thread.
pub fn open(source: Source, tid: Option<u32>, cpu: u32) -> io::Result<OwnedFd> {
    let mut attributes = Attributes {
        size: size_of::<Attributes>() as u32,
        sample_type: SAMPLE_TID | SAMPLE_TIME,
        flags: INHERIT | SAMPLE_ID_ALL | USE_CLOCKID,
        clock: libc::CLOCK_MONOTONIC,
        ..Attributes::default()
    };
    match source {
        Source::ContextSwitches => {
            attributes.kind = TYPE_SOFTWARE;
            attributes.config = SOFTWARE_DUMMY;
            attributes.flags |= CONTEXT_SWITCH | EXCLUDE_KERNEL;
        }
        Source::Tracepoint(id) => {
            attributes.kind = TYPE_TRACEPOINT;
            attributes.config = id;
            attributes.sample_period = 1;
            attributes.sample_type |= SAMPLE_RAW;
        }
    }
    let tid = tid.map_or(-1, |tid| tid as i32);
    // SAFETY: the attributes are as long as they say, and the kernel keeps no pointer to them.
    let descriptor = checked(unsafe {
        libc::syscall(libc::SYS_perf_event_open, &raw mut attributes, tid, cpu, -1, FLAG_FD_CLOEXEC)
    })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor as i32) })
}

/// The records of some events of one CPU.
pub struct Ring {
    memory: SharedMemory,
    /// The first is the one that was mapped.
    events: Vec<OwnedFd>,
}

impl Ring {
    /// Maps an event's ring. It has `pages` of records, a power of two, or fewer if the user may
    /// not lock so many.
    pub fn new(event: OwnedFd, mut pages: u64) -> io::Result<Ring> {
        loop {
            match SharedMemory::map(&event, ((1 + pages) * page_size()) as usize) {
                Ok(memory) => return Ok(Ring { memory, events: vec![event] }),
                Err(error) if pages == 1 => return Err(error),
                Err(_) => pages /= 2,
            }
        }
    }

    /// Has another event write here too.
    pub fn add(&mut self, event: OwnedFd) -> io::Result<()> {
        let output = self.events[0].as_raw_fd();
        // SAFETY: this request takes a descriptor, and no pointer.
        checked(unsafe { libc::ioctl(event.as_raw_fd(), IOC_SET_OUTPUT as _, output) })?;
        self.events.push(event);
        Ok(())
    }

    /// Takes out every record, and lends the words of each, from its header on.
    pub fn read(&mut self, mut take: impl FnMut(&[u64])) {
        let data = &self.memory.words()[page_size() as usize / 8..];
        let word = |position: u64| data[(position / 8) as usize % data.len()].load(Relaxed);
        let head = self.memory.word(HEAD).load(Acquire);
        let mut tail = self.memory.word(TAIL).load(Relaxed);
        let mut record = Vec::new();
        while tail < head {
            let bytes = (word(tail) >> 48).max(8);
            record.clear();
            record.extend((tail..tail + bytes).step_by(8).map(word));
            take(&record);
            tail += bytes;
        }
        self.memory.word(TAIL).store(head, Release);
    }
}
