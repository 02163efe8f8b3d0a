//! Definitions blocks: what gives records their meaning, and what describes the whole trace.

use std::sync::Arc;

use callscope_model::{Crash, Finish, Function, FunctionId, Item, Object, Refusal, Site, Start};
use rustc_hash::FxHashMap;

use crate::allowance::Allowance;
use crate::section;
use crate::wire::{Decoder, Encoder, Result, Version, enums};

/// What the readers of a stream keep for each id up to the highest, used or not.
const BYTES_PER_ID: usize = 64;
/// What they keep for a site or a function, and for each read of a site or of its function's exit.
const BYTES_PER_DEFINITION: usize = 256;
const BYTES_PER_READ: usize = 32;

pub enum Definition {
    Start(Arc<Start>),
    Object(Arc<Object>),
    Function(FunctionId, Arc<Function>),
    Site(Arc<Site>),
    Skipped(Arc<Refusal>),
    Finish(Finish),
    Crashed(Arc<Crash>),
}

enums! {
    Definition {
        0 => Start(start),
        1 => Object(object),
        2 => Function(id, function),
        3 => Site(site),
        4 => Skipped(refusal),
        5 => Finish(finish),
        6 => Crashed(crash),
    }
}

impl Definition {
    pub fn item(&self) -> Item<'static> {
        match self {
            Definition::Start(start) => Item::Start(start.clone()),
            Definition::Object(object) => Item::Object(object.clone()),
            Definition::Function(id, function) => Item::Function(*id, function.clone()),
            Definition::Site(site) => Item::Site(site.clone()),
            Definition::Skipped(refusal) => Item::Skipped(refusal.clone()),
            Definition::Finish(finish) => Item::Finish(*finish),
            Definition::Crashed(crash) => Item::Crashed(crash.clone()),
        }
    }
}

/// The payload of a block that holds what has been encoded.
pub fn payload(definitions: &Encoder) -> Vec<u8> {
    let mut payload = Vec::new();
    section::put_compressed(&mut payload, &definitions.pool);
    section::put_compressed(&mut payload, &definitions.bytes);
    payload
}

/// Reads the definitions blocks of one file, in order, out of one allowance.
#[derive(Default)]
pub struct Parser {
    /// How many definitions were of kinds that a later release added.
    pub unknown: u64,
    allowance: Allowance,
    highest_id: u32,
    /// How many reads each function makes at its exit.
    exit_reads: FxHashMap<FunctionId, usize>,
}

impl Parser {
    pub fn parse(&mut self, payload: &[u8], version: Version) -> Result<Vec<Definition>> {
        self.allowance.grant_for(payload);
        // The expanded sections are dropped again, so only a copy of the allowance pays for them.
        let [pool, bytes] = section::split(payload, &mut self.allowance.clone())?;
        let mut input = Decoder::new(&bytes, version, self.allowance);
        input.set_pool(&pool)?;
        let mut definitions = Vec::new();
        while !input.is_empty() {
            let Some(definition) = input.get_item()? else {
                self.unknown += 1;
                continue;
            };
            input.allowance.spend(self.cost_to_readers(&definition))?;
            definitions.push(definition);
        }
        self.allowance = input.allowance;
        Ok(definitions)
    }

    /// About how many bytes the tree builder and its sinks will keep because of a definition.
    fn cost_to_readers(&mut self, definition: &Definition) -> usize {
        let (id, reads) = match definition {
            Definition::Function(id, function) => {
                self.exit_reads.insert(*id, function.exit.plan.reads.len());
                (id.0, 0)
            }
            Definition::Site(site) => {
                let exit_reads = site.function.and_then(|id| self.exit_reads.get(&id));
                (site.id.0, site.capture.plan.reads.len() + exit_reads.copied().unwrap_or(0))
            }
            _ => return 0,
        };
        let new_ids = id.saturating_sub(self.highest_id) as usize;
        self.highest_id = self.highest_id.max(id);
        BYTES_PER_DEFINITION + new_ids * BYTES_PER_ID + reads * BYTES_PER_READ
    }
}
