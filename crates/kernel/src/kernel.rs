//! The running kernel, or a file of one, as probes see it.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use callscope_elf::{DebugSearch, Elf};
use callscope_model::{Address, Refusal, Shape, Symbol};
use callscope_probe::{Request, Spec};

use crate::Error;
use crate::awaited::Awaited;
use crate::btf::Btf;
use crate::image::{Image, Origin, module_info};
use crate::installed::module_name;
use crate::places::{Match, Search};
use crate::resolve::{Limits, Resolution, Resolver};
use crate::symbols::{Symbols, VMLINUX};
use crate::system::{LoadedModule, System};
use crate::tracepoint::Tracepoint;

/// Opening one reads next to nothing: each table is read when a probe first needs it.
pub struct Kernel {
    pub(crate) system: Arc<System>,
    modules: Vec<LoadedModule>,
    /// vmlinux and then the loaded modules.
    running: OnceLock<Result<Vec<Arc<Image>>, Error>>,
    /// Those, with the awaited modules in the place of any that have their names.
    pub(crate) images: OnceLock<Result<Vec<Arc<Image>>, Error>>,
    pub(crate) awaited: Vec<Awaited>,
    /// How many files of awaited modules have been read.
    pub(crate) builds_read: u32,
    btf: OnceLock<Option<Arc<Btf>>>,
    allocation_flags: OnceLock<Option<Shape>>,
    pub(crate) unmatched: Vec<Refusal>,
}

impl Kernel {
    /// The kernel that this process runs on.
    pub fn running(search: &DebugSearch) -> Kernel {
        Kernel::under(Path::new("/"), search)
    }

    /// The kernel that `proc`, `sys` and `lib/modules` under `root` describe.
    pub fn under(root: &Path, search: &DebugSearch) -> Kernel {
        let system = Arc::new(System::new(root, search));
        Kernel {
            modules: system.modules(),
            system,
            images: OnceLock::new(),
            running: OnceLock::new(),
            awaited: Vec::new(),
            builds_read: 0,
            btf: OnceLock::new(),
            allocation_flags: OnceLock::new(),
            unmatched: Vec::new(),
        }
    }

    /// The kernel or the module in a file, to be inspected. `None` if the file is neither.
    pub fn in_file(elf: &Arc<Elf>, search: &DebugSearch) -> Option<Kernel> {
        let name = match elf.has_section(".gnu.linkonce.this_module") {
            true => module_info(elf, "name").map_or_else(|| module_name(elf.name()), str::to_owned),
            false if elf.has_section("__ksymtab") && !elf.is_relocatable() => VMLINUX.to_owned(),
            false => return None,
        };
        let mut kernel = Kernel::running(search);
        let origin = Origin::File(elf.clone());
        let symbols = Symbols::from_elf(elf);
        kernel.running = Ok(vec![Image::new(&name, origin, symbols, &kernel.system, None)]).into();
        Some(kernel)
    }

    /// The targets of the request's kernel, syscall and tracepoint specs.
    pub fn resolve(&mut self, request: &Request, limits: &Limits) -> Result<Resolution, Error> {
        self.await_named(request)?;
        loop {
            let (mut resolution, unmatched) = Resolver::new(self, request, *limits).run()?;
            self.unmatched = unmatched;
            let objects = || resolution.targets.iter().map(|target| &*target.function.object);
            if !self.await_homes(request, objects()) {
                let notes = self.module_notes(objects());
                resolution.notes.extend(notes);
                return Ok(resolution);
            }
        }
    }

    /// Why specs of the last request gave no target. Those whose module is not loaded may yet.
    pub fn unmatched(&self) -> Vec<Refusal> {
        self.unmatched.clone()
    }

    /// Whether modules have been loaded, unloaded or rebuilt, so that a request should be resolved
    /// again.
    pub fn refresh(&mut self) -> Result<bool, Error> {
        let is_rebuilt = self.reread_awaited();
        let modules = self.system.modules();
        if modules == self.modules {
            return Ok(is_rebuilt);
        }
        self.images.take();
        self.system = Arc::new(System::new(self.system.root(), self.system.search()));
        let before = std::mem::replace(&mut self.modules, modules);
        if let Some(Ok(mut known)) = self.running.take() {
            let stayed =
                |name: &str| before.iter().any(|m| m.name == name && self.modules.contains(m));
            known.retain(|image| image.is_vmlinux() || stayed(&image.name));
            let new = self.modules.iter().filter(|module| !stayed(&module.name));
            let new: Vec<_> = new
                .filter_map(|module| {
                    Image::just_loaded(&module.name, self.awaited_path(&module.name), &known[0])
                })
                .collect();
            known.extend(new);
            self.running = self.read_images(&known).map(Ok)?.into();
        }
        Ok(true)
    }

