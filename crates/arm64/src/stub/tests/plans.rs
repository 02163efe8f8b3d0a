//! Generated stubs against the reference interpreter.

use std::sync::atomic::Ordering::Relaxed;

use callscope_arch::arm64;
use callscope_contract::ring::GAP_SITE;
use callscope_contract::{Header, Hook, Recipe};
use callscope_model::{Expr, Plan, Read, Record, Reg, SiteId, interpret};
use callscope_testkit::plans::{self, VECTOR, readings};
use proptest::prelude::*;

use super::machine::{BIAS, MEMORY, Machine, SITE};
use crate::step::Cpu;

fn any_cpu() -> Cpu {
    Machine::cpu([MEMORY; 32], 0)
}

fn reading_text() -> Plan {
    let text = Read::Text { address: Expr::Argument(0), limit: 8 };
    Plan { reads: vec![text, Read::Comm], ..Plan::default() }
}

#[test]
fn stubs_record_what_the_interpreter_does_and_change_no_register() {
    let registers = Vec::from_iter((0..31).map(Reg).chain([arm64::FLAGS]));
    let check = |(plan, mut values): (Plan, [u64; 32])| {
        values[31] &= arm64::FLAGS_MASK;
        let memory = vec![(MEMORY, plans::memory())];
        let mut reference = interpret::Machine { bias: BIAS, memory, ..Default::default() };
        reference.registers.extend(registers.iter().copied().zip(values));
        reference.vectors[usize::from(VECTOR)][..8].copy_from_slice(&values[0].to_le_bytes());

        let mut machine = Machine::new();
        machine.vector = values[0];
        machine.run(Recipe::recording(&plan), Machine::cpu(values, values[31]));
        let written = machine.written();
        let record = Record::split(&written).inspect(|(_, rest)| assert!(rest.is_empty()));
        let expected = reference.run(&plan);
        prop_assert_eq!(
            record.map(|(record, _)| (record.site(), readings(&plan, record.payload()))),
            expected.as_deref().map(|payload| (SITE, readings(&plan, payload)))
        );
        Ok(())
    };
    let cases = (plans::plan(MEMORY, &registers), prop::array::uniform32(plans::number()));
    plans::seeded(1500).run(&cases, check).unwrap();
}

#[test]
fn a_stub_waits_for_room() {
    let mut machine = Machine::new();
    let full = machine.ring().bytes();
    machine.ring().block.cursor.store(full, Relaxed);
    machine.run(Recipe::recording(&reading_text()), any_cpu());
    assert_eq!(machine.ring().block.consumed.load(Relaxed), full);
    assert!(machine.ring().committed() > full);
}

#[test]
fn a_loss_is_counted_and_noted_before_the_next_record() {
    let plan = reading_text();
    let mut machine = Machine::new();
    machine.ring().block.claimed.store(1, Relaxed);
    machine.run(Recipe::recording(&plan), any_cpu());
    assert_eq!((machine.ring().committed(), machine.ring().block.lost.load(Relaxed)), (0, 1));

    machine.ring().block.claimed.store(0, Relaxed);
    machine.run(Recipe::recording(&plan), any_cpu());
    let written = machine.written();
    let (gap, rest) = Record::split(&written).unwrap();
    assert_eq!((gap.site(), written[2]), (SiteId(GAP_SITE), 1));
    assert_eq!(Record::split(rest).unwrap().0.site(), SITE);
}

#[test]
fn a_thread_pointer_that_leads_to_no_block_is_counted() {
    let mut machine = Machine::new();
    for thread_pointer in [0, 64, MEMORY] {
        machine.run(Recipe::recording(&reading_text()), Cpu { thread_pointer, ..any_cpu() });
    }
    assert_eq!(Header::at(&machine.pool).foreign.load(Relaxed), 3);
    assert_eq!(machine.ring().committed(), 0);
}

#[test]
fn unmapping_a_short_range_voids_only_its_regions() {
    const REGION: u64 = 1 << Header::REGION_BITS;
    let voided = |start: u64, length: u64| {
        let (mut machine, mut cpu, plan) = (Machine::new(), any_cpu(), Plan::default());
        cpu.general[..2].copy_from_slice(&[start, length]);
        machine.run(Recipe { hook: Some(Hook::UnmapRange), ..Recipe::recording(&plan) }, cpu);
        let header = Header::at(&machine.pool);
        let regions = (0..256).filter(|region| header.region_unmaps[*region].load(Relaxed) != 0);
        (regions.collect::<Vec<_>>(), header.unmaps.load(Relaxed))
    };
    assert_eq!(voided(259 * REGION, 4096), (vec![3], 0));
    assert_eq!(voided(4 * REGION - 4096, 8192), (vec![3, 4], 0));
    assert_eq!(voided(REGION, 2 * REGION), (vec![], 1));
}
