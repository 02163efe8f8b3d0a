//! Memory shared with another process, which may write to it at any time.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::thread::futex;

pub use crate::arch::{copy_out, prefetch};
use crate::checked;

/// A shared mapping of a file that is sealed against shrinking. Offsets are in bytes.
pub struct SharedMemory {
    base: NonNull<AtomicU64>,
    length: usize,
}

// SAFETY: the mapping belongs to no thread, and is reached only through atomics.
unsafe impl Send for SharedMemory {}
// SAFETY: as for `Send`.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// Maps the first `length` bytes. Only those that the file covers may be touched.
    pub fn map(file: impl AsFd, length: usize) -> io::Result<SharedMemory> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let base = unsafe { mm::mmap(ptr::null_mut(), length, access, MapFlags::SHARED, file, 0) }?;
        Ok(SharedMemory {
            base: NonNull::new(base.cast()).ok_or(io::ErrorKind::OutOfMemory)?,
            length,
        })
    }

    /// All of it. Atomics are the only sound view of memory that others write.
    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, this long, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.base.as_ptr(), self.length / 8) }
    }

    /// The word at an offset.
    #[inline]
    pub fn word(&self, offset: u64) -> &AtomicU64 {
        &self.words()[offset as usize / 8]
    }
}

/// Wakes the threads, of any process, that wait on the low half of a shared word.
pub fn wake(word: &AtomicU64) {
    // SAFETY: the low half of a live, aligned word. It is only handed to the kernel.
    let half = unsafe { AtomicU32::from_ptr(word.as_ptr().cast()) };
    // A waiter that is not woken times out.
    let _ = futex::wake(half, futex::Flags::empty(), i32::MAX as u32);
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: every view borrows `self`, so none is left.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.length) };
    }
}

/// The robust futex list of this thread: words that the kernel marks when the thread dies, however
/// it dies. This replaces the C library's list, so the thread must not use robust mutexes.
pub struct DeadManList(&'static [AtomicU64; 3]);

impl DeadManList {
    /// Where the word is in each memory. The word before it links the list.
    pub const WORD: u64 = 8;

    /// Gives the kernel an empty list.
    pub fn register() -> io::Result<DeadManList> {
        let head = Box::leak(Box::new([0, Self::WORD, 0].map(AtomicU64::new)));
        let list = DeadManList(head);
        list.set([]);
        // SAFETY: the head is a `robust_list_head` that is never freed.
        checked(unsafe { libc::syscall(libc::SYS_set_robust_list, list.0.as_ptr(), 24usize) })?;
        Ok(list)
    }

    /// Lists these memories and no others. Call it before unmapping one that is listed.
    pub fn set<'a>(&self, memories: impl IntoIterator<Item = &'a SharedMemory>) {
        use std::sync::atomic::Ordering::Release;
        // Linked from the far end, so that the list is whole at every step.
        let mut next = self.0.as_ptr() as u64;
        for memory in memories {
            memory.word(Self::WORD).store(std::process::id().into(), Release);
            memory.word(0).store(next, Release);
            next = memory.word(0).as_ptr() as u64;
        }
        self.0[0].store(next, Release);
    }
}
