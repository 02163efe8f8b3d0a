//! Finds the objects that a process has mapped, and opens their files.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use callscope_elf::{DebugSearch, Elf};
use callscope_model::{Address, Bias, FileAddress, Reason, Refusal};
use callscope_sys::memory::Memory;
use callscope_sys::page_size;
use callscope_sys::procfs::{self, Mapping};
use rustc_hash::{FxHashMap, FxHashSet};

const VDSO: &str = "[vdso]";

/// An object as one process has it.
#[derive(Clone)]
pub struct MappedObject {
    /// Its file.
    pub elf: Arc<Elf>,
    /// It is the program, and not a library.
    pub is_program: bool,
    /// What to add to its file addresses.
    pub bias: u64,
    /// The number of its file.
    pub inode: u64,
}

impl MappedObject {
    /// Its addresses in the process.
    pub fn range(&self) -> Range<u64> {
        self.elf.loaded_range(self.bias)
    }

    /// Whether it is the same file at the same place.
    pub fn is(&self, other: &MappedObject) -> bool {
        Arc::ptr_eq(&self.elf, &other.elf) && self.bias == other.bias
    }

    /// Whether the program has moved the code to anonymous memory at the same addresses, as some
    /// do to get huge pages. The rest of the object then still comes from its file.
    fn runs_from_copy(&self, mappings: &[Mapping]) -> bool {
        let range = self.range();
        let inside = || mappings.iter().filter(|mapping| range.contains(&mapping.range.start));
        inside().any(|it| it.inode == self.inode)
            && inside().any(|it| it.executable && it.inode == 0)
    }

    /// The first address at which the process's code is not the file's.
    pub fn first_difference(&self, memory: &Memory) -> Option<FileAddress> {
        self.elf.code_ranges().into_iter().find_map(|range| {
            let expected = self.elf.bytes_at(range.start, range.end - range.start)?;
            let mut live = vec![0; expected.len()];
            memory.read(Bias(self.bias).to_process(range.start), &mut live).ok()?;
            let offset = (live != expected)
                .then(|| live.iter().zip(expected).position(|(a, b)| a != b))??;
            Some(range.start + offset as u64)
        })
    }

    /// A refusal for the function at `address`, or without one for the whole object.
    pub fn refusal(
        &self,
        address: Option<u64>,
        reason: Reason,
        message: &str,
        remedy: &str,
    ) -> Refusal {
        let code = address
            .and_then(|address| self.elf.function_at(FileAddress(address.wrapping_sub(self.bias))));
        let symbol = code.and_then(|code| self.elf.symbols().get(code.symbol?));
        Refusal {
            function: symbol.map_or("*".to_owned(), |symbol| {
                callscope_names::source_name(symbol.name.as_str())
            }),
            object: self.elf.name().to_string(),
            reason,
            message: message.to_owned(),
            remedy: remedy.to_owned(),
        }
    }
}

/// Device, inode, size and time of modification. Unlike a `Stamp`, it outlasts a renaming.
type Identity = (u64, u64, u64, i64, i64);

/// Every file opened so far. Processes that run the same file share its analysis.
pub struct Files {
    search: DebugSearch,
    /// `None` for a file that is not an object.
    opened: FxHashMap<Identity, Option<Arc<Elf>>>,
    vdso: Option<Option<Arc<Elf>>>,
}

impl Files {
    /// None has been opened yet.
    pub fn new(search: DebugSearch) -> Files {
        Files { search, opened: FxHashMap::default(), vdso: None }
    }

    /// The objects among these mappings, the program first. Those `known` are not opened again.
    pub fn objects_in(
        &mut self,
        tid: u32,
        mappings: &[Mapping],
        known: &[MappedObject],
        refusals: &mut Vec<Refusal>,
    ) -> Vec<MappedObject> {
        let entry = procfs::auxiliary(tid, libc::AT_ENTRY).unwrap_or(0);
        // So it is for `ld.so PROGRAM`, where the loader is what was executed.
        let has_no_interpreter = procfs::auxiliary(tid, libc::AT_BASE) == Some(0);
        let mut objects: Vec<MappedObject> = Vec::new();
        // Writing to a shared mapping would change the file.
        let is_code = |mapping: &&Mapping| mapping.executable && mapping.private;
        for mapping in
            mappings.iter().filter(is_code).filter(|m| m.inode != 0 || m.path == Path::new(VDSO))
        {
            let covers = |object: &&MappedObject| {
                object.inode == mapping.inode
                    && object.range().contains(&(mapping.range.end - page_size()))
            };
            if objects.iter().any(|object| covers(&object)) || is_copy(mapping, mappings) {
                continue;
            }
            let is_executed =
                mappings.iter().any(|m| m.range.contains(&entry) && m.inode == mapping.inode);
            let is_unmoved =
                |object: &&MappedObject| bias_of(&object.elf, mapping) == Some(object.bias);
            match known.iter().filter(covers).find(is_unmoved) {
                Some(object) => objects.push(object.clone()),
                None => match self.open(tid, mapping, is_executed) {
                    Ok(elf) => objects.extend(elf.and_then(|elf| {
                        Some(MappedObject {
                            bias: bias_of(&elf, mapping)?,
                            is_program: if is_executed {
                                !is_loader(&elf)
                            } else {
                                has_no_interpreter && elf.is_program()
                            },
                            elf,
                            inode: mapping.inode,
                        })
                    })),
                    // A process that has just exited has nothing left to trace.
                    Err(_) if procfs::Status::of(tid).map_or(true, |status| status.is_zombie()) => {
                    }
                    Err(error) => refusals.push(unreadable(mapping, &error)),
                },
            }
        }
        for object in known {
            if !objects.iter().any(|found| found.is(object)) && object.runs_from_copy(mappings) {
                objects.push(object.clone());
            }
        }
        objects.sort_by_key(|object| !object.is_program);
        objects
    }

