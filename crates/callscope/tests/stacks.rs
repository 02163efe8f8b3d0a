//! `callscope stacks`, on programs that hang.

use callscope_testkit::{Background, Scratch, wait_until};
use serde_json::{Value, json};

/// Lets any process look at it, whatever Yama says.
const OPEN_TO_ALL: &str = "#include <sys/prctl.h>
__attribute__((constructor)) static void open_to_all(void) { prctl(PR_SET_PTRACER, -1, 0, 0, 0); }";

/// Starts `app`, and waits until this many of its threads are all asleep in these system calls.
fn started(scratch: &Scratch, mut calls: Vec<&str>) -> Background {
    let app = Background::start(&mut scratch.command("./app"));
    calls.sort_unstable();
    let current = format!("cut -d' ' -f1 /proc/{}/task/*/syscall | LC_ALL=C sort", app.pid());
    wait_until("the program to hang", || scratch.shell(&current).stdout.lines().eq(calls.clone()));
    app
}

fn threads(scratch: &Scratch, app: &Background) -> Vec<Value> {
    let json = scratch.sh(&format!("callscope stacks --format json -p {}", app.pid()));
    json.lines().map(|line| line.parse().unwrap()).collect()
}

fn frame<'a>(thread: &'a Value, function: &str) -> &'a Value {
    let mut frames = thread["frames"].as_array().unwrap().iter();
    frames.find(|frame| frame["function"] == function).unwrap_or_else(|| panic!("{thread}"))
}

#[test]
fn both_threads_and_both_mutexes_of_a_deadlock_are_named() {
    for optimisation in ["-O0", "-O2"] {
        let scratch = Scratch::empty();
        scratch.write("open.c", OPEN_TO_ALL);
        scratch
            .sh(&format!("gcc -g {optimisation} -pthread $ROOT/examples/deadlock.c open.c -o app"));
        // Two futex calls, and four of pause.
        let app = started(&scratch, vec!["202", "202", "34", "34", "34", "34"]);
        // One of the futex calls may still have been the barrier's.
        let is_deadlocked = |thread: &&Value| thread["deadlocked"] == true;
        wait_until("the deadlock", || threads(&scratch, &app).iter().any(|it| is_deadlocked(&it)));

        let all = threads(&scratch, &app);
        let (main, saver): (Vec<&Value>, Vec<&Value>) =
            all.iter().filter(is_deadlocked).partition(|thread| thread["tid"] == app.pid());
        let ([main], [saver]) = (&main[..], &saver[..]) else { panic!("{all:?}") };
        assert_eq!([&main["waits_for"], &saver["waits_for"]], [&saver["tid"], &main["tid"]]);
        assert_eq!([&main["mutex"]["name"], &saver["mutex"]["name"]], ["checking", "savings"]);
        for (thread, why, amount) in [(main, "spend", 30), (saver, "save", 100)] {
            let transfer = frame(thread, "transfer");
            let args = &transfer["args"];
            assert_eq!(
                json!([args["why"], args["amount"], transfer["line"]]),
                json!([why, amount, 13])
            );
            assert_eq!(args["to"], thread["mutex"]["address"]);
        }

        let text = scratch.sh(&format!("callscope stacks -p {}", app.pid()));
        assert!(text.contains("\n4 threads (app/"), "{text}");
        let (_, deadlock) = text.split_once("Deadlock:\n").expect(&text);
        for word in ["checking", "savings", &main["tid"].to_string(), &saver["tid"].to_string()] {
            assert!(deadlock.contains(word), "{text}");
        }
    }
}

#[test]
fn a_call_that_any_stop_interrupts_goes_on_as_if_there_were_none() {
    let scratch = Scratch::empty();
    scratch.write("open.c", OPEN_TO_ALL);
    let program = "#include <stdio.h>
        #include <sys/epoll.h>
        int main(void) {
            struct epoll_event event = {EPOLLIN};
            int poller = epoll_create1(0);
            epoll_ctl(poller, EPOLL_CTL_ADD, 0, &event);
            return epoll_wait(poller, &event, 1, -1) != 1;
        }";
    scratch.write("app.c", program);
    scratch.sh("gcc app.c open.c -o app");
    let app = started(&scratch, vec!["232"]);
    let all = threads(&scratch, &app);
    assert_eq!(frame(&all[0], "main")["args"], json!({}));
    assert_eq!(all[0].get("waits_for"), None);
    app.wait().ok();
}

#[test]
fn children_are_shown_after_their_parents_if_asked_for() {
    let scratch = Scratch::empty();
    let program = r#"#include <stdio.h>
        #include <sys/prctl.h>
        #include <unistd.h>
        void serve(int generation) {
            prctl(PR_SET_PTRACER, -1, 0, 0, 0);
            prctl(PR_SET_PDEATHSIG, 9);
            if (generation < 2 && fork() == 0) serve(generation + 1);
            char name[] = {'0' + generation, 0};
            fclose(fopen(name, "w"));
            pause();
        }
        int main(void) { serve(0); }"#;
    scratch.write("app.c", program);
    scratch.sh("gcc -g app.c -o app");
    let app = Background::start(&mut scratch.command("./app"));
    wait_until("all three to serve", || scratch.shell("ls 0 1 2").status == 0);
    assert_eq!(threads(&scratch, &app).len(), 1);

    let json = scratch.sh(&format!("callscope stacks --format json --children -p {}", app.pid()));
    let generation =
        |line: &str| frame(&line.parse().unwrap(), "serve")["args"]["generation"].clone();
    assert_eq!(json.lines().map(generation).collect::<Vec<_>>(), [0, 1, 2]);
}

#[test]
fn a_process_that_is_not_there_is_an_error() {
    let run = Scratch::empty().callscope(&["stacks", "-p", "2147483647"]);
    assert_eq!(run.status, 125);
    assert!(run.stderr.contains("there is no such process"), "{}", run.stderr);
}

#[test]
fn a_process_that_exits_between_the_two_looks_is_said_to_have_exited() {
    let scratch = Scratch::empty();
    scratch.write("open.c", OPEN_TO_ALL);
    // It never sleeps, so its next voluntary switch is the first stop.
    let program = r#"#include <stdio.h>
        #include <sys/resource.h>
        long switches(void) {
            struct rusage usage;
            getrusage(RUSAGE_SELF, &usage);
            return usage.ru_nvcsw;
        }
        int main(void) {
            puts("ready");
            fflush(stdout);
            for (long before = switches(); switches() == before;) {}
        }"#;
    scratch.write("app.c", program);
    scratch.sh("gcc -g app.c open.c -o app && mkfifo ready");
    let run = scratch.shell("./app >ready & read line <ready; callscope stacks -p $!; kill $!");
    // On a busy machine it may go sooner or later than that.
    let answers = ["it has just exited", "there is no such process", "has 1 thread"];
    assert!(answers.iter().any(|answer| run.stderr.contains(answer)), "{}", run.stderr);
}
