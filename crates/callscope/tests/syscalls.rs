//! `syscall:` probes on the patch engine, against strace, and the decoding of library calls.

use callscope_testkit::{Background, Scratch, Trace, wait_until};
use serde_json::{Value, json};

/// With no privilege the patch engine is chosen, and the BPF engine cannot touch this machine.
const UNPRIVILEGED: &str = "setpriv --bounding-set=-all --inh-caps=-all";

fn trace(scratch: &Scratch, arguments: &str) -> Trace {
    let run = scratch
        .shell(&format!("{UNPRIVILEGED} callscope trace --format json -o events {arguments}"));
    assert_ne!(run.status, 125, "{}", run.stderr);
    Trace::new(&scratch.read("events"), run)
}

/// Each call's name, and the name of its error if it failed.
fn sequence(trace: &Trace) -> Vec<String> {
    let ends = trace.events.iter().filter(|it| it["event"] == "return" || it["event"] == "unwind");
    let text = |end: &Value| {
        format!("{} {}", end["function"].as_str().unwrap(), end["errno"].as_str().unwrap_or(""))
    };
    ends.filter(|end| end["object"] == "syscall").map(text).collect()
}

/// The same from strace, less the exec that starts the command.
fn sequence_by_strace(scratch: &Scratch, command: &str) -> Vec<String> {
    scratch.shell(&format!("{UNPRIVILEGED} strace -qq -e signal=none -o log {command}"));
    let text = |line: &str| {
        let error = line.rsplit_once(" = -1 ").and_then(|(_, rest)| rest.split(' ').next());
        format!("{} {}", line.split_once('(').unwrap().0, error.unwrap_or(""))
    };
    scratch.read("log").lines().skip(1).map(text).collect()
}

fn assert_as_strace(scratch: &Scratch, command: &str) {
    let trace = trace(scratch, &format!("'syscall:*' -- {command}"));
    let expected = sequence_by_strace(scratch, command);
    assert!(expected.len() > 5, "{expected:?}");
    assert_eq!(sequence(&trace), expected, "{command}");
    assert_eq!(trace.summary()["lost"], 0);
}

const FILES: &str = r#"#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>
int ends[2];
void ring(int signal) { write(ends[1], "!", 1); }
int load(const char *path) { char text[8]; int file = open(path, O_RDONLY); return read(file, text, 8); }
int wait_for_alarm(void) {
    char byte;
    struct sigaction action = {.sa_handler = ring, .sa_flags = SA_RESTART};
    sigaction(SIGALRM, &action, 0);
    pipe(ends);
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 200000}, 0);
    return read(ends[0], &byte, 1);
}
int main(int argc, char **argv) {
    if (argc > 1) return wait_for_alarm() != 1;
    load("note");
    load("missing");
    syscall(SYS_chdir, "missing");
    syscall(SYS_pread64, 3, ends, 3, 1);
    puts("done");
    return 0;
}"#;

fn built(compiler: &str) -> Scratch {
    let scratch = Scratch::empty();
    scratch.write("app.c", FILES);
    scratch.write("note", "hello");
    scratch.sh(&format!("{compiler} -w app.c -o app"));
    scratch
}

#[test]
fn git_makes_the_calls_that_strace_shows() {
    let scratch = Scratch::empty();
    scratch.sh("/usr/bin/git init -q . && echo a >a && /usr/bin/git add a");
    assert_as_strace(&scratch, "/usr/bin/git ls-files --stage");
}

#[test]
fn static_programs_make_the_calls_that_strace_shows() {
    for compiler in ["gcc -O2 -static -s", "musl-gcc -O2 -static", "musl-gcc -O2 -static -s"] {
        assert_as_strace(&built(compiler), "./app");
    }
}

#[test]
fn syscalls_nest_in_their_callers_with_their_values() {
    let scratch = built("gcc -g");
    let trace = trace(&scratch, "-t load syscall:openat syscall:read -- ./app");
    let one = [">load", " >openat", " <openat", " >read", " <read", "<load"];
    assert_eq!(trace.outline(), [one, one].concat());
    let open = &trace.of("call", "openat")[0]["args"];
    assert_eq!([&open["filename"], &open["flags"]], ["note", "O_RDONLY"]);
    let reads = trace.of("return", "read");
    assert_eq!([&reads[0]["args"]["buf"], &reads[1]["errno"]], ["hello", "EBADF"]);
}

