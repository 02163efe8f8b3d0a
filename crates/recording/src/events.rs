//! Events blocks: a list of steps, and the records that the steps count off.

use std::ops::Range;

use callscope_model::{Cause, Item, Milestone, Nanos, ObjectId, Record, SiteId, Thread};

use crate::block::Header;
use crate::records::{Progress, RecordWriter, Run};
use crate::section;
use crate::sites::Sites;
use crate::wire::{Encoder, enums, structs};

#[derive(Clone)]
pub struct Mapping {
    pub object: ObjectId,
    pub bias: u64,
    pub range: Range<u64>,
}

impl Mapping {
    pub fn item(self, pid: u32) -> Item<'static> {
        Item::Mapped { pid, object: self.object, bias: self.bias, range: self.range }
    }
}

/// The last two restate what earlier blocks said, before a block first mentions a process or a
/// thread. They are what lets it be read alone.
pub enum Step {
    Records {
        thread: Thread,
        count: usize,
    },
    Mapped {
        pid: u32,
        mapping: Mapping,
    },
    Named {
        thread: Thread,
        comm: String,
    },
    Repeat {
        thread: Thread,
        site: SiteId,
        stack_pointer: u64,
    },
    Lost {
        thread: Thread,
        time: Nanos,
        count: u64,
    },
    Ended {
        thread: Thread,
        time: Nanos,
        cause: Cause,
    },
    Milestone {
        thread: Thread,
        time: Nanos,
        milestone: Milestone,
    },
    Inherited {
        thread: Thread,
        stack_pointer: u64,
    },
    ProcessState {
        pid: u32,
        mappings: Vec<Mapping>,
    },
    ThreadState {
        thread: Thread,
        comm: Option<String>,
        inherited: Option<u64>,
        open_records: usize,
    },
}

structs! { Mapping { object, bias, range } }

enums! {
    Step {
        0 => Records { thread, count },
        1 => Mapped { pid, mapping },
        2 => Named { thread, comm },
        3 => Repeat { thread, site, stack_pointer },
        4 => Lost { thread, time, count },
        5 => Ended { thread, time; 1 => cause },
        6 => Inherited { thread, stack_pointer },
        7 => ProcessState { pid, mappings },
        8 => ThreadState { thread, comm, inherited, open_records },
        9 => Milestone { thread, time, milestone },
    }
}

impl Step {
    /// How many of the block's next records are its own.
    pub fn records(&self) -> usize {
        match self {
            Step::Records { count, .. } | Step::ThreadState { open_records: count, .. } => *count,
            _ => 0,
        }
    }
}

/// The events block that is being filled.
pub struct Events {
    steps: Encoder,
    records: RecordWriter,
    /// Of the block's own records, leaving out those that restate open frames.
    count: u32,
    words: usize,
    restated_words: usize,
    /// The earliest and the latest.
    times: Option<(Nanos, Nanos)>,
}

impl Events {
    pub fn new() -> Events {
        Events {
            steps: Encoder::default(),
            records: RecordWriter::new(),
            count: 0,
            words: 0,
            restated_words: 0,
            times: None,
        }
    }

    pub fn turn_off_fast_paths(&mut self) {
        self.records.fast_paths = false;
    }

    pub fn is_empty(&self) -> bool {
        self.steps.size() == 0
    }

    pub fn has_records(&self) -> bool {
        self.count > 0
    }

    /// Its size before it is coded, leaving out open frames.
    pub fn words(&self) -> usize {
        self.words + self.steps.size() / 8
    }

    pub fn restated_words(&self) -> usize {
        self.restated_words
    }

    pub fn step(&mut self, step: &Step) {
        if let Step::Lost { time, .. } | Step::Ended { time, .. } | Step::Milestone { time, .. } =
            *step
        {
            self.include_time(time);
        }
        self.steps.put_sized(step);
    }

    /// Adds a run of records from the start of `words`. `None` if there is no whole one.
    pub fn add_run(&mut self, thread: Thread, words: &[u64], sites: &Sites) -> Option<&Run> {
        let (first, _) = Record::split(words)?;
        let Progress { records: count, words: used, .. } = self.records.add_run(words, sites);
        self.step(&Step::Records { thread, count });
        self.count += count as u32;
        self.words += used;
        self.include_time(first.time());
        self.include_time(self.records.last_time());
        Some(self.records.last_run())
    }

    /// Adds the records that the next step, a [`Step::ThreadState`], counts off. Returns how many.
    pub fn add_open_records(&mut self, open: &[u64], sites: &Sites) -> usize {
        let mut count = 0;
        let mut rest = open;
        while let run @ Progress { records: 1.., .. } = self.records.add_run(rest, sites) {
            count += run.records;
            rest = &rest[run.words..];
        }
        self.restated_words += open.len();
        count
    }

    /// Returns the payload, fills in what the header says about it, and starts afresh.
    pub fn take(&mut self, header: &mut Header) -> Vec<u8> {
        header.records = std::mem::take(&mut self.count);
        header.first_ns = header.last_ns;
        if let Some((first, last)) = self.times.take() {
            header.first_ns = first.0;
            header.last_ns = last.0;
        }
        let mut payload = Vec::with_capacity(self.words);
        section::put_compressed(&mut payload, &self.steps.bytes);
        self.records.take(&mut payload);
        self.steps.bytes.clear();
        self.words = 0;
        self.restated_words = 0;
        payload
    }

    fn include_time(&mut self, time: Nanos) {
        let (first, last) = self.times.unwrap_or((time, time));
        self.times = Some((first.min(time), last.max(time)));
    }
}
