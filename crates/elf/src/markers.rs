//! USDT markers, which `sys/sdt.h` describes in the notes of `.note.stapsdt`.

use callscope_model::FileAddress;
use object::read::elf::NoteIterator;
use object::{LittleEndian as LE, elf};

use crate::Elf;

const OWNER: &[u8] = b"stapsdt";
const NOTE_TYPE: u32 = 3;

/// One site of a marker. A name may have several.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Marker {
    /// `PROVIDER:NAME`.
    pub name: String,
    /// Its `nop`.
    pub address: FileAddress,
    /// A 16-bit counter. The program skips the site while that is zero.
    pub semaphore: Option<FileAddress>,
    /// Each argument as `SIZE@OPERAND`, in the assembler's syntax and with spaces between.
    pub arguments: String,
}

impl Elf {
    /// The markers, in the order of their notes.
    pub fn markers(&self) -> Vec<Marker> {
        let Some(section) = self.section(".note.stapsdt") else { return Vec::new() };
        let Ok(mut notes) = NoteIterator::<elf::FileHeader64<LE>>::new(LE, 4, section.data) else {
            return Vec::new();
        };
        let base = self.sections().iter().find(|it| &*it.name == ".stapsdt.base");
        let code = self.code_ranges();
        let mut markers = Vec::new();
        while let Ok(Some(note)) = notes.next() {
            if note.name() == OWNER && note.n_type(LE).0 == NOTE_TYPE {
                markers.extend(parse(note.desc(), base.map(|base| base.address)));
            }
        }
        // The linker leaves the notes of functions that it has dropped.
        markers.retain(|marker| code.iter().any(|range| range.contains(&marker.address)));
        markers
    }
}

/// A note says where `.stapsdt.base` was at link time. If a tool has moved that since, it has moved
/// everything else as far.
fn parse(note: &[u8], base: Option<FileAddress>) -> Option<Marker> {
    let (site, rest) = note.split_first_chunk()?;
    let (linked_base, rest) = rest.split_first_chunk()?;
    let (semaphore, rest) = rest.split_first_chunk()?;
    let moved_by = base.map_or(0, |base| base.0.wrapping_sub(u64::from_le_bytes(*linked_base)));
    let moved = |bytes: &[u8; 8]| FileAddress(u64::from_le_bytes(*bytes).wrapping_add(moved_by));

    let mut strings = rest.split(|byte| *byte == 0).map(String::from_utf8_lossy);
    let provider = strings.next()?;
    let name = strings.next()?;
    Some(Marker {
        name: format!("{provider}:{name}"),
        address: moved(site),
        semaphore: (*semaphore != [0; 8]).then(|| moved(semaphore)),
        arguments: strings.next()?.into_owned(),
    })
}
