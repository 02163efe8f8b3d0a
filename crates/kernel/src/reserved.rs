//! The instructions that take no kprobe, even in a function that does.
//!
//! These are the rules of `check_kprobe_address_safe` and of the processor's kprobes, applied to
//! the file. Instructions with an exception-table entry need no rule: the kernel fixes those up.

use std::ops::Range;

use callscope_code::{Code, Control, Processor};
use callscope_elf::Elf;
use callscope_model::FileAddress;
use rustc_hash::FxHashSet;

const JUMP_ENTRY_SIZE: usize = 16;
const STATIC_CALL_SITE_SIZE: usize = 8;
/// The size of `struct alt_instr` and the offset of its `instrlen`, newest layout first.
const ALTERNATIVE_LAYOUTS: [(usize, usize); 3] = [(14, 12), (12, 10), (13, 10)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Veto {
    JumpLabel,
    StaticCall,
    Alternative,
    Trap,
    NotEmulated,
}

impl Veto {
    /// Completes "the instruction is ...".
    pub fn description(self) -> &'static str {
        match self {
            Veto::JumpLabel => "a jump label, which the kernel patches as it runs",
            Veto::StaticCall => "a static call, which the kernel patches as it runs",
            Veto::Alternative => "inside code that the kernel replaces to suit the processor",
            Veto::Trap => "the trap of a BUG or a WARN",
            Veto::NotEmulated => "of a kind that kprobes cannot step over",
        }
    }

    /// Whether the next instruction runs just as often.
    pub fn falls_through(self) -> bool {
        !matches!(self, Veto::JumpLabel | Veto::Trap)
    }
}

/// The places that the kernel patches, by their addresses in the file.
pub struct Reserved {
    jump_labels: FxHashSet<FileAddress>,
    static_calls: FxHashSet<FileAddress>,
    /// Every byte of an alternative but its first, which starts an instruction in any variant.
    within_alternatives: FxHashSet<FileAddress>,
}

impl Reserved {
    pub fn read(elf: &Elf) -> Reserved {
        let sites = |section, label, size| -> FxHashSet<FileAddress> {
            entries(table(elf, section, label), size).map(|(address, _)| address).collect()
        };
        Reserved {
            jump_labels: sites("__jump_table", "__jump_table", JUMP_ENTRY_SIZE),
            static_calls: sites(".static_call_sites", "static_call_sites", STATIC_CALL_SITE_SIZE),
            within_alternatives: alternatives(elf)
                .into_iter()
                .flat_map(|r| FileAddress::each_in(&r).skip(1))
                .collect(),
        }
    }

    /// `address` must be the start of an instruction.
    pub fn veto(&self, code: Code<'_>, address: FileAddress) -> Option<Veto> {
        let tables = [
            (&self.jump_labels, Veto::JumpLabel),
            (&self.static_calls, Veto::StaticCall),
            (&self.within_alternatives, Veto::Alternative),
        ];
        let patched =
            tables.iter().find(|(table, _)| table.contains(&address)).map(|(_, veto)| *veto);
        patched.or_else(|| veto(code.processor, code.bytes_from(address)))
    }
}

/// What the first instruction of `bytes` alone shows.
pub fn veto(processor: &dyn Processor, bytes: &[u8]) -> Option<Veto> {
    let first = processor.decode(bytes, FileAddress::ZERO).next();
    match first.map(|instruction| instruction.control) {
        None | Some(Control::Trap | Control::Breakpoint | Control::Invalid) => Some(Veto::Trap),
        _ if !processor.kprobe_can_step(bytes) => Some(Veto::NotEmulated),
        _ => None,
    }
}

/// A table's address and contents. A module has it as a section, and vmlinux between two labels.
pub fn table<'a>(elf: &'a Elf, section: &str, label: &str) -> (FileAddress, &'a [u8]) {
    let between_labels = || {
        let labels = elf.labels();
        let [start, end] = ["start", "stop"].map(|edge| {
            let wanted = format!("__{edge}_{label}");
            labels.iter().find(|(name, _)| *name == *wanted).map(|(_, address)| *address)
        });
        Some((start?, elf.bytes_at(start?, end?.beyond(start?)?)?))
    };
    let section = elf.section(section).map(|section| (section.address, section.data));
    section.or_else(between_labels).unwrap_or_default()
}

/// Each entry, with the address that its first field gives relative to itself.
fn entries(
    (start, bytes): (FileAddress, &[u8]),
    size: usize,
) -> impl Iterator<Item = (FileAddress, &[u8])> {
    bytes.chunks_exact(size).enumerate().filter_map(move |(index, entry)| {
        let field = start + (index * size) as u64;
        Some((field.offset(i32::from_le_bytes(*entry.first_chunk()?).into()), entry))
    })
}

/// The layout is the one under which every entry points into code.
fn alternatives(elf: &Elf) -> Vec<Range<FileAddress>> {
    let Some(section) = elf.section(".altinstructions") else { return Vec::new() };
    let code = elf.code_ranges();
    let read = |(size, length_at): (usize, usize)| {
        let range = |(start, entry): (FileAddress, &[u8])| {
            let is_code = code.iter().any(|range| range.contains(&start));
            is_code.then(|| start..start.saturating_add(entry[length_at].into()))
        };
        entries((section.address, section.data), size).map(range).collect()
    };
    ALTERNATIVE_LAYOUTS.into_iter().find_map(read).unwrap_or_default()
}
