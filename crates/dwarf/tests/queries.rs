//! Checks types, signatures and unwinding against what the compiled programs say of themselves.

use std::collections::BTreeMap;
use std::sync::Arc;

use callscope_arch::x86_64;
use callscope_dwarf::{Cfi, Dwarf, Language, Snapshot, Subprogram, unwind};
use callscope_elf::Elf;
use callscope_model::{
    Address, Aggregate, Bias, Expr, FileAddress, Location, Storage, Type, TypeId, TypeSource,
};
use callscope_testkit::Scratch;

/// The ways in which a compiler can spell the same program.
const DIALECTS: [&str; 5] = [
    "-gdwarf-4",
    "-gdwarf-5",
    "-gdwarf-4 -fdebug-types-section",
    "-gdwarf-5 -fdebug-types-section",
    "-gdwarf-5 -gsplit-dwarf",
];

fn load(elf: Elf) -> Dwarf {
    Dwarf::load(&Arc::new(elf)).unwrap().unwrap()
}

fn build(scratch: &Scratch, command: &str) -> Dwarf {
    scratch.sh(&format!("{command} -o program"));
    load(Elf::open(&scratch.join("program")).unwrap())
}

fn function(dwarf: &Dwarf, name: &str) -> Subprogram {
    let all = dwarf.elf().functions().iter().filter_map(|code| dwarf.function_at(code.range.start));
    all.into_iter().find(|function| function.name == name).unwrap_or_else(|| panic!("no {name}"))
}

fn aggregate(dwarf: &Dwarf, id: TypeId) -> Aggregate {
    match &*dwarf.get(id) {
        Type::Aggregate(aggregate) => aggregate.clone(),
        other => panic!("not an aggregate: {other:?}"),
    }
}

fn named(dwarf: &Dwarf, name: &str) -> Aggregate {
    aggregate(dwarf, dwarf.find(name).unwrap_or_else(|| panic!("no {name}")))
}

#[test]
fn c_types_have_the_layout_that_the_program_sees() {
    let scratch = Scratch::with_fixtures("debug_info");
    for compiler in ["gcc", "clang-19"] {
        for dialect in DIALECTS {
            let command = format!("{compiler} -w {dialect} layouts.c hidden.c");
            let dwarf = build(&scratch, &command);
            for line in scratch.sh("./program").lines() {
                let [ty, name, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
                    panic!("{line}")
                };
                let members = named(&dwarf, &format!("struct {ty}")).members;
                let member = members.iter().find(|m| m.name.as_deref() == Some(name)).unwrap();
                let found =
                    format!("{ty} {name} {} {}", member.bit_offset, member.bit_size.unwrap());
                assert_eq!(found, line, "{command}");
            }

            let members = named(&dwarf, "struct flags").members;
            let Type::Array { counts, .. } = &*dwarf.get(members[5].ty) else {
                panic!("{command}")
            };
            assert_eq!(counts, &[Some(2), Some(3)]);
            let Type::Enum { values, signed, .. } = &*dwarf.get(members[6].ty) else { panic!() };
            assert!(signed);
            assert_eq!(**values, [(-3_i64 as u64, "BELOW".into()), (200, "ABOVE".into())]);

            let opaque = dwarf.global("opaque", function(&dwarf, "main").entry).unwrap();
            let Type::Pointer { target, .. } = *dwarf.get(opaque.ty) else { panic!("{command}") };
            assert_eq!(aggregate(&dwarf, target).size, Some(24), "{command}");
            assert!(dwarf.damage().is_none(), "{command}: {:?}", dwarf.damage());
        }
    }
}

#[test]
fn cpp_classes_have_qualified_names_and_say_how_they_are_passed() {
    let scratch = Scratch::with_fixtures("debug_info");
    let by_reference = ["Destructs", "Copies", "Pinned", "Virtual"];
    let by_value = ["Plain", "Defaulted", "MovesOnly", "Converts"];
    for compiler in ["g++", "clang++-19 -fstandalone-debug"] {
        for dialect in DIALECTS {
            let command = format!("{compiler} -std=c++17 -O1 {dialect} classes.cpp");
            let dwarf = build(&scratch, &command);
            for name in by_reference.iter().chain(&by_value) {
                let class = named(&dwarf, &format!("outer::{name}"));
                let expected = by_reference.contains(name);
                assert_eq!(class.by_reference == Some(true), expected, "{name}, {command}");
            }

            let constructor = function(&dwarf, "outer::Derived<int, char, long>::Derived");
            assert_eq!(constructor.parameters.len(), 4, "{command}");
            assert!(constructor.parameters[0].artificial && constructor.optimised);
            let mut this = constructor.parameters[0].ty;
            while let Type::Qualified { target, .. } | Type::Pointer { target, .. } =
                *dwarf.get(this)
            {
                this = target;
            }
            let derived = aggregate(&dwarf, this);
            let members: Vec<_> =
                derived.members.iter().map(|m| (m.is_base, m.bit_offset)).collect();
            assert_eq!(members, [(true, 0), (false, 32)], "{command}");
            assert_eq!(derived.type_arguments.len(), 3, "{command}");
        }
    }
}

