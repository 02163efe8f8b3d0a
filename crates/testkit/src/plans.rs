//! Random plans, for testing each processor's stubs against the reference interpreter.

use callscope_model::record::Reading;
use callscope_model::{BinaryOp, Expr, FileAddress, Plan, Read, Reg, TextTest, UnaryOp};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

/// The size of the pages that plans read.
pub const PAGE: usize = 4096;
/// The one vector register that plans read.
pub const VECTOR: u8 = 3;

/// A runner that tries the same cases each time.
pub fn seeded(cases: u32) -> TestRunner {
    let rng_seed = RngSeed::Fixed(1);
    TestRunner::new(Config { cases, rng_seed, failure_persistence: None, ..Config::default() })
}

/// Two pages of short strings. Put between two that cannot be read, reads run into their edges.
pub fn memory() -> Vec<u8> {
    (0..2 * PAGE).map(|at| if at % 61 == 60 { 0 } else { b'a' + (at % 3) as u8 }).collect()
}

/// A value for a register or a constant.
pub fn number() -> impl Strategy<Value = u64> {
    prop_oneof![0..70u64, any::<u64>(), Just(u64::MAX), Just(1 << 63)]
}

fn address(start: u64) -> BoxedStrategy<Expr> {
    let near_an_edge = (0..3u64, -70..70i64)
        .prop_map(move |(page, by)| (start + page * PAGE as u64).wrapping_add_signed(by));
    prop_oneof![9 => near_an_edge, 1 => Just(0), 1 => Just(u64::MAX), 1 => Just(1 << 50)]
        .prop_map(Expr::Const)
        .boxed()
}

fn expr(start: u64, registers: &[Reg]) -> BoxedStrategy<Expr> {
    use BinaryOp::*;
    let text = "[abc\0]{0,3}".prop_map(|text: String| TextTest { prefix: text.into() });
    let leaf = prop_oneof![
        number().prop_map(Expr::Const),
        number().prop_map(FileAddress).prop_map(Expr::Address),
        prop::sample::select(registers.to_vec()).prop_map(Expr::Reg),
        Just(Expr::Vector(VECTOR)),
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

/// Plans that read these registers, [`VECTOR`], and the [`memory`] at `start`.
pub fn plan(start: u64, registers: &[Reg]) -> impl Strategy<Value = Plan> + use<> {
    let expr = expr(start, registers);
    let read = prop_oneof![
        3 => expr.clone().prop_map(Read::Word),
        1 => Just(Read::Vector { register: VECTOR, size: 8 }),
        1 => (address(start), expr.clone(), 0..200u32).prop_map(|(address, length, limit)| Read::Bytes { address, length, limit }),
        1 => (address(start), 0..80u32).prop_map(|(address, limit)| Read::Text { address, limit }),
    ];
    (prop::option::weighted(0.3, expr), prop::collection::vec(read, 0..5))
        .prop_map(|(condition, reads)| Plan { condition, reads, keeps_arguments: false })
}

/// What a record's payload holds for each of a plan's reads.
pub fn readings<'a>(plan: &Plan, mut payload: &'a [u64]) -> Vec<Reading<'a>> {
    let mut readings = Vec::new();
    for read in &plan.reads {
        let (reading, rest) = Reading::split(read, payload).expect("a whole reading");
        readings.push(reading);
        payload = rest;
    }
    assert!(payload.is_empty());
    readings
}
