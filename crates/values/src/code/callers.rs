//! The direct calls and jumps of an object, by their targets.

use callscope_elf::Elf;
use callscope_model::FileAddress;

const CALL: u8 = 0xe8;
const JUMP: u8 = 0xe9;

/// Found by their opcodes alone. That takes in a few bytes that are no instruction, but the chance
/// that those name the very start of a given function is negligible.
pub(crate) struct Callers(Vec<(FileAddress, Caller)>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Caller {
    /// A call that returns to this address.
    Call(FileAddress),
    Jump,
}

impl Callers {
    pub(crate) fn find(elf: &Elf) -> Callers {
        let sections = elf.code_ranges();
        let mut found = Vec::new();
        for section in &sections {
            let code = elf.bytes_at(section.start, section.end - section.start);
            let code = code.unwrap_or_default();
            for at in memchr::memchr2_iter(CALL, JUMP, code) {
                let Some(&[opcode, a, b, c, d]) = code[at..].first_chunk() else { break };
                let after = section.start + at as u64 + 5;
                let target = after.offset(i32::from_le_bytes([a, b, c, d]).into());
                if sections.iter().any(|section| section.contains(&target)) {
                    found.push((
                        target,
                        if opcode == CALL { Caller::Call(after) } else { Caller::Jump },
                    ));
                }
            }
        }
        found.sort_by_key(|(target, _)| *target);
        Callers(found)
    }

    pub(crate) fn of(&self, function: FileAddress) -> impl Iterator<Item = Caller> {
        let first = self.0.partition_point(|(target, _)| *target < function);
        self.0[first..]
            .iter()
            .take_while(move |(target, _)| *target == function)
            .map(|(_, caller)| *caller)
    }
}
