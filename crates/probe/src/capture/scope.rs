//! What the names in a capture stand for at one place.

use callscope_code::Effects;
use callscope_model::{Expr, Field, Location, Piece, Plan, Shape, Source, TypeId, TypeSource};
use callscope_values::{Options, field, has_pointers, type_name};

use crate::{VarKind, VarRow};

/// A value that a capture can name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Variable {
    /// As the source writes it.
    pub name: Box<str>,
    /// Its declared type.
    pub ty: TypeId,
    /// Where it is at this place, or why that is not known.
    pub location: Location,
    /// What it is to its function.
    pub kind: VarKind,
}

/// The variables, symbols and types at one instruction. For a call, that is its entry.
pub trait Scope {
    /// `None` if there is no type information: only registers, symbols and the like can be read.
    fn types(&self) -> Option<&dyn TypeSource>;

    /// The parameters and locals in scope, in the order shown, without those that others hide.
    fn variables(&self) -> &[Variable];

    /// A global or static variable. `source` is the file that the user says it is in.
    fn global(&self, name: &str, source: Option<&str>) -> Option<Variable>;

    /// The address of a symbol.
    fn symbol(&self, name: &str) -> Option<Expr>;

    /// The result of the call, as it is at the return. `None` for void and at a point.
    fn result(&self) -> Option<Variable>;

    /// The results of a Go function that has more than one.
    fn several_results(&self) -> &[Variable] {
        &[]
    }

    /// Set at the entry of a function whose parameters are shown as its manual has them: what each
    /// of them points to. [`Scope::variables`] then has the library's own names for them.
    fn library_pointees(&self) -> Option<&[Option<Shape>]> {
        None
    }

    /// The address of the C library's `errno`.
    fn errno(&self) -> Option<Expr> {
        None
    }

    /// The address that the function will return to.
    fn caller(&self) -> Option<Expr>;

    /// The address of the instruction.
    fn address(&self) -> Option<Expr>;

    /// What may still change between the probe and the place that it stands for.
    fn pending(&self) -> Option<&Effects> {
        None
    }

    /// Changes how a value of this type is shown, where the type's name says how it is meant.
    fn apply_notation(&self, _ty: TypeId, _field: &mut Field) {}

    /// What the engine can read here.
    fn options(&self) -> Options;

    /// Whether the argument registers still hold the arguments at the return, as for a syscall.
    fn arguments_survive(&self) -> bool {
        false
    }
}

pub(super) const PENDING: &str =
    "the line has no code of its own, and the instruction before it may change this";

pub(super) fn withhold_if_pending(field: &mut Field, plan: &Plan, scope: &dyn Scope) {
    let Some(effects) = scope.pending() else { return };
    let is_reached = |read: &usize| effects.reach_read(&plan.reads[*read]);
    let is_pending = match &field.source {
        Source::Pieces(pieces) => {
            pieces.iter().any(|piece| matches!(piece, Piece::Read { read, .. } if is_reached(read)))
        }
        Source::Whole(read) => is_reached(read),
        Source::Unavailable(_) => return,
    };
    if is_pending || effects.memory && has_pointers(&field.shape) {
        field.source = Source::Unavailable(PENDING.into());
    }
}

/// What `vars` shows for a scope. With `at_return`, that includes the result.
pub fn var_rows(scope: &dyn Scope, at_return: bool) -> Vec<VarRow> {
    let Some(types) = scope.types() else { return Vec::new() };
    let row = |variable: &Variable, location: &Location| {
        let mut plan = Plan::default();
        let mut field = field(&mut plan, types, "", variable.ty, location, &scope.options());
        withhold_if_pending(&mut field, &plan, scope);
        VarRow {
            name: variable.name.to_string(),
            type_name: type_name(types, variable.ty),
            kind: variable.kind,
            unavailable: match field.source {
                Source::Unavailable(why) => Some(why.into()),
                _ => None,
            },
        }
    };
    if !at_return {
        return scope
            .variables()
            .iter()
            .map(|variable| row(variable, &variable.location))
            .collect();
    }
    let parameters = scope.variables().iter().filter(|v| v.kind == VarKind::Parameter);
    let result = scope.result().map(|result| Variable { name: "$retval".into(), ..result });
    let parameters = parameters.map(|v| row(v, &super::call::seen_from_return(&v.location, scope)));
    parameters.chain(result.map(|result| row(&result, &result.location))).collect()
}
