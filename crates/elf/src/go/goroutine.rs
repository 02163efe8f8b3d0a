//! The layout of a goroutine, which changes between Go's releases.
//!
//! A program describes each struct that it allocates, for reflection, and the runtime's `g` is one.
//! A field's description is three words: pointers to its name and its type, and its offset.

use callscope_model::FileAddress;

use crate::Elf;

const FIELD_SIZE: u64 = 24;
const FIELD_OFFSET: u64 = 16;
/// A name is a byte of flags, its length and its text.
const STACK_GUARD: &[u8] = b"\x00\x0bstackguard0";
const ID: &[u8] = b"\x00\x04goid";
/// Compiled code relies on the offset of `stackguard0`, so it does not change.
const STACK_GUARD_OFFSET: u64 = 16;
const MAX_FIELDS: u64 = 64;

impl Elf {
    /// Where in a goroutine its id is. This needs neither symbols nor debug info.
    pub fn goroutine_id_offset(&self) -> Option<u64> {
        let names = self.find_in_data(STACK_GUARD);
        let mut guards = names.into_iter().flat_map(|name| self.words_pointing_to(name));
        guards.find_map(|guard| self.id_offset_after(guard))
    }

    /// Reads on from the description of `stackguard0` to that of `goid`.
    fn id_offset_after(&self, guard: FileAddress) -> Option<u64> {
        let offset_in = |field: FileAddress| self.word_at(field.checked_add(FIELD_OFFSET)?);
        // Go 1.18 doubles offsets, to keep a flag in the lowest bit.
        let scale =
            [1, 2].into_iter().find(|n| offset_in(guard) == Some(n * STACK_GUARD_OFFSET))?;
        for index in 1..MAX_FIELDS {
            let field = guard.checked_add(index * FIELD_SIZE)?;
            if self.bytes_from(self.pointer_at(field)?)?.starts_with(ID) {
                return Some(offset_in(field)? / scale);
            }
        }
        None
    }
}
