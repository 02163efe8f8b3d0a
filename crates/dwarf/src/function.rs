//! What the debug info says of a function, its variables and its calls.

use std::ops::Range;
use std::sync::Arc;

use callscope_model::{FileAddress, TypeId};
use gimli::UnitOffset;
use gimli::constants as c;

use crate::die::Lineage;
use crate::producer::{Compiler, Language};
use crate::units::DieId;

/// A function that has code of its own.
#[derive(Clone, Debug)]
pub struct Subprogram {
    /// Qualified, without parameter types.
    pub name: String,
    /// What it is written in.
    pub language: Language,
    /// What compiled it.
    pub compiler: Compiler,
    /// The major version of clang or of GCC.
    pub compiler_version: Option<u32>,
    /// The file that defines it.
    pub file: Option<Arc<str>>,
    /// The line of its name.
    pub line: Option<u32>,
    /// Its first instruction.
    pub entry: FileAddress,
    /// All of its code, `.cold` parts too.
    pub ranges: Vec<Range<FileAddress>>,
    /// In the order of the source, including those that were optimised out.
    pub parameters: Vec<Variable>,
    /// Go's results. Other languages have only `result`.
    pub results: Vec<Variable>,
    /// The type of its result.
    pub result: TypeId,
    /// More arguments may follow the parameters.
    pub variadic: bool,
    /// Other source files can name it.
    pub external: bool,
    /// False for an old-style C definition, whose arguments are promoted.
    pub prototyped: bool,
    /// False if the debug info has no types, so that the parameters and the result are unknown.
    pub typed: bool,
    /// It is not called as the ABI would call its source signature.
    pub is_clone_or_rewritten: bool,
    /// It was compiled with optimisation.
    pub optimised: bool,
    /// Its debug info tells what a parameter was passed from what is assigned to it at once.
    pub has_views: bool,
    /// GCC compiled it at link time.
    pub is_from_gcc_lto: bool,
    /// Its entry in the debug info.
    pub die: DieId,
    pub(crate) origin: DieId,
}

impl Subprogram {
    /// Whether an instruction is part of it.
    pub fn contains(&self, address: FileAddress) -> bool {
        self.ranges.iter().any(|range| range.contains(&address))
    }
}

/// A parameter or a local variable.
#[derive(Clone, Debug)]
pub struct Variable {
    /// Empty if it has none.
    pub name: Box<str>,
    /// Its type.
    pub ty: TypeId,
    /// It is a parameter, of the function or of an inlined call.
    pub is_parameter: bool,
    /// The compiler made it up, as it does `this`.
    pub artificial: bool,
    pub(crate) die: DieId,
    /// The block or the inlined call that it was found in.
    pub(crate) scope: Option<DieId>,
    /// At the point that it was found for, its declaration has not run yet.
    pub(crate) unset: bool,
    /// The address and the view of that point.
    pub(crate) view: Option<(FileAddress, View)>,
}

impl Variable {
    pub(crate) fn new(entry: &Lineage) -> Variable {
        Variable {
            name: entry.text(c::DW_AT_name).unwrap_or_default().into(),
            ty: entry.type_id(),
            is_parameter: entry.own().tag() == c::DW_TAG_formal_parameter,
            artificial: entry.flag(c::DW_AT_artificial),
            die: entry.own().id(),
            scope: None,
            unset: false,
            view: None,
        }
    }
}

/// One of the statements at an address.
#[derive(Clone, Copy, Debug)]
pub struct View {
    /// How many of the rows there come before its own.
    pub number: u32,
    /// Jumps lead there too. The view may be one of the code before, which they do not pass.
    pub is_at_join: bool,
}

/// A direct call that the debug info describes.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CallSite {
    pub callee: FileAddress,
    pub return_address: FileAddress,
    pub offset: UnitOffset,
}
