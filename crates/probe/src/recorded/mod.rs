//! Probes as filters over a recording, where only names and decoded values are left.

mod condition;
mod split;

use callscope_model::Function;

pub use self::condition::{RecordedCall, RecordedCondition};
pub use self::split::Split;
use crate::name::NameMatcher;
use crate::spec::term::{Prefix, Term};
use crate::{Pattern, Position, Provider, Spec};

/// The functions of a recording that a probe stands for.
pub struct RecordedPlace {
    spec: Spec,
    name: Option<NameMatcher>,
}

impl Spec {
    /// The two halves of this probe as a filter, or why it cannot be one.
    pub fn as_filter(&self) -> Result<(RecordedPlace, Option<RecordedCondition>), &'static str> {
        if !matches!(self.position, Position::Call | Position::Return) {
            return Err("a recording is filtered by function, not by line, offset or address");
        }
        if !self.items.is_empty() {
            return Err("nothing more can be captured from a recording");
        }
        if self.condition.as_ref().is_some_and(|term| term.contains(&needs_program)) {
            return Err(
                "this condition is tested on recorded values, so it cannot read registers or memory",
            );
        }
        let name = self.function.as_ref().map(NameMatcher::new);
        Ok((
            RecordedPlace { spec: self.clone(), name },
            self.condition.clone().map(RecordedCondition),
        ))
    }
}

impl RecordedPlace {
    /// With no provider, a probe matches kernel functions too.
    pub fn matches(&self, function: &Function) -> bool {
        let Spec { provider, object, source, .. } = &self.spec;
        let is_in =
            |source: &Pattern| function.file.as_ref().is_some_and(|f| source.matches_path(f));
        [Provider::User, function.provider].contains(provider)
            && object.as_ref().is_none_or(|o| is_in_object(function, o))
            && source.as_ref().is_none_or(is_in)
            && self.matches_name(&function.name)
    }

    fn matches_name(&self, name: &str) -> bool {
        match (&self.spec.function, &self.name) {
            (Some(pattern), _) if self.spec.provider == Provider::Python => pattern.matches(name),
            (_, Some(matcher)) => matcher.matches_name(name),
            _ => true,
        }
    }
}

/// The script that Python was started with goes by its file's name too.
fn is_in_object(function: &Function, object: &Pattern) -> bool {
    let is_script = function.provider == Provider::Python && &*function.object == "__main__";
    let file_name = function.file.as_deref().and_then(|file| file.rsplit('/').next());
    object.matches_file_name(&function.object)
        || is_script && file_name.is_some_and(|name| object.matches_file_name(name))
}

fn needs_program(term: &Term) -> bool {
    use Term::{Comm, Duration, Index, Infix, Member, Name, Number, Result, Text};
    match term {
        Term::Prefix(prefix, _) => *prefix == Prefix::AddressOf,
        Number(_)
        | Text(_)
        | Name { .. }
        | Result
        | Duration
        | Comm
        | Member(..)
        | Index(..)
        | Infix(..) => false,
        _ => true,
    }
}
