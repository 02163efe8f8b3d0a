//! A real terminal, for the commands that draw on one.

use crate::{Scratch, wait_until};

/// A shell in a tmux server of its own.
pub struct Terminal<'a>(&'a Scratch);

impl Terminal<'_> {
    /// Starts the shell in a window of 24 lines.
    pub fn new(scratch: &Scratch, columns: u32) -> Terminal<'_> {
        let terminal = Terminal(scratch);
        terminal.tmux(&format!(
            "-f /dev/null -u new-session -d -x {columns} -y 24 'env -u NO_COLOR sh'"
        ));
        terminal
    }

    /// Runs a tmux command, and gives what it prints.
    pub fn tmux(&self, command: &str) -> String {
        self.0.sh(&format!("tmux -S tmux.socket {command}"))
    }

    /// Sends keys, and gives the screen once it shows `text`.
    #[track_caller]
    pub fn press(&self, keys: &str, text: &str) -> String {
        self.tmux(&format!("send-keys {keys}"));
        let mut screen = String::new();
        wait_until(text, || {
            screen = self.tmux("capture-pane -p");
            screen.contains(text)
        });
        screen
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        self.0.shell("tmux -S tmux.socket kill-server; rm tmux.socket");
    }
}
