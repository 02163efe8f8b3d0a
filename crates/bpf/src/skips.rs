//! Reads how often the kernel has skipped the program of a single kprobe. See `skipped.h`.

use std::num::Wrapping;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;
use std::{io, thread};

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
    pub fn read(loaded: &Loaded, links: &[OwnedFd]) -> io::Result<Skips> {
        let mut total = Wrapping(0);
        for link in links {
            for cpu in 0..sys::cpus() as u64 {
                total += on_cpu(loaded, link, cpu)?;
            }
        }
        Ok(Skips(total))
    }

    pub fn since(self, earlier: Skips) -> u64 {
        // Part of the count starts again when a probe's module is loaded again.
        let growth = (self.0 - earlier.0).0.cast_signed().max(0);
        (growth.cast_unsigned() / SKIPS_UNIT).into()
    }
}

fn on_cpu(loaded: &Loaded, link: &OwnedFd, cpu: u64) -> io::Result<u32> {
    let program = loaded.program(Program::KprobeSkips);
    let argument = link.as_raw_fd() as u64 | cpu << 32;
    let mut reading = 0;
    for _ in 0..TRIES {
        reading = sys::run(program, argument)?;
        if reading & SKIPS_SETTLED != 0 {
            break;
        }
        thread::sleep(PAUSE);
    }
    Ok(reading & !SKIPS_SETTLED)
}
