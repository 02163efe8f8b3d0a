//! The cache of downloads, laid out as elfutils lays it out. Only its owner can read it.

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::NamedTempFile;

use super::settings::path_variable;
use crate::debug_file::hex;

/// For how long an empty file means that no server has the real one, unless `cache_miss_s` says.
const MISS_SECONDS: u64 = 600;

pub(super) struct Cache {
    folder: PathBuf,
}

impl Cache {
    pub fn from_environment() -> Option<Cache> {
        if let Some(folder) = path_variable("DEBUGINFOD_CACHE_PATH") {
            return Some(Cache { folder });
        }
        let home = path_variable("HOME");
        let older = home.as_ref().map(|home| home.join(".debuginfod_client_cache"));
        if let Some(folder) = older.filter(|folder| folder.exists()) {
            return Some(Cache { folder });
        }
        let caches = path_variable("XDG_CACHE_HOME").or(home.map(|home| home.join(".cache")))?;
        Some(Cache { folder: caches.join("debuginfod_client") })
    }

    /// Where the debug file with this build id belongs.
    pub fn path_of(&self, id: &[u8]) -> PathBuf {
        self.folder.join(hex(id)).join("debuginfo")
    }

    pub fn is_recent_miss(&self, path: &Path) -> bool {
        let Ok(metadata) = path.metadata() else { return false };
        let age = metadata.modified().ok().and_then(|time| time.elapsed().ok());
        metadata.len() == 0 && age.is_some_and(|age| age < self.miss_lifetime())
    }

    fn miss_lifetime(&self) -> Duration {
        let setting = fs::read_to_string(self.folder.join("cache_miss_s")).ok();
        let seconds = setting.and_then(|text| text.trim().parse().ok());
        Duration::from_secs(seconds.unwrap_or(MISS_SECONDS))
    }
}

/// A file that can take the place of `path` in one step, so that nobody sees half of it.
pub(super) fn temporary_beside(path: &Path) -> io::Result<NamedTempFile> {
    let folder = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    NamedTempFile::new_in(folder)
}

/// Puts a finished file in its place.
pub(super) fn keep(file: NamedTempFile, path: &Path) -> io::Result<()> {
    file.as_file().set_permissions(Permissions::from_mode(0o400))?;
    file.persist(path)?;
    Ok(())
}

/// Records that no server has the file.
pub(super) fn note_miss(path: &Path) -> io::Result<()> {
    keep(temporary_beside(path)?, path)
}
