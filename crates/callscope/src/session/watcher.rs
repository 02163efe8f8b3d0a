//! The thread that takes callscope's signals, follows the launched command's state and keeps time.
//!
//! It is apart from the main thread because that one can be stuck writing to a stalled reader, and
//! Ctrl-C, Ctrl-Z and `--duration` must work even then.

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use callscope_model::{Exit, Signal};
use callscope_sys::procfs::Status;
use callscope_sys::signals::{self, Received, Signals};
use callscope_sys::wait::{self, Change};

const ENDING: [i32; 4] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT];
const STOPPING: [i32; 2] = [libc::SIGTSTP, libc::SIGTTIN];
/// The signals that are not passed on to a command. callscope's own writes and mapped files raise
/// the first four, and the C library keeps the last two for itself.
const NOT_CAUGHT: [i32; 6] = [libc::SIGPIPE, libc::SIGXFSZ, libc::SIGTTOU, libc::SIGBUS, 32, 33];
/// How long the main thread has to act on a request to stop before the keeper is told directly.
const GRACE: Duration = Duration::from_secs(1);
const START_POLL: Duration = Duration::from_millis(5);

/// What this thread and the main one tell each other.
#[derive(Default)]
pub struct Progress {
    /// When the probes came into force, which is when `--duration` starts.
    pub started: OnceLock<Instant>,
    /// It is time to detach.
    pub stop: AtomicBool,
    /// The flight recorder is to be written.
    pub dump: AtomicBool,
    /// The main thread has acted on `stop`.
    pub stopping: AtomicBool,
    /// How the command has ended.
    pub status: OnceLock<Exit>,
    /// Ctrl-C at the terminal has killed the command. Set before `status`.
    pub was_interrupted: AtomicBool,
}

/// What there is to watch.
pub struct Watch {
    /// The launched command.
    pub child: Option<u32>,
    pub duration: Option<Duration>,
    /// SIGUSR1 is callscope's own, and not the command's.
    pub dumps: bool,
    /// The keeper's socket. Shutting it makes the keeper restore the target and leave.
    pub lifeline: Option<UnixStream>,
}

/// The thread, before it has anything to watch. Signals wait until it has.
pub struct Standby {
    sender: Sender<Watch>,
    progress: Arc<Progress>,
}

impl Standby {
    /// Call before starting any thread that does not block all signals.
    pub fn new() -> io::Result<Standby> {
        let mut caught: Vec<i32> = (1..=libc::SIGRTMAX()).collect();
        caught.retain(|signal| !NOT_CAUGHT.contains(signal));
        let signals = Signals::catch(&caught)?;
        let (sender, receiver) = mpsc::channel();
        let progress = Arc::new(Progress::default());
        let shared = progress.clone();
        std::thread::Builder::new().spawn(move || {
            if let Ok(watch) = receiver.recv() {
                Watcher::new(signals, watch).run(&shared);
            }
        })?;
        Ok(Standby { sender, progress })
    }

    pub fn begin(self, watch: Watch) -> Arc<Progress> {
        self.sender.send(watch).expect("the thread waits for this");
        self.progress
    }
}

struct Watcher {
    signals: Signals,
    watch: Watch,
    /// The stop signals that have come to callscope and to the command, and not yet been acted on.
    own_stop: Option<i32>,
    child_stop: Option<i32>,
    stop_at: Option<Instant>,
    interrupts: u32,
    /// The terminal has sent SIGINT, to callscope and the command alike.
    had_ctrl_c: bool,
}

impl Watcher {
    fn new(signals: Signals, watch: Watch) -> Watcher {
        Watcher {
            signals,
            watch,
            own_stop: None,
            child_stop: None,
            stop_at: None,
            interrupts: 0,
            had_ctrl_c: false,
        }
    }

    fn run(mut self, progress: &Progress) {
        loop {
            while let Some(received) = self.signals.take() {
                self.on_signal(received, progress);
            }
            self.follow_child(progress);
            let wake = self.keep_time(progress);
            self.signals.sleep(&[], wake);
        }
    }

