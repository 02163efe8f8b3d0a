//! The ptrace requests that the keeper makes.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;

use callscope_model::Address;

pub use crate::arch::Registers;
use crate::checked;

/// Follow every new task and every exec, and tell syscall stops from real traps.
const OPTIONS: i32 = libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_TRACESYSGOOD;

/// What is asked for one thread, beyond following its children.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// It stops as it exits, while its memory is still there. A new task inherits this.
    pub stops_at_exit: bool,
    /// Its system calls go past its seccomp filters. Needs `CAP_SYS_ADMIN`.
    pub past_seccomp: bool,
}

impl Options {
    fn bits(self) -> i32 {
        let mut bits = OPTIONS;
        if self.stops_at_exit {
            bits |= libc::PTRACE_O_TRACEEXIT;
        }
        if self.past_seccomp {
            bits |= libc::PTRACE_O_SUSPEND_SECCOMP;
        }
        bits
    }
}

/// A `siginfo_t`, as words.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct SignalInfo([u64; 16]);

impl SignalInfo {
    /// Its number.
    pub fn signal(&self) -> i32 {
        self.0[0] as i32
    }

    /// Whether the instruction at the program counter raised it.
    pub fn is_fault(&self) -> bool {
        self.0[1] as i32 > 0
            && [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL].contains(&self.signal())
    }

    /// A fault's `si_addr`.
    pub fn address(&self) -> Address {
        Address(self.0[2])
    }

    /// Sets [`SignalInfo::address`].
    pub fn set_address(&mut self, address: Address) {
        self.0[2] = address.0;
    }
}

/// A thread, by its id. Most requests need it to be traced by this process, and stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tracee(pub u32);

impl Tracee {
    /// Begins to trace the thread, without stopping it.
    pub fn seize(self) -> io::Result<()> {
        self.command(libc::PTRACE_SEIZE, OPTIONS)
    }

    /// As [`Tracee::seize`], but the threads and processes that it starts are not traced.
    pub fn seize_alone(self) -> io::Result<()> {
        self.command(libc::PTRACE_SEIZE, 0)
    }

    /// Replaces the thread's options.
    pub fn set_options(self, options: Options) -> io::Result<()> {
        self.command(libc::PTRACE_SETOPTIONS, options.bits())
    }

    /// Asks for a stop. Any other stop that comes first takes its place.
    pub fn interrupt(self) -> io::Result<()> {
        self.command(libc::PTRACE_INTERRUPT, 0)
    }

    /// Lets it run on, with this signal unless that is 0.
    pub fn resume(self, signal: i32) -> io::Result<()> {
        self.command(libc::PTRACE_CONT, signal)
    }

    /// Resumes until the next entry to or exit from a system call.
    pub fn resume_to_syscall(self, signal: i32) -> io::Result<()> {
        self.command(libc::PTRACE_SYSCALL, signal)
    }

    /// Leaves the thread in its job-control stop, from which `SIGCONT` will wake it.
    pub fn listen(self) -> io::Result<()> {
        self.command(libc::PTRACE_LISTEN, 0)
    }

    /// Stops tracing it, and lets it run on with this signal unless that is 0.
    pub fn detach(self, signal: i32) -> io::Result<()> {
        self.command(libc::PTRACE_DETACH, signal)
    }

    /// Reads its general registers.
    pub fn registers(self) -> io::Result<Registers> {
        Registers::read(self)
    }

    /// Writes its general registers.
    pub fn set_registers(self, registers: &Registers) -> io::Result<()> {
        registers.write(self)
    }

    /// The signal that it is about to be given.
    pub fn signal_info(self) -> io::Result<SignalInfo> {
        // SAFETY: this request fills a `siginfo_t`, which is 128 bytes.
        unsafe { self.get(libc::PTRACE_GETSIGINFO) }
    }

    /// Changes what the handler of that signal is told.
    pub fn set_signal_info(self, info: &SignalInfo) -> io::Result<()> {
        // SAFETY: this request reads a `siginfo_t`, which is 128 bytes.
        unsafe { self.request(libc::PTRACE_SETSIGINFO, 0, &raw const *info as usize) }
    }

