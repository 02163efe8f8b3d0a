//! Generates the code that writes records, by the rules of [`callscope_contract`].
//!
//! A probe in a thunk makes a frame, puts its site's id in a register and calls a *body*. Sites that
//! have the same recipe share one body, and the bodies share the routines of `runtime`. The files
//! in `tests/listings` show this code, with comments.
//!
//! A stub finds its block in the word at [`BLOCK_WORD`] from the thread pointer, which the ABI
//! reserves, and which neither glibc nor musl uses.

#[macro_use]
mod writer;

mod body;
mod expr;
mod hooks;
pub(crate) mod linux;
#[cfg(target_arch = "aarch64")]
mod native;
mod pointers;
mod printf;
mod reads;
mod runtime;
#[cfg(test)]
mod tests;
mod triggers;
mod waiting;

use std::collections::hash_map::Entry;

use callscope_contract::{ProbeSlot, Recipe, Setting, TooDeep};
use callscope_model::{Address, SiteId};
use rustc_hash::FxHashMap;

use self::body::{Arm, Body, FRAME_BYTES};
#[cfg(target_arch = "aarch64")]
pub use self::native::call_cost;
#[cfg(target_arch = "aarch64")]
use self::native::ticks_per_second;
use self::runtime::Runtime;
use self::writer::{NO_SYSTEM_CALLS, SITE, Writer};
use crate::assembler::{Label, encode};
use crate::decode::{Indexing, LINK, SP};

/// How far from the thread pointer the address of the thread's block is.
pub const BLOCK_WORD: u64 = 8;
/// The top byte of that word, which the processor ignores. It tells what an earlier trace has left
/// there from what the program has put there.
pub const BLOCK_TAG: u64 = 0xc5 << 56;

/// Stubs that are generated on another machine are only ever stepped.
#[cfg(not(target_arch = "aarch64"))]
fn ticks_per_second() -> u64 {
    1_000_000_000
}

/// Why stubs cannot be generated.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An expression needs more temporaries than a block has.
    #[error(transparent)]
    TooDeep(#[from] TooDeep),
    /// A branch within one body cannot reach its label.
    #[error("a probe reads too much")]
    TooLong,
}

/// The stubs of one object. The code runs at any address.
pub struct Stubs {
    /// The routines, and then the bodies.
    pub code: Vec<u8>,
    /// The offsets of the loads and stores that may fault, each with that of the way on if it does.
    pub fixups: Vec<(u64, u64)>,
    /// Each point's site and its body's offset. `None` for one that an earlier one's switch leads to.
    probes: Vec<Option<(SiteId, u64)>>,
}

impl Stubs {
    /// The most bytes that [`Stubs::emit_probe`] appends.
    pub const PROBE_BOUND: usize = 24;

    /// Generates what these points need.
    pub fn generate(points: &[(SiteId, Recipe<'_>)], setting: Setting) -> Result<Stubs, Error> {
        let mut writer = Writer::new(setting);
        let entries = write_all(&mut writer, points)?;
        let offset = |label| writer.offset_of(label);
        let probe =
            |((site, _), entry): (&(SiteId, _), Option<Label>)| Some((*site, offset(entry?)));
        Ok(Stubs {
            code: writer.finish().ok_or(Error::TooLong)?,
            fixups: writer.fixups.iter().map(|(at, then)| (offset(*at), offset(*then))).collect(),
            probes: points.iter().zip(entries).map(probe).collect(),
        })
    }

    /// Appends the probe for a slot, with the stubs at `base`.
    pub fn emit_probe(&self, slot: ProbeSlot, base: Address, code: &mut Vec<u8>) {
        let Some((SiteId(site), body)) = self.probes[slot.point] else { return };
        let start = code.len();
        let put = |code: &mut Vec<u8>, word: u32| code.extend(word.to_le_bytes());
        put(code, encode::pair(false, [SITE, LINK], SP, -FRAME_BYTES, Indexing::Before));
        put(code, encode::move_wide(SITE, site as u16, 0, false));
        if site >> 16 != 0 {
            put(code, encode::move_wide(SITE, (site >> 16) as u16, 16, true));
        }
        if slot.forbids_system_calls {
            put(code, encode::move_wide(SITE, 1, NO_SYSTEM_CALLS, true));
        }
        let distance = (base.0 + body).wrapping_sub(slot.address + (code.len() - start) as u64);
        let call = encode::with_distance(encode::CALL, distance.cast_signed());
        put(code, call.expect("an arena is smaller than a branch's reach"));
        put(code, encode::pair(true, [SITE, LINK], SP, FRAME_BYTES, Indexing::After));
    }
}

/// Returns what the probe of each point calls: its body, or a switch for the first of several cases.
fn write_all(
    writer: &mut Writer,
    points: &[(SiteId, Recipe<'_>)],
) -> Result<Vec<Option<Label>>, Error> {
    let runtime = Runtime::emit(writer);
    let mut bodies = FxHashMap::default();
    let mut switches = FxHashMap::default();
    let mut entries = Vec::with_capacity(points.len());
    for group in points.chunk_by(|(_, earlier), (_, later)| later.shares_switch_with(earlier)) {
        let mut arms = Vec::new();
        for (site, recipe) in group {
            // Only a switch depends on the case.
            let shared = Recipe { case: None, ..*recipe };
            let body = match bodies.entry(shared) {
                Entry::Occupied(known) => *known.get(),
                Entry::Vacant(new) => {
                    shared.check_depth()?;
                    *new.insert(Body::new(writer, &runtime, shared).emit())
                }
            };
            match recipe.case {
                Some(case) => {
                    arms.push(Arm { number: case.number, site: *site, body: body.has_block })
                }
                None => entries.push(Some(body.entry)),
            }
        }
        if let Some(case) = group[0].1.case {
            let switch =
                switches.entry((arms, case.is_return)).or_insert_with_key(|(arms, is_return)| {
                    body::switch(writer, &runtime, arms, *is_return)
                });
            entries.push(Some(*switch));
            entries.extend(group[1..].iter().map(|_| None));
        }
    }
    Ok(entries)
}
