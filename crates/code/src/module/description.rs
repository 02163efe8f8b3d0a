//! What a file's tables say about its code.

use std::ops::Range;

use callscope_model::FileAddress;

/// The contents of a module, by file address.
pub trait Memory: Send + Sync {
    /// The bytes from `address` to the end of its segment. Empty if there are none.
    fn bytes_from(&self, address: FileAddress) -> &[u8];
}

/// The extent of a function, or of a cold part of one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Bounds {
    /// Its code.
    pub range: Range<FileAddress>,
    /// For a cold part, where its function starts.
    pub parent: Option<FileAddress>,
}

/// What a module's headers and tables say about its code. Nothing needs to be sorted.
#[derive(Clone, Debug, Default)]
pub struct Description {
    /// All that is loaded.
    pub extent: Range<FileAddress>,
    /// Where instructions may be. Each range starts with one.
    pub code: Vec<Range<FileAddress>>,
    /// Bytes beside the code that are mapped executable, and that nothing uses. Those that lie
    /// beyond a segment are zero.
    pub spare: Vec<Range<FileAddress>>,
    /// The functions that symbols and unwind tables tell of.
    pub functions: Vec<Bounds>,
    /// Where control may arrive unseen: exported symbols, landing pads, the entry point.
    pub entries: Vec<FileAddress>,
    /// The code addresses that data holds.
    pub pointers: Vec<FileAddress>,
    /// The words among the code that the loader writes to.
    pub text_relocations: Vec<FileAddress>,
    /// The critical sections of restartable sequences, with the instruction that arms each, and
    /// the signatures before their abort handlers. The kernel knows these by their addresses.
    pub restartable: Vec<Range<FileAddress>>,
    /// The code that the program hashes or copies, in which no byte may change.
    pub sealed: Vec<Range<FileAddress>>,
    /// Functions that never return, and the slots through which such functions are called.
    pub never_return: Vec<FileAddress>,
    /// The start of its global offset table, from which the large code model counts addresses.
    pub offset_table: Option<FileAddress>,
    /// It is always loaded at its file addresses, so constants may be addresses.
    pub position_dependent: bool,
    /// It is marked for indirect branch tracking, so a processor may insist on its landing pads.
    pub tracks_indirect_branches: bool,
}

impl Description {
    /// Sorts its lists, and leaves of the code only what `memory` has.
    pub fn normalise(&mut self, memory: &dyn Memory) {
        let Description { code, entries, pointers, text_relocations, never_return, .. } = self;
        for addresses in [entries, pointers, text_relocations, never_return] {
            addresses.sort_unstable();
            addresses.dedup();
        }
        code.sort_unstable_by_key(|range| range.start);
        let mut floor = FileAddress(1);
        code.retain_mut(|range| {
            range.start = range.start.max(floor);
            let present = memory.bytes_from(range.start).len() as u64;
            range.end = range
                .end
                .min(range.start.saturating_add(present))
                .min(FileAddress(i64::MAX as u64));
            floor = floor.max(range.end);
            !range.is_empty()
        });
    }

    /// Whether the loader leaves these bytes as the file has them.
    pub fn is_as_in_file(&self, bytes: &Range<FileAddress>) -> bool {
        let relocations = &self.text_relocations;
        relocations.is_empty()
            || within(relocations, &(bytes.start.saturating_sub(7)..bytes.end)).is_empty()
    }

    /// Whether the program hashes or copies this byte.
    pub fn is_sealed(&self, address: FileAddress) -> bool {
        self.sealed.iter().any(|range| range.contains(&address))
    }

    /// Whether the kernel must find these bytes at their own addresses, to restart a sequence.
    pub fn is_restartable(&self, bytes: &Range<FileAddress>) -> bool {
        self.restartable.iter().any(|range| range.start < bytes.end && bytes.start < range.end)
    }
}

/// Those of the sorted `addresses` that lie in `range`.
pub fn within<'a>(addresses: &'a [FileAddress], range: &Range<FileAddress>) -> &'a [FileAddress] {
    let rest = &addresses[addresses.partition_point(|address| *address < range.start)..];
    &rest[..rest.partition_point(|address| *address < range.end)]
}
