//! Job control wakes a thread as ptrace does, with nobody to hide it.

use std::io::Write;

use callscope_sys::procfs::{self, Status};
use callscope_sys::ptrace::Tracee;
use callscope_testkit::{Background, Scratch, wait_until};

use super::*;

const CALLS: [&str; 12] = [
    "epoll_wait",
    "epoll_pwait",
    "read",
    "readv",
    "recv",
    "recvmsg",
    "recvmmsg",
    "write",
    "sendmsg",
    "accept",
    "sigtimedwait",
    "syscall",
];

struct Sleeper {
    target: Background,
    memory: Memory,
    mappings: Vec<Mapping>,
}

impl Sleeper {
    fn start(scratch: &Scratch, arguments: &[&str]) -> Sleeper {
        let target = Background::start(scratch.command("./waits").args(arguments));
        wait_until("the start", || target.stdout().starts_with("ready\n"));
        let (memory, mappings) = (Memory::open(target.pid()), procfs::mappings(target.pid()));
        Sleeper { target, memory, mappings: mappings.unwrap() }
    }

    fn is_in(&self, state: char) -> bool {
        Status::of(self.target.pid()).unwrap().field("State").starts_with(state)
    }

    fn call(&self) -> BlockedCall {
        let call = || procfs::blocked_call(self.target.pid());
        wait_until("the call", || self.is_in('S') && call().is_some());
        call().unwrap()
    }

    /// Returns how many calls have failed so far.
    fn wake(&self) -> usize {
        self.call();
        self.target.signal("STOP");
        wait_until("the stop", || self.is_in('T'));
        self.target.signal("CONT");
        self.call();
        self.target.stdout().matches("EINTR").count()
    }

    fn code(&self) -> Vec<Vec<u8>> {
        let code = self.mappings.iter().filter(|it| it.executable && it.range.start >> 63 == 0);
        let read = |mapping: &Mapping| {
            let mut bytes = vec![0; mapping.range.clone().count()];
            self.memory.read(mapping.range.start, &mut bytes).map(|()| bytes).unwrap()
        };
        code.map(read).collect()
    }

    fn retries(&self) -> Retries<'_> {
        Retries::new(&self.memory, &[], &self.mappings).unwrap()
    }
}

fn built(compiler: &str) -> Scratch {
    let scratch = Scratch::with_fixtures("attach");
    scratch.sh(&format!("{compiler} -O2 -pthread waits.c -o waits"));
    scratch
}

#[test]
fn a_covered_call_is_made_again_once_and_the_code_is_then_restored() {
    for compiler in ["gcc", "gcc -static", "musl-gcc", "musl-gcc -static"] {
        let scratch = built(compiler);
        // musl's sigtimedwait makes the call again by itself.
        let calls = CALLS.iter().filter(|it| !compiler.contains("musl") || **it != "sigtimedwait");
        for arguments in calls.flat_map(|call| [vec![*call], vec![*call, "threaded"]]) {
            let (sleeper, case) = (Sleeper::start(&scratch, &arguments), (compiler, &arguments));
            let (before, mut retries) = (sleeper.code(), sleeper.retries());
            for round in 0..2 {
                assert!(retries.cover(&sleeper.call()).unwrap(), "{case:?}");
                assert_eq!([sleeper.wake(), sleeper.wake()], [round, round + 1], "{case:?}");
            }
            retries.undo(true).apply(&sleeper.memory).unwrap();
            assert!(sleeper.code() == before, "{case:?}");
        }
    }
}

#[test]
fn a_library_with_frame_pointers_is_followed() {
    let scratch = built("gcc -fno-omit-frame-pointer");
    let sleeper = Sleeper::start(&scratch, &["own"]);
    assert!(sleeper.retries().cover(&sleeper.call()).unwrap());
    assert_eq!([sleeper.wake(), sleeper.wake()], [0, 1]);
}

#[test]
fn another_threads_call_is_not_made_again() {
    let scratch = built("gcc");
    let sleeper = Sleeper::start(&scratch, &["epoll_wait"]);
    let call = sleeper.call();
    let other = BlockedCall { stack_pointer: call.stack_pointer - 4096, ..call };
    assert!(sleeper.retries().cover(&other).unwrap());
    assert_eq!(sleeper.wake(), 1);
}

#[test]
fn the_program_gets_the_result_of_the_second_call() {
    for compiler in ["gcc", "musl-gcc"] {
        let scratch = built(compiler);
        let mut sleeper = Sleeper::start(&scratch, &["epoll_wait", "threaded"]);
        assert!(sleeper.retries().cover(&sleeper.call()).unwrap());
        sleeper.wake();
        writeln!(sleeper.target.stdin()).unwrap();
        assert_eq!(sleeper.target.wait().ok(), "ready\nresult 1\n");
    }
}

#[test]
fn a_thread_that_is_stopped_in_the_second_call_is_put_back_with_the_first_result() {
    for compiler in ["gcc", "musl-gcc"] {
        let scratch = built(compiler);
        let mut sleeper = Sleeper::start(&scratch, &["epoll_wait"]);
        let (mut retries, tracee) = (sleeper.retries(), Tracee(sleeper.target.pid()));
        assert!(retries.cover(&sleeper.call()).unwrap());
        sleeper.wake();
        tracee.seize().and_then(|()| tracee.interrupt()).unwrap();
        wait_until("the stop", || sleeper.is_in('t'));
        let mut registers = tracee.registers().unwrap();
        assert!(retries.holds(registers.rip));
        retries.leave(&mut registers).unwrap();
        retries.undo(true).apply(&sleeper.memory).unwrap();
        tracee.set_registers(&registers).and_then(|()| tracee.detach(0)).unwrap();
        writeln!(sleeper.target.stdin()).unwrap();
        assert_eq!(sleeper.target.wait().ok(), "ready\nEINTR\nresult 1\n");
    }
}
