//! Starting a command in two steps, so that a tracer can take hold of it between fork and exec.
#![allow(unsafe_code)]

use std::ffi::{CString, OsString};
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::{checked, signals};

/// The signals that were blocked and ignored when this process started. The Rust runtime ignores
/// `SIGPIPE` before `main`, so they are noted earlier still.
static BLOCKED_AT_START: AtomicU64 = AtomicU64::new(0);
static IGNORED_AT_START: AtomicU64 = AtomicU64::new(0);
const CHANGED_DISPOSITIONS: [i32; 3] = [libc::SIGPIPE, libc::SIGCHLD, libc::SIGXFSZ];
/// Which of the three standard descriptors were closed. The Rust runtime opens `/dev/null` on them.
static CLOSED_AT_START: AtomicU64 = AtomicU64::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_INHERITANCE: extern "C" fn() = note_inheritance;

extern "C" fn note_inheritance() {
    for descriptor in 0..3 {
        // SAFETY: this only asks for a descriptor's flags.
        if unsafe { libc::fcntl(descriptor, libc::F_GETFD) } == -1 {
            CLOSED_AT_START.fetch_or(1 << descriptor, Relaxed);
        }
    }
    BLOCKED_AT_START.store(signals::mask(libc::SIG_BLOCK, 0), Relaxed);
    for signal in CHANGED_DISPOSITIONS {
        // An ignored SIGCHLD would have children reaped unseen, with their exit statuses.
        IGNORED_AT_START.fetch_or(u64::from(signals::stop_ignoring(signal)) << signal, Relaxed);
    }
    // SAFETY: no handler is installed. A file over its size limit then gives an error to report.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
}

/// Runs `fork` so that the programs which its child goes on to run have the same addresses each
/// time. Fails, without running it, where that is forbidden.
pub fn without_aslr<T>(fork: impl FnOnce() -> T) -> io::Result<T> {
    const ONLY_ASK: libc::c_ulong = 0xffff_ffff;
    // SAFETY: the call takes no pointers, and changes only this thread's next exec.
    let set = |persona: libc::c_ulong| checked(unsafe { libc::personality(persona) });
    let before = set(ONLY_ASK)? as libc::c_ulong;
    set(before | libc::ADDR_NO_RANDOMIZE as libc::c_ulong)?;
    let forked = fork();
    set(before)?;
    Ok(forked)
}

/// A child that waits to exec. If this is dropped first, the child exits.
pub struct Waiting {
    pid: u32,
    go: PipeWriter,
    report: PipeReader,
}

impl Waiting {
    /// Forks. The child lets `tracer` trace it even where Yama allows only ancestors.
    pub fn fork(
        program: &Path,
        arguments: &[OsString],
        tracer: Option<u32>,
    ) -> io::Result<Waiting> {
        let program = CString::new(program.as_os_str().as_bytes())?;
        let arguments = arguments.iter().map(|argument| CString::new(argument.as_bytes()));
        let arguments = arguments.collect::<Result<Vec<_>, _>>()?;
        let pointers: Vec<_> =
            arguments.iter().map(|argument| argument.as_ptr()).chain([ptr::null()]).collect();
        let (go_reader, go) = io::pipe()?;
        let (mut report, report_writer) = io::pipe()?;

        // SAFETY: the child makes only async-signal-safe calls, on memory prepared above.
        let pid = checked(unsafe { libc::fork() })?;
        if pid == 0 {
            // SAFETY: as above. The strings and the pointer list are NUL-terminated.
            unsafe {
                libc::close(go.as_raw_fd());
                libc::prctl(libc::PR_SET_PTRACER, u64::from(tracer.unwrap_or(0)));
                let mut byte = 0u8;
                libc::write(report_writer.as_raw_fd(), (&raw const byte).cast(), 1);
                if libc::read(go_reader.as_raw_fd(), (&raw mut byte).cast(), 1) == 1 {
                    for signal in CHANGED_DISPOSITIONS {
                        let ignored = IGNORED_AT_START.load(Relaxed) >> signal & 1 == 1;
                        libc::signal(signal, if ignored { libc::SIG_IGN } else { libc::SIG_DFL });
                    }
                    signals::mask(libc::SIG_SETMASK, BLOCKED_AT_START.load(Relaxed));
                    for descriptor in 0..3 {
                        if CLOSED_AT_START.load(Relaxed) >> descriptor & 1 == 1 {
                            libc::close(descriptor);
                        }
                    }
                    // The path has a slash, so nothing is searched; a script with no `#!` gets sh.
                    libc::execvp(program.as_ptr(), pointers.as_ptr());
                    libc::write(report_writer.as_raw_fd(), libc::__errno_location().cast(), 4);
                }
                libc::_exit(127);
            }
        }
        drop(report_writer);
        report.read_exact(&mut [0])?;
        Ok(Waiting { pid: pid as u32, go, report })
    }

    /// The child's.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Lets the child exec, and returns the error if that fails.
    pub fn exec(mut self) -> io::Result<()> {
        self.go.write_all(&[0])?;
        let mut errno = [0; 4];
        match self.report.read_exact(&mut errno) {
            Ok(()) => Err(io::Error::from_raw_os_error(i32::from_ne_bytes(errno))),
            Err(_) => Ok(()),
        }
    }
}
