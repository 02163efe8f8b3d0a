//! Recordings of real programs, through crashes, kills, full disks and damage.

use std::collections::{HashMap, HashSet};
use std::io::Write;

use callscope_recording::Reader;
use callscope_testkit::{Background, Scratch, Terminal, Trace, callscope, wait_until};
use serde_json::{Value, json};

fn built(program: &str) -> Scratch {
    let scratch = Scratch::with_fixtures("recording");
    scratch.sh(&format!("gcc -g -O2 -fno-optimize-sibling-calls {program}.c -o {program}"));
    scratch
}

fn replay(scratch: &Scratch, arguments: &str) -> Trace {
    let mut run = scratch.shell(&format!("callscope replay --format json {arguments}"));
    Trace::new(&std::mem::take(&mut run.stdout), run)
}

fn start_rounds(scratch: &Scratch, options: &[&str], calls: &str) -> Background {
    let mut command = scratch.command(callscope());
    command.args(["record", "--no-libcalls"]).args(options).args(["--", "./rounds", calls]);
    Background::start(&mut command)
}

fn play_round(recorder: &mut Background, total: u64) {
    recorder.stdin().write_all(b"\n").unwrap();
    wait_until("the round", || recorder.stdout().ends_with(&format!("{total}\n")));
}

/// The results of `step`, which count up.
fn steps(trace: &Trace) -> Vec<u64> {
    trace.of("return", "step").iter().map(|event| event["value"].as_u64().unwrap()).collect()
}

fn counts_up(steps: &[u64]) -> bool {
    !steps.is_empty() && steps.array_windows().all(|[a, b]| a + 1 == *b)
}

#[test]
fn the_flight_recorder_ends_with_the_fatal_call_after_100_million() {
    let scratch = built("crash");
    let run = scratch.shell("callscope record --no-libcalls --last 16M -- ./crash 100000000");
    assert_eq!(run.status, 128 + 11, "{run:?}");
    let size = scratch.join("trace.callscope").metadata().unwrap().len();
    // The thread's buffer keeps 16 MiB of records, which take less room once they are coded.
    assert!((128 << 10..17 << 20).contains(&size), "{size}");

    let trace = replay(&scratch, "--exclude tick");
    assert_eq!(trace.outline(), [">main", " >run", "  >fatal", "  !fatal", " !run", "!main"]);
    assert_eq!(trace.of("call", "run")[0]["args"], json!({"calls": 100_000_000}));
    let last_words = json!({"where": null, "why": "last words", "after": 100_000_000});
    assert_eq!(trace.of("call", "fatal")[0]["args"], last_words);
    assert_eq!(trace.summary()["lost"], 0);
}

#[test]
fn with_a_buffer_size_the_flight_recorder_codes_all_and_keeps_more() {
    let scratch = built("crash");
    scratch.shell("callscope record --no-libcalls --last 2M --buffer 2M -- ./crash 2000000");
    let size = scratch.join("trace.callscope").metadata().unwrap().len();
    assert!((1800 << 10..2200 << 10).contains(&size), "{size}");
}

/// A whole recording of the same run says which calls are open at each of its records.
#[test]
fn a_flight_recording_is_the_end_of_the_whole_one_in_every_thread() {
    for (threads, calls) in [(1, 30_000), (6, 9_000)] {
        let scratch = built("wander");
        let by_thread = |options: &str| {
            scratch.sh(&format!(
                "callscope record --no-libcalls {options} -- ./wander {threads} {calls}"
            ));
            let trace = replay(&scratch, "-t wander");
            assert_eq!(trace.summary()["lost"], 0);
            // Each call of `step` is named by the ids of those around it, and its own.
            let mut stacks: HashMap<u64, Vec<u64>> = HashMap::new();
            let mut ended: HashMap<u64, Vec<Vec<u64>>> = HashMap::new();
            for event in trace.events.iter().filter(|event| event.get("function").is_some()) {
                let stack = stacks.entry(event["tid"].as_u64().unwrap()).or_default();
                if event["event"] == "call" {
                    stack.push(event["args"]["id"].as_u64().unwrap());
                } else {
                    assert_eq!(event["value"], *stack.last().unwrap(), "{event}");
                    ended.entry(stack[0]).or_default().push(stack.clone());
                    stack.pop();
                }
            }
            ended
        };
        let whole = by_thread("");
        let last = by_thread("--last 256K");
        assert!(!last.is_empty());
        for (thread, calls) in last {
            assert!(whole[&thread].ends_with(&calls), "{threads} threads");
        }
    }
}

