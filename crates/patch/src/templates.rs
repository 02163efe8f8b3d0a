//! Which arenas the keeper has been sent, and can put in another process too.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use callscope_contract::Setting;
use callscope_keeper::Client;
use callscope_keeper::protocol::{Config, Instance, Request, TemplateId};
use callscope_mapped::MappedObject;
use callscope_model::Address;
use callscope_sites::ObjectSites;

use crate::arena::{self, AddressSpace};

/// Beyond this many, those that have gone unused the longest are let go.
const MOST_KEPT: usize = 256;

struct Template {
    id: TemplateId,
    sites: Weak<ObjectSites>,
    is_gated: bool,
    /// Its base less its object's bias. Its jumps hold only while that stays the same.
    distance: u64,
    size: u64,
}

#[derive(Default)]
pub struct Templates {
    /// The last used is first.
    kept: VecDeque<Template>,
    /// Those that the keeper is still to be told to forget.
    spent: Vec<TemplateId>,
    next_id: TemplateId,
}

impl Templates {
    /// Finds room for an object's arena, and sends the keeper its code unless it has that already.
    pub fn instance(
        &mut self,
        object: &MappedObject,
        sites: &Arc<ObjectSites>,
        setting: Setting,
        config: Config,
        free: &mut AddressSpace,
        keeper: &mut Client,
    ) -> Result<Instance, String> {
        let header = setting.header;
        let is_fit = |it: &Template| it.is_for(sites) && it.is_gated == config.gated;
        if let Some(known) = self.kept.iter().position(is_fit).and_then(|at| self.kept.remove(at)) {
            let base = object.bias.wrapping_add(known.distance);
            if free.take_at(base, known.size) {
                let instance = Instance { template: known.id, base: Address(base), header };
                self.kept.push_front(known);
                return Ok(instance);
            }
            self.spent.push(known.id);
        }

        log::info!("{}: generating stubs for {} sites", object.elf.name(), sites.points.len());
        let plan = arena::lay_out(sites, &crate::arch::reached(object), setting, config, free)?;
        let id = self.next_id;
        self.next_id += 1;
        if plan.absolutes.is_some() {
            self.kept.push_front(Template {
                id,
                sites: Arc::downgrade(sites),
                is_gated: config.gated,
                distance: plan.base.0.wrapping_sub(object.bias),
                size: plan.range().end - plan.base,
            });
        } else {
            self.spent.push(id);
        }
        let instance = Instance { template: id, base: plan.base, header };
        keeper.send(&Request::Keep(id, Box::new(plan)));
        Ok(instance)
    }

    /// Lets go of the arena for sites that have given way to others.
    pub fn retire(&mut self, sites: &Arc<ObjectSites>) {
        self.spend_if(|template| template.is_for(sites));
    }

    /// Has the keeper forget what is no longer wanted. Call it once the edit has been sent.
    pub fn trim(&mut self, keeper: &mut Client) {
        self.spend_if(|template| template.sites.strong_count() == 0);
        let oldest = self.kept.drain(self.kept.len().min(MOST_KEPT)..);
        self.spent.extend(oldest.map(|template| template.id));
        if !self.spent.is_empty() {
            keeper.send(&Request::Forget(std::mem::take(&mut self.spent)));
        }
    }

    fn spend_if(&mut self, goes: impl Fn(&Template) -> bool) {
        self.spent.extend(self.kept.iter().filter(|it| goes(it)).map(|it| it.id));
        self.kept.retain(|it| !goes(it));
    }
}

impl Template {
    fn is_for(&self, sites: &Arc<ObjectSites>) -> bool {
        self.sites.as_ptr() == Arc::as_ptr(sites)
    }
}
