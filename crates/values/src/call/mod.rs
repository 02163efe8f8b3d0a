//! What is captured at the calls of a function, by the conventions of its language.

mod c;
mod go;
mod rust;
mod signature;
mod standing;
mod subject;
mod undecided;

use std::sync::OnceLock;

use callscope_code::{Callers, Code};
use callscope_dwarf::{Dwarf, Language, Subprogram};
use callscope_model::{
    Capture, Expr, Field, FileAddress, FloatFormat, Layout, Location, Plan, Shape, Storage, Target,
    Type, TypeId,
};

pub use self::standing::Standing;
use self::subject::Subject;
use crate::abi::{Locations, UNCERTAIN, unavailable};
use crate::go::Runtime;
use crate::types::strip;
use crate::{Options, field, result_field, shape_of, shaped_field};

const OPTIMISED_OUT: &str = "optimised out";
const DROPPED: &str = "the optimiser may have dropped it";

/// A parameter with its location at the entry, or a result with its location at an exit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Parameter {
    /// Empty for a lone result of C, C++ or Rust.
    pub name: Box<str>,
    /// Its declared type.
    pub ty: TypeId,
    /// Where it is, or why that is not known.
    pub location: Location,
}

/// How to follow the calls of one function.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CallValues {
    /// Where a call is recorded: the first byte, or for Go the end of the stack check.
    pub entry: FileAddress,
    /// In the order of the source.
    pub parameters: Vec<Parameter>,
    /// `None` for a function with no result, or with several.
    pub result: Option<Parameter>,
    /// The results of a Go function that has more than one.
    pub several_results: Vec<Parameter>,
    /// What is read as a call begins.
    pub at_entry: Capture,
    /// What is read as it returns.
    pub at_exit: Capture,
    /// Which reads at the entry place a record in its goroutine.
    pub layout: Layout,
    /// The same, at an exit.
    pub exit_layout: Layout,
}

/// The conventions of the code in one executable or library.
pub struct Conventions<'a> {
    code: Code<'a>,
    dwarf: Option<&'a Dwarf>,
    options: Options,
    go: Option<Runtime<'a>>,
    callers: OnceLock<Callers>,
}

impl<'a> Conventions<'a> {
    /// Without `dwarf`, functions have no parameters and no result.
    pub fn new(code: Code<'a>, dwarf: Option<&'a Dwarf>, options: Options) -> Conventions<'a> {
        Conventions {
            code,
            dwarf,
            options,
            go: Runtime::find(code, dwarf),
            callers: OnceLock::new(),
        }
    }

    /// The parameters and the result of the function that starts at `entry`. Without debug info it
    /// has none.
    pub fn call(&self, entry: FileAddress, function: Option<&Subprogram>) -> CallValues {
        let mut call = CallValues { entry, ..CallValues::default() };
        let go = self.go_at(entry);
        if let Some(runtime) = go {
            call.entry = runtime.after_stack_check(entry).unwrap_or(entry);
            call.layout = runtime.layout(&mut call.at_entry.plan);
            call.exit_layout = runtime.layout(&mut call.at_exit.plan);
        }
        let Some((dwarf, function)) = self.dwarf.zip(function.filter(|function| function.typed))
        else {
            return call;
        };
        match (function.language, go) {
            (Language::Go, Some(runtime)) => {
                go::capture(&mut call, runtime, dwarf, function, &self.options)
            }
            // Debug info that starts elsewhere is that of a function which this code is a part of.
            _ if function.entry != entry => {}
            _ => {
                let subject = Subject::new(self.code, dwarf, function, &self.callers);
                self.capture(&mut call, &subject, locate(&subject));
            }
        }
        call
    }

    /// As [`Self::call`], for code at `entry` that is called as `method` is, but with a `this` that
    /// `adjust` turns into the method's.
    pub fn call_of_copy(
        &self,
        entry: FileAddress,
        method: &Subprogram,
        adjust: &dyn Fn(Expr) -> Expr,
    ) -> CallValues {
        let mut call = CallValues { entry, ..CallValues::default() };
        if let Some(dwarf) = self.dwarf
            && method.typed
            && !method.is_clone_or_rewritten
        {
            let subject = Subject::new(self.code, dwarf, method, &self.callers);
            let mut locations = locate(&subject);
            if let Some(this) = locations.parameters.first_mut() {
                *this = match this {
                    Location::Whole(Storage::Value(value)) => {
                        Location::Whole(Storage::Value(adjust(value.clone())))
                    }
                    _ => unavailable(UNCERTAIN),
                };
            }
            self.capture(&mut call, &subject, locations);
        }
        call
    }

    /// Adds to the plan of a line or an offset what the call tree needs to place its hits.
    pub fn point_layout(&self, plan: &mut Plan, address: FileAddress) -> Layout {
        self.go_at(address).map(|runtime| runtime.layout(plan)).unwrap_or_default()
    }

    /// The hidden probes that tell when frames have ended without returning.
    pub fn landings(&self) -> Vec<Target> {
        self.go.as_ref().map(Runtime::landings).unwrap_or_default()
    }

    /// Go's runtime, if the code at `address` was compiled from Go.
    fn go_at(&self, address: FileAddress) -> Option<&Runtime<'a>> {
        self.go.as_ref().filter(|runtime| runtime.holds(address))
    }

    fn capture(&self, call: &mut CallValues, subject: &Subject<'_>, locations: Locations) {
        let Subject { dwarf, function, .. } = *subject;
        let Locations { parameters, result } = locations;
        for (variable, location) in function.parameters.iter().zip(parameters) {
            let mut parameter =
                Parameter { name: variable.name.clone(), ty: variable.ty, location };
            let field = self.argument(&mut call.at_entry.plan, subject, &mut parameter);
            call.at_entry.args.push(field);
            call.parameters.push(parameter);
        }
        let exit = &mut call.at_exit;
        exit.value = result_field(&mut exit.plan, dwarf, function.result, &result, &self.options);
        call.at_entry.plan.keeps_arguments = exit.plan.reads_entry();
        if exit.value.is_some() {
            call.result =
                Some(Parameter { name: "".into(), ty: function.result, location: result });
        }
    }

    fn argument(&self, plan: &mut Plan, subject: &Subject<'_>, parameter: &mut Parameter) -> Field {
        let Parameter { name, ty, location } = parameter;
        let is_promoted = !subject.function.prototyped
            && matches!(*strip(subject.dwarf, *ty), Type::Base { .. })
            && shape_of(subject.dwarf, *ty) == Shape::Float(FloatFormat::Single);
        if !is_promoted {
            return field(plan, subject.dwarf, name, *ty, location, &self.options);
        }
        // Callers of an old-style definition pass a `float` as a `double`, so what is at its
        // location does not have its type.
        let passed = std::mem::replace(location, unavailable("it is passed as a double"));
        let passed = if subject.function.is_clone_or_rewritten { &*location } else { &passed };
        shaped_field(plan, name, Shape::Float(FloatFormat::Double), 8, passed, &self.options)
    }
}

fn locate(subject: &Subject<'_>) -> Locations {
    match subject.function.language {
        Language::C | Language::Cpp => c::locate(subject),
        Language::Rust => rust::locate(subject),
        _ => subject.locate_by_debug_info(),
    }
}
