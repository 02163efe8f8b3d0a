//! What the front end and the keeper say to each other. Both are the same binary.

use std::ops::Range;
use std::time::Duration;

use callscope_contract::{Absolutes, Displaced, Geometry, Patch, chunks};
use callscope_model::{Address, Nanos};
use serde::{Deserialize, Serialize};

/// An address space: the threads of a process, and its vfork children.
pub type SpaceId = u32;
/// A pool of slots, which is one shared file.
pub type PoolId = u32;
/// An arena that the keeper has been sent.
pub type TemplateId = u64;

/// What holds for a whole trace.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Config {
    /// The size of each thread's ring, a power of two.
    pub ring_bytes: u64,
    /// Threads are recorded only inside triggers.
    pub gated: bool,
    /// The target never waits long for the front end, and drops records instead.
    pub drops: bool,
    /// Calls are only counted: stubs keep counters, and write no records.
    pub counts: bool,
    /// For a flight recorder whose records wait in the rings: how many bytes of them are wanted.
    pub keeps: Option<u64>,
}

/// How many sites can be counted. Memory is taken only for those that are defined.
const COUNTERS: u64 = 1 << 19;

impl Config {
    /// The layout of the trace's pools.
    pub fn geometry(&self) -> Geometry {
        let counters = if self.counts {
            COUNTERS
        } else if self.keeps.is_some() {
            chunks::counters_for(self.ring_bytes).next_multiple_of(callscope_sys::page_size() / 8)
        } else {
            0
        };
        Geometry { ring_bytes: self.ring_bytes, counters }
    }
}

/// Where a thread's block and ring are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    /// The pool that it is in.
    pub pool: PoolId,
    /// Slot 0 has no ring. It counts the records of threads that could not be given one.
    pub index: u32,
}

/// The generated code for one object, and the patches that lead to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ArenaPlan {
    /// Where it is to be mapped.
    pub base: Address,
    /// Where its stubs take the header of the first pool to be.
    pub header: Address,
    /// `None` if it can serve at no other addresses than those.
    pub absolutes: Option<Absolutes>,
    /// The stubs, and then the thunks.
    #[serde(with = "serde_bytes")]
    pub code: Vec<u8>,
    /// The stubs, as opposed to the thunks that hold the program's instructions.
    pub stubs: Range<Address>,
    /// Loads that may fault, each with where to go on if it does.
    pub fixups: Vec<(Address, Address)>,
    /// The program runs correctly after any number of these have been written, in order.
    pub patches: Vec<Patch>,
    /// In the order of their copies, which is also that of their originals.
    pub displaced: Vec<Displaced>,
    /// The site id of each point.
    pub sites: Vec<u32>,
    /// The counters of markers, each raised by one while the patches are in place.
    pub semaphores: Vec<Address>,
}

impl ArenaPlan {
    /// The addresses mapped for it.
    pub fn range(&self) -> Range<Address> {
        self.base..self.base + (self.code.len() as u64).next_multiple_of(callscope_sys::page_size())
    }

    /// The same for a process whose object has moved as far as the base has, if it can be made.
    pub fn moved(&self, base: Address, header: Address) -> Option<ArenaPlan> {
        let absolutes = self.absolutes.as_ref()?;
        let distance = base.0.wrapping_sub(self.base.0);
        let shift = |address: &mut Address| address.0 = address.0.wrapping_add(distance);
        let mut plan = ArenaPlan { base, header, ..self.clone() };
        for offset in &absolutes.in_object {
            let word = plan.code.get_mut(*offset..)?.first_chunk_mut()?;
            *word = u64::from_le_bytes(*word).wrapping_add(distance).to_le_bytes();
        }
        for offset in &absolutes.header {
            *plan.code.get_mut(*offset..)?.first_chunk_mut()? = header.0.to_le_bytes();
        }
        shift(&mut plan.stubs.start);
        shift(&mut plan.stubs.end);
        for (load, then) in &mut plan.fixups {
            shift(load);
            shift(then);
        }
        for patch in &mut plan.patches {
            shift(&mut patch.address);
        }
        for displaced in &mut plan.displaced {
            shift(&mut displaced.original);
            shift(&mut displaced.probes);
            shift(&mut displaced.instruction);
        }
        plan.semaphores.iter_mut().for_each(shift);
        Some(plan)
    }
}

/// Where an arena that has been sent goes in one process.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Instance {
    /// Which arena.
    pub template: TemplateId,
    /// Where it is to be mapped.
    pub base: Address,
    /// Where the process has the header of its first pool.
    pub header: Address,
}

/// A change to one space, made while all its threads are stopped.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Edit<Arena = Instance> {
    /// Arenas to take out, by their base.
    pub remove: Vec<Address>,
    /// Arenas to put in.
    pub add: Vec<Arena>,
    /// Map slots for many threads now, as that may soon be impossible.
    pub reserve: bool,
}

