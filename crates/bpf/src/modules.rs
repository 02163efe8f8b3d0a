//! The modules whose probes wait for them. See `modules.h`.

use std::collections::BTreeSet;
use std::sync::Arc;

use callscope_model::{ModuleBuild, Reason, Refusal};
use libbpf_rs::{MapCore, MapFlags};
use zerocopy::{FromBytes, IntoBytes};

use crate::abi::{Loads, MAX_MODULES, MAX_SECTIONS, MODULE_NAME_BYTES};
use crate::load::Loaded;
use crate::{Error, probed_late};

const WRITE: &str = "tell the programs of a module";

/// What the programs have been told.
#[derive(Default)]
pub struct Modules {
    names: BTreeSet<Arc<str>>,
    builds: BTreeSet<u32>,
}

impl Modules {
    /// Has the programs watch for these modules, and count the loads of builds that they do not know.
    pub fn watch(&mut self, loaded: &Loaded, builds: &[Arc<ModuleBuild>]) -> Result<(), Error> {
        for build in builds {
            if self.names.insert(Arc::clone(&build.name)) {
                if self.names.len() > MAX_MODULES {
                    return Err(Error::TooMany {
                        what: "modules that may come or go",
                        limit: MAX_MODULES,
                    });
                }
                set_loads(loaded, &build.name, Loads::default())?;
            }
        }
        Ok(())
    }

    /// Lets the sites of these builds fire, and no others. `find` gives the anchors of a build's
    /// sections, if it is loaded.
    pub fn admit(
        &mut self,
        loaded: &Loaded,
        builds: &[Arc<ModuleBuild>],
        find: impl Fn(&ModuleBuild) -> Option<Vec<u64>>,
    ) -> Result<(), Error> {
        for id in self.builds.extract_if(.., |id| builds.iter().all(|build| build.id != *id)) {
            loaded.map("builds").delete(id.as_bytes()).map_err(Error::system(WRITE))?;
        }
        for build in builds.iter().filter(|build| self.builds.insert(build.id)) {
            // From here on the programs see a load, and `find` sees any that came before.
            set_build(loaded, build, &[])?;
            if let Some(mut anchors) = find(build) {
                // This one says that the build is loaded, even if the kernel hides where.
                anchors[0] = anchors[0].max(1);
                set_build(loaded, build, &anchors)?;
                let loads = Loads { latest_build: build.id, ..loads_of(loaded, &build.name)? };
                set_loads(loaded, &build.name, loads)?;
            }
        }
        Ok(())
    }

    /// The modules that were never loaded, or that ran without their probes.
    pub fn refusals(&self, loaded: &Loaded) -> Result<Vec<Refusal>, Error> {
        let mut refusals = Vec::new();
        for name in &self.names {
            let loads = loads_of(loaded, name)?;
            if loads.of_unknown_builds > 0 {
                refusals.push(Refusal {
                    message: format!("{name} was loaded in a build that callscope had not read"),
                    ..probed_late(
                        name,
                        "load the file that the probe names, a moment after it is built".into(),
                    )
                });
            } else if loads.latest_build == 0 {
                refusals.push(Refusal {
                    function: "*".to_owned(),
                    object: name.to_string(),
                    reason: Reason::ModuleNotLoaded,
                    message: format!(
                        "the module {name} was never loaded from the file that was read"
                    ),
                    remedy: "load it with insmod or modprobe while the trace runs".to_owned(),
                });
            }
        }
        Ok(refusals)
    }
}

fn key(name: &str) -> [u8; MODULE_NAME_BYTES] {
    let mut key = [0; MODULE_NAME_BYTES];
    let length = name.len().min(MODULE_NAME_BYTES - 1);
    key[..length].copy_from_slice(&name.as_bytes()[..length]);
    key
}

fn loads_of(loaded: &Loaded, name: &str) -> Result<Loads, Error> {
    let bytes = loaded.map("modules").lookup(&key(name), MapFlags::ANY);
    let bytes = bytes.map_err(Error::system("ask the programs about a module"))?;
    Ok(Loads::read_from_bytes(&bytes.unwrap_or_default()).unwrap_or_default())
}

fn set_loads(loaded: &Loaded, name: &str, loads: Loads) -> Result<(), Error> {
    let result = loaded.map("modules").update(&key(name), loads.as_bytes(), MapFlags::ANY);
    result.map_err(Error::system(WRITE))
}

/// Writes a `struct build`.
fn set_build(loaded: &Loaded, build: &ModuleBuild, anchors: &[u64]) -> Result<(), Error> {
    let mut words = anchors.to_vec();
    words.resize(MAX_SECTIONS, 0);
    words.extend(build.sections.iter().map(|section| u64::from(section.symbol)));
    words.resize(2 * MAX_SECTIONS, 0);
    words.push(build.symbol_count.into());
    let result = loaded.map("builds").update(build.id.as_bytes(), words.as_bytes(), MapFlags::ANY);
    result.map_err(Error::system(WRITE))
}
