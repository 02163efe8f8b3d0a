//! Which images and functions a spec names.

use std::sync::Arc;

use callscope_arch::Linux;
use callscope_dwarf::Subprogram;
use callscope_model::{FileAddress, Function, Provider, Refusal, Space};
use callscope_names::source_name;
use callscope_probe::{Pattern, Spec};

use crate::image::Image;
use crate::installed::module_name;
use crate::symbols::Code;
use crate::{Error, awaited, deny};

/// One compiled copy of a function.
#[derive(Clone, Copy)]
pub struct Found<'a> {
    pub image: &'a Image,
    pub code: &'a Code,
}

impl<'a> Found<'a> {
    /// The code that holds `address`.
    pub fn at(images: &'a [Arc<Image>], address: u64) -> Option<Found<'a>> {
        let at =
            |image: &'a Arc<Image>| Some(Found { image, code: image.symbols.at(address).first()? });
        // The size of a module's last function is a guess, which may reach into the next module.
        images.iter().filter_map(at).max_by_key(Found::address)
    }

    pub fn address(&self) -> u64 {
        self.code.range.start
    }

    pub fn name(&self) -> &'a str {
        self.code.source_name()
    }

    /// Why no probe may go into it, if none may: see [`Image::objection`].
    pub fn objection(&self, named: bool) -> Result<Option<Error>, Error> {
        self.image.objection(self.code, named)
    }

    pub fn refusal(&self, error: Error) -> Refusal {
        error.about(self.name(), &self.image.name)
    }

    /// Writes an address in it as a probe would.
    pub fn place(&self, address: u64) -> String {
        format!("{}+{:#x}", self.code.name, address.wrapping_sub(self.address()))
    }

    /// Its machine code: in the running kernel, as that has patched it.
    pub fn bytes(&self) -> Result<Vec<u8>, Error> {
        /// No function is longer, though the gap to the next symbol may be.
        const LONGEST: u64 = 256 * 1024;
        let start = self.address();
        let length = LONGEST.min(self.code.range.end - self.address());
        match self.image.origin.file() {
            Some(elf) => Ok(elf.bytes_at(FileAddress(start), length).unwrap_or_default().to_vec()),
            None => self.image.system.memory(start..start + length),
        }
    }

    /// What the debug info says about it, if there is any.
    pub fn subprogram(&self) -> Option<Subprogram> {
        let debug = self.image.debug().ok()?;
        let address = debug.file_address(self.address());
        let starting_at = |start| debug.dwarf().function_at(start).filter(|it| it.entry == start);
        let after_ftrace_site = || {
            const LANDING_PAD: usize = 4;
            let site = Linux::of(self.image.architecture()).ftrace_padding;
            let code = debug.dwarf().elf().bytes_from(address)?;
            let is_site_at = |at: &usize| code.get(*at..).is_some_and(|it| it.starts_with(site));
            let offset = [0, LANDING_PAD].into_iter().find(is_site_at)?;
            starting_at(address + (offset + site.len()) as u64)
        };
        starting_at(address).or_else(after_ftrace_site)
    }

    /// The function that this is the split-off body of, if that has a symbol of its own.
    pub fn head(&self) -> Option<&'a Code> {
        let heads = self.code.is_part().then(|| self.image.symbols.named(self.name()))?;
        // The two come from one source file, so the nearest of several statics is the right one.
        heads.min_by_key(|code| code.range.start.abs_diff(self.address()))
    }

    /// As the model describes it, with nothing read at its exit.
    pub fn function(&self) -> Function {
        Function {
            name: source_name(self.name()).into(),
            object: self.image.name.clone(),
            provider: Provider::Kernel,
            space: Space::Kernel,
            file: None,
            line: None,
            exit: Default::default(),
        }
    }
}

/// Whether `pattern` names this module, as the kernel or as its file spells it.
pub fn names_object(pattern: &Pattern, object: &str) -> bool {
    pattern.matches(object) || pattern.literal().is_some_and(|name| module_name(name) == object)
}

/// The images that `spec` looks in.
pub fn images<'a>(all: &'a [Arc<Image>], spec: &Spec) -> impl Iterator<Item = &'a Image> {
    all.iter().map(Arc::as_ref).filter(move |image| is_searched(image, spec))
}

/// Whether `spec` looks in this image.
pub fn is_searched(image: &Image, spec: &Spec) -> bool {
    if let Some(file) = awaited::file_of(spec)
        && image.origin.file().is_some_and(|elf| elf.path() == file)
    {
        return true;
    }
    spec.object.as_ref().is_none_or(|object| names_object(object, &image.name))
}

/// The functions of `image` whose source name matches, or whose symbol does.
pub fn functions<'a>(image: &'a Image, pattern: &Pattern) -> Vec<Found<'a>> {
    let matches = |code: &&Code| {
        pattern.matches(code.source_name()) || code.is_clone() && pattern.matches(&code.name)
    };
    let named = image.symbols.functions().filter_map(|aliases| aliases.iter().find(matches));
    let wants_glue = deny::is_tracepoint_glue(pattern.as_str());
    let is_meant = |code: &&Code| {
        if !pattern.is_glob() {
            return true;
        }
        !image.is_freed(code) && (wants_glue || !deny::is_tracepoint_glue(&code.name))
    };
    named.filter(is_meant).map(|code| Found { image, code }).collect()
}
