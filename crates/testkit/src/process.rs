//! Child processes that cannot hang a test or outlive it.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::time::{Duration, Instant};

/// Far beyond what anything needs, even on a loaded machine.
const PATIENCE: Duration = Duration::from_secs(300);

/// How a command ended.
#[derive(Debug, PartialEq, Eq)]
pub struct Run {
    /// As a shell reports it: 128+N after signal N.
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    /// Asserts that the command succeeded, and returns its standard output.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.status, 0, "stdout: {}\nstderr: {}", self.stdout, self.stderr);
        self.stdout
    }
}

/// Runs a command to its end, with empty standard input.
pub fn run(command: &mut Command) -> Run {
    Background::start(command).wait()
}

/// Polls until `done` holds.
#[track_caller]
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(
            (start.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(50)),
        );
    }
}

/// A running command, killed if it is dropped.
pub struct Background {
    child: Child,
    name: String,
    stdout: tempfile::NamedTempFile,
    stderr: tempfile::NamedTempFile,
}

impl Background {
    pub fn start(command: &mut Command) -> Background {
        let [stdout, stderr] =
            [(); 2].map(|()| tempfile::NamedTempFile::new().expect("a temporary file"));
        let appender = |file: &tempfile::NamedTempFile| {
            File::options().append(true).open(file).expect("reopen")
        };
        command.stdin(Stdio::piped()).stdout(appender(&stdout)).stderr(appender(&stderr));
        let child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        Background { child, name: format!("{command:?}"), stdout, stderr }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn stdin(&mut self) -> &mut ChildStdin {
        self.child.stdin.as_mut().expect("standard input is open until the wait")
    }

    /// What it has written to standard output so far.
    pub fn stdout(&self) -> String {
        contents(self.stdout.as_file())
    }

    /// What it has written to standard error so far.
    pub fn stderr(&self) -> String {
        contents(self.stderr.as_file())
    }

    /// Sends a signal, named as for `kill -s`.
    pub fn signal(&self, name: &str) {
        run(Command::new("sh").args(["-c", &format!("kill -s {name} {}", self.pid())])).ok();
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().expect("wait").is_some()
    }

    /// Closes its standard input and waits for its end.
    pub fn wait(mut self) -> Run {
        drop(self.child.stdin.take());
        wait_until(&self.name.clone(), || self.has_ended());
        let status = self.child.wait().expect("wait");
        let status =
            status.code().or(status.signal().map(|signal| 128 + signal)).expect("a status");
        Run { status, stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // Both fail harmlessly once the child has been waited for.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn contents(mut file: &File) -> String {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).expect("read the output");
    String::from_utf8_lossy(&bytes).into_owned()
}
