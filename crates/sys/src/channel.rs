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

/// Each message goes as a 32-bit length and its bytes.
pub struct Channel {
    socket: OwnedFd,
    unsent: VecDeque<(VecDeque<u8>, Option<OwnedFd>)>,
    received: VecDeque<u8>,
    descriptors: VecDeque<OwnedFd>,
}

impl Channel {
    /// Takes over one end of a connected stream socket.
    pub fn new(socket: OwnedFd) -> Channel {
        Channel {
            socket,
            unsent: VecDeque::new(),
            received: VecDeque::new(),
            descriptors: VecDeque::new(),
        }
    }

    /// Sends what fits now, and keeps the rest for the next call of any kind.
    pub fn send(&mut self, message: &[u8], descriptor: Option<OwnedFd>) {
        let bytes = [&(message.len() as u32).to_le_bytes(), message].concat();
        self.unsent.push_back((bytes.into(), descriptor));
        self.flush();
    }

    /// The next whole message, if there is one. Fails once the other end is closed and all is read.
    pub fn receive(&mut self) -> io::Result<Option<Vec<u8>>> {
        self.flush();
        loop {
            let length = self
                .received
                .make_contiguous()
                .first_chunk()
                .map(|bytes| u32::from_le_bytes(*bytes));
            if let Some(end) =
                length.map(|length| 4 + length as usize).filter(|end| *end <= self.received.len())
            {
                let message = self.received.make_contiguous()[4..end].to_vec();
                self.received.drain(..end);
                return Ok(Some(message));
            }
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

    fn flush(&mut self) {
        while let Some((bytes, descriptor)) = self.unsent.front_mut() {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            let borrowed = descriptor.as_ref().map(OwnedFd::as_fd);
            if borrowed.is_some() {
                control.push(SendAncillaryMessage::ScmRights(borrowed.as_slice()));
            }
            let data = [IoSlice::new(bytes.make_contiguous())];
            match net::sendmsg(
                &self.socket,
                &data,
                &mut control,
                SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
            ) {
                Ok(sent) if sent < bytes.len() => {
                    bytes.drain(..sent);
                    *descriptor = None;
                }
                Err(Errno::AGAIN | Errno::INTR) => return,
                // If the other end is gone, the next read says so.
                Ok(_) | Err(_) => drop(self.unsent.pop_front()),
            }
        }
    }

    fn fill(&mut self) -> io::Result<bool> {
        let mut bytes = [0; 16 * 1024];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let count = match net::recvmsg(
            &self.socket,
            &mut [IoSliceMut::new(&mut bytes)],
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
        self.received.extend(&bytes[..count]);
        if count == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(true) }
    }
}
