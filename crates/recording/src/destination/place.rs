//! Follows a path without letting another user decide where it leads.
//!
//! In a folder that others can write to, a link or a file may have been put there for callscope to
//! find. So the path is walked a name at a time, each step from a descriptor of the one before,
//! and what was checked is what is then used.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, CWD, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

/// As many as the kernel follows in one path.
const MAX_LINKS: usize = 40;
const ROOT: u32 = 0;

/// A name in a folder, which is not a link that anyone could change.
pub struct Place {
    pub folder: OwnedFd,
    pub name: OsString,
    /// It is a link in `/proc` to something that a process has open, as `/dev/stdout` leads to.
    pub is_descriptor: bool,
}

impl Place {
    /// With `makes_folders`, each name of the path that is missing is made as a private folder.
    pub fn find(path: &Path, makes_folders: bool) -> io::Result<Place> {
        let mut folder = open_path(CWD, ".".as_ref(), OFlags::empty())?;
        let mut names = names_in_reverse(path);
        let mut links = 0;
        while let Some(name) = names.pop() {
            let is_last = names.is_empty();
            let found = match open_path(&folder, &name, OFlags::NOFOLLOW) {
                Err(Errno::NOENT) if makes_folders => {
                    fs::mkdirat(&folder, &name, Mode::RWXU)?;
                    open_path(&folder, &name, OFlags::NOFOLLOW)?
                }
                Err(Errno::NOENT) if is_last => {
                    return Ok(Place { folder, name, is_descriptor: false });
                }
                other => other?,
            };
            let status = fs::fstat(&found)?;
            if FileType::from_raw_mode(status.st_mode) != FileType::Symlink {
                if is_last {
                    return Ok(Place { folder, name, is_descriptor: false });
                }
                folder = found;
                continue;
            }
            if status.st_uid != ROOT && !is_own(&status) {
                return Err(refusal(format!(
                    "{} is a link of user {}",
                    name.display(),
                    status.st_uid
                )));
            }
            links += 1;
            if links > MAX_LINKS {
                return Err(Errno::LOOP.into());
            }
            // What a link in /proc reads as need not be a path, so only the kernel can follow it.
            if fs::fstatfs(&found)?.f_type != fs::PROC_SUPER_MAGIC {
                let target = fs::readlinkat(&found, "", Vec::new())?;
                names.extend(names_in_reverse(OsStr::from_bytes(target.as_bytes()).as_ref()));
            } else if is_last {
                return Ok(Place { folder, name, is_descriptor: true });
            } else {
                folder = open_path(&folder, &name, OFlags::empty())?;
            }
        }
        Err(Errno::NOENT.into())
    }

    /// What is there, if anything. Fails if another user could read it, or may have put it there.
    pub fn inspect(&self) -> io::Result<Option<Stat>> {
        let status = match open_path(&self.folder, &self.name, self.follow_flag()) {
            Err(Errno::NOENT) => return Ok(None),
            other => fs::fstat(other?)?,
        };
        self.check(&status)?;
        Ok(Some(status))
    }

    /// Fails if another user could read this file, or may have put it here.
    pub fn check(&self, status: &Stat) -> io::Result<()> {
        let kind = FileType::from_raw_mode(status.st_mode);
        let is_device = matches!(kind, FileType::CharacterDevice | FileType::BlockDevice);
        // In a user namespace, the system's devices belong to nobody that it knows.
        let is_systems = is_device && (status.st_uid == ROOT || status.st_mode & 0o002 != 0);
        if self.is_descriptor || is_systems {
            return Ok(());
        }
        if !is_own(status) {
            return Err(refusal(format!("it belongs to user {}", status.st_uid)));
        }
        if kind == FileType::RegularFile && status.st_nlink > 1 {
            let folder = fs::fstat(&self.folder)?;
            if folder.st_mode & 0o022 != 0 || folder.st_uid != ROOT && !is_own(&folder) {
                return Err(refusal("it is a hard link that another user may have made".into()));
            }
        }
        Ok(())
    }

    /// Opens it, through no link that has appeared since it was found.
    pub fn open(&self, flags: OFlags, mode: Mode) -> io::Result<OwnedFd> {
        let flags = flags | OFlags::CLOEXEC | OFlags::NOCTTY | self.follow_flag();
        Ok(fs::openat(&self.folder, &self.name, flags, mode)?)
    }

    fn follow_flag(&self) -> OFlags {
        if self.is_descriptor { OFlags::empty() } else { OFlags::NOFOLLOW }
    }
}

/// Whether a file is this user's. Under `sudo`, so are those of the user who ran it.
fn is_own(status: &Stat) -> bool {
    let user = rustix::process::geteuid().as_raw();
    let invoker = || std::env::var("SUDO_UID").ok()?.parse().ok();
    status.st_uid == user || user == ROOT && invoker() == Some(status.st_uid)
}

fn refusal(why: String) -> io::Error {
    io::Error::new(
        io::ErrorKind::PermissionDenied,
        format!("{why}: remove it, or use another path"),
    )
}

/// An absolute path starts with `/`, which can be opened from any folder.
fn names_in_reverse(path: &Path) -> Vec<OsString> {
    path.components().rev().map(|name| name.as_os_str().to_owned()).collect()
}

/// Takes hold of a file without opening it for use, so it needs no permission and never blocks.
fn open_path(
    folder: impl std::os::fd::AsFd,
    name: &OsStr,
    flags: OFlags,
) -> Result<OwnedFd, Errno> {
    fs::openat(folder, name, flags | OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
}
