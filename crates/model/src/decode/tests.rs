use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::interpret::Machine;
use crate::{Expr, Plan, Read, Reg};

const INT: Shape = Shape::Int { size: 4, signed: true };

fn name_code(address: u64) -> Option<(String, u64)> {
    (0x4000..0x4010).contains(&address).then(|| ("walk".to_owned(), address - 0x4000))
}

/// Decodes a value that is the first argument, where address 0x1000 holds `abcdef` and the memory ends.
fn in_register(shape: Shape, word: u64, more: &[Read]) -> Value {
    let mut machine = Machine { memory: vec![(0x1000, b"abcdef".into())], ..Machine::default() };
    machine.arguments = vec![word];
    let reads = [&[Read::Word(Expr::Argument(0))], more].concat();
    let plan = Plan { reads, ..Plan::default() };
    let source = Source::Pieces(vec![Piece::Read { read: 0, offset: 0, size: 8 }]);
    let payload = machine.run(&plan).unwrap();
    decode(
        &Field { name: "".into(), shape, source },
        &Readings::new(&plan, &payload),
        &mut name_code,
    )
}

fn text(text: &str, cut: bool) -> Value {
    Value::Text { bytes: text.into(), cut }
}

fn member(bit_offset: u32, bit_size: Option<u8>, shape: Shape) -> Member {
    Member { name: "m".into(), bit_offset, bit_size, shape }
}

#[test]
fn the_unused_bits_of_a_register_are_ignored() {
    assert_eq!(in_register(INT, 0x1234_5678_ffff_fffe, &[]), Value::Signed(-2));
    assert_eq!(in_register(Shape::Bool { size: 1 }, 0x100, &[]), Value::Bool(false));
    let errno = Shape::OrErrno { size: 4, otherwise: INT.into() };
    assert_eq!(in_register(errno, 0xffff_ffef, &[]), Value::Errno(-17));
}

#[test]
fn a_string_is_text_only_as_far_as_it_was_read() {
    let read = |limit| [Read::Text { address: Expr::Argument(0), limit }];
    assert_eq!(in_register(Shape::CString, 0x1000, &read(3)), text("abc", true));
    assert_eq!(in_register(Shape::CString, 0x1004, &read(9)), text("ef", true));
    assert_eq!(in_register(Shape::CString, 0, &read(9)), Value::Null);
    assert_eq!(in_register(Shape::CString, 16, &read(9)), unavailable("unreadable memory at 0x10"));
    let other = Read::Bytes { address: Expr::Argument(0), length: Expr::Const(2), limit: 2 };
    assert_eq!(in_register(Shape::CString, 0x1000, &[other]), Value::Pointer(0x1000));
}

#[test]
fn odd_integers_use_only_their_own_bits_in_their_own_order() {
    let bit_int = |signed| Shape::BitInt { bits: 7, signed };
    assert_eq!(in_register(bit_int(true), 0x7d, &[]), Value::Signed(-3));
    assert_eq!(in_register(bit_int(false), 0xfd, &[]), Value::Unsigned(0x7d));
    let big_endian = Shape::BigEndian { size: 4, shape: INT.into() };
    assert_eq!(in_register(big_endian, 0x11_feff_ffff, &[]), Value::Signed(-2));
    let either = Shape::NotNegative { size: 1 };
    assert_eq!(in_register(either.clone(), 0x17f, &[]), Value::Unsigned(127));
    assert!(matches!(in_register(either, 0x80, &[]), Value::Unavailable(_)));
}

#[test]
fn wide_text_ends_at_a_whole_unit_of_zeros() {
    let array = |unit| Shape::Wide { unit, text: Shape::CharArray { size: 8 }.into() };
    assert_eq!(in_register(array(2), 0x0041_0000_0100_0041, &[]), text("AĀ", false));
    assert_eq!(in_register(array(2), 0xd83d_de00_d83d, &[]), text("😀\u{fffd}", false));
    assert_eq!(in_register(array(4), 0x41_0001_f600, &[]), text("😀A", false));
    let read = [Read::Bytes { address: Expr::Argument(0), length: Expr::Const(64), limit: 64 }];
    let string = Shape::Wide { unit: 2, text: Shape::CString.into() };
    assert_eq!(in_register(string, 0x1003, &read), text("\u{6564}", true));
}

#[test]
fn code_is_named_by_its_function() {
    let name = |name: &str| Value::Name(name.into());
    assert_eq!(in_register(Shape::FunctionPointer, 0x4000, &[]), name("walk"));
    assert_eq!(in_register(Shape::FunctionPointer, 0x4001, &[]), Value::Pointer(0x4001));
    assert_eq!(in_register(Shape::CodeAddress, 0x4010, &[]), name("walk+0x10"));
}

#[test]
fn flags_are_named_and_other_bits_kept() {
    let names = [(0, "READ"), (1, "WRITE"), (8, "NEW"), (16, "SYNC")]
        .map(|(bits, name)| (bits, name.into()));
    let flags = Shape::Flags { size: 4, choice_mask: 3, names: names.into() };
    assert_eq!(in_register(flags.clone(), 8, &[]), Value::Name("READ|NEW".into()));
    assert_eq!(in_register(flags, 0x51, &[]), Value::Name("WRITE|SYNC|0x40".into()));
}

