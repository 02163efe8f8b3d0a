//! The `sched_waking` tracepoint.
//!
//! It fires in whatever does the waking, so it is read for the whole system. Events on the target's
//! threads alone got no samples of its wakers on Linux 6.12.

use std::os::unix::fs::MetadataExt;

use callscope_model::{Thread, Waker};

/// The inode of the first pid namespace, whose ids are those in a tracepoint's fields.
const FIRST_PID_NAMESPACE: u64 = 0xefff_fffc;
/// Where `common_flags` is, and its bits for each context.
const FLAGS_AT: usize = 2;
const IN_HARDIRQ_OR_NMI: u8 = 0x08 | 0x40;
const IN_SOFTIRQ: u8 = 0x10;

/// How this kernel's tracepoint is opened and read.
#[derive(Clone, Copy)]
pub struct Waking {
    pub(crate) id: u64,
    /// Where its fields have the id of the thread that is woken.
    woken_at: usize,
}

impl Waking {
    /// Takes the text of its `format` file. An error says why it cannot be used.
    pub fn new(format: &str) -> Result<Waking, &'static str> {
        let namespace = std::fs::metadata("/proc/self/ns/pid");
        if namespace.is_ok_and(|namespace| namespace.ino() != FIRST_PID_NAMESPACE) {
            return Err("the kernel gives them by ids that this pid namespace does not use");
        }
        let number_after = |label: &str| -> Option<u64> {
            let digits = format.split_once(label)?.1.split(|c: char| !c.is_ascii_digit()).next();
            digits?.parse().ok()
        };
        match (number_after("\nID: "), number_after(" pid;\toffset:")) {
            (Some(id), Some(woken_at)) => Ok(Waking { id, woken_at: woken_at as usize }),
            _ => Err("the format of sched_waking is not understood"),
        }
    }

    /// The thread that a sample's fields say was woken, and by what. The waker has no name yet.
    pub(crate) fn read(self, running: Thread, fields: &[u8]) -> Option<(u32, Waker)> {
        let woken = u32::from_le_bytes(*fields.get(self.woken_at..)?.first_chunk()?);
        let flags = *fields.get(FLAGS_AT)?;
        let waker = if flags & IN_HARDIRQ_OR_NMI != 0 {
            Waker::HardIrq
        } else if flags & IN_SOFTIRQ != 0 {
            Waker::SoftIrq
        } else {
            Waker::Thread(running, String::new())
        };
        Some((woken, waker))
    }
}
