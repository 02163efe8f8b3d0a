//! Generates the code that writes records, by the rules of [`callscope_contract`].
//!
//! A probe in a thunk is a few bytes: it pushes its site's id and calls a *body*. Sites that have
//! the same recipe share one body, and the bodies share the routines of `runtime`. The files in
//! `tests/listings` show all of this code, with comments.

#[macro_use]
mod writer;

#[cfg(target_arch = "x86_64")]
mod bench;
mod body;
mod expr;
mod hooks;
mod pointers;
mod printf;
mod reads;
mod runtime;
mod switch;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;
mod triggers;
mod waiting;
mod walk;

use std::collections::hash_map::Entry;

use callscope_contract::{Absolutes, Awaiting, Block, ProbeSlot, Recipe, Setting};
use callscope_model::{Address, Plan, SiteId};
use iced_x86::BlockEncoderOptions;
use iced_x86::code_asm::CodeLabel;
use rustc_hash::FxHashMap;

#[cfg(target_arch = "x86_64")]
pub use bench::call_cost;
use runtime::Runtime;
pub use writer::Error;
use writer::Writer;

/// The stubs of one object. The code runs at any address.
pub struct Stubs {
    /// The routines, and then the bodies.
    pub code: Vec<u8>,
    /// The offsets of the loads that may fault, each with that of the way on if it does.
    pub fixups: Vec<(u64, u64)>,
    /// Where the code holds addresses of the process.
    pub absolutes: Absolutes,
    /// `None` for a point that an earlier one's switch leads to.
    probes: Vec<Option<Probe>>,
}

/// How a point's probe is made.
struct Probe {
    site: SiteId,
    /// The body's offset in the code.
    body: u64,
    skips_red_zone: bool,
    /// The probe tests the gate itself, to make an idle site as cheap as it can be.
    tests_gate: bool,
    /// So does a hidden exit's with its entry among the awaited returns.
    tests_awaited: bool,
}

impl Stubs {
    /// The most bytes that [`Stubs::emit_probe`] appends.
    pub const PROBE_BOUND: usize = 45;

