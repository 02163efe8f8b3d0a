//! All the spaces, and which one each task is in.

use callscope_sys::clock;
use rustc_hash::FxHashMap;

use crate::error::{Error, Result};
use crate::job::Work;
use crate::protocol::{Event, Parting, SpaceId};
use crate::space::{Additions, Space};
use crate::task::Task;
use crate::tools::Tools;

#[derive(Default)]
pub struct Spaces {
    by_id: FxHashMap<SpaceId, Space>,
    by_task: FxHashMap<u32, SpaceId>,
    last_id: SpaceId,
    /// Every process is to be restored and left, those that are yet to be born too.
    pub are_leaving: bool,
}

impl Spaces {
    /// A space that is still to be given its tasks, and inserted.
    pub fn create(&mut self, tid: u32, inherited: Additions) -> Space {
        self.last_id += 1;
        Space::new(self.last_id, tid, inherited)
    }

    /// Adds a space that has at least one task.
    pub fn insert(&mut self, space: Space, tools: &mut Tools) -> &mut Space {
        for pool in &space.added.pools {
            tools.pools.share(pool.id);
        }
        self.by_task.extend(space.tasks.keys().map(|tid| (*tid, space.id)));
        self.by_id.entry(space.id).or_insert(space)
    }

    /// Adds a space that has just this task.
    pub fn insert_for(
        &mut self,
        task: Task,
        inherited: Additions,
        tools: &mut Tools,
    ) -> &mut Space {
        let mut space = self.create(task.tid, inherited);
        space.tasks.insert(task.tid, task);
        self.insert(space, tools)
    }

    /// Adds a task to the space that `sibling` is in.
    pub fn add_beside(&mut self, sibling: u32, task: Task) -> Result<&mut Space> {
        let id = self.of(sibling)?.id;
        self.by_task.insert(task.tid, id);
        let space = self.of(sibling)?;
        space.tasks.insert(task.tid, task);
        Ok(space)
    }

    /// Call when tasks have been put straight into a space.
    pub fn note_tasks_of(&mut self, id: SpaceId) {
        let tids = self.by_id.get(&id).into_iter().flat_map(|space| space.tasks.keys());
        self.by_task.extend(tids.map(|tid| (*tid, id)));
    }

    pub fn get(&mut self, id: SpaceId) -> Option<&mut Space> {
        self.by_id.get_mut(&id)
    }

    /// The space of a task that may not be known.
    pub fn find(&mut self, tid: u32) -> Option<&mut Space> {
        self.by_id.get_mut(self.by_task.get(&tid)?)
    }

    /// The space of a task that is known.
    pub fn of(&mut self, tid: u32) -> Result<&mut Space> {
        self.find(tid).ok_or(Error::Bug("a task has no space"))
    }

    pub fn knows(&self, tid: u32) -> bool {
        self.by_task.contains_key(&tid)
    }

    pub fn tids(&self) -> impl ExactSizeIterator<Item = u32> {
        self.by_task.keys().copied()
    }

    pub fn all(&mut self) -> impl ExactSizeIterator<Item = &mut Space> {
        self.by_id.values_mut()
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    /// Reports a task's end, and its space's if it was the last one there.
    pub fn forget(&mut self, tid: u32, comm: Option<String>, parting: Parting, tools: &mut Tools) {
        let Some(space) = self.by_task.remove(&tid).and_then(|id| self.by_id.get_mut(&id)) else {
            return;
        };
        if space.tasks.remove(&tid).is_some_and(|task| task.own.is_some()) {
            tools.link.tell(&Event::Ended { tid, time: clock::now(), comm, parting });
        }
        if !space.tasks.is_empty() {
            return;
        }
        if space.job.as_ref().is_some_and(|job| matches!(job.work, Work::Attach)) {
            tools.link.tell(&Event::Refused(Error::Gone.to_string()));
        }
        let id = space.id;
        tools.link.tell(&Event::SpaceGone(id));
        for pool in &space.added.pools {
            if tools.pools.unshare(pool.id) {
                tools.link.tell(&Event::PoolGone(pool.id));
            }
        }
        self.by_id.remove(&id);
    }
}