#[test]
fn a_call_whose_number_is_not_a_constant_has_its_values_and_conditions() {
    let scratch = built("gcc -g");
    let trace = trace(&scratch, "'syscall:pread64 if pos == 1' syscall:chdir -- ./app");
    assert_eq!(sequence(&trace), ["chdir ENOENT", "pread64 "]);
    assert_eq!(trace.of("return", "pread64")[0]["args"]["buf"], "ell");
}

#[test]
fn a_call_that_is_restarted_after_a_signal_is_one_call() {
    for compiler in ["gcc -g", "musl-gcc -g -static"] {
        let trace =
            trace(&built(compiler), "-t wait_for_alarm syscall:read syscall:write -- ./app alarm");
        assert_eq!(trace.run.status, 0);
        let results = |name| Vec::from_iter(trace.of("return", name).iter().map(|it| &it["value"]));
        assert_eq!([results("read"), results("write")], [[1], [1]], "{compiler}");
    }
}

#[test]
fn no_call_is_lost_or_doubled_in_a_storm_of_signals() {
    let scratch = Scratch::with_fixtures("analysis");
    for compiler in ["gcc", "musl-gcc -O2 -static -s"] {
        scratch.sh(&format!("{compiler} -w -pthread syscall_storm.c -o app"));
        let trace = trace(&scratch, "'syscall:*' -e syscall:setitimer -- ./app");
        let handled: usize = trace.run.stdout.trim().parse().expect(&trace.run.stderr);
        for (name, count) in
            [("getppid", 3000), ("getpgid", 3000), ("getgid", handled), ("getsid", 8)]
        {
            assert_eq!(trace.records_of(name), 2 * count, "{compiler}: {name}");
        }
    }
}

