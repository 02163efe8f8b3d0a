//! Programs that are slow to build or install, kept between test runs.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{root, run};

/// `$CALLSCOPE_TEST_CACHE`, or `callscope-tests` in the user's cache folder.
pub fn cache_dir() -> PathBuf {
    let variable = |name| std::env::var_os(name).map(PathBuf::from);
    let user = || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    let folder = variable("CALLSCOPE_TEST_CACHE").or_else(|| Some(user()?.join("callscope-tests")));
    let folder = folder.expect("HOME is set");
    fs::create_dir_all(&folder).expect("create the cache folder");
    folder
}

/// The cache's folder of this name, which `fill` is called to fill once.
pub fn cached(name: &str, fill: impl FnOnce(&Path)) -> PathBuf {
    let folder = cache_dir().join(name);
    let lock = File::create(cache_dir().join(format!("{name}.lock"))).expect("create the lock");
    lock.lock().expect("take the lock");
    let stamp = folder.join(".complete");
    if !stamp.exists() {
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir(&folder).expect("create the folder");
        fill(&folder);
        File::create(stamp).expect("create the stamp");
    }
    folder
}

/// `bench/queries.c` and SQLite, built `-g -O2` by `compiler`. The sources lie beside the program.
pub fn sqlite(compiler: &str) -> PathBuf {
    let build = |folder: &Path| {
        run(Command::new(root().join("scripts/build-sqlite")).arg(compiler).arg(folder)).ok();
    };
    cached(&format!("sqlite-{compiler}"), build).join("queries")
}

/// The `go` command of a current release, which `micromamba` installs from conda-forge. Where there
/// is no `micromamba` this says so and gives `None`, which in CI is a failure.
pub fn current_go() -> Option<PathBuf> {
    Some(from_conda_forge("go-1.26", "a current Go release", &["go-nocgo=1.26"])?.join("bin/go"))
}

/// The same for a release of CPython, such as `3.14`, with its `pip`.
pub fn python(version: &str) -> Option<PathBuf> {
    let packages = [&format!("python={version}"), "pip"];
    let prefix = from_conda_forge(&format!("python-{version}"), "a newer Python", &packages)?;
    Some(prefix.join("bin/python3"))
}

/// The folder in which these packages are installed, under this name in the cache.
fn from_conda_forge(name: &str, what: &str, packages: &[&str]) -> Option<PathBuf> {
    if Command::new("micromamba").arg("--version").output().is_err() {
        assert!(std::env::var_os("CI").is_none(), "CI needs micromamba, to install {what}");
        // Unlike `eprintln!`, this is shown for a test that passes.
        let _ = writeln!(io::stderr(), "skipped: {what}, as there is no micromamba");
        return None;
    }
    let install = |folder: &Path| {
        let mut create = Command::new("micromamba");
        create.args(["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"]);
        run(create.arg(folder.join("env")).args(packages)).ok();
    };
    Some(cached(name, install).join("env"))
}
