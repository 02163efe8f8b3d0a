//! `usdt:` probes on the patch engine.

use std::io::Write;
use std::net::TcpListener;

use callscope_testkit::{Background, Scratch, Trace, wait_until};
use serde_json::{Value, json};

fn built(command: &str) -> Scratch {
    let scratch = Scratch::with_fixtures("markers");
    scratch.sh(command);
    scratch.write("sales", "tea 3\ncake 12\n");
    scratch
}

fn start(scratch: &Scratch, command: &str) -> Background {
    Background::start(scratch.command("bash").args(["-c", &format!("exec {command}")]))
}

fn attach(scratch: &Scratch, arguments: &str) -> Background {
    let mut tracer = start(scratch, &format!("callscope trace --format json {arguments}"));
    wait_until("the attach", || tracer.stderr().contains("attached to") || tracer.has_ended());
    assert!(tracer.stderr().contains("attached to"), "{}", tracer.stderr());
    tracer
}

fn leave(tracer: Background) -> Trace {
    tracer.signal("INT");
    let run = tracer.wait();
    assert_eq!(run.status, 0, "{}", run.stderr);
    Trace::new(&run.stdout.clone(), run)
}

/// The arguments of a marker's only hit, with null for those that are unavailable.
fn arguments(trace: &Trace, marker: &str) -> String {
    let [hit] = trace.of("hit", marker)[..] else { panic!("{marker}: {:?}", trace.events) };
    let values = hit["args"].as_object().into_iter().flat_map(|args| args.values());
    let known = |value: &Value| if value.is_object() { Value::Null } else { value.clone() };
    Value::from_iter(values.map(known)).to_string()
}

#[test]
fn every_form_of_operand_is_read() {
    let trace = built("gcc -O2 operands.c -o operands").trace(&["usdt:*", "--", "./operands"]);
    assert_eq!(arguments(&trace, "forms:compiled"), "[1.5,0.25,-1]");
    assert_eq!(arguments(&trace, "forms:none"), "[]");
    assert_eq!(
        arguments(&trace, "forms:registers"),
        "[5124095574339838,2021716222,-3842,-2,240,-7,249,2.5,-5,16,-7,2.5]"
    );
    assert_eq!(arguments(&trace, "forms:memory"), "[10,11,12,13,10,15,14,11,null,null]");
}

#[test]
fn captures_casts_conditions_and_triggers_work() {
    let scratch = built("gcc -g -O2 store.c -o store");
    let trace = |probes: &str| {
        let run = scratch
            .shell(&format!("callscope trace --format json -o events {probes} -- ./store <sales"));
        assert_eq!(run.status, 0, "{}", run.stderr);
        Trace::new(&scratch.read("events"), run)
    };
    let costly = trace("'usdt:sold name=$arg1:string p=((item*)$arg3)->price if $arg2 > 5'");
    let [hit] = costly.of("hit", "store:sold")[..] else { panic!("{:?}", costly.events) };
    assert_eq!([&hit["args"]["name"], &hit["args"]["p"]], [&json!("cake"), &json!(12)]);
    assert_eq!(hit["line"], 16);

    let gated = trace(r#"-t 'sell if item->price == 3' 'usdt:store!store:*'"#);
    assert_eq!(gated.outline(), [">sell", " *store:sold", "<sell"]);
    let by_text = trace(r#"'usdt:sold if $arg1 == "tea"' usdt:day-done"#);
    assert_eq!(by_text.outline(), ["*store:sold", "*store:day__done"]);
    let excluded = trace("'usdt:*' --exclude usdt:sold");
    assert_eq!(excluded.outline(), ["*store:day__done"]);
    assert_eq!(excluded.run.stdout, "semaphore 0\nsemaphore 0\n");
}

#[test]
fn the_semaphore_of_a_stripped_program_is_raised_and_lowered_again() {
    let scratch = built("gcc -s -O2 store.c -o store");
    let mut store = start(&scratch, "./store");
    let pid = store.pid();
    let mut sell = |count| {
        writeln!(store.stdin(), "tea {count}").unwrap();
        wait_until("the sale", || store.stdout().lines().count() == count);
    };
    sell(1);
    let tracer = attach(&scratch, &format!("usdt:sold -p {pid}"));
    sell(2);
    let trace = leave(tracer);
    sell(3);
    assert_eq!(store.wait().ok(), "semaphore 0\nsemaphore 1\nsemaphore 0\n");
    assert_eq!(trace.outline(), ["*store:sold"]);
    assert_eq!(trace.events[0]["args"]["arg2"], 2);
}

#[test]
fn markers_are_listed_and_mistakes_are_explained() {
    let scratch = built("gcc -s -O2 store.c -o store");
    let listed = scratch.sh("callscope list 'usdt:*' -x store");
    assert!(listed.contains("store:sold(u64 arg1, s32 arg2, u64 arg3)"), "{listed}");
    assert!(listed.contains("store:day__done(s32 arg1)"), "{listed}");
    for (probes, advice) in [
        ("sold", "probe 'usdt:store:sold'"),
        ("usdt:sodl", "did you mean sold?"),
        ("'usdt:sold $arg4'", "there is no `$arg4` here"),
        ("-t usdt:sold", "cannot be a trigger"),
    ] {
        let run = scratch.shell(&format!("callscope trace {probes} -- ./store"));
        assert_eq!(run.status, 125, "{probes}");
        assert!(run.stderr.contains(advice), "{probes}: {}", run.stderr);
    }
}

#[test]
fn the_queries_of_every_backend_of_postgresql_are_shown() {
    let scratch = Scratch::empty();
    let bin = scratch.sh("printf %s \"$(ls -d /usr/lib/postgresql/*/bin | tail -n 1)\"");
    // The server refuses to run as root.
    let is_root = rustix::process::geteuid().is_root();
    let owner = if is_root { "setpriv --reuid=65534 --regid=65534 --clear-groups" } else { "" };
    scratch.sh(&format!("chmod 777 . && {owner} {bin}/initdb --no-sync -A trust -U test data"));
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let server =
        start(&scratch, &format!("{owner} {bin}/postgres -D data -F -h 127.0.0.1 -p {port} -k ''"));
    wait_until("the server", || server.stderr().contains("ready to accept connections"));

    let psql = format!("{bin}/psql -XAt -h 127.0.0.1 -p {port} -U test postgres");
    let mut early = start(&scratch, &psql);
    writeln!(early.stdin(), "select 'before';").unwrap();
    wait_until("the first answer", || early.stdout().contains("before"));
    let probe = "'usdt:query__start q=$arg1:string'";
    let tracer = attach(&scratch, &format!("{probe} -p {} --children", server.pid()));
    writeln!(early.stdin(), "select 'early';").unwrap();
    wait_until("the second answer", || early.stdout().contains("early"));
    assert_eq!(scratch.sh(&format!("{psql} -c 'select 6 * 7'")), "42\n");
    let trace = leave(tracer);
    writeln!(early.stdin(), "select 'after';").unwrap();
    assert_eq!(early.wait().ok(), "before\nearly\nafter\n");
    server.signal("INT");
    server.wait().ok();

    let mut hits = trace.of("hit", "postgresql:query__start");
    hits.sort_by_key(|hit| hit["time_ns"].as_u64());
    let queries: Vec<&Value> = hits.iter().map(|hit| &hit["args"]["q"]).collect();
    assert_eq!(queries, ["select 'early';", "select 6 * 7"]);
    assert_ne!(hits[0]["pid"], hits[1]["pid"]);
}
