//! The examples in the manual, and `doctor`, to which it sends the reader.

use callscope_testkit::{Scratch, commands_in, transcripts_in};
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
