//! The keys that sort `top`'s table at a terminal.

use std::fs::File;
use std::io::{self, IsTerminal, Read};

use callscope_report::profile::Column;
use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex, Termios};

/// The columns that `<` and `>` go through, from the left.
const ORDER: [Column; 12] = {
    use Column::{Blocked, Calls, Cpu, Function, Max, Mean, Min, Own, P50, P99, Preempted, Total};
    [Calls, Total, Own, Cpu, Blocked, Preempted, Mean, Min, P50, P99, Max, Function]
};

/// What the user has pressed.
pub enum Key {
    SortBy(Column),
    Quit,
}

/// The terminal, which gives each key at once and without an echo until this is dropped.
pub struct Keyboard {
    terminal: File,
    usual: Termios,
    /// The columns that the table has.
    columns: Vec<Column>,
}

impl Keyboard {
    /// `None` if there is no terminal, or a launched command has it as its input.
    pub fn open(has_command: bool, has_column: impl Fn(&Column) -> bool) -> Option<Keyboard> {
        if has_command && io::stdin().is_terminal() {
            return None;
        }
        let terminal = File::open("/dev/tty").ok().filter(is_ours)?;
        let usual = termios::tcgetattr(&terminal).ok()?;
        Some(Keyboard { terminal, usual, columns: ORDER.into_iter().filter(has_column).collect() })
    }

    /// The next key that means something, if one is waiting. `sort` is the present column.
    pub fn take(&mut self, sort: Column) -> Option<Key> {
        if !is_ours(&self.terminal) {
            return None;
        }
        // Set each time, since a shell resets the terminal while a job is stopped.
        let mut modes = self.usual.clone();
        modes.local_modes.remove(LocalModes::ICANON | LocalModes::ECHO);
        modes.special_codes[SpecialCodeIndex::VMIN] = 0;
        modes.special_codes[SpecialCodeIndex::VTIME] = 0;
        termios::tcsetattr(&self.terminal, OptionalActions::Now, &modes).ok()?;

        let at = self.columns.iter().position(|column| *column == sort).unwrap_or(0);
        let mut byte = [0];
        while self.terminal.read(&mut byte).ok()? == 1 {
            let column = match byte[0] {
                b'q' => return Some(Key::Quit),
                b'<' => self.columns.get(at.wrapping_sub(1)),
                b'>' => self.columns.get(at + 1),
                b'c' => Some(&Column::Calls),
                b't' => Some(&Column::Total),
                b's' => Some(&Column::Own),
                b'm' => Some(&Column::Max),
                b'n' => Some(&Column::Function),
                _ => None,
            };
            if let Some(column) = column.filter(|column| self.columns.contains(column)) {
                return Some(Key::SortBy(*column));
            }
        }
        None
    }
}

impl Drop for Keyboard {
    fn drop(&mut self) {
        if is_ours(&self.terminal) {
            // A terminal that has gone needs no restoring.
            let _ = termios::tcsetattr(&self.terminal, OptionalActions::Now, &self.usual);
        }
    }
}

/// Whether callscope is in the terminal's foreground.
fn is_ours(terminal: &File) -> bool {
    termios::tcgetpgrp(terminal).ok() == Some(rustix::process::getpgrp())
}
