//! An open ELF file, and access to its bytes.

use std::fmt;
use std::fs::{File, Metadata};
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use callscope_model::{Architecture, FileAddress, Object, ObjectId};
use object::read::elf::{ProgramHeader, SectionHeader as _};
use object::{LittleEndian as LE, elf};

use crate::bytes::{part, string_at};
use crate::debug_file::DebugFiles;
use crate::dynamic::Dynamic;
use crate::headers::Headers;
use crate::relocations::Relocations;
use crate::symbols::SymbolTables;
use crate::{
    Bytes, Code, DebugSearch, Error, Problem, SectionHeader, Segment, Storage, compression,
};

/// An executable, a library, a kernel, a module or a debug file.
pub struct Elf {
    path: PathBuf,
    name: Arc<str>,
    /// The file as it was when it was opened. `None` for an image that has no file.
    opened: Option<Metadata>,
    pub(crate) data: Bytes,
    pub(crate) headers: Headers,
    pub(crate) search: DebugSearch,
    pub(crate) cache: Cache,
}

/// Tells one version of a file from any other. No program can put back its time of change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    device: u64,
    inode: u64,
    size: u64,
    changed: (i64, i64),
}

impl Stamp {
    /// That of a file as it is now.
    pub fn of(file: &Metadata) -> Stamp {
        let changed = (file.ctime(), file.ctime_nsec());
        Stamp { device: file.dev(), inode: file.ino(), size: file.len(), changed }
    }
}

/// The tables that are built on demand.
#[derive(Default)]
pub(crate) struct Cache {
    /// The decompressed and relocated contents of each section, or what is wrong with them.
    contents: OnceLock<Vec<OnceLock<Result<Bytes, String>>>>,
    pub dynamic: OnceLock<Dynamic>,
    pub symbols: SymbolTables,
    pub functions: OnceLock<Vec<Code>>,
    pub relocations: OnceLock<Relocations>,
    pub pointers: OnceLock<Vec<(FileAddress, FileAddress)>>,
    pub landing_pads: OnceLock<Vec<FileAddress>>,
    pub debug: DebugFiles,
}

/// The contents of one section.
#[derive(Clone, Copy)]
pub struct Section<'a> {
    /// Zero for a section that is not loaded.
    pub address: FileAddress,
    /// Decompressed.
    pub data: &'a [u8],
}

impl Elf {
    /// Opens a file whose debug info is sought only in the usual places.
    pub fn open(path: &Path) -> Result<Elf, Error> {
        Elf::open_with(path, &DebugSearch::default())
    }

    /// The file may be compressed with xz, zstd or gzip, as kernel modules are.
    pub fn open_with(path: &Path, search: &DebugSearch) -> Result<Elf, Error> {
        let file = open_regular(path).map_err(|problem| Error { path: path.into(), problem })?;
        Elf::from_file(file, path, search)
    }

    /// `path` only names the object and guides the search for its debug info: the file may have
    /// been deleted, or be in another mount namespace.
    pub fn from_file(file: File, path: &Path, search: &DebugSearch) -> Result<Elf, Error> {
        let read = || {
            let opened = Some(file.metadata()?);
            let data = Storage::map(&file)?;
            let data = compression::unpack_file(&data)?.map_or(data, Storage::buffer);
            Ok(Elf { opened, ..Elf::parse(data, path, search)? })
        };
        read().map_err(|problem| Error { path: path.into(), problem })
    }

    /// Reads a whole file into memory, so that nothing changes if it is overwritten.
    pub fn open_copy(path: &Path, search: &DebugSearch) -> Result<Elf, Error> {
        let read = || {
            let mut bytes = Vec::new();
            open_regular(path)?.read_to_end(&mut bytes)?;
            let data = Storage::buffer(bytes);
            let data = compression::unpack_file(&data)?.map_or(data, Storage::buffer);
            Elf::parse(data, path, search)
        };
        read().map_err(|problem| Error { path: path.into(), problem })
    }

    /// An image that has no file, such as the vDSO.
    pub fn from_bytes(bytes: Vec<u8>, name: &str) -> Result<Elf, Error> {
        Elf::parse(Storage::buffer(bytes), Path::new(name), &DebugSearch::default())
            .map_err(|problem| Error { path: name.into(), problem })
    }

