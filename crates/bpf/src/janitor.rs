//! A process that clears up after a trace: it closes the links that would keep the user waiting,
//! and removes the trace's definitions from tracefs, even if the trace is killed.
//!
//! It is this same binary. It collects descriptors from its standard input, which is a socket, and
//! sets to work when the other end closes.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use callscope_sys::channel::Channel;
use rustix::event::{PollFd, poll};

use crate::attach::{MANY_KPROBES, close_together};
use crate::tracefs::Group;

/// Given this and a number as its arguments, the binary must call [`serve_as_janitor`].
pub const JANITOR_ARGUMENT: &str = "--janitor";
/// A trace that was killed may take minutes to close its own links.
const TRIES: usize = 3000;
const PAUSE: Duration = Duration::from_millis(200);

/// The trace's end of it. Dropping this sets the janitor to work.
pub struct Janitor {
    channel: Channel,
    /// The definitions that it will remove.
    pub group: Group,
    has_links: bool,
}

impl Janitor {
    pub fn spawn() -> io::Result<Janitor> {
        let group = Group::new(callscope_sys::clock::now_ns());
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("callscope").arg(JANITOR_ARGUMENT).arg(group.number.to_string());
        command.process_group(0).current_dir("/");
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        let pid = command.spawn()?.id();
        log::info!("started the janitor, process {pid}");
        Ok(Janitor { channel: Channel::new(ours.into()), group, has_links: false })
    }

    /// Leaves these links to be closed once this process has let go of the janitor.
    pub fn take(&mut self, links: Vec<OwnedFd>) -> io::Result<()> {
        self.has_links = true;
        for link in links {
            self.channel.send(Vec::new(), Some(link));
        }
        while self.channel.has_unsent() {
            wait(&self.channel)?;
            self.channel.receive()?;
        }
        Ok(())
    }
}

impl Drop for Janitor {
    /// If it is quick, nothing is left by the time that the trace ends.
    fn drop(&mut self) {
        if !self.has_links
            && self.group.defined < MANY_KPROBES
            && let Err(error) = self.group.remove()
        {
            log::info!("leaving the definitions in tracefs to the janitor: {error}");
        }
    }
}

fn wait(channel: &Channel) -> io::Result<()> {
    let (socket, flags) = channel.interest();
    match poll(&mut [PollFd::from_borrowed_fd(socket, flags)], None) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// The whole life of the janitor of the trace with this number.
pub fn serve_as_janitor(number: u64) -> io::Result<()> {
    // Whoever waits for the end of a pipe that the trace had must not wait for this process.
    crate::sys::close_inherited();
    let mut channel = Channel::new(io::stdin().as_fd().try_clone_to_owned()?);
    let mut links = Vec::new();
    while let Ok(message) = channel.receive() {
        match message {
            Some(_) => links.extend(channel.take_descriptor()),
            None => wait(&channel)?,
        }
    }
    close_together(links);
    let group = Group::new(number);
    for _ in 1..TRIES {
        match group.remove() {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => thread::sleep(PAUSE),
            outcome => return outcome,
        }
    }
    group.remove()
}
