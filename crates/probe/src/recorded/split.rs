//! The parts of a condition that no engine tests, because they hide a call that is already recorded.

use crate::spec::term::{Infix, Term};
use crate::{Position, Provider, Spec};

/// A probe in two halves. A call is kept if it passes both.
pub struct Split {
    /// What an engine places: the probe, less the deferred parts of its condition.
    pub immediate: Spec,
    /// The same functions with only those parts, if there are any, as a filter.
    pub deferred: Spec,
}

impl Spec {
    /// Defers what uses `$duration`, or a Python function's `$retval`.
    pub fn split_probe(&self) -> Split {
        if self.provider == Provider::Python {
            return self.split(Term::needs_end);
        }
        self.split(|part| part.contains(&|term| *term == Term::Duration))
    }

    /// Defers what uses `$duration` or `$retval`.
    pub fn split_trigger(&self) -> Split {
        self.split(Term::needs_end)
    }

    fn split(&self, must_wait: impl Fn(&Term) -> bool) -> Split {
        let parts = self.condition.iter().flat_map(Term::conjuncts).cloned();
        let (late, early): (Vec<_>, Vec<_>) =
            parts.partition(|part| self.is_call() && must_wait(part));
        let all = |parts: Vec<Term>| {
            parts.into_iter().reduce(|a, b| Term::Infix(Infix::And, a.into(), b.into()))
        };
        let mut split = Split { immediate: self.clone(), deferred: self.at(Position::Call) };
        if !late.is_empty() {
            split.immediate.condition = all(early);
            split.deferred.condition = all(late);
        }
        split
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn conditions(split: Split) -> [Option<Term>; 2] {
        [split.immediate.condition, split.deferred.condition]
    }

    fn condition(text: &str) -> Option<Term> {
        Spec::parse(&format!("f if {text}")).unwrap().condition
    }

    #[test]
    fn only_a_trigger_defers_its_result() {
        let spec = Spec::parse("f if n > 1 && $duration > 1.5ms && $retval < 0").unwrap();
        assert_eq!(
            conditions(spec.split_probe()),
            ["n > 1 && $retval < 0", "$duration > 1500000"].map(condition)
        );
        assert_eq!(
            conditions(spec.split_trigger()),
            ["n > 1", "$duration > 1500us && $retval < 0"].map(condition)
        );
    }
}
