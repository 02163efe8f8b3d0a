//! The tables of sites and steps that the programs read.
//!
//! Programs read them while they are written, so nothing in use is ever moved or reused. A slot
//! changes only in its `next` and in whether it is enabled.

use std::sync::atomic::Ordering::Release;
use std::{io, mem};

use callscope_model::{Role, Site};
use callscope_sys::shared::SharedMemory;
use libbpf_rs::{MapCore, MapFlags};
use rustc_hash::FxHashMap;
use zerocopy::{Immutable, IntoBytes};

use crate::Error;
use crate::abi::{
    Kind, MAX_ARGUMENTS, MAX_SITES, MAX_STEPS, SITE_ARGUMENTS, SITE_ENABLED, SITE_PLAIN,
    SITE_RESULT, SITE_TRIGGER, Slot, Step,
};
use crate::compile::{Setting, Unfit, compile, plain_reads};
use crate::load::Loaded;

/// The slots of all the sites that were ever at one place, in the order in which they are linked.
#[derive(Default)]
pub struct Chain(Vec<u32>);

impl Chain {
    /// The index that leads the programs to it.
    pub fn head(&self) -> u32 {
        self.0.first().copied().unwrap_or(0)
    }
}

pub struct Tables {
    slots: Vec<Slot>,
    changed_slots: Vec<u32>,
    steps: Vec<Step>,
    written_steps: usize,
    /// Where each distinct plan starts.
    plans: FxHashMap<Vec<Step>, u32>,
}

impl Default for Tables {
    /// Index 0 of each table stands for nothing.
    fn default() -> Tables {
        Tables {
            slots: vec![Slot::default()],
            changed_slots: Vec::new(),
            steps: vec![Step::default()],
            written_steps: 0,
            plans: FxHashMap::default(),
        }
    }
}

impl Tables {
    /// Describes a site to the programs, and compiles its plan.
    pub fn slot(&mut self, site: &Site, setting: Setting) -> Result<Slot, Unfit> {
        let plan = &site.capture.plan;
        let kind = match site.role {
            Role::Entry | Role::LibraryCall | Role::LibraryEntry => Kind::Entry,
            Role::Return => Kind::Return,
            _ => Kind::Other,
        };
        let has_arguments = match kind {
            _ if setting == Setting::Syscall => false,
            Kind::Entry => plan.keeps_arguments,
            Kind::Return | Kind::Other => plan.reads_entry(),
        };
        let mut slot = Slot {
            id: site.id.0,
            function: site.function.map_or(u32::MAX, |function| function.0),
            kind: kind as u8,
            flags: if site.trigger { SITE_TRIGGER } else { 0 }
                | if has_arguments { SITE_ARGUMENTS } else { 0 },
            ..Slot::default()
        };
        if let Some(reads) = plain_reads(plan) {
            let has_result = reads.first() == Some(&(MAX_ARGUMENTS as u8));
            if reads.iter().zip(0..).skip(has_result.into()).all(|(read, index)| *read == index) {
                slot.flags |= SITE_PLAIN | if has_result { SITE_RESULT } else { 0 };
                slot.plain_count = reads.len() as u16;
            }
        }
        let steps = &mut self.steps;
        slot.plan = *self.plans.entry(compile(plan, setting)?).or_insert_with_key(|plan| {
            steps.extend_from_slice(plan);
            (steps.len() - plan.len()) as u32
        });
        Ok(slot)
    }

    /// The indexes at which `chain` has these slots in a row. If it lacks them they are added,
    /// disabled.
    pub fn extend(&mut self, chain: &mut Chain, slots: &[Slot]) -> Vec<u32> {
        let same = |(index, slot): (&u32, &Slot)| self.slots[*index as usize].id == slot.id;
        let mut runs = chain.0.windows(slots.len().max(1));
        if let Some(run) = runs.find(|run| run.iter().zip(slots).all(same)) {
            return run[..slots.len()].to_vec();
        }
        let start = chain.0.len();
        for slot in slots {
            let index = self.slots.len() as u32;
            self.slots.push(*slot);
            self.changed_slots.push(index);
            if let Some(&last) = chain.0.last() {
                self.slots[last as usize].next = index;
                self.changed_slots.push(last);
            }
            chain.0.push(index);
        }
        chain.0[start..].to_vec()
    }

    pub fn set_enabled(&mut self, indexes: &[u32], enabled: bool) {
        for &index in indexes {
            let flags = &mut self.slots[index as usize].flags;
            *flags = if enabled { *flags | SITE_ENABLED } else { *flags & !SITE_ENABLED };
            self.changed_slots.push(index);
        }
    }

    /// Sends the changes to the kernel, each before whatever refers to it.
    pub fn write(&mut self, loaded: &Loaded) -> Result<(), Error> {
        if self.slots.len() > MAX_SITES {
            return Err(Error::TooMany { what: "sites", limit: MAX_SITES });
        }
        if self.steps.len() > MAX_STEPS {
            return Err(Error::TooMany { what: "steps of capture plans", limit: MAX_STEPS });
        }
        let new_steps = mem::replace(&mut self.written_steps, self.steps.len())..self.steps.len();
        let indexes: Vec<u32> = new_steps.clone().map(|index| index as u32).collect();
        update(loaded, "steps", &indexes, &self.steps[new_steps])?;

        let mut indexes = mem::take(&mut self.changed_slots);
        indexes.sort_unstable_by(|a, b| b.cmp(a));
        indexes.dedup();
        self.store_slots(loaded, &indexes).map_err(Error::system("write to a BPF map"))
    }

    /// Writes through memory, since slots change while probes are in force, and a system call on a
    /// map turns off the probes of its CPU for a moment.
    fn store_slots(&self, loaded: &Loaded, indexes: &[u32]) -> io::Result<()> {
        let table = SharedMemory::map(loaded.map("sites"), size_of_val(&self.slots[..]))?;
        for &index in indexes {
            let words = &table.words()[index as usize * size_of::<Slot>() / 8..];
            let (values, _) = self.slots[index as usize].as_bytes().as_chunks();
            for (word, value) in words.iter().zip(values) {
                word.store(u64::from_ne_bytes(*value), Release);
            }
        }
        Ok(())
    }
}

/// Sets elements of an array map, in order.
pub fn update<T: IntoBytes + Immutable>(
    loaded: &Loaded,
    map: &str,
    indexes: &[u32],
    values: &[T],
) -> Result<(), Error> {
    if indexes.is_empty() {
        return Ok(());
    }
    let count = indexes.len() as u32;
    let any = MapFlags::ANY;
    let result =
        loaded.map(map).update_batch(indexes.as_bytes(), values.as_bytes(), count, any, any);
    result.map_err(Error::system("write to a BPF map"))
}
