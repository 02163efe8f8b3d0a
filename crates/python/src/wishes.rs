//! Which Python functions a request selects.

use std::cell::Cell;
use std::rc::Rc;

use callscope_model::{Function, Provider, Reason, Refusal};
use callscope_probe::{Pattern, RecordedCondition, RecordedPlace, Request, Spec};

/// One `python:` probe or trigger.
pub(crate) struct Wish {
    pub spec: Spec,
    pub is_trigger: bool,
    pub condition: Option<RecordedCondition>,
    place: RecordedPlace,
    /// It stands for whatever a trigger calls, and the user did not write it.
    is_default: bool,
    has_matched: Cell<bool>,
}

impl Wish {
    fn new(spec: &Spec, is_trigger: bool) -> Option<Wish> {
        if spec.provider != Provider::Python {
            return None;
        }
        // The parser has refused what cannot be a filter.
        let (place, condition) = spec.as_filter().ok()?;
        let has_matched = Cell::new(false);
        Some(Wish {
            spec: spec.clone(),
            is_trigger,
            condition,
            place,
            is_default: false,
            has_matched,
        })
    }

    /// Whether it says where its functions are.
    fn names_place(&self) -> bool {
        self.spec.object.is_some() || self.spec.source.is_some()
    }

    /// A glob that names no module leaves out the standard library.
    fn takes_library(&self) -> bool {
        !self.spec.is_glob() || self.names_place()
    }

    pub fn refuse(&self, reason: Reason, message: String, remedy: &str) -> Refusal {
        Refusal {
            function: self.spec.subject().to_owned(),
            object: self.spec.object.as_ref().map_or("", Pattern::as_str).to_owned(),
            reason,
            message,
            remedy: remedy.to_owned(),
        }
    }
}

/// What the wishes say about one function.
#[derive(Default)]
pub(crate) struct Verdict {
    /// Those that select it. Triggers come first.
    pub wishes: Vec<Rc<Wish>>,
    pub is_library: bool,
    /// It is shown inside a trigger that is in the standard library too.
    pub is_shown_beneath_library: bool,
}

#[derive(Default)]
pub(crate) struct Wishes {
    /// Triggers come first.
    pub all: Vec<Rc<Wish>>,
    excludes: Vec<Wish>,
}

impl Wishes {
    pub fn of(request: &Request) -> Wishes {
        let triggers = request.triggers.iter().filter_map(|spec| Wish::new(spec, true));
        let probes = request.probes.iter().filter_map(|spec| Wish::new(spec, false));
        let mut all: Vec<Wish> = triggers.chain(probes).collect();
        if request.default_set && !all.is_empty() {
            let everything = Spec::parse("python:*").ok().and_then(|it| Wish::new(&it, false));
            all.extend(everything.map(|wish| Wish { is_default: true, ..wish }));
        }
        Wishes {
            all: all.into_iter().map(Rc::new).collect(),
            excludes: request.excludes.iter().filter_map(|spec| Wish::new(spec, false)).collect(),
        }
    }

    /// The names that the triggers, or else the other probes, ask for.
    pub fn names(&self, of_triggers: bool) -> Vec<&Pattern> {
        let own = self.all.iter().filter(|wish| wish.is_trigger == of_triggers);
        own.filter_map(|wish| wish.spec.function.as_ref()).collect()
    }

    /// Those that the user wrote.
    pub fn typed(&self) -> impl Iterator<Item = &Rc<Wish>> {
        self.all.iter().filter(|wish| !wish.is_default)
    }

    pub fn judge(&self, function: &Function) -> Verdict {
        let is_library = is_standard_library(function);
        // This runs before every program, and has a `main` that nobody means.
        let is_start_up = is_library && &*function.object == "site";
        let is_excluded = self.excludes.iter().any(|exclude| exclude.place.matches(function));
        let mut verdict = Verdict { is_library, ..Verdict::default() };
        for wish in &self.all {
            if is_excluded && !wish.is_trigger || !wish.place.matches(function) {
                continue;
            }
            if !is_library || wish.names_place() || wish.takes_library() && !is_start_up {
                wish.has_matched.set(true);
                verdict.wishes.push(wish.clone());
            }
            verdict.is_shown_beneath_library |= wish.is_default;
        }
        verdict
    }

    /// A refusal for each that has selected no function so far.
    pub fn unmatched(&self) -> Vec<Refusal> {
        let refusal = |wish: &Rc<Wish>| {
            let subject = wish.spec.subject();
            let message = format!("no Python function that matches `{subject}` was called");
            let remedy = if wish.takes_library() {
                "give the qualified name, as in Class.method or outer.<locals>.inner"
            } else {
                "for the standard library, name the module, as in 'python:json!*'"
            };
            wish.refuse(Reason::NotFound, message, remedy)
        };
        self.typed().filter(|wish| !wish.has_matched.get()).map(refusal).collect()
    }
}

/// The library is frozen into the interpreter, or lies in a folder such as `lib/python3.13`.
/// Installed packages have a folder of their own inside that.
fn is_standard_library(function: &Function) -> bool {
    let file = function.file.as_deref().unwrap_or_default();
    // These two make code from text, in nearly every program.
    if file == "<string>" {
        return matches!(&*function.object, "site" | "collections");
    }
    let folders: Vec<&str> = file.split('/').collect();
    let is_library = |[parent, folder]: &[&str; 2]| {
        matches!(*parent, "lib" | "lib64") && folder.starts_with("python3")
    };
    let is_installed = folders.iter().any(|it| matches!(*it, "site-packages" | "dist-packages"));
    file.starts_with("<frozen ") || folders.array_windows().any(is_library) && !is_installed
}
