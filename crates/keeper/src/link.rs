//! The keeper's end of its socket. All that the keeper has to say goes this way, its log too.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

use callscope_sys::channel::Channel;
use rustix::event::PollFlags;

use crate::protocol::{self, Event, Request};

pub struct Link {
    channel: Channel,
    /// Some failure has been reported, so the keeper's exit status must show one.
    pub has_failed: bool,
}

impl Link {
    /// The socket is the keeper's standard input.
    pub fn open() -> io::Result<Link> {
        let socket = io::stdin().as_fd().try_clone_to_owned()?;
        Ok(Link { channel: Channel::new(socket), has_failed: false })
    }

    /// The next request, if there is one. Fails once the front end has hung up.
    pub fn receive(&mut self) -> io::Result<Option<Request>> {
        self.channel.receive()?.map(protocol::decode).transpose()
    }

    pub fn tell(&mut self, event: &Event) {
        self.tell_with(event, None);
    }

    pub fn tell_with(&mut self, event: &Event, descriptor: Option<OwnedFd>) {
        self.send_log();
        self.channel.send(protocol::encode(event), descriptor);
    }

    /// Reports something that makes the whole trace a failure.
    pub fn fail(&mut self, message: String) {
        self.has_failed = true;
        self.tell(&Event::Failed(message));
    }

    /// From here on, `log`'s macros write to the front end.
    pub fn start_log(&mut self) {
        if log::set_logger(&LOG).is_ok() {
            log::set_max_level(log::LevelFilter::Debug);
        }
    }

    pub fn send_log(&mut self) {
        let lines = std::mem::take(&mut *LOG.0.lock().unwrap_or_else(PoisonError::into_inner));
        for line in lines {
            self.channel.send(protocol::encode(&Event::Log(line)), None);
        }
    }

    pub fn has_unsent(&self) -> bool {
        self.channel.has_unsent()
    }

    pub fn interest(&self) -> (BorrowedFd<'_>, PollFlags) {
        self.channel.interest()
    }
}

/// The lines that are still to be sent.
struct Log(Mutex<Vec<String>>);

static LOG: Log = Log(Mutex::new(Vec::new()));

impl log::Log for Log {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(record.args().to_string());
    }

    fn flush(&self) {}
}
