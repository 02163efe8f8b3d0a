//! This process's own heap.
#![allow(unsafe_code)]

/// Has the C library take memory from the kernel in large steps, and keep it. By default a thread's
/// heap grows by a system call for each page, which holds up the page faults of the other threads.
/// Untouched pages cost nothing, and a program that is started from here inherits none of this.
pub fn grow_in_large_steps() {
    #[cfg(target_env = "gnu")]
    for option in [libc::M_TOP_PAD, libc::M_MMAP_THRESHOLD] {
        // SAFETY: it only sets a number in the allocator, which takes its own lock.
        unsafe { libc::mallopt(option, 32 << 20) };
    }
}
