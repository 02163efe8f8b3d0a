//! Compiles captures and conditions to plans.
//!
//! A capture that makes no sense at one place is shown as unavailable there, since the same probe
//! may make sense at its other places. [`check`] finds the ones that make sense nowhere.

mod access;
pub(crate) mod arithmetic;
mod call;
mod error;
mod evaluate;
mod format;
mod logic;
mod names;
mod operand;
mod replace;
mod scope;
mod text;

use callscope_model::{Capture, Field, Shape, Source};

pub use self::call::{check_call, compile_call};
pub use self::error::CaptureError;
use self::evaluate::Evaluator;
pub(crate) use self::operand::{Integer, is_integer_name};
use self::scope::withhold_if_pending;
pub use self::scope::{Scope, Variable, var_rows};
use crate::spec::term::Item;
use crate::{Spec, VarKind};

/// Each probe of a function or an instruction adds to the code that runs there.
pub(crate) const MAX_PROBES_OF_A_PLACE: usize = 256;

/// Adds the captures and the condition of a probe at a point. Fails if the condition cannot be
/// evaluated there. Fields that `capture` already has can be used by name.
pub fn compile(spec: &Spec, scope: &dyn Scope, capture: &mut Capture) -> Result<(), CaptureError> {
    let known = capture.clone();
    let mut evaluator = Evaluator::new(scope, &known, None);
    logic::narrow(&mut capture.plan, evaluator.test(spec.condition.iter())?);
    for item in &spec.items {
        evaluator.add(item, capture);
    }
    capture.args.iter_mut().for_each(|field| withhold_if_pending(field, &capture.plan, scope));
    Ok(())
}

/// Fails if one of a point probe's captures makes sense in none of `scopes`. Each comes with the
/// fields that its place has anyway.
pub fn check<'a>(
    spec: &Spec,
    scopes: impl IntoIterator<Item = (&'a dyn Scope, &'a Capture)>,
) -> Result<(), CaptureError> {
    check_items(spec, scopes, |item, (scope, known)| {
        Evaluator::new(*scope, known, None).check(item)
    })
}

/// Gives the first place's error for a capture that fails at every place.
fn check_items<Place>(
    spec: &Spec,
    places: impl IntoIterator<Item = Place>,
    check: impl Fn(&Item, &Place) -> Result<(), CaptureError>,
) -> Result<(), CaptureError> {
    let mut failing: Vec<_> = spec.items.iter().map(|item| (item, None)).collect();
    let mut places = places.into_iter();
    while !failing.is_empty()
        && let Some(place) = places.next()
    {
        failing.retain_mut(|(item, first)| {
            check(item, &place).map_err(|error| first.get_or_insert(error)).is_err()
        });
    }
    failing.into_iter().find_map(|(_, error)| error).map_or(Ok(()), Err)
}

impl Evaluator<'_> {
    fn check(&mut self, item: &Item) -> Result<(), CaptureError> {
        match item {
            Item::Value { name, term, format } => {
                self.field(&mut Default::default(), name, term, *format).map(drop)
            }
            _ if self.scope.types().is_none() && self.known.args.is_empty() => {
                Err(CaptureError::no_debug_info("its variables are not known"))
            }
            _ => Ok(()),
        }
    }

    fn add(&mut self, item: &Item, capture: &mut Capture) {
        if let Item::Value { name, term, format } = item {
            let field =
                self.field(&mut capture.plan, name, term, *format).unwrap_or_else(|error| {
                    let source = Source::Unavailable(error.message.into());
                    Field { name: name.as_str().into(), shape: Shape::Pointer, source }
                });
            replace::add_or_replace(capture, field);
            return;
        }
        // A library call shows its parameters already, by the names in its manual.
        if self.scope.library_pointees().is_some() && self.exit.is_none() {
            return;
        }
        for variable in self.scope.variables() {
            let wanted = *item == Item::Variables || variable.kind == VarKind::Parameter;
            if wanted && !capture.args.iter().any(|field| field.name == variable.name) {
                let operand = self.variable(variable);
                capture.args.push(self.show(&mut capture.plan, &variable.name, &operand));
            }
        }
    }
}
