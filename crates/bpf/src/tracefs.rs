//! Kprobes that are defined in tracefs. Only those can wait for a module, or be made while off.
//!
//! Unlike all else that the engine makes, a definition outlives the process. So those of a trace
//! share a group, which the janitor removes if the trace does not.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

const FOLDERS: [&str; 2] = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"];
/// How many calls of one function can be open at once.
const RETURN_PROBES: usize = 128;

/// The definitions of one trace.
pub struct Group {
    /// No other trace has the same.
    pub number: u64,
    /// How many it has had.
    pub defined: usize,
}

impl Group {
    pub fn new(number: u64) -> Group {
        Group { number, defined: 0 }
    }

    fn name(&self) -> String {
        format!("callscope_{}", self.number)
    }

    /// Defines a kprobe at `[MODULE:]SYMBOL[+OFFSET]` or at an address, and returns the id of its event.
    pub fn define(&mut self, place: &str, at_return: bool) -> io::Result<u32> {
        // A module's file chooses its names, and must not be able to add a command.
        if place.contains(|c: char| !c.is_ascii_alphanumeric() && !"_.:+$-".contains(c)) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        self.defined += 1;
        let event = format!("{}/p{}", self.name(), self.defined);
        let kind = if at_return { format!("r{RETURN_PROBES}") } else { "p".to_owned() };
        command(&format!("{kind}:{event} {place}"))?;
        let id = fs::read_to_string(folder()?.join(format!("events/{event}/id")))?;
        id.trim().parse().map_err(io::Error::other)
    }

    /// Removes every definition. It fails for those that a link still uses.
    pub fn remove(&self) -> io::Result<()> {
        let name = self.name();
        let Ok(folder) = folder() else { return Ok(()) };
        if !folder.join("events").join(&name).exists() {
            return Ok(());
        }
        let definitions = fs::read_to_string(folder.join("kprobe_events"))?;
        let events = definitions.lines().filter_map(|line| line.split([':', ' ']).nth(1));
        let mut own = events.filter(|event| event.split('/').next() == Some(&name));
        own.try_for_each(|event| command(&format!("-:{event}")))
    }
}

fn folder() -> io::Result<PathBuf> {
    let found = FOLDERS.iter().map(Path::new).find(|folder| folder.join("kprobe_events").exists());
    found.map(Path::to_owned).ok_or_else(|| io::Error::other("tracefs has no kprobe_events"))
}

fn command(line: &str) -> io::Result<()> {
    // Opening it in any other way would remove everyone's definitions.
    let mut file = File::options().append(true).open(folder()?.join("kprobe_events"))?;
    file.write_all(format!("{line}\n").as_bytes())
}
