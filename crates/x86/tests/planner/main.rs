//! Patches random programs and runs them.

mod machine;
mod program;
mod shapes;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;

use callscope_code::module::{Bounds, Description, Memory, Module as _, Probe, Tactic, Want};
use callscope_contract::Emitted;
use callscope_model::{Bias, FileAddress};
use callscope_x86::{Module, Planner};
use iced_x86::code_asm::CodeAssembler;
use machine::Machine;
use program::{END, Function, Image, assemble};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

struct Bytes(Vec<u8>);

impl Memory for Bytes {
    fn bytes_from(&self, address: FileAddress) -> &[u8] {
        self.0.get(address.0 as usize..).unwrap_or_default()
    }
}

fn in_file(range: &Range<u64>) -> Range<FileAddress> {
    FileAddress(range.start)..FileAddress(range.end)
}

fn module(image: &Image) -> Module {
    let bounds = image.functions.iter().map(|range| Bounds { range: in_file(range), parent: None });
    let description = Description {
        extent: in_file(&(0..END)),
        code: vec![in_file(&image.code)],
        functions: bounds.collect(),
        entries: vec![FileAddress(image.code.start)],
        ..Description::default()
    };
    Module::new(Box::new(Bytes(image.bytes.clone())), description)
}

fn runner(cases: u32) -> TestRunner {
    let rng_seed = RngSeed::Fixed(1);
    TestRunner::new(Config { cases, rng_seed, failure_persistence: None, ..Config::default() })
}

/// Plans a probe at each chosen spot. Returns those that are sure to fire, and how they are reached.
fn patch(image: &Image, chosen: &[bool], bias: u64) -> (Vec<(usize, Tactic)>, Emitted) {
    patch_some(image, chosen, None, bias)
}

/// The same, but the plan is then reduced to the probes that are `kept`, if that is given.
fn patch_some(
    image: &Image,
    chosen: &[bool],
    kept: Option<&[bool]>,
    bias: u64,
) -> (Vec<(usize, Tactic)>, Emitted) {
    let module = module(image);
    let want = |spot: usize| {
        let function = image.entries.binary_search(&spot).map(|index| &image.functions[index + 1]);
        let outline = function
            .map(|function| module.outline(FileAddress(function.start), &[]).expect("sound code"));
        let loops = outline.into_iter().flat_map(|it| it.loops).map(|back| back.address).collect();
        Want { address: FileAddress(image.spots[spot]), loops }
    };
    let spots: Vec<usize> =
        (0..image.spots.len()).filter(|spot| chosen[spot % chosen.len()]).collect();
    let wants: Vec<Want> = spots.iter().copied().map(want).collect();
    let planner = Planner::new(&module, &wants);
    let outcomes = spots
        .into_iter()
        .zip(&wants)
        .filter_map(|(spot, want)| Some((spot, planner.outcome(want).ok()?)));
    let mut granted: Vec<_> =
        outcomes.filter(|(_, tactic)| *tactic != Tactic::DirectCallsOnly).collect();
    let probe = |(spot, _): &(usize, Tactic)| Probe {
        address: FileAddress(image.spots[*spot]),
        is_entry: image.entries.contains(spot),
    };
    let mut plan = planner.finish(&granted.iter().map(probe).collect::<Vec<_>>());
    if let Some(kept) = kept {
        let is_kept = |(spot, _): &(usize, Tactic)| kept[spot % kept.len()];
        plan = plan.reduced(&Vec::from_iter(granted.iter().map(is_kept)));
        granted.retain(is_kept);
    }

    let mut probe_bytes = 0;
    let emitted = plan.emit(Bias(bias), bias + END, &mut |slot, code| {
        let mut assembler = CodeAssembler::new(64).expect("an assembler");
        program::log(&mut assembler, granted[slot.point].0).expect("valid instructions");
        let bytes = assembler.assemble(slot.address).expect("valid instructions");
        probe_bytes += bytes.len();
        code.extend(bytes);
    });
    assert!(emitted.code.len() <= plan.code_size_bound() + probe_bytes);
    (granted, emitted)
}

fn load(image: &Image) -> Machine {
    let machine = Machine::new();
    let bias = machine.bias();
    machine.write(bias, &image.bytes)
}

fn programs() -> impl Strategy<Value = (Vec<Function>, Vec<bool>)> {
    let chosen = |density| prop::collection::vec(prop::bool::weighted(density), 61);
    (program::functions(), prop_oneof![chosen(0.1), chosen(0.5), chosen(1.0)])
}

