//! Split DWARF: finds the rest of a skeleton unit in a `.dwp` package or a `.dwo` file.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use callscope_elf::{Bytes, Elf, Storage};
use gimli::{DwarfPackage, DwoId, SectionId};

use crate::error::Error;
use crate::part::{Part, text};
use crate::sections::{Sections, load_sections, section};

pub(crate) struct SplitFiles {
    object: Arc<Elf>,
    packages: OnceLock<Vec<DwarfPackage<Bytes>>>,
}

impl SplitFiles {
    pub fn new(object: &Arc<Elf>) -> SplitFiles {
        SplitFiles { object: Arc::clone(object), packages: OnceLock::new() }
    }

    /// The split unit of a skeleton, or `None` for an ordinary unit.
    pub fn find(&self, skeleton: &Part) -> Result<Option<Part>, Error> {
        let Some(id) = skeleton.raw.dwo_id else { return Ok(None) };
        let name = skeleton.raw.dwo_name().ok().flatten();
        let name = name.and_then(|name| skeleton.reader().attr_string(name).ok());
        let name = name.as_ref().map(text).unwrap_or_default();
        let folder = skeleton.raw.comp_dir.as_ref().map(text).unwrap_or_default();

        let packages = self.packages.get_or_init(|| self.open_packages()).iter();
        let packaged =
            packages.filter_map(|package| package.find_cu(id, &skeleton.sections).ok()?);
        let paths = self.object.companions(&Path::new(&folder).join(&name));
        let loose = paths.iter().filter_map(|path| open_dwo(path, &skeleton.sections));
        let found = packaged.chain(loose).find_map(|sections| split_unit(sections, id, skeleton));
        found.map(Some).ok_or(Error::MissingPart { path: self.object.path().into(), part: name })
    }

    fn open_packages(&self) -> Vec<DwarfPackage<Bytes>> {
        let open = |path: PathBuf| {
            let file = Elf::open(&path).ok()?;
            let load = |id: SectionId| section(&file, id.dwo_name()).map_err(|_| gimli::Error::Io);
            DwarfPackage::load(load, Storage::buffer(Vec::new())).ok()
        };
        let name = format!("{}.dwp", self.object.name());
        self.object.companions(Path::new(&name)).into_iter().filter_map(open).collect()
    }
}

fn open_dwo(path: &Path, parent: &Sections) -> Option<Sections> {
    let mut sections = load_sections(&Elf::open(path).ok()?, SectionId::dwo_name).ok()?;
    sections.make_dwo(parent);
    Some(sections)
}

/// The id is a hash of the unit, so a file from another build does not have it.
fn split_unit(sections: Sections, id: DwoId, skeleton: &Part) -> Option<Part> {
    let mut units = sections.units().map_while(Result::ok).flat_map(|header| sections.unit(header));
    let mut raw = units.find(|unit| unit.dwo_id == Some(id))?;
    raw.copy_relocated_attributes(&skeleton.raw);
    Some(Part { sections: Arc::new(sections), raw })
}
