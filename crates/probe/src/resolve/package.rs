//! Which package holds a file's debug info.

use std::fs;
use std::path::Path;

/// dpkg lists each package's files here, as `NAME[:ARCHITECTURE].list`.
const DPKG_LISTS: &str = "/var/lib/dpkg/info";

pub(super) fn debug_info_remedy(path: &Path) -> String {
    let path = path.canonicalize().unwrap_or_else(|_| path.into());
    let is_installed =
        ["/usr", "/lib", "/bin", "/sbin"].iter().any(|folder| path.starts_with(folder));
    let step = match is_installed.then(|| debian_package(&path)).flatten().as_deref() {
        Some("libc6") => "install the package libc6-dbg".to_owned(),
        Some(package) => format!("install the package {package}-dbgsym"),
        None if is_installed => "install its debug info package".to_owned(),
        None => return "build it with -g, or give its debug file's folder with --debug-dir".into(),
    };
    format!("{step}, or set DEBUGINFOD_URLS")
}

fn debian_package(path: &Path) -> Option<String> {
    let wanted = unmerged(path.to_str()?);
    fs::read_dir(DPKG_LISTS).ok()?.flatten().find_map(|entry| {
        let name = entry.file_name();
        let package = name.to_str()?.strip_suffix(".list")?.split(':').next()?;
        let files = fs::read_to_string(entry.path()).ok()?;
        files.lines().any(|file| unmerged(file) == wanted).then(|| package.to_owned())
    })
}

/// With a merged /usr, a package may list a file under either spelling.
fn unmerged(path: &str) -> &str {
    path.strip_prefix("/usr").unwrap_or(path)
}
