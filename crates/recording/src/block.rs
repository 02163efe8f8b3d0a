//! The framing of a file: its signature, and the header in front of each block.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::wire::Version;

const _: () = assert!(cfg!(target_endian = "little"), "headers and words are stored as in memory");

/// The high first byte and the line ending show up a transfer that treated the file as text.
pub const SIGNATURE: [u8; 12] = *b"\x89callscope\r\n";
/// The signature and the version.
pub const PREAMBLE_SIZE: u64 = 16;

/// What every header starts with. A byte for the version follows, as the file's own may be damaged.
pub const MARKER: [u8; 3] = *b"\xf5bl";
pub const HEADER_SIZE: u64 = size_of::<Header>() as u64;
const MAX_PAYLOAD: u32 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Stored twice, some way apart.
    Definitions = 1,
    Events = 2,
    /// The events block that opens a flight recording. What came before it was given up on purpose.
    Prelude = 3,
    /// The last block of a complete file.
    Index = 4,
    /// An events block that does not restate what the one before it did, and so needs that one.
    Continuation = 5,
}

#[derive(Clone, Copy, Debug, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
pub struct Header {
    marker: [u8; 3],
    version: u8,
    kind: u32,
    /// Random, and the same throughout a file. The traced program's data may hold blocks too.
    pub recording: u64,
    /// Of an events block or the index, how many events blocks came before.
    pub number: u32,
    /// How many definitions blocks came before, not counting copies.
    pub definitions: u32,
    pub records_before: u64,
    /// The earliest and the latest time in an events block, in nanoseconds.
    pub first_ns: u64,
    pub last_ns: u64,
    pub records: u32,
    pub length: u32,
    payload_crc: u32,
    header_crc: u32,
}

impl Header {
    /// The header at the start of `bytes`, if it is whole and undamaged.
    pub fn parse(bytes: &[u8]) -> Option<Header> {
        let (header, _) = Header::read_from_prefix(bytes).ok()?;
        let sound = header.marker == MARKER && header.header_crc == header.checksum();
        (sound && header.length <= MAX_PAYLOAD).then_some(header)
    }

    /// Completes a header for this payload.
    pub fn seal(mut self, kind: Kind, payload: &[u8]) -> Header {
        self.marker = MARKER;
        self.version = b'0' + Version::NEWEST as u8;
        self.kind = kind as u32;
        self.length = payload.len() as u32;
        self.payload_crc = crc32fast::hash(payload);
        self.header_crc = self.checksum();
        self
    }

    /// `None` if it is newer than this release.
    pub fn version(&self) -> Option<Version> {
        match self.version {
            b'k' => Some(Version::One),
            b'2' => Some(Version::Two),
            _ => None,
        }
    }

    pub fn kind(&self) -> Option<Kind> {
        let kinds =
            [Kind::Definitions, Kind::Events, Kind::Prelude, Kind::Index, Kind::Continuation];
        kinds.into_iter().find(|kind| *kind as u32 == self.kind)
    }

    pub fn vouches_for(&self, payload: &[u8]) -> bool {
        crc32fast::hash(payload) == self.payload_crc
    }

    /// The bytes of the whole block.
    pub fn size(&self) -> u64 {
        HEADER_SIZE + u64::from(self.length)
    }

    fn checksum(&self) -> u32 {
        crc32fast::hash(&self.as_bytes()[..std::mem::offset_of!(Header, header_crc)])
    }
}

/// A finished block.
#[derive(Clone)]
pub struct Sealed {
    pub header: Header,
    pub payload: Vec<u8>,
}

impl Sealed {
    pub fn new(kind: Kind, header: Header, payload: Vec<u8>) -> Sealed {
        Sealed { header: header.seal(kind, &payload), payload }
    }
}
