//! Why a spec matches no function.

use std::sync::Arc;

use callscope_model::{Reason, Refusal};
use callscope_probe::{Pattern, Spec, did_you_mean, nearest_names};

use crate::image::Image;
use crate::installed::module_name;
use crate::symbols::Code;
use crate::{Error, Kernel, select};

pub fn not_loaded(what: &str, module: &str) -> Error {
    let message = match what == module {
        true => format!("the module {module} is not loaded"),
        false => format!("{what} is in the module {module}, which is not loaded"),
    };
    let remedy = format!("run `modprobe {module}`; a running trace picks it up when it loads");
    Error::new(Reason::ModuleNotLoaded, message, remedy)
}

/// Since Linux 6.10 each allocator is a macro that accounts for its call site.
pub fn is_allocator_macro(image: &Image, name: &str) -> bool {
    let function = format!("{name}_noprof");
    // A string can be stored as the tail of another, but `kmalloc_noprof` makes no `malloc`.
    let spellings = ["\0", "\0_", "\0__"].map(|start| format!("{start}{function}"));
    image.symbols.named(&function).next().is_some()
        || image.debug().is_ok_and(|debug| spellings.iter().any(|it| debug.names(it)))
}

impl Kernel {
    /// Why nothing in `images` matches `spec`.
    pub(crate) fn missing(&self, images: &[Arc<Image>], spec: &Spec) -> Refusal {
        let searched: Vec<_> = select::images(images, spec).collect();
        let subject = spec.subject();
        if let Some(object) = spec.object.as_ref().filter(|_| searched.is_empty()) {
            return self.missing_module(images, object).about(subject, object.as_str());
        }
        let object = spec.object.as_ref().map_or(&*images[0].name, Pattern::as_str);
        let Some(function) = &spec.function else {
            let message = format!("no code of {object} is at {subject}");
            return Error::new(Reason::NotFound, message, "name a function instead")
                .about(subject, object);
        };
        let elsewhere = images.iter().find(|image| !select::functions(image, function).is_empty());
        let error = match (elsewhere, &spec.source) {
            (Some(image), Some(source)) if searched.iter().any(|own| own.name == image.name) => {
                let message = format!("no function that matches {subject} is defined in {source}");
                Error::new(
                    Reason::NotFound,
                    message,
                    format!("`callscope list 'kernel:{subject}'` shows the files"),
                )
            }
            (Some(image), _) => {
                let message = format!("{subject} is in {}, not in {object}", image.name);
                Error::new(
                    Reason::NotFound,
                    message,
                    format!("use 'kernel:{}!{subject}'", image.name),
                )
            }
            (None, _) => match self.unloaded_home(spec) {
                Some(home) => return not_loaded(subject, &home.name).about(subject, &home.name),
                None => unknown_function(&searched, function),
            },
        };
        error.about(subject, object)
    }

    fn missing_module(&self, images: &[Arc<Image>], object: &Pattern) -> Error {
        let installed = self.system.installed();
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
                format!(
                    "name its file, as in 'kernel:./{name}.ko!*', to trace it from its init on"
                ),
            ),
        }
    }

    /// An installed module that is not loaded and has a function that `spec` names.
    pub(crate) fn unloaded_home(&self, spec: &Spec) -> Option<Arc<Image>> {
        let function = spec.function.as_ref()?;
        let candidates = match &spec.object {
            Some(object) => vec![module_name(object.literal()?)],
            None => self.system.installed().likely_homes(function.as_str().trim_end_matches('*')),
        };
        let mut images = candidates.iter().filter_map(|module| self.unloaded_image(module));
        images.find(|image| !select::functions(image, function).is_empty())
    }
}

fn unknown_function(searched: &[&Image], function: &Pattern) -> Error {
    let code = || searched.iter().flat_map(|image| image.symbols.code());
    let not_found = |message, remedy| Error::new(Reason::NotFound, message, remedy);
    if let Some(piece) = code().find(|code| code.is_cold() && *code.name == *function.as_str()) {
        let whole = piece.source_name();
        let message = format!("{function} is not a function, but the rarely run part of {whole}");
        return not_found(message, format!("probe {whole}, or one of its lines"));
    }
    if searched.iter().any(|image| is_allocator_macro(image, function.as_str())) {
        let message = format!("{function} is a macro for {function}_noprof, not a function");
        return not_found(message, format!("use kernel:{function}_noprof"));
    }
    let place = match searched {
        [only] => &only.name,
        _ => "the kernel or its loaded modules",
    };
    let mut message = format!("no function in {place} matches {function}");
    let nearest = nearest_names(function.as_str(), code().map(Code::source_name));
    let is_slip =
        nearest.first().is_some_and(|name| strsim::osa_distance(name, function.as_str()) == 1);
    let remedy = match searched[0].debug() {
        Err(missing) if !is_slip && !function.is_glob() => {
            message += "; it may be inlined everywhere, which only debug info shows";
            missing.remedy
                + &did_you_mean(&nearest).map(|hint| format!("; or {hint}")).unwrap_or_default()
        }
        _ => did_you_mean(&nearest).unwrap_or_else(|| {
            format!("if a module that is not loaded has it, write kernel:MODULE!{function}")
        }),
    };
    not_found(message, remedy)
}
