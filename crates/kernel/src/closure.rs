//! What a trigger calls, as far as the kernel's machine code shows it.
//!
//! This is for kernels without multi links, where probing everything would take too long.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use iced_x86::{Decoder, DecoderOptions, FlowControl};
use rustc_hash::FxHashSet;

use crate::Error;
use crate::image::Image;
use crate::select::Found;

/// No function is longer, though the gap to the next symbol may be.
const LONGEST_FUNCTION: u64 = 64 * 1024;

/// The running kernel's code.
pub struct Text<'a> {
    kcore: File,
    /// Each segment's address, size and file offset.
    segments: Vec<[u64; 3]>,
    images: &'a [Arc<Image>],
}

/// Where one function's calls and outgoing jumps lead.
#[derive(Default)]
struct Calls<'a> {
    direct: Vec<Found<'a>>,
    any_indirect: bool,
}

impl<'a> Text<'a> {
    pub fn open(root: &Path, images: &'a [Arc<Image>]) -> Result<Text<'a>, Error> {
        let path = root.join("proc/kcore");
        let failed = |error| Error::reading(&path, &error, "name the functions to probe");
        let kcore = File::open(&path).map_err(failed)?;
        // The file is a view of live memory, which cannot be mapped as an ELF reader would like.
        let mut head = vec![0; 4096];
        kcore.read_exact_at(&mut head, 0).map_err(failed)?;
        let words: Vec<u64> =
            head.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect();
        let (first, count) = (words[4] as usize / 8, words[7] as u16 as usize);
        let headers = words.get(first..).unwrap_or_default().as_chunks().0.iter().take(count);
        let segments = headers.map(|&[_, offset, address, _, size, _, _]| [address, size, offset]);
        Ok(Text { kcore, segments: segments.collect(), images })
    }

    /// The `most` functions nearest to `roots` by direct calls, of those that `accept` takes, and
    /// whether that is all of them.
    pub fn reached(
        &self,
        roots: &[Found<'a>],
        most: usize,
        accept: impl Fn(&Found<'a>) -> bool,
    ) -> (Vec<Found<'a>>, bool) {
        let mut seen: FxHashSet<u64> = roots.iter().map(Found::address).collect();
        let mut queue: VecDeque<_> = roots.iter().copied().collect();
        let mut reached = Vec::new();
        while let Some(caller) = queue.pop_front() {
            for callee in self.calls(&caller).direct {
                if seen.insert(callee.address()) && accept(&callee) {
                    if reached.len() == most {
                        return (reached, false);
                    }
                    reached.push(callee);
                    queue.push_back(callee);
                }
            }
        }
        (reached, true)
    }

    /// The direct callees of `callers` that call through a pointer, and so may lead back to them,
    /// as `generic_perform_write` leads back to a file system.
    pub fn bridges(&self, callers: &[Found<'a>]) -> Vec<Found<'a>> {
        let mut seen: FxHashSet<u64> = callers.iter().map(Found::address).collect();
        let callees = callers.iter().flat_map(|caller| self.calls(caller).direct);
        let callees = callees.filter(|callee| seen.insert(callee.address()));
        callees.filter(|callee| self.calls(callee).any_indirect).collect()
    }

    fn calls(&self, function: &Found<'_>) -> Calls<'a> {
        let range = &function.code.range;
        let mut calls = Calls::default();
        let bytes = self.read(range.start, LONGEST_FUNCTION.min(range.end - range.start));
        for instruction in Decoder::with_ip(64, &bytes, range.start, DecoderOptions::NONE) {
            let target = instruction.near_branch_target();
            match instruction.flow_control() {
                FlowControl::IndirectCall | FlowControl::IndirectBranch => {
                    calls.any_indirect = true
                }
                _ if target == 0 || range.contains(&target) => {}
                _ => match Found::at(self.images, target) {
                    Some(thunk)
                        if thunk.name().contains("indirect_") && thunk.name().contains("thunk") =>
                    {
                        calls.any_indirect = true;
                    }
                    callee => calls.direct.extend(callee.filter(|callee| !callee.code.is_cold())),
                },
            }
        }
        calls
    }

    /// Empty if the memory cannot be read.
    fn read(&self, address: u64, length: u64) -> Vec<u8> {
        let offset = self.segments.iter().find_map(|[start, size, offset]| {
            offset.checked_add(address.checked_sub(*start).filter(|within| within < size)?)
        });
        let mut bytes = vec![0; length as usize];
        let read = offset.and_then(|offset| self.kcore.read_exact_at(&mut bytes, offset).ok());
        read.map(|()| bytes).unwrap_or_default()
    }
}
