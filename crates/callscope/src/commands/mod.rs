//! One module for each command.

pub mod export;
pub mod replay;
pub mod report;
