//! Runs every query on files with random damage. None may panic or fail to end.
//!
//! `CALLSCOPE_MUTATIONS` sets how many damaged copies of each file are tried.

use std::ops::Range;
use std::sync::Arc;

use callscope_dwarf::{Body, Dwarf, Snapshot, unwind};
use callscope_elf::Elf;
use callscope_lines::Lines;
use callscope_model::{Address, Bias, Type, TypeId, TypeSource};
use callscope_testkit::Scratch;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

const BUILDS: [&str; 6] = [
    "gcc -g -O2 shapes.c",
    "gcc -gdwarf-4 -O0 -gz shapes.c",
    "gcc -g -O2 -fno-asynchronous-unwind-tables -c shapes.c",
    "clang-19 -g -O2 shapes.c",
    "g++ -std=c++17 -gdwarf-4 -O2 -fdebug-types-section classes.cpp",
    "gcc -s -O2 -Wl,-z,pack-relative-relocs shapes.c",
];

/// Bytes that make extreme lengths, offsets and LEB128 numbers.
const EDGES: [u8; 5] = [0, 1, 0x7f, 0x80, 0xff];

/// The file's headers and each of its sections, so that small ones get their share of the damage.
fn regions(scratch: &Scratch, length: usize) -> Vec<Range<usize>> {
    let table =
        scratch.sh(r"readelf -SW file | sed -n 's/.* [0-9a-f]\{16\} \(\w*\) \(\w*\) .*/\1 \2/p'");
    let hex = |word| usize::from_str_radix(word, 16).unwrap();
    let sections = table.lines().filter_map(|line| line.split_once(' '));
    let sections = sections.map(|(offset, size)| hex(offset)..hex(offset) + hex(size));
    let headers = [0..64, 64..800, length - 2000..length];
    sections.chain(headers).filter(|region| !region.is_empty() && region.end <= length).collect()
}

fn visit_type(dwarf: &Dwarf, id: TypeId, depth: u32) {
    let inner = match &*dwarf.get(id) {
        Type::Pointer { target, .. }
        | Type::Typedef { target, .. }
        | Type::Qualified { target, .. } => {
            vec![*target]
        }
        Type::Aggregate(aggregate) => aggregate.members.iter().map(|member| member.ty).collect(),
        _ => Vec::new(),
    };
    for id in inner.into_iter().filter(|_| depth > 0) {
        visit_type(dwarf, id, depth - 1);
    }
}

/// Asks everything, and says whether the file was found to be damaged.
fn examine(bytes: Vec<u8>) -> bool {
    let Ok(elf) = Elf::from_bytes(bytes, "file").map(Arc::new) else { return true };
    assert!(elf.functions().is_sorted_by(|a, b| a.range.end <= b.range.start));
    let _ = (elf.imports(), elf.pointers(), elf.landing_pads(), elf.labels());
    let _ = elf.thread_block(callscope_model::Expr::Address);
    let _ = (elf.soname(), elf.interpreter(), elf.needed().count(), elf.go_table());
    let dwarf = match Dwarf::load(&elf) {
        Ok(Some(dwarf)) => dwarf,
        other => return other.is_err(),
    };
    let lines = Lines::new(dwarf, &callscope_x86::X86_64);
    let dwarf = lines.dwarf();
    let own = dwarf.functions_from(&|_| true).into_iter().map(Body::of);
    for body in own.chain(dwarf.inlined_calls(&|_| true)) {
        let points = [lines.line_points(&body), lines.entry_points(&body)].concat();
        for point in points.into_iter().chain(lines.point_at(body.entry)) {
            for variable in dwarf.variables(&point.position()) {
                lines.location(&variable, &point);
                visit_type(dwarf, variable.ty, 4);
            }
            let snapshot = Snapshot {
                pc: Address(point.address.0),
                stack_pointer: 64,
                frame_pointer: 96,
                link: 0,
                stack: &[1; 256],
            };
            unwind(snapshot, |_| Some((dwarf.cfi(), Bias(0))));
        }
        dwarf.global("measure", body.entry);
    }
    let _ = lines.source_points(&|_| true, 23);
    for name in ["struct box", "outer::Copies", "outer::Virtual"] {
        dwarf.find(name).into_iter().for_each(|id| visit_type(dwarf, id, 4));
    }
    dwarf.damage().is_some()
}

#[test]
fn damage_is_reported_and_does_no_harm() {
    let cases = std::env::var("CALLSCOPE_MUTATIONS").map_or(250, |count| count.parse().unwrap());
    let scratch = Scratch::with_fixtures("debug_info");
    for build in BUILDS {
        scratch.sh(&format!("{build} -o file"));
        let original = std::fs::read(scratch.join("file")).unwrap();
        assert!(!examine(original.clone()), "{build}");

        let place = prop::sample::select(regions(&scratch, original.len())).prop_flat_map(|r| r);
        let byte = prop_oneof![any::<u8>(), prop::sample::select(&EDGES[..])];
        let edits = prop::collection::vec((place, byte, prop_oneof![Just(1), 1..10_usize]), 1..5);
        let config = Config {
            cases,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        };
        let noticed = std::cell::Cell::new(0);
        let outcome = TestRunner::new(config).run(&edits, |edits| {
            let mut bytes = original.clone();
            for (at, byte, length) in edits {
                bytes[at..original.len().min(at + length)].fill(byte);
            }
            noticed.update(|count| count + u32::from(examine(bytes)));
            Ok(())
        });
        assert!(outcome.is_ok(), "{build}: {outcome:?}");
        assert!(noticed.get() > 0, "{build}");
    }
}
