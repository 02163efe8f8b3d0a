//! The files in which the running kernel describes itself.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{fs, io};

use callscope_elf::DebugSearch;
use callscope_model::Reason;
use rustc_hash::FxHashMap;

use crate::Error;
use crate::installed::Installed;
use crate::kcore::Kcore;
use crate::symbols::VMLINUX;

const TRACEFS: [&str; 2] = ["sys/kernel/tracing", "sys/kernel/debug/tracing"];
const MOUNT_TRACEFS: &str = "mount it: mount -t tracefs tracefs /sys/kernel/tracing";

/// A loaded module. One that is unloaded and loaded again may have another address.
#[derive(Clone, Debug)]
pub struct LoadedModule {
    pub name: String,
    address: String,
    is_in_use: bool,
    pub is_out_of_tree: bool,
}

impl LoadedModule {
    /// Whether its user may well mean to unload it.
    pub fn may_be_unloaded(&self) -> bool {
        self.is_out_of_tree || !self.is_in_use
    }
}

impl PartialEq for LoadedModule {
    fn eq(&self, other: &LoadedModule) -> bool {
        self.name == other.name && self.address == other.address
    }
}

/// The running kernel while it has one set of modules.
pub struct System {
    root: PathBuf,
    search: DebugSearch,
    installed: OnceLock<Installed>,
    kcore: OnceLock<io::Result<Kcore>>,
    traceable: OnceLock<Result<FxHashMap<String, String>, Error>>,
    blacklist: OnceLock<Vec<Range<u64>>>,
}

impl System {
    /// `root` holds `proc`, `sys` and `lib/modules`.
    pub fn new(root: &Path, search: &DebugSearch) -> System {
        let (traceable, blacklist, installed, kcore) = Default::default();
        System {
            root: root.to_owned(),
            search: search.clone(),
            traceable,
            blacklist,
            installed,
            kcore,
        }
    }

    pub fn search(&self) -> &DebugSearch {
        &self.search
    }

    pub fn installed(&self) -> &Installed {
        self.installed.get_or_init(|| Installed::read(&self.root, &self.release()))
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// As `uname -r` prints it.
    pub fn release(&self) -> String {
        self.optional("proc/sys/kernel/osrelease").trim().to_owned()
    }

    pub fn kallsyms(&self) -> Result<String, Error> {
        let text = self.text("proc/kallsyms", "use a kernel built with CONFIG_KALLSYMS")?;
        if text.lines().any(|line| !line.starts_with("0000000000000000")) {
            return Ok(text);
        }
        Err(Error::new(
            Reason::Permission,
            "the kernel hides the addresses in /proc/kallsyms",
            "run as root, with the sysctl kernel.kptr_restrict at 0 or 1",
        ))
    }

    /// The modules that have finished loading.
    pub fn modules(&self) -> Vec<LoadedModule> {
        let module = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
            [name, _, users, _, "Live", address, ref taints @ ..] => Some(LoadedModule {
                name: name.to_owned(),
                address: address.to_owned(),
                is_in_use: users != "0",
                is_out_of_tree: taints.iter().any(|letters| letters.contains('O')),
            }),
            _ => None,
        };
        self.optional("proc/modules").lines().filter_map(module).collect()
    }

    /// The names of an object's functions that have an ftrace site, a line each, by address.
    ///
    /// The `_addrs` variant of this list would spare the matching by order, but it takes the kernel
    /// twice as long to write, and Linux 6.1 lacks it.
    pub fn traceable(&self, object: &str) -> Result<&str, Error> {
        let read = || {
            let path = self.tracefs()?.join("available_filter_functions");
            let text = self.text(path, "use a kernel built with CONFIG_DYNAMIC_FTRACE")?;
            let mut lists = FxHashMap::<&str, String>::default();
            for line in text.lines().filter(|line| !line.starts_with("__ftrace_invalid_address")) {
                let in_module = line.strip_suffix(']').and_then(|line| line.split_once(" ["));
                let (name, object) = in_module.unwrap_or((line, VMLINUX));
                lists.entry(object).or_default().extend([name, "\n"]);
            }
            Ok(lists.into_iter().map(|(object, list)| (object.to_owned(), list)).collect())
        };
        let lists = self.traceable.get_or_init(read).as_ref().map_err(Error::clone)?;
        Ok(lists.get(object).map_or("", String::as_str))
    }

