//! `--errors`, `why` and `diff`, on real programs.

use callscope_testkit::{
    Background, Scratch, Trace, callscope, commands_in, transcripts_in, wait_until,
};
use serde_json::{Value, json};

fn objects(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| line.parse().unwrap()).collect()
}

/// A folder in which the manual's first commands have made a good recording and a bad one.
fn as_in_the_manual() -> Scratch {
    let scratch = Scratch::empty();
    scratch.sh("ln -s $ROOT/examples .");
    for command in commands_in("failures.md") {
        scratch.sh(&command);
    }
    scratch
}

/// The functions of each chain.
fn chains(scratch: &Scratch, arguments: &str) -> Vec<String> {
    let names = |failure: &Value| {
        let links = failure["chain"].as_array().unwrap().iter();
        links.map(|link| link["function"].as_str().unwrap()).collect::<Vec<_>>().join(" ")
    };
    objects(&scratch.sh(&format!("callscope why --format json {arguments}")))
        .iter()
        .map(names)
        .collect()
}

#[test]
fn the_commands_print_what_the_manual_shows() {
    let scratch = as_in_the_manual();
    // Ids, times and addresses are each run's own.
    let steady = |text: &str| -> Vec<String> {
        let varies = |word: &&str| {
            word.contains("0x") || word.contains("settings/") || word.starts_with("0.")
        };
        text.split_whitespace().filter(|word| !varies(word)).map(str::to_owned).collect()
    };
    let transcripts = transcripts_in("failures.md");
    assert_eq!(transcripts.len(), 2);
    for (command, shown) in transcripts {
        assert_eq!(steady(&scratch.shell(&command).stdout), steady(&shown), "{command}");
    }
}

#[test]
fn errors_are_what_each_function_means_by_one() {
    let scratch = Scratch::with_fixtures("analysis");
    scratch.sh("g++ -g -O0 -fno-builtin -w errors.cpp -o errors && callscope record -- ./errors");
    let failed = |trace: Trace| -> Vec<String> {
        let calls = trace.events.iter().filter(|event| event["event"] == "call");
        calls.map(|call| call["function"].as_str().unwrap().to_owned()).collect()
    };
    let expected =
        ["fopen", "open", "pthread_attr_setstacksize", "mmap", "middle", "thrower", "__cxa_throw"];
    assert_eq!(failed(scratch.trace(&["--errors", "--", "./errors"])), expected);
    let run = scratch.shell("callscope replay --errors --format json");
    assert_eq!(failed(Trace::new(&run.stdout.clone(), run)), expected);

    assert_eq!(chains(&scratch, "trace.callscope middle"), ["middle thrower __cxa_throw"]);
    let handled = scratch.shell("callscope why");
    assert!(handled.stdout.is_empty() && handled.stderr.contains("7 calls failed"), "{handled:?}");

    // `main` has not ended, and might yet fail.
    let mut command = scratch.command(callscope());
    let tracer = Background::start(command.args(["trace", "--errors", "--", "./errors", "wait"]));
    wait_until("the failures", || tracer.stdout().contains("thrower"));
    tracer.wait().ok();
}

#[test]
fn why_leaves_out_what_was_handled_and_names_the_last_line() {
    let scratch = as_in_the_manual();
    assert_eq!(chains(&scratch, "bad.callscope"), ["main find_port load parse_number"]);
    assert_eq!(chains(&scratch, "bad.callscope load"), ["load fopen", "load parse_number"]);
    assert_eq!(chains(&scratch, "good.callscope"), [""; 0]);

    scratch.sh("! callscope record '*' settings.c:8-11 -- ./settings conf");
    let failures = objects(&scratch.sh("callscope why --format json"));
    let origin = &failures[0]["chain"][3];
    assert_eq!((&origin["line"], &origin["value"]), (&json!(10), &json!(-22)), "{origin}");
    assert_eq!(origin["args"], json!({"text": "http"}));
}

#[test]
fn why_follows_an_error_number_into_the_kernel() {
    let scratch = Scratch::with_fixtures("recording");
    let recording = "version-1-kernel.callscope syscall:openat";
    assert_eq!(chains(&scratch, recording), ["openat do_filp_open"]);
    let failures = objects(&scratch.sh(&format!("callscope why --format json {recording}")));
    assert_eq!(
        (&failures[0]["errno"], &failures[0]["chain"][1]["errno"]),
        (&json!("ENOENT"), &json!("ENOENT"))
    );
}

