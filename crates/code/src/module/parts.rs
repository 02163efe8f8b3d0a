//! A module's code, cut into parts that are analysed when first needed.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use callscope_model::FileAddress;

use super::description::Bounds;
use super::index::PartIndex;

/// A function, a cold part of one, or whatever lies between two of those.
#[derive(Debug)]
pub struct Part<T> {
    /// Its addresses.
    pub range: Range<FileAddress>,
    /// It is a function, or a cold part of one.
    pub is_function: bool,
    /// It is a cold part.
    pub is_cold: bool,
    /// What a processor's analysis has found out about it.
    pub known: T,
    /// The indexes of all the parts of its function, if that has several.
    family: Option<Arc<[usize]>>,
}

impl<T: Default> Part<T> {
    fn new(range: Range<FileAddress>, is_function: bool) -> Part<T> {
        Part { range, is_function, is_cold: false, known: T::default(), family: None }
    }
}

/// The parts of one module. Together they cover its code.
pub struct Parts<T> {
    all: Vec<Part<T>>,
    index: PartIndex,
}

impl<T: Default> Parts<T> {
    /// `code` is sorted.
    pub fn new(code: &[Range<FileAddress>], mut functions: Vec<Bounds>) -> Parts<T> {
        functions.sort_by_key(|function| function.range.start);
        let all = cut(code, &functions);
        let start = all.first().map_or(FileAddress::ZERO, |part| part.range.start);
        let index = PartIndex::new(start, all.iter().map(|part| part.range.end).collect());
        let mut parts = Parts { all, index };
        parts.link_cold_parts(&functions);
        parts
    }

    fn link_cold_parts(&mut self, functions: &[Bounds]) {
        let mut families = BTreeMap::<usize, Vec<usize>>::new();
        for Bounds { range, parent } in functions {
            let parent = parent.and_then(|parent| self.index_of(parent));
            if let Some((parent, cold)) = parent.zip(self.index_of(range.start))
                && parent != cold
            {
                families.entry(parent).or_insert_with(|| vec![parent]).push(cold);
                self.all[cold].is_cold = true;
            }
        }
        for family in families.into_values().map(Arc::<[usize]>::from) {
            for index in family.iter() {
                self.all[*index].family = Some(Arc::clone(&family));
            }
        }
    }

    /// Sorted by address.
    pub fn all(&self) -> &[Part<T>] {
        &self.all
    }

    fn index_of(&self, address: FileAddress) -> Option<usize> {
        let index = self.index.first_ending_after(address);
        self.all.get(index)?.range.contains(&address).then_some(index)
    }

    /// The one that holds an address.
    pub fn at(&self, address: FileAddress) -> Option<&Part<T>> {
        self.index_of(address).map(|index| &self.all[index])
    }

    /// Those that hold some of a range.
    pub fn overlapping(&self, range: &Range<FileAddress>) -> impl Iterator<Item = &Part<T>> {
        let first = self.index.first_ending_after(range.start);
        self.all[first..].iter().take_while(|part| part.range.start < range.end)
    }

    /// The other parts of the same function.
    pub fn relatives<'a>(&'a self, part: &'a Part<T>) -> impl Iterator<Item = &'a Part<T>> {
        let family = part.family.iter().flat_map(|all| all.iter()).map(|index| &self.all[*index]);
        family.filter(move |other| other.range != part.range)
    }

    /// Whether a function, and not just a cold part, starts here.
    pub fn is_function_start(&self, address: FileAddress) -> bool {
        let part = self.at(address);
        part.is_some_and(|part| part.is_function && !part.is_cold && part.range.start == address)
    }
}

/// Covers `code` with parts. A function ends early if another starts inside it.
fn cut<T: Default>(code: &[Range<FileAddress>], functions: &[Bounds]) -> Vec<Part<T>> {
    let mut parts = Vec::with_capacity(functions.len() * 2);
    for code in code {
        let first = functions.partition_point(|function| function.range.start < code.start);
        let ranges = functions[first..].iter().map(|function| &function.range);
        let mut ranges = ranges.take_while(|range| range.start < code.end).peekable();
        let mut done = code.start;
        while let Some(range) = ranges.next() {
            let end = range.end.min(ranges.peek().map_or(code.end, |next| next.start));
            if done < range.start {
                parts.push(Part::new(done..range.start, false));
            }
            if range.start < end {
                parts.push(Part::new(range.start..end, true));
            }
            done = end.max(range.start);
        }
        if done < code.end {
            parts.push(Part::new(done..code.end, false));
        }
    }
    parts
}
