//! A temporary folder in which a test builds and traces its programs.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Run, Trace, callscope, root, run};

pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn empty() -> Scratch {
        Scratch(tempfile::tempdir().expect("a temporary folder"))
    }

    /// Starts with a copy of `tests/fixtures/TOPIC`.
    pub fn with_fixtures(topic: &str) -> Scratch {
        let scratch = Scratch::empty();
        let source = root().join("tests/fixtures").join(topic).join(".");
        run(Command::new("cp").arg("-R").arg(source).arg(scratch.path())).ok();
        scratch
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.join(name), contents).unwrap_or_else(|error| panic!("{name}: {error}"));
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        let bytes =
            std::fs::read(self.join(name)).unwrap_or_else(|error| panic!("{name}: {error}"));
        String::from_utf8_lossy(&bytes).into_owned()
    }

    /// A command that runs in this folder, with `callscope` on its path and `$ROOT` set to the
    /// repository.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut path = callscope().parent().expect("a folder").as_os_str().to_owned();
        path.push(":");
        path.push(std::env::var_os("PATH").unwrap_or_default());
        let mut command = Command::new(program);
        command.current_dir(self.path()).env("PATH", path).env("ROOT", root());
        command.env_remove("DEBUGINFOD_URLS");
        command
    }

    /// Runs a bash command.
    pub fn shell(&self, script: &str) -> Run {
        run(self.command("bash").args(["-c", script]))
    }

    /// Runs a bash command that must succeed, and returns its standard output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.shell(script).ok()
    }

    /// The words that run callscope without root. If the test has root, this copies the binary
    /// here and opens the folder to all.
    pub fn unprivileged_callscope(&self) -> &'static str {
        if self.sh("id -u") != "0\n" {
            return "callscope";
        }
        self.sh("cp \"$(command -v callscope)\" . && chmod -R a+rwX .");
        "setpriv --reuid=65534 --regid=65534 --clear-groups ./callscope"
    }

    pub fn callscope(&self, args: &[&str]) -> Run {
        run(self.command(callscope()).args(args))
    }

    /// Runs `callscope trace ARGS` and reads its JSON events.
    #[track_caller]
    pub fn trace(&self, args: &[&str]) -> Trace {
        let _ = std::fs::remove_file(self.join("events.json"));
        let run =
            self.callscope(&[&["trace", "--format", "json", "-o", "events.json"], args].concat());
        assert!(run.status != 125, "callscope failed: {}", run.stderr);
        Trace::new(&self.read("events.json"), run)
    }
}
