//! The vocabulary that the other crates share. Nothing here does I/O.
//!
//! A probe resolves to [`Target`]s. Each target becomes [`Site`]s, single instructions that run a
//! [`Plan`] and write a [`Record`]. Records and their definitions flow as [`Item`]s to a
//! [`Consumer`], which stores them or decodes them into [`Event`]s.
//!
//! Internal to callscope: no stable API.

pub mod block;
mod capture;
mod decode;
mod event;
mod inbox;
pub mod interpret;
mod location;
mod name_index;
mod names;
mod patch;
mod plan;
pub mod record;
mod refusal;
mod shape;
mod site;
mod stream;
mod target;
mod types;
mod units;
mod value;

pub use capture::{Capture, Field, Piece, Source};
pub use decode::{NameCode, ReadMap, Readings, decode};
pub use event::{Event, EventKind, Sink, Summary};
pub use inbox::Inbox;
pub use location::{Location, Storage};
pub use name_index::NameIndex;
pub use names::source_name;
pub use patch::{Displaced, Patch};
pub use plan::{BinaryOp, Expr, Plan, Read, Reg, TextTest, UnaryOp};
pub use record::Record;
pub use refusal::{Reason, Refusal};
pub use shape::{Arm, FloatFormat, Member, Names, Shape};
pub use site::{
    Function, FunctionId, Ids, Layout, MAX_ID, Object, ObjectId, Role, Site, SiteId, Space, Symbol,
};
pub use stream::{Consumer, Item, KERNEL_PID, Selection, Thread};
pub use target::{Call, Place, Target};
pub use types::{Aggregate, Encoding, Type, TypeId, TypeMember, TypeSource, VariantPart};
pub use units::{Address, Bias, FileAddress, Nanos, Ticks};
pub use value::Value;
