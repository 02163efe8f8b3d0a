//! The libraries that a program would load, found without running it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use callscope_arch::Linux;
use callscope_elf::{DebugSearch, Elf, Error};
use callscope_model::Architecture;

/// Searched last, after the folders of `ld.so.conf`.
fn default_folders(architecture: Architecture) -> [PathBuf; 7] {
    let system = format!("{}-linux-gnu", Linux::of(architecture).name);
    [
        Path::new("/lib").join(&system),
        Path::new("/usr/lib").join(&system),
        "/lib64".into(),
        "/usr/lib64".into(),
        "/lib".into(),
        "/usr/lib".into(),
        // Where a cross compiler's libraries are.
        Path::new("/usr").join(&system).join("lib"),
    ]
}

/// The file at `path`, then the libraries that it needs, directly or not, in load order. A library
/// that cannot be found is left out.
pub fn objects_of(path: &Path, search: &DebugSearch) -> Result<Vec<Arc<Elf>>, Error> {
    let root = Arc::new(Elf::open_with(path, search)?);
    let libraries = libraries_of(&root, search);
    Ok([root].into_iter().chain(libraries).collect())
}

pub(crate) fn libraries_of(root: &Elf, search: &DebugSearch) -> Vec<Arc<Elf>> {
    let environment = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let environment: Vec<PathBuf> = std::env::split_paths(&environment).collect();
    let system = system_folders(root);
    let mut sought: Vec<String> = Vec::new();
    let mut newly_needed_by = |user: &Elf| {
        let mut found = Vec::new();
        let runpath = expand(user, user.runpath());
        let mut folders = Vec::new();
        if runpath.is_empty() {
            folders = [expand(user, user.rpath()), expand(root, root.rpath())].concat();
        }
        folders.extend(environment.iter().chain(&runpath).chain(&system).cloned());
        for name in user.needed() {
            if !sought.iter().any(|known| known == name) {
                sought.push(name.to_owned());
                found.extend(find(name, user, &folders, search).map(Arc::new));
            }
        }
        found
    };
    let mut libraries = newly_needed_by(root);
    let mut next = 0;
    while let Some(user) = libraries.get(next) {
        let needed = newly_needed_by(user);
        libraries.extend(needed);
        next += 1;
    }
    libraries
}

/// Whether a library is in a folder that every program's libraries are sought in.
pub(crate) fn is_in_shared_folder(library: &Path) -> bool {
    let folders = default_folders(Architecture::HOST);
    library.parent().is_some_and(|folder| folders.iter().any(|it| folder == it))
}

/// As the loader does, this passes over the files for other processors.
fn find(name: &str, user: &Elf, folders: &[PathBuf], search: &DebugSearch) -> Option<Elf> {
    // A process's maps, and so a trace, know a library by the file that its links lead to.
    let open = |path: &Path| {
        let library = Elf::open_with(&path.canonicalize().ok()?, search).ok()?;
        (library.architecture() == user.architecture()).then_some(library)
    };
    if name.contains('/') {
        return open(Path::new(name));
    }
    folders.iter().find_map(|folder| open(&folder.join(name)))
}

fn expand<'a>(owner: &Elf, folders: impl Iterator<Item = &'a str>) -> Vec<PathBuf> {
    let path = owner.path().canonicalize().unwrap_or_else(|_| owner.path().into());
    let origin = path.parent().unwrap_or(&path).to_string_lossy();
    let expand = |folder: &str| folder.replace("${ORIGIN}", &origin).replace("$ORIGIN", &origin);
    folders.map(|folder| expand(folder).into()).collect()
}

fn system_folders(root: &Elf) -> Vec<PathBuf> {
    let musl = root.interpreter().is_some_and(|loader| loader.contains("ld-musl"));
    let for_musl = format!("/etc/ld-musl-{}.path", Linux::of(root.architecture()).name);
    let mut lists = vec![PathBuf::from(if musl { &for_musl } else { "/etc/ld.so.conf" })];
    if !musl && let Ok(entries) = std::fs::read_dir("/etc/ld.so.conf.d") {
        lists.extend(entries.flatten().map(|entry| entry.path()));
        lists[1..].sort();
    }
    let texts: Vec<String> =
        lists.iter().filter_map(|list| std::fs::read_to_string(list).ok()).collect();
    let lines = texts.iter().flat_map(|text| text.split(['\n', ':'])).map(str::trim);
    let listed = lines.filter(|line| line.starts_with('/')).map(PathBuf::from);
    listed.chain(default_folders(root.architecture())).collect()
}