    /// Where the kernel refuses kprobes. Empty unless debugfs is mounted.
    pub fn blacklist(&self) -> &[Range<u64>] {
        self.blacklist.get_or_init(|| {
            let range = |line: &str| {
                let (start, end) = line.split_whitespace().next()?.split_once('-')?;
                Some(address(start)?..address(end)?)
            };
            self.optional("sys/kernel/debug/kprobes/blacklist").lines().filter_map(range).collect()
        })
    }

    pub fn memory(&self, range: Range<u64>) -> Result<Vec<u8>, Error> {
        let path = self.root.join("proc/kcore");
        let failed =
            |error: &io::Error| Error::reading(&path, error, "name whole functions to probe");
        let kcore = self.kcore.get_or_init(|| Kcore::open(&path)).as_ref().map_err(failed)?;
        kcore.read(range).map_err(|error| failed(&error))
    }

    pub fn btf(&self, object: &str) -> Option<Vec<u8>> {
        fs::read(self.root.join("sys/kernel/btf").join(object)).ok()
    }

    pub fn build_id(&self, object: &str) -> Option<Vec<u8>> {
        const BUILD_ID_NOTE: &[u8] = b"\x03\0\0\0GNU\0";
        let path = match object {
            VMLINUX => "sys/kernel/notes".to_owned(),
            module => format!("sys/module/{module}/notes/.note.gnu.build-id"),
        };
        let notes = fs::read(self.root.join(path)).ok()?;
        // A note is the sizes of its name and its data, its type, its name and its data.
        (0..notes.len()).step_by(4).find_map(|start| {
            let (size, rest) = notes[start..].strip_prefix(b"\x04\0\0\0")?.split_first_chunk()?;
            Some(
                rest.strip_prefix(BUILD_ID_NOTE)?
                    .get(..u32::from_le_bytes(*size) as usize)?
                    .to_vec(),
            )
        })
    }

    pub fn section_address(&self, module: &str, section: &str) -> Option<u64> {
        address(&self.optional(format!("sys/module/{module}/sections/{section}")))
    }

    /// Every tracepoint, as `CATEGORY:NAME`, a line each.
    pub fn tracepoints(&self) -> Result<String, Error> {
        let path = self.tracefs()?.join("available_events");
        self.text(path, "use a kernel built with CONFIG_EVENT_TRACING")
    }

    pub fn tracepoint_format(&self, category: &str, name: &str) -> Result<String, Error> {
        let path = self.tracefs()?.join(format!("events/{category}/{name}/format"));
        self.text(path, "its module may just have been unloaded")
    }

    /// The types of the file systems that are mounted from block devices.
    pub fn disk_file_systems(&self) -> Vec<String> {
        let mounts = self.optional("proc/mounts");
        let disks = mounts.lines().filter(|line| line.starts_with("/dev/"));
        disks.filter_map(|line| Some(line.split(' ').nth(2)?.to_owned())).collect()
    }

    fn tracefs(&self) -> Result<PathBuf, Error> {
        for folder in TRACEFS {
            let path = self.root.join(folder);
            match fs::metadata(path.join("trace")) {
                Ok(_) => return Ok(folder.into()),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(Error::reading(&path, &error, MOUNT_TRACEFS)),
            }
        }
        Err(Error::new(Reason::Unsupported, "tracefs is not mounted", MOUNT_TRACEFS))
    }

    fn text(&self, path: impl AsRef<Path>, remedy: &str) -> Result<String, Error> {
        let path = self.root.join(path);
        let bytes = fs::read(&path).map_err(|error| Error::reading(&path, &error, remedy))?;
        Ok(String::from_utf8(bytes)
            .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
    }

    /// Empty if it cannot be read.
    fn optional(&self, path: impl AsRef<Path>) -> String {
        self.text(path, "").unwrap_or_default()
    }
}

fn address(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok()
}

/// The `format` file of one of the running kernel's tracepoints.
pub fn running_tracepoint_format(category: &str, name: &str) -> Result<String, Error> {
    System::new(Path::new("/"), &DebugSearch::default()).tracepoint_format(category, name)
}
