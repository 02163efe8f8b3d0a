//! The functions, sites and objects that the stream has been told of.

use std::cell::OnceCell;
use std::collections::hash_map::Entry;
use std::io;
use std::sync::Arc;

use callscope_dwarf::Cfi;
use callscope_elf::Elf;
use callscope_model::{
    Consumer, FunctionId, Ids, Item, ObjectId, Provider, Record, Refusal, Role, Site, SiteId,
};
use callscope_sites::{Mode, ObjectSites, Placement, Placer};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::counts::{Counts, not_counted};
use crate::recipes::hook_of;
use crate::ring::SiteFacts;
use crate::space::Space;
use callscope_mapped::{MappedObject, code_symbols};

struct Known {
    id: ObjectId,
    /// Holding the file keeps its address, which is the key, from being used again.
    elf: Arc<Elf>,
    cfi: OnceCell<Cfi>,
}

pub struct Definitions {
    pub placer: Placer,
    /// By site id.
    pub facts: Vec<SiteFacts>,
    /// If calls are only counted.
    pub counts: Option<Counts>,
    /// Some records belong to a runtime's lanes, so a stack pointer does not say which are void.
    pub has_runtime_sites: bool,
    with_stacks: FxHashMap<SiteId, Arc<Site>>,
    /// A switch may pass over the sites of these, as a condition would.
    syscalls: FxHashSet<FunctionId>,
    objects: FxHashMap<*const Elf, Known>,
    /// Some value is shown as a function's name. Until then, the stream is spared the symbols.
    names_code: bool,
    refused: FxHashSet<Refusal>,
}

impl Definitions {
    pub fn new(only_counts: bool) -> Definitions {
        Definitions {
            placer: Placer::new(Mode::Patch).counting(only_counts),
            counts: only_counts.then(Counts::new),
            has_runtime_sites: false,
            facts: Vec::new(),
            with_stacks: FxHashMap::default(),
            syscalls: FxHashSet::default(),
            objects: FxHashMap::default(),
            names_code: false,
            refused: FxHashSet::default(),
        }
    }

    /// Passes on the definitions that are new with a placement.
    pub fn define(
        &mut self,
        placement: Placement,
        out: &mut dyn Consumer,
    ) -> io::Result<Vec<Arc<ObjectSites>>> {
        if let Some(counts) = &mut self.counts {
            placement.sites.iter().for_each(|site| counts.define(site));
            let in_callees = placement.sites.iter().filter(|site| site.role == Role::LibraryEntry);
            let in_callees: FxHashSet<_> = in_callees.filter_map(|site| site.function).collect();
            let missed = placement.functions.iter().filter(|(id, _)| in_callees.contains(id));
            self.refuse_all(missed.map(|(_, function)| not_counted(function)).collect(), out)?;
        }
        for (id, function) in placement.functions {
            self.names_code |= function.exit.names_code();
            if function.provider == Provider::Syscall {
                self.syscalls.insert(id);
            }
            out.accept(Item::Function(id, function))?;
        }
        for site in placement.sites {
            if hook_of(&site.role).is_some() {
                continue;
            }
            let index = site.id.0 as usize;
            let mut facts = SiteFacts::of(&site);
            facts.is_conditional |= site.function.is_some_and(|id| self.syscalls.contains(&id));
            self.facts.resize(self.facts.len().max(index + 1), SiteFacts::default());
            self.facts[index] = facts;
            self.has_runtime_sites |= site.layout.runtime.is_some();
            if facts.has_stack {
                self.with_stacks.insert(site.id, site.clone());
            }
            self.names_code |= site.capture.names_code();
            out.accept(Item::Site(site))?;
        }
        self.refuse_all(placement.refusals, out)?;
        Ok(placement.objects)
    }

    /// Passes on the symbols of a file, if they are needed and have not been.
    pub fn define_object(
        &mut self,
        elf: &Arc<Elf>,
        ids: &mut Ids,
        out: &mut dyn Consumer,
    ) -> io::Result<()> {
        if self.names_code
            && let Entry::Vacant(entry) = self.objects.entry(Arc::as_ptr(elf))
        {
            let id = ids.object();
            out.accept(Item::Object(Arc::new(elf.as_object(id, code_symbols(elf)))))?;
            entry.insert(Known { id, elf: elf.clone(), cfi: OnceCell::new() });
        }
        Ok(())
    }

    /// Reports a refusal, once however many processes meet it.
    pub fn refuse(&mut self, refusal: Refusal, out: &mut dyn Consumer) -> io::Result<()> {
        if self.refused.insert(refusal.clone()) {
            out.accept(Item::Skipped(Arc::new(refusal)))
        } else {
            Ok(())
        }
    }

    pub fn refuse_all(&mut self, refusals: Vec<Refusal>, out: &mut dyn Consumer) -> io::Result<()> {
        refusals.into_iter().try_for_each(|refusal| self.refuse(refusal, out))
    }

    /// Notes that a process runs in this space, and says where its objects are.
    pub fn add_process(
        &self,
        space: &mut Space,
        pid: u32,
        out: &mut dyn Consumer,
    ) -> io::Result<()> {
        if space.pid == Some(pid) {
            return Ok(());
        }
        space.pid.get_or_insert(pid);
        space.placed.iter().try_for_each(|placed| self.map(&placed.object, pid, out))
    }

    pub fn map(&self, object: &MappedObject, pid: u32, out: &mut dyn Consumer) -> io::Result<()> {
        let Some(known) = self.objects.get(&Arc::as_ptr(&object.elf)) else { return Ok(()) };
        out.accept(Item::Mapped { pid, object: known.id, bias: object.bias, range: object.range() })
    }

    /// Lets go of a file that no process has any more.
    pub fn forget(&mut self, elf: &Arc<Elf>) {
        self.objects.remove(&Arc::as_ptr(elf));
        self.placer.forget(elf);
    }

    pub fn names_code(&self) -> bool {
        self.names_code
    }

    /// The record, with return addresses in place of its copy of the stack.
    pub fn unwind(&self, words: &[u64], space: Option<&Space>) -> Vec<u64> {
        let object_at = |address: u64| {
            let object = space?.objects().find(|object| object.range().contains(&address))?;
            let known = self.objects.get(&Arc::as_ptr(&object.elf))?;
            Some((known.cfi.get_or_init(|| Cfi::new(&known.elf)), object.bias))
        };
        let unwound = Record::split(words).and_then(|(record, _)| {
            callscope_dwarf::unwind_record(
                record,
                &self.with_stacks.get(&record.site())?.capture.plan,
                object_at,
            )
        });
        unwound.unwrap_or_else(|| words.to_vec())
    }
}
