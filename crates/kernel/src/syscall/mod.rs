//! System calls: their numbers, their parameters and how each is shown.

mod forms;
#[cfg(test)]
mod tests;

use std::sync::{Arc, LazyLock};

use callscope_model::{Architecture, Capture, Expr, Location, Place, Shape, Storage};
use callscope_probe::VarKind;
use callscope_probe::capture::Variable;
use callscope_values::forms::fields;

use crate::declared::{Declared, split_declaration};
use crate::event::Event;
pub use callscope_values::forms::{constant, number};

pub const OBJECT: &str = "syscall";

/// Every system call, in order of number.
pub static ALL: LazyLock<Vec<Syscall>> = LazyLock::new(|| of(Architecture::HOST));

/// From this number on, every processor has the same calls.
const FIRST_COMMON: u32 = 424;

fn of(architecture: Architecture) -> Vec<Syscall> {
    let mut all: Vec<_> = include_str!("x86_64.txt").lines().filter_map(Syscall::parse).collect();
    if architecture == Architecture::Arm64 {
        all.retain_mut(renumber_for_arm64);
        all.sort_by_key(|syscall| syscall.number);
    }
    all
}

/// Returns false if arm64 does not have the call.
fn renumber_for_arm64(syscall: &mut Syscall) -> bool {
    if syscall.name == "clone" {
        // The thread pointer comes before the place for the child's id.
        syscall.parameters.swap(3, 4);
    }
    let mut entries = include_str!("arm64.txt").split_whitespace();
    let number =
        entries.find_map(|it| it.strip_prefix(syscall.name)?.strip_prefix('=')?.parse().ok());
    syscall.number = number.unwrap_or(syscall.number);
    number.is_some() || syscall.number >= FIRST_COMMON
}

#[derive(Clone)]
pub struct Syscall {
    number: u32,
    pub name: &'static str,
    parameters: Vec<Parameter>,
    result_form: Option<&'static str>,
}

#[derive(Clone)]
struct Parameter {
    declaration: &'static str,
    form: Option<&'static str>,
}

impl Parameter {
    fn name(&self) -> &'static str {
        split_declaration(self.declaration).1
    }

    fn type_name(&self) -> &'static str {
        split_declaration(self.declaration).0
    }
}

impl Syscall {
    /// `None` for a line that is not an entry.
    fn parse(line: &'static str) -> Option<Syscall> {
        let (number, rest) = line.split_once(' ')?;
        let (name, rest) = rest.split_once('(')?;
        let (parameters, rest) = rest.split_once(')')?;
        let parameter = |text: &'static str| match text.split_once(" as ") {
            Some((declaration, form)) => Parameter { declaration, form: Some(form) },
            None => Parameter { declaration: text, form: None },
        };
        Some(Syscall {
            number: number.parse().ok()?,
            name,
            parameters: parameters.split_terminator(", ").map(parameter).collect(),
            result_form: rest.strip_prefix(" as "),
        })
    }
}

impl Event for Syscall {
    fn name(&self) -> String {
        self.name.to_owned()
    }

    fn object(&self) -> &'static str {
        OBJECT
    }

    fn place(&self) -> Place {
        Place::Syscall { number: self.number }
    }

    fn signature(&self) -> String {
        let parameters: Vec<_> = self.parameters.iter().map(|p| p.declaration).collect();
        let parameters = if parameters.is_empty() { "void".into() } else { parameters.join(", ") };
        format!("long {}({parameters})", self.name)
    }

    fn captures(&self) -> (Capture, Capture) {
        let mut entry = Capture::default();
        let mut exit = Capture::default();
        for index in 0..self.parameters.len() {
            forms::show(&self.parameters, index, &mut entry, &mut exit);
        }
        let result = forms::scalar("long", self.result_form);
        let shape = Shape::OrErrno { size: 8, otherwise: Arc::new(result) };
        exit.value = Some(fields::words(&mut exit.plan, "return", shape, [Expr::Result(0)]));
        (entry, exit)
    }

    fn variables(&self, types: &mut Declared) -> Vec<Variable> {
        let parameters = self.parameters.iter().zip((0..).map(Expr::Argument));
        let parameters =
            parameters.map(|(p, at)| (p.name(), p.type_name(), at, VarKind::Parameter));
        let variable = |(name, type_name, value, kind): (&str, _, _, _)| Variable {
            name: name.into(),
            ty: types.declare(type_name),
            location: Location::Whole(Storage::Value(value)),
            kind,
        };
        parameters
            .chain([("$retval", "long", Expr::Result(0), VarKind::Result)])
            .map(variable)
            .collect()
    }
}
