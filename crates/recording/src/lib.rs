//! The recording file: an [`Item`](callscope_model::Item) stream, stored so that it survives.
//!
//! `docs/recording-format.md` describes the bytes. Every version that was ever written must still
//! be read, so what is stored may be added to but not changed: `wire/schema.rs` says how.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod allowance;
mod block;
mod column;
mod damage;
mod decoded;
mod definitions;
mod destination;
mod error;
mod events;
mod flight;
mod index;
mod output;
mod playback;
mod reader;
mod records;
mod replay;
mod section;
mod sites;
mod state;
mod wire;
mod writer;

pub use damage::Damage;
pub use destination::Destination;
pub use error::Error;
pub use playback::Playback;
pub use reader::{Block, Reader};
pub use writer::Writer;
