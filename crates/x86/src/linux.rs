//! Linux's numbers on x86-64 for the calls that stubs make, whatever this code is built for.

pub const SYS_RT_SIGPROCMASK: u32 = 14;
pub const SYS_PRCTL: u32 = 157;
pub const SYS_FUTEX: u32 = 202;

pub const FUTEX_WAIT: u32 = 0;
pub const FUTEX_CMP_REQUEUE: u32 = 4;
pub const FUTEX_PRIVATE_FLAG: u32 = 128;
pub const PR_GET_NAME: u32 = 16;
pub const CLONE_UNTRACED: i32 = 0x0080_0000;

pub const SIGBUS: u32 = 7;
pub const SIGSEGV: u32 = 11;

pub const EAGAIN: i32 = 11;
pub const EFAULT: i32 = 14;
