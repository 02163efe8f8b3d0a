//! The examples in the manual, and `doctor`, to which it sends the reader.

use callscope_testkit::{Background, Scratch, commands_in, root, transcripts_in, wait_until};
use serde_json::Value;

/// With privilege `doctor` tries real probes, which the tests do only in guests.
const UNPRIVILEGED: &str = "setpriv --bounding-set=-all --inh-caps=-all";

#[test]
fn the_examples_run() {
    let scratch = Scratch::empty();
    scratch.sh("ln -s $ROOT/examples . && mkdir -p build/debug");
    let pages =
        ["tutorial", "analysis", "export", "recording-format", "probes", "debug-info", "recipes"];
    let commands = pages.map(|page| commands_in(&format!("{page}.md"))).concat();
    assert!(commands.len() > 40);
    // Those that trace the kernel are run in a guest, by the kernel's tests.
    for command in commands.into_iter().filter(|command| !command.starts_with("sudo ")) {
        assert!(
            !command.contains(" -p "),
            "{command} would trace a process that is not the test's"
        );
        let command =
            command.replace("callscope doctor", &format!("{UNPRIVILEGED} callscope doctor"));
        let run = scratch.shell(&command);
        assert_eq!(run.status, 0, "{command}: {}", run.stderr);
        assert!(!run.stderr.contains("matches no"), "{command}: {}", run.stderr);
        let is_silent = command.contains(" -o ") || command.contains(" record ");
        assert!(is_silent || run.stdout.lines().count() > 1, "{command} shows nothing");
    }
}

#[test]
fn the_queries_print_what_the_manual_shows() {
    let scratch = Scratch::empty();
    scratch.sh(
        "mkdir examples && cp $ROOT/examples/shop.c examples && gcc -g examples/shop.c -o shop",
    );
    let transcripts = transcripts_in("probes.md");
    let folder = scratch.sh("pwd -P");
    assert_eq!(transcripts.len(), 4);
    for (command, shown) in transcripts {
        assert_eq!(scratch.shell(&command).stdout.replace(folder.trim(), "/src").trim_end(), shown);
    }
}

#[test]
fn the_guides_show_what_their_commands_do() {
    let scratch = Scratch::empty();
    scratch.sh("cp $ROOT/examples/* . && for c in *.c; do gcc -g -pthread $c -o ${c%.c}; done");
    let start = |script| Background::start(scratch.command("bash").args(["-c", script]));
    let deadlock = start("exec ./deadlock");
    let redis = start("exec redis-server --port 0 --unixsocket s --enable-debug-command yes");
    let _client = start(
        "exec 2>/dev/null
        while sleep 0.1; do redis-cli -s s set greeting hello; redis-cli -s s debug sleep 0.02; done",
    );
    let waiting = format!("grep -l ^202 /proc/{}/task/*/syscall | wc -l", deadlock.pid());
    wait_until("the deadlock", || scratch.sh(&waiting) == "2\n");
    wait_until("redis", || scratch.shell("redis-cli -s s ping").stdout == "PONG\n");

    let transcripts = transcripts_in("guides.md");
    assert!(transcripts.len() > 10);
    for (command, shown) in transcripts {
        let command = command
            .replace("$(pidof deadlock)", &deadlock.pid().to_string())
            .replace("$(pidof redis-server)", &redis.pid().to_string())
            .replace("-- python3", "-- /usr/bin/python3");
        // With these capabilities, `--sched` would watch the whole machine's wakings.
        let limited = "setpriv --bounding-set=-perfmon,-sys_admin --inh-caps=-all";
        let command =
            if command.contains("--sched") { format!("{limited} {command}") } else { command };
        let run = scratch.shell(&command);
        let output = run.stdout + &run.stderr;
        assert_ne!(run.status, 125, "{command}: {output}");
        // Times, ids and addresses differ. The names of calls, errors and signals do not.
        for word in shown.split_whitespace() {
            let call = word.find('(').filter(|at| *at > 0).map(|at| &word[..=at]);
            let is_name =
                ["ENO", "SIG", "Deadlock", "blocked"].iter().any(|it| word.starts_with(it));
            if let Some(expected) = call.or(is_name.then_some(word)) {
                assert!(output.contains(expected), "{command} shows no {expected}: {output}");
            }
        }
    }
}

#[test]
fn the_script_that_reads_events_finds_the_slowest_call() {
    let page = std::fs::read_to_string(root().join("docs/output.md")).unwrap();
    let script = page.split("```python\n").nth(1).unwrap().split("```").next().unwrap();
    let command = script.lines().find_map(|line| line.strip_prefix("#   ")).unwrap();
    let scratch = Scratch::empty();
    scratch.write("slowest.py", script);
    scratch.sh("gcc -g $ROOT/bench/fib.c -o app");
    // The pipe stays open until the script has ended too.
    let output = scratch.sh(&format!("{command} 5 | cat"));
    let ["5", "main", duration] = output.split_whitespace().collect::<Vec<_>>()[..] else {
        panic!("{output}")
    };
    assert!(duration.parse::<u64>().unwrap() > 0);
}

#[test]
fn doctor_gives_a_remedy_for_each_gap() {
    let json = Scratch::empty().sh(&format!("{UNPRIVILEGED} callscope doctor --format json"));
    let checks: Vec<Value> = json.lines().map(|line| line.parse().unwrap()).collect();
    let is_ok =
        |name: &str| checks.iter().find(|check| check["check"] == name).unwrap()["ok"] == true;
    // The other tests trace commands, so this much is known of the machine.
    assert!(is_ok("ptrace"));
    assert_eq!(is_ok("btf"), std::path::Path::new("/sys/kernel/btf/vmlinux").exists());
    for check in &checks {
        assert_eq!(check["ok"] == false, check["remedy"].is_string(), "{check}");
    }
}
