//! Lays finished blocks out as a file.

use std::collections::VecDeque;
use std::io::{self, BufWriter, Write};

use zerocopy::IntoBytes;

use crate::block::{Header, Kind, PREAMBLE_SIZE, SIGNATURE, Sealed};
use crate::index;
use crate::wire::Version;

/// How far a copy of definitions follows the original, so that one stretch of damage misses one.
const COPY_DISTANCE: u64 = 64 << 10;

pub struct Output<W: Write> {
    file: BufWriter<W>,
    offset: u64,
    headers: Vec<Header>,
    /// Definitions that have been written once, and the offset at which their copy is due.
    copies: VecDeque<(u64, Sealed)>,
}

impl<W: Write> Output<W> {
    pub fn new(file: W) -> io::Result<Output<W>> {
        let mut file = BufWriter::new(file);
        file.write_all(&SIGNATURE)?;
        file.write_all(&(Version::NEWEST as u32).to_le_bytes())?;
        Ok(Output { file, offset: PREAMBLE_SIZE, headers: Vec::new(), copies: VecDeque::new() })
    }

    pub fn push(&mut self, block: &Sealed) -> io::Result<()> {
        self.write(block)?;
        if block.header.kind() == Some(Kind::Definitions) {
            self.copies.push_back((self.offset + COPY_DISTANCE, block.clone()));
        } else {
            self.write_copies(self.offset)?;
        }
        self.file.flush()
    }

    /// Ends the file. `totals` counts the blocks and records of the whole recording.
    pub fn finish(mut self, totals: Header) -> io::Result<()> {
        self.write_copies(u64::MAX)?;
        let payload = index::payload(&self.headers, self.offset);
        self.write(&Sealed::new(Kind::Index, totals, payload))?;
        self.file.flush()
    }

    fn write_copies(&mut self, due_by: u64) -> io::Result<()> {
        while let Some((_, copy)) = self.copies.pop_front_if(|(due, _)| *due <= due_by) {
            self.write(&copy)?;
        }
        Ok(())
    }

    fn write(&mut self, block: &Sealed) -> io::Result<()> {
        self.file.write_all(block.header.as_bytes())?;
        self.file.write_all(&block.payload)?;
        self.offset += block.header.size();
        if self.headers.len() <= index::MAX_ENTRIES {
            self.headers.push(block.header);
        }
        Ok(())
    }
}
