//! Changes to a program's code, as the planner hands them to the keeper.

use std::ops::{Deref, DerefMut, Range};

use callscope_model::Address;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smallvec::SmallVec;

/// A few bytes of code. A large program has so many patches that they must not need the heap.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PatchBytes(SmallVec<[u8; 16]>);

impl PatchBytes {
    /// The bytes, followed by zeros up to this length.
    pub fn padded(bytes: &[u8], length: usize) -> PatchBytes {
        let mut padded = SmallVec::from_slice(bytes);
        padded.resize(length, 0);
        PatchBytes(padded)
    }
}

impl Deref for PatchBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for PatchBytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Serialize for PatchBytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self)
    }
}

impl<'de> Deserialize<'de> for PatchBytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<PatchBytes, D::Error> {
        Ok(PatchBytes(SmallVec::from_slice(<&[u8]>::deserialize(deserializer)?)))
    }
}

/// Bytes to replace. No thread may be stopped within them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Patch {
    /// Where they start.
    pub address: Address,
    /// What the file has there.
    pub original: PatchBytes,
    /// What goes there. It has the same length.
    pub replacement: PatchBytes,
    /// Patches with the same number work only together.
    pub window: usize,
}

impl Patch {
    /// The bytes that it changes.
    pub fn range(&self) -> Range<Address> {
        self.address..self.address + self.replacement.len() as u64
    }
}

/// An instruction that runs in a thunk. At both of its addresses in the
/// thunk, a thread is in exactly the state that it would have at the original one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Displaced {
    /// Where it came from.
    pub original: Address,
    /// Where its probes start, or its copy if it has none.
    pub probes: Address,
    /// Where its copy starts.
    pub instruction: Address,
    /// It is the first of its window, so `original` is still a place to resume at.
    pub first: bool,
    /// A thread that resumes at `original` comes back to `probes`. Not so where the window is
    /// reached only by redirected branches: the program then runs correctly, but past the probes.
    pub reenters: bool,
    /// The points that fire before it, as indexes among those that were planned.
    pub points: Range<usize>,
}

/// A place in a thunk for one point's probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProbeSlot {
    /// The point's index among those that were planned.
    pub point: usize,
    /// Where the probe's code goes.
    pub address: u64,
    /// A system call here would discard registers that the program may be using.
    pub forbids_system_calls: bool,
}

/// A plan, laid out for one process.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Emitted {
    /// The thunks.
    pub code: Vec<u8>,
    /// They do not overlap. The program is sound after each, if they are applied in this order
    /// and undone in reverse.
    pub patches: Vec<Patch>,
    /// In the order of their copies, which is also that of their originals.
    pub displaced: Vec<Displaced>,
    /// The jumps in the module that short jumps lead to.
    pub hops: Vec<u64>,
    /// On x86-64, where the code holds an address in the module, as a 64-bit word.
    pub absolutes: Vec<usize>,
}

/// Where generated code holds addresses of its process. Each is the offset of a 64-bit word. The
/// rest of the code holds wherever it keeps its distance from its object.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Absolutes {
    /// Addresses in the object.
    pub in_object: Vec<usize>,
    /// The address of the pool's header.
    pub header: Vec<usize>,
}
