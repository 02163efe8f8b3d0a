//! Turns resolved targets into instruction-level sites.
//!
//! A call becomes an entry and all its exits. Returns that happen in other functions, after a tail
//! call or a library call, become hidden exits there, in whichever object of the process that is.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod analysis;
mod assess;
mod awaited;
mod callees;
mod calls;
mod claim;
mod describe;
mod guards;
mod hooks;
mod imports;
mod machine;
mod placer;
mod process;
mod proposal;
mod reach;
mod reduce;
mod registry;
mod saved;
mod sealed;
mod syscalls;
mod unlisted;

use std::sync::Arc;

use callscope_code::Code;
use callscope_contract::Case;
use callscope_elf::Elf;
use callscope_model::{FileAddress, Function, FunctionId, Refusal, Site, Target};
use serde::{Deserialize, Serialize};

pub use assess::{Assessment, Step, assess};
pub use callees::{ifunc_implementations, pointer_at};
pub use machine::{PatchPlan, can_reduce, processor};
pub use placer::Placer;
pub use saved::SavedSites;
pub use syscalls::syscall_target;

/// The machine code of a file, as the processor that it was built for reads it.
pub fn code_of(elf: &Elf) -> Code<'_> {
    Code { elf, processor: processor(elf.architecture()) }
}

/// An object of a process, and what is to be probed in it.
#[derive(Clone)]
pub struct Loaded {
    /// Its file.
    pub elf: Arc<Elf>,
    /// What the resolver found in it.
    pub targets: Arc<[Target]>,
}

/// How sites will be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// By jumps that are written into the code.
    Patch,
    /// By the kernel's uprobes.
    Uprobe,
}

/// A site at an instruction of one object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Point<S = Arc<Site>> {
    /// A file address.
    pub address: FileAddress,
    /// Other points of the object may share it.
    pub site: S,
    /// The flags and the red zone are dead here.
    pub at_boundary: bool,
    /// The plan and the record see the stack pointer one word lower, as after a call that pushes
    /// its return address.
    pub as_callee: bool,
    /// A hidden exit. The engine may skip it unless a `Tail` or library site fired at this stack
    /// pointer.
    pub only_if_awaited: bool,
    /// A function's own return, which also does the work of a hidden exit.
    pub covers_hidden_exit: bool,
    /// Set if it is for one of the several calls that a system call instruction can make.
    pub case: Option<Case>,
    /// A 16-bit counter that the engine must raise for the program to come here.
    pub semaphore: Option<FileAddress>,
}

impl<S> Point<S> {
    fn with_site<T>(&self, site: T) -> Point<T> {
        let Point { address, at_boundary, as_callee, only_if_awaited, case, semaphore, .. } = *self;
        Point {
            address,
            site,
            at_boundary,
            as_callee,
            only_if_awaited,
            covers_hidden_exit: self.covers_hidden_exit,
            case,
            semaphore,
        }
    }
}

/// Everything placed in one object.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ObjectSites {
    /// Sorted by address. Those at one address fire in this order.
    pub points: Vec<Point>,
    /// Its slots index `points`. Empty in [`Mode::Uprobe`].
    pub plan: PatchPlan,
    /// The functions that the sites belong to.
    functions: Vec<(FunctionId, Arc<Function>)>,
    /// What could not be placed, or only in part.
    refusals: Vec<Refusal>,
}

/// The sites of one process, and the definitions and refusals that were not reported before.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    /// One for each object of the process. The same `Arc` as before if nothing changed for it.
    pub objects: Vec<Arc<ObjectSites>>,
    /// The functions that are new to the trace.
    pub functions: Vec<(FunctionId, Arc<Function>)>,
    /// The sites that are new to the trace.
    pub sites: Vec<Arc<Site>>,
    /// What could not be placed, or only in part.
    pub refusals: Vec<Refusal>,
}
