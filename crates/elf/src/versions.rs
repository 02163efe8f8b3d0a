//! The versions of dynamic symbols, as in `realpath@GLIBC_2.2.5`.

use callscope_model::FileAddress;
use object::{LittleEndian as LE, elf};

use crate::Elf;

/// The bit of a version index that marks `name@VERSION`, as opposed to `name@@VERSION`.
pub(crate) const HIDDEN_VERSION: u16 = 0x8000;

impl Elf {
    /// Where the file defines this version of a symbol.
    pub fn address_of_version(&self, name: &str, version: &str) -> Option<FileAddress> {
        let wanted = self.version_index(version)?;
        let mut symbols = self.dynamic_symbols().into_iter();
        let (symbol, _) = symbols
            .find(|(symbol, index)| symbol.name == name && index & !HIDDEN_VERSION == wanted)?;
        Some(symbol.address)
    }

    fn version_index(&self, version: &str) -> Option<u16> {
        let dynamic = self.dynamic();
        let mut rest = self.bytes_from(dynamic.address(elf::DT_VERDEF)?)?;
        loop {
            let (definition, _) = object::from_bytes::<elf::Verdef<LE>>(rest).ok()?;
            let names = rest.get(definition.vd_aux.get(LE) as usize..)?;
            let (own, _) = object::from_bytes::<elf::Verdaux<LE>>(names).ok()?;
            if dynamic.strings.text_at(own.vda_name.get(LE).into()) == Some(version) {
                // The index follows the definition's own version and its flags.
                return Some(u16::from_le_bytes(*rest.get(4..)?.first_chunk()?));
            }
            match definition.vd_next.get(LE) {
                0 => return None,
                next => rest = rest.get(next as usize..)?,
            }
        }
    }
}
