//! The symbols of the kernel or of one module.

use std::ops::Range;
use std::sync::OnceLock;

use callscope_elf::{Elf, SymbolKind};
use callscope_names::NameIndex;
use rustc_hash::FxHashMap;

pub const VMLINUX: &str = "vmlinux";

/// The size given to the last function of a table, since kallsyms has no sizes.
const LAST_SIZE: u64 = 4096;

/// A symbol in the text: a function, a clone of one, or its `.cold` part.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Code {
    pub name: Box<str>,
    pub range: Range<u64>,
}

impl Code {
    /// The name without the suffix of a clone. No C name has a dot of its own.
    pub fn source_name(&self) -> &str {
        self.name.split('.').next().unwrap_or_default()
    }

    /// A compiler's specialised copy, whose parameters need not be the source's.
    pub fn is_clone(&self) -> bool {
        self.name.contains('.')
    }

    /// The body of a function, split from a head that its callers may have inlined.
    pub fn is_part(&self) -> bool {
        self.name.contains(".part.")
    }

    /// A piece of a function that is reached by a jump, with no return address on the stack.
    pub fn is_cold(&self) -> bool {
        self.name.contains(".cold")
    }
}

#[derive(Default)]
pub struct Symbols {
    /// Sorted by address. Aliases are neighbours.
    code: Vec<Code>,
    /// Data, and the labels that mark sections.
    others: Vec<(Box<str>, u64)>,
    /// Of `code`.
    by_name: OnceLock<NameIndex>,
}

impl Symbols {
    /// Reads `/proc/kallsyms`, and gives the table of vmlinux and of each module by name.
    pub fn from_kallsyms(text: &str) -> FxHashMap<&str, Symbols> {
        let mut tables = FxHashMap::<&str, Symbols>::default();
        let mut lines = text.lines().filter_map(split_kallsyms_line).peekable();
        while let Some(&(object, ..)) = lines.peek() {
            let table = tables.entry(object).or_default();
            while let Some((_, address, kind, name)) = lines.next_if(|line| line.0 == object) {
                table.add(name, address..address, matches!(kind, b't' | b'T' | b'w' | b'W'));
            }
        }
        tables.values_mut().for_each(Symbols::finish);
        tables
    }

    pub fn from_elf(elf: &Elf) -> Symbols {
        let mut table = Symbols::default();
        for symbol in elf.symbols() {
            let range = symbol.address.0..symbol.address.0.saturating_add(symbol.size);
            table.add(&symbol.name, range, symbol.kind == SymbolKind::Function);
        }
        let labels = elf.labels().into_iter().filter(|(name, _)| is_label(name));
        table.others.extend(labels.map(|(name, address)| (name[..].into(), address.0)));
        table.finish();
        table
    }

    fn add(&mut self, name: &str, range: Range<u64>, is_text: bool) {
        if is_text && !is_label(name) {
            self.code.push(Code { name: name.into(), range });
        } else if !is_padding(name) {
            self.others.push((name.into(), range.start));
        }
    }

    /// Sorts the code, and lets each function that has no size run up to the next.
    fn finish(&mut self) {
        // These are the loader's names for functions that have names of their own.
        let is_alias = |code: &Code| matches!(&*code.name, "init_module" | "cleanup_module");
        self.code.sort_by_key(|code| (code.range.start, is_alias(code)));
        let mut next = None;
        for aliases in self.code.chunk_by_mut(|a, b| a.range.start == b.range.start).rev() {
            let start = aliases[0].range.start;
            for code in aliases.iter_mut().filter(|code| code.range.is_empty()) {
                code.range.end = next.unwrap_or(start.saturating_add(LAST_SIZE));
            }
            next = Some(start);
        }
    }

    pub fn code(&self) -> &[Code] {
        &self.code
    }

    /// Each function once, under all of its names.
    pub fn functions(&self) -> impl Iterator<Item = &[Code]> {
        let all = self.code.chunk_by(|a, b| a.range.start == b.range.start);
        all.filter(|aliases| !aliases[0].is_cold())
    }

    /// The code with exactly this symbol.
    pub fn named(&self, name: &str) -> impl Iterator<Item = &Code> {
        let names = || self.code.iter().map(|code| &code.name).enumerate().collect();
        let candidates = self.by_name.get_or_init(names).candidates(name).map(|at| &self.code[at]);
        candidates.filter(move |code| *code.name == *name)
    }

    /// The names of the code that holds `address`. Empty if there is none.
    pub fn at(&self, address: u64) -> &[Code] {
        let before = &self.code[..self.code.partition_point(|code| code.range.start <= address)];
        let aliases = before.chunk_by(|a, b| a.range.start == b.range.start).next_back();
        aliases.filter(|aliases| aliases[0].range.contains(&address)).unwrap_or_default()
    }

    /// The address of the only symbol of this name.
    pub fn address(&self, name: &str) -> Option<u64> {
        let code = self.code.iter().map(|code| (&code.name, code.range.start));
        let all = code.chain(self.others.iter().map(|(name, address)| (name, *address)));
        let mut found = all.filter(|(known, _)| ***known == *name).map(|(_, address)| address);
        found.next().filter(|_| found.next().is_none())
    }

    /// The addresses between two labels.
    pub fn between(&self, start: &str, end: &str) -> Option<Range<u64>> {
        Some(self.address(start)?..self.address(end)?)
    }
}

/// Reads `ADDRESS KIND NAME` or `ADDRESS KIND NAME\t[MODULE]`, and gives the object first.
fn split_kallsyms_line(line: &str) -> Option<(&str, u64, u8, &str)> {
    let (address, rest) = line.split_at_checked(16)?;
    let kind = *rest.as_bytes().get(1)?;
    let name = rest.get(3..)?;
    let (name, object) = match name.strip_suffix(']') {
        Some(name) => name.split_once("\t[")?,
        None => (name, VMLINUX),
    };
    Some((object, u64::from_str_radix(address, 16).ok()?, kind, name))
}

/// The bytes before a function that call depth tracking and CFI use.
fn is_padding(name: &str) -> bool {
    name.starts_with("__pfx_") || name.starts_with("__cfi_")
}

fn is_label(name: &str) -> bool {
    let marks_section = || name.ends_with("_text_start") || name.ends_with("_text_end");
    is_padding(name)
        || name.starts_with("__SCT__")
        || name.starts_with("__") && marks_section()
        || matches!(name, "_text" | "_stext" | "_etext" | "_sinittext" | "_einittext" | "_end")
        || name.starts_with('.')
}
