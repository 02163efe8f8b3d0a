//! What the names in a capture stand for at one place.

use callscope_model::{Expr, Location, TypeId, TypeSource};

use crate::VarKind;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Variable {
    pub name: Box<str>,
    pub ty: TypeId,
    pub location: Location,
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

    /// The result of the call, as it is at the return. `None` for void and at a point. Without
    /// type information it is not asked for.
    fn result(&self) -> Option<Variable>;

    /// The address that the function will return to.
    fn caller(&self) -> Option<Expr>;

    /// The address of the instruction.
    fn address(&self) -> Option<Expr>;

    /// Whether the argument registers still hold the arguments at the return, as for a syscall.
    fn arguments_survive(&self) -> bool {
        false
    }
}
