//! The running kernel, or a file of one, as probes see it.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use callscope_elf::{DebugSearch, Elf};
use callscope_model::{Refusal, Symbol};
use callscope_probe::Request;

use crate::Error;
use crate::image::{Image, Origin, running_images};
use crate::installed::Installed;
use crate::resolve::{Limits, Resolution, Resolver};
use crate::symbols::Symbols;
use crate::system::{LoadedModule, System};

/// Opening one reads next to nothing: each table is read when a probe first needs it.
pub struct Kernel {
    pub(crate) system: Arc<System>,
    search: DebugSearch,
    modules: Vec<LoadedModule>,
    /// vmlinux and then the loaded modules.
    images: OnceLock<Result<Vec<Arc<Image>>, Error>>,
    installed: OnceLock<Installed>,
    unmatched: Vec<Refusal>,
}

impl Kernel {
    /// The running kernel.
    pub fn open(search: &DebugSearch) -> Result<Kernel, Error> {
        Ok(Kernel::under(Path::new("/"), search))
    }

    /// The kernel that `proc`, `sys` and `lib/modules` under `root` describe.
    pub fn under(root: &Path, search: &DebugSearch) -> Kernel {
        let system = Arc::new(System::new(root));
        let (images, installed, unmatched) = Default::default();
        let (search, modules) = (search.clone(), system.modules());
        Kernel { system, search, modules, images, installed, unmatched }
    }

    /// The targets of the request's kernel, syscall and tracepoint specs.
    pub fn resolve(&mut self, request: &Request, limits: &Limits) -> Result<Resolution, Error> {
        let (resolution, unmatched) = Resolver::new(self, request, *limits).run()?;
        self.unmatched = unmatched;
        Ok(resolution)
    }

    /// Why specs of the last request gave no target. Those whose module is not loaded may yet.
    pub fn unmatched(&self) -> Vec<Refusal> {
        self.unmatched.clone()
    }

    /// Whether modules have been loaded or unloaded, so that a request should be resolved again.
    pub fn refresh(&mut self) -> Result<bool, Error> {
        let modules = self.system.modules();
        if modules == self.modules {
            return Ok(false);
        }
        self.system = Arc::new(System::new(self.system.root()));
        let before = std::mem::replace(&mut self.modules, modules);
        if let Some(Ok(mut known)) = self.images.take() {
            let stayed =
                |name: &str| before.iter().any(|m| m.name == name && self.modules.contains(m));
            known.retain(|image| image.is_vmlinux() || stayed(&image.name));
            self.images = self.read_images(&known).map(Ok)?.into();
        }
        Ok(true)
    }

    /// Every function, by address. Empty if the addresses are hidden.
    pub fn symbols(&self) -> Vec<Symbol> {
        let images = self.images().unwrap_or_default().iter();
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
    pub fn symbol_address(&self, name: &str) -> Option<u64> {
        self.images().ok()?.iter().find_map(|image| image.symbols.address(name))
    }

    pub(crate) fn images(&self) -> Result<&[Arc<Image>], Error> {
        self.images.get_or_init(|| self.read_images(&[])).as_deref().map_err(Error::clone)
    }

    fn read_images(&self, known: &[Arc<Image>]) -> Result<Vec<Arc<Image>>, Error> {
        running_images(&self.system, self.modules.iter().map(|module| &*module.name), known)
    }

    pub(crate) fn installed(&self) -> &Installed {
        self.installed.get_or_init(|| Installed::read(self.system.root(), &self.system.release()))
    }

    /// `None` if the module is loaded, or is not installed.
    pub(crate) fn unloaded_image(&self, module: &str) -> Option<Arc<Image>> {
        let is_loaded = self.modules.iter().any(|loaded| loaded.name == module);
        let path = self.installed().path(module).filter(|_| !is_loaded)?;
        let elf = Arc::new(Elf::open_with(&path, &self.search).ok()?);
        let (symbols, base) = (Symbols::from_elf(&elf), self.images().ok()?.first().cloned());
        Some(Arc::new(Image::new(module, Origin::Installed(elf), symbols, base)))
    }
}
