//! The direct calls and jumps of an object, by their targets.

use callscope_model::FileAddress;

use crate::processor::{Caller, Code};

/// They are found without decoding. That takes in a few bytes that are no instruction, but the
/// chance that those name the very start of a given function is negligible.
pub struct Callers(Vec<(FileAddress, Caller)>);

impl Callers {
    /// Searches all of an object's code.
    pub fn find(code: Code<'_>) -> Callers {
        let sections = code.elf.code_ranges();
        let mut found = Vec::new();
        for section in &sections {
            let bytes = code.elf.bytes_at(section.start, section.end - section.start);
            let bytes = bytes.unwrap_or_default();
            code.processor.find_callers(bytes, section.start, &mut |target, caller| {
                if sections.iter().any(|section| section.contains(&target)) {
                    found.push((target, caller));
                }
            });
        }
        found.sort_by_key(|(target, _)| *target);
        Callers(found)
    }

    /// What leads to the function that starts at an address.
    pub fn of(&self, function: FileAddress) -> impl Iterator<Item = Caller> {
        let first = self.0.partition_point(|(target, _)| *target < function);
        let own = self.0[first..].iter().take_while(move |(target, _)| *target == function);
        own.map(|(_, caller)| *caller)
    }
}
