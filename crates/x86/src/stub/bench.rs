//! Runs stubs in this process: to measure what they cost, and to test them.
#![allow(unsafe_code)]

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use callscope_contract::{Block, Geometry, Recipe, Ring, Setting};
use callscope_model::{Address, Bias, Expr, Nanos, Plan, Read, SiteId};
use memmap2::{Mmap, MmapMut};

use super::Stubs;

const GEOMETRY: Geometry = Geometry { ring_bytes: 1 << 18, counters: 0 };
const RET: u8 = 0xc3;

/// A function made of probes, and a ring for the thread that made it.
pub(super) struct Bench {
    pool: MmapMut,
    code: Mmap,
    entry: usize,
}

impl Bench {
    /// The function is `before`, each point's probe, `after` and a return.
    pub fn new(
        points: &[(SiteId, Recipe<'_>)],
        bias: Bias,
        before: &[u8],
        after: &[u8],
    ) -> io::Result<Bench> {
        let pool = MmapMut::map_anon(GEOMETRY.offset_of(2) as usize)?;
        let header = Address(pool.as_ptr() as u64);
        let setting =
            Setting { bias, header, ring_bytes: GEOMETRY.ring_bytes, notes_chunks: false };
        let stubs = Stubs::generate(points, setting).map_err(io::Error::other)?;
        let mut bytes = [&stubs.code, before].concat();
        for point in 0..points.len() {
            stubs.emit_probe(
                callscope_contract::ProbeSlot {
                    point,
                    address: bytes.len() as u64,
                    forbids_system_calls: false,
                },
                Address::ZERO,
                &mut bytes,
            );
        }
        bytes.extend(after);
        bytes.push(RET);
        let mut code = MmapMut::map_anon(bytes.len())?;
        code.copy_from_slice(&bytes);

        let bench = Bench { pool, code: code.make_exec()?, entry: stubs.code.len() };
        let block = bench.ring().block;
        block.magic.store(Block::MAGIC, Relaxed);
        block.drops.store(1, Relaxed);
        set_gs(block.magic.as_ptr() as u64)?;
        Ok(bench)
    }

    pub fn pool(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned and writable, and is reached only in this way.
        unsafe { std::slice::from_raw_parts(self.pool.as_ptr().cast(), self.pool.len() / 8) }
    }

    pub fn ring(&self) -> Ring<'_> {
        GEOMETRY.ring(self.pool(), 1).expect("only slot 0 has no ring")
    }

    /// # Safety
    /// The code around the probes must keep the calling convention, and be safe given `argument`.
    pub unsafe fn call(&self, argument: *mut u64) {
        type Function = extern "sysv64" fn(*mut u64);
        // SAFETY: the function starts here, and probes preserve every register.
        let function: Function = unsafe { std::mem::transmute(self.code[self.entry..].as_ptr()) };
        function(argument);
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        // Nothing uses GS once the code is gone, so a failure does no harm.
        let _ = set_gs(0);
    }
}

fn set_gs(base: u64) -> io::Result<()> {
    const ARCH_SET_GS: i32 = 0x1001;
    // SAFETY: neither Rust nor the C library uses GS.
    match unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_SET_GS, base) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// What an entry and an exit, each with one value, add to a call on this machine.
pub fn call_cost() -> io::Result<Nanos> {
    const ROUNDS: u32 = 5;
    const CALLS: u32 = 200;
    let reading = |expr| Plan { reads: vec![Read::Word(expr)], ..Plan::default() };
    let entry = reading(Expr::Argument(0));
    let exit = reading(Expr::Result(0));
    let recipe = |plan| Recipe { at_boundary: true, ..Recipe::recording(plan) };
    let points = [(SiteId(1), recipe(&entry)), (SiteId(2), recipe(&exit))];
    let bench = Bench::new(&points, Bias(0), &[], &[])?;
    let mut least = Nanos(u64::MAX);
    for _ in 0..ROUNDS {
        bench.ring().block.cursor.store(0, Relaxed);
        let start = Instant::now();
        for _ in 0..CALLS {
            // SAFETY: the function is nothing but probes.
            unsafe { bench.call(std::ptr::null_mut()) };
        }
        least = least.min(Nanos((start.elapsed() / CALLS).as_nanos() as u64));
    }
    Ok(least)
}
