//! Which images and functions a spec names.

use std::sync::Arc;

use callscope_model::{Function, Refusal, Space, source_name};
use callscope_probe::{Pattern, Spec};

use crate::Error;
use crate::image::Image;
use crate::installed::module_name;
use crate::symbols::Code;

/// One compiled copy of a function.
#[derive(Clone, Copy)]
pub struct Found<'a> {
    pub image: &'a Image,
    pub code: &'a Code,
}

impl<'a> Found<'a> {
    /// The code that holds `address`.
    pub fn at(images: &'a [Arc<Image>], address: u64) -> Option<Found<'a>> {
        images
            .iter()
            .find_map(|image| Some(Found { image, code: image.symbols.at(address).first()? }))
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

    /// The function that this is the split-off body of, if that has a symbol of its own.
    pub fn head(&self) -> Option<&'a Code> {
        let heads = self.code.is_part().then(|| self.image.symbols.named(self.name()))?;
        // The two come from one source file, so the nearest of several statics is the right one.
        heads.min_by_key(|code| code.range.start.abs_diff(self.address()))
    }

    /// As the model describes it, with nothing read at its exit.
    pub fn function(&self) -> Function {
        Function {
            name: source_name(&self.code.name).into(),
            object: self.image.name.clone(),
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
    let wanted = |image: &&Image| spec.object.as_ref().is_none_or(|p| names_object(p, &image.name));
    all.iter().map(Arc::as_ref).filter(wanted)
}

/// The functions of `image` whose source name matches, or whose symbol does.
pub fn functions<'a>(image: &'a Image, pattern: &Pattern) -> Vec<Found<'a>> {
    let matches = |code: &&Code| {
        pattern.matches(code.source_name()) || code.is_clone() && pattern.matches(&code.name)
    };
    let named = image.symbols.functions().filter_map(|aliases| aliases.iter().find(matches));
    let live = named.filter(|code| !pattern.is_glob() || !image.is_freed(code));
    live.map(|code| Found { image, code }).collect()
}
