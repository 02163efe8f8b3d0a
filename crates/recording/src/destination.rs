//! The path that a recording goes to. What is already there stays until there is a reason to lose it.

use std::fs::{self, File, Permissions};
use std::io::{self, Seek};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

/// Recordings hold the traced program's data.
const PRIVATE: u32 = 0o600;

pub struct Destination {
    path: PathBuf,
    file: File,
    /// The file was made here, and nothing has been put in it.
    is_placeholder: bool,
}

impl Destination {
    /// Opens the path at once, so that a bad one is found before anything is traced.
    pub fn open(path: &Path) -> io::Result<Destination> {
        let is_placeholder = path.symlink_metadata().is_err();
        let mut options = File::options();
        let file = options.write(true).create(true).truncate(false).mode(PRIVATE).open(path)?;
        Ok(Destination { path: path.to_owned(), file, is_placeholder })
    }

    /// Gives up what the file held, and returns it for writing. A FIFO or device is left as it is.
    pub fn claim(&mut self) -> io::Result<File> {
        let metadata = self.file.metadata()?;
        if metadata.is_file() {
            if metadata.permissions().mode() & 0o7777 != PRIVATE {
                // Some file systems have no modes, and only its owner may change a file's.
                let _ = self.file.set_permissions(Permissions::from_mode(PRIVATE));
            }
            if metadata.len() > 0 {
                self.file.set_len(0)?;
            }
            self.file.rewind()?;
        }
        self.is_placeholder = false;
        self.file.try_clone()
    }

    /// Gives the path new contents: in one step where that is possible, so that neither a reader
    /// nor a full disk meets half of them.
    pub fn replace(&mut self, write: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
        let Some((draft, path)) = self.draft() else { return write(&self.claim()?) };
        write(draft.as_file())?;
        self.file = draft.persist(path)?;
        self.is_placeholder = false;
        Ok(())
    }

    /// Removes the empty file that opening made, so that nobody takes it for a recording.
    pub fn remove_placeholder(&mut self) {
        if std::mem::take(&mut self.is_placeholder) {
            // If this fails, an empty file is all that is left behind.
            let _ = fs::remove_file(&self.path);
        }
    }

    /// A new file beside the one that the path leads to, and that one's path.
    fn draft(&self) -> Option<(NamedTempFile, PathBuf)> {
        self.file.metadata().ok().filter(fs::Metadata::is_file)?;
        let path = self.path.canonicalize().or_else(|_| std::path::absolute(&self.path)).ok()?;
        let draft = NamedTempFile::with_prefix_in(".callscope-", path.parent()?).ok()?;
        Some((draft, path))
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        self.remove_placeholder();
    }
}
