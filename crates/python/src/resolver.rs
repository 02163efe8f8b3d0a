//! Resolves `python:` probes, one object at a time.

use std::sync::Arc;

use callscope_elf::Elf;
use callscope_model::{Reason, Refusal};
use callscope_probe::{Request, Resolution, Row, Spec};

use crate::interpreter::Interpreter;
use crate::plans;
use crate::wishes::{Wish, Wishes};

/// Gives the sites of each interpreter among a trace's objects.
pub struct Resolver {
    wishes: Wishes,
    is_jit_asked_for: bool,
    /// Some object was an interpreter that can be traced.
    is_placed: bool,
    /// Why the latest that cannot be traced cannot.
    refused: Option<Refusal>,
}

impl Resolver {
    /// Keeps the request's `python:` specs. `is_jit_asked_for`: the target's environment turns the
    /// JIT on, if its interpreter has one.
    pub fn new(request: &Request, is_jit_asked_for: bool) -> Resolver {
        Resolver { wishes: Wishes::of(request), is_jit_asked_for, is_placed: false, refused: None }
    }

    /// Whether there is any `python:` probe or trigger.
    pub fn has_probes(&self) -> bool {
        !self.wishes.all.is_empty()
    }

    /// Call it once for each object.
    pub fn resolve(&mut self, elf: &Elf) -> Resolution {
        let mut resolution = Resolution::default();
        if !self.has_probes() || !elf.is_cpython() {
            return resolution;
        }
        match interpreter_of(elf, self.is_jit_asked_for) {
            Ok(interpreter) => {
                self.is_placed = true;
                resolution.targets = plans::targets(&interpreter, elf.name(), &self.wishes);
            }
            Err(refusal) => {
                self.refused = Some(refusal.clone());
                resolution.refusals.push(refusal);
            }
        }
        resolution
    }

    /// Why no interpreter can be traced, if one was met.
    pub fn refusal(&self) -> Option<&Refusal> {
        self.refused.as_ref().filter(|_| !self.is_placed)
    }

    /// The probes that have had no interpreter so far, and those that cannot work in any.
    pub fn unmatched(&self) -> Vec<Refusal> {
        let mut refusals = Vec::new();
        for wish in self.wishes.typed() {
            if wish.condition.as_ref().is_some_and(|condition| condition.needs_result()) {
                let message = format!("`{}` cannot be in a probe set", wish.spec);
                let remedy = "test `$retval` and `$duration` on the command line";
                refusals.push(wish.refuse(Reason::BadCapture, message, remedy));
            } else if !self.is_placed && self.refused.is_none() {
                refusals.push(no_interpreter(wish));
            }
        }
        refusals
    }
}

fn no_interpreter(wish: &Wish) -> Refusal {
    let message = format!("`{}` needs a CPython interpreter, and none is loaded", wish.spec);
    wish.refuse(Reason::NotFound, message, "")
}

fn interpreter_of(elf: &Elf, is_jit_asked_for: bool) -> Result<Interpreter, Refusal> {
    match Interpreter::of(elf) {
        Ok(interpreter) if is_jit_asked_for && !interpreter.jit_signs.is_empty() => {
            Err(jit_is_on(elf.name()))
        }
        Ok(interpreter) => Ok(interpreter),
        Err(why) => {
            let remedy = "use a usual build of CPython 3.11 to 3.14, or probe its C functions";
            Err(unsupported(elf.name(), &why, remedy))
        }
    }
}

pub(crate) fn jit_is_on(object: &str) -> Refusal {
    unsupported(object, "has its JIT on, whose code passes no probe", "run it with PYTHON_JIT=0")
}

fn unsupported(object: &str, why: &str, remedy: &str) -> Refusal {
    Refusal {
        function: "python:*".to_owned(),
        object: object.to_owned(),
        reason: Reason::Unsupported,
        message: format!("Python functions cannot be traced: {object} {why}"),
        remedy: remedy.to_owned(),
    }
}

/// What `list` and `explain` say of a `python:` probe: whether the interpreter can be traced.
pub fn row(spec: &Spec, files: &[Arc<Elf>]) -> Row {
    let function = spec.subject().to_owned();
    let Some(elf) = files.iter().find(|elf| elf.is_cpython()) else {
        return Row::from(Refusal {
            function,
            object: files.first().map(|elf| elf.name().to_string()).unwrap_or_default(),
            reason: Reason::NotFound,
            message: format!("`{spec}` needs a CPython interpreter"),
            remedy: "name one with -x FILE or -p PID".to_owned(),
        });
    };
    match interpreter_of(elf, false) {
        Ok(interpreter) => {
            let minor = interpreter.release.minor;
            Row {
                signature: Some(format!(
                    "{function}  [CPython 3.{minor}: matched as it is called]"
                )),
                function,
                object: elf.name().to_string(),
                notes: vec!["A Python function is known only once it is called.".to_owned()],
                ..Row::default()
            }
        }
        Err(refusal) => Row::from(refusal),
    }
}
