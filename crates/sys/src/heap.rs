//! This process's own heap.
#![allow(unsafe_code)]

const STEP: usize = 32 << 20;

/// Has the C library take memory from the kernel in large steps, and keep it. By default a thread's
/// heap grows by a system call for each page, which holds up the page faults of the other threads.
/// Untouched pages cost nothing, and a program that is started from here inherits none of this.
pub fn grow_in_large_steps() {
    #[cfg(target_env = "gnu")]
    for option in [libc::M_TOP_PAD, libc::M_MMAP_THRESHOLD] {
        // SAFETY: it only sets a number in the allocator, which takes its own lock.
        unsafe { libc::mallopt(option, STEP as i32) };
    }
}

/// Asks for huge pages for the next step of this thread's heap, where the kernel gives them only on
/// request. Page faults are a fifth of the time that analysis takes.
pub fn prefer_huge_pages() {
    // So large a block is cut from the end of the heap, which grows by a step to hold it.
    let block = std::hint::black_box(Vec::<u8>::with_capacity(256 << 10));
    let start = block.as_ptr().addr().next_multiple_of(crate::page_size() as usize);
    // SAFETY: this advice changes the contents of no memory, whatever is mapped there. If it is
    // refused, the pages are only smaller.
    unsafe { libc::madvise(start as *mut libc::c_void, STEP, libc::MADV_HUGEPAGE) };
}