#[test]
fn only_the_members_in_a_gap_are_unavailable() {
    let shape = Shape::Tuple([member(0, None, INT), member(35, Some(4), INT)].into());
    let source =
        Source::Pieces(vec![Piece::Missing { size: 4 }, Piece::Const([0b110_1000].into())]);
    let field = Field { name: "".into(), shape, source };
    let items = vec![unavailable("not readable here"), Value::Signed(-3)];
    let value = decode(&field, &Readings::new(&Plan::default(), &[]), &mut name_code);
    assert_eq!(value, Value::List { items, cut: false });
}

#[test]
fn a_field_is_found_in_the_record_of_another_plan() {
    let plan = |all: &[Reg]| Plan {
        reads: all.iter().map(|&one| Read::Word(Expr::Reg(one))).collect(),
        ..Plan::default()
    };
    let written = plan(&[Reg(1), Reg(0)]);
    let map = ReadMap::new(&plan(&[Reg(0), Reg(2)]), &written);
    let readings = Readings::new(&written, &[1, 2]).mapped(&map);
    assert_eq!([readings.word(0), readings.word(1)], [Some(2), None]);
}

/// The constants are gcc's for `0.1L`, `-1e30L`, `LDBL_MAX`, `0.1Q` and `1.0Q / 3`.
#[test]
fn wide_floats_get_the_fewest_digits_that_identify_them() {
    for (format, bits, digits) in [
        (FloatFormat::X87, 0x3ffb_cccc_cccc_cccc_cccd, "0.1"),
        (FloatFormat::X87, 0xc062_c9f2_c9cd_0467_4edf, "-1e30"),
        (FloatFormat::X87, 0x7ffe_ffff_ffff_ffff_ffff, "1.189731495357231765e4932"),
        (FloatFormat::X87, 0x4005_c800_0000_0000_0000, "100.0"),
        (FloatFormat::Quad, 0x3ffb_9999_9999_9999_9999_9999_9999_999a, "0.1"),
        (
            FloatFormat::Quad,
            0x3ffd_5555_5555_5555_5555_5555_5555_5555,
            "0.3333333333333333333333333333333333",
        ),
    ] {
        assert_eq!(float::decode(format, bits), Value::WideFloat(digits.into()));
    }
    assert_eq!(
        float::decode(FloatFormat::X87, 0xffff_8000 << 48),
        Value::Double(f64::NEG_INFINITY)
    );
}

/// Small numbers meet each other, and large ones overflow.
fn number() -> impl Strategy<Value = u32> {
    prop_oneof![4 => 0..20u32, 1 => any::<u32>(), 1 => Just(u32::MAX)]
}

fn any_shape() -> impl Strategy<Value = Shape> {
    let leaf = (number(), number(), 0..9).prop_map(|(a, b, kind)| match kind {
        0 => Shape::Int { size: a as u8, signed: b % 2 == 0 },
        1 => Shape::Float(FloatFormat::X87),
        2 => Shape::Float(FloatFormat::Quad),
        3 => Shape::CString,
        4 => Shape::CharArray { size: a },
        5 => Shape::Str { pointer: a, length: b },
        6 => Shape::Stack,
        7 => Shape::Buffer,
        _ => Shape::CodeAddress,
    });
    leaf.prop_recursive(6, 32, 2, |inner| {
        (inner, number(), number(), number(), 0..7).prop_map(|(shape, a, b, c, kind)| {
            let element = Arc::new(shape.clone());
            match kind {
                0 => Shape::Slice {
                    pointer: a,
                    length: b,
                    length_is_end: c % 2 == 0,
                    stride: c,
                    element,
                },
                1 => Shape::Deref { size: a, target: element },
                2 => Shape::At { offset: a, shape: element },
                3 => Shape::Array { count: a.checked_sub(1), stride: b, element },
                4 => Shape::OrErrno { size: a as u8, otherwise: element },
                5 => Shape::Struct(
                    [member(a, Some(b as u8), shape.clone()), member(c, None, shape)].into(),
                ),
                _ => {
                    let arms = [Arm { tag: None, name: "arm".into(), payload: Some(shape) }].into();
                    Shape::Variant { tag_offset: a, tag_size: b as u8, arms }
                }
            }
        })
    })
}

fn parts(value: &Value) -> usize {
    match value {
        Value::Struct(members) => {
            1 + members.iter().map(|(_, member)| parts(member)).sum::<usize>()
        }
        Value::List { items, .. } => 1 + items.iter().map(parts).sum::<usize>(),
        _ => 1,
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_shape_and_any_record_give_a_value_of_bounded_size(
        shape in any_shape(),
        (read, offset, size) in (0..4usize, number(), number()),
        payload in prop::collection::vec(prop_oneof![0..40u64, any::<u64>()], 0..24),
    ) {
        let address = Expr::Const(0);
        let bytes = Read::Bytes { address: address.clone(), length: Expr::Const(0), limit: 0 };
        let plan = Plan { reads: vec![bytes, Read::FloatStack(0), Read::Text { address, limit: 0 }], ..Plan::default() };
        let pieces = vec![Piece::Read { read, offset, size }, Piece::Missing { size }];
        for source in [Source::Pieces(pieces), Source::Whole(read)] {
            let field = Field { name: "".into(), shape: shape.clone(), source };
            prop_assert!(parts(&decode(&field, &Readings::new(&plan, &payload), &mut name_code)) <= 2 * FUEL);
        }
    }
}