/// From the front end to the keeper.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Send the keeper's log, as [`Event::Log`].
    Verbose,
    /// Follow a child that is about to exec. Answered by `Ready` or `Refused`.
    Launch(u32, Config),
    /// Follow a running process. Answered by `Ready` or `Refused`.
    Attach(u32, Config),
    /// No more targets will be named. The keeper exits once it has none left.
    Begin,
    /// Hold this arena, for edits to name.
    Keep(TemplateId, Box<ArenaPlan>),
    /// No later edit names these.
    Forget(Vec<TemplateId>),
    /// Answered by `Applied`, or by `SpaceGone`.
    Apply(SpaceId, Edit),
    /// From now on the target never waits long for the front end, and drops records instead.
    StartDropping,
    /// The ended thread's ring has been read and cleared.
    Release(Slot),
    /// A thread waits to use ptrace. Restore and leave its process, and only then let it go on.
    StepAside {
        /// The thread that waits.
        tid: u32,
        /// Leave every other process first.
        from_all: bool,
    },
    /// Restore every process and leave it. The keeper then exits.
    Detach,
}

/// How a space came to be traced.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Origin {
    /// A program has started. Its thread is held until the first `Apply`.
    Exec,
    /// It was running already.
    Attach,
    /// A copy of this space, with the same patches.
    Fork(SpaceId),
}

/// Why the calls that a patch was to catch may be missed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Miss {
    /// It was not written, since the code there was not the file's.
    Changed,
    /// It was not written, since a signal handler was to return into it.
    Busy,
    /// The file's bytes are back.
    Vanished,
    /// The program has written something else there.
    Overwritten,
    /// The same part of the file is mapped a second time, where it is not patched.
    Duplicated,
}

/// What came of an [`Edit`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Applied {
    /// All is in place, but for the patches at these addresses.
    Done(Vec<(Address, Miss)>),
    /// An arena could not be mapped or written. What was patched stays until the detach.
    Failed(String),
}

/// From the keeper to the front end.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// The target is being followed.
    Ready,
    /// The target cannot be traced, for this reason, and is untouched.
    Refused(String),
    /// A new pool. It comes with the pool's descriptor.
    Pool {
        /// Never used again.
        id: PoolId,
        /// How many slots it has, with slot 0.
        slots: u32,
    },
    /// No space has this pool any more.
    PoolGone(PoolId),
    /// A new space.
    Space {
        /// Never used again.
        id: SpaceId,
        /// How it began.
        origin: Origin,
        /// The address there of its first pool.
        header: Address,
    },
    /// The space has ended, or has been left.
    SpaceGone(SpaceId),
    /// A thread has been given a slot.
    Started(Started),
    /// The thread has exited, called exec or been left.
    Ended {
        /// Which thread.
        tid: u32,
        /// When.
        time: Nanos,
        /// Its last name, if that is known.
        comm: Option<String>,
        /// How.
        parting: Parting,
    },
    /// A thread is about to take a signal that dumps core.
    Crashing(Crashing),
    /// The answer to `Apply`.
    Applied(SpaceId, Applied),
    /// These patches were in place, and no longer catch every call.
    Missing(SpaceId, Vec<(Address, Miss)>),
    /// How long the threads of a process were all held.
    Paused(Duration),
    /// A program was started that cannot be traced, and was left to run.
    Untraced {
        /// Its path.
        program: String,
        /// The reason.
        why: String,
    },
    /// The keeper could not do its duty, such as restoring a process. The trace has failed.
    Failed(String),
    /// A line of the keeper's log.
    Log(String),
}

/// How a thread stops being traced.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Parting {
    /// It has exited with this status.
    Exited(u8),
    /// This signal has killed its process.
    Killed(u8),
    /// Its process has started a program with these arguments.
    Execed(Vec<String>),
    /// It runs on, and all its stubs are out of its reach.
    Left,
    /// It runs on and may still reach its stubs, so its slot must not be cleared or used again.
    KeepsSlot,
}

/// A thread as it is just before its process dies.
#[derive(Debug, Serialize, Deserialize)]
pub struct Crashing {
    /// Its process.
    pub pid: u32,
    /// Its own id.
    pub tid: u32,
    /// Where it runs.
    pub space: SpaceId,
    /// Its name.
    pub comm: String,
    /// The signal's name.
    pub signal: String,
    /// For a fault: the address that could not be used.
    pub address: Option<Address>,
    /// The instruction that it is at.
    pub pc: Address,
    /// Its stack pointer.
    pub stack_pointer: Address,
    /// The register that may be its frame pointer.
    pub frame_pointer: u64,
    /// The register in which a call leaves its return address, if there is one.
    pub link: u64,
    /// Its memory from the stack pointer up.
    pub stack: Vec<u8>,
}

/// A thread that is now traced.
#[derive(Debug, Serialize, Deserialize)]
pub struct Started {
    /// Its process.
    pub pid: u32,
    /// Its own id.
    pub tid: u32,
    /// Where it runs.
    pub space: SpaceId,
    /// Where its records go.
    pub slot: Slot,
    /// Its name.
    pub comm: String,
    /// The stack pointer of a trigger frame that a forked child starts inside.
    pub trigger: Option<Address>,
}

pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("plain data can always be written to a vector")
}

pub(crate) fn decode<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> std::io::Result<T> {
    postcard::from_bytes(bytes).map_err(std::io::Error::other)
}
