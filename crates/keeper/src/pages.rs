//! Reads and writes a stopped process's code, a page at a time.

use std::io;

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
    /// By their addresses. `None` for a page that cannot be read.
    copies: FxHashMap<Address, Option<Vec<u8>>>,
}

impl<'a> Pages<'a> {
    pub fn new(memory: &'a Memory) -> Pages<'a> {
        Pages { memory, copies: FxHashMap::default() }
    }

    pub fn find(&mut self, patch: &Patch) -> Found {
        if self.holds(patch.address, &patch.replacement) {
            Found::Replacement
        } else if self.holds(patch.address, &patch.original) {
            Found::Original
        } else if self.rest_of_page(patch.address).is_some() {
            Found::Other
        } else {
            Found::Nothing
        }
    }

    pub fn holds(&mut self, address: Address, bytes: &[u8]) -> bool {
        let (here, beyond) = split_at_page(address, bytes);
        self.rest_of_page(address).is_some_and(|copy| copy.starts_with(here))
            && (beyond.is_empty() || self.holds(address + here.len() as u64, beyond))
    }

    /// Writes in order, and each patch in one call, so that being killed cannot leave half of one.
    pub fn write<'b>(
        &mut self,
        patches: impl IntoIterator<Item = (Address, &'b [u8])>,
    ) -> io::Result<()> {
        let mut dirty = None;
        for (address, bytes) in patches {
            let page = page_of(address);
            let is_within_page = split_at_page(address, bytes).1.is_empty();
            if dirty != Some(page) || !is_within_page {
                self.store(dirty.take())?;
            }
            if is_within_page && let Some(copy) = self.rest_of_page(address) {
                copy[..bytes.len()].copy_from_slice(bytes);
                dirty = Some(page);
            } else {
                self.memory.write(address, bytes)?;
                self.copies.remove(&page);
                self.copies.remove(&(page + page_size()));
            }
        }
        self.store(dirty)
    }

    /// The copy from this address to the end of its page.
    fn rest_of_page(&mut self, address: Address) -> Option<&mut [u8]> {
        let page = page_of(address);
        let copy = self.copies.entry(page).or_insert_with(|| {
            let mut bytes = vec![0; page_size() as usize];
            self.memory.read(page, &mut bytes).ok().map(|()| bytes)
        });
        Some(&mut copy.as_mut()?[(address - page) as usize..])
    }

    fn store(&mut self, page: Option<Address>) -> io::Result<()> {
        if let Some(page) = page
            && let Some(Some(copy)) = self.copies.get(&page)
        {
            self.memory.write(page, copy)?;
        }
        Ok(())
    }
}

fn page_of(address: Address) -> Address {
    address - address.0 % page_size()
}

fn split_at_page(address: Address, bytes: &[u8]) -> (&[u8], &[u8]) {
    bytes.split_at(bytes.len().min((page_size() - address.0 % page_size()) as usize))
}
