//! Checks compiled expressions against gimli's evaluator, which runs them on concrete values.

use callscope_arch::x86_64;
use callscope_model::interpret;
use gimli::constants as c;
use gimli::{DwOp, EvaluationResult, Value};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::cfi::AtInstruction;

const ENCODING: Encoding = Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 5 };

#[rustfmt::skip]
const WITHOUT_OPERANDS: [DwOp; 22] = [
    c::DW_OP_dup, c::DW_OP_drop, c::DW_OP_over, c::DW_OP_swap, c::DW_OP_rot, c::DW_OP_abs,
    c::DW_OP_and, c::DW_OP_div, c::DW_OP_minus, c::DW_OP_mod, c::DW_OP_mul, c::DW_OP_neg,
    c::DW_OP_not, c::DW_OP_or, c::DW_OP_plus, c::DW_OP_xor, c::DW_OP_eq, c::DW_OP_ge, c::DW_OP_gt,
    c::DW_OP_le, c::DW_OP_lt, c::DW_OP_ne,
];

fn expression(bytes: &[u8]) -> Expression<Bytes> {
    Expression(callscope_elf::Storage::buffer(bytes.to_vec()))
}

fn compile(bytes: &[u8]) -> Result<Location, Reason> {
    Program::parse(expression(bytes), ENCODING)?
        .location(&AtInstruction { registers: &x86_64::REGISTERS, address: FileAddress::ZERO })
}

fn push() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![
        (0..16_u8, 0..128_u8)
            .prop_map(|(register, offset)| vec![c::DW_OP_breg0.0 + register, offset]),
        any::<u8>().prop_map(|value| vec![c::DW_OP_const1s.0, value]),
    ]
}

fn operation() -> impl Strategy<Value = Vec<u8>> {
    let shifts = prop::sample::select(vec![c::DW_OP_shl, c::DW_OP_shr, c::DW_OP_shra]);
    prop_oneof![
        3 => push(),
        6 => prop::sample::select(&WITHOUT_OPERANDS[..]).prop_map(|op| vec![op.0]),
        1 => (0..70_u8, shifts).prop_map(|(count, op)| vec![c::DW_OP_const1u.0, count, op.0]),
        1 => Just(vec![c::DW_OP_bra.0, 1, 0, c::DW_OP_not.0]),
    ]
}

fn by_gimli(bytes: &[u8], registers: &[u64; 17]) -> Option<u64> {
    let mut evaluation = expression(bytes).evaluation(ENCODING);
    let mut state = evaluation.evaluate().ok()?;
    while let EvaluationResult::RequiresRegister { register, .. } = state {
        let value = registers[usize::from(register.0)];
        state = evaluation.resume_with_register(Value::Generic(value)).ok()?;
    }
    evaluation.value_result()?.to_u64(u64::MAX).ok()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_compiled_expression_has_the_value_that_gimli_computes(
        start in prop::collection::vec(push(), 4),
        rest in prop::collection::vec(operation(), 0..7),
        registers in prop::array::uniform17(prop_oneof![any::<u64>(), 0..3_u64]),
    ) {
        let bytes = [start, rest].concat().concat();
        match (by_gimli(&bytes, &registers), compile(&bytes)) {
            (Some(expected), Ok(Location::Whole(Storage::Memory(expr)))) => {
                let registers = (0..).map(Reg).zip(registers).collect();
                let machine = interpret::Machine { registers, ..interpret::Machine::default() };
                prop_assert_eq!(machine.evaluate(&expr), Some(expected));
            }
            (None, _) | (_, Err(TOO_COMPLEX)) => {}
            // A branch that is not taken may be the one that makes no sense.
            (Some(_), other) => prop_assert!(bytes.contains(&c::DW_OP_bra.0), "{other:?}"),
        }
    }
}

#[test]
fn a_missing_piece_costs_only_itself() {
    let piece = c::DW_OP_piece.0;
    let bytes = [c::DW_OP_reg5.0, piece, 4, piece, 2, c::DW_OP_reg17.0, piece, 8];
    let expected = vec![
        (Storage::Value(Expr::Reg(x86_64::RDI)), 4),
        (Storage::Missing, 2),
        (Storage::Vector(0), 8),
    ];
    assert_eq!(compile(&bytes), Ok(Location::Pieces(expected)));
}

#[test]
fn endless_and_exploding_expressions_are_refused() {
    assert_eq!(compile(&[c::DW_OP_skip.0, 0xfd, 0xff]), Err(TOO_COMPLEX));
    let squares = [c::DW_OP_dup.0, c::DW_OP_mul.0].repeat(60);
    assert_eq!(compile(&[&[c::DW_OP_breg0.0, 0], &squares[..]].concat()), Err(TOO_COMPLEX));
}
