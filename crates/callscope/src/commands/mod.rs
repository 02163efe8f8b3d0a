//! One module for each command.

pub mod completions;
pub mod disable;
pub mod doctor;
pub mod enable;
pub mod explain;
pub mod export;
pub mod lines;
pub mod list;
pub mod man;
pub mod record;
pub mod replay;
pub mod report;
pub mod trace;
pub mod vars;
pub mod view;
