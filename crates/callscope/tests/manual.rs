//! The commands in the tutorial and the recipes, and `doctor`, to which they send the reader.

use callscope_probe::Spec;
use callscope_testkit::{Scratch, root};
use serde_json::Value;

/// The lines of a page's shell blocks, without the comments.
fn commands(page: &str) -> Vec<String> {
    let text = std::fs::read_to_string(root().join("docs").join(page)).unwrap();
    let blocks = text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    blocks.flat_map(str::lines).filter(|line| !line.starts_with('#')).map(str::to_owned).collect()
}

#[test]
fn the_examples_run() {
    let scratch = Scratch::empty();
    scratch.sh("ln -s $ROOT/examples .");
    let commands = [commands("tutorial.md"), commands("recipes.md")].concat();
    assert!(commands.len() > 30);
    for command in commands {
        // What needs root is only parsed: its arguments are read, up to the request for help.
        if let Some(privileged) = command.strip_prefix("sudo ") {
            let options = privileged.split(" -- ").next().unwrap();
            scratch.sh(&format!("{options} --help"));
            let words = scratch.sh(&format!("printf '%s\\n' {options}"));
            for probe in words.lines().filter(|word| word.contains(':')) {
                assert!(Spec::parse(probe).is_ok(), "{probe}");
            }
            continue;
        }
        let run = scratch.shell(&command);
        assert_eq!(run.status, 0, "{command}: {}", run.stderr);
        assert!(!run.stderr.contains("matches no"), "{command}: {}", run.stderr);
        let is_silent = command.contains(" -o ") || command.contains(" record ");
        assert!(is_silent || run.stdout.lines().count() > 1, "{command} shows nothing");
    }
}

#[test]
fn doctor_gives_a_remedy_for_each_gap() {
    let json = Scratch::empty().sh("callscope doctor --format json");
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
