//! The system calls that libbpf-rs has no safe form of: links by address, and perf events.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::{io, ptr};

use libbpf_sys::{self as bpf, bpf_attach_type, bpf_link_create_opts};

/// Takes over the result of a call that returns a new descriptor and sets `errno`.
fn descriptor(result: RawFd) -> io::Result<OwnedFd> {
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: every caller passes a descriptor that was just created and that nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(result) })
}

/// Loads a kprobe program that does nothing, with which to try out kinds of link.
pub fn empty_program(attach_type: bpf_attach_type) -> io::Result<OwnedFd> {
    let instruction = |code: u32| bpf::bpf_insn { code: code as u8, ..Default::default() };
    let return_zero =
        [bpf::BPF_ALU64 | bpf::BPF_MOV, bpf::BPF_JMP | bpf::BPF_EXIT].map(instruction);
    let mut options = bpf::bpf_prog_load_opts {
        sz: size_of::<bpf::bpf_prog_load_opts>() as _,
        expected_attach_type: attach_type,
        ..Default::default()
    };
    // SAFETY: the pointers are valid during the call, and the count is that of the array.
    descriptor(unsafe {
        bpf::bpf_prog_load(
            bpf::BPF_PROG_TYPE_KPROBE,
            ptr::null(),
            c"Dual MIT/GPL".as_ptr(),
            return_zero.as_ptr(),
            return_zero.len() as _,
            &mut options,
        )
    })
}

fn link(
    program: BorrowedFd<'_>,
    target: RawFd,
    attach_type: bpf_attach_type,
    details: bpf::bpf_link_create_opts__bindgen_ty_1,
) -> io::Result<OwnedFd> {
    let options = bpf_link_create_opts {
        sz: size_of::<bpf_link_create_opts>() as _,
        __bindgen_anon_1: details,
        ..Default::default()
    };
    // SAFETY: libbpf only copies the pointers in `details`; the kernel checks them as it reads.
    descriptor(unsafe { bpf::bpf_link_create(program.as_raw_fd(), target, attach_type, &options) })
}

/// Attaches to kernel functions, given as addresses with their cookies.
pub fn kprobe_multi(
    program: BorrowedFd<'_>,
    attach_type: bpf_attach_type,
    functions: impl Iterator<Item = (u64, u64)>,
    at_return: bool,
) -> io::Result<OwnedFd> {
    let (addresses, cookies): (Vec<u64>, Vec<u64>) = functions.unzip();
    let mut details = bpf::bpf_link_create_opts__bindgen_ty_1::default();
    details.kprobe_multi.flags = if at_return { bpf::BPF_F_KPROBE_MULTI_RETURN } else { 0 };
    details.kprobe_multi.cnt = addresses.len() as u32;
    details.kprobe_multi.addrs = addresses.as_ptr();
    details.kprobe_multi.cookies = cookies.as_ptr();
    link(program, 0, attach_type, details)
}

/// Whether the kernel knows this kind of link: only then does it trip over a bad list of addresses.
pub fn has_kprobe_multi(attach_type: bpf_attach_type) -> bool {
    let mut details = bpf::bpf_link_create_opts__bindgen_ty_1::default();
    details.kprobe_multi.cnt = 1;
    details.kprobe_multi.addrs = ptr::dangling();
    empty_program(attach_type)
        .and_then(|program| link(program.as_fd(), 0, attach_type, details))
        .is_err_and(|error| error.raw_os_error() == Some(libc::EFAULT))
}

/// Attaches to instructions of a file, each given as its offset, that of its semaphore or zero,
/// and its cookie. Pid 0 is any process.
pub fn uprobe_multi(
    program: BorrowedFd<'_>,
    path: &CStr,
    instructions: impl Iterator<Item = (u64, u64, u64)>,
    pid: u32,
) -> io::Result<OwnedFd> {
    let (offsets, semaphores, cookies): (Vec<u64>, Vec<u64>, Vec<u64>) = instructions.collect();
    let mut details = bpf::bpf_link_create_opts__bindgen_ty_1::default();
    details.uprobe_multi.path = path.as_ptr();
    details.uprobe_multi.cnt = offsets.len() as u32;
    details.uprobe_multi.offsets = offsets.as_ptr();
    details.uprobe_multi.ref_ctr_offsets = semaphores.as_ptr();
    details.uprobe_multi.cookies = cookies.as_ptr();
    details.uprobe_multi.pid = pid;
    link(program, 0, bpf::BPF_TRACE_UPROBE_MULTI, details)
}

/// What a perf event is set on. `pmu` is the number that sysfs gives that kind of event.
pub enum PerfTarget<'a> {
    Kprobe { pmu: u32, address: u64, at_return: bool },
    Uprobe { pmu: u32, path: &'a CStr, offset: u64, semaphore: u64, pid: Option<u32> },
    Tracepoint { id: u32 },
}

