//! Decompression with a bound on the output: whole files, and single sections.

use std::io::{self, Read};

use object::LittleEndian as LE;
use object::elf::{CompressionHeader64, ELFCOMPRESS_ZLIB, ELFCOMPRESS_ZSTD};

/// Deflate cannot do better than 1032 to 1, and real files come nowhere near that.
const MAX_RATIO: usize = 1032;
const MAX_SIZE: usize = 4 << 30;

#[derive(Clone, Copy)]
enum Format {
    Gzip,
    Xz,
    Zlib,
    Zstd,
}

/// The contents of an xz, zstd or gzip file, or `None` if it is none of those.
pub(crate) fn unpack_file(data: &[u8]) -> io::Result<Option<Vec<u8>>> {
    let format = match data {
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Format::Xz,
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Format::Zstd,
        [0x1f, 0x8b, ..] => Format::Gzip,
        _ => return Ok(None),
    };
    unpack(format, data).map(Some)
}

/// The contents of an `SHF_COMPRESSED` section.
pub(crate) fn unpack_section(data: &[u8]) -> io::Result<Vec<u8>> {
    let (header, data) = object::from_bytes::<CompressionHeader64<LE>>(data)
        .map_err(|()| io::Error::other("a compressed section has no header"))?;
    match header.ch_type.get(LE) {
        ELFCOMPRESS_ZLIB => unpack(Format::Zlib, data),
        ELFCOMPRESS_ZSTD => unpack(Format::Zstd, data),
        _ => Err(io::Error::other("a section is compressed in an unknown way")),
    }
}

/// The contents of a `.zdebug_*` section: `ZLIB` and a size come before the stream.
pub(crate) fn unpack_gnu_section(data: &[u8]) -> io::Result<Vec<u8>> {
    unpack(Format::Zlib, data.get(12..).unwrap_or_default())
}

fn unpack(format: Format, data: &[u8]) -> io::Result<Vec<u8>> {
    let limit = data.len().saturating_mul(MAX_RATIO).min(MAX_SIZE);
    let mut output = Bounded { bytes: Vec::new(), limit };
    let result = match format {
        Format::Gzip => output.fill(flate2::bufread::GzDecoder::new(data)),
        Format::Zlib => output.fill(flate2::bufread::ZlibDecoder::new(data)),
        Format::Xz => output.fill(lzma_rust2::XzReader::new(data, true)),
        Format::Zstd => output.fill_from_zstd_frames(data),
    };
    result.map_err(|error| io::Error::other(format!("cannot decompress: {error}")))?;
    Ok(output.bytes)
}

struct Bounded {
    bytes: Vec<u8>,
    limit: usize,
}

impl Bounded {
    fn fill(&mut self, reader: impl Read) -> io::Result<()> {
        let room = self.limit - self.bytes.len();
        if reader.take(room as u64 + 1).read_to_end(&mut self.bytes)? > room {
            return Err(io::Error::other("the contents are implausibly large"));
        }
        Ok(())
    }

    /// Linkers compress a section in parallel, as several frames.
    fn fill_from_zstd_frames(&mut self, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            let frame = ruzstd::decoding::StreamingDecoder::new(&mut data);
            self.fill(frame.map_err(io::Error::other)?)?;
        }
        Ok(())
    }
}
