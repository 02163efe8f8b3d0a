//! Reads functions, types, variables and lines from DWARF.
//!
//! Work follows the question: an address leads to one unit, and only that unit is indexed. The
//! queries that start from a name read every unit, and say so. A query that meets damage gives
//! what it can, and the first damage met is kept for [`Dwarf::damage`].
//!
//! The modules form layers, and each imports only from those before it:
//!
//! 1. `expression`, `cfi` and `unwind`: DWARF's expressions and unwind tables.
//! 2. `part`, `line_table`, `outline`, `units`, `die` and `index`: finding and reading entries.
//! 3. `function` and `dwarf`: what a query gives, and the handle that it is asked of.
//! 4. `types`, `subprogram`, `merged`, `body`, `source`, `call_sites`, `location` and `scope`: the queries.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod body;
mod call_sites;
mod cfi;
mod die;
mod dwarf;
mod error;
mod expression;
mod function;
mod index;
mod line_table;
mod location;
mod location_list;
mod memo;
mod merged;
mod operand;
mod outline;
mod part;
mod producer;
mod ranges;
mod scope;
mod sections;
mod source;
mod split;
mod subprogram;
mod types;
mod units;
mod unwind;

pub use body::Body;
pub use cfi::Cfi;
pub use dwarf::{Dwarf, Matcher};
pub use error::Error;
pub use function::{Subprogram, Variable, View};
pub use line_table::{LineTable, Row};
pub use merged::Definition;
pub use producer::{Compiler, Language};
pub use scope::{Global, Position};
pub use source::{Mention, UnitLines};
pub use units::DieId;
pub use unwind::{Caller, Snapshot, unwind, unwind_record};
