//! `trace` on a launched command: what is shown, and how it fails.

use callscope_testkit::{Scratch, Trace};
use serde_json::json;

const AS_NOBODY: &str = "chmod -R a+rwX . && cp \"$(command -v callscope)\" . && setpriv --reuid=65534 --regid=65534 --clear-groups";

fn built(command: &str) -> Scratch {
    let scratch = Scratch::with_fixtures("trace");
    scratch.sh(command);
    scratch
}

fn fib() -> Scratch {
    built(r#"gcc -g -O0 "$ROOT/bench/fib.c" -o fib"#)
}

fn notes(trace: &Trace) -> Vec<i64> {
    trace.of("call", "note").iter().map(|call| call["args"]["n"].as_i64().unwrap()).collect()
}

#[test]
fn an_unprivileged_user_sees_every_argument_and_result() {
    let output = fib().sh(&format!("{AS_NOBODY} ./callscope trace -o tree -- ./fib 3 && cat tree"));
    let calls: Vec<_> = output
        .lines()
        .filter_map(|line| Some(line.split_once(" fib/")?.1.split_once("  ")?.1))
        .collect();
    assert!(calls[0].starts_with("main(argc=2, argv=0x"), "{output}");
    let expected = [
        r#"  atoi(nptr="3") = 3"#,
        "  fib(n=3) {",
        "    fib(n=2) {",
        "      fib(n=1) = 1",
        "      fib(n=0) = 0",
        "    } fib = 1",
        "    fib(n=1) = 1",
        "  } fib = 2",
        r#"  printf(format="%ld\n", ...=[2]) = 2"#,
        "} main = 0",
    ];
    assert_eq!(calls[1..], expected);
}

#[test]
fn a_trigger_shows_what_runs_inside_it_and_nothing_else() {
    let scratch = built("g++ -g -O0 triggers.cpp -o O0 && g++ -g -O2 triggers.cpp -o O2");
    let expected: [(&str, &[i64]); 5] = [
        ("recursion", &[1, 1, 1, 3, 3, 3]),
        ("exception", &[1]),
        ("longjmp", &[1]),
        ("thread", &[1, 3]),
        ("fork", &[1, 3, 5]),
    ];
    for program in ["./O0", "./O2"] {
        for (how, inside) in expected {
            let trace = scratch.trace(&["-t", "marked", "--", program, how]);
            let mut seen = notes(&trace);
            seen.sort_unstable();
            assert_eq!(seen, inside, "{program} {how}");
            assert_eq!(trace.outline()[0], ">marked");
        }
    }
}

#[test]
fn calls_outside_a_trigger_are_not_even_recorded() {
    let scratch = built("g++ -g -O2 triggers.cpp -o prog");
    for how in ["exception", "longjmp"] {
        let run = scratch.callscope(&["record", "note", "-t", "marked", "--", "./prog", how]);
        assert!(run.stderr.contains(" 2 calls,"), "{how}: {}", run.stderr);
    }
}

#[test]
fn library_calls_are_leaves_however_they_are_bound() {
    for flags in ["", "-Wl,-z,now", "-fno-plt", "-fcf-protection=full -Wl,-z,ibtplt", "-no-pie"] {
        let scratch = built(&format!("gcc -g -O0 -fno-builtin {flags} library.c -o prog"));
        let trace = scratch.trace(&["--", "./prog", "123"]);
        let calls: Vec<_> = trace.outline().into_iter().filter(|line| line.contains('>')).collect();
        assert_eq!(
            calls,
            [">main", " >strlen", " >memcpy", " >memmove", " >qsort", "  >compare", " >atoi"],
            "{flags}"
        );
        assert_eq!(trace.of("call", "strlen")[0]["args"], json!({"s": "123"}), "{flags}");
        assert_eq!(trace.of("return", "strlen")[0]["value"], 3, "{flags}");
        assert_eq!(trace.of("return", "atoi")[0]["value"], 23, "{flags}");
        assert_eq!(
            scratch.trace(&["--no-libcalls", "--", "./prog", "123"]).outline(),
            [">main", " >compare", " <compare", "<main"]
        );
    }
}

#[test]
fn a_library_that_jumps_to_an_ifunc_by_pointer_is_seen_to_return() {
    let scratch = built(
        "gcc -O2 -shared -fPIC -DLIBRARY relay.c -o librelay.so
        gcc -g -O2 relay.c -L. -lrelay -Wl,-rpath,$PWD -o prog",
    );
    let trace = scratch.trace(&["via_*", "--", "./prog"]);
    let returns = trace.events.iter().filter(|event| event["event"] == "return");
    assert_eq!(Vec::from_iter(returns.map(|event| &event["value"])), [42, 42, 42]);
}

#[test]
fn exclude_depth_and_min_time_narrow_the_tree() {
    let scratch = built("gcc -g -O2 echo.c -o prog");
    let outline = |options: &[&str]| {
        scratch.trace(&[options, &["--no-libcalls", "--", "./prog", "a", "1"]].concat()).outline()
    };
    assert_eq!(outline(&["-e", "slow"]), [">main", " >take", " <take", "<main"]);
    assert_eq!(outline(&["-D", "1"]), [">main", "<main"]);
    assert_eq!(outline(&["--min-time", "290ms"]), [">main", " >slow", " <slow", "<main"]);
}

#[test]
fn without_debug_info_there_are_names_and_no_values() {
    let trace = built(r#"gcc -O0 "$ROOT/bench/fib.c" -o fib"#).trace(&["fib", "--", "./fib", "1"]);
    assert_eq!(trace.outline(), [">fib", "<fib"]);
    assert_eq!(trace.of("call", "fib")[0]["args"], json!({}));
    assert!(!trace.of("return", "fib")[0]["value"].is_number());
}

#[test]
fn dropped_events_are_counted_exactly() {
    // Nothing reads the output until the program has ended, so most events cannot be kept.
    let script = "callscope trace --format json --on-full drop --buffer 128K -o /dev/fd/3 fib -- ./fib 22 3>&1 >result |
        { until [ -s result ]; do sleep 0.05; done; cat; } >events";
    let scratch = fib();
    let run = scratch.shell(script);
    let trace = Trace::new(&scratch.read("events"), run);
    let lost = trace.summary()["lost"].as_u64().unwrap() as usize;
    let in_gaps: u64 = trace
        .events
        .iter()
        .filter(|e| e["event"] == "lost")
        .map(|e| e["count"].as_u64().unwrap())
        .sum();
    assert!(lost > 0 && in_gaps as usize == lost);
    // After a gap, the return of each open level is recorded but cannot be paired with its call.
    let unaccounted = 2 * 57_313 - lost - trace.records_of("fib");
    assert!(
        unaccounted <= 22 * trace.events.iter().filter(|e| e["event"] == "lost").count(),
        "{unaccounted}"
    );
}

#[test]
fn a_small_buffer_loses_nothing_when_threads_wait() {
    let run = fib().callscope(&["record", "--buffer", "128K", "fib", "--", "./fib", "22"]);
    assert!(run.stderr.contains("57,313 calls, 0 events lost"), "{}", run.stderr);
}

#[test]
fn the_exit_status_is_the_commands() {
    let scratch = Scratch::empty();
    for (script, status) in
        [("exit 0", 0), ("exit 42", 42), ("kill -KILL $$", 137), ("kill -SEGV $$", 139)]
    {
        assert_eq!(
            scratch.callscope(&["trace", "-o", "/dev/null", "--", "sh", "-c", script]).status,
            status
        );
    }
    assert_eq!(scratch.callscope(&["trace"]).status, 125);
    assert_eq!(scratch.callscope(&["trace", "--depth", "x", "--", "true"]).status, 125);
}

#[test]
fn a_slip_in_naming_the_target_says_what_to_type() {
    for (arguments, hint) in [
        ("trace ls", "callscope trace -- ls -l"),
        ("record ls -l", "callscope record -- ls -l"),
        ("top -p nginx", "pgrep NAME"),
        ("stacks -p 0", "pgrep NAME"),
    ] {
        let run = Scratch::empty().shell(&format!("callscope {arguments}"));
        assert!(run.status == 125 && run.stderr.contains(hint), "{arguments}: {run:?}");
    }
}

#[test]
fn a_file_that_cannot_be_traced_gets_one_line() {
    let scratch = fib();
    scratch.sh(r"echo text >text && cp text plain && head -c 300 fib >cut && cp fib narrow && printf '#!/no/such\n' >script
        printf '\1' | dd of=narrow bs=1 seek=4 conv=notrunc && chmod +x text cut script");
    let expected = [
        ("./missing", 127, "No such file"),
        ("no-such-command", 127, "not found"),
        ("./script", 127, "/no/such"),
        ("./plain", 126, "Permission denied"),
        ("./text", 126, "ELF"),
        ("/tmp", 126, "directory"),
        ("./cut", 125, "truncated"),
        ("./narrow", 125, "32-bit"),
    ];
    for (program, status, cause) in expected {
        let run = scratch.callscope(&["trace", "--", program]);
        assert_eq!(
            (run.status, run.stderr.lines().count()),
            (status, 1),
            "{program}: {}",
            run.stderr
        );
        assert!(run.stderr.contains(cause), "{program}: {}", run.stderr);
    }
}

#[test]
fn a_probe_that_matches_nothing_stops_the_run_unless_it_still_could() {
    let scratch = fib();
    let run = scratch.callscope(&["trace", "fbi", "--", "./fib", "3"]);
    assert_eq!((run.status, run.stdout.as_str()), (125, ""));
    assert!(run.stderr.contains("fbi") && run.stderr.contains("fib"), "{}", run.stderr);

    // A library of ls imports dlopen, which counts only for a probe that names an object.
    assert_eq!(scratch.callscope(&["trace", "fib", "--", "ls"]).status, 125);
    assert_eq!(scratch.callscope(&["trace", "libplugin*!fib", "--", "ls"]).status, 0);

    scratch.sh(r"printf '#!/bin/sh\n./fib 1\n' >script && chmod +x script");
    let trace = scratch.trace(&["fib", "--", "./script"]);
    assert!(trace.run.stderr.contains("warning"), "{}", trace.run.stderr);
    assert_eq!(trace.outline(), [">fib", "<fib"]);
}

#[test]
fn a_closed_pipe_ends_the_trace_quietly_and_not_the_program() {
    let script =
        "callscope trace --no-fold -- ./prog a 3000000 | head -n 2 | wc -l; echo ${PIPESTATUS[0]}";
    let run = built("gcc -g -O2 echo.c -o prog").shell(script);
    assert_eq!((run.stdout.as_str(), run.stderr.as_str()), ("2\n7\n", ""));
}

/// On one processor, the program's first records often come with the news that it is patched.
#[test]
fn output_that_fails_at_once_does_not_end_the_program() {
    let script = "processor=$(taskset -cp $$ | grep -oE '[0-9]+$'); for _ in {1..10}; do
        taskset -c $processor callscope trace --no-fold -- ./prog a 300000 | true; echo ${PIPESTATUS[0]}
    done";
    assert_eq!(built("gcc -g -O2 -static echo.c -o prog").sh(script), "7\n".repeat(10));
}

#[test]
fn traced_text_cannot_drive_the_terminal() {
    let scratch = built(r"gcc -g -O2 echo.c -o $'\e[2Jprog'");
    for format in ["tree", "stap", "json"] {
        let run = scratch.callscope(&[
            "trace",
            "--format",
            format,
            "--",
            "./\x1b[2Jprog",
            "\x1b]0;title\x07\r",
            "1",
        ]);
        assert!(run.stdout.contains("0;title"), "{}", run.stdout);
        assert!(!run.stdout.contains(['\x1b', '\x07', '\r']), "{:?}", run.stdout);
    }
}
