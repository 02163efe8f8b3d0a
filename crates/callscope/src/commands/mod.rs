//! One module for each command, and `table` for what two of them share.

mod catch_up;
pub mod completions;
pub mod diff;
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
pub mod sets;
mod sort_keys;
pub mod stacks;
mod table;
pub mod top;
pub mod trace;
pub mod vars;
pub mod view;
pub mod why;
