//! The front end's handle on its keeper.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use callscope_sys::channel::Channel;
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::protocol::{self, Event, Request};

/// Given this as its only argument, the binary must call [`crate::serve`].
pub const KEEPER_ARGUMENT: &str = "--keeper";

/// Dropping it makes the keeper restore the target and exit.
pub struct Client {
    channel: Channel,
    process: Child,
}

impl Client {
    /// Starts a keeper, which is this same binary.
    pub fn spawn() -> io::Result<Client> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("callscope").arg(KEEPER_ARGUMENT).process_group(0);
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        let mut client = Client { channel: Channel::new(ours.into()), process: command.spawn()? };
        log::info!("started the keeper, process {}", client.pid());
        if log::log_enabled!(log::Level::Info) {
            client.send(&Request::Verbose);
        }
        Ok(client)
    }

    /// The keeper's.
    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Never blocks.
    pub fn send(&mut self, request: &Request) {
        self.channel.send(protocol::encode(request), None);
    }

    /// Waits until the keeper has taken all that was sent, for as long as it keeps taking it.
    pub fn deliver(&mut self) {
        let patience = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
        while self.channel.has_unsent() {
            let mut room = [PollFd::from_borrowed_fd(self.interest().0, PollFlags::OUT)];
            if rustix::event::poll(&mut room, Some(&patience)) != Ok(1) {
                return;
            }
            self.channel.flush();
        }
    }

    /// The next event, if there is one. Fails once the keeper has gone and all is read.
    pub fn receive(&mut self) -> io::Result<Option<Event>> {
        self.channel.receive()?.map(protocol::decode).transpose()
    }

    /// The file of the pool that was just announced.
    pub fn take_pool_file(&mut self) -> io::Result<File> {
        let descriptor = self.channel.take_descriptor();
        descriptor
            .map(File::from)
            .ok_or_else(|| io::Error::other("too many open files to trace a new process"))
    }

    /// What to poll for before the next [`Client::receive`].
    pub fn interest(&self) -> (BorrowedFd<'_>, PollFlags) {
        self.channel.interest()
    }

    /// Sleeps until the keeper has something to say, or for a millisecond.
    pub fn pause(&self) {
        let (socket, flags) = self.interest();
        let limit = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
        // Callers look again after any wake-up.
        let _ = rustix::event::poll(&mut [PollFd::from_borrowed_fd(socket, flags)], Some(&limit));
    }

    /// Has the keeper leave the target. Its events still come, until it has exited.
    pub fn hang_up(&self) {
        // Shutting down reaches the keeper even if the descriptor has been duplicated. It fails
        // only if the keeper has gone already.
        let _ = rustix::net::shutdown(self.channel.interest().0, rustix::net::Shutdown::Write);
    }

    /// Waits for the keeper to exit. Returns false if it has exited with a failure of its own.
    pub fn wait(self) -> io::Result<bool> {
        let Client { channel, mut process } = self;
        drop(channel);
        Ok(process.wait()?.code().is_none_or(|code| code == 0))
    }
}
