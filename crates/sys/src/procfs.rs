//! What `/proc` says about a process. The `procfs` crate would parse far more than is needed while
//! the target is stopped.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// One line of `/proc/PID/maps`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<u64>,
    pub executable: bool,
    pub private: bool,
    pub offset: u64,
    pub inode: u64,
    /// A path, a name such as `[vdso]`, or nothing. Without the ` (deleted)` mark.
    pub path: PathBuf,
    /// The path no longer leads to the mapped file.
    pub deleted: bool,
}

impl Mapping {
    fn parse(line: &[u8]) -> Option<Mapping> {
        let mut fields = line.splitn(6, |byte| *byte == b' ');
        let mut field = || std::str::from_utf8(fields.next()?).ok();
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = field()?.split_once('-')?;
        let (access, offset, _device, inode) = (field()?, field()?, field()?, field()?);
        let path = fields.next().unwrap_or_default().trim_ascii_start();
        Some(Mapping {
            range: hex(start)?..hex(end)?,
            executable: access.contains('x'),
            private: access.contains('p'),
            offset: hex(offset)?,
            inode: inode.parse().ok()?,
            path: OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into(),
            deleted: path.ends_with(b" (deleted)"),
        })
    }
}

/// In address order.
pub fn mappings(tid: u32) -> io::Result<Vec<Mapping>> {
    let text = fs::read(format!("/proc/{tid}/maps"))?;
    Ok(text.split(|byte| *byte == b'\n').filter_map(Mapping::parse).collect())
}

pub fn threads(pid: u32) -> io::Result<Vec<u32>> {
    let entries = fs::read_dir(format!("/proc/{pid}/task"))?;
    Ok(entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect())
}

/// A thread through which the process can be examined: the main one may have exited.
pub fn live_thread(pid: u32) -> Option<u32> {
    threads(pid)
        .ok()?
        .into_iter()
        .find(|tid| Status::of(*tid).is_ok_and(|status| !status.is_zombie()))
}

/// `RLIMIT_AS`, if there is one.
pub fn address_space_limit(tid: u32) -> Option<u64> {
    let limits = fs::read_to_string(format!("/proc/{tid}/limits")).ok()?;
    limits
        .lines()
        .find_map(|line| line.strip_prefix("Max address space"))?
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}

/// The thread's name, or `None` if it is gone.
pub fn comm(tid: u32) -> Option<String> {
    let bytes = fs::read(format!("/proc/{tid}/task/{tid}/comm")).ok()?;
    Some(String::from_utf8_lossy(bytes.strip_suffix(b"\n").unwrap_or(&bytes)).into_owned())
}

/// A system call in which a thread is asleep.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct BlockedCall {
    pub number: i64,
    /// Zeros if the thread is held up outside a call, for which the number is -1.
    pub arguments: [u64; 6],
    pub stack_pointer: u64,
    /// Just after the `syscall` instruction.
    pub pc: u64,
}

/// Only a process that may trace the thread can ask.
pub fn blocked_call(tid: u32) -> Option<BlockedCall> {
    let text = fs::read_to_string(format!("/proc/{tid}/task/{tid}/syscall")).ok()?;
    let mut fields = text.split_whitespace();
    let number = fields.next()?.parse().ok()?;
    let mut words = fields.map(|field| u64::from_str_radix(field.strip_prefix("0x")?, 16).ok());
    let (pc, stack_pointer) = (words.next_back()??, words.next_back()??);
    let arguments = std::array::from_fn(|_| words.next().flatten().unwrap_or(0));
    Some(BlockedCall { number, arguments, stack_pointer, pc })
}

/// How often a thread has been given a processor, if the kernel counts that.
pub fn times_run(tid: u32) -> Option<u64> {
    let text = fs::read_to_string(format!("/proc/{tid}/task/{tid}/schedstat")).ok()?;
    text.split_whitespace().nth(2)?.parse().ok().filter(|count| *count > 0)
}

/// Whether a thread has made a process that has not been waited for.
pub fn has_children(tid: u32) -> bool {
    fs::read(format!("/proc/{tid}/task/{tid}/children")).is_ok_and(|list| !list.is_empty())
}

/// One entry of the auxiliary vector.
pub fn auxiliary(tid: u32, key: u64) -> Option<u64> {
    let bytes = fs::read(format!("/proc/{tid}/auxv")).ok()?;
    let entries = bytes.as_chunks::<8>().0.as_chunks::<2>().0;
    entries
        .iter()
        .find(|[name, _]| *name == key.to_le_bytes())
        .map(|[_, value]| u64::from_le_bytes(*value))
}

/// `/proc/PID/status`.
pub struct Status(String);

impl Status {
    pub fn of(tid: u32) -> io::Result<Status> {
        Ok(Status(String::from_utf8_lossy(&fs::read(format!("/proc/{tid}/status"))?).into_owned()))
    }

    pub fn field(&self, name: &str) -> &str {
        let value = self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap_or_default().trim()
    }

    /// A field that is one number, or 0 if this kernel lacks it.
    pub fn number(&self, name: &str) -> u32 {
        self.field(name).parse().unwrap_or(0)
    }

    /// Whether the thread has exited, though it has not been reaped.
    pub fn is_zombie(&self) -> bool {
        self.field("State").starts_with(['Z', 'X'])
    }

    pub fn is_stopped(&self) -> bool {
        self.field("State").starts_with(['T', 't'])
    }

    /// Whether the thread is under a seccomp restriction that this process is not under.
    pub fn is_sandboxed(&self) -> bool {
        let level = |status: &Status| (status.number("Seccomp"), status.number("Seccomp_filters"));
        level(self).0 != 0
            && Status::of(std::process::id()).is_ok_and(|own| level(&own) != level(self))
    }
}
