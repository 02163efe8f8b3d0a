//! Finds the text of source files.

use std::io::Read;
use std::path::{Path, PathBuf};

use crate::Dwarf;

const MAX_SOURCE_BYTES: u64 = 64 << 20;

impl Dwarf {
    /// The text of a file that the debug info names. If it is no longer where it was compiled, the
    /// longest tail of its path is sought under each debug folder.
    pub fn source_text(&self, file: &str) -> Option<String> {
        let file = Path::new(file);
        let mut paths = self.elf.search().views(file);
        let components: Vec<_> = file.iter().filter(|component| *component != "/").collect();
        for skipped in 0..components.len() {
            let tail: PathBuf = components[skipped..].iter().collect();
            paths.extend(self.elf.search().dirs.iter().map(|dir| dir.join(&tail)));
        }
        let path = paths.iter().find(|path| path.is_file())?;
        let mut bytes = Vec::new();
        std::fs::File::open(path).ok()?.take(MAX_SOURCE_BYTES).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}
