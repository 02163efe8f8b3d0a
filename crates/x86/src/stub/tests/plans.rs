//! Generated stubs against the reference interpreter.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use callscope_arch::x86_64;
use callscope_contract::{Header, Hook, Recipe, STACK_BYTES};
use callscope_model::interpret::Machine;
use callscope_model::{Bias, Expr, Plan, Read, Record, SiteId};
use callscope_testkit::plans::{self, PAGE, number, readings};
use iced_x86::code_asm::*;
use proptest::prelude::*;
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use crate::stub::bench::Bench;

const BIAS: u64 = 0x1234_5000;
/// Every register but the stack pointer, in machine order.
const REGISTERS: [AsmRegister64; 15] =
    [rax, rcx, rdx, rbx, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15];

/// Two readable pages between two that are not, so that reads run into the edges.
fn guarded_memory() -> (u64, Vec<u8>) {
    let bytes = plans::memory();
    // SAFETY: the mapping is new, and the copy stays within its two writable pages.
    unsafe {
        let all = mm::mmap_anonymous(
            std::ptr::null_mut(),
            4 * PAGE,
            ProtFlags::empty(),
            MapFlags::PRIVATE,
        )
        .unwrap();
        let start = all.add(PAGE);
        mm::mprotect(start, 2 * PAGE, MprotectFlags::READ | MprotectFlags::WRITE).unwrap();
        start.copy_from(bytes.as_ptr().cast(), bytes.len());
        (start as u64, bytes)
    }
}

/// Code that loads these registers and flags, and code that stores them where `rdi` pointed.
fn harness(values: &[u64; 16]) -> Result<[Vec<u8>; 2], IcedError> {
    let kept = [rbx, rbp, r12, r13, r14, r15, rdi];
    let mut before = CodeAssembler::new(64)?;
    let mut after = CodeAssembler::new(64)?;
    kept.iter().try_for_each(|register| before.push(*register))?;
    before.push(values[15] as i32)?;
    before.popfq()?;
    REGISTERS.iter().zip(values).try_for_each(|(register, value)| before.mov(*register, *value))?;
    before.movq(xmm3, rax)?;

    after.pushfq()?;
    REGISTERS.iter().rev().try_for_each(|register| after.push(*register))?;
    after.mov(rdi, qword_ptr(rsp + 16 * 8))?;
    (0..16).try_for_each(|index| after.pop(qword_ptr(rdi + 8 * index)))?;
    kept.iter().rev().try_for_each(|register| after.pop(*register))?;
    Ok([before.assemble(0)?, after.assemble(0)?])
}

fn written(bench: &Bench) -> Vec<u64> {
    let words = &bench.ring().at(0)[..bench.ring().committed() as usize / 8];
    words.iter().map(|word| word.load(Relaxed)).collect()
}

#[test]
fn stubs_record_what_the_interpreter_does_and_change_no_register() {
    let (start, bytes) = guarded_memory();
    let general = x86_64::GENERAL.into_iter().filter(|it| *it != x86_64::RSP);
    let registers = Vec::from_iter(general.chain([x86_64::FLAGS]));
    let check = |(plan, mut values, at_boundary): (Plan, [u64; 16], bool)| {
        values[15] &= x86_64::FLAGS_MASK;
        let mut machine = Machine {
            bias: Bias(BIAS),
            memory: vec![(start, bytes.clone())],
            ..Machine::default()
        };
        machine.registers.extend(registers.iter().copied().zip(values));
        machine.vectors[3][..8].copy_from_slice(&values[0].to_le_bytes());

        let [before, after] = harness(&values).unwrap();
        let recipe = Recipe { at_boundary, ..Recipe::recording(&plan) };
        let bench = Bench::new(&[(SiteId(7), recipe)], Bias(BIAS), &before, &after).unwrap();
        let mut left = [0u64; 16];
        // SAFETY: the harness restores the registers that it must, and stores 16 words.
        unsafe { bench.call(left.as_mut_ptr()) };
        prop_assert_eq!(&left[..15], &values[..15]);
        prop_assert!(at_boundary || left[15] & x86_64::FLAGS_MASK == values[15]);

        let written = written(&bench);
        let record = Record::split(&written).inspect(|(_, rest)| assert!(rest.is_empty()));
        let expected = machine.run(&plan);
        prop_assert_eq!(
            record.map(|(record, _)| (record.site(), readings(&plan, record.payload()))),
            expected.as_deref().map(|payload| (SiteId(7), readings(&plan, payload)))
        );
        Ok(())
    };
    plans::seeded(1500)
        .run(
            &(plans::plan(start, &registers), prop::array::uniform16(number()), any::<bool>()),
            check,
        )
        .unwrap();
}

