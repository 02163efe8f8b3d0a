//! One module for each command.

pub mod explain;
pub mod export;
pub mod lines;
pub mod list;
pub mod replay;
pub mod report;
pub mod vars;
