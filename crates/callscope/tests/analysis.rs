//! `replay`, `report` and `view`, on recordings of a real program.

use std::os::unix::fs::PermissionsExt;

use callscope_testkit::{Guest, Scratch, Terminal, Trace};
use serde_json::Value;

/// A folder with `trace.callscope`, in which `main` begins with this many calls of `fib(1)`.
fn recorded(loops: u32) -> Scratch {
    let scratch = Scratch::empty();
    scratch.sh(&format!(
        "gcc -g -O0 -pthread $ROOT/examples/shop.c -o shop && callscope record --no-libcalls -- ./shop {loops}"
    ));
    scratch
}

fn replay(scratch: &Scratch, args: &[&str]) -> Trace {
    let run =
        scratch.callscope(&[&["replay", "trace.callscope", "--format", "json"], args].concat());
    Trace::new(&run.stdout.clone(), run)
}

fn report(scratch: &Scratch, args: &[&str]) -> Vec<Value> {
    let json = scratch.callscope(&[&["report", "--format", "json"], args].concat()).ok();
    json.lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
fn filters_pick_calls() {
    let scratch = recorded(0);
    let worker = replay(&scratch, &[]).of("call", "worker")[0]["tid"].to_string();
    let cases: [(&[&str], &str); 8] = [
        (&["-t", "lookup"], ">lookup| >price| <price|<lookup|>lookup|<lookup"),
        (&["-t", "lookup", "-e", "price"], ">lookup|<lookup|>lookup|<lookup"),
        (&["-t", "ship if order.size == 2", "-D", "1"], ">ship|<ship"),
        (&["fib@shop.c if n > 3"], ">fib| >fib| <fib|<fib"),
        (&["shop!l* if $retval > 0 && name ~ \"a*\""], ">lookup|<lookup"),
        (&["--errors"], ">lookup|<lookup"),
        (&["--thread", &worker], ">worker| >ship|  >price|  <price| <ship|<worker"),
        (&["--since", "1h"], ""),
    ];
    for (args, expected) in cases {
        assert_eq!(replay(&scratch, args).outline().join("|"), expected, "{args:?}");
    }
}

#[test]
fn time_filters_agree_with_the_recorded_times() {
    let scratch = recorded(0);
    let all = replay(&scratch, &[]);
    let number = |event: &Value, field: &str| event[field].as_u64().unwrap();
    let returns = |trace: &Trace, keep: &dyn Fn(u64, u64) -> bool| {
        let ends = trace.events.iter().filter(|event| event["event"] == "return");
        let times = ends.map(|end| (number(end, "time_ns"), number(end, "duration_ns")));
        Vec::from_iter(times.filter(|(end, duration)| keep(*end, *duration)))
    };
    let long = replay(&scratch, &["--min-time", "20ms"]);
    assert_eq!(long.of("return", "nap").len(), 1);
    assert_eq!(returns(&long, &|_, _| true), returns(&all, &|_, duration| duration >= 20_000_000));

    let [since, until] = [0, 1].map(|index| number(all.of("call", "lookup")[index], "time_ns"));
    let range =
        replay(&scratch, &["--since", &format!("{since}ns"), "--until", &format!("{until}ns")]);
    assert_eq!(
        returns(&range, &|_, _| true),
        returns(&all, &|end, duration| end >= since && end - duration <= until)
    );
}

#[test]
fn mistakes_get_one_line_and_harm_no_file() {
    let scratch = recorded(0);
    let misspelt = scratch.callscope(&["replay", "-t", "lokup"]);
    assert!(misspelt.stderr.contains("matches no function") && misspelt.stderr.contains("lookup"));
    for (args, message) in [
        (&["replay", "trace.callscope", "fib:2"][..], "not by line"),
        (&["replay", "-e", "fib if $retval > 0"], "cannot use its result"),
        (&["replay", "-o", "./trace.callscope"], "would overwrite"),
        (&["replay", "-o", "/dev/full"], "cannot write /dev/full"),
        (&["report", "shop"], "not a callscope recording"),
        (&["view"], "needs a terminal"),
    ] {
        let run = scratch.callscope(args);
        assert_eq!((run.status, run.stderr.lines().count()), (125, 1), "{args:?}: {}", run.stderr);
        assert!(run.stderr.contains(message), "{args:?}: {}", run.stderr);
    }
    assert_eq!(replay(&scratch, &[]).of("call", "main").len(), 1);
}

#[test]
fn text_in_files_and_pipes_is_private_plain_and_folded() {
    let scratch = recorded(20_000);
    scratch.sh("touch tree.txt && chmod 644 tree.txt && callscope replay -o tree.txt");
    assert_eq!(scratch.join("tree.txt").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let tree = scratch.read("tree.txt");
    assert!(tree.contains(r#"lookup(name="x\x1b[2J") = -1"#) && !tree.contains('\x1b'), "{tree}");
    assert!(tree.contains("more such calls"), "{tree}");
    assert_eq!(scratch.sh("callscope replay --no-fold | grep -c 'fib(n=1) = 1'"), "20005\n");

    let cut = scratch.shell("set -o pipefail; callscope replay --no-fold | head -n 1");
    assert_eq!((cut.status, &*cut.stdout, &*cut.stderr), (0, "      TIME  DURATION  THREAD\n", ""));
}

#[test]
fn the_report_adds_up_the_replay() {
    let scratch = recorded(3);
    let trace = replay(&scratch, &[]);
    let rows = report(&scratch, &["--sort", "calls"]);
    let fib = trace.of("return", "fib");
    let duration = |end: &&Value| end["duration_ns"].as_u64().unwrap();
    let outermost: u64 = fib.iter().filter(|end| end["depth"] == 1).map(duration).sum();
    let longest = fib.iter().map(duration).max().unwrap();
    assert_eq!(rows[0]["function"], "fib");
    let figures =
        ["calls", "total_ns", "self_ns", "max_ns"].map(|field| rows[0][field].as_u64().unwrap());
    assert_eq!(figures, [18, outermost, outermost, longest]);

    let calls = |rows: Vec<Value>| {
        Vec::from_iter(rows.iter().map(|row| format!("{} {}", row["function"], row["calls"])))
    };
    assert_eq!(
        calls(report(&scratch, &["--callers", "price", "-s", "name"])),
        [r#""lookup" 1"#, r#""ship" 2"#]
    );
    assert_eq!(calls(report(&scratch, &["--callees", "worker"])), [r#""ship" 1"#]);

    scratch.sh("cp shop shop2 && callscope record -o later --no-libcalls -- ./shop2 10");
    let changes =
        report(&scratch, &["later", "--diff", "trace.callscope", "-s", "calls", "-n", "1"]);
    assert_eq!((&changes[0]["calls"], &changes[0]["before"]["calls"]), (&25.into(), &18.into()));
}

#[test]
fn at_a_terminal_lines_are_paged_or_cut_and_coloured() {
    let scratch = recorded(0);
    let terminal = Terminal::new(&scratch, 50);
    terminal.press("'PAGER=\"tee paged\" callscope replay -D 1' Enter", "probed");
    assert!(scratch.read("paged").contains("\x1b[1mmain\x1b[0m(argc=2, argv=0x"));
    terminal.press("'NO_COLOR=1 PAGER=\"tee plain\" callscope replay -t nap' Enter", "1 call");
    assert!(!scratch.read("plain").contains('\x1b'));
    let screen = terminal.press("'callscope replay --no-pager -D 1' Enter", "… = NULL");
    assert!(
        screen.lines().any(|line| line.ends_with("… = NULL") && line.chars().count() == 50),
        "{screen}"
    );
}

#[test]
fn view_browses_in_a_real_terminal_and_restores_it() {
    let scratch = recorded(1000);
    let terminal = Terminal::new(&scratch, 80);
    terminal.press("'callscope view; echo status $?' Enter", "2 threads");
    terminal.press("Enter", "▸ main(argc=2");
    terminal.press("/ apple Enter", "returned 291");
    terminal.tmux("resize-window -x 140");
    terminal.press("", "│ returned 291");
    terminal.press("t", "Threads");
    terminal.press("q '?'", "choose a thread");
    terminal.press("q q", "status 0");
}

#[test]
fn a_report_does_not_overwrite_the_recording_that_it_compares_with() {
    let scratch = Scratch::empty();
    scratch.sh("callscope record -- true && cp trace.callscope old");
    assert_eq!(scratch.shell("callscope report --diff old -o old").status, 125);
    scratch.sh("cmp old trace.callscope");
}

#[test]
fn a_condition_picks_the_same_calls_live_and_in_a_replay() {
    let scratch = Scratch::with_fixtures("analysis");
    scratch.sh("gcc -g -O1 numbers.c -o numbers && callscope record take -- ./numbers");
    let indexes = |trace: Trace| -> Vec<u64> {
        trace
            .of("call", "take")
            .iter()
            .map(|call| call["args"]["index"].as_u64().unwrap())
            .collect()
    };
    // The program has the same conditions in C, and prints the indexes for which each holds.
    let expected = scratch.sh("./numbers");
    assert!(expected.lines().count() > 10);
    for line in expected.lines() {
        let (condition, holds_for) = line.split_once(':').unwrap();
        let holds_for: Vec<u64> =
            holds_for.split_whitespace().map(|it| it.parse().unwrap()).collect();
        let probe = format!("take if {condition}");
        assert_eq!(indexes(replay(&scratch, &[&probe])), holds_for, "replay: {condition}");
        assert_eq!(indexes(scratch.trace(&[&probe, "--", "./numbers"])), holds_for, "{condition}");
    }
}

#[test]
fn a_filter_does_not_change_the_cost_of_the_probes() {
    let scratch = recorded(1000);
    let of_main = |args: &[&str]| {
        let rows = report(&scratch, args);
        rows.iter().find(|row| row["function"] == "main").unwrap()["probe_ns"].as_u64().unwrap()
    };
    assert!(of_main(&[]) > 1000);
    for filter in [&["trace.callscope", "main"][..], &["-D", "1"], &["-e", "fib"]] {
        assert_eq!(of_main(filter), of_main(&[]), "{filter:?}");
    }
}

/// Only root can make another user's files, so elsewhere this runs in a guest.
#[test]
fn output_never_goes_into_another_users_file_or_through_their_link() {
    let scratch = recorded(0);
    let script = r#"
        unset SUDO_UID; mkdir -m 777 open && cd open && echo precious >own && mkdir folder their_folder
        touch file && mkfifo fifo && ln -s own link && ln -s new dangling && ln -s folder way && ln own hard
        chown -h 61001 file fifo link dangling way their_folder
        for path in file fifo link dangling way/new hard; do
            for command in 'record -- true' 'record --last 1M -- true' 'trace -- true' \
                'replay ../trace.callscope' 'export ../trace.callscope --to svg'; do
                callscope ${command%% *} -o $path ${command#* } 2>&1 | grep -q 'use another path' ||
                    echo "not refused: $command $path"
            done
        done
        for path in their_folder way/new; do
            callscope export ../trace.callscope --to ctf -o $path 2>/dev/null && echo "not refused: $path"
        done
        cat own file; find folder their_folder new -mindepth 1 2>/dev/null
        ln -s mine my_link && callscope record -o my_link -- true && stat -c %a mine
        SUDO_UID=61001 callscope replay ../trace.callscope -o file && grep -c 'main(' file
        callscope replay ../trace.callscope -o /dev/stdout | grep -c 'main('"#;
    let is_root = scratch.sh("id -u") == "0\n";
    let printed = if is_root { scratch.sh(script) } else { Guest::Linux6_12.sh(&scratch, script) };
    assert_eq!(printed, "precious\n600\n1\n1\n");
}

/// The values of a key and the count in each row, in order of the values.
fn counts(rows: &[Value], key: &str) -> Vec<(String, u64)> {
    let count = |row: &Value| (row["by"][key].to_string(), row["calls"].as_u64().unwrap());
    let mut counts: Vec<_> = rows.iter().map(count).collect();
    counts.sort();
    counts
}

#[test]
fn report_and_top_group_by_value() {
    let scratch = recorded(100);
    let of_fib = [("0", 3), ("1", 105), ("2", 3), ("3", 2), ("4", 1), ("5", 1)];
    let of_fib = of_fib.map(|(n, calls)| (n.to_owned(), calls));
    let rows = report(&scratch, &["--by", "n", "--hist"]);
    assert_eq!(counts(&rows, "n"), of_fib);

    let trace = replay(&scratch, &["fib if n == 1"]);
    let durations =
        trace.of("return", "fib").into_iter().map(|end| end["duration_ns"].as_u64().unwrap());
    let durations: Vec<u64> = durations.collect();
    let row = rows.iter().find(|row| row["by"]["n"] == 1).unwrap();
    let total: u64 = durations.iter().sum();
    let figures = ["total_ns", "mean_ns", "min_ns"].map(|field| row[field].as_u64().unwrap());
    assert_eq!(figures, [total, total / 105, *durations.iter().min().unwrap()]);
    let mut in_buckets = 0;
    for bucket in row["buckets"].as_array().unwrap() {
        let [from, to, count] =
            ["from_ns", "to_ns", "count"].map(|it| bucket[it].as_u64().unwrap());
        assert_eq!(durations.iter().filter(|it| (from..to).contains(it)).count() as u64, count);
        in_buckets += count;
    }
    assert_eq!(in_buckets, 105);

    let results = report(&scratch, &["trace.callscope", "lookup", "--by", "$retval"]);
    assert_eq!(counts(&results, "$retval"), [("-1".into(), 1), ("291".into(), 1)]);
    let members = report(&scratch, &["--by", "order.size,tid"]);
    assert_eq!(counts(&members, "order.size"), [("2".into(), 1), ("9".into(), 1)]);
    let unknown = scratch.callscope(&["report", "--by", "m"]);
    assert!(unknown.status == 125 && unknown.stderr.contains("--by m: no call has"), "{unknown:?}");

    let live = scratch.sh("callscope top --no-libcalls --by n --format json -- ./shop 100");
    let live: Vec<Value> = live.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(counts(&live, "n"), of_fib);
}

#[test]
fn hits_are_counted_and_csv_keeps_text_as_text() {
    let scratch = Scratch::empty();
    scratch.write(
        "say.c",
        "void say(const char *text) {\n}\nint main(int c, char **v) { while (*++v) say(*v); }",
    );
    scratch.sh(
        r#"gcc -g say.c -o say && callscope record say say.c:2 -- ./say =1+1 'a,"b' =1+1 $'\e'"#,
    );
    let rows = report(&scratch, &[]);
    assert_eq!((&rows[0]["calls"], &rows[0]["hits"]), (&4.into(), &4.into()));

    let read =
        "import csv, sys; print([(r['text'], r['calls']) for r in csv.DictReader(sys.stdin)][:3])";
    let command =
        format!("callscope report --by text --format csv -s name | python3 -c \"{read}\"");
    assert_eq!(scratch.sh(&command).trim(), r#"[("'=1+1", '2'), ('\\x1b', '1'), ('a,"b', '1')]"#);
}

#[test]
fn the_merged_tree_has_each_stack_once() {
    let scratch = recorded(10);
    let rows = report(&scratch, &["--tree", "-t", "main", "-D", "3"]);
    let line = |row: &Value| {
        format!("{} {} {}", row["depth"], row["function"].as_str().unwrap(), row["calls"])
    };
    let mut lines: Vec<String> = rows.iter().map(line).collect();
    lines.sort();
    let expected = [
        "0 main 1",
        "1 fib 11",
        "1 lookup 2",
        "1 nap 1",
        "1 ship 1",
        "2 fib 2",
        "2 price 1",
        "2 price 1",
    ];
    assert_eq!(lines, expected);
    let totals = rows.iter().filter(|row| row["depth"] == 1).map(|row| row["total_ns"].as_u64());
    assert!(totals.rev().is_sorted());
    assert!(scratch.sh("callscope report --tree").contains("      price\n"));
}

#[test]
fn top_draws_in_place_at_a_terminal_while_the_target_runs() {
    let scratch = Scratch::with_fixtures("recording");
    scratch.sh("gcc -g rounds.c -o rounds");
    let terminal = Terminal::new(&scratch, 120);
    terminal.press("'callscope top step --interval 100ms -- ./rounds 1111' Enter", "After");
    terminal.press("Enter", "1,111");
    let screen = terminal.press("Enter", "2,222");
    assert_eq!(screen.matches("FUNCTION").count(), 1, "{screen}");
    terminal.press("C-d", "2,222 calls");
}

#[test]
fn top_is_sorted_by_keys_unless_a_command_reads_them() {
    let scratch = recorded(0);
    let terminal = Terminal::new(&scratch, 120);
    let first_row = |screen: String| screen.lines().nth(2).unwrap().to_owned();
    scratch.write("run", "./shop 50; while [ ! -e done ]; do sleep 0.1; done");
    let command = "'callscope top shop!fib shop!nap -- sh run </dev/null; echo status $?' Enter";
    terminal.press(command, "nap  shop");
    terminal.press("", "fib  shop");
    assert!(first_row(terminal.press("c", "Sorted by calls")).contains("fib"));
    terminal.press("'>'", "Sorted by total");
    scratch.sh("touch done");
    terminal.press("", "status 0");
    terminal
        .press("'stty -a | tr \" \" \"\\n\" | grep icanon | sed s/^/mode:/' Enter", "mode:icanon");
}

#[test]
fn a_hidden_function_takes_its_callees_with_it() {
    let scratch = recorded(0);
    let outline = |trace: Trace| trace.outline().join("|");
    let arguments = ["-t", "worker", "--hide", "ship"];
    assert_eq!(outline(replay(&scratch, &arguments)), ">worker|<worker");
    assert_eq!(
        outline(scratch.trace(&[&arguments[..], &["--no-libcalls", "--", "./shop", "0"]].concat())),
        ">worker|<worker"
    );
    let some = replay(&scratch, &["--hide", "fib if n < 5", "--hide", "lookup"]);
    assert_eq!((some.of("call", "fib").len(), some.of("call", "price").len()), (1, 2));
}

#[test]
fn a_pattern_of_calls_folds_and_a_long_value_is_shortened() {
    let scratch = Scratch::empty();
    scratch.write(
        "loop.c",
        "struct big { int id; long inner[12]; long a, b, c, d, e, f, g, last; };
        void lock(int n) {} void add(int n) {} void take(struct big big) {}
        int main(void) {
            for (int n = 0; n < 1000; n++) { lock(n); add(n); add(n); }
            long x = 1234567890123456;
            take((struct big){7, {x, x, x}, x, x, x, x, x, x, x, 42});
        }",
    );
    scratch.sh("gcc -g loop.c -o loop && callscope record -- ./loop");
    let tree = scratch.sh("callscope replay");
    // A run starts afresh each second, so a stalled machine may make several.
    let folded = tree.lines().filter_map(|line| line.split_once(" more rounds of the last 3, "));
    let folded: usize =
        folded.map(|(start, _)| start.rsplit(' ').next().unwrap().parse::<usize>().unwrap()).sum();
    assert!(folded > 900 && tree.contains("lock(n=999)"), "{tree}");
    assert_eq!(
        (folded + tree.matches("lock(").count(), 2 * folded + tree.matches("add(").count()),
        (1000, 2000)
    );

    let x = "1234567890123456";
    assert!(
        tree.contains(&format!(
            "take(big={{id=7, inner=[…], a={x}, b={x}, c={x}, d={x}, e={x}, …}})"
        )),
        "{tree}"
    );
    assert!(scratch.sh("callscope replay --no-fold -t take").contains("last=42}"));
    assert_eq!(replay(&scratch, &["take"]).of("call", "take")[0]["args"]["big"]["last"], 42);
    let terminal = Terminal::new(&scratch, 200);
    terminal.press("'callscope view trace.callscope take' Enter", "1 call, 1 thread");
    assert!(terminal.press("D", "any other key").replace('\n', "").contains("last=42}"));
}

#[test]
fn view_takes_filters_and_reports_on_a_call() {
    let scratch = recorded(1000);
    let terminal = Terminal::new(&scratch, 100);
    let screen = terminal
        .press("\"callscope view -t 'lookup if \\$retval > 0'\" Enter", "2 calls, 1 thread");
    assert!(screen.contains("lookup(name=\"apple\") = 291") && !screen.contains("fib"), "{screen}");
    let screen = terminal.press("r", "FUNCTION");
    let counts_one = |line: &str| line.trim_start().starts_with("1 ") && line.ends_with("  price");
    assert!(screen.lines().any(counts_one), "{screen}");
}

#[test]
fn the_cost_of_the_probes_includes_reading_memory() {
    let scratch = Scratch::empty();
    scratch.write(
        "texts.c",
        "#include <string.h>
        char text[4000];
        void of_number(long n) {} void of_text(const char *s) {}
        void numbers(void) { for (int n = 0; n < 2000; n++) of_number(n); }
        void texts(void) { for (int n = 0; n < 2000; n++) of_text(text); }
        int main(void) { memset(text, 'x', sizeof text - 1); numbers(); texts(); }",
    );
    scratch.sh("gcc -g texts.c -o texts && callscope record --no-libcalls -- ./texts");
    let rows = report(&scratch, &[]);
    let cost =
        |name: &str| rows.iter().find(|row| row["function"] == name).unwrap()["probe_ns"].as_u64();
    assert!(cost("texts") > cost("numbers"), "{rows:?}");
}