    fn parse(data: Bytes, path: &Path, search: &DebugSearch) -> Result<Elf, Problem> {
        let elf = Elf {
            path: path.into(),
            name: path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into(),
            opened: None,
            headers: Headers::parse(&data)?,
            search: search.clone(),
            cache: Cache::default(),
            data,
        };
        Ok(elf.with_section_addresses(|_| None))
    }

    /// The path that it was opened by.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether the file has been overwritten in place since it was opened. What has not yet been read
    /// from it is then lost. A file that was deleted or replaced by another has not changed.
    pub fn has_changed(&self) -> bool {
        let Some(opened) = &self.opened else { return false };
        let identity = |file: &Metadata| (file.dev(), file.ino());
        let version = |file: &Metadata| (file.len(), file.mtime(), file.mtime_nsec());
        let mut files = self.search.views(&self.path).into_iter().flat_map(|path| path.metadata());
        files.any(|now| identity(&now) == identity(opened) && version(&now) != version(opened))
    }

    /// The file as it was when it was opened. `None` for an image that has no file.
    pub fn stamp(&self) -> Option<Stamp> {
        self.opened.as_ref().map(Stamp::of)
    }

    /// The file name, without its folder.
    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    /// The processor that it was built for.
    pub fn architecture(&self) -> Architecture {
        self.headers.architecture
    }

    /// The GNU build id.
    pub fn build_id(&self) -> Option<&[u8]> {
        self.headers.build_id.as_deref()
    }

    /// How a stream describes this file.
    pub fn as_object(&self, id: ObjectId, symbols: Vec<callscope_model::Symbol>) -> Object {
        let path = self.path().to_string_lossy().into();
        Object { id, path, build_id: self.build_id().unwrap_or_default().into(), symbols }
    }

    /// Where a program starts to run.
    pub fn entry(&self) -> FileAddress {
        self.headers.entry
    }

    /// The path of the loader that a dynamic program asks for.
    pub fn interpreter(&self) -> Option<&str> {
        string_at(self.headers.program_header(elf::PT_INTERP)?.data(LE, &*self.data).ok()?, 0)
    }

    /// Whether it has Go's runtime in it.
    pub fn is_go(&self) -> bool {
        let marks = [".go.buildinfo", ".note.go.buildid", ".gopclntab"];
        self.sections().iter().any(|section| marks.contains(&&*section.name))
    }

    /// Whether it has CPython's interpreter in it.
    pub fn is_cpython(&self) -> bool {
        self.symbols_named("_PyEval_EvalFrameDefault").any(|symbol| symbol.is_code())
    }

    /// Whether it can be loaded at any address.
    pub fn is_position_independent(&self) -> bool {
        self.headers.kind == elf::ET_DYN
    }

    /// Whether it is a program, as opposed to a library or a module.
    pub fn is_program(&self) -> bool {
        self.headers.kind == elf::ET_EXEC
            || self.dynamic().value(elf::DT_FLAGS_1).is_some_and(|f| f & elf::DF_1_PIE.0 != 0)
            || (self.interpreter().is_some() && self.soname().is_none())
    }

    /// In the order of the program headers.
    pub fn segments(&self) -> &[Segment] {
        &self.headers.segments
    }

    /// Its addresses, from its first segment to its last.
    pub fn extent(&self) -> Range<FileAddress> {
        let ranges = self.segments().iter().map(|it| it.address..it.address + it.memory_size);
        ranges.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
    }

    /// Its run-time addresses with this load bias.
    pub fn loaded_range(&self, bias: u64) -> Range<u64> {
        let Range { start, end } = self.extent();
        start.0.wrapping_add(bias)..end.0.wrapping_add(bias)
    }

    /// In the order of the section table. Empty if there is none.
    pub fn sections(&self) -> &[SectionHeader] {
        &self.headers.sections
    }

    /// The executable sections, or the executable segments if there is no section table.
    pub fn code_ranges(&self) -> Vec<Range<FileAddress>> {
        if self.sections().is_empty() {
            let code = self.segments().iter().filter(|segment| segment.executable);
            return code.map(|s| s.address..s.address + s.file_size).collect();
        }
        let code = self.sections().iter().filter(|section| section.executable && section.allocated);
        code.map(SectionHeader::range).collect()
    }

    /// The file's contents for an address range. Only a relocatable file's are relocated.
    pub fn bytes_at(&self, address: FileAddress, length: u64) -> Option<&[u8]> {
        self.bytes_from(address)?.get(..length as usize)
    }

