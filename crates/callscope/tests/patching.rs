//! Patches every function of real programs.

use std::collections::BTreeMap;
use std::path::Path;

use callscope_elf::{Code, Elf};
use callscope_model::FileAddress;
use callscope_names::source_name;
use callscope_testkit::{Scratch, sqlite};
use serde_json::Value;

const ROWS: &str = "300";
const CALL_OPCODE: u8 = 0xe8;
/// The default probe set leaves these out.
const START_UP: [&str; 5] = [
    "_start",
    "frame_dummy",
    "register_tm_clones",
    "deregister_tm_clones",
    "__do_global_dtors_aux",
];

/// Control passed `count` times from one address of the program to another, as callgrind saw it.
struct Transfer {
    /// `None` if it came from a library.
    from: Option<u64>,
    to: u64,
    count: u64,
}

fn transfers(profile: &str, program: &str) -> Vec<Transfer> {
    let address = |word: Option<&str>| {
        u64::from_str_radix(word.expect("an address").trim_start_matches("0x"), 16).expect("hex")
    };
    let mut object = "";
    let mut callee_object = None;
    let mut found = Vec::new();
    let mut lines = profile.lines();
    while let Some(line) = lines.next() {
        match line.split_once('=') {
            Some(("ob", name)) => object = name,
            Some(("cob", name)) => callee_object = Some(name),
            Some(("calls", call)) if callee_object.take().unwrap_or(object).ends_with(program) => {
                let mut words = call.split(' ');
                let count = words.next().and_then(|it| it.parse().ok()).expect("a count");
                let from = address(lines.next().and_then(|cost| cost.split(' ').next()));
                let from = object.ends_with(program).then_some(from);
                found.push(Transfer { from, to: address(words.next()), count });
            }
            _ => {}
        }
    }
    found
}

/// The source function of which this is a call, by the rules in `docs/patching.md`.
fn callee(elf: &Elf, transfer: &Transfer) -> Option<String> {
    let symbol = |code: &Code| Some(elf.symbols()[code.symbol?].name.as_str());
    let target = FileAddress(transfer.to);
    let to = elf.function_at(target).filter(|it| it.range.start == target)?;
    let name = source_name(symbol(to)?);
    let from = transfer.from.map(FileAddress).and_then(|from| Some((from, elf.function_at(from)?)));
    let continues = from.is_some_and(|(address, from)| {
        let is_loop = from == to && elf.bytes_at(address, 1) != Some(&[CALL_OPCODE]);
        let is_part = symbol(to).is_some_and(|it| it.contains(".part."));
        is_loop || is_part && symbol(from) == Some(&name)
    });
    (to.cold_of.is_none() && !continues && !START_UP.contains(&&*name)).then_some(name)
}

fn callgrind_counts(scratch: &Scratch, program: &Path) -> BTreeMap<String, u64> {
    // Valgrind cannot read all of clang's DWARF 5, and needs only the symbols.
    scratch.sh(&format!(
        "objcopy --strip-debug {} bare && valgrind -q --tool=callgrind --callgrind-out-file=profile \
         --dump-instr=yes --dump-line=no --compress-strings=no --compress-pos=no ./bare {ROWS}",
        program.display()
    ));
    let elf = Elf::open(program).expect("the program");
    let mut counts = BTreeMap::new();
    for transfer in transfers(&scratch.read("profile"), "/bare") {
        if let Some(name) = callee(&elf, &transfer) {
            *counts.entry(name).or_default() += transfer.count;
        }
    }
    counts
}

fn traced_counts(scratch: &Scratch, program: &Path) -> BTreeMap<String, u64> {
    scratch.sh(&format!("callscope record --no-libcalls -- {} {ROWS}", program.display()));
    let row = |line: &str| {
        let row: Value = serde_json::from_str(line).expect("JSON");
        (
            row["function"].as_str().expect("a name").to_owned(),
            row["calls"].as_u64().expect("calls"),
        )
    };
    scratch.sh("callscope report --format json").lines().map(row).collect()
}

#[test]
#[ignore = "long"]
fn sqlite_call_counts_equal_callgrinds() {
    for compiler in ["gcc", "clang-19"] {
        let scratch = Scratch::empty();
        let program = sqlite(compiler);
        let expected = callgrind_counts(&scratch, &program);
        let traced = traced_counts(&scratch, &program);
        assert!(expected.len() > 400, "{compiler}: callgrind saw {} functions", expected.len());
        let names = expected.keys().chain(traced.keys());
        let counts = names.map(|name| (name, expected.get(name), traced.get(name)));
        let differences: Vec<_> =
            counts.filter(|(_, expected, traced)| expected != traced).collect();
        assert!(
            differences.is_empty(),
            "{compiler}: function, callgrind, callscope: {differences:?}"
        );
    }
}

#[test]
fn programs_run_with_libc_and_the_loader_patched() {
    let scratch = Scratch::with_fixtures("patching");
    scratch.sh("seq 2000 > numbers && g++ -O2 everything.cpp -o everything -pthread");
    for command in ["sort -r numbers", "git hash-object numbers", "./everything"] {
        let words: Vec<&str> = command.split(' ').collect();
        let trace = scratch.trace(&[&["*!*", "--"], &words[..]].concat());
        assert_eq!((trace.run.status, &trace.run.stdout), (0, &scratch.sh(command)), "{command}");
        assert_eq!(trace.summary()["lost"], 0);
        for function in ["_dl_relocate_object", "malloc", "_IO_file_write"] {
            let calls = trace.of("call", function).len();
            assert!(calls > 0, "{command}: no call of {function}");
            assert_eq!(trace.of("return", function).len(), calls, "{command}: {function}");
        }
    }
}
