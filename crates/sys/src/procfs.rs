//! What `/proc` says about a process. The `procfs` crate would parse far more than is needed while
//! the target is stopped.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use callscope_model::Address;

/// One line of `/proc/PID/maps`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    /// Its addresses in the process.
    pub range: Range<u64>,
    /// It may be run as code.
    pub executable: bool,
    /// It may be written.
    pub writable: bool,
    /// Writing to it changes no file, and no other process.
    pub private: bool,
    /// Where it starts in its file.
    pub offset: u64,
    /// Zero if it has no file.
    pub inode: u64,
    /// A path, a name such as `[vdso]`, or nothing. Without the ` (deleted)` mark.
    pub path: PathBuf,
    /// The path no longer leads to the mapped file.
    pub deleted: bool,
}

impl Mapping {
    /// Whether it holds an address.
    pub fn contains(&self, address: Address) -> bool {
        self.range.contains(&address.0)
    }

    /// For a mapping of a file's code: whether the file's data is mapped next to it, or beyond
    /// more of its code, as a loader would have it. `all` are the process's mappings.
    pub fn is_beside_its_data(&self, all: &[Mapping]) -> bool {
        let index = all.partition_point(|other| other.range.start < self.range.start);
        let is_same_file = |other: &&Mapping| other.inode == self.inode;
        let mut before = all[..index].iter().rev().take_while(is_same_file);
        let mut after = all[index..].iter().take_while(is_same_file);
        let is_data = |other: &Mapping| !other.executable || other.writable;
        before.any(is_data) || after.any(is_data)
    }

    fn parse(line: &[u8]) -> Option<Mapping> {
        let mut fields = line.splitn(6, |byte| *byte == b' ');
        let mut field = || std::str::from_utf8(fields.next()?).ok();
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = field()?.split_once('-')?;
        let access = field()?;
        let offset = field()?;
        let _device = field()?;
        let inode = field()?;
        let path = fields.next().unwrap_or_default().trim_ascii_start();
        Some(Mapping {
            range: hex(start)?..hex(end)?,
            executable: access.contains('x'),
            writable: access.contains('w'),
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

/// The ids of a process's threads.
pub fn threads(pid: u32) -> io::Result<Vec<u32>> {
    numbers_in(&format!("/proc/{pid}/task"))
}

fn numbers_in(folder: &str) -> io::Result<Vec<u32>> {
    let entries = fs::read_dir(folder)?;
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

/// The arguments of the program that a process runs. Empty if they cannot be read.
pub fn arguments(pid: u32) -> Vec<String> {
    let bytes = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&bytes).split_terminator('\0').map(str::to_owned).collect()
}

/// The thread's name, or `None` if it is gone.
pub fn comm(tid: u32) -> Option<String> {
    let bytes = fs::read(format!("/proc/{tid}/task/{tid}/comm")).ok()?;
    Some(String::from_utf8_lossy(bytes.strip_suffix(b"\n").unwrap_or(&bytes)).into_owned())
}

/// Whether a thread is one that the kernel runs inside a process, as io_uring does. Such a thread
/// never runs user code.
pub fn is_kernel_worker(tid: u32) -> bool {
    const PF_IO_WORKER: u64 = 0x10;
    const PF_USER_WORKER: u64 = 0x4000;
    let flags = || -> Option<u64> {
        let text = fs::read(format!("/proc/{tid}/task/{tid}/stat")).ok()?;
        // The thread's name comes first, in brackets, and may hold anything.
        let after_name = text.rsplit(|byte| *byte == b')').next()?;
        std::str::from_utf8(after_name).ok()?.split_whitespace().nth(6)?.parse().ok()
    };
    flags().is_some_and(|flags| flags & (PF_IO_WORKER | PF_USER_WORKER) != 0)
}

/// Whether `/proc` numbers processes as this process's own pid namespace does. If not, an id from
/// a system call names some other process there.
pub fn is_of_own_namespace() -> bool {
    let Ok(text) = fs::read("/proc/self/status") else { return false };
    let status = Status(String::from_utf8_lossy(&text).into_owned());
    // This lists the id in each namespace, from that of /proc down to the process's own.
    let is_nested = status.field("NSpid").split_whitespace().count() > 1;
    !is_nested && status.number("Tgid") == std::process::id()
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

/// The live descendants of these processes, with parents before their children. The caller may
/// itself be one, and is left out with its own.
pub fn descendants(ancestors: &[u32]) -> io::Result<Vec<u32>> {
    let mut children = children_by_parent()
        .map_err(|error| io::Error::other(format!("cannot list the processes: {error}")))?;
    let mut family = ancestors.to_vec();
    let mut next = 0;
    while let Some(parent) = family.get(next) {
        let mut own = children.remove(parent).unwrap_or_default();
        own.retain(|child| *child != std::process::id() && !ancestors.contains(child));
        family.extend(own);
        next += 1;
    }
    Ok(family.split_off(ancestors.len()))
}

/// The processes that have not exited, by the id of their parent.
fn children_by_parent() -> io::Result<HashMap<u32, Vec<u32>>> {
    let mut children: HashMap<u32, Vec<u32>> = HashMap::new();
    for pid in numbers_in("/proc")? {
        if let Ok(status) = Status::of(pid)
            && (!status.is_zombie() || status.number("Threads") > 1)
        {
            children.entry(status.number("PPid")).or_default().push(pid);
        }
    }
    Ok(children)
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
    /// Reads it for one thread.
    pub fn of(tid: u32) -> io::Result<Status> {
        Ok(Status(String::from_utf8_lossy(&fs::read(format!("/proc/{tid}/status"))?).into_owned()))
    }

    /// The text after a name, or nothing if this kernel lacks it.
    pub fn field(&self, name: &str) -> &str {
        let value = self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap_or_default().trim()
    }

    /// A field that is one number, or 0 if this kernel lacks it.
    pub fn number(&self, name: &str) -> u32 {
        self.field(name).parse().unwrap_or(0)
    }

    /// A field that is a set of signals or capabilities. Bit 0 stands for signal 1.
    pub fn bits(&self, name: &str) -> u64 {
        u64::from_str_radix(self.field(name), 16).unwrap_or(0)
    }

    /// Whether the thread has exited, though it has not been reaped.
    pub fn is_zombie(&self) -> bool {
        self.field("State").starts_with(['Z', 'X'])
    }

    /// Whether job control or a tracer has stopped it.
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
