//! A folder of files that only their owner can have written, and that can be deleted at any time.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{AtFlags, Dir, Mode, OFlags};
use rustix::process::{Resource, geteuid, getrlimit};

const FOLDER: &str = "callscope";
/// Beyond this, the files that have gone unused the longest are deleted.
const MOST_BYTES: u64 = 1 << 30;
const MOST_FILES: usize = 2000;

pub struct Store {
    /// Held open, so that nobody can put another folder in its place.
    folder: File,
}

impl Store {
    /// The user's cache folder, if it is there.
    pub fn open() -> io::Result<Store> {
        Store::open_at(&cache_home()?.join(FOLDER))
    }

    /// The user's cache folder, which is made if need be. A home folder never is.
    pub fn create() -> io::Result<Store> {
        let home = cache_home()?;
        for folder in [&home, &home.join(FOLDER)] {
            if folder.exists() {
                continue;
            }
            // Under sudo, root must not make a folder in the user's home.
            let owner = fs::metadata(folder.parent().unwrap_or(folder))?.uid();
            if owner != geteuid().as_raw() && owner != 0 {
                return Err(foreign(folder));
            }
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        }
        Store::open()
    }

    fn open_at(path: &Path) -> io::Result<Store> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        let found = folder.metadata()?;
        if found.uid() != geteuid().as_raw() || found.mode() & 0o077 != 0 {
            return Err(foreign(path));
        }
        Ok(Store { folder })
    }

    /// What was written under this name, unless it is gone or damaged.
    pub fn read(&self, name: &str) -> Option<Vec<u8>> {
        let mut file = self.open_file(name, OFlags::RDONLY).ok()?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes).ok()?;
        let (contents, checksum) = bytes.split_last_chunk()?;
        if crc32fast::hash(contents) != u32::from_le_bytes(*checksum) {
            log::info!("the cache's file {name} is damaged, and is ignored");
            return None;
        }
        bytes.truncate(contents.len());
        // On a read-only disk nothing is deleted either, so its age does not matter.
        let _ = file.set_modified(SystemTime::now());
        Some(bytes)
    }

    /// Readers see the old file or the new one, whole.
    pub fn write(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        // Going past the first limit would end callscope with a signal.
        let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX).min(MOST_BYTES / 4);
        if contents.len() as u64 + 4 > limit {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let unfinished = format!("{name}.{}", rustix::thread::gettid().as_raw_nonzero());
        let mut file =
            self.open_file(&unfinished, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?;
        let checksum = crc32fast::hash(contents).to_le_bytes();
        if let Err(error) = file.write_all(contents).and_then(|()| file.write_all(&checksum)) {
            rustix::fs::unlinkat(&self.folder, &unfinished, AtFlags::empty())?;
            return Err(error);
        }
        Ok(rustix::fs::renameat(&self.folder, &unfinished, &self.folder, name)?)
    }

    /// Deletes files until the folder is within its limits.
    pub fn trim(&self) -> io::Result<()> {
        self.trim_to(MOST_BYTES, MOST_FILES)
    }

    fn trim_to(&self, most_bytes: u64, most_files: usize) -> io::Result<()> {
        let mut files = Vec::new();
        for entry in Dir::read_from(&self.folder)? {
            let name = entry?.file_name().to_owned();
            // Another trace may be trimming too.
            if !name.to_bytes().starts_with(b".")
                && let Ok(found) = rustix::fs::statat(&self.folder, &name, AtFlags::empty())
            {
                files.push(((found.st_mtime, found.st_mtime_nsec), found.st_size as u64, name));
            }
        }
        files.sort_unstable();
        let mut bytes = 0;
        for (newer, (_, size, name)) in files.iter().rev().enumerate() {
            bytes += size;
            if bytes > most_bytes || newer >= most_files {
                rustix::fs::unlinkat(&self.folder, name, AtFlags::empty())?;
            }
        }
        Ok(())
    }

    fn open_file(&self, name: &str, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW;
        Ok(rustix::fs::openat(&self.folder, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }
}

fn cache_home() -> io::Result<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|it| it.is_absolute());
    let home = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    home.ok_or(io::Error::other("$HOME is not set"))
}

fn foreign(folder: &Path) -> io::Error {
    io::Error::other(format!("{} is not this user's alone", folder.display()))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_files_that_were_used_last_are_kept() {
        let home = tempfile::tempdir().unwrap();
        let path = home.path().join("cache");
        DirBuilder::new().mode(0o700).create(&path).unwrap();
        let store = Store::open_at(&path).unwrap();
        for (age, name) in [(30, "a"), (20, "b"), (10, "c")] {
            store.write(name, &[7; 96]).unwrap();
            let then = SystemTime::now() - Duration::from_secs(age);
            File::open(path.join(name)).unwrap().set_modified(then).unwrap();
        }
        assert_eq!(store.read("a").unwrap(), [7; 96]);
        store.trim_to(200, 10).unwrap();
        assert_eq!(["a", "b", "c"].map(|name| path.join(name).exists()), [true, false, true]);
        store.trim_to(200, 1).unwrap();
        assert_eq!(["a", "c"].map(|name| path.join(name).exists()), [true, false]);
    }
}
