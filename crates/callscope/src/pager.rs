//! The user's pager, for output that goes to a terminal.

use std::env;
use std::process::{Child, ChildStdin, Command, Stdio};

/// Quit if all fits on one screen, show colours, chop long lines, leave the text on the screen,
/// and quit on Ctrl-C as callscope does.
const LESS_OPTIONS: &str = "FRSXK";

/// Dropping it waits until the user has left the pager, so its input must be closed first.
pub struct Pager(Child);

impl Pager {
    /// Starts `$PAGER`, or else `less`. `None` if there is no pager, or the user wants none.
    pub fn start() -> Option<(Pager, ChildStdin)> {
        let mut command = match env::var_os("PAGER") {
            Some(pager) if pager.is_empty() || pager == "cat" => return None,
            Some(pager) => {
                let mut shell = Command::new("sh");
                shell.arg("-c").arg(pager);
                shell
            }
            None => Command::new("less"),
        };
        if env::var_os("LESS").is_none() {
            command.env("LESS", LESS_OPTIONS);
        }
        let mut pager = Pager(command.stdin(Stdio::piped()).spawn().ok()?);
        let input = pager.0.stdin.take()?;
        Some((pager, input))
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        // How the pager ends says nothing about the command that fed it.
        let _ = self.0.wait();
    }
}
