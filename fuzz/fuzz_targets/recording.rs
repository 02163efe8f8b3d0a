//! The recording reader, the tree builder and a printer, on any file.

#![no_main]

use std::io::{self, Write};

use callscope_recording::Reader;
use callscope_report::{Format, Style, printer};
use callscope_tree::{Builder, Filter};

/// Offsets and sizes from `docs/recording-format.md`.
const PREAMBLE_SIZE: usize = 16;
const HEADER_SIZE: usize = 64;
const LENGTH: usize = 52;
const PAYLOAD_CHECKSUM: usize = 56;
const HEADER_CHECKSUM: usize = 60;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut bytes = bytes.to_vec();
    mend_checksums(&mut bytes);
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&bytes).unwrap();

    let Ok(reader) = Reader::open(file.path()) else { return };
    let sink = printer(Format::Tree, Box::new(io::sink()), Style::default());
    let mut builder = Builder::new(sink, Filter::default());
    if reader.replay(&mut builder).is_ok() {
        builder.finish().unwrap();
    }
});

/// Without this, nearly every change would stop at a checksum.
fn mend_checksums(file: &mut [u8]) {
    let mut rest = file.get_mut(PREAMBLE_SIZE..).unwrap_or_default();
    while let Some((header, after)) = rest.split_first_chunk_mut::<HEADER_SIZE>() {
        let length = u32::from_le_bytes(header[LENGTH..PAYLOAD_CHECKSUM].try_into().unwrap());
        let Some((payload, after)) = after.split_at_mut_checked(length as usize) else { return };
        let checksum = crc32fast::hash(payload);
        header[PAYLOAD_CHECKSUM..HEADER_CHECKSUM].copy_from_slice(&checksum.to_le_bytes());
        let checksum = crc32fast::hash(&header[..HEADER_CHECKSUM]);
        header[HEADER_CHECKSUM..].copy_from_slice(&checksum.to_le_bytes());
        rest = after;
    }
}
