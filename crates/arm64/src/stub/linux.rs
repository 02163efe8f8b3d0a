//! Linux's numbers on arm64 for the calls that stubs make, whatever this code is built for.

pub const FUTEX: u64 = 98;
pub const RESTART_SYSCALL: u64 = 128;
pub const RT_SIGPROCMASK: u64 = 135;
pub const PRCTL: u64 = 167;
pub const GETCPU: u64 = 168;

pub const FUTEX_WAIT: u64 = 0;
/// `FUTEX_CMP_REQUEUE | FUTEX_PRIVATE_FLAG`
pub const FUTEX_COMPARE: u64 = 4 | 128;
pub const PR_GET_NAME: u64 = 16;
pub const CLONE_UNTRACED: u64 = 0x0080_0000;

/// The bits of `SIGBUS` and `SIGSEGV` in a mask.
pub const FAULT_SIGNALS: u64 = 1 << 6 | 1 << 10;

pub const EAGAIN: u64 = 11;
pub const EFAULT: u64 = 14;
