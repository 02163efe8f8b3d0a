use callscope_model::interpret::Machine;
use callscope_model::{Value, record};

use super::*;
use crate::testing::{machine, shown, text};

const AT: u64 = 0x1000;

fn captures(name: &str) -> (Capture, Capture) {
    ALL.iter().find(|syscall| syscall.name == name).unwrap().captures()
}

fn returning(result: i64, mut machine: Machine) -> Machine {
    machine.results = vec![result as u64];
    machine
}

fn name(name: &str) -> Value {
    Value::Name(name.into())
}

#[test]
fn the_numbers_are_those_of_the_system_header() {
    let header = std::fs::read_to_string("/usr/include/x86_64-linux-gnu/asm/unistd_64.h").unwrap();
    let defined = header.lines().filter_map(|line| line.strip_prefix("#define __NR_"));
    let last = ALL.last().unwrap().number;
    let mut checked = 0;
    for (name, number) in defined.filter_map(|rest| rest.split_once(' ')) {
        let number: u32 = number.parse().unwrap();
        if let Some(ours) = ALL.iter().find(|syscall| syscall.number == number) {
            assert_eq!(ours.name, name);
            checked += 1;
        } else {
            assert!(number > last, "{name} is missing");
        }
    }
    assert!(checked > 350);
}

#[test]
fn arm64s_numbers_are_those_of_the_generic_header() {
    let header = std::fs::read_to_string("/usr/include/asm-generic/unistd.h").unwrap();
    let all = of(Architecture::Arm64);
    let mut checked = 0;
    for line in header.lines() {
        if let ["#define", name, number] = line.split_whitespace().collect::<Vec<_>>()[..]
            && let Ok(number) = number.parse::<u32>()
            && let Some(ours) = all.iter().find(|it| name.strip_prefix("__NR_") == Some(it.name))
        {
            assert_eq!(ours.number, number, "{name}");
            checked += 1;
        }
    }
    assert!(checked > 280 && all.iter().all(|syscall| syscall.name != "open"));
}

#[test]
fn every_entry_of_the_table_makes_plans_that_fit() {
    let entries = include_str!("x86_64.txt").lines().filter(|line| !line.starts_with('#'));
    assert_eq!(ALL.len(), entries.count());
    for (entry, exit) in ALL.iter().map(Syscall::captures) {
        assert!(record::max_words(&entry.plan) <= record::MAX_WORDS);
        assert!(record::max_words(&exit.plan) <= record::MAX_WORDS);
    }
}

#[test]
fn openat_shows_its_path_flags_and_error() {
    let (entry, exit) = captures("openat");
    let machine = machine(&[0xffff_ff9c, AT, 0o2000101, 0o644], &[(AT, b"/etc/x\0")]);
    let flags = name("O_WRONLY|O_CREAT|O_CLOEXEC");
    let expected = [name("AT_FDCWD"), text("/etc/x"), flags, Value::Octal(0o644)];
    assert_eq!(shown(&entry, &machine), expected);
    assert_eq!(shown(&exit, &returning(-2, machine)), [Value::Errno(-2)]);
}

#[test]
fn read_shows_only_the_bytes_that_it_read() {
    let (_, exit) = captures("read");
    let machine = || machine(&[3, AT, 8], &[(AT, b"abcSTALE")]);
    assert_eq!(shown(&exit, &returning(3, machine())), [text("abc"), Value::Signed(3)]);
    assert_eq!(shown(&exit, &returning(0, machine())), [text(""), Value::Signed(0)]);
    assert_eq!(shown(&exit, &returning(-9, machine())), [Value::Pointer(AT), Value::Errno(-9)]);
}

#[test]
fn execve_lists_its_arguments_and_copies_nothing_after_them() {
    let (entry, _) = captures("execve");
    let argv = [0x2000u64, 0x2003, 0, 0x2006].map(u64::to_le_bytes).concat();
    let machine = machine(&[0x2000, AT, 0], &[(AT, &argv), (0x2000, b"ls\0-l\0KEY=SECR\0")]);
    let items = vec![text("ls"), text("-l")];
    assert_eq!(shown(&entry, &machine)[1], Value::List { items, cut: false });
    assert!(!machine.run(&entry.plan).unwrap().contains(&u64::from_le_bytes(*b"KEY=SECR")));
}

#[test]
fn writev_lists_its_buffers() {
    let (entry, _) = captures("writev");
    let vectors = [0x2000u64, 2, 0x2002, 3].map(u64::to_le_bytes).concat();
    let machine = machine(&[1, AT, 2], &[(AT, &vectors), (0x2000, b"hello")]);
    let items = vec![text("he"), text("llo")];
    assert_eq!(shown(&entry, &machine)[1], Value::List { items, cut: false });
}

#[test]
fn connect_shows_the_port_in_host_order() {
    let (entry, _) = captures("connect");
    let address = [2, 0, 0x1f, 0x90, 127, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0];
    let items = [127, 0, 0, 1].map(Value::Unsigned).into();
    let data = Value::List { items, cut: false }.into();
    let expected = Value::Struct(vec![
        ("family".into(), name("AF_INET")),
        ("port".into(), Value::Unsigned(8080)),
        ("address".into(), Value::Described { data, shown: name("127.0.0.1").into() }),
    ]);
    assert_eq!(shown(&entry, &machine(&[3, AT, 16], &[(AT, &address)]))[1], expected);
    assert_eq!(shown(&entry, &machine(&[3, 0, 0], &[]))[1], Value::Null);
}
