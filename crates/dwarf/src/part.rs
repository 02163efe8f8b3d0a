//! A unit as gimli reads it, and the paths of its source files.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use callscope_elf::Bytes;

use crate::sections::Sections;

/// A unit together with the sections that its offsets refer to.
pub(crate) struct Part {
    pub sections: Arc<Sections>,
    pub raw: gimli::Unit<Bytes>,
}

impl Part {
    pub fn reader(&self) -> gimli::UnitRef<'_, Bytes> {
        self.raw.unit_ref(&self.sections)
    }

    /// One more than the highest index of a file.
    pub fn file_limit(&self) -> usize {
        self.raw.line_program.as_ref().map_or(0, |program| program.header().file_names().len() + 1)
    }

    /// The path of a file that its line table lists.
    pub fn file_path(&self, index: u64) -> Option<Arc<str>> {
        let header = self.raw.line_program.as_ref()?.header();
        let file = header.file(index)?;
        let string = |value| self.reader().attr_string(value).ok().as_ref().map(text);
        Some(self.full_path(file.directory(header).and_then(string), string(file.path_name())?))
    }

    /// Where a file is, given what the unit says of it.
    pub fn full_path(&self, folder: Option<String>, name: String) -> Arc<str> {
        // Packages are built with a relative folder, which is no help in finding another folder.
        let base = self.raw.comp_dir.as_ref().map(text).filter(|base| base.starts_with('/'));
        let path: PathBuf = [base, folder, Some(name)].iter().flatten().collect();
        tidy(&path).to_string_lossy().into()
    }
}

pub(crate) fn text(bytes: &Bytes) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Takes `.` and `..` out of a path, so that one file has one spelling.
fn tidy(path: &Path) -> PathBuf {
    let mut tidy = PathBuf::new();
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir if tidy.file_name().is_some() => drop(tidy.pop()),
            other => tidy.push(other),
        }
    }
    tidy
}
