//! Runs stubs in this process: to measure what they cost, and to test them.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use callscope_arch::x86_64;
use callscope_keeper::Pool;
use callscope_keeper::layout::block;
use callscope_model::{Capture, Expr, FileAddress, Layout, Plan, Read, Role, Site, SiteId, Space};
use callscope_sites::Point;
use rustix::fs::MemfdFlags;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use crate::stub::{Setting, Stubs};

const RING_BYTES: u64 = 1 << 18;
const ARCH_SET_GS: i32 = 0x1001;
const RET: u8 = 0xc3;

/// A function made of probes, and a ring for the thread that made it.
struct Bench {
    pool: Pool,
    code: *mut std::ffi::c_void,
    length: usize,
    entry: usize,
}

impl Bench {
    /// The function is `before`, each point's probe, `after` and a return.
    fn new(points: &[Point], bias: u64, before: &[u8], after: &[u8]) -> io::Result<Bench> {
        let file = File::from(rustix::fs::memfd_create("callscope", MemfdFlags::CLOEXEC)?);
        file.set_len(Pool::offset_of(RING_BYTES, 1))?;
        let pool = Pool::map(file, RING_BYTES, 1)?;
        let own = pool.block(0);
        own.set(block::MAGIC, block::MAGIC_WORD);
        own.set(block::DROPS, 1);

        let setting = Setting {
            bias,
            header: pool.header(0).as_ptr() as u64,
            ring_bytes: RING_BYTES,
            gated: false,
        };
        let stubs = Stubs::generate(points, setting).map_err(io::Error::other)?;
        let (mut bytes, entry) = ([&stubs.code, before].concat(), stubs.code.len());
        (0..points.len())
            .for_each(|point| stubs.emit_probe(point, bytes.len() as u64, 0, &mut bytes));
        bytes.extend(after.iter().chain(&[RET]));
        // SAFETY: the mapping is new and as long as the bytes. Neither Rust nor the C library uses
        // GS, so this thread's may point at the block, which only these stubs then touch.
        unsafe {
            let access = ProtFlags::READ | ProtFlags::WRITE;
            let code =
                mm::mmap_anonymous(std::ptr::null_mut(), bytes.len(), access, MapFlags::PRIVATE)?;
            let bench = Bench { pool, code, length: bytes.len(), entry };
            code.copy_from(bytes.as_ptr().cast(), bytes.len());
            mm::mprotect(code, bytes.len(), MprotectFlags::READ | MprotectFlags::EXEC)?;
            if libc::syscall(
                libc::SYS_arch_prctl,
                ARCH_SET_GS,
                bench.pool.block(0).word(0).as_ptr(),
            ) != 0
            {
                return Err(io::Error::last_os_error());
            }
            Ok(bench)
        }
    }

    /// # Safety
    /// The code around the probes must keep the calling convention, and be safe given `argument`.
    unsafe fn call(&self, argument: *mut u64) {
        // SAFETY: the function starts here, and probes preserve every register.
        unsafe {
            std::mem::transmute::<*mut u8, extern "sysv64" fn(*mut u64)>(
                self.code.cast::<u8>().add(self.entry),
            )(argument)
        }
    }
}

impl Drop for Bench {
    fn drop(&mut self) {
        // SAFETY: nothing runs the code any more, and so nothing uses GS.
        unsafe {
            libc::syscall(libc::SYS_arch_prctl, ARCH_SET_GS, 0);
            let _ = mm::munmap(self.code, self.length);
        }
    }
}

fn point(id: u32, role: Role, plan: Plan, at_boundary: bool) -> Point {
    let capture = Arc::new(Capture { plan, ..Capture::default() });
    let site = Site {
        id: SiteId(id),
        role,
        space: Space::User,
        function: None,
        trigger: false,
        capture,
        layout: Layout::default(),
    };
    Point {
        address: FileAddress::ZERO,
        site: Arc::new(site),
        at_boundary,
        as_callee: false,
        only_if_awaited: false,
    }
}

/// What an entry and an exit, each with one value, add to a call on this machine.
pub fn call_cost_ns() -> io::Result<u32> {
    const CALLS: u32 = 200;
    let reading =
        |register| Plan { reads: vec![Read::Word(Expr::Reg(register))], ..Plan::default() };
    let points = [
        point(1, Role::Entry, reading(x86_64::RDI), true),
        point(2, Role::Return, reading(x86_64::RAX), true),
    ];
    let bench = Bench::new(&points, 0, &[], &[])?;
    let round = |_| {
        bench.pool.block(0).word(block::HEAD).store(0, Relaxed);
        let start = Instant::now();
        // SAFETY: the function is nothing but probes.
        (0..CALLS).for_each(|_| unsafe { bench.call(std::ptr::null_mut()) });
        (start.elapsed() / CALLS).as_nanos() as u32
    };
    Ok((0..5).map(round).min().unwrap_or(0))
}

#[cfg(test)]
mod tests;
