//! Which pthread mutex a thread waits for, and which thread holds that.
//!
//! glibc's `pthread_mutex_t` begins with its futex, a count, the id of its owner and the number of
//! its users.

use callscope_model::Address;

use crate::objects::Objects;
use crate::threads::{Futex, Stopped};
use crate::{Frame, ThreadStack};

/// What the futex of an ordinary mutex holds while some thread waits for it.
const CONTENDED: u32 = 2;
/// The bits that hold the owner, in the futex of a robust or priority-inheriting mutex.
const TID_MASK: u32 = 0x3fff_ffff;
const FUTEX_LOCK_PI2: i32 = 13;
/// The call that locks is among this many of the innermost frames, inlined ones counted.
const LOCKING_FRAMES: usize = 6;

/// A mutex that a thread waits for.
#[derive(Clone, Debug)]
pub struct Mutex {
    /// Where it is.
    pub address: Address,
    /// The variable that it is, or is in.
    pub name: Option<String>,
    /// The thread that holds it, if that is one of this process's.
    pub holder: Option<u32>,
}

pub(crate) fn wanted(
    waiter: &Stopped,
    frames: &[Frame],
    all: &[Stopped],
    objects: &Objects,
) -> Option<Mutex> {
    let Futex { address, operation, words: [futex, _, owner, users] } = *waiter.futex.as_ref()?;
    let operation = operation & !(libc::FUTEX_PRIVATE_FLAG | libc::FUTEX_CLOCK_REALTIME);
    let waits = [libc::FUTEX_WAIT, libc::FUTEX_WAIT_BITSET, libc::FUTEX_LOCK_PI, FUTEX_LOCK_PI2];
    if !waits.contains(&operation) {
        return None;
    }
    let is_held = (futex == CONTENDED || futex & TID_MASK == owner) && users != 0;
    let holder = all.iter().find(|thread| is_held && thread.own_tid == owner).map(|it| it.tid);
    // The C library's inner functions may have no names, so the contents are evidence too.
    let is_locking = frames.iter().take(LOCKING_FRAMES).any(|frame| {
        frame.place.function.as_ref().is_some_and(|name| name.contains("pthread_mutex_"))
    });
    if holder.is_none() && !is_locking {
        return None;
    }
    Some(Mutex { address, name: objects.variable_name(address), holder })
}

/// The deadlocks: in each, a thread waits for the next, and the last for the first.
pub fn cycles(threads: &[ThreadStack]) -> Vec<Vec<&ThreadStack>> {
    let holder_for = |waiter: &ThreadStack| {
        let holder = waiter.wants.as_ref()?.holder?;
        threads.iter().find(|stack| stack.thread.tid == holder)
    };
    let mut cycles = Vec::new();
    for first in threads {
        let mut chain = vec![first];
        // Each cycle is found once, from its lowest id.
        while let Some(next) = holder_for(chain[chain.len() - 1])
            && next.thread >= first.thread
        {
            if next.thread == first.thread {
                cycles.push(chain);
                break;
            }
            if chain.iter().any(|passed| passed.thread == next.thread) {
                break;
            }
            chain.push(next);
        }
    }
    cycles
}
