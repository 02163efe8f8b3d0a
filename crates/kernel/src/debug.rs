//! Finds the DWARF of vmlinux or of a module, and relates its addresses to those at run time.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use callscope_dwarf::Dwarf;
use callscope_elf::Elf;
use callscope_lines::Lines;
use callscope_model::{FileAddress, Reason};

use crate::Error;
use crate::image::Image;
use crate::reserved::{Reserved, Veto};

pub struct DebugInfo {
    pub lines: Lines,
    /// What to add to an address in the file to get one in the image. A module's sections are
    /// placed one by one, so it is not zero only for a running vmlinux.
    pub bias: u64,
    pub elf: Arc<Elf>,
    reserved: OnceLock<Reserved>,
}

impl DebugInfo {
    /// `Err` says what to install.
    pub fn find(image: &Image) -> Result<DebugInfo, Error> {
        let build_id = image.build_id();
        let mut other_build = None;
        let paths = std::iter::once_with(|| candidates(image, build_id.as_deref())).flatten();
        let files = paths.filter_map(|path| Elf::open_with(&path, image.system.search()).ok());
        let download = || image.system.search().download(build_id.as_deref()?, &image.name);
        let files = files.chain(std::iter::once_with(download).flatten());
        // Two files that both lack a build id need not be of one build.
        let files = files.filter(|elf| elf.build_id().is_some());
        let placed = files.map(|elf| match elf.build_id() == build_id.as_deref() {
            true => Arc::new(elf.with_section_addresses(|name| image.section_address(name))),
            false => Arc::new(elf),
        });
        for elf in image.origin.file().cloned().into_iter().chain(placed) {
            if elf.build_id() != build_id.as_deref() {
                other_build = other_build.or(elf.has_dwarf().then(|| elf.path().to_owned()));
            // A file with nothing but debug info is reached through the one with the code.
            } else if elf.has_section(".text") {
                if let Some(dwarf) = Dwarf::load(&elf).map_err(|error| damaged(&error))? {
                    return Ok(DebugInfo::new(image, elf, dwarf));
                }
                other_build = other_build.or(elf.mismatched_debug_file().map(Path::to_owned));
            }
        }
        Err(absent(image, other_build))
    }

    fn new(image: &Image, elf: Arc<Elf>, dwarf: Dwarf) -> DebugInfo {
        let slide =
            || Some(image.symbols.address("_stext")?.wrapping_sub(elf.section(".text")?.address.0));
        let lines = Lines::new(dwarf, callscope_sites::processor(elf.architecture()));
        DebugInfo { lines, bias: slide().unwrap_or(0), elf, reserved: OnceLock::new() }
    }

    pub fn dwarf(&self) -> &Dwarf {
        self.lines.dwarf()
    }

    pub fn file_address(&self, address: u64) -> FileAddress {
        FileAddress(address.wrapping_sub(self.bias))
    }

    /// `None` for one of a module's per-CPU variables, since the kernel does not say where it has
    /// put their section.
    pub fn image_address(&self, FileAddress(address): FileAddress) -> Option<u64> {
        if address >> 63 == 1 {
            return Some(address.wrapping_add(self.bias));
        }
        // Up to Linux 6.14, the kernel's own per-CPU variables count from zero wherever it is loaded.
        (!self.elf.is_relocatable()).then_some(address)
    }

    /// Whether the debug info may have this name. Its strings are a fiftieth of the whole.
    pub fn names(&self, name: &str) -> bool {
        // A name that is no longer than a reference to it is written in place.
        const LONGEST_IN_PLACE: usize = 3;
        let file = self.elf.debug_file().unwrap_or(&self.elf);
        let strings = file.section(".debug_str").filter(|_| name.len() > LONGEST_IN_PLACE);
        strings.is_none_or(|strings| {
            memchr::memmem::find(strings.data, format!("{name}\0").as_bytes()).is_some()
        })
    }

    /// Why the instruction at a file address takes no kprobe, if it does not.
    pub fn veto(&self, address: FileAddress) -> Option<Veto> {
        self.reserved.get_or_init(|| Reserved::read(&self.elf)).veto(self.lines.code(), address)
    }
}

/// Where distributions and `make` leave the file, and where a module's author has it.
fn candidates(image: &Image, build_id: Option<&[u8]>) -> Vec<PathBuf> {
    let system = &image.system;
    let release = image.release();
    let modules = Path::new("lib/modules").join(&release);
    let mut debug = Vec::new();
    let mut plain = Vec::new();
    if image.is_vmlinux() {
        let places = [format!("boot/vmlinux-{release}").into(), modules.join("vmlinux")];
        debug.extend(
            places.iter().cloned().chain([format!("vmlinux-{release}").into(), "vmlinux".into()]),
        );
        plain.extend(places.into_iter().chain([modules.join("build/vmlinux")]));
    } else {
        let own_path = image.origin.file().and_then(|elf| elf.path().to_str());
        let own = own_path.and_then(|path| Some(path.split_once(&format!("/{release}/"))?.1));
        if let Some(file) = own.or_else(|| system.installed().relative_path(&image.name)) {
            let unpacked = file.split_inclusive(".ko").next().unwrap_or(file);
            debug.push(modules.join(unpacked));
            plain.push(modules.join("build").join(unpacked.trim_start_matches("kernel/")));
            plain.push(modules.join(file));
        }
        let spellings = [image.name.to_string(), image.name.replace('_', "-")];
        debug.extend(spellings.map(|name| PathBuf::from(name + ".ko")));
    }
    let mut folders = system.search().debug_dirs();
    folders.extend((!image.is_vmlinux()).then(|| ".".into()));
    let in_folders = folders.iter().flat_map(|folder| debug.iter().map(|path| folder.join(path)));
    let by_id = system.search().by_build_id(build_id.unwrap_or_default()).into_iter();
    by_id.chain(in_folders).chain(plain.iter().map(|path| system.root().join(path))).collect()
}

fn absent(image: &Image, other_build: Option<PathBuf>) -> Error {
    let name = &image.name;
    let release = image.release();
    let message = match other_build {
        Some(path) => format!("the debug info in {} is of another build of {name}", path.display()),
        None => format!("there is no debug info for {name}"),
    };
    let package = match release {
        _ if release.contains(".fc") || release.contains(".el") => {
            format!("kernel-debuginfo-{release}")
        }
        _ if release.ends_with("-generic") => format!("linux-image-{release}-dbgsym"),
        _ => format!("linux-image-{release}-dbg"),
    };
    let remedy =
        format!("install {package}, set DEBUGINFOD_URLS, or name its folder with --debug-dir");
    Error::new(Reason::NoDebugInfo, message, remedy)
}

fn damaged(error: &dyn std::fmt::Display) -> Error {
    Error::new(Reason::NoDebugInfo, error.to_string(), "install the debug info again")
}
