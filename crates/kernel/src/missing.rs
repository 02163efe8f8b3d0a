//! Why a spec matches no function.

use std::sync::Arc;

use callscope_model::{Reason, Refusal};
use callscope_probe::{Pattern, Spec, did_you_mean, nearest_names};

use crate::image::Image;
use crate::installed::module_name;
use crate::symbols::{Code, VMLINUX};
use crate::{Error, Kernel, select};

pub fn not_loaded(what: &str, module: &str) -> Error {
    let message = match what == module {
        true => format!("the module {module} is not loaded"),
        false => format!("{what} is in the module {module}, which is not loaded"),
    };
    let remedy = format!("run `modprobe {module}`; a running trace picks it up when it loads");
    Error::new(Reason::ModuleNotLoaded, message, remedy)
}

impl Kernel {
    /// Why nothing in `images` matches `spec`.
    pub(crate) fn missing(&self, images: &[Arc<Image>], spec: &Spec) -> Refusal {
        let searched: Vec<_> = select::images(images, spec).collect();
        let subject = spec.subject();
        if let Some(object) = spec.object.as_ref().filter(|_| searched.is_empty()) {
            return self.missing_module(images, object).about(subject, object.as_str());
        }
        if let Some(home) = self.unloaded_homes(spec).first() {
            return not_loaded(subject, &home.name).about(subject, &home.name);
        }
        let object = spec.object.as_ref().map_or(VMLINUX, Pattern::as_str);
        let names = searched.iter().flat_map(|image| image.symbols.code()).map(Code::source_name);
        let place = spec.object.as_ref().map_or("the kernel or its modules", Pattern::as_str);
        let message = format!("no function in {place} matches {subject}");
        let remedy = did_you_mean(&nearest_names(subject, names)).unwrap_or_default();
        Error::new(Reason::NotFound, message, remedy).about(subject, object)
    }

    fn missing_module(&self, images: &[Arc<Image>], object: &Pattern) -> Error {
        let installed = self.installed();
        if let Some(module) = installed.names().find(|name| select::names_object(object, name)) {
            return not_loaded(module, module);
        }
        let name = module_name(object.as_str());
        if let Some(folder) = installed.built_in(&name) {
            let remedy = format!("use 'kernel:{name}_*', or with debug info 'kernel:*@{folder}/*'");
            return Error::new(Reason::NotFound, format!("{name} is built into vmlinux"), remedy);
        }
        let names = installed.names().chain(images.iter().map(|image| &*image.name));
        match did_you_mean(&nearest_names(&name, names)) {
            Some(hint) => {
                Error::new(Reason::NotFound, format!("no module is named {object}"), hint)
            }
            // A module that is being developed is loaded from where it was built.
            None => Error::new(
                Reason::ModuleNotLoaded,
                format!("no module named {object} is loaded or installed"),
                "load it with insmod; a running trace picks it up when it loads",
            ),
        }
    }

    /// The installed modules that are not loaded and have a function that `spec` names.
    pub(crate) fn unloaded_homes(&self, spec: &Spec) -> Vec<Arc<Image>> {
        let Some(function) = &spec.function else { return Vec::new() };
        let candidates = match spec.object.as_ref().map(Pattern::literal) {
            Some(name) => Vec::from_iter(name.map(module_name)),
            None => self.installed().likely_homes(function.as_str().trim_end_matches('*')),
        };
        let mut images = candidates.iter().filter_map(|module| self.unloaded_image(module));
        Vec::from_iter(images.find(|image| !select::functions(image, function).is_empty()))
    }
}
