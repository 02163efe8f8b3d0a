//! Definitions blocks: what gives records their meaning, and what describes the whole trace.

use std::sync::Arc;

use callscope_model::{Function, FunctionId, Item, Object, Refusal, Selection, Site};

use crate::section;
use crate::wire::{Decoder, Encoder, Result, enums};

pub enum Definition {
    Start { time_ns: u64, unix_ns: u64, host: String, command: Vec<String>, selection: Selection },
    Object(Arc<Object>),
    Function(FunctionId, Arc<Function>),
    Site(Arc<Site>),
    Skipped(Arc<Refusal>),
    Finish { time_ns: u64, probed: u64, probe_cost_ns: u32 },
}

enums! {
    Definition {
        0 => Start { time_ns, unix_ns, host, command, selection },
        1 => Object(object),
        2 => Function(id, function),
        3 => Site(site),
        4 => Skipped(refusal),
        5 => Finish { time_ns, probed, probe_cost_ns },
    }
}

impl Definition {
    pub fn item(&self) -> Item<'_> {
        match *self {
            Definition::Start { time_ns, unix_ns, ref host, ref command, selection } => {
                Item::Start { time_ns, unix_ns, host, command, selection }
            }
            Definition::Object(ref object) => Item::Object(object.clone()),
            Definition::Function(id, ref function) => Item::Function(id, function.clone()),
            Definition::Site(ref site) => Item::Site(site.clone()),
            Definition::Skipped(ref refusal) => Item::Skipped(refusal.clone()),
            Definition::Finish { time_ns, probed, probe_cost_ns } => {
                Item::Finish { time_ns, probed, probe_cost_ns }
            }
        }
    }
}

pub fn payload(definitions: &Encoder) -> Vec<u8> {
    let mut payload = Vec::new();
    section::put_compressed(&mut payload, &definitions.pool);
    section::put_compressed(&mut payload, &definitions.bytes);
    payload
}

pub fn parse(payload: &[u8]) -> Result<Vec<Definition>> {
    let [pool, bytes] = section::split(payload)?;
    let mut input = Decoder::with_pool(&bytes, &pool)?;
    std::iter::from_fn(|| (!input.is_empty()).then(|| input.get())).collect()
}
