//! The arenas that the front end has sent. Each can serve every process that loads its object, so a
//! build that starts one compiler many times pays for generating and sending its stubs once.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use crate::arena::Arena;
use crate::error::{Error, Result};
use crate::protocol::{ArenaPlan, Instance, TemplateId};

#[derive(Default)]
pub struct Templates(FxHashMap<TemplateId, Rc<Arena>>);

impl Templates {
    pub fn keep(&mut self, id: TemplateId, plan: ArenaPlan) {
        self.0.insert(id, Rc::new(Arena::new(plan)));
    }

    pub fn forget(&mut self, id: TemplateId) {
        self.0.remove(&id);
    }

    /// The arena for one process.
    pub fn arena_for(&self, Instance { template, base, header }: Instance) -> Result<Rc<Arena>> {
        let arena = self.0.get(&template).ok_or(Error::Bug("an arena has not been sent"))?;
        if (base, header) == (arena.plan.base, arena.plan.header) {
            return Ok(arena.clone());
        }
        let moved = arena.moved(base, header).ok_or(Error::Bug("an arena cannot be moved"))?;
        Ok(Rc::new(moved))
    }
}