    /// Takes out the files that have been deleted, but for those `in_use`. While one is kept, so
    /// is its disk space.
    pub fn take_deleted(&mut self, in_use: &FxHashSet<*const Elf>) -> Vec<Arc<Elf>> {
        // If this cannot be read, the files are only kept for longer.
        let own = procfs::mappings(std::process::id()).unwrap_or_default();
        let deleted: FxHashSet<u64> =
            own.iter().filter(|it| it.deleted).map(|it| it.inode).collect();
        let unused = self.opened.extract_if(|(_, inode, ..), elf| {
            let is_unused = |elf: &Arc<Elf>| !in_use.contains(&Arc::as_ptr(elf));
            deleted.contains(inode) && elf.as_ref().is_some_and(is_unused)
        });
        unused.filter_map(|(_, elf)| elf).collect()
    }

    fn open(
        &mut self,
        tid: u32,
        mapping: &Mapping,
        is_executed: bool,
    ) -> io::Result<Option<Arc<Elf>>> {
        if mapping.inode == 0 {
            return Ok(self.vdso.get_or_insert_with(own_vdso).clone());
        }
        let search = DebugSearch { root: other_root(tid), ..self.search.clone() };
        // These two links lead to the very file, but the second needs privilege.
        let links = [
            is_executed.then(|| format!("/proc/{tid}/exe")),
            Some(format!(
                "/proc/{tid}/map_files/{:x}-{:x}",
                mapping.range.start, mapping.range.end
            )),
        ];
        let paths = if mapping.deleted { Vec::new() } else { search.views(&mapping.path) };
        let candidates = links.into_iter().flatten().map(PathBuf::from).chain(paths);
        let first_to_open = |earlier: io::Result<File>, path| earlier.or_else(|_| File::open(path));
        let file = candidates.fold(Err(io::ErrorKind::NotFound.into()), first_to_open)?;
        let meta = file.metadata()?;
        let identity = (meta.dev(), meta.ino(), meta.size(), meta.mtime(), meta.mtime_nsec());
        let parse = || Elf::from_file(file, &mapping.path, &search).ok().map(Arc::new);
        Ok(self.opened.entry(identity).or_insert_with(parse).clone())
    }
}

/// Whether a file is a dynamic loader.
fn is_loader(elf: &Elf) -> bool {
    !elf.is_program() && elf.symbols_named("_dl_debug_state").next().is_some()
}

/// Whether this is some code of a file that is also loaded as an object, mapped a second time by
/// the program itself.
fn is_copy(code: &Mapping, mappings: &[Mapping]) -> bool {
    let is_loaded = |mapping: &Mapping| mapping.is_beside_its_data(mappings);
    let mut same_file = mappings.iter().filter(|it| it.executable && it.inode == code.inode);
    code.inode != 0 && !is_loaded(code) && same_file.any(is_loaded)
}

/// The root of the thread's mount namespace, unless that is this process's too.
fn other_root(tid: u32) -> Option<PathBuf> {
    let namespace = |tid: u32| std::fs::read_link(format!("/proc/{tid}/ns/mnt")).ok();
    (namespace(tid) != namespace(std::process::id())).then(|| format!("/proc/{tid}/root").into())
}

/// Every 64-bit process on a machine has the same one.
fn own_vdso() -> Option<Arc<Elf>> {
    let own = std::process::id();
    let mapping =
        procfs::mappings(own).ok()?.into_iter().find(|mapping| mapping.path == Path::new(VDSO))?;
    let mut bytes = vec![0; (mapping.range.end - mapping.range.start) as usize];
    Memory::open(own).read(Address(mapping.range.start), &mut bytes).ok()?;
    Elf::from_bytes(bytes, "linux-vdso.so.1").ok().map(Arc::new)
}

fn bias_of(elf: &Elf, mapping: &Mapping) -> Option<u64> {
    let mapped = mapping.offset..mapping.offset + (mapping.range.end - mapping.range.start);
    let mut code = elf.segments().iter().filter(|segment| segment.executable);
    let segment = code
        .find(|s| s.offset < mapped.end && mapped.start < s.offset.saturating_add(s.file_size))?;
    Some(
        mapping
            .range
            .start
            .wrapping_sub(mapping.offset)
            .wrapping_add(segment.offset)
            .wrapping_sub(segment.address.0),
    )
}

fn unreadable(mapping: &Mapping, error: &io::Error) -> Refusal {
    let why = if mapping.deleted {
        "it has been deleted or replaced".to_owned()
    } else {
        error.to_string()
    };
    Refusal {
        function: "*".to_owned(),
        object: mapping.path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
        reason: Reason::Permission,
        message: format!("cannot read {}: {why}", mapping.path.display()),
        remedy: "run callscope as root, which can read the copy that is mapped".to_owned(),
    }
}