#[test]
fn link_time_optimisation_keeps_names_parameters_and_inlined_calls() {
    let scratch = Scratch::with_fixtures("debug_info");
    let dwarf = build(&scratch, "gcc -g -O2 -flto shapes.c");
    let area = function(&dwarf, "area");
    let names: Vec<&str> = area.parameters.iter().map(|parameter| &*parameter.name).collect();
    assert_eq!((names, area.language), (vec!["box", "label"], Language::C));
    assert_eq!(area.file.as_deref(), scratch.join("shapes.c").to_str());
    let hosts: Vec<_> = dwarf.inlined_calls(&|name| name == "twice");
    assert_eq!(hosts.iter().map(|call| &call.function.name).collect::<Vec<_>>(), ["area"]);
}

#[test]
fn a_stack_slot_is_unavailable_until_the_prologue_has_filled_it() {
    let scratch = Scratch::with_fixtures("debug_info");
    for command in
        ["gcc -g shapes.c", "clang-19 -g shapes.c", "clang-19 -g -fomit-frame-pointer shapes.c"]
    {
        let dwarf = build(&scratch, command);
        let area = function(&dwarf, "area");
        let at = |address| dwarf.location(&area.parameters[1], &area, address);
        assert!(!area.optimised);
        assert!(matches!(at(area.entry), Location::Unavailable(_)), "{command}");
        let after = at(dwarf.prologue_end(&area).unwrap());
        assert!(matches!(after, Location::Whole(Storage::Memory(_))), "{command}: {after:?}");
    }
}

#[test]
fn go_functions_have_results_and_register_parameters() {
    let scratch = Scratch::with_fixtures("debug_info");
    scratch.sh("go build -o program hello.go");
    let dwarf = load(Elf::open(&scratch.join("program")).unwrap());
    let divide = function(&dwarf, "main.divide");
    let results: Vec<&str> = divide.results.iter().map(|result| &*result.name).collect();
    assert_eq!(results, ["quotient", "remainder"]);
    let divisor = dwarf.location(&divide.parameters[1], &divide, divide.entry);
    assert_eq!(divisor, Location::Whole(Storage::Value(Expr::Reg(x86_64::RBX))));
}

#[test]
fn a_modules_debug_info_follows_its_sections() {
    let scratch = Scratch::with_fixtures("debug_info");
    scratch.sh("gcc -g -O2 -fno-pic -fno-asynchronous-unwind-tables -c shapes.c -o module.ko");
    let base = 0xffff_ffff_c000_0000;
    let module = Elf::open(&scratch.join("module.ko")).unwrap();
    let dwarf = load(module.with_section_addresses(|name| (name == ".text").then_some(base)));
    let area = function(&dwarf, "area");
    assert_eq!((area.entry, area.ranges.len()), (FileAddress(base), 2));
    let table = dwarf.lines_of(&area).unwrap().table;
    let rows: Vec<_> = area.ranges.iter().flat_map(|code| table.rows_in(code.clone())).collect();
    assert!(rows.len() >= 6);
    assert!(rows.iter().all(|row| dwarf.cfi().return_address(row.address).is_some()));
}

#[test]
fn unwinding_a_snapshot_agrees_with_backtrace() {
    let scratch = Scratch::with_fixtures("debug_info");
    for compiler in ["gcc -O2", "gcc -O0", "clang-19 -O2"] {
        let output = scratch.sh(&format!("{compiler} snapshot.c -o snapshot && ./snapshot"));
        let hex = |word: &str| u64::from_str_radix(word, 16).unwrap();
        let lines = |label| output.lines().filter_map(move |line: &str| line.strip_prefix(label));
        let numbers =
            |label| lines(label).flat_map(str::split_whitespace).map(hex).collect::<Vec<_>>();
        let objects: BTreeMap<u64, Cfi> = lines("object ")
            .filter_map(|line| {
                let (bias, path) = line.split_once(' ')?;
                Some((hex(bias), Cfi::new(&Arc::new(Elf::open(&scratch.join(path)).ok()?))))
            })
            .collect();
        let [pc, stack_pointer, frame_pointer] = numbers("registers")[..] else {
            panic!("{output}")
        };
        let stack: Vec<u8> = numbers("stack").iter().map(|byte| *byte as u8).collect();
        let object_at =
            |Address(pc)| objects.range(..=pc).next_back().map(|(bias, cfi)| (cfi, Bias(*bias)));

        let snapshot =
            Snapshot { pc: Address(pc), stack_pointer, frame_pointer, link: 0, stack: &stack };
        let whole = unwind(snapshot, object_at);
        assert_eq!(
            whole,
            Vec::from_iter(numbers("callers").into_iter().map(Address)),
            "{compiler}"
        );
        let cut = unwind(Snapshot { stack: &stack[..stack.len() / 2], ..snapshot }, object_at);
        assert!(cut.len() < whole.len() && whole.starts_with(&cut));
    }
}