#[test]
fn sigusr1_dumps_the_newest_calls() {
    let scratch = built("rounds");
    let mut recorder = start_rounds(&scratch, &["--last", "32K"], "50000");
    for total in [50_000, 100_000] {
        play_round(&mut recorder, total);
        recorder.signal("USR1");
        wait_until("the dump", || steps(&replay(&scratch, "")).last() == Some(&total));
        let trace = replay(&scratch, "");
        assert!(counts_up(&steps(&trace)) && steps(&trace).len() < 25_000);
        assert_eq!(trace.outline()[..2], [">main", " >serve"]);
        assert!(!trace.run.stderr.contains("truncated"), "{}", trace.run.stderr);
    }
    assert!(recorder.wait().ok().ends_with("done\n"));
}

#[test]
fn a_killed_recorder_leaves_what_it_had_seen() {
    let scratch = built("rounds");
    let mut recorder = start_rounds(&scratch, &[], "3000");
    play_round(&mut recorder, 3000);
    wait_until("the events to be stored", || steps(&replay(&scratch, "")).len() == 3000);
    recorder.signal("KILL");
    assert_eq!(recorder.wait().status, 128 + 9);

    let trace = replay(&scratch, "");
    assert_eq!(steps(&trace), Vec::from_iter(1..=3000));
    assert!(trace.run.status == 0 && trace.run.stderr.contains("truncated"), "{:?}", trace.run);
}

/// A limit on file size fails a write as a full disk does, and needs no privileges.
#[test]
fn a_full_disk_costs_the_rest_of_the_recording_but_not_the_program() {
    let scratch = built("rounds");
    let mut recorder = start_rounds(&scratch, &[], "20000");
    play_round(&mut recorder, 20_000);
    let size = || scratch.join("trace.callscope").metadata().unwrap().len();
    wait_until("some blocks", || size() > 100_000);
    let limit = size() + 20_000;
    scratch.sh(&format!("prlimit --pid {} --fsize={limit}", recorder.pid()));
    play_round(&mut recorder, 40_000);
    let run = recorder.wait();
    assert!(run.stdout.ends_with("done\n") && run.status == 125, "{run:?}");
    assert!(run.stderr.contains("cannot write trace.callscope: File too large"), "{run:?}");
    let trace = replay(&scratch, "");
    assert!(counts_up(&steps(&trace)) && steps(&trace)[0] == 1);
    assert!(trace.run.stderr.contains("truncated"));

    let run = scratch.shell("echo | callscope record -o /dev/full -- ./rounds 1000");
    assert!(run.status == 125 && run.stderr.contains("No space left"), "{run:?}");
}

#[test]
fn damage_costs_its_own_block_and_makes_no_event_up() {
    let scratch = Scratch::with_fixtures("recording");
    scratch.sh("gcc -g -O2 jumps.c -o jumps && callscope record -- ./jumps");
    let whole = replay(&scratch, "");
    let originals: HashSet<&Value> = whole.events.iter().collect();
    let bytes = std::fs::read(scratch.join("trace.callscope")).unwrap();
    let reader = Reader::open(&scratch.join("trace.callscope")).unwrap();

    let blocks: Vec<_> = reader.blocks().iter().filter(|block| block.records > 100).collect();
    // Their number varies, since a block is also cut short when it has waited for 100 ms.
    assert!(blocks.len() >= 5, "{}", blocks.len());
    // The last has the return of `serve`.
    for block in blocks[..blocks.len() - 1].iter().step_by(4) {
        let mut harmed = bytes.clone();
        harmed[(block.offset + block.bytes / 2 + 32) as usize] ^= 0x10;
        scratch.write("harmed", harmed);
        let trace = replay(&scratch, "harmed");
        let warning = format!("{} events in 1 block are missing", block.records);
        assert!(trace.run.stderr.contains(&warning), "{:?}", trace.run);
        assert_eq!(trace.summary()["lost"], block.records);
        let events = || trace.events.iter().filter(|event| event.get("function").is_some());
        assert_eq!(events().find(|event| !originals.contains(event)), None);
        assert!(events().count() + block.records as usize + 8 >= whole.events.len());
        assert_eq!(trace.of("return", "serve"), whole.of("return", "serve"));
    }

    let last = blocks[blocks.len() - 1];
    scratch.write("cut", &bytes[..last.offset as usize + 100]);
    let trace = replay(&scratch, "cut");
    let made_up = trace.events.iter().filter(|event| !originals.contains(event));
    assert!(made_up.into_iter().all(|it| it["event"] == "unwind" || it["event"] == "summary"));
    assert!(trace.events.len() > 1000 && trace.run.stderr.contains("truncated"));
}

