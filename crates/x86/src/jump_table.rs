//! Finds where the indirect jumps of a function can go.
//!
//! Tables of whole addresses need no search: the module knows every code address that its data
//! holds. This looks for tables of offsets. It does not work out which jump uses which
//! table, or a table's bound, but reads on from every address that the function mentions.

use callscope_model::FileAddress;
use iced_x86::{Mnemonic, OpKind, Register};

use crate::instruction::{Instruction, Kind};
use crate::listing::index_at;
use crate::module::{Module, Part};

/// How many entries in a row may lead to other code before a table is taken to have ended.
const FOREIGN_ENTRIES: usize = 1024;
/// How many instructions before a jump are searched for the one that computes its target.
const LOOK_BACK: usize = 16;
/// A function that takes the address of more labels than this does not use one as a base.
const BASE_LABELS: usize = 4;

#[derive(Debug, Default)]
pub(crate) struct Tables {
    /// In the part itself, or in another part of its function.
    pub targets: Vec<FileAddress>,
    /// A jump's target is computed in a way that was not understood: it may be any instruction.
    pub unresolved: bool,
    /// The jumps whose target is a sum, in a function that takes the address of its own labels.
    pub label_sums: Vec<FileAddress>,
    /// The jumps by way of a retpoline that are known to stay in the function.
    pub staying_retpolines: Vec<FileAddress>,
    /// A table lies among the instructions.
    pub inline: bool,
}

/// Reads the part's tables, and marks the jumps that stay in the function as switches.
pub(crate) fn resolve(module: &Module, part: &Part, instructions: &mut [Instruction]) -> Tables {
    let mentions =
        instructions.iter().filter(|it| it.kind == Kind::Plain && it.target != FileAddress::ZERO);
    let mut mentioned: Vec<FileAddress> = mentions.map(|it| it.target).collect();
    mentioned.sort_unstable();
    mentioned.dedup();
    let is_label =
        |address: &FileAddress| *address != part.range.start && part.range.contains(address);
    let labels: Vec<FileAddress> = mentioned.iter().copied().filter(is_label).collect();

    let mut tables = Tables::default();
    let mut has_label_table = false;
    for &table in &mentioned {
        let targets = read(module, part, instructions, table, table);
        tables.inline |= !targets.is_empty() && is_label(&table);
        tables.targets.extend(targets);
        // `&&label - &&base` in GNU C.
        let bases = if labels.len() <= BASE_LABELS { &labels[..] } else { &[] };
        for &base in bases {
            let targets = read(module, part, instructions, table, base);
            has_label_table |= targets.iter().any(|target| *target != base);
            tables.targets.extend(targets);
        }
    }
    tables.targets.sort_unstable();
    tables.targets.dedup();

    let understood = if labels.is_empty() { tables.targets.len() > 1 } else { has_label_table };
    for index in 0..instructions.len() {
        let retpoline = module.retpoline_jump(&instructions[index]);
        if instructions[index].kind != Kind::IndirectJump && retpoline.is_none() {
            continue;
        }
        let jump = module.decode(instructions[index].address);
        let is_sum =
            is_sum(module, &instructions[..index], retpoline.unwrap_or(jump.op0_register()));
        let table = absolute_table(&jump);
        let first_entry = table.and_then(|table| module.bytes_from(table).first_chunk().copied());
        if is_sum && !labels.is_empty() {
            tables.label_sums.push(instructions[index].address);
        }
        tables.unresolved |= is_sum && !understood;
        tables.inline |= table.is_some_and(|table| is_label(&table));
        let is_notrack = jump.segment_prefix() == Register::DS;
        let stays = is_notrack
            || is_sum && understood
            || first_entry.is_some_and(|entry| is_label(&FileAddress(u64::from_le_bytes(entry))));
        if stays && retpoline.is_some() {
            tables.staying_retpolines.push(instructions[index].address);
        } else if stays {
            instructions[index].kind = Kind::Switch;
        }
    }
    tables
}

/// The targets in this function of a table of offsets from `base`. Empty if it is no such table.
fn read(
    module: &Module,
    part: &Part,
    instructions: &[Instruction],
    table: FileAddress,
    base: FileAddress,
) -> Vec<FileAddress> {
    let bytes = module.bytes_from(table);
    let narrow = bytes.as_chunks().0.iter().map(|entry| i64::from(i32::from_le_bytes(*entry)));
    // As in the large code model.
    let wide = bytes.as_chunks().0.iter().map(|entry| i64::from_le_bytes(*entry));
    let from_base = |offset| base.offset(offset);
    let mut targets = follow(module, part, instructions, narrow.map(from_base));
    targets.extend(follow(module, part, instructions, wide.map(from_base)));
    targets
}

/// The entries that lead into this function, up to where the table must have ended.
fn follow(
    module: &Module,
    part: &Part,
    instructions: &[Instruction],
    entries: impl Iterator<Item = FileAddress>,
) -> Vec<FileAddress> {
    let mut targets = Vec::new();
    let mut foreign = 0;
    for target in entries {
        let is_own = part.range.contains(&target);
        if is_own && index_at(instructions, target).is_none() {
            break;
        }
        if is_own || module.relatives(part).any(|other| other.range.contains(&target)) {
            if targets.last() != Some(&target) {
                targets.push(target);
            }
            foreign = 0;
            continue;
        }
        // A case that cannot happen may point just past the function, and a rare one into a cold
        // part that nothing names. Neither ends the table.
        foreign += 1;
        if foreign > FOREIGN_ENTRIES || !(module.is_code(target) || target == part.range.end) {
            break;
        }
    }
    targets
}

/// Whether the last instruction of `before` that sets `register` does so by adding.
fn is_sum(module: &Module, before: &[Instruction], register: Register) -> bool {
    let block = before.iter().rev().take(LOOK_BACK);
    let mut decoded = block
        .take_while(|it| it.falls_through() && !it.is_call())
        .map(|it| module.decode(it.address));
    let sets = |it: &iced_x86::Instruction| {
        it.op0_register().full_register() == register
            && !matches!(it.mnemonic(), Mnemonic::Cmp | Mnemonic::Test)
    };
    register != Register::None
        && decoded.find(sets).is_some_and(|it| match it.mnemonic() {
            Mnemonic::Add | Mnemonic::Sub => true,
            Mnemonic::Lea => !it.is_ip_rel_memory_operand(),
            _ => false,
        })
}

/// The table of `jmp [table + index * 8]`.
fn absolute_table(jump: &iced_x86::Instruction) -> Option<FileAddress> {
    let is_indexed = jump.op0_kind() == OpKind::Memory
        && jump.memory_base() == Register::None
        && jump.memory_index_scale() == 8;
    is_indexed.then(|| FileAddress(jump.memory_displacement64()))
}
