//! Reads how often the kernel has skipped the program of a single kprobe. See `skipped.h`.

use std::num::Wrapping;
use std::os::fd::{AsRawFd, OwnedFd};
use std::thread;
use std::time::Duration;

use crate::abi::{SKIPS_SETTLED, SKIPS_UNIT};
use crate::load::{Loaded, Program};
use crate::sys;

/// How long to wait for a CPU to be outside the probe. A reading taken inside can be off by a hit.
const TRIES: usize = 1000;
const PAUSE: Duration = Duration::from_micros(50);

/// A counter that starts anywhere, and wraps.
#[derive(Clone, Copy)]
pub struct Skips(Wrapping<u32>);

impl Skips {
    pub fn read(loaded: &Loaded, links: &[OwnedFd]) -> Skips {
        let cpus = sys::cpus() as u64;
        let each =
            links.iter().flat_map(|link| (0..cpus).map(move |cpu| on_cpu(loaded, link, cpu)));
        Skips(each.map(Wrapping).sum())
    }

    pub fn since(self, earlier: Skips) -> u64 {
        ((self.0 - earlier.0).0 / SKIPS_UNIT).into()
    }
}

fn on_cpu(loaded: &Loaded, link: &OwnedFd, cpu: u64) -> u32 {
    let (program, argument) = (loaded.program(Program::KprobeSkips), link.as_raw_fd() as u64);
    let mut reading = 0;
    for _ in 0..TRIES {
        reading = sys::run(program, argument | cpu << 32).unwrap_or(SKIPS_SETTLED);
        if reading & SKIPS_SETTLED != 0 {
            break;
        }
        thread::sleep(PAUSE);
    }
    reading & !SKIPS_SETTLED
}
