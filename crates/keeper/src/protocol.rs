//! What the front end and the keeper say to each other. Both are the same binary.

use std::ops::Range;
use std::rc::Rc;

use callscope_model::{Displaced, Patch};
use serde::{Deserialize, Serialize};

/// An address space: the threads of a process, and its vfork children.
pub type SpaceId = u32;
pub type PoolId = u32;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Config {
    /// A power of two.
    pub ring_bytes: u64,
    /// Threads are recorded only inside triggers.
    pub gated: bool,
    /// The target never waits long for the front end, and drops records instead.
    pub drops: bool,
}

/// Slot 0 of a pool has no ring. It counts the records of threads that could not be given one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    pub pool: PoolId,
    pub index: u32,
}

/// The generated code for one object, and the patches that lead to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ArenaPlan {
    pub base: u64,
    #[serde(with = "serde_bytes")]
    pub code: Vec<u8>,
    /// The stubs, as opposed to the thunks that hold the program's instructions.
    pub stubs: Range<u64>,
    /// Loads that may fault, each with where to go on if it does.
    pub fixups: Vec<(u64, u64)>,
    /// The program runs correctly after any number of these have been written, in order.
    pub patches: Vec<Patch>,
    /// In the order of their copies, which is also that of their originals.
    pub displaced: Vec<Displaced>,
    /// The site of each point.
    pub sites: Vec<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Edit {
    /// Arenas to take out, by their base.
    pub remove: Vec<u64>,
    pub add: Vec<Rc<ArenaPlan>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Follow a child that is about to exec. Answered by `Ready` or `Refused`.
    Launch(u32, Config),
    /// Follow a running process. Answered by `Ready` or `Refused`.
    Attach(u32, Config),
    /// Answered by `Applied`, or by `SpaceGone`.
    Apply(SpaceId, Edit),
    /// From now on the target never waits long for the front end, and drops records instead.
    StartDropping,
    /// The ended thread's ring has been read and cleared.
    Release(Slot),
    /// Restore every process and leave it. The keeper then exits.
    Detach,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Origin {
    /// Its thread is held until the first `Apply`.
    Exec,
    Attach,
    /// A copy, with the same patches.
    Fork(SpaceId),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Applied {
    /// All but these patches, by address: the code there had changed, or was in use.
    Done { changed: Vec<u64>, busy: Vec<u64> },
    /// An arena could not be mapped or written. What was patched stays until the detach.
    Failed(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    Ready,
    Refused(String),
    /// Comes with the pool's descriptor.
    Pool {
        id: PoolId,
        slots: u32,
    },
    PoolGone(PoolId),
    /// `header` is the address there of its first pool.
    Space {
        id: SpaceId,
        origin: Origin,
        header: u64,
    },
    SpaceGone(SpaceId),
    /// `trigger` is the stack pointer of a trigger frame that a forked child starts inside.
    Started {
        pid: u32,
        tid: u32,
        space: SpaceId,
        slot: Slot,
        comm: String,
        trigger: Option<u64>,
    },
    /// The thread has exited, called exec or been left. `comm` is its last name, if that is known.
    Ended {
        tid: u32,
        time_ns: u64,
        comm: Option<String>,
    },
    Applied(SpaceId, Applied),
    /// How long the threads of a process were all held.
    Paused {
        ns: u64,
    },
    /// A program was started that cannot be traced, and was left to run.
    Untraced {
        program: String,
        why: String,
    },
}

pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("plain data can always be written to a vector")
}

pub(crate) fn decode<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> std::io::Result<T> {
    postcard::from_bytes(bytes).map_err(std::io::Error::other)
}
