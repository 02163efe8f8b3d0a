//! Stock Debian kernels under QEMU, for the tests that trace a kernel.
//!
//! A test binary boots each guest once, on first use, and its tests take turns in it. Guests end
//! when the binary does, since that closes the runner's standard input.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::{Background, Run, Scratch, Trace, callscope, root, run};

/// A first boot downloads the kernel, and its debug info is a gigabyte.
const BOOT_PATIENCE: Duration = Duration::from_secs(3600);
/// Far beyond what any script needs, even emulated on a loaded machine.
const SCRIPT_PATIENCE: Duration = Duration::from_secs(900);

/// A kernel to test on. If a series has left the archive, the next one stands in for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guest {
    /// The oldest that works. It has no multi links.
    Linux6_1,
    /// Its multi links take their return hooks from a pool.
    Linux6_12,
    /// With DWARF for vmlinux, ext4, jbd2 and orangefs.
    Linux6_12WithDebugInfo,
    /// With 64 possible CPUs.
    Linux6_12WithManyCpus,
    /// Its multi links give a return no stack pointer.
    Linux6_16,
    /// The newest series that apt offers, or the one that `$GUEST_SERIES` names.
    Newest,
}

/// Defines each `fn name(guest) { ... }` as a test for each of the kernels that are listed.
#[doc(hidden)]
#[macro_export]
macro_rules! on_kernels {
    ($(#[$doc:meta])* $name:ident, $guest:ident, $body:block, $($(#[$tier:meta])? $test:ident: $kernel:ident),*) => {
        $(#[$doc])*
        fn $name($guest: $crate::Guest) $body

        mod $name {$(
            #[test]
            $(#[$tier])?
            fn $test() {
                super::$name($crate::Guest::$kernel);
            }
        )*}
    };
}

/// Defines each `fn name(guest) { ... }` as two tests, `name::linux_6_12` and `name::newest`.
#[macro_export]
macro_rules! on_current_kernels {
    ($($(#[$doc:meta])* fn $name:ident($guest:ident) $body:block)*) => {$(
        $crate::on_kernels!($(#[$doc])* $name, $guest, $body, linux_6_12: Linux6_12, newest: Newest);
    )*};
}

/// As [`on_current_kernels`], for long tests. Probing every function takes minutes under emulation.
#[macro_export]
macro_rules! on_current_kernels_at_length {
    ($($(#[$doc:meta])* fn $name:ident($guest:ident) $body:block)*) => {$(
        $crate::on_kernels!(
            $(#[$doc])* $name, $guest, $body,
            #[ignore = "long"] linux_6_12: Linux6_12, #[ignore = "long"] newest: Newest
        );
    )*};
}

/// As [`on_current_kernels`], with `name::linux_6_1` and `name::linux_6_16` as well. It is for a
/// short set of tests that covers each kind of probe.
#[macro_export]
macro_rules! on_every_kernel {
    ($($(#[$doc:meta])* fn $name:ident($guest:ident) $body:block)*) => {$(
        $crate::on_kernels!(
            $(#[$doc])* $name, $guest, $body,
            linux_6_1: Linux6_1, linux_6_12: Linux6_12, linux_6_16: Linux6_16, newest: Newest
        );
    )*};
}

impl Guest {
    /// The major and the minor number of the kernel that really runs.
    pub fn version(self) -> (u32, u32) {
        let release = self.sh(&Scratch::empty(), "echo $(</proc/sys/kernel/osrelease)");
        let mut numbers = release.split('.').map(|number| number.parse().expect(&release));
        (numbers.next().expect("a major number"), numbers.next().expect("a minor number"))
    }

    /// Whether it can probe all of its functions at once. Debian's 6.1 is built without that.
    pub fn has_multi_links(self) -> bool {
        self.version() > (6, 1)
    }

    /// The folder on the host in which this kernel's packages are unpacked.
    pub fn files(self) -> PathBuf {
        self.sh(&Scratch::empty(), "echo $GUEST_FILES").trim_end().into()
    }

    /// The folder on the host in which `make M=...` builds a module for it.
    pub fn headers(self) -> PathBuf {
        run(self.runner().arg("--headers")).ok().trim_end().into()
    }

    /// `scripts/guest`, with the options that choose this guest.
    fn runner(self) -> Command {
        let newest = std::env::var("GUEST_SERIES").unwrap_or_else(|_| "newest".to_owned());
        let options: &[&str] = match self {
            Guest::Linux6_1 => &["--kernel", "6.1+"],
            Guest::Linux6_12 => &["--kernel", "6.12+"],
            Guest::Linux6_12WithDebugInfo => &["--kernel", "6.12+", "--debug-info"],
            Guest::Linux6_12WithManyCpus => &["--kernel", "6.12+", "--max-cpus", "64"],
            Guest::Linux6_16 => &["--kernel", "6.16+"],
            Guest::Newest => &["--kernel", &newest],
        };
        let mut command = Command::new(root().join("scripts/guest"));
        command.args(options);
        command
    }

    /// Runs a bash script as root, in a copy of `scratch` and with `callscope` on its path.
    ///
    /// Scripts share the guest, `/mnt/ext4` included, so each must use its own file names there and
    /// leave no process behind. Panics if the guest cannot run or its kernel oopses.
    #[track_caller]
    pub fn shell(self, scratch: &Scratch, script: &str) -> Run {
        static MACHINES: [Mutex<Option<Machine>>; 6] = [const { Mutex::new(None) }; 6];
        let mut slot = MACHINES[self as usize].lock().unwrap_or_else(PoisonError::into_inner);
        // A panic drops the machine, so that the next test boots a sound one.
        let mut machine = slot.take().unwrap_or_else(|| Machine::boot(self));
        let run = machine.run(scratch, script);
        *slot = Some(machine);
        run
    }

    /// Runs a bash script that must succeed, and returns its standard output.
    #[track_caller]
    pub fn sh(self, scratch: &Scratch, script: &str) -> String {
        self.shell(scratch, script).ok()
    }

    /// Runs a bash script in which `trace` stands for `callscope trace` with JSON output to a file,
    /// and reads those events. The script's own output is left in [`Trace::run`].
    #[track_caller]
    pub fn trace(self, scratch: &Scratch, script: &str) -> Trace {
        const MARK: &str = "=== events ===\n";
        let mut run = self.shell(
            scratch,
            &format!(
                "events=$PWD/events.json
                trace() {{ callscope trace --format json -o \"$events\" \"$@\"; }}
                ({script}\n)
                status=$?; printf '{MARK}'; cat \"$events\"; exit $status"
            ),
        );
        let (stdout, events) = run.stdout.rsplit_once(MARK).expect("the script ran to its end");
        let stdout = stdout.to_owned();
        let events = events.to_owned();
        assert!(run.status != 125, "callscope failed: {}", run.stderr);
        run.stdout = stdout;
        Trace::new(&events, run)
    }
}

/// A running `scripts/guest --serve`.
struct Machine {
    /// `None` only while it is being dropped.
    runner: Option<Background>,
    queue: PathBuf,
    requests: u32,
}

impl Machine {
    fn boot(guest: Guest) -> Machine {
        let runner = Background::start(guest.runner().arg("--serve"));
        let mut machine = Machine { runner: Some(runner), queue: PathBuf::new(), requests: 0 };
        machine.wait_for("boot", BOOT_PATIENCE, |runner| runner.stdout().ends_with('\n'));
        machine.queue = machine.runner().stdout().trim_end().into();
        machine
    }

    #[track_caller]
    fn run(&mut self, scratch: &Scratch, script: &str) -> Run {
        self.requests += 1;
        let request = self.queue.join(self.requests.to_string());
        fs::create_dir(&request).expect("create the request");
        // The guest caches the host's other files, so it could see an earlier scratch folder.
        run(Command::new("cp").arg("-a").arg(scratch.path()).arg(request.join("files"))).ok();
        let programs = callscope().parent().expect("a folder").display().to_string();
        let preamble = format!(
            "cd \"$(mktemp -d)\" && cp -R /.job/{}/files/. . && PATH='{programs}':$PATH || exit",
            self.requests
        );
        fs::write(request.join("draft"), format!("{preamble}\n{script}\n")).expect("write");
        fs::rename(request.join("draft"), request.join("command")).expect("submit the request");
        self.wait_for(script, SCRIPT_PATIENCE, |_| request.join("status").exists());

        let console = self.console();
        let hurt = ["Oops", "BUG:", "Kernel panic"].iter().any(|sign| console.contains(sign));
        assert!(!hurt, "the kernel oopsed during: {script}\n{console}");
        let read = |name| {
            let bytes = fs::read(request.join(name)).expect("read the result");
            String::from_utf8_lossy(&bytes).into_owned()
        };
        let status = read("status").trim().parse().expect("an exit status");
        Run { status, stdout: read("stdout"), stderr: read("stderr") }
    }

    #[track_caller]
    fn wait_for(&mut self, what: &str, patience: Duration, done: impl Fn(&Background) -> bool) {
        let start = Instant::now();
        while !done(self.runner()) {
            let runner = self.runner();
            assert!(!runner.has_ended(), "the guest ended during: {what}\n{}", runner.stderr());
            assert!(start.elapsed() < patience, "the guest hung in: {what}\n{}", self.console());
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    fn runner(&mut self) -> &mut Background {
        self.runner.as_mut().expect("the runner lives as long as the machine")
    }

    fn console(&self) -> String {
        let bytes = fs::read(self.queue.join("console")).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Machine {
    /// Asks the runner to end, as killing it would leave QEMU running.
    fn drop(&mut self) {
        self.runner.take().map(Background::wait);
    }
}