    /// The file's contents from an address to the end of its segment.
    pub fn bytes_from(&self, address: FileAddress) -> Option<&[u8]> {
        if self.is_relocatable() {
            let holds =
                |section: &SectionHeader| section.allocated && section.range().contains(&address);
            let index = self.sections().iter().position(holds)?;
            let skipped = address - self.sections()[index].address;
            return self.contents(index).as_ref().ok()?.get(skipped as usize..);
        }
        let (offset, length) = self.in_file(address)?;
        let rest = self.data.get(offset as usize..)?;
        Some(&rest[..rest.len().min(length as usize)])
    }

    /// Where in the file the byte at this address is.
    pub fn file_offset(&self, address: FileAddress) -> Option<u64> {
        Some(self.in_file(address)?.0)
    }

    pub(crate) fn shared_from(&self, address: FileAddress) -> Option<Bytes> {
        let (offset, length) = self.in_file(address)?;
        part(&self.data, offset, length)
    }

    pub(crate) fn word_at(&self, address: FileAddress) -> Option<u64> {
        Some(u64::from_le_bytes(*self.bytes_from(address)?.first_chunk()?))
    }

    /// The file offset of an address, and how many bytes are mapped from there on.
    fn in_file(&self, address: FileAddress) -> Option<(u64, u64)> {
        let within = |start: FileAddress, (offset, size): (u64, u64)| {
            let skipped = address.beyond(start).filter(|skipped| *skipped < size)?;
            Some((offset.checked_add(skipped)?, size - skipped))
        };
        if self.is_relocatable() {
            let mut loaded = self.sections().iter().filter(|section| section.allocated);
            return loaded.find_map(|section| within(section.address, section.file_range()?));
        }
        self.segments().iter().find_map(|s| within(s.address, (s.offset, s.file_size)))
    }

    /// A section's contents, decompressed. `None` if it is absent, has no bytes or is damaged.
    pub fn section(&self, name: &str) -> Option<Section<'_>> {
        let index = self.section_indexes(name).next()?;
        let data = self.contents(index).as_ref().ok()?;
        Some(Section { address: self.sections()[index].address, data })
    }

    /// The contents of every section of this name, for a reader that outlives the borrow.
    pub fn shared_sections(&self, name: &str) -> Result<Vec<Bytes>, Error> {
        let damaged = |why| Error { path: self.path.clone(), problem: Problem::Damaged(why) };
        let contents = |index| self.contents(index).clone().map_err(damaged);
        self.section_indexes(name).map(contents).collect()
    }

    /// Whether there is a section of this name with bytes in the file. Nothing is decompressed.
    pub fn has_section(&self, name: &str) -> bool {
        self.section_indexes(name).next().is_some()
    }

    fn section_indexes(&self, name: &str) -> impl Iterator<Item = usize> {
        let matches = move |section: &SectionHeader| match section.name.strip_prefix(".zdebug") {
            Some(rest) => name.strip_prefix(".debug") == Some(rest),
            None => &*section.name == name,
        };
        let present = self.sections().iter().enumerate().filter(|(_, s)| s.file_range().is_some());
        present.filter(move |(_, section)| matches(section)).map(|(index, _)| index)
    }

    /// A section as it is in the file.
    pub(crate) fn raw_contents(&self, section: &SectionHeader) -> Option<Bytes> {
        let (offset, size) = section.file_range()?;
        part(&self.data, offset, size)
    }

    fn contents(&self, index: usize) -> &Result<Bytes, String> {
        let all = self.cache.contents.get_or_init(|| vec![OnceLock::new(); self.sections().len()]);
        all[index].get_or_init(|| {
            let section = &self.sections()[index];
            let raw = self.raw_contents(section).unwrap_or_else(|| self.data.range(0..0));
            let bytes = if section.raw.sh_flags(LE).contains(elf::SHF_COMPRESSED) {
                compression::unpack_section(&raw).map(Storage::buffer)
            } else if section.name.starts_with(".zdebug") {
                compression::unpack_gnu_section(&raw).map(Storage::buffer)
            } else {
                Ok(raw)
            };
            let bytes = bytes.map_err(|error| format!("{}: {error}", section.name))?;
            Ok(self.relocated(index, bytes))
        })
    }
}

impl fmt::Debug for Elf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Elf").field(&self.path).finish()
    }
}

/// Looks before it opens, because opening a FIFO would block.
fn open_regular(path: &Path) -> Result<File, Problem> {
    if !path.metadata()?.is_file() {
        return Err(Problem::NotAFile);
    }
    Ok(File::open(path)?)
}