/// The exit status, and the differences without the fields that vary.
fn diff(scratch: &Scratch, arguments: &str) -> (i32, Vec<Value>) {
    let run = scratch.shell(&format!("callscope diff --format json {arguments}"));
    let mut differences = objects(&run.stdout);
    for difference in &mut differences {
        difference
            .as_object_mut()
            .unwrap()
            .retain(|field, _| !["pid", "tid", "args"].contains(&&**field));
    }
    (run.status, differences)
}

#[test]
fn diff_finds_what_was_planted_in_each_thread_and_process_and_nothing_else() {
    let scratch = Scratch::with_fixtures("analysis");
    scratch.sh("set -e; gcc -g -O0 -pthread runs.c -o runs
        callscope record --no-libcalls -o good -- ./runs; sleep 1
        BAD=1 callscope record --no-libcalls -o bad -- ./runs
        callscope record -o all -- ./runs; callscope record -o all2 -- ./runs");
    // `sprintf` returns the length of a path with the pid, which may gain a digit between the runs.
    assert_eq!(diff(&scratch, "all all2 -e sprintf"), (0, Vec::new()));

    let mut expected = vec![
        json!({"kind": "result", "function": "check", "path": ["work"], "good": 0, "bad": -1}),
        json!({"kind": "argument", "function": "step", "path": [], "name": "index", "good": 1, "bad": 2}),
    ];
    expected.extend(vec![json!({"kind": "only-bad", "function": "detour", "path": ["main"]}); 500]);
    assert_eq!(diff(&scratch, "good bad"), (1, expected.clone()));
    assert_eq!(diff(&scratch, "good bad -n 2"), (1, expected[..2].to_vec()));
    assert_eq!(diff(&scratch, "good bad -e detour -e step"), (1, expected[..1].to_vec()));
    assert!(diff(&scratch, "bad good").1.iter().any(|it| it["kind"] == "only-good"));

    let text = scratch.shell("callscope diff good bad");
    assert!(
        text.stdout.contains("... and 496 more") && text.stderr.contains("502 differences"),
        "{text:?}"
    );
    assert_eq!(scratch.shell("callscope diff good runs.c").status, 125);
    assert_eq!(scratch.shell("callscope diff good bad -o bad").status, 125);
}

#[test]
fn what_differs_between_two_good_runs_is_noise() {
    let scratch = Scratch::with_fixtures("analysis");
    scratch.sh("set -e; gcc -g -O0 -pthread runs.c -o runs; export RANDOM_TOO=1
        for run in good good2; do callscope record --no-libcalls -o $run -- ./runs; done
        BAD=1 callscope record --no-libcalls -o bad -- ./runs");
    assert_eq!(diff(&scratch, "good bad").1[0]["function"], "random_number");
    let (status, differences) = diff(&scratch, "good bad --noise good2");
    assert_eq!((status, differences.len(), &differences[0]["function"]), (1, 502, &json!("check")));
    assert_eq!(diff(&scratch, "good good2 --noise good2"), (0, Vec::new()));
}

#[test]
fn a_go_error_is_followed_to_its_origin() {
    let scratch = Scratch::empty();
    scratch.write(
        "ports.go",
        r#"package main
import "errors"
//go:noinline
func check(port int) error { if port < 0 { return errors.New("negative") }; return nil }
//go:noinline
func open(port int) (int, error) { err := check(port); return -1, err }
func main() { open(80); open(-2) }"#,
    );
    scratch
        .sh("CGO_ENABLED=0 go build ports.go && callscope record main.open main.check -- ./ports");
    assert_eq!(chains(&scratch, ""), ["main.open main.check"]);
}

#[test]
fn negative_answers_are_not_failures_but_err_and_panics_are() {
    let scratch = Scratch::empty();
    let c = "int compare(int a, int b) { return a - b; }
        int mix(int a) { return a * -123456789; }
        int parse(void) { return -22; }
        int main(void) { compare(1, 2); mix(1); parse(); return 0; }";
    let rust = "fn offset() -> i32 { -1 }
        fn parse(text: &str) -> Result<u32, u8> { text.parse().map_err(|_| 7) }
        fn check(is_good: bool) -> Result<(), String> { if is_good { Ok(()) } else { Err(\"no\".into()) } }
        fn explode() { panic!() }
        fn main() {
            let _ = (offset(), parse(\"1\"), parse(\"x\"), check(true), check(false));
            let _ = std::panic::catch_unwind(explode);
        }";
    let go = "package main
        //go:noinline
        func index() int { return -1 }
        func main() { println(index()) }";
    for (file, source, build, probe, expected) in [
        ("app.c", c, "gcc -g app.c -o app", "*", &["parse"][..]),
        (
            "app.rs",
            rust,
            "rustc -g app.rs",
            "app::*",
            &["app::parse", "app::check", "app::explode"],
        ),
        ("app.go", go, "CGO_ENABLED=0 go build -o app app.go", "main.*", &[]),
    ] {
        scratch.write(file, source);
        scratch.sh(build);
        let trace = scratch.trace(&["--errors", probe, "--", "./app"]);
        let calls = trace.events.iter().filter(|event| event["event"] == "call");
        assert_eq!(Vec::from_iter(calls.map(|call| &call["function"])), expected);
        assert!(trace.summary()["probed"].as_u64() > Some(1), "{file}");
    }
}

#[test]
fn why_goes_by_the_exit_status_where_no_result_is_known() {
    let scratch = Scratch::empty();
    let program = "#include <fcntl.h>
        #include <stdlib.h>
        void load(int is_needed) { if (open(\"missing\", O_RDONLY) < 0) exit(is_needed); }
        int main(int argc, char **argv) { load(argc > 1); }";
    scratch.write("app.c", program);
    scratch.sh("gcc app.c -o app && callscope record -- ./app");
    assert_eq!(chains(&scratch, ""), [""; 0]);
    scratch.sh("! callscope record --engine patch -t main syscall:openat -- ./app needed");
    assert_eq!(chains(&scratch, ""), ["main openat"]);
    scratch.sh("! callscope record -- ./app needed");
    assert_eq!(chains(&scratch, ""), ["main load open"]);

    // A stripped program's `main` has no result.
    scratch.sh("! callscope record -- cat missing");
    assert!(scratch.sh("callscope why").ends_with("flags=O_RDONLY) = -1 ENOENT\n"));
}

#[test]
fn why_does_not_blame_a_wrapper_and_says_what_to_record_next() {
    let scratch = Scratch::empty();
    let program = "#include <sys/stat.h>
        #include <unistd.h>
        int main(int argc, char **argv) {
            struct stat found;
            stat(\"missing\", &found);
            if (argc > 1) execv(argv[1], argv + 1);
            _exit(1);
        }";
    scratch.write("app.c", program);
    scratch.sh("gcc app.c -o app && ! callscope record -- ./app /bin/false");
    let run = scratch.shell("callscope why");
    assert!(run.stdout.is_empty() && run.stderr.contains("'syscall:*'"), "{run:?}");

    scratch.sh("! callscope record -- ./app");
    assert_eq!(scratch.sh("callscope why").matches("statbuf=").count(), 1);
    scratch.sh("! callscope record -- sort missing");
    assert!(scratch.sh("callscope why").ends_with("mode=R_OK) = -1 ENOENT\n"));
}

#[test]
fn why_passes_over_a_test_for_a_terminal_and_says_when_it_is_unsure() {
    let scratch = Scratch::empty();
    let program = "#include <fcntl.h>
        #include <sys/ioctl.h>
        void complain(void) { ioctl(1, TIOCGWINSZ, &(struct winsize){}); }
        int main(void) { if (open(\"missing\", O_RDONLY) < 0) { complain(); return 1; } }";
    scratch.write("app.c", program);
    for (debug_info, is_unsure) in [("-g0", true), ("-g", false)] {
        scratch.sh(&format!("gcc {debug_info} app.c -o app && ! callscope record -- ./app"));
        assert_eq!(chains(&scratch, ""), ["main open"]);
        let said = scratch.shell("callscope why").stderr;
        assert_eq!(said.contains("may have handled"), is_unsure, "{said}");
    }
    assert_eq!(chains(&scratch, "trace.callscope ioctl"), ["ioctl"]);
}

#[test]
fn diff_says_what_ended_a_call_that_did_not_return() {
    let scratch = Scratch::empty();
    let program = "#include <stdlib.h>
        int check(char **argv) { if (getenv(\"BAD\")) exit(1); return 0; }
        int main(int argc, char **argv) { return check(argv); }";
    scratch.write("app.c", program);
    scratch.sh("gcc -g app.c -o app && callscope record -o good check -- ./app");
    scratch.sh("! BAD=1 callscope record -o bad check -- ./app");
    let shown = first_screen(&scratch, "good bad");
    assert!(shown.contains("= 0\n") && shown.contains("= <unwound> by exit\n"), "{shown}");
}

#[test]
fn diff_tells_one_errno_from_another() {
    let scratch = Scratch::empty();
    scratch
        .sh("! callscope record -o good -- cat a/b; touch a; ! callscope record -o bad -- cat a/b");
    let first = &diff(&scratch, "good bad").1[0];
    assert_eq!([&first["name"], &first["good"], &first["bad"]], ["errno", "ENOENT", "ENOTDIR"]);
}

#[test]
fn diff_names_the_error_of_a_call_that_failed_in_one_run() {
    let scratch = Scratch::empty();
    scratch.sh(
        "! callscope record -o bad open -- cat a; touch a; callscope record -o good open -- cat a",
    );
    let shown = first_screen(&scratch, "good bad");
    assert!(shown.contains("= 3\n") && shown.contains("= -1 ENOENT\n"), "{shown}");
}

/// What `diff` prints on a terminal of 24 lines.
fn first_screen(scratch: &Scratch, arguments: &str) -> String {
    scratch.sh(&format!("callscope diff {arguments} | head -24"))
}

#[test]
fn two_equal_runs_of_sqlite_do_not_differ() {
    let scratch = Scratch::empty();
    let queries = callscope_testkit::sqlite("gcc");
    for run in ["one", "other"] {
        scratch.sh(&format!("callscope record -o {run} -- {} 20", queries.display()));
    }
    let summary: Value =
        scratch.sh("callscope replay one --format json | tail -1").parse().unwrap();
    assert!(summary["calls"].as_u64() > Some(10_000), "{summary}");
    assert_eq!(diff(&scratch, "one other"), (0, Vec::new()));
}

#[test]
fn the_first_screen_shows_gits_check_of_ownership() {
    let scratch = Scratch::empty();
    // Only root can become another user. For anyone else, git is merely told that it has.
    let script = r#"set -e; umask 022; chmod 777 .; cp "$(command -v callscope)" .
        /usr/bin/git init -q repository; cd repository
        record() { env -i HOME=/nonexistent "${@:2}" ../callscope record -o "../$1" -- /usr/bin/git status; }
        if [[ $UID == 0 ]]; then
            record good
            ! record bad setpriv --reuid=65534 --regid=65534 --clear-groups
        else
            echo 'int geteuid(void) { return 65534; }' | gcc -shared -xc - -o ../nobody.so
            record good
            ! record bad LD_PRELOAD="$PWD/../nobody.so"
        fi"#;
    assert!(scratch.shell(script).stderr.contains("dubious ownership"));
    let screen = first_screen(&scratch, "good bad");
    for shown in ["geteuid()", "= 65534", "lstat64(pathname="] {
        assert!(screen.contains(shown), "{screen}");
    }
}

#[test]
fn the_first_screen_leads_to_curls_check_of_the_certificate() {
    let scratch = Scratch::with_fixtures("analysis");
    scratch.sh("for name in right wrong; do
            openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=$name \\
                -addext subjectAltName=IP:127.0.0.1 -keyout $name.key -out $name.pem || exit
        done");
    // With no delay it is chance whether the handshake takes one `SSL_connect` or two.
    let server = Background::start(scratch.command("/usr/bin/python3").arg("tls_server.py"));
    let port = || Some(server.stdout().split_once('\n')?.0.to_owned());
    wait_until("the server", || port().is_some());
    for (run, authority, status) in
        [("good", "right", 0), ("good2", "right", 0), ("bad", "wrong", 60)]
    {
        let script = format!(
            "cp {authority}.pem ca.pem; callscope record -o {run} 'libssl*!SSL_*' 'libcrypto*!X509_*' \
             -- /usr/bin/curl -q -s --noproxy '*' --cacert ca.pem https://127.0.0.1:{}/",
            port().unwrap()
        );
        assert_eq!(scratch.shell(&script).status, status);
    }
    let screen = first_screen(&scratch, "good bad --noise good2");
    assert!(screen.contains("X509_verify_cert"), "{screen}");
}
