//! Finding data that no symbol names.

use callscope_model::FileAddress;
use memchr::memmem;

use crate::Elf;

/// Real data has a few matches. A damaged file could have millions, each of which is followed up.
const MAX_MATCHES: usize = 16;

impl Elf {
    /// The first few addresses, outside the code, at which these bytes are.
    pub(crate) fn find_in_data(&self, needle: &[u8]) -> Vec<FileAddress> {
        let sections = self.sections().iter().filter(|it| it.allocated && !it.executable);
        let mut found = Vec::new();
        for section in sections {
            let Some(bytes) = self.raw_contents(section) else { continue };
            let matches = memmem::find_iter(&bytes, needle).take(MAX_MATCHES - found.len());
            found.extend(matches.map(|offset| section.address + offset as u64));
        }
        found
    }

    /// The first few words of data that hold the address `target` once the object is loaded.
    pub(crate) fn words_pointing_to(
        &self,
        target: FileAddress,
    ) -> impl Iterator<Item = FileAddress> {
        let places = if self.is_position_independent() {
            let pointers = self.pointers().iter().filter(|(_, pointee)| *pointee == target);
            pointers.map(|(place, _)| *place).take(MAX_MATCHES).collect()
        } else {
            self.find_in_data(&target.0.to_le_bytes())
        };
        places.into_iter()
    }
}
