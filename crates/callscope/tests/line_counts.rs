//! Checks that a line probe fires once each time its line runs, against the program's own counts
//! and against gcov's.

use std::collections::BTreeMap;

use callscope_testkit::{Scratch, Trace, cached, sqlite};

fn hits_by_line(trace: &Trace) -> BTreeMap<u64, u64> {
    let mut hits = BTreeMap::new();
    for hit in trace.events.iter().filter(|event| event["event"] == "hit") {
        *hits.entry(hit["line"].as_u64().unwrap()).or_default() += 1;
    }
    hits
}

#[test]
fn a_line_probe_fires_as_often_as_its_line_runs() {
    let scratch = Scratch::with_fixtures("debug_info");
    let source = scratch.read("counted.c");
    let marked = (1..).zip(source.lines()).filter(|(_, text)| text.contains("/* probed"));
    let probes: Vec<String> = marked.map(|(line, _)| format!("counted.c:{line}")).collect();
    let mut arguments: Vec<&str> = probes.iter().map(String::as_str).collect();
    arguments.extend(["--", "./counted"]);
    for compiler in ["gcc", "clang-19"] {
        for level in ["-O0", "-O1", "-O2", "-O3", "-Os"] {
            scratch.sh(&format!("{compiler} -g {level} -fwrapv counted.c -o counted"));
            let trace = scratch.trace(&arguments);
            let hits = hits_by_line(&trace);
            let counts: String =
                hits.iter().map(|(line, count)| format!("{line} {count}\n")).collect();
            assert_eq!(hits.len(), probes.len(), "{compiler} {level}: {}", trace.run.stderr);
            assert_eq!(counts, trace.run.stdout, "{compiler} {level}");
        }
    }
}

/// SQLite without optimisation, plain as `queries` and counting as `covered`, and gcov's report.
fn unoptimised_sqlite() -> std::path::PathBuf {
    cached("sqlite-gcov", |folder| {
        Scratch::empty().sh(&format!(
            "cd '{}' && cp \"$(dirname '{}')\"/*.[ch] . && gcc -g queries.c sqlite3.c -o queries -lm &&
            gcc --coverage queries.c sqlite3.c -o covered -lm && ./covered 1 && gcov covered-sqlite3.gcda",
            folder.display(),
            sqlite("gcc").display(),
        ));
    })
}

/// Only whole statements on one line are compared: gcov counts a longer one more than once.
/// Run with `--nocapture` to see the figures.
#[test]
fn probes_on_every_line_of_sqlite_agree_with_gcov() {
    let folder = unoptimised_sqlite();
    let report = std::fs::read_to_string(folder.join("sqlite3.c.gcov")).unwrap();
    let mut expected = BTreeMap::<u64, u64>::new();
    let mut follows_statement = false;
    for row in report.lines() {
        let [count, line, text] = row.splitn(3, ':').map(str::trim).collect::<Vec<_>>()[..] else {
            continue;
        };
        if follows_statement && text.ends_with(';') && count != "-" {
            expected
                .insert(line.parse().unwrap(), count.trim_end_matches('*').parse().unwrap_or(0));
        }
        follows_statement = text.is_empty() || text.ends_with([';', '{', '}', '/']);
    }

    for (program, least_percent) in
        [(folder.join("queries"), 99), (sqlite("gcc"), 93), (sqlite("clang-19"), 91)]
    {
        let program = program.to_str().unwrap();
        let hits = hits_by_line(&Scratch::empty().trace(&["sqlite3.c:*", "--", program, "1"]));
        let compared: Vec<bool> =
            hits.iter().filter_map(|(line, count)| Some(expected.get(line)? == count)).collect();
        let exact = compared.iter().filter(|is_exact| **is_exact).count();
        println!("{program}: {exact} of {} lines that fired have gcov's count", compared.len());
        assert!(compared.len() > 3000 && exact * 100 >= compared.len() * least_percent);
    }
}
