//! Finds the command to launch, and checks that it can be run and traced.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use callscope_elf::Elf;
use callscope_sys::privilege;
use callscope_sys::procfs::Status;
use rustix::fs::Access;

/// As many interpreters as the kernel follows, and as much of a script as it reads.
const MAX_INTERPRETERS: usize = 4;
const FIRST_BYTES: u64 = 256;

/// A command that the shell could not have run either, with the status that it would give.
#[derive(Debug, thiserror::Error)]
#[error("cannot run {}: {why}", path.display())]
pub struct CannotRun {
    path: PathBuf,
    why: String,
    pub status: u8,
}

impl CannotRun {
    pub fn new(path: &Path, error: &io::Error) -> CannotRun {
        let status = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
        let why = error.to_string();
        CannotRun {
            path: path.to_owned(),
            why: why.split(" (os error").next().unwrap_or(&why).to_owned(),
            status,
        }
    }
}

pub struct Program {
    /// What is executed. It has a slash in it.
    pub path: PathBuf,
    /// What then runs: the same file, or a script's interpreter.
    pub binary: PathBuf,
}

impl Program {
    /// `under_ptrace` refuses a program that would lose its privilege by being traced.
    pub fn find(name: &OsStr, under_ptrace: bool) -> Result<Program> {
        let path = search_path(name)?;
        let mut binary = path.clone();
        for _ in 0..=MAX_INTERPRETERS {
            let start = first_bytes(&binary).map_err(|error| CannotRun::new(&binary, &error))?;
            let Some(line) = start.strip_prefix(b"#!") else {
                if !start.starts_with(b"\x7fELF") {
                    let error = io::Error::other(
                        "it is neither an ELF program nor a script that starts with #!",
                    );
                    bail!(CannotRun::new(&binary, &error));
                }
                Elf::open(&binary)?;
                if under_ptrace && gains_privilege(&binary) {
                    bail!(
                        "cannot trace {}: it is setuid, setgid or has capabilities, and would lose them; run callscope as root",
                        binary.display()
                    );
                }
                return Ok(Program { path, binary });
            };
            let mut words = line
                .split(|byte| matches!(byte, b' ' | b'\t' | b'\n'))
                .filter(|word| !word.is_empty());
            binary = OsStr::from_bytes(words.next().unwrap_or_default()).into();
        }
        bail!(CannotRun::new(&path, &io::Error::from_raw_os_error(libc::ELOOP)))
    }
}

pub fn search_path(name: &OsStr) -> Result<PathBuf, CannotRun> {
    if name.as_bytes().contains(&b'/') {
        return Ok(name.into());
    }
    let folders = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
    let files =
        std::env::split_paths(&folders).map(|folder| Path::new(".").join(folder).join(name));
    let found = files
        .filter(|file| file.is_file())
        .min_by_key(|file| rustix::fs::access(file, Access::EXEC_OK).is_err());
    found.ok_or_else(|| {
        let hint = if Path::new(name).is_file() {
            "; for the file here, put ./ before its name"
        } else {
            ""
        };
        CannotRun::new(
            name.as_ref(),
            &io::Error::new(io::ErrorKind::NotFound, format!("command not found{hint}")),
        )
    })
}

fn first_bytes(path: &Path) -> io::Result<Vec<u8>> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other(if path.is_dir() {
            "it is a directory"
        } else {
            "it is not a regular file"
        }));
    }
    rustix::fs::access(path, Access::EXEC_OK)?;
    let mut bytes = Vec::new();
    File::open(path)?.take(FIRST_BYTES).read_to_end(&mut bytes).map(|_| bytes)
}

fn gains_privilege(path: &Path) -> bool {
    let own = Status::of(std::process::id());
    !rustix::process::geteuid().is_root() && own.is_ok_and(|own| privilege::is_lacking(&own, path))
}
