//! Another process's memory.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use callscope_model::Address;

use crate::checked;

/// `/proc/PID/mem`. It stays with one address space, and ignores page protections.
pub struct Memory(Option<File>);

impl Memory {
    /// If the process cannot be opened, as when it is not dumpable, every access fails.
    pub fn open(tid: u32) -> Memory {
        Memory(File::options().read(true).write(true).open(format!("/proc/{tid}/mem")).ok())
    }

    /// Whether the process could be opened.
    pub fn is_open(&self) -> bool {
        self.0.is_some()
    }

    /// Fills the buffer, or fails.
    pub fn read(&self, address: Address, bytes: &mut [u8]) -> io::Result<()> {
        self.file()?.read_exact_at(bytes, address.0)
    }

    /// Reads until the buffer is full or the memory ends, and returns how much was read.
    pub fn read_some(&self, address: Address, bytes: &mut [u8]) -> usize {
        self.file().and_then(|file| file.read_at(bytes, address.0)).unwrap_or(0)
    }

    /// Reads 64 bits.
    pub fn word(&self, address: Address) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.read(address, &mut bytes).map(|()| u64::from_le_bytes(bytes))
    }

    /// Writes all the bytes, or fails. A page of a private mapping is copied first.
    pub fn write(&self, address: Address, bytes: &[u8]) -> io::Result<()> {
        self.file()?.write_all_at(bytes, address.0)
    }

    /// Reads as thread `tid` itself would: a page that it may not read is an error.
    pub fn read_as(&self, tid: u32, address: Address, bytes: &mut [u8]) -> io::Result<()> {
        let (local, remote) = vectors(bytes.as_mut_ptr(), address, bytes.len());
        // SAFETY: the local iovec covers exactly `bytes`.
        let result = unsafe {
            libc::process_vm_readv(tid as i32, &raw const local, 1, &raw const remote, 1, 0)
        };
        whole(result, bytes.len()).unwrap_or_else(|| self.read(address, bytes))
    }

    /// Writes as thread `tid` itself would: a page that it may not write is an error.
    pub fn write_as(&self, tid: u32, address: Address, bytes: &[u8]) -> io::Result<()> {
        let (local, remote) = vectors(bytes.as_ptr().cast_mut(), address, bytes.len());
        // SAFETY: the local iovec covers exactly `bytes`, and is only read.
        let result = unsafe {
            libc::process_vm_writev(tid as i32, &raw const local, 1, &raw const remote, 1, 0)
        };
        whole(result, bytes.len()).unwrap_or_else(|| self.write(address, bytes))
    }

    fn file(&self) -> io::Result<&File> {
        self.0.as_ref().ok_or_else(|| io::Error::other("the process's memory cannot be opened"))
    }
}

fn vectors(local: *mut u8, remote: Address, length: usize) -> (libc::iovec, libc::iovec) {
    let vector = |base| libc::iovec { iov_base: base, iov_len: length };
    (vector(local.cast()), vector(remote.0 as *mut libc::c_void))
}

/// The outcome of a transfer, or `None` if the call itself is not allowed.
fn whole(result: isize, wanted: usize) -> Option<io::Result<()>> {
    match checked(result) {
        Ok(done) if done as usize == wanted => Some(Ok(())),
        Ok(_) => Some(Err(io::Error::from_raw_os_error(libc::EFAULT))),
        Err(error) if matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOSYS)) => None,
        Err(error) => Some(Err(error)),
    }
}
