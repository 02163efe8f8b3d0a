//! Source files: their names, their text, and the code of their lines.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use callscope_model::FileAddress;
use rayon::prelude::*;

use crate::dwarf::{Dwarf, Matcher};
use crate::function::Subprogram;
use crate::line_table::LineTable;
use crate::units::Unit;

const MAX_SOURCE_BYTES: u64 = 64 << 20;

/// The line table of one unit.
#[derive(Clone, Copy)]
pub struct UnitLines<'a> {
    /// Its rows.
    pub table: &'a LineTable,
    unit: &'a Unit,
}

impl UnitLines<'_> {
    /// The path of the file that a row names.
    pub fn file(&self, index: u32) -> Option<Arc<str>> {
        self.unit.file(index.into())
    }
}

/// A row of a line table, for a file that was asked for.
pub struct Mention {
    /// The file's path.
    pub file: Arc<str>,
    /// Never zero.
    pub line: u32,
    /// Where some code of the line starts.
    pub address: FileAddress,
}

impl Dwarf {
    /// The line table that covers a function.
    pub fn lines_of(&self, function: &Subprogram) -> Option<UnitLines<'_>> {
        let unit = self.units.get(function.die.unit)?;
        Some(UnitLines { table: unit.lines(&self.units), unit })
    }

    /// The first instruction at which the frame is built and, in unoptimised code, the parameters
    /// are in their stack slots.
    pub fn prologue_end(&self, function: &Subprogram) -> Option<FileAddress> {
        let lines = self.lines_of(function)?.table;
        let code = function.ranges.first()?;
        let rows = || lines.rows_in(code.clone());
        let marked = rows().find(|row| row.ends_prologue);
        let row = marked.or_else(|| rows().find(|row| row.address > function.entry))?;
        Some(row.address)
    }

    /// Every row for the files whose paths match. This reads the file list of every unit.
    pub fn mentions(&self, matches: &Matcher) -> Vec<Mention> {
        let in_unit = |index| self.units.visit(index, |unit| self.mentions_in(unit, matches));
        self.units.with_code().filter_map(in_unit).flatten_iter().collect()
    }

    fn mentions_in(&self, unit: &Unit, matches: &Matcher) -> Vec<Mention> {
        let matching = |index| unit.file(index as u64).filter(|path| matches(path));
        let files: Vec<_> = (0..unit.file_limit()).map(matching).collect();
        if files.iter().all(Option::is_none) {
            return Vec::new();
        }
        let rows = unit.lines(&self.units).rows().filter(|row| row.line != 0);
        let mention = rows.filter_map(|row| {
            let file = files.get(row.file as usize)?.clone()?;
            Some(Mention { file, line: row.line, address: row.address })
        });
        mention.collect()
    }

    /// The source files that the units mention, without their folders.
    pub fn file_names(&self) -> BTreeSet<String> {
        let of_unit = |unit: &Unit| {
            let paths = (0..unit.file_limit()).filter_map(|index| unit.file(index as u64));
            Vec::from_iter(paths.filter_map(|path| Some(path.rsplit('/').next()?.to_owned())))
        };
        let in_unit = |index| self.units.visit(index, of_unit);
        self.units.with_code().filter_map(in_unit).flatten_iter().collect()
    }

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
