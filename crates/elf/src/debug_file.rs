//! Finds separate debug info where gdb does, and makes sure that it is of this very build.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use crate::bytes::string_at;
use crate::{Elf, compression};

const SYSTEM_DEBUG_DIR: &str = "/usr/lib/debug";
const SYSTEM_LIBRARY_DIRS: [&str; 4] = ["/lib", "/lib64", "/usr/lib", "/usr/lib64"];

/// Where to look for debug info, besides the usual places.
#[derive(Clone, Debug, Default)]
pub struct DebugSearch {
    /// Searched first. Each is laid out like `/usr/lib/debug`, or simply holds the files.
    pub dirs: Vec<PathBuf>,
    /// The root of the object's mount namespace, such as `/proc/PID/root`.
    pub root: Option<PathBuf>,
}

impl DebugSearch {
    /// A path as the object's process sees it, and then as this one does.
    pub fn views(&self, path: &Path) -> Vec<PathBuf> {
        let rooted =
            self.root.iter().filter_map(|root| Some(root.join(path.strip_prefix("/").ok()?)));
        rooted.chain([path.to_owned()]).collect()
    }

    /// The folders that are laid out like `/usr/lib/debug`.
    pub fn debug_dirs(&self) -> Vec<PathBuf> {
        [self.dirs.clone(), self.views(Path::new(SYSTEM_DEBUG_DIR))].concat()
    }

    /// Where the debug file with this build id may be.
    pub fn by_build_id(&self, id: &[u8]) -> Vec<PathBuf> {
        let Some((first, rest)) = id.split_first() else { return Vec::new() };
        let name = format!(".build-id/{first:02x}/{}.debug", hex(rest));
        self.debug_dirs().iter().map(|dir| dir.join(&name)).collect()
    }

    fn by_file_name(&self, path: &Path) -> impl Iterator<Item = PathBuf> {
        self.dirs.iter().filter_map(move |dir| Some(dir.join(path.file_name()?)))
    }
}

/// A build id as it is usually written.
pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[derive(Default)]
pub(crate) struct DebugFiles {
    on_disk: OnceLock<Outcome>,
    downloaded: OnceLock<Option<Arc<Elf>>>,
}

#[derive(Default)]
struct Outcome {
    found: Option<Arc<Elf>>,
    /// The first file that was in the right place, but belongs to another build.
    mismatch: Option<PathBuf>,
}

impl Elf {
    /// Whether the file itself has DWARF.
    pub fn has_dwarf(&self) -> bool {
        self.has_section(".debug_info")
    }

    /// The separate file with this one's debug info. `None` if it has its own. If none is on disk
    /// and `DEBUGINFOD_URLS` is set, it is downloaded.
    pub fn debug_file(&self) -> Option<&Arc<Elf>> {
        let download = || {
            if self.has_dwarf() {
                return None;
            }
            self.search.download(self.build_id()?, self.name()).map(|file| self.adopt(file))
        };
        let on_disk = self.on_disk().found.as_ref();
        let whole = on_disk.filter(|file| file.has_dwarf());
        whole.or_else(|| self.cache.debug.downloaded.get_or_init(download).as_ref()).or(on_disk)
    }

    /// As [`Elf::debug_file`], but no download is started.
    pub fn local_debug_file(&self) -> Option<&Arc<Elf>> {
        let downloaded = self.cache.debug.downloaded.get().and_then(Option::as_ref);
        downloaded.or(self.on_disk().found.as_ref())
    }

    /// Where its debug info is sought.
    pub fn search(&self) -> &DebugSearch {
        &self.search
    }

    /// A debug file that was passed over because it belongs to another build.
    pub fn mismatched_debug_file(&self) -> Option<&Path> {
        self.on_disk().mismatch.as_deref()
    }

    /// For a stripped file: another that has its symbol table.
    pub(crate) fn symbol_file(&self) -> Option<Arc<Elf>> {
        // Every trace reads the symbols of the system's libraries, and few probe their insides.
        let is_system = SYSTEM_LIBRARY_DIRS.iter().any(|dir| self.path().starts_with(dir));
        let is_incidental = !self.is_program() && (is_system || !self.path().is_absolute());
        let separate = if is_incidental { self.local_debug_file() } else { self.debug_file() };
        let separate = separate.filter(|file| file.has_symbol_table());
        separate.cloned().or_else(|| self.mini_debug_info().map(Arc::new))
    }

    fn mini_debug_info(&self) -> Option<Elf> {
        let bytes = compression::unpack_file(self.section(".gnu_debugdata")?.data).ok()??;
        Elf::from_bytes(bytes, self.name()).ok()
    }

    /// The name of the [`Elf::supplement`], if it has one.
    pub fn supplement_name(&self) -> Option<&str> {
        self.supplement_link().map(|(name, _)| name).filter(|name| !name.is_empty())
    }