    /// Every function, by address. Empty if the addresses are hidden.
    pub fn symbols(&self) -> Vec<Symbol> {
        let images = self.running_images().unwrap_or_default().iter();
        let code =
            images.flat_map(|image| image.symbols.code().iter().filter(|c| !image.is_freed(c)));
        let mut symbols: Vec<_> = code
            .map(|code| Symbol {
                address: code.range.start,
                size: u32::try_from(code.range.end - code.range.start).unwrap_or(u32::MAX),
                name: code.name.clone(),
            })
            .collect();
        symbols.sort_by_key(|symbol| symbol.address);
        symbols.dedup_by_key(|symbol| symbol.address);
        symbols
    }

    /// The address of a function or a variable, in the first image that has just one of that name.
    pub fn symbol_address(&self, name: &str) -> Result<Option<Address>, Error> {
        Ok(self.running_images()?.iter().find_map(|image| image.symbols.address(name)).map(Address))
    }

    /// The number by which perf events know a tracepoint.
    pub fn tracepoint_id(&self, category: &str, name: &str) -> Result<Option<u32>, Error> {
        Ok(self.tracepoint(category, name)?.map(|tracepoint| tracepoint.id))
    }

    /// `None` if its format is not understood.
    pub(crate) fn tracepoint(
        &self,
        category: &str,
        name: &str,
    ) -> Result<Option<Tracepoint>, Error> {
        let format = self.system.tracepoint_format(category, name)?;
        let enumerator = |name: &str| self.vmlinux_btf()?.enumerator(name);
        Ok(Tracepoint::parse(category, name, &format, &enumerator))
    }

    /// How a `gfp_t` is shown. Its flags are macros, whose values only a tracepoint's format tells.
    pub(crate) fn allocation_flags(&self) -> Option<&Shape> {
        let find = || self.tracepoint("kmem", "kmalloc").ok()??.labels_of("gfp_flags", 4);
        self.allocation_flags.get_or_init(find).as_ref()
    }

    /// The value of a name that is printed for the kernel's values: an error, a flag of a syscall
    /// or of an allocation, or an enumerator.
    pub(crate) fn constant(&self, name: &str) -> Option<u64> {
        if let Some((number, _)) = callscope_names::errnos().find(|(_, own)| *own == name) {
            return Some(number as u64);
        }
        if name.contains("GFP_")
            && let Some(Shape::Flags { names, .. }) = self.allocation_flags()
            && let Some((value, _)) = names.iter().find(|(_, own)| **own == *name)
        {
            return Some(*value);
        }
        crate::syscall::constant(name).or_else(|| self.vmlinux_btf()?.enumerator(name))
    }

    pub(crate) fn images(&self) -> Result<&[Arc<Image>], Error> {
        let combine = || {
            let mut images = self.running_images()?.to_vec();
            images.retain(|image| self.awaited_path(&image.name).is_none());
            images.extend(self.awaited_images().cloned());
            Ok(images)
        };
        self.images.get_or_init(combine).as_deref().map_err(Error::clone)
    }

    pub(crate) fn running_images(&self) -> Result<&[Arc<Image>], Error> {
        self.running.get_or_init(|| self.read_images(&[])).as_deref().map_err(Error::clone)
    }

    pub(crate) fn loaded_module(&self, name: &str) -> Option<&LoadedModule> {
        self.modules.iter().find(|module| module.name == name)
    }

    pub(crate) fn images_or_refusal(&self, spec: &Spec) -> Result<&[Arc<Image>], Refusal> {
        self.images().map_err(|error| error.about(spec.subject(), VMLINUX))
    }

    /// The places of a `kernel:` spec, of which there is at least one.
    pub(crate) fn matches_in<'a>(
        &self,
        images: &'a [Arc<Image>],
        spec: &Spec,
    ) -> Result<Vec<Match<'a>>, Refusal> {
        let matches = Search::new(images, spec).matches()?;
        if matches.is_empty() { Err(self.missing(images, spec)) } else { Ok(matches) }
    }

    /// Reads only BTF, unless the symbols have been read anyway.
    pub(crate) fn vmlinux_btf(&self) -> Option<Arc<Btf>> {
        let read = || match self.running.get() {
            Some(Ok(images)) => images[0].btf().cloned(),
            _ => Btf::parse(self.system.btf(VMLINUX)?, None).map(Arc::new),
        };
        self.btf.get_or_init(read).clone()
    }

    fn read_images(&self, known: &[Arc<Image>]) -> Result<Vec<Arc<Image>>, Error> {
        Image::running(&self.system, self.modules.iter().map(|module| &*module.name), known)
    }

    /// `None` if the module is loaded, or is not installed.
    pub(crate) fn unloaded_image(&self, module: &str) -> Option<Arc<Image>> {
        let vmlinux = self.images().ok()?.first().filter(|first| first.origin.file().is_none())?;
        let is_loaded = self.loaded_module(module).is_some();
        let path = self.system.installed().path(module).filter(|_| !is_loaded)?;
        let elf = Arc::new(Elf::open_with(&path, self.system.search()).ok()?);
        let symbols = Symbols::from_elf(&elf);
        Some(Image::new(module, Origin::Installed(elf), symbols, &self.system, Some(vmlinux)))
    }
}
