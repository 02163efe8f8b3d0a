//! Finding the processes whose patches are out of date, and what they have mapped.

use std::io;

use callscope_keeper::protocol::SpaceId;
use callscope_model::Refusal;
use callscope_sys::procfs::{self, Mapping};

use crate::misses;
use crate::space::{Demands, Space, Stage};
use crate::threads::Threads;
use callscope_mapped::{Files, MappedObject};

/// The objects of a process that is waiting for its patches.
pub struct Scan {
    /// Those that can be patched now.
    pub objects: Vec<MappedObject>,
    /// Those that are mapped, but will be patched only after the loader.
    pub coming: Vec<MappedObject>,
    /// False while only the loader is there to be patched.
    pub is_complete: bool,
    pub(crate) space: SpaceId,
    pub(crate) mappings: Vec<Mapping>,
    pub(crate) demands: Demands,
    pub(crate) refusals: Vec<Refusal>,
}

impl Scan {
    pub(crate) fn of(id: SpaceId, space: &Space, threads: &Threads, files: &mut Files) -> Scan {
        let waiting = threads.in_space(id).filter(|traced| traced.awaited != 0);
        let mut scan = Scan {
            objects: space.objects().cloned().collect(),
            coming: Vec::new(),
            is_complete: true,
            space: id,
            mappings: Vec::new(),
            demands: waiting.map(|traced| (traced.id().tid, traced.awaited)).collect(),
            refusals: Vec::new(),
        };
        match read_mappings(threads.in_space(id).map(|traced| traced.id().tid)) {
            Ok(Some((tid, mappings))) => {
                scan.objects = files.objects_in(tid, &mappings, &scan.objects, &mut scan.refusals);
                scan.mappings = mappings;
                if space.stage == Stage::Exec {
                    scan.keep_only_loader(tid);
                }
            }
            // It has just exited.
            Ok(None) => {}
            Err(_) => scan.refusals.push(misses::unreadable(space)),
        }
        scan
    }

    /// The program is still to be relocated, if there is a loader to say when that is done.
    fn keep_only_loader(&mut self, tid: u32) {
        // It is zero if the loader is itself what was executed.
        let base = procfs::auxiliary(tid, libc::AT_BASE);
        let is_loader = |object: &MappedObject| {
            (base == Some(object.bias) || base == Some(0))
                && !object.is_program
                && object.elf.symbols_named("_dl_debug_state").next().is_some()
        };
        if self.objects.iter().any(is_loader) {
            self.is_complete = false;
            self.coming = self.objects.extract_if(.., |object| !is_loader(object)).collect();
        }
    }
}

/// The mappings, through the first of these threads that has any: a main thread that has exited
/// before the others has none. Fails only if they may not be read.
fn read_mappings(tids: impl Iterator<Item = u32>) -> io::Result<Option<(u32, Vec<Mapping>)>> {
    for tid in tids {
        match procfs::mappings(tid) {
            Ok(mappings) if !mappings.is_empty() => return Ok(Some((tid, mappings))),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
            Ok(_) | Err(_) => {}
        }
    }
    Ok(None)
}
