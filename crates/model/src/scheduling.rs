//! Times for which a thread was off the CPU, and the records that hold them.
//!
//! Such a record has the time at which the span ended, and no stack pointer.

use std::sync::Arc;

use crate::record::{self, HEADER_WORDS};
use crate::{Capture, Expr, Layout, Nanos, Plan, Read, Record, Role, Site, SiteId, Space, Thread};

/// The payload: the duration, the state, the kind of waker, its two ids and two words of its name.
const PAYLOAD_WORDS: usize = 7;
const COMM_BYTES: usize = 16;

/// Why a thread was off the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadState {
    /// It had to wait for something. This includes the wait for a CPU once it was woken.
    Blocked,
    /// It could have run on, but the CPU was given to another.
    Preempted,
}

impl ThreadState {
    /// Its name in the output.
    pub fn word(self) -> &'static str {
        match self {
            ThreadState::Blocked => "blocked",
            ThreadState::Preempted => "preempted",
        }
    }
}

/// What woke a blocked thread.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Waker {
    /// Another thread, and its name if that is known.
    Thread(Thread, String),
    /// A softirq.
    SoftIrq,
    /// A hardware interrupt, such as a timer's or a disk's.
    HardIrq,
}

impl Waker {
    /// Its ids and its name. An interrupt has the ids 0, and its kind as its name.
    pub fn identity(&self) -> (Thread, &str) {
        match self {
            Waker::Thread(thread, comm) => (*thread, comm),
            Waker::SoftIrq => (Thread::UNKNOWN, "softirq"),
            Waker::HardIrq => (Thread::UNKNOWN, "hardirq"),
        }
    }
}

/// One time for which a thread was off the CPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    /// When it left the CPU.
    pub start: Nanos,
    /// When it came back, or the trace ended.
    pub end: Nanos,
    /// Why it left.
    pub state: ThreadState,
    /// What woke it, if that is known.
    pub waker: Option<Waker>,
}

impl Span {
    /// The site of a trace's spans. Its plan only gives their length.
    pub fn site(id: SiteId) -> Site {
        let reads = (0..PAYLOAD_WORDS as u64).map(|word| Read::Word(Expr::Const(word))).collect();
        Site {
            id,
            role: Role::OffCpu,
            space: Space::Kernel,
            function: None,
            trigger: false,
            capture: Arc::new(Capture {
                plan: Plan { reads, ..Plan::default() },
                ..Capture::default()
            }),
            layout: Layout::default(),
        }
    }

    /// How long it was.
    pub fn duration(&self) -> Nanos {
        self.end.since(self.start)
    }

    /// Its record.
    pub fn to_words(&self, site: SiteId) -> Vec<u64> {
        let (kind, waker, name) = match &self.waker {
            None => (0, Thread::UNKNOWN, ""),
            Some(Waker::Thread(thread, comm)) => (1, *thread, comm.as_str()),
            Some(Waker::SoftIrq) => (2, Thread::UNKNOWN, ""),
            Some(Waker::HardIrq) => (3, Thread::UNKNOWN, ""),
        };
        let mut words = vec![record::header(site, HEADER_WORDS + PAYLOAD_WORDS, 0), self.end.0, 0];
        let is_preempted = self.state == ThreadState::Preempted;
        words.extend([self.duration().0, is_preempted.into(), kind]);
        words.extend([waker.pid, waker.tid].map(u64::from));
        let mut name = name.as_bytes().to_vec();
        name.resize(COMM_BYTES, 0);
        record::push_bytes(&mut words, &name);
        words
    }

    /// The span that a record holds. `None` if it is malformed.
    pub fn of(record: Record<'_>) -> Option<Span> {
        let [duration, state, kind, pid, tid, name @ ..] =
            <[u64; PAYLOAD_WORDS]>::try_from(record.payload()).ok()?;
        let waker = match kind {
            1 => {
                let name = name.iter().flat_map(|word| word.to_le_bytes());
                let name: Vec<u8> = name.take_while(|byte| *byte != 0).collect();
                let thread = Thread { pid: pid as u32, tid: tid as u32 };
                Some(Waker::Thread(thread, String::from_utf8_lossy(&name).into_owned()))
            }
            2 => Some(Waker::SoftIrq),
            3 => Some(Waker::HardIrq),
            _ => None,
        };
        Some(Span {
            start: record.time().since(Nanos(duration)),
            end: record.time(),
            state: if state == 0 { ThreadState::Blocked } else { ThreadState::Preempted },
            waker,
        })
    }
}
