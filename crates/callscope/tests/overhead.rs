//! The ways to make a trace cheaper: `top --count` and `--budget`.

use std::collections::BTreeMap;

use callscope_testkit::{Background, Scratch, Trace, sqlite, wait_until};
use serde_json::Value;

fn rows(scratch: &Scratch, command: &str) -> Vec<Value> {
    scratch.sh(&format!("{command} >/dev/null"));
    scratch.read("rows").lines().map(|line| line.parse().expect(line)).collect()
}

/// The calls and hits of each function, by `report` and then by `top --count`.
fn counts(scratch: &Scratch, arguments: &str) -> [BTreeMap<String, [u64; 2]>; 2] {
    let recorded =
        format!("callscope record {arguments} && callscope report --format json -o rows");
    let counted = format!("callscope top --count --format json -o rows {arguments}");
    [recorded, counted].map(|command| {
        let figures = |row: &Value| ["calls", "hits"].map(|field| row[field].as_u64().unwrap());
        rows(scratch, &command)
            .iter()
            .map(|row| (row["function"].to_string(), figures(row)))
            .collect()
    })
}

#[test]
fn top_counts_sqlites_calls_as_report_does() {
    let queries = sqlite("gcc");
    let [recorded, counted] =
        counts(&Scratch::empty(), &format!("--no-libcalls -- {} 3000", queries.display()));
    assert!(recorded.len() > 300);
    assert_eq!(recorded, counted);
}

#[test]
#[ignore = "long"]
fn top_counts_the_calls_of_the_whole_benchmark_as_report_does() {
    let queries = sqlite("gcc");
    let [recorded, counted] =
        counts(&Scratch::empty(), &format!("--no-libcalls -- {} 100000", queries.display()));
    assert_eq!(recorded, counted);
}

#[test]
fn top_counts_threads_children_lines_and_library_calls() {
    let scratch = Scratch::empty();
    scratch.sh("gcc -g -O0 -pthread $ROOT/examples/shop.c -o shop");
    let twice = "sh -c './shop 100; ./shop 10'";
    for arguments in [
        "-- ./shop 100",
        &format!("'shop!*' 'shop!price:1' -- {twice}"),
        "'fib if n > 1' 'lookup if $retval > 0' -- ./shop 100",
        "-t lookup -- ./shop 100",
    ] {
        let [recorded, counted] = counts(&scratch, arguments);
        assert!(recorded.len() > 1, "{arguments}");
        assert_eq!(recorded, counted, "{arguments}");
    }
    let table = scratch.sh("callscope top --count fib -- ./shop 100");
    assert!(table.starts_with("CALLS  FUNCTION\n"), "{table}");
    let run = scratch.shell("callscope top --count --sort p99 -- ./shop 1");
    assert!(run.status == 125 && run.stderr.contains("reads no clock"), "{run:?}");
}

