//! The running kernel's memory.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// `/proc/kcore` is an ELF file, but one of live memory that cannot be mapped as an ELF reader would.
pub struct Kcore {
    file: File,
    /// Each segment's address, size and file offset.
    segments: Vec<[u64; 3]>,
}

impl Kcore {
    pub fn open(path: &Path) -> io::Result<Kcore> {
        let file = File::open(path)?;
        let mut head = [0; 4096];
        file.read_exact_at(&mut head, 0)?;
        let words: Vec<u64> =
            head.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
        let table_offset = words[4] as usize;
        let count = words[7] as u16 as usize;
        let headers = words.get(table_offset / 8..).unwrap_or_default().as_chunks().0.iter();
        let segment = |&[_, offset, address, _, size, _, _]: &[u64; 7]| [address, size, offset];
        Ok(Kcore { file, segments: headers.take(count).map(segment).collect() })
    }

    pub fn read(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let offset = self.segments.iter().find_map(|[start, size, offset]| {
            offset.checked_add(range.start.checked_sub(*start).filter(|within| within < size)?)
        });
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.file.read_exact_at(&mut bytes, offset.ok_or(io::ErrorKind::InvalidInput)?)?;
        Ok(bytes)
    }
}