/// Attaches through a perf event. The event is never enabled: the program runs all the same, on
/// every CPU, and no samples are made.
pub fn perf_link(
    program: BorrowedFd<'_>,
    target: &PerfTarget<'_>,
    cookie: u64,
) -> io::Result<OwnedFd> {
    let (kind, config, config1, config2, pid) = match *target {
        PerfTarget::Kprobe { pmu, address, at_return } => (pmu, at_return.into(), 0, address, None),
        PerfTarget::Uprobe { pmu, path, offset, semaphore, pid } => {
            // `PERF_UPROBE_REF_CTR_OFFSET_SHIFT`
            (pmu, semaphore << 32, path.as_ptr() as u64, offset, pid)
        }
        PerfTarget::Tracepoint { id } => (bpf::PERF_TYPE_TRACEPOINT, id.into(), 0, 0, None),
    };
    let mut attributes = bpf::perf_event_attr {
        type_: kind,
        size: size_of::<bpf::perf_event_attr>() as u32,
        config,
        ..Default::default()
    };
    attributes.__bindgen_anon_3.config1 = config1;
    attributes.__bindgen_anon_4.config2 = config2;
    attributes.set_disabled(1);
    let (pid, cpu) = pid.map_or((-1, 0), |pid| (pid as i32, -1));
    let flags = libc::c_ulong::from(bpf::PERF_FLAG_FD_CLOEXEC);
    // SAFETY: `attributes` and the path in it outlive the call, which only reads them.
    let event = descriptor(unsafe {
        libc::syscall(libc::SYS_perf_event_open, &raw const attributes, pid, cpu, -1, flags)
            as RawFd
    })?;
    let mut details = bpf::bpf_link_create_opts__bindgen_ty_1::default();
    details.perf_event.bpf_cookie = cookie;
    link(program, event.as_raw_fd(), bpf::BPF_PERF_EVENT, details)
}

pub fn raw_tracepoint(program: BorrowedFd<'_>, name: &CStr) -> io::Result<OwnedFd> {
    // SAFETY: the name is a C string.
    descriptor(unsafe { bpf::bpf_raw_tracepoint_open(name.as_ptr(), program.as_raw_fd()) })
}

/// Runs a raw tracepoint's program in this thread, with one argument, and gives its result.
pub fn run(program: BorrowedFd<'_>, argument: u64) -> io::Result<u32> {
    let mut options = bpf::bpf_test_run_opts {
        sz: size_of::<bpf::bpf_test_run_opts>() as _,
        ctx_in: (&raw const argument).cast(),
        ctx_size_in: size_of_val(&argument) as u32,
        ..Default::default()
    };
    // SAFETY: `argument` outlives the call, and is of the size stated.
    match unsafe { bpf::bpf_prog_test_run_opts(program.as_raw_fd(), &mut options) } {
        0 => Ok(options.retval),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Closes all but the standard descriptors. Call it only before the process has opened any.
pub fn close_inherited() {
    // SAFETY: nothing in this process owns any of them yet.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
}

/// How many CPUs the machine can have.
pub fn cpus() -> usize {
    libbpf_rs::num_possible_cpus().unwrap_or(1)
}

/// Calls `mmap` with arguments that make it fail: the fifth must be no open descriptor.
pub fn failing_mmap([address, length, access, flags, descriptor, offset]: [u64; 6]) {
    assert_eq!(flags, libc::MAP_PRIVATE as u64);
    // SAFETY: without MAP_FIXED the call replaces no memory, whether or not it fails.
    unsafe { libc::syscall(libc::SYS_mmap, address, length, access, flags, descriptor, offset) };
}

/// Asks about a link or a program. What the kernel does not know stays zero.
fn info<T: Default>(object: BorrowedFd<'_>) -> io::Result<T> {
    let mut info = T::default();
    let mut size = size_of::<T>() as u32;
    // SAFETY: `T` is one of the kernel's plain structs, and it writes at most `size` bytes of it.
    let result = unsafe {
        bpf::bpf_obj_get_info_by_fd(object.as_raw_fd(), (&raw mut info).cast(), &mut size)
    };
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(info)
}

/// The calls that a multi link skipped for want of a return hook.
pub fn missed_calls(link: BorrowedFd<'_>) -> io::Result<u64> {
    let info = info::<bpf::bpf_link_info>(link)?;
    // SAFETY: every member of the union is plain integers, and all of it is initialised.
    Ok(unsafe { info.__bindgen_anon_1.kprobe_multi.missed })
}

/// How often a program was not run because it, or another, was running on the same CPU.
pub fn missed_runs(program: BorrowedFd<'_>) -> io::Result<u64> {
    Ok(info::<bpf::bpf_prog_info>(program)?.recursion_misses)
}