#[test]
fn a_budget_takes_out_hot_functions_and_keeps_the_tree_nested() {
    let scratch = Scratch::with_fixtures("analysis");
    scratch.sh("gcc -g -O2 hot.c -o hot");
    let printed = scratch.sh("callscope record --budget 10% --no-libcalls -t main -- ./hot");
    assert_eq!(printed, scratch.sh("./hot"));

    let table = rows(&scratch, "callscope report --format json -o rows");
    let row = |name: &str| table.iter().find(|row| row["function"] == name).unwrap();
    for name in ["descend", "tiny"] {
        assert!(row(name)["partial"] == true && row(name)["calls"].as_u64() < Some(4_000_000));
    }
    assert!(row("request").get("partial").is_none() && row("request")["calls"] == 50);
    assert!(scratch.sh("callscope report").contains("tiny  hot  (partial)"));

    let run = scratch.callscope(&["replay", "-t", "request", "--format", "json"]);
    let trace = Trace::new(&run.stdout.clone(), run);
    let one = [">request", " >rare", " <rare", " >to_tiny", " <to_tiny", "<request"];
    assert_eq!(trace.outline(), one.repeat(50));
    assert_eq!(trace.of("return", "to_tiny")[49]["value"], 50);
    let skipped = trace.summary()["skipped"].as_array().unwrap().clone();
    let mut skipped =
        Vec::from_iter(skipped.iter().map(|it| format!("{} {}", it["function"], it["reason"])));
    skipped.sort();
    assert_eq!(skipped, [r#""descend" "over-budget""#, r#""tiny" "over-budget""#]);
    let callers = rows(&scratch, "callscope report --callers request --format json -o rows");
    assert!(callers.len() == 1 && callers[0]["function"] == "main", "{callers:?}");
}

#[test]
fn a_budget_spares_a_trigger_and_needs_a_percentage() {
    let scratch = Scratch::empty();
    scratch.sh("gcc -g -O0 $ROOT/bench/fib.c -o fib");
    let table =
        rows(&scratch, "callscope top --budget 1% -t fib --format json -o rows -- ./fib 25");
    assert!(table[0]["calls"] == 242_785 && table[0].get("partial").is_none(), "{table:?}");
    for budget in ["10", "0%", "x%"] {
        let run = scratch.shell(&format!("callscope record --budget {budget} -- ./fib 1"));
        assert!(run.status != 0 && run.stderr.contains("as in 10%"), "{run:?}");
    }
}

#[test]
fn a_loss_is_followed_by_the_options_that_help() {
    let scratch = Scratch::empty();
    scratch.sh("gcc -g -O0 $ROOT/bench/fib.c -o fib");
    // The output is not read until the program has ended.
    let script = "callscope trace --on-full drop --buffer 128K --no-fold -o >(
        until [ -e ended ]; do sleep 0.1; done; cat >/dev/null) 'fib!fib' -- sh -c './fib 25; touch ended'";
    let run = scratch.shell(script);
    assert!(run.stderr.contains("--budget 10%; a larger --buffer; --on-full wait"), "{run:?}");
}

#[test]
fn a_budget_holds_for_a_running_process_whose_events_are_dropped() {
    let scratch = Scratch::empty();
    scratch.write(
        "spin.c",
        "#include <stdio.h>
        #include <sys/prctl.h>
        void tiny(void) {}
        int main(void) {
            prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
            puts(\"ready\"), fflush(stdout);
            for (;;) tiny();
        }",
    );
    scratch.sh("gcc -g spin.c -o spin");
    let spin = Background::start(&mut scratch.command("./spin"));
    wait_until("the program", || spin.stdout() == "ready\n");
    let command = format!("exec callscope -v record --budget 10% --last 1M -p {}", spin.pid());
    let recorder = Background::start(scratch.command("bash").args(["-c", &command]));
    wait_until("the probes to go", || recorder.stderr().contains("tiny: it ran"));
    recorder.signal("INT");
    let run = recorder.wait();
    assert!(run.status == 0 && run.stderr.contains("over-budget (1)"), "{run:?}");
}

#[test]
fn tail_calls_at_many_depths_do_not_make_unprobed_functions_record() {
    let scratch = Scratch::empty();
    scratch.write(
        "tails.c",
        "#include <alloca.h>
        #define KEPT __attribute__((noipa))
        KEPT long leaf(long n) { return n + 1; }
        KEPT long unprobed(long n) { return n + 2; }
        KEPT long to_leaf(long n) { return leaf(n); }
        KEPT long to_unprobed(long n) { return unprobed(n); }
        KEPT long at_depth(long bytes) { return to_leaf((long)alloca(bytes)) + 1; }
        int main(void) {
            for (long bytes = 16; bytes < 20000; bytes += 16) at_depth(bytes);
            for (long i = 0; i < 1000000; i++) unprobed(i);
            return to_unprobed(40) - 42;
        }",
    );
    scratch.sh("gcc -g -O2 tails.c -o tails && callscope record 'to_*' leaf -- ./tails");
    // Each record takes at least a byte.
    let bytes: u64 = scratch.sh("stat -c %s trace.callscope").trim().parse().unwrap();
    assert!(bytes < 500_000, "{bytes}");
    assert!(scratch.sh("callscope replay trace.callscope to_unprobed").contains("(n=40) = 42"));
}
