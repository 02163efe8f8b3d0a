//! Named probe sets, and which of them are switched on.

use std::path::Path;

use anyhow::{Result, bail};
use callscope_probe::Spec;
use callscope_report::count_text;

#[derive(Clone)]
struct Set {
    name: String,
    specs: Vec<Spec>,
    is_on: bool,
}

#[derive(Clone, Default)]
pub struct Sets(Vec<Set>);

impl Sets {
    /// Reads a probes file. Every set starts switched on, unless `only` lists those that do.
    pub fn load(path: &Path, only: Option<&[String]>) -> Result<Sets> {
        let set = |(name, specs)| Set { name, specs, is_on: only.is_none() };
        let sets = Sets(callscope_probe::sets::load(path)?.into_iter().map(set).collect());
        let names = only.unwrap_or_default().iter().filter(|name| !name.is_empty());
        sets.switched(&names.cloned().collect::<Vec<_>>(), true)
    }

    /// A copy in which these sets are on, or off.
    pub fn switched(&self, names: &[String], on: bool) -> Result<Sets> {
        let mut sets = self.clone();
        for name in names {
            let Some(set) = sets.0.iter_mut().find(|set| set.name == *name) else {
                let known: Vec<_> = self.0.iter().map(|set| set.name.as_str()).collect();
                bail!("there is no probe set {name:?}; the sets are: {}", known.join(", "));
            };
            set.is_on = on;
        }
        Ok(sets)
    }

    pub fn all(&self) -> impl Iterator<Item = &Spec> {
        self.0.iter().flat_map(|set| &set.specs)
    }

    /// The name and the probes of each set that is off.
    pub fn dormant(&self) -> impl Iterator<Item = (&str, &[Spec])> {
        self.0.iter().filter(|set| !set.is_on).map(|set| (&*set.name, &*set.specs))
    }

    /// A line for each set: its name, its state and how many probes it has.
    pub fn listing(&self) -> String {
        let width = self.0.iter().map(|set| set.name.chars().count()).max().unwrap_or(0);
        let line = |set: &Set| {
            let state = if set.is_on { "on" } else { "off" };
            let probes = count_text(set.specs.len() as u64, "probe");
            format!("{:width$}  {state:3}  {probes}\n", set.name)
        };
        self.0.iter().map(line).collect()
    }

    pub fn in_force(&self) -> impl Iterator<Item = &Spec> {
        self.0.iter().filter(|set| set.is_on).flat_map(|set| &set.specs)
    }
}
