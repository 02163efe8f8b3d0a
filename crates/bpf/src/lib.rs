//! The BPF engine: kernel probes, syscalls, tracepoints and uprobes.
//!
//! The programs in `src/programs` are compiled with the crate and are the same for every trace.
//! What differs is data: a table of sites, and plans compiled to the steps of a stack machine.
//! Everything in the kernel hangs on a file descriptor, so it goes when the process does.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

/// Turns the declarations of `abi.rs` into Rust. The build script turns them into C.
macro_rules! shared {
    (
        $($(#[doc = $a:literal])* const $constant:ident: $type:ty = $value:expr;)*
        ---
        $($(#[doc = $b:literal])* enum $enum:ident {
            $($(#[doc = $c:literal])* $variant:ident,)*
        })*
        ---
        $($(#[doc = $d:literal])* struct $struct:ident {
            $($(#[doc = $e:literal])* $field:ident: $field_type:ty,)*
        })*
    ) => {
        $(
            $(#[doc = $a])*
            #[allow(dead_code, reason = "only the programs use some constants")]
            pub const $constant: $type = $value;
        )*
        $(
            $(#[doc = $b])*
            #[allow(dead_code, reason = "only the programs make some variants")]
            #[derive(Clone, Copy, Debug, PartialEq, Eq, zerocopy::TryFromBytes)]
            #[repr(u16)]
            pub enum $enum { $($(#[doc = $c])* $variant,)* }
        )*
        $(
            $(#[doc = $d])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
            #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
            #[repr(C)]
            pub struct $struct { $($(#[doc = $e])* pub $field: $field_type,)* }
        )*
    };
}

mod abi;
mod arch;
mod attach;
mod calls;
mod compile;
mod engine;
mod error;
mod filter;
mod janitor;
mod kernel_sites;
mod landmarks;
mod load;
mod modules;
mod omissions;
mod options;
mod probes;
mod reader;
mod refusals;
mod ring;
mod skips;
mod support;
mod sys;
mod tables;
mod tallies;
mod tracefs;
mod trial;
mod withhold;

pub use engine::Engine;
pub use error::Error;
pub use filter::{Filter, NamePattern, NameTooLong};
pub use janitor::{JANITOR_ARGUMENT, serve_as_janitor};
pub use landmarks::Landmarks;
pub use options::{Needs, Options, ProbeKind, Scope, Uprobe, UserObject};
pub use probes::Placed;
pub use refusals::{Refusals, probed_late};
pub use support::{Missing, Support};
