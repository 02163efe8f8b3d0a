//! Applies the user's captures and conditions to places.

use callscope_model::{Expr, Place, Read, Reason, Refusal, Target};
use callscope_probe::Spec;
use callscope_probe::capture::{self, CaptureError, Scope};

use crate::awaited::build::{is_loaded, real_address};
use crate::image::Image;
use crate::probed::Probed;
use crate::scope::symbol_location;

/// Fails if one of the spec's captures makes sense at none of its places.
pub fn check(spec: &Spec, places: &[&Probed<'_>]) -> Result<(), Refusal> {
    let (calls, points): (Vec<&Probed<'_>>, Vec<_>) = places.iter().partition(|p| p.is_call());
    let at_calls = || capture::check_call(spec, calls.iter().map(|p| (p.scope(), &p.target)));
    let at_points = || capture::check(spec, points.iter().map(|p| (p.scope(), &p.target.capture)));
    match (calls.first(), points.first()) {
        (Some(first), None) => at_calls().map_err(|error| first.refusal(error)),
        (Some(first), _) => at_calls().or_else(|e| at_points().map_err(|_| first.refusal(e))),
        (None, Some(first)) => at_points().map_err(|error| first.refusal(error)),
        (None, None) => Ok(()),
    }
}

impl Probed<'_> {
    /// The targets for these specs, and the specs whose condition cannot be evaluated here.
    pub fn compile<'a>(
        &self,
        probes: &[&'a Spec],
        triggers: &[&'a Spec],
    ) -> (Vec<Target>, Vec<(&'a Spec, Refusal)>) {
        let mut targets = Vec::new();
        let mut errors = Vec::new();
        if self.is_call() {
            (targets, errors) =
                capture::compile_call(self.target.clone(), probes, triggers, self.scope());
        } else {
            for spec in probes {
                let mut target = self.target.clone();
                match capture::compile(spec, self.scope(), &mut target.capture) {
                    Ok(()) => targets.push(target),
                    Err(error) => errors.push((*spec, error)),
                }
            }
        }
        targets.dedup();
        targets.iter_mut().for_each(|target| self.relocate(target));
        (targets, errors.into_iter().map(|(spec, error)| (spec, self.refusal(error))).collect())
    }

    /// Its target, with no captures of the user's.
    pub fn into_target(self) -> Target {
        let mut target = self.target.clone();
        self.relocate(&mut target);
        target
    }

    fn is_call(&self) -> bool {
        matches!(self.target.place, Place::Call(_) | Place::Syscall { .. })
    }

    fn scope(&self) -> &dyn Scope {
        &self.scope
    }

    fn refusal(&self, mut error: CaptureError) -> Refusal {
        let missing = self.image.and_then(|image| image.debug().err());
        if let Some(missing) = missing.filter(|_| error.reason == Reason::NoDebugInfo) {
            error.remedy = format!("{}; or {}", missing.remedy, error.remedy);
        }
        error.refusal(&self.target.function.name, &self.target.function.object)
    }

    /// Turns the addresses that DWARF gave, and the made-up ones, into those at run time. A target
    /// in an awaited module is also kept to its own build.
    fn relocate(&self, target: &mut Target) {
        let build = self.image.and_then(|image| image.origin.build());
        for plan in [&mut target.capture.plan, &mut target.function.exit.plan] {
            if let Some(build) = build {
                let own = plan.condition.take().unwrap_or(Expr::Const(1));
                plan.condition = Some(Expr::select(is_loaded(build), own, Expr::Const(0)));
            }
            plan.condition.iter_mut().for_each(|expr| self.relocate_expr(expr));
            for read in &mut plan.reads {
                match read {
                    Read::Word(expr) | Read::Text { address: expr, .. } => self.relocate_expr(expr),
                    Read::Bytes { address, length, .. } => {
                        self.relocate_expr(address);
                        self.relocate_expr(length);
                    }
                    _ => {}
                }
            }
        }
    }

    fn relocate_expr(&self, expr: &mut Expr) {
        match expr {
            Expr::Address(address) => {
                let location = |image: &Image| {
                    let moved = image.debug().ok()?.image_address(*address)?;
                    Some(symbol_location(image, moved))
                };
                *expr = self.image.and_then(location).unwrap_or_else(Expr::fault);
                self.relocate_expr(expr);
            }
            Expr::Const(value) => {
                let mut builds =
                    self.scope.kernel.awaited_images().filter_map(|it| it.origin.build());
                if let Some(build) = builds.find(|build| build.addresses.contains(value)) {
                    *expr = real_address(build, *value);
                }
            }
            Expr::Load(a, _) | Expr::Unary(_, a) | Expr::TextIs(a, _) => self.relocate_expr(a),
            Expr::Binary(_, a, b) => [a, b].into_iter().for_each(|part| self.relocate_expr(part)),
            Expr::Select(parts) => parts.iter_mut().for_each(|part| self.relocate_expr(part)),
            _ => {}
        }
    }
}
