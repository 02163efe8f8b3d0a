//! The vocabulary that the other crates share. Nothing here does I/O.
//!
//! A probe resolves to [`Target`]s. Each target becomes [`Site`]s, single instructions that run a
//! [`Plan`] and write a [`Record`]. Records and their definitions flow as [`Item`]s to a
//! [`Consumer`], which stores them or builds the call tree from them.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod capture;
mod crash;
mod decode;
pub mod dynamic;
pub mod interpret;
mod life;
mod location;
#[allow(missing_docs)]
mod module;
mod plan;
pub mod record;
mod refusal;
mod scheduling;
mod shape;
mod site;
mod stream;
mod summary;
mod target;
mod totals;
mod types;
mod units;
mod value;
mod walk;

pub use capture::{Capture, Field, Piece, Source};
pub use crash::{Crash, StackFrame};
pub use decode::{NameCode, ReadMap, Readings, decode};
pub use life::{Cause, Exit, Milestone, Signal};
pub use location::{Location, Storage};
pub use module::{ModuleBuild, ModuleSection};
pub use plan::{BinaryOp, Expr, Plan, Read, Reg, TaskValue, TextTest, UnaryOp};
pub use record::Record;
pub use refusal::{Reason, Refusal};
pub use scheduling::{Span, ThreadState, Waker};
pub use shape::{Arm, FloatFormat, Member, Names, Shape};
pub use site::{
    Function, FunctionId, Guard, Ids, Layout, MAX_ID, Object, ObjectId, Provider, Role, Runtime,
    RuntimeFrame, Site, SiteId, Space, Symbol,
};
pub use stream::{Architecture, Consumer, Finish, Item, KERNEL_PID, Selection, Start, Thread};
pub use summary::{ProbeCost, Summary};
pub use target::{Call, Place, Target};
pub use totals::{Aggregation, CallTotals, Durations};
pub use types::{Aggregate, Encoding, Type, TypeId, TypeMember, TypeSource, VariantPart};
pub use units::{Address, Bias, FileAddress, Nanos, Ticks};
pub use value::Value;
pub use walk::{Step, Walk};
