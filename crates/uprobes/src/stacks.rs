//! Turns the copies of stacks that uprobes make into lists of return addresses.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use callscope_dwarf::{Cfi, unwind_record};
use callscope_elf::Elf;
use callscope_model::{Consumer, Item, ObjectId, Read, Record, Site, SiteId};

#[derive(Default)]
pub struct Stacks {
    sites: HashMap<SiteId, Arc<Site>>,
    tables: HashMap<ObjectId, Cfi>,
    /// By process: the objects' addresses and load biases, newest last.
    mapped: HashMap<u32, Vec<(Range<u64>, ObjectId, u64)>>,
}

impl Stacks {
    pub fn add_site(&mut self, site: &Arc<Site>) {
        if site.capture.plan.reads.contains(&Read::Stack) {
            self.sites.insert(site.id, Arc::clone(site));
        }
    }

    pub fn add_object(&mut self, id: ObjectId, elf: &Arc<Elf>) {
        self.tables.insert(id, Cfi::new(elf));
    }

    /// A consumer that unwinds the stacks in the records that it passes on to `consumer`.
    pub fn before<'a>(&'a mut self, consumer: &'a mut dyn Consumer) -> impl Consumer {
        Unwinding { stacks: self, consumer }
    }

    fn unwind(&self, pid: u32, record: Record<'_>) -> Option<Vec<u64>> {
        let object_at = |address| {
            let mut objects = self.mapped.get(&pid)?.iter();
            let (_, object, bias) = objects.rfind(|(range, ..)| range.contains(&address))?;
            Some((self.tables.get(object)?, *bias))
        };
        unwind_record(record, &self.sites.get(&record.site())?.capture.plan, object_at)
    }
}

struct Unwinding<'a> {
    stacks: &'a mut Stacks,
    consumer: &'a mut dyn Consumer,
}

impl Consumer for Unwinding<'_> {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        match item {
            Item::Mapped { pid, object, bias, ref range } => {
                let objects = self.stacks.mapped.entry(pid).or_default();
                objects.retain(|(_, known, _)| *known != object);
                objects.push((range.clone(), object, bias));
            }
            Item::Records { thread, words } if !self.stacks.sites.is_empty() => {
                let mut unwound = Vec::new();
                for record in Record::all(words) {
                    let replacement = self.stacks.unwind(thread.pid, record);
                    unwound.extend(replacement.as_deref().unwrap_or(record.words()));
                }
                return self.consumer.accept(Item::Records { thread, words: &unwound });
            }
            _ => {}
        }
        self.consumer.accept(item)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.consumer.flush()
    }
}