    /// The first argument of the last system call that it entered, where the result has replaced
    /// that. The kernel gives its own copy only at some kinds of stop, which it tells by the
    /// signal's code. So that is changed for a moment.
    pub fn last_first_argument(self) -> io::Result<u64> {
        const GET_SYSCALL_INFO: u32 = 0x420e;
        let real = self.signal_info()?;
        let mut in_call = real;
        in_call.0[1] = (libc::SIGTRAP | libc::PTRACE_EVENT_SECCOMP << 8) as u64;
        self.set_signal_info(&in_call)?;
        // The kind of stop, the program counter, the stack pointer, the number and that argument.
        let mut words = [0u64; 5];
        // SAFETY: this request writes no more than the stated size.
        let asked =
            unsafe { self.request(GET_SYSCALL_INFO, size_of_val(&words), &raw mut words as usize) };
        self.set_signal_info(&real)?;
        asked.map(|()| words[4])
    }

    /// The new thread's id after a clone, or the caller's former id after an exec.
    pub fn event_tid(self) -> io::Result<u32> {
        // SAFETY: this request fills an `unsigned long`.
        unsafe { self.get::<u64>(libc::PTRACE_GETEVENTMSG) }.map(|tid| tid as u32)
    }

    /// Reads a set of registers, given by the type of its ELF note. Returns how many bytes it takes.
    pub fn read_set(self, set: usize, bytes: &mut [u8]) -> io::Result<usize> {
        let mut buffer = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
        // SAFETY: this request writes only within the buffer that the iovec describes.
        unsafe { self.request(libc::PTRACE_GETREGSET, set, &raw mut buffer as usize) }?;
        Ok(buffer.iov_len)
    }

    /// Writes back what [`Tracee::read_set`] gave.
    pub fn write_set(self, set: usize, bytes: &[u8]) -> io::Result<()> {
        let iov_base = bytes.as_ptr().cast_mut().cast();
        let mut buffer = libc::iovec { iov_base, iov_len: bytes.len() };
        // SAFETY: this request only reads the buffer that the iovec describes.
        unsafe { self.request(libc::PTRACE_SETREGSET, set, &raw mut buffer as usize) }
    }

    /// Reads 64 bits of its memory.
    pub fn peek(self, address: Address) -> io::Result<u64> {
        let mut word = 0u64;
        // SAFETY: this request fills an `unsigned long`.
        unsafe { self.request(libc::PTRACE_PEEKDATA, address.0 as usize, &raw mut word as usize) }?;
        Ok(word)
    }

    /// The signals that it blocks. Bit 0 stands for signal 1.
    pub fn signal_mask(self) -> io::Result<u64> {
        let mut mask = 0u64;
        // SAFETY: this request fills a set of the stated size.
        unsafe { self.request(libc::PTRACE_GETSIGMASK, 8, &raw mut mask as usize) }.map(|()| mask)
    }

    /// Sets [`Tracee::signal_mask`].
    pub fn set_signal_mask(self, mask: u64) -> io::Result<()> {
        // SAFETY: this request reads a set of the stated size.
        unsafe { self.request(libc::PTRACE_SETSIGMASK, 8, &raw const mask as usize) }
    }

    fn command(self, request: u32, data: i32) -> io::Result<()> {
        // SAFETY: every caller names a request whose data is a number, not a pointer.
        unsafe { self.request(request, 0, data as usize) }
    }

    /// # Safety
    /// `request` must fill exactly one `T`.
    pub(crate) unsafe fn get<T>(self, request: u32) -> io::Result<T> {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the caller promises that the request initialises the value.
        unsafe {
            self.request(request, 0, value.as_mut_ptr() as usize).map(|()| value.assume_init())
        }
    }

    /// # Safety
    /// `address` and `data` must be what `request` expects.
    pub(crate) unsafe fn request(
        self,
        request: u32,
        address: usize,
        data: usize,
    ) -> io::Result<()> {
        // SAFETY: passed on to the caller.
        checked(unsafe { libc::syscall(libc::SYS_ptrace, request, self.0, address, data) })
            .map(drop)
    }
}
