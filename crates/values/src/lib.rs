//! Decides how typed values are captured: shapes, calling conventions and languages.
//!
//! A value has a type, which gives its [`Shape`](callscope_model::Shape), and a location, which
//! gives the reads that fetch it. A location is used only where it is certain. Everywhere else the
//! value is unavailable.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod abi;
mod call;
mod field;
mod follow;
pub mod forms;
mod go;
mod library;
mod shape;
mod types;

use callscope_arch::Registers;
use callscope_model::Architecture;

pub use crate::follow::has_pointers;
pub use abi::{Locations, locate};
pub use call::{CallValues, Conventions, Parameter, Standing};
pub use field::{add_read, field, result_field, shaped_field, word_at};
pub use library::{library_call, library_pointees, library_signature};
pub use shape::go::is_interface as is_go_interface;
pub use shape::shape_of;
pub use types::{declaration, find_member, signature, size_of, strip, type_name};

/// What the engine can read, and how much is wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Options {
    /// The processor that the code is for.
    pub architecture: Architecture,
    /// BPF programs see only the general registers.
    pub vector_registers: bool,
    /// Results from -4095 to -1 are error numbers.
    pub kernel: bool,
    /// The most bytes captured of one string.
    pub string_limit: u32,
}

impl Options {
    /// The registers of the processor.
    pub fn registers(&self) -> &'static Registers {
        Registers::of(self.architecture)
    }
}

impl Default for Options {
    fn default() -> Options {
        Options {
            architecture: Architecture::HOST,
            vector_registers: true,
            kernel: false,
            string_limit: 256,
        }
    }
}
