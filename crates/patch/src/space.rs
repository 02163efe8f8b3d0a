//! What the front end knows of each address space.

use std::sync::Arc;

use callscope_keeper::protocol::{Origin, SpaceId};
use callscope_model::Address;
use callscope_sites::ObjectSites;
use rustc_hash::FxHashMap;

use callscope_mapped::MappedObject;

pub type Spaces = FxHashMap<SpaceId, Space>;

/// An object, and what is in place for it.
#[derive(Clone)]
pub struct Placed {
    pub object: MappedObject,
    pub sites: Arc<ObjectSites>,
    /// Its arena's base, if it has one.
    pub arena: Option<Address>,
}

/// By thread id, the number of the demand that the thread waits on.
pub type Demands = FxHashMap<u32, u64>;

/// An edit that the keeper has not yet answered.
pub struct Pending {
    pub placed: Vec<Placed>,
    /// Those that it meets.
    pub demands: Demands,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// Just after exec, only the loader is ready to be patched.
    Exec,
    /// The loader's hook is not in place yet, so an object could arrive unseen.
    Attach,
    Running,
    /// It has ended or been left, but some of its rings are still to be read.
    Gone,
}

/// Slots for many threads, which a process gets before it shuts callscope out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reserve {
    NotWanted,
    Wanted,
    Made,
}

pub struct Space {
    /// Known once the stream has been told of it.
    pub pid: Option<u32>,
    pub header: Address,
    pub stage: Stage,
    pub placed: Vec<Placed>,
    pub pending: Option<Pending>,
    /// How many edits in a row have failed.
    pub failures: u32,
    /// Its objects or the probes have changed since it was last scanned.
    pub is_stale: bool,
    /// Its records must be read in time order, since a call may end on another thread.
    pub moves_stacks: bool,
    pub reserve: Reserve,
}

impl Space {
    pub fn new(origin: Origin, header: Address) -> Space {
        Space {
            pid: None,
            header,
            stage: if matches!(origin, Origin::Exec) { Stage::Exec } else { Stage::Attach },
            placed: Vec::new(),
            pending: None,
            failures: 0,
            is_stale: true,
            moves_stacks: false,
            reserve: Reserve::NotWanted,
        }
    }

    pub fn fork(&self) -> Space {
        Space {
            pid: None,
            placed: self.placed.clone(),
            pending: None,
            is_stale: self.is_stale || self.pending.is_some(),
            ..*self
        }
    }

    /// Whether its patches are still to be kept up to date.
    pub fn is_followed(&self) -> bool {
        self.stage != Stage::Gone
    }

    /// Its objects, with those that are being patched.
    pub fn objects(&self) -> impl Iterator<Item = &MappedObject> {
        let pending = self.pending.iter().flat_map(|pending| &pending.placed);
        pending.chain(&self.placed).map(|placed| &placed.object)
    }

    /// The name of its program, for messages.
    pub fn program_name(&self) -> String {
        let program = self.objects().find(|object| object.is_program);
        program.map_or("the program".to_owned(), |program| program.elf.name().to_string())
    }
}
