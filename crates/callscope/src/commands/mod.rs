//! One module for each command.

pub mod replay;
pub mod report;
