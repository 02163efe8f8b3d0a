//! The reading end of the ring that `ring.h` writes. That file states the memory ordering.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use callscope_sys::shared::SharedMemory;
use libbpf_rs::{MapCore, MapHandle};

use crate::abi::{RING_DATA, RING_HEAD, RING_USED, RING_WORDS};

/// How long a writer may take between reserving and committing, if it is preempted there.
const COMMIT_PATIENCE: Duration = Duration::from_secs(1);
const RELIEF_PERIOD: Duration = Duration::from_millis(10);
/// The most that waits in memory for a slow consumer: a gigabyte.
const BACKLOG_WORDS: usize = 1 << 27;

/// The length of the message that starts with this word.
pub fn message_length(first_word: u64) -> usize {
    usize::from((first_word >> 16) as u16)
}

pub struct Ring(Arc<Shared>);

struct Shared {
    memory: SharedMemory,
    backlog: Mutex<Backlog>,
}

#[derive(Default)]
struct Backlog {
    /// The words ever taken from the ring.
    tail: u64,
    messages: Vec<u64>,
}

impl Ring {
    pub fn map(map: &MapHandle) -> io::Result<Ring> {
        let memory = SharedMemory::map(map, map.value_size() as usize)?;
        Ok(Ring(Arc::new(Shared { memory, backlog: Mutex::default() })))
    }

    /// The kernel cannot wait for a slow consumer. From now on a thread empties the ring into
    /// memory whenever it fills.
    pub fn absorb_bursts(&self) -> io::Result<()> {
        let ring = Arc::downgrade(&self.0);
        thread::Builder::new().name("relief".to_owned()).spawn(move || relieve(&ring)).map(drop)
    }

    /// Adds to `messages` all that were begun before this call and not yet taken.
    pub fn take(&self, messages: &mut Vec<u64>) {
        let mut backlog = self.0.backlog.lock().unwrap_or_else(PoisonError::into_inner);
        self.0.empty_into(&mut backlog);
        if messages.is_empty() {
            mem::swap(messages, &mut backlog.messages);
        } else {
            messages.append(&mut backlog.messages);
        }
    }

    /// One of the totals that come before the messages, such as `RING_LOST`.
    pub fn total(&self, index: usize) -> u64 {
        self.0.memory.words()[index].load(Relaxed)
    }
}

fn relieve(ring: &Weak<Shared>) {
    loop {
        thread::sleep(RELIEF_PERIOD);
        let Some(ring) = ring.upgrade() else { return };
        if ring.memory.words()[RING_USED].load(Relaxed) > RING_WORDS as u64 / 8 {
            let mut backlog = ring.backlog.lock().unwrap_or_else(PoisonError::into_inner);
            if backlog.messages.len() < BACKLOG_WORDS {
                ring.empty_into(&mut backlog);
            }
        }
    }
}

impl Shared {
    fn empty_into(&self, backlog: &mut Backlog) {
        let words = self.memory.words();
        let start = backlog.tail;
        let head = words[RING_HEAD].load(Acquire);
        while backlog.tail < head {
            let message = &words[RING_DATA + backlog.tail as usize % RING_WORDS..];
            let Some(first_word) = await_commit(&message[0]) else { break };
            let length = message_length(first_word);
            backlog.messages.extend(message[..length].iter().map(|word| {
                let value = word.load(Relaxed);
                word.store(0, Relaxed);
                value
            }));
            backlog.tail += length as u64;
        }
        words[RING_USED].fetch_sub(backlog.tail - start, Release);
    }
}

fn await_commit(first_word: &AtomicU64) -> Option<u64> {
    let mut since = None;
    loop {
        match first_word.load(Acquire) {
            0 if since.get_or_insert_with(Instant::now).elapsed() > COMMIT_PATIENCE => return None,
            0 => thread::sleep(Duration::from_micros(50)),
            word => return Some(word),
        }
    }
}