#[test]
fn a_run_that_cannot_start_leaves_the_last_recording_alone() {
    let scratch = built("rounds");
    let before = scratch.sh("callscope record -- ./rounds 1 >/dev/null; cksum trace.callscope");
    assert_eq!(scratch.sh("stat -c %a trace.callscope"), "600\n");
    for arguments in ["-- ./missing", "no_such_function -- ./rounds 1", "--last 1M -- ./missing"] {
        assert_ne!(scratch.shell(&format!("callscope record {arguments}")).status, 0);
        assert_eq!(scratch.sh("cksum trace.callscope"), before, "{arguments}");
    }
}

#[test]
fn a_dump_shows_a_blocked_call_as_lasting_until_then() {
    let scratch = built("rounds");
    let mut recorder = start_rounds(&scratch, &["--last", "1M"], "1");
    play_round(&mut recorder, 1);
    // Nothing more is recorded, so only the time of a dump can make `serve` last this long.
    wait_until("a late enough dump", || {
        recorder.signal("USR1");
        !replay(&scratch, "--min-time 1s").of("unwind", "serve").is_empty()
    });
    assert!(recorder.wait().ok().ends_with("done\n"));
}

#[test]
fn a_live_minimum_time_shows_a_call_while_it_is_blocked() {
    let scratch = built("rounds");
    let mut command = scratch.command(callscope());
    let tracer = Background::start(command.args([
        "trace",
        "serve",
        "--min-time",
        "200ms",
        "--",
        "./rounds",
        "1",
    ]));
    wait_until("the blocked call", || tracer.stdout().contains("serve("));
    tracer.wait().ok();
}

#[test]
fn a_recording_goes_through_a_pipe_apart_from_the_commands_output() {
    let scratch = built("rounds");
    let run = scratch.shell(
        "set -o pipefail; echo | callscope record -o - step -- ./rounds 3 | callscope replay - --format json",
    );
    assert!(run.status == 0 && run.stderr.contains("3\ndone\n"), "{run:?}");
    assert_eq!(steps(&Trace::new(&run.stdout.clone(), run)), [1, 2, 3]);
    assert!(!scratch.join("-").exists());
}

/// Each of these files was written by a release, with that release's JSON beside it. Every later one
/// must read it. Never regenerate them.
const RELEASED: [&str; 5] =
    ["version-1", "version-1-kernel", "version-1-go", "version-1-lines", "version-1-flight"];

#[test]
fn released_recordings_replay_as_they_did_but_for_added_fields() {
    let scratch = Scratch::with_fixtures("recording");
    for name in RELEASED {
        let trace = replay(&scratch, &format!("{name}.callscope"));
        assert_eq!((trace.run.status, &*trace.run.stderr), (0, ""), "{name}");
        let expected = scratch.read(&format!("{name}.json"));
        assert_eq!(trace.events.len(), expected.lines().count(), "{name}");
        for (event, line) in trace.events.iter().zip(expected.lines()) {
            for (field, value) in line.parse::<Value>().unwrap().as_object().unwrap() {
                assert_eq!(&event[field], value, "{field} of {line}");
            }
        }
    }
}

#[test]
fn released_recordings_report_view_and_export() {
    let scratch = Scratch::with_fixtures("recording");
    for name in RELEASED {
        let events: Vec<Value> = scratch
            .read(&format!("{name}.json"))
            .lines()
            .map(|line| line.parse().unwrap())
            .collect();
        let calls = events.last().unwrap()["calls"].as_u64().unwrap();
        let callscope =
            |command: &str| scratch.sh(&format!("callscope {command} {name}.callscope"));

        let rows = callscope("report --format json");
        let calls_of = |row: &str| row.parse::<Value>().unwrap()["calls"].as_u64().unwrap();
        assert_eq!(rows.lines().map(calls_of).sum::<u64>(), calls, "{name}");

        assert_eq!(callscope("export --to chrome").matches(r#""ph":"B""#).count() as u64, calls);
        for output in ["a.pftrace", "a.ctf", "a.folded", "a.svg", "a.parquet"] {
            callscope(&format!("export -o {output}"));
        }
        let first = events[0]["function"].as_str().unwrap();
        assert!(scratch.read("a.folded").contains(first) && scratch.read("a.svg").contains(first));

        let terminal = Terminal::new(&scratch, 100);
        let command = format!("'callscope view {name}.callscope' Enter");
        assert!(terminal.press(&command, &format!("{calls} calls")).contains(first), "{name}");
    }
}

#[test]
fn a_version_1_provider_is_known_from_its_object() {
    let scratch = Scratch::with_fixtures("recording");
    for (probe, function) in [
        ("syscall:o*", "openat"),
        ("kernel:v*", "vfs_read"),
        ("tracepoint:*", "raw_syscalls:sys_exit"),
    ] {
        let trace = replay(&scratch, &format!("version-1-kernel.callscope '{probe}'"));
        let functions: HashSet<_> =
            trace.events.iter().filter_map(|it| it["function"].as_str()).collect();
        assert_eq!(functions, [function].into());
    }
}
