//! Finds the files in which uprobes are to be placed.
//!
//! A uprobe belongs to a file, not to a process, so it can be in place before the file is mapped.
//! That is the only way to be in time, as nothing holds a process still while probes are placed.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use callscope_elf::{DebugSearch, Elf};
use callscope_mapped::{Files, MappedObject};
use callscope_probe::{Pattern, Request, objects_of};
use callscope_sys::procfs;

use crate::error::{Error, Result};

/// A program that imports none of these runs in one process.
#[rustfmt::skip]
const STARTS_PROCESSES: [&str; 10] = [
    "fork", "_Fork", "vfork", "clone", "daemon", "forkpty", "posix_spawn", "posix_spawnp", "popen", "system",
];

pub struct OpenObject {
    pub elf: Arc<Elf>,
    pub is_program: bool,
    /// Names the very file that was read, even once it is replaced or in another mount namespace.
    pub file: File,
}

/// The file at `path` and the libraries that it needs.
pub fn with_libraries(path: &Path, search: &DebugSearch) -> Result<Vec<OpenObject>> {
    let cannot_open = |path: &Path, source| Error::Open { path: path.to_owned(), source };
    let path = path.canonicalize().map_err(|error| cannot_open(path, error))?;
    let mut objects = Vec::new();
    for elf in objects_of(&path, search)? {
        let file = File::open(elf.path()).map_err(|error| cannot_open(elf.path(), error))?;
        objects.push(OpenObject { is_program: objects.is_empty() && elf.is_program(), elf, file });
    }
    Ok(objects)
}

/// The files that the request's probes name as their objects. With `anywhere`, a bare name is
/// sought among the files of all running processes, and on `PATH`.
pub fn named_paths(request: &Request, anywhere: bool) -> BTreeSet<PathBuf> {
    let specs = request.probes.iter().chain(&request.triggers);
    let specs = specs.filter(|spec| spec.provider.is_user());
    let (paths, names): (Vec<&Pattern>, _) = specs
        .filter_map(|spec| spec.object.as_ref())
        .partition(|object| object.literal().is_some_and(|literal| literal.contains('/')));
    let mut found: BTreeSet<PathBuf> = paths.iter().map(|path| path.as_str().into()).collect();
    if anywhere && !names.is_empty() {
        let is_named = |path: &PathBuf| {
            let file_name = path.file_name().unwrap_or_default().to_string_lossy();
            names.iter().any(|name| name.matches_file_name(&file_name))
        };
        found.extend(mapped_anywhere().into_iter().filter(is_named));
        let folders = std::env::var_os("PATH").unwrap_or_default();
        found.extend(names.iter().filter_map(|name| {
            let folders = std::env::split_paths(&folders).chain([".".into()]);
            folders.map(|folder| folder.join(name.as_str())).find(|path| path.is_file())
        }));
    }
    // A path may also be the last components of that of a library.
    found.retain(|path| anywhere || path.exists());
    found
}

fn mapped_anywhere() -> BTreeSet<PathBuf> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mappings = pids.flat_map(|pid| procfs::mappings(pid).unwrap_or_default());
    let code = mappings.filter(|mapping| mapping.executable && mapping.inode != 0);
    let paths: BTreeSet<PathBuf> = code.map(|mapping| mapping.path).collect();
    paths.into_iter().filter(|path| path.is_file()).collect()
}

/// Whether the children of a process with these objects may run their code.
pub fn may_fork<'a>(objects: impl IntoIterator<Item = &'a OpenObject>) -> bool {
    objects.into_iter().any(|OpenObject { elf, is_program, .. }| {
        // A static program has no imports to tell by.
        *is_program && elf.interpreter().is_none()
            || elf.imports().iter().any(|import| STARTS_PROCESSES.contains(&import.name.as_str()))
    })
}

/// Follows the objects that one process has mapped.
pub struct Watch {
    pub pid: u32,
    files: Files,
    mapped: Vec<MappedObject>,
}

impl Watch {
    pub fn new(pid: u32, search: &DebugSearch) -> Watch {
        Watch { pid, files: Files::new(search.clone()), mapped: Vec::new() }
    }

    /// The objects mapped since the last call, each with its load bias.
    pub fn newly_mapped(&mut self) -> Vec<(OpenObject, u64)> {
        let Some(tid) = procfs::live_thread(self.pid) else { return Vec::new() };
        let mappings = procfs::mappings(tid).unwrap_or_default();
        let now = self.files.objects_in(tid, &mappings, &self.mapped, &mut Vec::new());
        let before = std::mem::replace(&mut self.mapped, now);
        let open = |object: &MappedObject| {
            let addresses = object.elf.loaded_range(object.bias);
            let mut own = mappings.iter().filter(|it| it.inode != 0 && it.executable);
            let range = &own.find(|it| addresses.contains(&(it.range.end - 1)))?.range;
            let link = format!("/proc/{tid}/map_files/{:x}-{:x}", range.start, range.end);
            let file = File::open(link).or_else(|_| File::open(object.elf.path())).ok()?;
            let elf = Arc::clone(&object.elf);
            let is_program = object.is_program;
            Some((OpenObject { elf, is_program, file }, object.bias))
        };
        let new = self.mapped.iter().filter(|object| !before.iter().any(|old| old.is(object)));
        new.filter_map(open).collect()
    }
}
