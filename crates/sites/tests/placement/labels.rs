//! Checks the analysis against the compiler, which knows where its own jumps can go.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::process::Command;

use callscope_model::{Bias, FileAddress, Ids, Place};
use callscope_sites::{Loaded, Mode, Placer};
use callscope_testkit::{Scratch, run, sqlite};

use crate::{open, target};

/// The addresses of the labels that start a block (`.L12` from gcc, `.LBB3_4` from clang) and that
/// the code or its tables refer to.
fn labels(program: &Path, assembly: &Path) -> BTreeSet<u64> {
    let assembly = std::fs::read(assembly).expect("the assembly source");
    let assembly = String::from_utf8_lossy(&assembly);
    let code = assembly.split(".section\t.debug_info").next().unwrap_or_default();
    let words = code.split(|c: char| !c.is_alphanumeric() && !"._:".contains(c));
    let used: HashSet<&str> = words.filter_map(|word| word.strip_prefix(".L")).collect();
    let label = |line: &str| {
        let (address, name) = line.split_once(" t .L")?;
        let is_block = name.starts_with("BB") && name.contains('_') || name.parse::<u32>().is_ok();
        let address = u64::from_str_radix(address, 16).expect("an address");
        (is_block && used.contains(name)).then_some(address)
    };
    run(Command::new("nm").arg(program)).ok().lines().filter_map(label).collect()
}

fn instructions(program: &Path) -> Vec<u64> {
    let listing = run(Command::new("objdump").args(["-d", "--no-show-raw-insn"]).arg(program)).ok();
    let address = |line: &str| u64::from_str_radix(line.split_once(":\t")?.0.trim(), 16).ok();
    listing.lines().filter_map(address).collect()
}

/// Probes every instruction, which makes each window as long as the analysis allows.
fn check(program: &Path, assembly: &Path, build: &str) {
    let elf = open(program);
    let point = |address| Place::Point { address, file: None, line: None, inlined: false };
    let addresses = instructions(program);
    let targets =
        addresses.iter().map(|address| target(&elf, "f", point(FileAddress(*address)))).collect();
    let placement = Placer::new(Mode::Patch)
        .place(&[Loaded { elf: elf.clone(), targets }], &mut Ids::default());
    let emitted = placement.objects[0].plan.emit(Bias(0), 0, &mut |_, _| {});
    assert!(emitted.displaced.len() > addresses.len() / 2, "{build}: too little was patched");

    // A case that cannot happen gets a label just past its function, which nothing jumps to.
    let mut labels = labels(program, assembly);
    labels.retain(|label| elf.function_at(FileAddress(*label)).is_some());
    assert!(labels.len() > 20, "{build}: only {} labels", labels.len());
    let interiors =
        emitted.patches.iter().map(|it| it.address.0 + 1..it.address.0 + it.original.len() as u64);
    let mut hidden: Vec<u64> =
        interiors.flat_map(|interior| labels.range(interior)).copied().collect();
    hidden.extend(emitted.hops.iter().copied().filter(|hop| labels.contains(hop)));
    assert!(hidden.is_empty(), "{build}: labels inside patches: {hidden:x?}");
}

#[test]
fn no_label_of_sqlite_is_inside_a_window() {
    for compiler in ["gcc", "clang-19"] {
        let program = sqlite(compiler).with_file_name("labelled");
        check(&program, &program.with_file_name("sqlite3.s"), compiler);
    }
}

#[test]
fn no_label_of_switches_gotos_or_handlers_is_inside_a_window() {
    let scratch = Scratch::with_fixtures("patching");
    for compiler in ["g++", "clang++-19"] {
        for flags in
            ["-O0", "-Os", "-O2 -fcf-protection", "-O2 -fno-pie -no-pie", "-O1 -mcmodel=large"]
        {
            let build = format!(
                "{compiler} {flags} -Wa,-L -Wl,--discard-none -save-temps jumps.cpp -o jumps"
            );
            scratch.sh(&build);
            check(&scratch.join("jumps"), &scratch.join("jumps.s"), &build);
        }
    }
}