    /// The file into which dwz moved what this one shares with others.
    pub fn supplement(&self) -> Option<Elf> {
        let (name, id) = self.supplement_link()?;
        let mut paths = self.search.by_build_id(id);
        paths.extend(self.companions(Path::new(name)));
        if let Ok(rest) = Path::new(name).strip_prefix(SYSTEM_DEBUG_DIR) {
            paths.extend(self.search.dirs.iter().map(|dir| dir.join(rest)));
        }
        let mut files = paths.iter().filter_map(|path| Elf::open_with(path, &self.search).ok());
        let on_disk =
            files.find(|f| f.build_id() == Some(id) || f.supplement_link() == Some(("", id)));
        on_disk.or_else(|| self.search.download(id, self.name()))
    }

    /// The supplement's name and id, in GNU's form or DWARF 5's. In the latter the supplement
    /// itself has the same id with no name.
    fn supplement_link(&self) -> Option<(&str, &[u8])> {
        // `.debug_sup` has a version and a flag before the name, and a length before the id.
        let (link, gap) = match self.section(".gnu_debugaltlink") {
            Some(section) => (section.data, 1),
            None => (self.section(".debug_sup")?.data.get(3..)?, 2),
        };
        let name = string_at(link, 0)?;
        Some((name, link.get(name.len() + gap..)?))
    }

    /// The places where a file that this one names might be, such as a `.dwo` or a `.dwp`.
    pub fn companions(&self, named: &Path) -> Vec<PathBuf> {
        let folder = self.folder();
        let mut paths = self.search.views(&folder.join(named));
        paths.extend(named.file_name().iter().flat_map(|n| self.search.views(&folder.join(n))));
        paths.extend(self.search.by_file_name(named));
        paths
    }

    /// The folder that the file is really in, once links are followed.
    fn folder(&self) -> PathBuf {
        // Links in another mount namespace cannot be followed from this one.
        let real = if self.search.root.is_none() { self.path().canonicalize().ok() } else { None };
        real.as_deref().unwrap_or(self.path()).parent().unwrap_or(Path::new("")).to_owned()
    }

    fn on_disk(&self) -> &Outcome {
        self.cache.debug.on_disk.get_or_init(|| {
            let mut outcome = Outcome::default();
            if self.has_dwarf() {
                return outcome;
            }
            for path in self.debug_file_paths() {
                let Ok(file) = Elf::open_with(&path, &self.search) else { continue };
                if !self.is_same_build(&file) {
                    log::info!("{} is of another build of {}", path.display(), self.name());
                    outcome.mismatch.get_or_insert(path);
                } else if file.has_dwarf() {
                    log::info!("the debug info of {} is in {}", self.name(), path.display());
                    return Outcome { found: Some(self.adopt(file)), mismatch: None };
                } else if file.has_symbol_table() && outcome.found.is_none() {
                    outcome.found = Some(self.adopt(file));
                }
            }
            outcome
        })
    }

    /// Gives a module's debug file the same section addresses as the module.
    fn adopt(&self, file: Elf) -> Arc<Elf> {
        let address_of =
            |name: &str| Some(self.sections().iter().find(|s| &*s.name == name)?.address.0);
        Arc::new(file.with_section_addresses(address_of))
    }

    fn debug_file_paths(&self) -> Vec<PathBuf> {
        let mut paths = self.build_id().map(|id| self.search.by_build_id(id)).unwrap_or_default();
        let folder = self.folder();
        let mirrored = folder.strip_prefix("/").unwrap_or(&folder);
        let module = self.name().split_inclusive(".ko").next().unwrap_or_default();
        let names = match self.debug_link() {
            Some((name, _)) => vec![name.to_owned()],
            None if self.build_id().is_some() => vec![format!("{module}.debug"), module.to_owned()],
            None => Vec::new(),
        };
        for name in names {
            paths.extend(self.search.by_file_name(Path::new(&name)));
            if name != **self.name() {
                paths.extend(self.search.views(&folder.join(&name)));
            }
            paths.extend(self.search.views(&folder.join(".debug").join(&name)));
            for dir in self.search.debug_dirs() {
                paths.push(dir.join(mirrored).join(&name));
                // Packages still use `/lib` where the file system has `/usr/lib`.
                paths.extend(mirrored.strip_prefix("usr").map(|rest| dir.join(rest).join(&name)));
            }
        }
        paths
    }

    /// The name and the checksum in `.gnu_debuglink`.
    fn debug_link(&self) -> Option<(&str, u32)> {
        let link = self.section(".gnu_debuglink")?.data;
        let name = string_at(link, 0)?;
        Some((name, u32::from_le_bytes(*link.last_chunk()?)))
    }

    fn is_same_build(&self, other: &Elf) -> bool {
        match (self.build_id(), other.build_id()) {
            (Some(ours), Some(theirs)) => ours == theirs,
            _ => self.debug_link().is_some_and(|(_, sum)| sum == crc32fast::hash(&other.data)),
        }
    }
}
