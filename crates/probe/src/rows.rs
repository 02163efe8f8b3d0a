//! What `list`, `explain`, `lines` and `vars` print, for user space and the kernel alike.

use std::sync::Arc;

use callscope_model::{FileAddress, Refusal};

/// One place that a probe matches, or the reason that it matches none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Row {
    /// Its source name.
    pub function: String,
    /// The file name of its executable, library or module.
    pub object: String,
    /// The declaration, where there is type information.
    pub signature: Option<String>,
    /// The source file of the place.
    pub file: Option<Arc<str>>,
    /// Its line there.
    pub line: Option<u32>,
    /// The place is an inlined call, which is shown as a hit.
    pub inlined: bool,
    /// Where in the object it is.
    pub address: Option<FileAddress>,
    /// Sentences for `explain`: how the probe would be placed, and what is unusual about it.
    pub notes: Vec<String>,
    /// Set if the place cannot be probed.
    pub refusal: Option<Refusal>,
}

impl From<Refusal> for Row {
    fn from(refusal: Refusal) -> Row {
        Row {
            function: refusal.function.clone(),
            object: refusal.object.clone(),
            refusal: Some(refusal),
            ..Row::default()
        }
    }
}

/// One source line of a function.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LineRow {
    /// The function that it is in.
    pub function: String,
    /// Its source file.
    pub file: Arc<str>,
    /// Counted from the start of the file.
    pub line: u32,
    /// Counted from the function's first line.
    pub offset: u32,
    /// It has code, and a probe fits in every copy of that.
    pub probeable: bool,
    /// `None` if the source cannot be found.
    pub text: Option<String>,
}

/// What a variable is to its function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VarKind {
    /// The caller passes it.
    Parameter,
    /// Any other variable.
    Local,
    /// `$retval`.
    Result,
}

/// One variable that is in scope at a place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VarRow {
    /// As a capture names it.
    pub name: String,
    /// As a cast would name it.
    pub type_name: String,
    /// What it is to its function.
    pub kind: VarKind,
    /// Why it cannot be read here, if it cannot.
    pub unavailable: Option<String>,
}

impl VarRow {
    /// Joins the rows of several places. A variable is available only if it is wherever it is in
    /// scope.
    pub fn merge<'a>(rows: impl Iterator<Item = &'a VarRow>) -> Vec<VarRow> {
        let mut merged: Vec<VarRow> = Vec::new();
        for row in rows {
            let is_same =
                |other: &&mut VarRow| other.name == row.name && other.type_name == row.type_name;
            let Some(other) = merged.iter_mut().find(is_same) else {
                merged.push(row.clone());
                continue;
            };
            if other.unavailable.is_some() != row.unavailable.is_some() {
                other.unavailable = Some("readable in only some copies of this code".to_owned());
            }
        }
        merged
    }
}