#[test]
fn a_process_is_attached_to_and_left_in_the_middle_of_a_call() {
    let scratch = Scratch::empty();
    let program = "#include <sys/prctl.h>\n#include <unistd.h>
        int main(void) {
            char byte;
            prctl(PR_SET_PTRACER, -1, 0, 0, 0);
            for (write(1, \">\", 1); read(0, &byte, 1) == 1;) write(1, &byte, 1);
            return 0;
        }";
    scratch.write("app.c", program);
    scratch.sh("gcc -w app.c -o app");
    let mut app = Background::start(&mut scratch.command("./app"));
    wait_until("the program", || app.stdout() == ">");
    let script =
        format!("exec callscope trace --engine patch syscall:write syscall:read -p {}", app.pid());
    let tracer = Background::start(scratch.command("bash").args(["-c", &script]));
    wait_until("the attach", || tracer.stderr().contains("attached"));
    std::io::Write::write_all(app.stdin(), b"a").unwrap();
    wait_until("the write", || tracer.stdout().contains(r#"write(fd=1, buf="a", count=1) = 1"#));
    tracer.signal("INT");
    tracer.wait().ok();
    std::io::Write::write_all(app.stdin(), b"b").unwrap();
    assert_eq!(app.wait().ok(), ">ab");
}

#[test]
fn what_cannot_be_seen_is_said() {
    let scratch = Scratch::empty();
    scratch.write("app.go", "package main\nimport \"os\"\nfunc main() { os.Chdir(\"missing\") }");
    scratch.sh("CGO_ENABLED=0 go build -o app app.go");
    let trace = trace(&scratch, "'syscall:*' -- ./app");
    assert!(sequence(&trace).contains(&"chdir ENOENT".to_owned()));
    let skipped = trace.summary()["skipped"].to_string();
    assert!(skipped.contains("rt_sigreturn") && skipped.contains("Go's runtime"), "{skipped}");

    let run =
        scratch.shell(&format!("{UNPRIVILEGED} callscope trace 'syscall:chdir $uid' -- ./app"));
    assert!(run.status == 125 && run.stderr.contains("the patch engine cannot"), "{run:?}");
}

#[test]
fn an_ordinary_user_sees_why_cat_cannot_read_the_shadow_file() {
    let scratch = Scratch::empty();
    let script = r#"cp "$(command -v callscope)" . && chmod 755 . callscope
        [[ $UID != 0 ]] || user='setpriv --reuid=65534 --regid=65534 --clear-groups'
        $user ./callscope trace --errors -- cat /etc/shadow"#;
    let run = scratch.shell(script);
    assert_eq!(run.status, 1, "{run:?}");
    let failure = r#"open(pathname="/etc/shadow", flags=O_RDONLY) = -1 EACCES"#;
    assert!(run.stdout.contains(failure), "{run:?}");
}

#[test]
fn a_decoded_pointer_is_still_an_address_in_json_and_in_conditions() {
    let scratch = Scratch::empty();
    let source = r#"#include <netinet/in.h>
        #include <stdio.h>
        #include <sys/uio.h>
        #include <time.h>
        #include <unistd.h>
        struct sockaddr_in addr = {AF_INET};
        struct timespec req = {0, 5};
        struct iovec iov = {"hi", 2};
        char *argv[] = {"missing", NULL};
        int main(void) {
            bind(-1, (void *)&addr, sizeof addr);
            nanosleep(&req, NULL);
            writev(-1, &iov, 1);
            execv("missing", argv);
            fprintf(stderr, "%p %p %p %p\n", &addr, &req, &iov, argv);
        }"#;
    scratch.write("app.c", source);
    scratch.sh("gcc app.c -o app");
    let expected = [
        ("bind", "addr", json!({"family": "AF_INET", "port": 0, "address": [0, 0, 0, 0]})),
        ("nanosleep", "req", json!({"tv_sec": 0, "tv_nsec": 5})),
        ("writev", "iov", json!(["hi"])),
        ("execv", "argv", json!(["missing"])),
    ];
    let named = "'bind if addr != 0' 'nanosleep if req != 0' 'writev if iov' 'execv if argv'";
    for probes in ["", named] {
        let trace = trace(&scratch, &format!("{probes} -- ./app"));
        let printed = trace.run.stderr.lines().find(|line| line.starts_with("0x")).unwrap();
        for ((function, name, decoded), address) in expected.iter().zip(printed.split(' ')) {
            let call = trace.of("call", function)[0];
            assert_eq!(call["args"][name], address, "{call}");
            assert_eq!(call["decoded"], json!({*name: decoded}), "{call}");
        }
    }
}

#[test]
fn library_calls_are_decoded() {
    let scratch = Scratch::with_fixtures("analysis");
    for options in ["-fno-builtin", "-O2 -D_FORTIFY_SOURCE=2 -fno-plt"] {
        scratch
            .sh(&format!("gcc -w {options} library_calls.c -o app && callscope record -- ./app"));
        let tree = scratch.sh("callscope replay");
        for shown in [
            r#"open(pathname="new", flags=O_RDWR|O_CREAT|O_TRUNC, mode=0640) = "#,
            r#"= 5 (buf="hello")"#,
            r#"= 0 (statbuf={st_mode=0100640, st_size=5})"#,
            r#"fopen(pathname="missing", mode="r") = NULL ENOENT"#,
            "fd=-1) = -1 EBADF",
            "stacksize=1) = 22 EINVAL",
            "sig=SIGCONT)",
            "domain=AF_INET, type=SOCK_DGRAM|SOCK_CLOEXEC",
            "addr={family=AF_INET, port=0, address=127.0.0.1}",
            r#"argv=["missing", "-x"]) = -1 ENOENT"#,
            r#"...=[-1, "one", 2.5, 120 'x', 3, "abc", 0xff, 1099511627776, "last"])"#,
            r#"format="100%% plain")"#,
        ] {
            assert!(tree.contains(shown), "{options}: no {shown} in\n{tree}");
        }
        let run = scratch.shell("callscope replay --format json");
        let trace = Trace::new(&run.stdout.clone(), run);
        assert_eq!(trace.of("call", "open")[0]["args"]["flags"], 0o1102);
        let printf = trace.events.iter().find(|event| event.get("varargs").is_some()).unwrap();
        assert_eq!(printf["varargs"][1], "one");
        assert_eq!(printf["args"].get("..."), None);
        let fopen = trace.of("return", "fopen")[0];
        assert_eq!(json!([fopen["value"], fopen["errno"]]), json!([null, "ENOENT"]));
        assert_eq!(trace.of("return", "open")[0].get("errno"), None);
    }
}
