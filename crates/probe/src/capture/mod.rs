//! Compiles captures and conditions to plans.

mod scope;

pub use scope::{Scope, Variable};

pub(crate) fn is_integer_name(word: &str) -> bool {
    matches!(word, "int" | "long" | "short" | "char" | "unsigned")
}