/// The patched program computes what the original does, with the same return addresses. Its probes
/// fire as logging does that was assembled into it.
#[test]
fn displaced_code_has_the_same_effect() {
    let tactics = RefCell::new(BTreeSet::new());
    let check = |(functions, chosen): (Vec<Function>, Vec<bool>)| {
        let image = assemble(&functions, &|_| false)?;
        let mut machine = load(&image);
        let original = machine.run();
        let (granted, emitted) = patch(&image, &chosen, machine.bias());
        let base = machine.bias() + END;
        machine = machine.write(base, &emitted.code);
        for patch in &emitted.patches {
            machine = machine.write(patch.address.0, &patch.replacement);
        }
        let patched = machine.run();
        prop_assert_eq!(patched.results, original.results);

        let logging = assemble(&functions, &|spot| granted.iter().any(|it| it.0 == spot))?;
        prop_assert_eq!(patched.log, load(&logging).run().log);
        tactics.borrow_mut().extend(granted.iter().map(|(_, tactic)| *tactic));
        Ok(())
    };
    runner(2000).run(&programs(), check).unwrap();
    use Tactic::{Hop, Jump, Pun, Redirect, Rewind, Window};
    assert_eq!(tactics.into_inner(), BTreeSet::from([Jump, Window, Hop, Pun, Rewind, Redirect]));
}

#[test]
fn a_reduced_plan_keeps_the_effect_and_the_probes_that_are_left() {
    let check = |((functions, chosen), kept): ((Vec<Function>, Vec<bool>), Vec<bool>)| {
        let image = assemble(&functions, &|_| false)?;
        let mut machine = load(&image);
        let original = machine.run();
        let bias = machine.bias();
        let (granted, emitted) = patch_some(&image, &chosen, Some(&kept), bias);
        machine = machine.write(bias + END, &emitted.code);
        for patch in &emitted.patches {
            machine = machine.write(patch.address.0, &patch.replacement);
        }
        let patched = machine.run();
        prop_assert_eq!(patched.results, original.results);
        let logging = assemble(&functions, &|spot| granted.iter().any(|it| it.0 == spot))?;
        prop_assert_eq!(patched.log, load(&logging).run().log);
        prop_assert!(patch_some(&image, &chosen, Some(&[false]), bias).1.patches.is_empty());
        Ok(())
    };
    let kept = prop::collection::vec(prop::bool::weighted(0.3), 59);
    runner(400).run(&(programs(), kept), check).unwrap();
}

/// Whoever writes the patches may be killed after any of them.
#[test]
fn the_program_works_after_each_patch() {
    let check = |(functions, chosen): (Vec<Function>, Vec<bool>)| {
        let image = assemble(&functions, &|_| false)?;
        let mut machine = load(&image);
        let original = machine.run();
        let bias = machine.bias();
        let (_, emitted) = patch(&image, &chosen, bias);
        machine = machine.write(bias + END, &emitted.code);
        for patch in &emitted.patches {
            machine = machine.write(patch.address.0, &patch.replacement);
            prop_assert_eq!(&machine.run().results, &original.results);
        }
        Ok(())
    };
    runner(200).run(&programs(), check).unwrap();
}

#[test]
fn nothing_jumps_into_a_window() {
    let check = |(functions, chosen): (Vec<Function>, Vec<bool>)| {
        let image = assemble(&functions, &|_| false)?;
        let (_, emitted) = patch(&image, &chosen, 0);
        let mut patches: Vec<_> = emitted
            .patches
            .iter()
            .map(|it| it.address.0..it.address.0 + it.original.len() as u64)
            .collect();
        patches.sort_by_key(|patch| patch.start);
        prop_assert!(patches.is_sorted_by(|a, b| a.end <= b.start));
        for target in &image.targets {
            prop_assert!(!patches.iter().any(|patch| patch.start < *target && *target < patch.end));
            prop_assert!(!emitted.hops.contains(target));
            prop_assert!(emitted.displaced.iter().all(|it| it.first || it.original.0 != *target));
        }
        Ok(())
    };
    runner(2000).run(&programs(), check).unwrap();
}

/// Files are not trusted: any bytes may be given as code, with any bounds.
#[test]
fn arbitrary_bytes_cause_no_panic() {
    let byte = prop_oneof![
        any::<u8>(),
        prop::sample::select(&[0, 0x90, 0xc3, 0xeb, 0xe8, 0xff, 0x48][..])
    ];
    let bounds = prop::collection::vec((0..300u64, 0..60u64), 0..24);
    let check = |(bytes, bounds): (Vec<u8>, Vec<(u64, u64)>)| {
        let functions: Vec<_> = bounds.iter().map(|(start, size)| *start..start + size).collect();
        let module = module(&Image { bytes, code: 0..280, functions, ..Image::default() });
        let want = |address| {
            let loops = module.outline(address, &[]).unwrap_or_default().loops;
            Want { address, loops: loops.iter().map(|back| back.address).collect() }
        };
        let wants: Vec<Want> = (0..300).map(FileAddress).map(want).collect();
        let planner = Planner::new(&module, &wants);
        let met = wants.iter().filter(|want| planner.outcome(want).is_ok());
        let probes: Vec<Probe> =
            met.map(|want| Probe { address: want.address, is_entry: true }).collect();
        let mut fired = 0;
        planner.finish(&probes).emit(Bias(0), END, &mut |_, _| fired += 1);
        prop_assert_eq!(fired, probes.len());
        Ok(())
    };
    runner(500).run(&(prop::collection::vec(byte, 0..300), bounds), check).unwrap();
}
