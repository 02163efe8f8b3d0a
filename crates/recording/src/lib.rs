//! The recording file: an [`Item`](callscope_model::Item) stream, stored so that it survives.
//!
//! `docs/recording-format.md` describes the bytes. They are frozen: a change to what is written
//! needs a new format version, and every earlier version must still be read.
//!
//! Internal to callscope: no stable API.

mod block;
mod column;
mod damage;
mod decoded;
mod definitions;
mod destination;
mod events;
mod flight;
mod frames;
mod index;
mod output;
mod reader;
mod records;
mod replay;
mod section;
mod sites;
mod state;
mod wire;
mod writer;

pub use damage::Damage;
pub use reader::{Block, Error, Reader};
pub use writer::Writer;
