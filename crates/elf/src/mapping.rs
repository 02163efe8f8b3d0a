//! Mapped files that cannot kill the process when they are shortened.
//!
//! Reading a page past the end of a mapped file raises `SIGBUS`, and `cp` shortens the file that it
//! overwrites. A handler maps zeros over such a page, which every reader takes for damage.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{io, mem, ptr};

use memmap2::Mmap;

/// A whole file, mapped read-only.
pub(crate) struct Mapping {
    bytes: Mmap,
    slot: &'static Slot,
}

/// The addresses of one mapping, where the signal handler can read them without a lock. Slots form
/// a list, and are reused but never freed.
#[derive(Default)]
struct Slot {
    start: AtomicUsize,
    /// Zero while the slot is free.
    length: AtomicUsize,
    next: OnceLock<&'static Slot>,
}

/// What it takes to hand out a slot.
struct Slots {
    free: Vec<&'static Slot>,
    last: &'static Slot,
}

/// The head of the list. It holds no mapping.
static FIRST: Slot =
    Slot { start: AtomicUsize::new(0), length: AtomicUsize::new(0), next: OnceLock::new() };
static SLOTS: Mutex<Slots> = Mutex::new(Slots { free: Vec::new(), last: &FIRST });
/// The size of a page, and the action that `SIGBUS` had before.
static INSTALLED: OnceLock<(usize, libc::sigaction)> = OnceLock::new();

impl Mapping {
    pub fn new(file: &File) -> io::Result<Mapping> {
        INSTALLED.get_or_init(install_handler);
        // SAFETY: the mapping is read-only. Another process can still rewrite the file, so nothing
        // that safety rests on is kept in it: `Name` refers only to copies.
        let bytes = unsafe { Mmap::map(file) }?;
        let slot = take_slot();
        slot.start.store(bytes.as_ptr().addr(), Ordering::SeqCst);
        slot.length.store(bytes.len(), Ordering::SeqCst);
        Ok(Mapping { bytes, slot })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.slot.length.store(0, Ordering::SeqCst);
        SLOTS.lock().unwrap_or_else(PoisonError::into_inner).free.push(self.slot);
    }
}

fn take_slot() -> &'static Slot {
    let mut slots = SLOTS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(free) = slots.free.pop() {
        return free;
    }
    let last: &'static Slot = slots.last;
    slots.last = last.next.get_or_init(|| Box::leak(Box::default()));
    slots.last
}

fn is_mapped_file(address: usize) -> bool {
    let mut slots = std::iter::successors(Some(&FIRST), |slot| slot.next.get().copied());
    slots.any(|slot| {
        let length = slot.length.load(Ordering::SeqCst);
        address.wrapping_sub(slot.start.load(Ordering::SeqCst)) < length
    })
}

fn install_handler() -> (usize, libc::sigaction) {
    // SAFETY: zero is a valid `sigaction`, both pointers are to live ones, and the handler has the
    // signature that `SA_SIGINFO` asks for. Neither call can fail with these arguments.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        let mut previous: libc::sigaction = mem::zeroed();
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        (libc::sysconf(libc::_SC_PAGESIZE) as usize, previous)
    }
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    let Some((page_size, previous)) = INSTALLED.get() else { return };
    // SAFETY: the kernel passes a valid `siginfo_t`.
    let (code, address) = unsafe { ((*info).si_code, (*info).si_addr().addr()) };
    if code == libc::BUS_ADRERR && is_mapped_file(address) {
        let page = ptr::without_provenance_mut(address & !(page_size - 1));
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: the page is in a `Mapping`, which the faulting code borrows, and it has no
        // contents that could be lost.
        if unsafe { libc::mmap(page, *page_size, libc::PROT_READ, flags, -1, 0) } == page {
            return;
        }
    }
    // Any other bus error takes its usual course.
    // SAFETY: both calls are safe in a signal handler, and `previous` came from the kernel.
    unsafe {
        libc::sigaction(signal, previous, ptr::null_mut());
        libc::raise(signal);
    }
}
