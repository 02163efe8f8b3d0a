//! Reads and writes a stopped process's code, a page at a time.

use std::io;

use callscope_sys::PAGE;
use callscope_sys::memory::Memory;
use rustc_hash::FxHashMap;

/// Copies of code pages, so that many patches cost one read and one write.
pub struct Pages<'a> {
    memory: &'a Memory,
    copies: FxHashMap<u64, Option<Vec<u8>>>,
}

impl<'a> Pages<'a> {
    pub fn new(memory: &'a Memory) -> Pages<'a> {
        Pages { memory, copies: FxHashMap::default() }
    }

    /// The copy from this address to the end of its page.
    fn from(&mut self, address: u64) -> Option<&mut [u8]> {
        let copy = self.copies.entry(address / PAGE).or_insert_with(|| {
            let mut page = vec![0; PAGE as usize];
            self.memory.read(address / PAGE * PAGE, &mut page).ok().map(|()| page)
        });
        Some(&mut copy.as_mut()?[(address % PAGE) as usize..])
    }

    pub fn holds(&mut self, address: u64, bytes: &[u8]) -> bool {
        let (here, beyond) = split_at_page(address, bytes);
        self.from(address).is_some_and(|copy| copy.starts_with(here))
            && (beyond.is_empty() || self.holds(address + here.len() as u64, beyond))
    }

    /// Writes in order, and each patch in one call, so that being killed cannot leave half of one.
    pub fn write<'b>(
        &mut self,
        patches: impl IntoIterator<Item = (u64, &'b [u8])>,
    ) -> io::Result<()> {
        let mut dirty = None;
        for (address, bytes) in patches {
            let within_page = split_at_page(address, bytes).1.is_empty();
            if dirty != Some(address / PAGE) || !within_page {
                self.store(dirty.take())?;
            }
            match self.from(address).filter(|_| within_page) {
                Some(copy) => {
                    copy[..bytes.len()].copy_from_slice(bytes);
                    dirty = Some(address / PAGE);
                }
                None => {
                    self.memory.write(address, bytes)?;
                    self.copies.retain(|page, _| {
                        !(address / PAGE..=(address + bytes.len() as u64) / PAGE).contains(page)
                    });
                }
            }
        }
        self.store(dirty)
    }

    fn store(&mut self, page: Option<u64>) -> io::Result<()> {
        let copy = page.and_then(|page| Some((page, self.copies.get(&page)?.as_ref()?)));
        copy.map_or(Ok(()), |(page, copy)| self.memory.write(page * PAGE, copy))
    }
}

fn split_at_page(address: u64, bytes: &[u8]) -> (&[u8], &[u8]) {
    bytes.split_at(bytes.len().min((PAGE - address % PAGE) as usize))
}
