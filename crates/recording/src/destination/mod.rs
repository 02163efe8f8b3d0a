//! The path that a recording, or any other output, goes to.
//!
//! Output holds the traced program's data, so only its owner may read it. It never goes into another
//! user's file, or through another user's link.

mod place;

use std::fs::{File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Seek};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::{self, AtFlags, Mode, OFlags};

use self::place::Place;

const PRIVATE: u32 = 0o600;

/// A file that is open for output. What it holds stays until there is a reason to lose it.
pub struct Destination {
    /// `None` for a file that was open already, whose mode and name are not callscope's to change.
    place: Option<Place>,
    file: File,
    /// The file was made here, and nothing has been put in it.
    is_placeholder: bool,
}

impl Destination {
    /// Opens the path at once, so that a bad one is found before anything is traced.
    pub fn open(path: &Path) -> io::Result<Destination> {
        let place = Place::find(path, false)?;
        // Opening a FIFO waits for its reader, so whose it is must be known before.
        let is_new = place.inspect()?.is_none();
        let file = if is_new {
            place.open(
                OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL,
                Mode::from_raw_mode(PRIVATE),
            )?
        } else {
            let file = place.open(OFlags::WRONLY, Mode::empty())?;
            place.check(&fs::fstat(&file)?)?;
            file
        };
        let place = if place.is_descriptor { None } else { Some(place) };
        Ok(Destination { place, file: file.into(), is_placeholder: is_new })
    }

    /// Uses a file that is open already, such as standard output.
    pub fn from_file(file: File) -> Destination {
        Destination { place: None, file, is_placeholder: false }
    }

    /// Makes a private folder with any that lead to it, or checks that the one there is the user's.
    pub fn create_folder(path: &Path) -> io::Result<()> {
        Place::find(path, true)?.inspect().map(drop)
    }

    /// Gives up what the file held, and returns it for writing. A FIFO or device is left as it is.
    pub fn claim(&mut self) -> io::Result<File> {
        let metadata = self.file.metadata()?;
        if metadata.is_file() {
            if self.place.is_some()
                && metadata.permissions().mode() & 0o7777 != PRIVATE
                && let Err(error) = self.file.set_permissions(Permissions::from_mode(PRIVATE))
            {
                // Some file systems have no modes.
                log::info!("the output keeps its mode, which cannot be changed: {error}");
            }
            if metadata.len() > 0 {
                self.file.set_len(0)?;
            }
            self.file.rewind()?;
        }
        self.is_placeholder = false;
        self.file.try_clone()
    }

    /// Returns the file, to be written after what it holds.
    pub fn append(mut self) -> io::Result<File> {
        self.is_placeholder = false;
        self.file.seek(io::SeekFrom::End(0))?;
        self.file.try_clone()
    }

    /// Gives the path new contents: in one step where that is possible, so that neither a reader
    /// nor a full disk meets half of them.
    pub(crate) fn replace(
        &mut self,
        write: impl FnOnce(&File) -> io::Result<()>,
    ) -> io::Result<()> {
        let (Some(place), true) = (&self.place, self.file.metadata()?.is_file()) else {
            return write(&self.claim()?);
        };
        let name = format!(".callscope-{:016x}", RandomState::new().hash_one(&place.name));
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let draft = match fs::openat(&place.folder, &name, flags, Mode::from_raw_mode(PRIVATE)) {
            Ok(draft) => File::from(draft),
            Err(error) => {
                log::info!("writing the dump in place, as no file can be made beside it: {error}");
                return write(&self.claim()?);
            }
        };
        let rename = || Ok(fs::renameat(&place.folder, &name, &place.folder, &place.name)?);
        if let Err(error) = write(&draft).and_then(|()| rename()) {
            remove(place, name.as_ref());
            return Err(error);
        }
        self.file = draft;
        self.is_placeholder = false;
        Ok(())
    }

    /// Removes the empty file that opening made, so that nobody takes it for a recording.
    pub(crate) fn remove_placeholder(&mut self) {
        if std::mem::take(&mut self.is_placeholder)
            && let Some(place) = &self.place
        {
            remove(place, &place.name);
        }
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        self.remove_placeholder();
    }
}

/// Removes a file of no value from the place's folder.
fn remove(place: &Place, name: &std::ffi::OsStr) {
    if let Err(error) = fs::unlinkat(&place.folder, name, AtFlags::empty()) {
        log::info!("{} is left behind: {error}", name.display());
    }
}
