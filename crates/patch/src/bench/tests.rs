//! Generated stubs against the reference interpreter.

use callscope_arch::x86_64;
use callscope_model::Bias;
use callscope_model::interpret::Machine;
use callscope_model::record::Reading;
use callscope_model::{BinaryOp, Record, TextTest, UnaryOp};
use iced_x86::code_asm::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use rustix::mm;

use super::*;

const PAGE: usize = 4096;
const BIAS: u64 = 0x1234_5000;
/// Every register but the stack pointer, in machine order.
const REGISTERS: [AsmRegister64; 15] =
    [rax, rcx, rdx, rbx, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15];

/// Two readable pages between two that are not, so that reads run into the edges.
fn guarded_memory() -> (u64, Vec<u8>) {
    let bytes: Vec<u8> =
        (0..2 * PAGE).map(|at| if at % 61 == 60 { 0 } else { b'a' + (at % 3) as u8 }).collect();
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

fn number() -> impl Strategy<Value = u64> {
    prop_oneof![0..70u64, any::<u64>(), Just(u64::MAX), Just(1 << 63)]
}

fn address(start: u64) -> BoxedStrategy<Expr> {
    let near_an_edge = (0..3u64, -70..70i64)
        .prop_map(move |(page, by)| (start + page * PAGE as u64).wrapping_add_signed(by));
    prop_oneof![9 => near_an_edge, 1 => Just(0), 1 => Just(u64::MAX), 1 => Just(1 << 50)]
        .prop_map(Expr::Const)
        .boxed()
}

fn expr(start: u64) -> BoxedStrategy<Expr> {
    use BinaryOp::*;
    let registers = x86_64::GENERAL
        .into_iter()
        .filter(|register| *register != x86_64::RSP)
        .chain([x86_64::FLAGS]);
    let text = "[abc\0]{0,3}".prop_map(|text: String| TextTest { prefix: text.into() });
    let leaf = prop_oneof![
        number().prop_map(Expr::Const),
        number().prop_map(FileAddress).prop_map(Expr::Address),
        prop::sample::select(registers.collect::<Vec<_>>()).prop_map(Expr::Reg),
        Just(Expr::Vector(3)),
        (address(start), 0..4u8).prop_map(|(address, log)| address.load(1 << log)),
        (address(start), text).prop_map(|(address, test)| Expr::TextIs(Box::new(address), test)),
    ];
    #[rustfmt::skip]
    const OPS: [BinaryOp; 19] = [
        Add, Sub, Mul, DivSigned, DivUnsigned, RemSigned, RemUnsigned, And, Or, Xor, Shl, Shr, Sar,
        Eq, Ne, LtSigned, LeSigned, LtUnsigned, LeUnsigned,
    ];
    let composite = |part: BoxedStrategy<Expr>| {
        let extension = (any::<bool>(), 0..3u8).prop_map(|(signed, log)| {
            [UnaryOp::ZeroExtend, UnaryOp::SignExtend][usize::from(signed)](1 << log)
        });
        prop_oneof![
            4 => (prop::sample::select(&OPS[..]), part.clone(), part.clone()).prop_map(|(op, a, b)| Expr::binary(op, a, b)),
            1 => (extension, part.clone()).prop_map(|(op, a)| Expr::Unary(op, Box::new(a))),
            1 => [part.clone(), part.clone(), part].prop_map(|parts| Expr::Select(Box::new(parts))),
        ]
    };
    leaf.prop_recursive(3, 12, 3, composite).boxed()
}

fn plan(start: u64) -> impl Strategy<Value = Plan> {
    let read = prop_oneof![
        3 => expr(start).prop_map(Read::Word),
        1 => Just(Read::Vector { register: 3, size: 8 }),
        1 => (address(start), expr(start), 0..200u32).prop_map(|(address, length, limit)| Read::Bytes { address, length, limit }),
        1 => (address(start), 0..80u32).prop_map(|(address, limit)| Read::Text { address, limit }),
    ];
    (prop::option::weighted(0.3, expr(start)), prop::collection::vec(read, 0..5))
        .prop_map(|(condition, reads)| Plan { condition, reads, keeps_arguments: false })
}

/// Code that loads these registers and flags, and code that stores them where `rdi` pointed.
fn harness(values: &[u64; 16]) -> Result<[Vec<u8>; 2], IcedError> {
    let kept = [rbx, rbp, r12, r13, r14, r15, rdi];
    let (mut before, mut after) = (CodeAssembler::new(64)?, CodeAssembler::new(64)?);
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

fn readings<'a>(plan: &Plan, mut payload: &'a [u64]) -> Vec<Reading<'a>> {
    let mut next =
        |read| Reading::split(read, payload).map(|(reading, rest)| (payload = rest, reading).1);
    let readings = plan.reads.iter().map(|read| next(read).unwrap()).collect();
    assert!(payload.is_empty());
    readings
}

#[test]
fn stubs_record_what_the_interpreter_does_and_change_no_register() {
    let (start, bytes) = guarded_memory();
    let config = Config {
        cases: 1500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let check = |(plan, mut values, at_boundary): (Plan, [u64; 16], bool)| {
        values[15] &= x86_64::FLAGS_MASK;
        let mut machine = Machine {
            bias: Bias(BIAS),
            memory: vec![(start, bytes.clone())],
            ..Machine::default()
        };
        let set =
            x86_64::GENERAL.into_iter().filter(|it| *it != x86_64::RSP).chain([x86_64::FLAGS]);
        machine.registers.extend(set.zip(values));
        machine.vectors[3][..8].copy_from_slice(&values[0].to_le_bytes());

        let [before, after] = harness(&values).unwrap();
        let bench =
            Bench::new(&[point(7, Role::Entry, plan.clone(), at_boundary)], BIAS, &before, &after)
                .unwrap();
        let mut left = [0u64; 16];
        // SAFETY: the harness restores the registers that it must, and stores 16 words.
        unsafe { bench.call(left.as_mut_ptr()) };
        prop_assert_eq!(&left[..15], &values[..15]);
        prop_assert!(at_boundary || left[15] & x86_64::FLAGS_MASK == values[15]);

        let own = bench.pool.block(0);
        let written: Vec<_> = own.ring_at(0)[..own.get(block::HEAD) as usize / 8]
            .iter()
            .map(|word| word.load(Relaxed))
            .collect();
        let record = Record::split(&written).inspect(|(_, rest)| assert!(rest.is_empty()));
        let expected = machine.run(&plan);
        prop_assert_eq!(
            record.map(|(record, _)| (record.site(), readings(&plan, record.payload()))),
            expected.as_deref().map(|payload| (SiteId(7), readings(&plan, payload)))
        );
        Ok(())
    };
    TestRunner::new(config)
        .run(&(plan(start), prop::array::uniform16(number()), any::<bool>()), check)
        .unwrap();
}
