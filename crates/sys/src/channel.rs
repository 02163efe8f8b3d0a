//! Messages and file descriptors over a Unix socket. Sending never blocks: what does not fit waits.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

const LENGTH_BYTES: usize = 4;
/// How much is read from the socket at once.
const READ_BYTES: usize = 64 << 10;

/// Each message goes as a 32-bit length and its bytes.
pub struct Channel {
    socket: OwnedFd,
    unsent: VecDeque<Outgoing>,
    received: Vec<u8>,
    /// How many of the bytes that were received have been given out.
    taken: usize,
    descriptors: VecDeque<OwnedFd>,
    buffer: Vec<u8>,
}

struct Outgoing {
    message: Vec<u8>,
    /// How many bytes have gone, counting those of the length.
    sent: usize,
    descriptor: Option<OwnedFd>,
}

impl Channel {
    /// Takes over one end of a connected stream socket.
    pub fn new(socket: OwnedFd) -> Channel {
        Channel {
            socket,
            unsent: VecDeque::new(),
            received: Vec::new(),
            taken: 0,
            descriptors: VecDeque::new(),
            buffer: vec![0; READ_BYTES],
        }
    }

    /// Sends what fits now, and keeps the rest for the next call of any kind.
    pub fn send(&mut self, message: Vec<u8>, descriptor: Option<OwnedFd>) {
        self.unsent.push_back(Outgoing { message, sent: 0, descriptor });
        self.flush();
    }

    /// The next whole message, if there is one. Fails once the other end is closed and all is read.
    pub fn receive(&mut self) -> io::Result<Option<&[u8]>> {
        self.flush();
        loop {
            let rest = &self.received[self.taken..];
            let length = rest.first_chunk().map_or(0, |bytes| u32::from_le_bytes(*bytes) as usize);
            let whole = LENGTH_BYTES + length;
            if whole <= rest.len() {
                self.taken += whole;
                return Ok(Some(&self.received[self.taken - length..self.taken]));
            }
            self.received.drain(..std::mem::take(&mut self.taken));
            // The room that a large message took is not kept.
            self.received.shrink_to(whole + 2 * READ_BYTES);
            self.received.reserve_exact(whole + READ_BYTES - self.received.len());
            if !self.fill()? {
                return Ok(None);
            }
        }
    }

    /// The oldest descriptor not yet taken. It arrives no later than its message.
    pub fn take_descriptor(&mut self) -> Option<OwnedFd> {
        self.descriptors.pop_front()
    }

    /// Whether some message still waits for room in the socket.
    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// What to poll for before the next [`Channel::receive`].
    pub fn interest(&self) -> (BorrowedFd<'_>, PollFlags) {
        let writing = if self.has_unsent() { PollFlags::OUT } else { PollFlags::empty() };
        (self.socket.as_fd(), PollFlags::IN | writing)
    }

    /// Sends as much as fits of what has been waiting.
    pub fn flush(&mut self) {
        while let Some(Outgoing { message, sent, descriptor }) = self.unsent.front_mut() {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            let borrowed = descriptor.as_ref().map(OwnedFd::as_fd);
            if borrowed.is_some() {
                control.push(SendAncillaryMessage::ScmRights(borrowed.as_slice()));
            }
            let length = (message.len() as u32).to_le_bytes();
            let mut parts = [IoSlice::new(&length), IoSlice::new(message)];
            let mut rest = &mut parts[..];
            IoSlice::advance_slices(&mut rest, *sent);
            match net::sendmsg(
                &self.socket,
                rest,
                &mut control,
                SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
            ) {
                Ok(count) if *sent + count < LENGTH_BYTES + message.len() => {
                    *sent += count;
                    *descriptor = None;
                }
                Err(Errno::AGAIN | Errno::INTR) => return,
                // If the other end is gone, the next read says so.
                Ok(_) | Err(_) => drop(self.unsent.pop_front()),
            }
        }
    }

    fn fill(&mut self) -> io::Result<bool> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let count = match net::recvmsg(
            &self.socket,
            &mut [IoSliceMut::new(&mut self.buffer)],
            &mut control,
            flags,
        ) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(false),
            result => result?.bytes,
        };
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.descriptors.extend(descriptors);
            }
        }
        self.received.extend(&self.buffer[..count]);
        if count == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(true) }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    #[test]
    fn messages_of_any_size_arrive_whole_and_in_order() {
        let (near, far) = UnixStream::pair().unwrap();
        let [mut near, mut far] = [near, far].map(|socket| Channel::new(socket.into()));
        let sizes = [0, 1, READ_BYTES - 11, 0, 3 << 20, 5, READ_BYTES, 0];
        let messages = sizes.map(|size| Vec::from_iter((0..size).map(|at| (at % 251) as u8)));
        for message in &messages {
            near.send(message.clone(), None);
        }
        let mut arrived = Vec::new();
        while arrived.len() < messages.len() {
            near.flush();
            arrived.extend(far.receive().unwrap().map(<[u8]>::to_vec));
        }
        assert!(arrived == messages && !near.has_unsent());
        drop(near);
        assert!(far.receive().is_err());
    }
}