/// How far below the stack pointer the stub writes, when it waits for room and asks about a page.
fn stack_used(recipe: Recipe<'_>) -> u64 {
    const WORDS: i32 = 128;
    let mut before = CodeAssembler::new(64).unwrap();
    let mut after = CodeAssembler::new(64).unwrap();
    for index in 0..WORDS {
        before.mov(qword_ptr(rsp - 8 * (index + 1)), 0x5a5a).unwrap();
        after.mov(rax, qword_ptr(rsp - 8 * (index + 1))).unwrap();
        after.mov(qword_ptr(rdi + 8 * index), rax).unwrap();
    }
    let [before, after] = [before, after].map(|mut code| code.assemble(0).unwrap());
    let bench = Bench::new(&[(SiteId(1), recipe)], Bias(0), &before, &after).unwrap();
    let block = bench.ring().block;
    block.drops.store(0, Relaxed);
    block.cursor.store(bench.ring().bytes(), Relaxed);
    let mut below = [0; WORDS as usize];
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while block.waiting.load(Relaxed) == 0 {
                std::thread::yield_now();
            }
            block.consumed.store(block.cursor.load(Relaxed), Relaxed);
        });
        // SAFETY: the function changes only `rax`, and stores that many words.
        unsafe { bench.call(below.as_mut_ptr()) };
    });
    8 * (below.iter().rposition(|word| *word != 0x5a5a).unwrap() as u64 + 1)
}

#[test]
fn a_stub_keeps_within_its_share_of_the_stack() {
    let text = Read::Text { address: Expr::Argument(0), limit: 8 };
    let plan = Plan { reads: vec![text, Read::Comm, Read::Stack], ..Plan::default() };
    assert!(stack_used(Recipe { at_boundary: true, ..Recipe::recording(&plan) }) <= STACK_BYTES);
    assert!((128..=128 + STACK_BYTES).contains(&stack_used(Recipe::recording(&plan))));
}

#[test]
fn a_stub_that_finds_the_block_claimed_counts_a_loss() {
    let plan = Plan { reads: vec![Read::Comm], ..Plan::default() };
    let bench = Bench::new(&[(SiteId(1), Recipe::recording(&plan))], Bias(0), &[], &[]).unwrap();
    let block = bench.ring().block;
    block.claimed.store(1, Relaxed);
    // SAFETY: the function is nothing but a probe.
    unsafe { bench.call(std::ptr::null_mut()) };
    assert_eq!(bench.ring().committed(), 0);
    assert_eq!(block.lost.load(Relaxed), 1);
    assert!(block.saved.iter().all(|word| word.load(Relaxed) == 0));
}

#[test]
fn unmapping_a_short_range_voids_only_its_regions() {
    const REGION: u64 = 1 << Header::REGION_BITS;
    let voided = |start: u64, length: u64| {
        let plan = Plan::default();
        let hook = Recipe { hook: Some(Hook::UnmapRange), ..Recipe::recording(&plan) };
        let mut before = CodeAssembler::new(64).unwrap();
        before.mov(rdi, start).unwrap();
        before.mov(rsi, length).unwrap();
        let before = before.assemble(0).unwrap();
        let bench = Bench::new(&[(SiteId(1), hook)], Bias(0), &before, &[]).unwrap();
        // SAFETY: the function changes only two registers that it need not keep.
        unsafe { bench.call(std::ptr::null_mut()) };
        let header = Header::at(bench.pool());
        let regions = (0..256).filter(|region| header.region_unmaps[*region].load(Relaxed) != 0);
        (regions.collect::<Vec<_>>(), header.unmaps.load(Relaxed))
    };
    assert_eq!(voided(259 * REGION, 4096), (vec![3], 0));
    assert_eq!(voided(4 * REGION - 4096, 8192), (vec![3, 4], 0));
    assert_eq!(voided(REGION, 2 * REGION), (vec![], 1));
}
