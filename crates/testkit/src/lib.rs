//! What the end-to-end tests share: scratch folders, the binary under test and cached programs.
//!
//! Everything here panics on failure, with the command and its output.
//!
//! Internal to callscope: no stable API.

mod cache;
mod guest;
mod manual;
pub mod plans;
mod process;
mod scratch;
mod script;
mod terminal;
mod trace;

use std::path::{Path, PathBuf};

pub use cache::{cache_dir, cached, current_go, python, sqlite};
pub use guest::Guest;
pub use manual::{commands_in, transcripts_in};
pub use process::{Background, Run, run, wait_until};
pub use scratch::Scratch;
pub use script::Script;
pub use terminal::Terminal;
pub use trace::Trace;

/// The root of the repository.
pub fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("crates/testkit").to_owned()
}

/// The binary under test, which Cargo builds beside the folder of the test's own executable.
pub fn callscope() -> PathBuf {
    let test = std::env::current_exe().expect("the test's path");
    test.ancestors().nth(2).expect("target/PROFILE/deps").join("callscope")
}