    /// Generates what these points need.
    pub fn generate(points: &[(SiteId, Recipe<'_>)], setting: Setting) -> Result<Stubs, Error> {
        let mut writer = Writer::new(setting)?;
        let runtime = Runtime::emit(&mut writer)?;
        let mut bodies = FxHashMap::default();
        let no_plan = Plan::default();
        let mut by_address = FxHashMap::default();
        let mut uses = Vec::with_capacity(points.len());
        for (site, recipe) in points {
            // Only a switch depends on the case.
            let shared = Recipe { case: None, ..*recipe };
            // Comparing plans is slow, and most sites share theirs with many others.
            let alike = (std::ptr::from_ref(recipe.plan), Recipe { plan: &no_plan, ..shared });
            let body = match by_address.get(&alike).or_else(|| bodies.get(&shared)) {
                Some(body) => *body,
                None => {
                    recipe.check_depth().map_err(|_| Error::TooDeep)?;
                    let body = body::emit(&mut writer, &runtime, shared)?;
                    bodies.insert(shared, body);
                    body
                }
            };
            by_address.insert(alike, body);
            uses.push((*site, recipe, body));
        }

        let entries = entries_of(&uses, &mut writer, &runtime)?;
        let options = BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS;
        let assembled = writer.code.assemble_options(0, options)?;
        let offset = |label: &CodeLabel| assembled.label_ip(writer.placed(label));
        let mut fixups = Vec::new();
        for (load, then) in &writer.fixups {
            fixups.push((offset(load)?, offset(then)?));
        }
        let mut probes = Vec::with_capacity(uses.len());
        for ((site, recipe, body), entry) in uses.into_iter().zip(entries) {
            let Some(entry) = entry else {
                probes.push(None);
                continue;
            };
            probes.push(Some(Probe {
                site,
                body: offset(&entry)?,
                skips_red_zone: body.keeps_everything,
                tests_gate: !body.keeps_everything && recipe.needs_open_gate(),
                tests_awaited: !body.keeps_everything
                    && !recipe.as_callee
                    && recipe.awaiting == Awaiting::Needed,
            }));
        }
        let starts = &assembled.inner.new_instruction_offsets;
        let words = |loads: &[usize]| loads.iter().map(|it| starts[*it] as usize + 2).collect();
        // Each is a prefix, an opcode and the word.
        let Absolutes { in_object, header } = &writer.absolutes;
        let absolutes = Absolutes { in_object: words(in_object), header: words(header) };
        Ok(Stubs { code: assembled.inner.code_buffer, fixups, absolutes, probes })
    }

    /// Appends the probe for a slot, with the stubs at `base`.
    pub fn emit_probe(&self, slot: ProbeSlot, base: Address, code: &mut Vec<u8>) {
        const PUSH_AND_CALL: u8 = 10;
        const AWAITED_TEST: u8 = 24;
        let Some(probe) = &self.probes[slot.point] else { return };
        let start = code.len();
        if probe.tests_gate {
            // cmp byte gs:[open], 0
            code.extend([0x65, 0x80, 0x3c, 0x25, offset!(open) as u8, 0, 0, 0, 0]);
            // je over the rest
            code.extend([0x74, PUSH_AND_CALL + AWAITED_TEST * u8::from(probe.tests_awaited)]);
        }
        if probe.tests_awaited {
            // push rax; lea eax, [rsp + 8]; shr eax, 1; and eax, the offset of the last entry
            code.extend([0x50, 0x8d, 0x44, 0x24, 8, 0xd1, 0xe8, 0x25]);
            code.extend((8 * (Block::AWAITED as u32 - 1)).to_le_bytes());
            // cmp qword gs:[rax + awaited], 0
            code.extend([0x65, 0x48, 0x83, 0xb8]);
            code.extend((offset!(awaited) as u32).to_le_bytes());
            // pop rax; je over the rest
            code.extend([0, 0x58, 0x74, PUSH_AND_CALL]);
        }
        if probe.skips_red_zone {
            // lea rsp, [rsp - 128]
            code.extend([0x48, 0x8d, 0x64, 0x24, -body::RED_ZONE as u8]);
        }
        // push site
        code.push(0x68);
        code.extend(probe.site.0.to_le_bytes());
        // call body
        code.push(0xe8);
        let next = Address(slot.address) + (code.len() - start) as u64 + 4;
        code.extend((((base + probe.body) - next) as u32).to_le_bytes());
    }
}

/// What the probe of each point calls: its body, or a switch for the first of several cases.
fn entries_of(
    uses: &[(SiteId, &Recipe<'_>, body::Emitted)],
    writer: &mut Writer,
    runtime: &Runtime,
) -> Result<Vec<Option<CodeLabel>>, Error> {
    let mut switches = FxHashMap::default();
    let mut entries = Vec::with_capacity(uses.len());
    while let Some((_, recipe, body)) = uses.get(entries.len()) {
        let Some(first) = recipe.case else {
            entries.push(Some(body.entry));
            continue;
        };
        let mut arms: Vec<switch::Arm> = Vec::new();
        for (site, recipe, body) in &uses[entries.len()..] {
            let Some(case) = recipe.case else { break };
            // A second site for one number needs a second switch.
            if (case.instruction, case.is_return) != (first.instruction, first.is_return)
                || arms.last().is_some_and(|arm| arm.number >= case.number)
            {
                break;
            }
            arms.push(switch::Arm { number: case.number, site: *site, body: body.after_pushes });
        }
        let end = entries.len() + arms.len();
        let entry = match switches.entry(arms) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                let entry = switch::emit(writer, runtime, new.key(), first.is_return)?;
                *new.insert(entry)
            }
        };
        entries.push(Some(entry));
        entries.resize(end, None);
    }
    Ok(entries)
}
