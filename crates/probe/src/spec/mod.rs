//! The probe language.

mod cursor;
mod expression;
mod place;
pub(crate) mod term;
#[cfg(test)]
mod tests;
mod values;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

pub use callscope_model::Provider;

use crate::Pattern;
use cursor::Cursor;
pub(crate) use place::is_source_file;
use term::{Item, Term};

/// The longest probe, in bytes.
const MAX_LENGTH: usize = 4096;

/// Where in a function or a source file a probe lies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Position {
    /// `FUNCTION`, a syscall or a tracepoint.
    Call,
    /// `FUNCTION%return`: a call whose captures and condition are read as it returns.
    Return,
    /// `FUNCTION+OFFSET`, in bytes.
    Offset(u64),
    /// `0xADDRESS`, with no function.
    Address(u64),
    /// Lines from `first` to `last`: counted from the function's first line if the spec names a
    /// function, and absolute if not.
    Lines {
        /// The first line.
        first: u32,
        /// The last, which is included.
        last: u32,
    },
    /// `;PATTERN`: the lines whose source text, less its spaces, matches.
    Text(Pattern),
}

impl Position {
    /// `:*`
    pub const EVERY_LINE: Position = Position::Lines { first: 0, last: u32::MAX };
}

/// A parsed probe. It displays as it was typed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    text: Arc<str>,
    /// What kind of thing it names.
    pub provider: Provider,
    /// The executable, library or module, if the probe names one.
    pub object: Option<Pattern>,
    /// A function, a syscall or a tracepoint's `CATEGORY:NAME`. `None` in `SOURCE:LINE` and in
    /// `0xADDRESS`.
    pub function: Option<Pattern>,
    /// The source file, if the probe names one.
    pub source: Option<Pattern>,
    /// Where in the function or the file it lies.
    pub position: Position,
    /// `0xADDRESS%return`. For a function that is named, the position says this.
    pub(crate) at_return: bool,
    pub(crate) items: Vec<Item>,
    pub(crate) condition: Option<Term>,
}

impl Spec {
    /// Checks only the syntax. Nothing is looked up until the spec is resolved.
    pub fn parse(text: &str) -> Result<Spec, SpecError> {
        let mut cursor = Cursor::new(text);
        if text.len() > MAX_LENGTH {
            let message = format!("a probe may be at most {MAX_LENGTH} bytes long");
            return Err(cursor.error_at(text.floor_char_boundary(MAX_LENGTH), message));
        }
        let mut spec = place::parse(&mut cursor)?;
        cursor.skip_spaces();
        let values_start = cursor.at;
        (spec.items, spec.condition) = values::parse(&mut cursor)?;
        if spec.provider == Provider::Python {
            // These ask for what is shown anyway.
            spec.items.retain(|item| {
                !matches!(
                    item,
                    Item::Parameters | Item::Value { term: Term::Result, format: None, .. }
                )
            });
            if spec.as_filter().is_err() {
                let message = "a Python call shows its arguments and its result, and nothing else \
                               can be captured or tested";
                return Err(cursor.error_at(values_start, message));
            }
        }
        Ok(spec)
    }

    /// The probe `*`.
    pub fn everything() -> Spec {
        Spec { function: Some(Pattern::new("*")), ..Spec::blank("*", Provider::User) }
    }

    fn blank(text: &str, provider: Provider) -> Spec {
        Spec {
            text: text.into(),
            provider,
            object: None,
            function: None,
            source: None,
            position: Position::Call,
            at_return: false,
            items: Vec::new(),
            condition: None,
        }
    }

    /// Whether there is a capture or a condition.
    pub fn reads_values(&self) -> bool {
        !self.items.is_empty() || self.condition.is_some()
    }

    /// Whether its captures and its condition are read as a call returns.
    pub(crate) fn reads_at_return(&self) -> bool {
        self.position == Position::Return || self.at_return
    }

    /// Whether this follows calls from entry to exit, and does not mark single instructions.
    pub fn is_call(&self) -> bool {
        matches!(self.position, Position::Call | Position::Return)
    }

    /// Whether this stands for whatever functions happen to match, and not for one by its name.
    pub fn is_glob(&self) -> bool {
        self.function.as_ref().is_some_and(Pattern::is_glob)
    }

    /// The function as typed, or else the whole probe: what a refusal names.
    pub fn subject(&self) -> &str {
        self.function.as_ref().map_or(&self.text, Pattern::as_str)
    }

    /// The same functions or source files at another position, with no captures or condition.
    #[must_use]
    pub fn at(&self, position: Position) -> Spec {
        Spec { position, at_return: false, items: Vec::new(), condition: None, ..self.clone() }
    }

    /// Every line of the same functions or source files. A bare `a.c` is taken for the file.
    #[must_use]
    pub fn every_line(&self) -> Spec {
        let mut spec = self.at(Position::EVERY_LINE);
        if spec.source.is_none() {
            spec.source = spec.function.take_if(|name| name.literal().is_some_and(is_source_file));
        }
        spec
    }
}

impl FromStr for Spec {
    type Err = SpecError;

    fn from_str(text: &str) -> Result<Spec, SpecError> {
        Spec::parse(text)
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// A syntax error. It displays as a message, then the probe with a caret under the column.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct SpecError {
    text: String,
    /// In characters, from 1.
    pub column: usize,
    /// What is wrong there.
    pub message: String,
}

impl fmt::Display for SpecError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        /// Characters shown on each side of the caret.
        const CONTEXT: usize = 70;
        let hidden = (self.column - 1).saturating_sub(CONTEXT);
        let printable = |c: char| if c.is_control() { ' ' } else { c };
        let shown: String =
            self.text.chars().skip(hidden).take(2 * CONTEXT).map(printable).collect();
        let SpecError { column, message, .. } = self;
        write!(f, "column {column}: {message}\n  {shown}\n  {:>1$}", '^', column - hidden)
    }
}
