//! Modules that are probed by name and not by address, so that the probes are there before a module
//! has loaded, and do not keep it from being unloaded.
//!
//! Such a module is known from its file, which is read again whenever it is rebuilt. The build that
//! is loaded and the one in the file then both have targets, and each fires only in its own build.

pub mod build;

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use callscope_model::{ModuleBuild, Reason};
use callscope_probe::{Pattern, Provider, Request, Spec};

use crate::image::Image;
use crate::installed::module_name;
use crate::{Error, Kernel, select};

/// Such probes go in one at a time, so a module is awaited unasked only for up to this many.
const MOST_FUNCTIONS: usize = 1000;
/// A module that is in use is awaited unasked only if it has no more functions than this in all.
const SMALL_MODULE: usize = 300;
/// A probe that names no module has an idle one awaited if it matches no more functions than this.
const FEW_FUNCTIONS: usize = 50;

/// What changes when a file does: its inode, its size and the time of the change.
type Stamp = (u64, u64, i64, i64);

pub struct Awaited {
    path: PathBuf,
    stamp: Option<Stamp>,
    /// The one in the file, and then an older one for as long as that is loaded.
    pub builds: Vec<Arc<Image>>,
}

fn stamp_of(path: &Path) -> Option<Stamp> {
    let file = path.metadata().ok()?;
    Some((file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
}

/// The file that a spec names, as `kernel:./demo.ko!*` does.
pub fn file_of(spec: &Spec) -> Option<&Path> {
    let object = spec.object.as_ref()?.literal()?;
    let is_file = object.contains('/') || object.contains(".ko") && Path::new(object).is_file();
    is_file.then(|| Path::new(object))
}

fn kernel_specs(request: &Request) -> impl Iterator<Item = &Spec> {
    request.probes.iter().chain(&request.triggers).filter(|spec| spec.provider == Provider::Kernel)
}

impl Kernel {
    /// The builds of the awaited modules, which the engine needs for their targets.
    pub fn module_builds(&self) -> Vec<Arc<ModuleBuild>> {
        self.awaited_images().filter_map(|image| image.origin.build().cloned()).collect()
    }

    /// If this build is loaded: where the anchor of each of its sections is, or zero.
    pub fn loaded_sections(&self, build: &ModuleBuild) -> Option<Vec<u64>> {
        self.loaded_build(&build.name).filter(|id| *id == build.id)?;
        let anchors = build.sections.iter().map(|section| {
            let start = self.system.section_address(&build.name, &section.name);
            start.map_or(0, |start| start + (section.anchor - section.addresses.start))
        });
        Some(anchors.collect())
    }

    /// Whether the file of an awaited module has changed. This is quick.
    pub fn has_rebuilt_module(&self) -> bool {
        self.awaited.iter().any(|module| stamp_of(&module.path) != module.stamp)
    }

    pub(crate) fn awaited_images(&self) -> impl Iterator<Item = &Arc<Image>> {
        self.awaited.iter().flat_map(|module| &module.builds)
    }

    /// The file of a module, if it is awaited.
    pub(crate) fn awaited_path(&self, name: &str) -> Option<&Path> {
        let module = self.awaited.iter().find(|module| *module.builds[0].name == *name)?;
        Some(&module.path)
    }

    fn loaded_build(&self, name: &str) -> Option<u32> {
        build::short_id(&self.system.build_id(name)?)
    }

    /// Awaits the modules that a request names by their files, and those that it names and that may
    /// come or go.
    pub(crate) fn await_named(&mut self, request: &Request) -> Result<(), Error> {
        for path in kernel_specs(request).filter_map(file_of) {
            if self.awaited.iter().all(|module| module.path != path) {
                let module = self.read_module(path)?;
                self.add_awaited(module);
            }
        }
        let objects = kernel_specs(request).filter(|spec| file_of(spec).is_none());
        for name in objects.filter_map(|spec| spec.object.as_ref()?.literal()) {
            let name = module_name(name);
            if self.loaded_module(&name).is_none_or(|module| module.may_be_unloaded())
                || self.is_small(&name)
            {
                self.try_to_await(&name, request);
            }
        }
        Ok(())
    }

    fn is_small(&self, name: &str) -> bool {
        let images = self.running_images().unwrap_or_default();
        let image = images.iter().find(|image| *image.name == *name);
        image.is_some_and(|it| select::functions(it, &Pattern::new("*")).len() <= SMALL_MODULE)
    }

    /// Whether a spec that names no module matches a few functions of this one, and nothing else.
    fn is_only_home(&self, name: &str, request: &Request) -> bool {
        let images = self.images().unwrap_or_default();
        let bare = kernel_specs(request).filter(|spec| spec.object.is_none());
        bare.filter_map(|spec| spec.function.as_ref()).any(|pattern| {
            let found = Vec::from_iter(images.iter().flat_map(|it| select::functions(it, pattern)));
            (1..=FEW_FUNCTIONS).contains(&found.len())
                && found.iter().all(|function| *function.image.name == *name)
        })
    }

    /// Awaits the modules that bare function names have led to: those that are not loaded, and
    /// those of `objects` that are out of the kernel's tree, or have no users and are all that a name
    /// matches. Returns whether there were any.
    pub(crate) fn await_homes<'a>(
        &mut self,
        request: &Request,
        objects: impl ExactSizeIterator<Item = &'a str>,
    ) -> bool {
        let absent = self.unmatched.iter().filter(|it| it.reason == Reason::ModuleNotLoaded);
        let mut names: Vec<String> = absent.map(|refusal| refusal.object.clone()).collect();
        if objects.len() <= MOST_FUNCTIONS {
            let modules = BTreeSet::from_iter(objects).into_iter();
            for module in modules.filter_map(|name| self.loaded_module(name)) {
                if module.is_out_of_tree
                    || module.may_be_unloaded() && self.is_only_home(&module.name, request)
                {
                    names.push(module.name.clone());
                }
            }
        }
        names.sort_unstable();
        names.dedup();
        let before = self.awaited.len();
        for name in names {
            self.try_to_await(&name, request);
        }
        self.awaited.len() > before
    }

    /// Does nothing if the module has no file of the right build, or would need too many probes.
    fn try_to_await(&mut self, name: &str, request: &Request) {
        if self.awaited_path(name).is_some() {
            return;
        }
        let loaded = self.loaded_build(name);
        for path in self.possible_files(name) {
            let Ok(module) = self.read_module(&path) else { continue };
            let image = &module.builds[0];
            if *image.name != *name || loaded.is_some_and(|id| id_of(image) != Some(id)) {
                continue;
            }
            if count_functions(image, request) <= MOST_FUNCTIONS {
                self.add_awaited(module);
            }
            return;
        }
    }

    /// Where its author has it, and then where it is installed.
    fn possible_files(&self, name: &str) -> Vec<PathBuf> {
        let mut files = Vec::new();
        for folder in self.system.search().dirs.iter().map(|it| &**it).chain([Path::new(".")]) {
            files.push(folder.join(format!("{name}.ko")));
            files.push(folder.join(format!("{}.ko", name.replace('_', "-"))));
        }
        files.extend(self.system.installed().path(name));
        files.retain(|path| path.is_file());
        files
    }

    fn read_module(&mut self, path: &Path) -> Result<Awaited, Error> {
        // It is taken first, so that a write during the reading is noticed.
        let stamp = stamp_of(path);
        self.builds_read += 1;
        let image = build::read(path, self.builds_read, &self.running_images()?[0])?;
        Ok(Awaited { path: path.to_owned(), stamp, builds: vec![image] })
    }

    fn add_awaited(&mut self, module: Awaited) {
        let name = module.builds[0].name.clone();
        log::info!("the module {name} is awaited, as {} has it", module.path.display());
        self.awaited.retain(|other| other.builds[0].name != name);
        self.awaited.push(module);
        self.images.take();
    }

    /// Reads the files that have changed. Returns whether any holds a new build.
    pub(crate) fn reread_awaited(&mut self) -> bool {
        let mut has_changed = false;
        for index in 0..self.awaited.len() {
            let path = self.awaited[index].path.clone();
            let stamp = stamp_of(&path);
            if std::mem::replace(&mut self.awaited[index].stamp, stamp) == stamp {
                continue;
            }
            // A file that is half written changes again when it is whole.
            let Ok(Awaited { builds: mut new, .. }) = self.read_module(&path) else { continue };
            let old = &self.awaited[index].builds;
            let id = id_of(&new[0]);
            if id == id_of(&old[0]) || new[0].name != old[0].name {
                continue;
            }
            let loaded = self.loaded_build(&old[0].name).filter(|loaded| Some(*loaded) != id);
            new.extend(old.iter().filter(|image| id_of(image) == loaded).cloned());
            self.awaited[index].builds = new;
            self.images.take();
            has_changed = true;
        }
        has_changed
    }

    /// What the user should know about the awaited modules, and those that could not be.
    pub(crate) fn module_notes<'a>(&self, objects: impl Iterator<Item = &'a str>) -> Vec<String> {
        let mut notes = Vec::new();
        for Awaited { path, builds, .. } in &self.awaited {
            let name = &builds[0].name;
            let loaded = self.loaded_build(name);
            if loaded.is_some() && builds.iter().all(|image| id_of(image) != loaded) {
                notes.push(format!(
                    "the loaded {name} is another build than {}; it is not traced until that file \
                     is loaded",
                    path.display()
                ));
            }
        }
        let mut objects: Vec<&str> = objects.collect();
        objects.dedup();
        for name in objects.into_iter().filter(|name| self.awaited_path(name).is_none()) {
            if self.loaded_module(name).is_some_and(|module| module.is_out_of_tree) {
                notes.push(format!(
                    "to unload {name} during the trace, name its file, as in 'kernel:./{name}.ko!*'"
                ));
            }
        }
        notes
    }
}

fn id_of(image: &Image) -> Option<u32> {
    Some(image.origin.build()?.id)
}

/// About how many of an image's functions a request probes.
fn count_functions(image: &Image, request: &Request) -> usize {
    // A bare trigger brings everything.
    if request.probes.is_empty() {
        return select::functions(image, &Pattern::new("*")).len();
    }
    let specs = kernel_specs(request).filter(|spec| select::is_searched(image, spec));
    let patterns = specs.filter_map(|spec| spec.function.as_ref());
    patterns.map(|pattern| select::functions(image, pattern).len()).sum()
}
