//! What `.eh_frame` says about code: where functions lie, and where exceptions land.

use std::ops::Range;

use callscope_model::FileAddress;
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DwEhPe, EhFrame, EhFrameHdr, EndianSlice,
    FrameDescriptionEntry, LittleEndian, Reader, UnwindContext, UnwindSection,
};
use object::read::elf::ProgramHeader;
use object::{LittleEndian as LE, elf};

use crate::{Bytes, Elf};

type Slice<'a> = EndianSlice<'a, LittleEndian>;

/// The unwind table of one file.
pub(crate) struct Frames<'a> {
    section: EhFrame<Slice<'a>>,
    bases: BaseAddresses,
    at_entry: CfaRule<usize>,
}

pub(crate) type Frame<'a> = FrameDescriptionEntry<Slice<'a>>;

/// The code that an entry of the table describes.
pub(crate) fn code_of(frame: &Frame<'_>) -> Range<FileAddress> {
    FileAddress(frame.initial_address())..FileAddress(frame.end_address())
}

impl<'a> Frames<'a> {
    pub fn new(elf: &Elf, address: FileAddress, data: &'a [u8]) -> Frames<'a> {
        let bases = BaseAddresses::default().set_eh_frame(address.0);
        let mut section = EhFrame::new(data, LittleEndian);
        section.set_vendor(elf.unwind_vendor());
        let (register, offset) = elf.abi().frame_at_entry;
        Frames { section, bases, at_entry: CfaRule::RegisterAndOffset { register, offset } }
    }

    /// In the order of the table, up to any damage.
    pub fn entries(&self) -> impl Iterator<Item = Frame<'a>> {
        let mut entries = self.section.entries(&self.bases);
        let mut last_cie = None::<gimli::CommonInformationEntry<Slice<'a>>>;
        std::iter::from_fn(move || entries.next().ok()?).filter_map(move |entry| {
            let CieOrFde::Fde(partial) = entry else { return None };
            let parsed = partial.parse(|section, bases, offset| match &last_cie {
                Some(cie) if cie.offset() == offset.0 => Ok(cie.clone()),
                _ => Ok(last_cie.insert(section.cie_from_offset(bases, offset)?).clone()),
            });
            parsed.ok().filter(|frame| frame.end_address() > frame.initial_address())
        })
    }

    /// Whether the code starts with a frame already built, so that it cannot have been called.
    pub fn is_fragment(&self, frame: &Frame<'a>, context: &mut UnwindContext<usize>) -> bool {
        let start = frame.initial_address();
        let row = frame.unwind_info_for_address(&self.section, &self.bases, context, start);
        row.is_ok_and(|row| *row.cfa() != self.at_entry)
    }
}

impl Elf {
    /// The address and the contents of `.eh_frame`, which is found even without a section table.
    pub fn eh_frame(&self) -> Option<(FileAddress, Bytes)> {
        if let Some(section) = self.section(".eh_frame") {
            let data = self.shared_sections(".eh_frame").ok()?.into_iter().next()?;
            return Some((section.address, data));
        }
        let at = self.headers.program_header(elf::PT_GNU_EH_FRAME)?.p_vaddr(LE);
        let bases = BaseAddresses::default().set_eh_frame_hdr(at);
        let header = EhFrameHdr::new(self.bytes_from(FileAddress(at))?, LittleEndian)
            .parse(&bases, 8)
            .ok()?;
        let address = FileAddress(header.eh_frame_ptr().direct().ok()?);
        Some((address, self.shared_from(address)?))
    }

    /// Where the unwinder can resume code to run a handler or a clean-up. Sorted.
    pub fn landing_pads(&self) -> &[FileAddress] {
        self.cache.landing_pads.get_or_init(|| {
            let Some((address, data)) = self.eh_frame() else { return Vec::new() };
            let mut pads = Vec::new();
            for frame in Frames::new(self, address, &data).entries() {
                if let Some(table) = frame.lsda().map(gimli::Pointer::pointer) {
                    self.read_call_sites(FileAddress(table), code_of(&frame), &mut pads);
                }
            }
            pads.sort_unstable();
            pads.dedup();
            pads
        })
    }

    /// Reads the landing pads of one language-specific data area, up to any damage.
    fn read_call_sites(
        &self,
        table: FileAddress,
        code: Range<FileAddress>,
        pads: &mut Vec<FileAddress>,
    ) -> Option<()> {
        let mut data = Slice::new(self.bytes_from(table)?, LittleEndian);
        let pad_base = match DwEhPe(data.read_u8().ok()?) {
            gimli::DW_EH_PE_omit => code.start,
            encoding if encoding.application() == gimli::DW_EH_PE_pcrel => {
                table + 1 + read_encoded(&mut data, encoding)?
            }
            encoding => FileAddress(read_encoded(&mut data, encoding)?),
        };
        if DwEhPe(data.read_u8().ok()?) != gimli::DW_EH_PE_omit {
            let _type_table = data.read_uleb128().ok()?;
        }
        let encoding = DwEhPe(data.read_u8().ok()?);
        let length = data.read_uleb128().ok()?;
        data.truncate(length as usize).ok()?;
        // Real tables are never shared, so together they have fewer entries than the file has bytes.
        while !data.is_empty() && pads.len() < self.data.len() {
            let [_start, _length, pad] = [(); 3].map(|()| read_encoded(&mut data, encoding));
            let _action = data.read_uleb128().ok()?;
            if pad? != 0 {
                pads.push(pad_base + pad?);
            }
        }
        Some(())
    }
}

fn read_encoded(data: &mut Slice, encoding: DwEhPe) -> Option<u64> {
    let value = match encoding.format() {
        gimli::DW_EH_PE_uleb128 => data.read_uleb128(),
        gimli::DW_EH_PE_sleb128 => data.read_sleb128().map(|value| value as u64),
        gimli::DW_EH_PE_udata2 => data.read_u16().map(u64::from),
        gimli::DW_EH_PE_sdata2 => data.read_i16().map(|value| value as u64),
        gimli::DW_EH_PE_udata4 => data.read_u32().map(u64::from),
        gimli::DW_EH_PE_sdata4 => data.read_i32().map(|value| value as u64),
        _ => data.read_u64(),
    };
    value.ok()
}
