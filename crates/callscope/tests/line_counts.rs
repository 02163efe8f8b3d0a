//! Checks that a line probe fires once each time its line runs, against the program's own counts
//! and against gcov's.

use std::collections::BTreeMap;

use callscope_testkit::{Scratch, Trace, cached, sqlite};
use serde_json::{Value, json};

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

/// The hits at the line of `merged.c` that has this comment, and the summary.
fn merged_hits(scratch: &Scratch, comment: &str, captures: &str) -> (Vec<Value>, Value) {
    let source = scratch.read("merged.c");
    let line = source.lines().position(|text| text.ends_with(&format!("/* {comment} */"))).unwrap();
    let trace = scratch.trace(&[&format!("merged.c:{} {captures}", line + 1), "--", "./merged"]);
    let hits = trace.events.iter().filter(|event| event["event"] == "hit");
    (hits.map(|hit| hit["args"].clone()).collect(), trace.summary().clone())
}

#[test]
fn each_iteration_of_an_unrolled_loop_is_a_hit_with_its_own_counter() {
    let scratch = Scratch::with_fixtures("debug_info");
    for compiler in ["gcc -O2", "gcc -O3 -funroll-loops", "clang-19 -O2"] {
        scratch.sh(&format!("{compiler} -g merged.c -o merged"));
        for iterations in [1000, 999, 4] {
            let (hits, summary) = merged_hits(&scratch, &format!("{iterations} turns"), "i");
            assert_eq!((hits.len(), &summary["skipped"]), (iterations, &json!([])), "{compiler}");
            let known = hits.iter().enumerate().filter(|(_, args)| args["i"].is_number());
            assert!(
                known.clone().all(|(iteration, args)| args["i"] == iteration),
                "{compiler} {iterations}"
            );
            assert!(compiler.starts_with("gcc") || known.count() * 100 >= iterations * 99);
        }
    }
}

#[test]
fn a_line_in_a_vectorised_loop_comes_with_a_warning() {
    let scratch = Scratch::with_fixtures("debug_info");
    for compiler in ["gcc", "clang-19"] {
        scratch.sh(&format!("{compiler} -g -O3 merged.c -o merged"));
        let (_, summary) = merged_hits(&scratch, "vectorised", "");
        assert_eq!(summary["skipped"][0]["reason"], "calls-may-be-missed", "{compiler}");
        scratch.sh(&format!("{compiler} -g -O3 -fno-tree-vectorize merged.c -o merged"));
        let (hits, summary) = merged_hits(&scratch, "vectorised", "");
        assert_eq!((hits.len(), &summary["skipped"]), (1000, &json!([])), "{compiler}");
    }
}

#[test]
fn a_line_just_before_a_label_does_not_fire_for_the_other_ways_there() {
    let scratch = Scratch::with_fixtures("debug_info");
    for level in ["-O0", "-O1", "-O2", "-O3"] {
        scratch.sh(&format!("gcc -g {level} merged.c -o merged"));
        let (hits, _) =
            merged_hits(&scratch, "every tenth", "round code=job->code state=job->state");
        assert_eq!(hits.len(), 10, "{level}");
        for (args, round) in hits.iter().zip((0..).step_by(10)) {
            let right = json!({"round": round, "code": round, "state": "failed"});
            for (name, value) in right.as_object().unwrap() {
                let may_lack = level != "-O0" && (level, &**name) != ("-O1", "round");
                let is_lacking = may_lack && args[name].get("unavailable").is_some();
                assert!(is_lacking || args[name] == *value, "{level} {args}");
            }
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
#[ignore = "long"]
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

    for (program, least_percent, most_silent_percent) in
        [(folder.join("queries"), 99, 1), (sqlite("gcc"), 97, 13), (sqlite("clang-19"), 96, 33)]
    {
        let program = program.to_str().unwrap();
        let hits = hits_by_line(&Scratch::empty().trace(&["sqlite3.c:*", "--", program, "1"]));
        let compared: Vec<bool> =
            hits.iter().filter_map(|(line, count)| Some(expected.get(line)? == count)).collect();
        let exact = compared.iter().filter(|is_exact| **is_exact).count();
        println!("{program}: {exact} of {} lines that fired have gcov's count", compared.len());
        // Optimised code has nothing left of some statements that ran.
        let ran = expected.iter().filter(|(_, count)| **count > 0);
        let silent = ran.clone().filter(|(line, _)| !hits.contains_key(line)).count();
        println!("{program}: {silent} of {} lines that ran never fired", ran.clone().count());
        assert!(silent * 100 <= ran.count() * most_silent_percent, "{program}");
        assert!(compared.len() > 3000 && exact * 100 >= compared.len() * least_percent);
    }
}
