//! Reads and writes a stopped process's code, a page at a time.

use std::io;
use std::ops::Range;

use callscope_contract::Patch;
use callscope_model::Address;
use callscope_sys::memory::Memory;
use callscope_sys::page_size;
use rustc_hash::FxHashMap;

/// What a process has where a patch belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    Replacement,
    Original,
    /// The program has written there, or has mapped something else.
    Other,
    /// Nothing is mapped there.
    Nothing,
}

/// Copies of code pages, so that many patches cost one read and one write.
pub struct Pages<'a> {
    memory: &'a Memory,
    page_size: u64,
    /// The copies, in order of address.
    bytes: Vec<u8>,
    /// Where each page that could be read is in `bytes`.
    offsets: FxHashMap<Address, usize>,
}

impl<'a> Pages<'a> {
    /// Reads the pages that these patches belong in.
    pub fn read(memory: &'a Memory, patches: &[Patch]) -> Pages<'a> {
        let page_size = page_size();
        let mut copies =
            Pages { memory, page_size, bytes: Vec::new(), offsets: FxHashMap::default() };
        let mut pages = Vec::new();
        for Range { start, end } in patches.iter().map(Patch::range) {
            for page in [copies.page_of(start), copies.page_of(end - 1)] {
                if pages.last() != Some(&page) {
                    pages.push(page);
                }
            }
        }
        pages.sort_unstable();
        pages.dedup();
        copies.bytes = vec![0; pages.len() * page_size as usize];
        let mut offset = 0;
        for run in pages.chunk_by(|page, next| *page + page_size == *next) {
            copies.read_run(run, offset);
            offset += run.len() * page_size as usize;
        }
        copies
    }

    /// Reads pages that follow one another, and passes over those that are not mapped.
    fn read_run(&mut self, mut run: &[Address], mut offset: usize) {
        let size = self.page_size as usize;
        while let Some(first) = run.first() {
            let room = &mut self.bytes[offset..][..run.len() * size];
            let count = self.memory.read_some(*first, room) / size;
            self.offsets.extend(run[..count].iter().copied().zip((offset..).step_by(size)));
            offset += (count + 1) * size;
            run = run.get(count + 1..).unwrap_or_default();
        }
    }

    pub fn find(&self, patch: &Patch) -> Found {
        match self.place_of(patch.range()).map(|place| &self.bytes[place]) {
            Some(bytes) if *bytes == *patch.replacement => Found::Replacement,
            Some(bytes) if *bytes == *patch.original => Found::Original,
            _ if self.offsets.contains_key(&self.page_of(patch.address)) => Found::Other,
            _ => Found::Nothing,
        }
    }

    /// Whether the process has the file's bytes where a patch belongs.
    pub fn holds_original(&self, patch: &Patch) -> bool {
        self.place_of(patch.range()).is_some_and(|place| self.bytes[place] == *patch.original)
    }

    /// Writes in order, and each patch in one call, so that being killed cannot leave half of one.
    pub fn write<'b>(
        &mut self,
        patches: impl IntoIterator<Item = (Address, &'b [u8])>,
    ) -> io::Result<()> {
        let mut dirty = None;
        for (address, bytes) in patches {
            let end = address + bytes.len() as u64;
            let page = self.page_of(address);
            let is_within_page = self.page_of(end - 1) == page;
            if dirty != Some(page) || !is_within_page {
                self.store(dirty.take())?;
            }
            let place = self.place_of(address..end).ok_or(io::ErrorKind::NotFound)?;
            self.bytes[place].copy_from_slice(bytes);
            if is_within_page {
                dirty = Some(page);
            } else {
                self.memory.write(address, bytes)?;
            }
        }
        self.store(dirty)
    }

    fn store(&self, page: Option<Address>) -> io::Result<()> {
        let Some(page) = page else { return Ok(()) };
        self.memory.write(page, &self.bytes[self.offsets[&page]..][..self.page_size as usize])
    }

    /// Where the copy of a patch's bytes is. They may run into the next page, and no further.
    fn place_of(&self, Range { start, end }: Range<Address>) -> Option<Range<usize>> {
        let page = self.page_of(start);
        let last_page = self.page_of(end - 1);
        if last_page != page && !self.offsets.contains_key(&last_page) {
            return None;
        }
        let offset = self.offsets.get(&page)? + (start - page) as usize;
        Some(offset..offset + (end - start) as usize)
    }

    fn page_of(&self, address: Address) -> Address {
        Address(address.0 & !(self.page_size - 1))
    }
}

#[cfg(test)]
mod tests {
    use callscope_contract::PatchBytes;

    use super::*;

    fn patch(address: Address) -> Patch {
        let [original, replacement] = [[1; 4], [2; 4]].map(|it| PatchBytes::padded(&it, 4));
        Patch { address, original, replacement, window: 0 }
    }

    #[test]
    fn patches_are_found_and_written_within_pages_across_them_and_beside_a_hole() {
        let size = page_size();
        let code = vec![1u8; 4 * size as usize];
        let first = Address((code.as_ptr() as u64).next_multiple_of(size));
        let addresses = [first + 8, first + size - 2, first + size + 16, first + 20, Address(size)];
        let patches = addresses.map(patch);
        let memory = Memory::open(std::process::id());
        let found = |pages: &Pages| patches.each_ref().map(|patch| pages.find(patch));

        let mut pages = Pages::read(&memory, &patches);
        assert_eq!(found(&pages)[3..], [Found::Original, Found::Nothing]);
        pages.write(patches[..3].iter().map(|it| (it.address, &it.replacement[..]))).unwrap();
        memory.write(first + 21, &[3]).unwrap();
        let found = found(&Pages::read(&memory, &patches));
        assert_eq!(found[..3], [Found::Replacement; 3]);
        assert_eq!(found[3..], [Found::Other, Found::Nothing]);
        drop(code);
    }

    /// As after a large library has been unloaded. The time must not grow with the square.
    #[test]
    fn many_pages_that_are_gone_hold_nothing() {
        let patches = Vec::from_iter((1..50_000).map(|page| patch(Address(page * page_size()))));
        let memory = Memory::open(0);
        let pages = Pages::read(&memory, &patches);
        assert!(patches.iter().all(|patch| pages.find(patch) == Found::Nothing));
    }
}
