//! A second trace of a program needs no analysis, and shows what the first did.

use callscope_testkit::Scratch;
use serde_json::Value;

const PROGRAM: &str = r#"
#include <dlfcn.h>
#include <stdlib.h>
int twice(int n) { return 2 * n; }
int main(int argc, char **argv) {
    twice(atoi("21"));
    if (argc > 1) ((int (*)(int))dlsym(dlopen(argv[1], RTLD_NOW), "plug"))(5);
    twice(atoi("4"));
}"#;

fn program() -> Scratch {
    let scratch = Scratch::empty();
    scratch.write("app.c", PROGRAM);
    scratch.write("plug.c", "int plug(int k) { return k + 1; }");
    scratch.sh("gcc -g app.c -o app && gcc -g -shared plug.c -o plug.so");
    scratch
}

/// A trace's returns and its summary, and whether the cache was used.
fn trace(scratch: &Scratch, arguments: &str) -> (Vec<String>, bool) {
    let command = "XDG_CACHE_HOME=$PWD/cache callscope -v trace --format json";
    let run = scratch.shell(&format!("{command} {arguments}"));
    let was_cached = run.stderr.contains("the cache has the sites");
    let describe = |line: &str| {
        let event: Value = line.parse().unwrap();
        let name = event["function"].as_str().unwrap_or_default();
        match event["event"].as_str().unwrap() {
            "call" if ["twice", "plug"].contains(&name) => format!("{name}({})", event["args"]),
            "return" if event["value"].is_number() => format!("{name} = {}", event["value"]),
            "summary" => format!("{} probed, {} skipped", event["probed"], event["skipped"]),
            kind => format!("{kind} {name}"),
        }
    };
    (run.ok().lines().map(describe).collect(), was_cached)
}

#[test]
fn the_second_trace_comes_from_the_cache_and_equals_the_first() {
    let scratch = program();
    for probes in ["", "twice", "'twice if n > 5'", "-t main", "-t atoi", "-e twice"] {
        let arguments = format!("{probes} -- ./app ./plug.so");
        let (first, was_cached) = trace(&scratch, &arguments);
        assert!(!was_cached && first.len() > 2, "{probes}: {first:?}");
        assert_eq!(trace(&scratch, &arguments), (first, true), "{probes}");
    }
    assert_eq!(scratch.sh("stat -c %a cache/callscope cache/callscope/* | sort -u"), "600\n700\n");
}

#[test]
fn a_library_that_is_new_to_the_cache_is_analysed() {
    for probes in ["", "-t atoi"] {
        let scratch = program();
        let arguments = format!("{probes} -- ./app ./plug.so");
        let (expected, _) = trace(&scratch, &arguments);
        scratch.sh("rm -r cache");
        trace(&scratch, &format!("{probes} -- ./app"));
        assert_eq!(trace(&scratch, &arguments), (expected, true), "{probes}");
    }
}

#[test]
fn a_program_or_debug_file_that_has_changed_is_analysed_again() {
    let scratch = program();
    let has = |arguments: &str, event: &str| {
        let (events, was_cached) = trace(&scratch, arguments);
        assert!(!was_cached && events.contains(&event.to_owned()), "{events:?}");
    };
    has("twice -- ./app", r#"twice({"n":21})"#);
    // The inode, the size and the time of modification all stay as they were.
    scratch
        .sh("sed 's/int n) { return 2 . n/int m) { return 2 * m/' -i app.c && gcc -g app.c -o new
        touch -r app new && cp -p new app");
    has("twice -- ./app", r#"twice({"m":21})"#);

    scratch.sh("objcopy --only-keep-debug app app.debug && strip -g app
        objcopy --add-gnu-debuglink app.debug app && mv app.debug hidden");
    has("twice -- ./app", "twice({})");
    scratch.sh("mv hidden app.debug");
    has("twice -- ./app", r#"twice({"m":21})"#);
}

#[test]
fn a_cache_that_is_damaged_or_open_to_others_is_not_believed() {
    let scratch = program();
    let (expected, _) = trace(&scratch, "-- ./app");
    for damage in [
        "for file in *; do printf X | dd of=$file bs=1 seek=9 conv=notrunc status=none; done",
        "truncate -s 3 *",
        "rm $(ls -S | head -n 1)",
        "chmod 770 .",
        "chmod 700 . && chown nobody .",
    ] {
        assert!(damage.contains("chown") || trace(&scratch, "-- ./app").1, "before {damage}");
        scratch.sh(&format!("cd cache/callscope && {damage}"));
        assert_eq!(trace(&scratch, "-- ./app"), (expected.clone(), false), "{damage}");
    }
}

/// Each process has its objects at other addresses. The call in `outer` is displaced by its probe.
#[test]
fn a_program_that_is_run_again_gets_the_same_stubs_at_its_own_addresses() {
    let scratch = Scratch::empty();
    let program = r#"#include <stdlib.h>
        int level;
        int inner(const char *text) { return level + 1; }
        int outer(const char *text);
        asm(".text; .type outer, @function; outer: .cfi_startproc; push %rbx; .cfi_adjust_cfa_offset 8;"
            "call *%rsi; pop %rbx; .cfi_adjust_cfa_offset -8; ret; .cfi_endproc; .size outer, .-outer");
        int main(int argc, char **argv) {
            level = atoi(argv[1]);
            return ((int (*)(const char *, void *))outer)(argv[1], inner) != level + 1;
        }"#;
    scratch.write("app.c", program);
    for flags in ["-pie", "-no-pie"] {
        scratch.sh(&format!("gcc -w -g {flags} app.c -o app"));
        let script = "./app 1 && ./app 2 && ./app 3";
        let probes = ["-v", "app!inner level $stack", "app!outer"];
        let trace = scratch.trace(&[&probes[..], &["--", "sh", "-c", script]].concat());
        assert_eq!(trace.run.status, 0, "{}", trace.run.stderr);
        assert_eq!(trace.outline(), [">outer", " >inner", " <inner", "<outer"].repeat(3));
        for (call, level) in trace.of("call", "inner").iter().zip(1..) {
            assert_eq!(call["args"]["level"], level);
            assert_eq!(call["args"]["text"], level.to_string());
            assert!(call["args"]["$stack"].to_string().contains("main+"), "{call}");
        }
        assert_eq!(trace.run.stderr.matches("app: generating stubs").count(), 1, "{flags}");
    }
}

#[test]
fn no_home_is_made_for_the_cache() {
    let scratch = program();
    let record = "env -u XDG_CACHE_HOME HOME=$PWD/home callscope record -- ./app";
    scratch.sh(&format!("{record} && test ! -e home"));
    scratch.sh(&format!("mkdir home && {record} && test -d home/.cache/callscope"));
}