    fn on_signal(&mut self, received: Received, progress: &Progress) {
        let signal = received.signal;
        match self.watch.child {
            _ if signal == libc::SIGCHLD && received.from_kernel => {}
            _ if signal == libc::SIGUSR1 && self.watch.dumps => progress.dump.store(true, Relaxed),
            Some(child) => self.pass_on(received, child),
            None if ENDING.contains(&signal) => self.on_request_to_end(signal),
            None if [libc::SIGUSR1, libc::SIGUSR2].contains(&signal) => {}
            // If this ends callscope, the keeper restores the target when its socket closes.
            None => signals::suffer(signal),
        }
    }

    fn pass_on(&mut self, Received { signal, from_kernel, sender, value }: Received, child: u32) {
        if STOPPING.contains(&signal) {
            self.own_stop.get_or_insert(signal);
        }
        self.had_ctrl_c |= signal == libc::SIGINT && from_kernel;
        // What the terminal or the command sends to the whole group, it has had already.
        if from_kernel || sender == child {
            return;
        }
        log::info!("passing signal {signal} on to the command");
        match value {
            Some(value) => signals::queue(child, signal, value),
            None => signals::send(child, signal),
        }
    }

    fn on_request_to_end(&mut self, signal: i32) {
        self.interrupts += 1;
        if self.interrupts > 1 && self.stop_at.is_some_and(|at| at.elapsed() > GRACE) {
            // The keeper restores the target when its socket closes.
            std::process::exit(128 + signal);
        }
        let now = Instant::now();
        self.stop_at = Some(self.stop_at.map_or(now, |at| at.min(now)));
    }

    fn follow_child(&mut self, progress: &Progress) {
        let Some(child) = self.watch.child else { return };
        while let Ok(Some(change)) = wait::take(child) {
            let status = match change {
                Change::Exited(code) => Exit::Code(code as u8),
                Change::Killed(signal) => Exit::Killed(Signal(signal as u8)),
                _ => {
                    self.child_stop =
                        if let Change::Stopped(signal) = change { Some(signal) } else { None };
                    continue;
                }
            };
            self.watch.child = None;
            // A Ctrl-C that killed the command may still be unread, and was meant for the command.
            while let Some(received) = self.signals.take() {
                if received.signal == libc::SIGINT && received.from_kernel {
                    self.had_ctrl_c = true;
                } else {
                    self.on_signal(received, progress);
                }
            }
            let was_interrupted = self.had_ctrl_c && change == Change::Killed(libc::SIGINT);
            progress.was_interrupted.store(was_interrupted, Relaxed);
            progress.status.get_or_init(|| status);
            return;
        }
        // The shell watches callscope, so it stops when the command has: but not for a stop that
        // is the command's alone, from which nobody would think to wake it.
        if let Some(signal) = self.child_stop
            && (self.own_stop.is_some() || is_in_foreground())
        {
            self.own_stop = None;
            self.child_stop = None;
            signals::suffer(signal);
            if Status::of(child).is_ok_and(|status| status.is_stopped()) {
                signals::send(child, libc::SIGCONT);
            }
        }
    }

    /// Returns how long until there is something to do.
    fn keep_time(&mut self, progress: &Progress) -> Option<Duration> {
        if let Some(started) = progress.started.get() {
            let end = self.watch.duration.take().map(|duration| *started + duration);
            self.stop_at = self.stop_at.or(end);
        }
        let Some(stop_at) = self.stop_at else { return self.watch.duration.map(|_| START_POLL) };
        let now = Instant::now();
        if now < stop_at {
            return Some(stop_at - now);
        }
        progress.stop.store(true, Relaxed);
        if now < stop_at + GRACE {
            return Some(stop_at + GRACE - now);
        }
        if let Some(lifeline) = self.watch.lifeline.take()
            && !progress.stopping.load(Relaxed)
        {
            // If the keeper has gone already, that is just as good.
            let _ = lifeline.shutdown(Shutdown::Write);
        }
        None
    }
}

fn is_in_foreground() -> bool {
    let group =
        File::open("/dev/tty").ok().and_then(|terminal| rustix::termios::tcgetpgrp(terminal).ok());
    group == Some(rustix::process::getpgrp())
}
