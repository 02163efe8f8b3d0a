//! The bounds of functions, from symbols and from unwind tables.

use std::ops::Range;

use callscope_model::FileAddress;
use gimli::UnwindContext;

use crate::frames::{Frames, code_of};
use crate::{Elf, Symbol};

/// How far into a program's start-up code the address of `main` is sought.
const START_UP_BYTES: usize = 96;

/// What is added to a function's name for a part of it, before any number: by compilers, by BOLT,
/// and for the basic-block sections that Propeller asks for.
const PART_SUFFIXES: [&str; 4] = [".cold", ".warm", ".__part", ".eh"];

/// A function, or a part of one that the compiler moved away.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Code {
    /// Its addresses.
    pub range: Range<FileAddress>,
    /// Its best name, as an index into [`Elf::symbols`].
    pub symbol: Option<usize>,
    /// For a `.cold` part: its function, as an index into [`Elf::functions`].
    pub cold_of: Option<usize>,
}

/// A function whose neighbours are not known yet. Its range is empty if nothing gives its size.
struct Draft {
    range: Range<FileAddress>,
    symbol: Option<usize>,
    parent: Option<FileAddress>,
}

impl Elf {
    /// Sorted, and never overlapping. PLT stubs are left out.
    pub fn functions(&self) -> &[Code] {
        self.cache.functions.get_or_init(|| {
            let mut drafts = self.named_code();
            self.add_unnamed_code(&mut drafts);
            drafts.sort_by_key(|draft| draft.range.start);
            drafts.dedup_by_key(|draft| draft.range.start);
            self.settle(drafts)
        })
    }

    /// The function or `.cold` part that holds this address.
    pub fn function_at(&self, address: FileAddress) -> Option<&Code> {
        let functions = self.functions();
        let index = functions.partition_point(|code| code.range.start <= address).checked_sub(1)?;
        Some(&functions[index]).filter(|code| code.range.contains(&address))
    }

    fn named_code(&self) -> Vec<Draft> {
        let mut drafts: Vec<Draft> = Vec::new();
        for (index, symbol) in self.symbols().iter().enumerate().filter(|(_, s)| s.is_code()) {
            let range = symbol.address..symbol.address.saturating_add(symbol.size);
            match drafts.last_mut().filter(|last| last.range.start == range.start) {
                Some(alias) => alias.range.end = alias.range.end.max(range.end),
                None => {
                    drafts.push(Draft { range, symbol: Some(index), parent: self.parent(symbol) });
                }
            }
        }
        drafts
    }

    /// The address of the function that a part such as `name.cold.1` was split from.
    fn parent(&self, part: &Symbol) -> Option<FileAddress> {
        let numbered = part.name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        let whole = PART_SUFFIXES.iter().find_map(|suffix| numbered.strip_suffix(suffix))?;
        // In Go, `main` is a package, though cgo brings a function of that name.
        if whole == "main" && self.is_go() {
            return None;
        }
        let candidates = self.symbols_named(whole);
        let nearest =
            candidates.min_by_key(|symbol| (symbol.source != part.source, !symbol.global));
        Some(nearest?.address)
    }

    /// Adds what only the unwind table knows: functions without symbols, and missing sizes.
    fn add_unnamed_code(&self, drafts: &mut Vec<Draft>) {
        let Some((address, data)) = self.eh_frame() else { return };
        let frames = Frames::new(self, address, &data);
        let mut context = UnwindContext::new();
        let mut unnamed = Vec::new();
        let mut previous = None;
        // A signal trampoline's entry starts a byte before its code.
        for frame in frames.entries().filter(|frame| !frame.is_signal_trampoline()) {
            let range = code_of(&frame);
            let before = drafts.partition_point(|draft| draft.range.start <= range.start);
            match before.checked_sub(1).map(|index| &mut drafts[index].range) {
                Some(named) if named.contains(&range.start) => {}
                Some(named) if named.start == range.start => named.end = range.end,
                _ => {
                    // Compilers describe a cold part right after its function.
                    let is_cold = frames.is_fragment(&frame, &mut context);
                    let parent = if is_cold { previous } else { None };
                    unnamed.push(Draft { range, symbol: None, parent });
                }
            }
            previous = Some(code_of(&frame).start);
        }
        drafts.append(&mut unnamed);
    }

    fn settle(&self, mut drafts: Vec<Draft>) -> Vec<Code> {
        let mut areas = self.code_ranges();
        areas.retain(|area| !self.sections().iter().any(|s| s.is_plt() && s.range() == *area));
        areas.sort_by_key(|area| area.start);
        let area_end = |address: FileAddress| {
            let index = areas.partition_point(|area| area.start <= address).checked_sub(1)?;
            Some(areas[index].end).filter(|end| address < *end)
        };
        drafts.retain(|draft| area_end(draft.range.start).is_some());
        let index_of = |start| drafts.binary_search_by_key(&start, |draft| draft.range.start).ok();
        let mut enclosing_end = FileAddress::ZERO;
        let settle = |(index, draft): (usize, &Draft)| {
            let start = draft.range.start;
            let next = drafts.get(index + 1).map_or(FileAddress::MAX, |next| next.range.start);
            let limit = next.min(area_end(start).unwrap_or(start));
            // A second entry point takes over the rest of the function that it is in.
            enclosing_end = draft.range.end.max(enclosing_end);
            let end = if draft.range.is_empty() { limit } else { enclosing_end.min(limit) };
            let cold_of = draft.parent.and_then(index_of).filter(|at| drafts[*at].parent.is_none());
            Code { range: start..end, symbol: draft.symbol, cold_of }
        };
        drafts.iter().enumerate().map(settle).collect()
    }

    /// In a stripped program, the function that the start-up code passes to `__libc_start_main`.
    pub(crate) fn inferred_main(&self, known: &[Symbol]) -> Option<Symbol> {
        if !self.is_program() || self.is_go() || known.iter().any(|symbol| symbol.name == "main") {
            return None;
        }
        let (address, data) = self.eh_frame()?;
        let frames = Frames::new(self, address, &data);
        let code = self.bytes_from(self.entry())?;
        (0..code.len().min(START_UP_BYTES)).find_map(|offset| {
            let main = (self.abi().first_argument)(self, self.entry() + offset as u64)?;
            let frame = frames.entries().find(|frame| code_of(frame).start == main)?;
            Some(Symbol::inferred("main".into(), main, frame.len()))
        })
    }
}
