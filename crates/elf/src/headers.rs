//! The file header, the program headers and the section headers.

use std::ops::Range;

use callscope_model::{Architecture, FileAddress};
use object::read::elf::{FileHeader, NoteIterator, ProgramHeader, SectionHeader as _};
use object::{LittleEndian as LE, elf};

use crate::Problem;

type Header = elf::FileHeader64<LE>;

/// Longer section names are cut, so that the table is never much larger than the file.
const MAX_NAME: usize = 256;

/// A part of the file that the loader maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// Where it starts in memory.
    pub address: FileAddress,
    /// Where it starts in the file.
    pub offset: u64,
    /// How many of its bytes come from the file. The rest are zero.
    pub file_size: u64,
    /// Its size in memory.
    pub memory_size: u64,
    /// It holds code.
    pub executable: bool,
}

/// An entry of the section table.
#[derive(Clone, Debug)]
pub struct SectionHeader {
    /// Such as `.text`.
    pub name: Box<str>,
    /// Zero for a section that is not loaded.
    pub address: FileAddress,
    /// In bytes, before any decompression.
    pub size: u64,
    /// It holds code.
    pub executable: bool,
    /// It takes up memory when the object is loaded.
    pub allocated: bool,
    pub(crate) raw: elf::SectionHeader64<LE>,
}

impl SectionHeader {
    /// Its addresses.
    pub fn range(&self) -> Range<FileAddress> {
        self.address..self.address.saturating_add(self.size)
    }

    /// Whether it holds the linker's stubs for calls to other objects.
    pub fn is_plt(&self) -> bool {
        self.name.starts_with(".plt") || &*self.name == ".iplt"
    }

    pub(crate) fn kind(&self) -> elf::SectionType {
        self.raw.sh_type(LE)
    }

    /// The offset and size of its bytes. In a debug file, most sections have none.
    pub(crate) fn file_range(&self) -> Option<(u64, u64)> {
        if self.kind() == elf::SHT_NULL { None } else { self.raw.file_range(LE) }
    }
}

pub(crate) struct Headers {
    pub architecture: Architecture,
    pub kind: elf::FileType,
    pub entry: FileAddress,
    pub program: Vec<elf::ProgramHeader64<LE>>,
    pub segments: Vec<Segment>,
    pub sections: Vec<SectionHeader>,
    pub build_id: Option<Box<[u8]>>,
}

impl Headers {
    pub fn parse(data: &[u8]) -> Result<Headers, Problem> {
        let header = file_header(data)?;
        let program = header.program_headers(LE, data)?.to_vec();
        let loads = program.iter().filter(|header| header.p_type(LE) == elf::PT_LOAD);
        let mut headers = Headers {
            architecture: match header.e_machine(LE) {
                elf::EM_X86_64 => Architecture::X86_64,
                elf::EM_AARCH64 => Architecture::Arm64,
                _ => return Err(Problem::OtherMachine),
            },
            kind: header.e_type(LE),
            entry: FileAddress(header.e_entry(LE)),
            segments: loads.map(segment).collect(),
            sections: sections(header, data)?,
            build_id: None,
            program,
        };
        headers.check_extent(data.len() as u64)?;
        headers.build_id = headers.find_build_id(data).map(Box::from);
        Ok(headers)
    }

    pub fn program_header(&self, kind: elf::ProgramType) -> Option<&elf::ProgramHeader64<LE>> {
        self.program.iter().find(|header| header.p_type(LE) == kind)
    }

    /// A debug file may keep the segments of the file it came from, so sections are the better test.
    fn check_extent(&self, length: u64) -> Result<(), Problem> {
        let fits = |(offset, size): (u64, u64)| size == 0 || offset.saturating_add(size) <= length;
        let whole = if self.sections.is_empty() {
            self.segments.iter().all(|segment| fits((segment.offset, segment.file_size)))
        } else {
            self.sections.iter().filter_map(SectionHeader::file_range).all(fits)
        };
        if !whole {
            return Err(Problem::Damaged("it is shorter than its headers say".into()));
        }
        if self.segments.iter().any(|s| s.address.checked_add(s.memory_size).is_none()) {
            return Err(Problem::Damaged("a segment lies outside the address space".into()));
        }
        Ok(())
    }

    fn find_build_id<'a>(&self, data: &'a [u8]) -> Option<&'a [u8]> {
        let in_sections = self.sections.iter().map(|section| section.raw.notes(LE, data));
        let in_segments = self.program.iter().map(|segment| segment.notes(LE, data));
        let find = |mut notes: NoteIterator<'a, Header>| {
            std::iter::from_fn(|| notes.next().ok()?).find(|note| {
                note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID
            })
        };
        let note = in_sections.chain(in_segments).flatten().flatten().find_map(find)?;
        Some(note.desc()).filter(|id| (2..=64).contains(&id.len()))
    }
}

fn file_header(data: &[u8]) -> Result<&Header, Problem> {
    match data.strip_prefix(&elf::ELFMAG).ok_or(Problem::NotElf)? {
        [1, ..] => return Err(Problem::ThirtyTwoBit),
        [_, 2, ..] => return Err(Problem::OtherMachine),
        _ => {}
    }
    Ok(Header::parse(data)?)
}

fn segment(header: &elf::ProgramHeader64<LE>) -> Segment {
    Segment {
        address: FileAddress(header.p_vaddr(LE)),
        offset: header.p_offset(LE),
        file_size: header.p_filesz(LE).min(header.p_memsz(LE)),
        memory_size: header.p_memsz(LE),
        executable: header.p_flags(LE).contains(elf::PF_X),
    }
}

fn sections(header: &Header, data: &[u8]) -> Result<Vec<SectionHeader>, Problem> {
    let table = header.sections(LE, data)?;
    let section = |raw: &elf::SectionHeader64<LE>| {
        let name = table.section_name(LE, raw).unwrap_or_default();
        SectionHeader {
            name: String::from_utf8_lossy(&name[..name.len().min(MAX_NAME)]).into(),
            address: FileAddress(raw.sh_addr(LE)),
            size: raw.sh_size(LE),
            executable: raw.sh_flags(LE).contains(elf::SHF_EXECINSTR),
            allocated: raw.sh_flags(LE).contains(elf::SHF_ALLOC),
            raw: *raw,
        }
    };
    Ok(table.iter().map(section).collect())
}
