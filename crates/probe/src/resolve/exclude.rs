//! What `--exclude` leaves out.

use std::cell::LazyCell;
use std::sync::Arc;

use callscope_elf::{Elf, Name};
use callscope_model::{Reason, Refusal};

use super::object::{Object, names_object};
use super::places::Places;
use super::selector::{Callee, Selector};
use crate::Spec;
use crate::libraries::libraries_of;
use crate::source::Spot;

pub(super) struct Excludes(pub Vec<Selector>);

impl Excludes {
    fn for_object(&self, object: &Object) -> impl Iterator<Item = &Selector> {
        let applies = |it: &&Selector| {
            it.spec.object.as_ref().is_none_or(|name| names_object(name, &object.elf))
        };
        self.0.iter().filter(applies)
    }

    /// Fails if nothing is left of what `spec` selects.
    pub fn filter(&self, object: &Object, spec: &Spec, places: &mut Places) -> Result<(), Refusal> {
        places.calls.retain(|callee| !self.has_call(object, callee));
        places.spots.retain(|spot| !self.has_spot(object, spot));
        if places.is_empty() {
            let message = format!("everything that `{spec}` matches is excluded");
            return Err(object.refuse(
                spec.subject(),
                Reason::NotFound,
                message,
                "narrow --exclude",
            ));
        }
        Ok(())
    }

    /// A function is left out if any of its aliases is.
    fn has_call(&self, object: &Object, callee: &Callee) -> bool {
        self.for_object(object).any(|exclude| {
            let mut symbols = object.elf.symbols_at(callee.entry).iter().chain(&callee.symbol);
            (exclude.matches_name(&callee.name)
                || symbols.any(|it| exclude.matches_symbol(&it.name)))
                && exclude.is_in_source(object, callee.entry)
        })
    }

    pub fn has_spot(&self, object: &Object, spot: &Spot) -> bool {
        match spot.point().filter(|point| point.body.inlined) {
            Some(point) => self.for_object(object).any(|exclude| exclude.matches_body(&point.body)),
            None if self.0.is_empty() => false,
            None => {
                let entry = object.entry_of(spot.address());
                entry.is_some_and(|entry| self.has_call(object, &Callee::at(object, entry)))
            }
        }
    }

    /// Drops the library calls that are left out. An exclude's `OBJECT` is the library that is
    /// called, or the object that calls.
    pub fn filter_imports(&self, object: &Object, imports: &mut Vec<&Name>) {
        let libraries = LazyCell::new(|| libraries_of(&object.elf, object.elf.search()));
        for exclude in self.0.iter().filter(|exclude| exclude.spec.source.is_none()) {
            let homes: Option<Vec<_>> = match &exclude.spec.object {
                Some(name) if !names_object(name, &object.elf) => {
                    Some(libraries.iter().filter(|library| names_object(name, library)).collect())
                }
                _ => None,
            };
            let is_at_home = |name: &Name| {
                let defines = |home: &&Arc<Elf>| home.symbols_named(name).any(|it| it.exported);
                homes.as_ref().is_none_or(|homes| homes.iter().any(defines))
            };
            imports.retain(|name| !(exclude.matches_symbol(name) && is_at_home(name)));
        }
    }
}
