//! The limits of the decoder, and what it makes of other versions' bytes.

use std::sync::Arc;

use callscope_model::{BinaryOp, Expr, Member, Object, ObjectId, Read, Reg, Shape, record};

use super::decoder::MAX_DEPTH;
use super::*;
use crate::allowance::Allowance;

fn decoder(bytes: &[u8], version: Version) -> Decoder<'_> {
    Decoder::new(bytes, version, Allowance::default())
}

fn read_back<T: Wire>(out: &Encoder) -> Result<T> {
    let mut input = decoder(&out.bytes, Version::NEWEST);
    input.set_pool(&out.pool)?;
    input.get()
}

fn round_trip<T: Wire>(value: &T) -> Result<T> {
    let mut out = Encoder::default();
    value.put(&mut out);
    read_back(&out)
}

#[test]
fn nesting_is_limited() {
    let loads = |depth| (0..depth).fold(Expr::Const(0), |expr, _| expr.load(8));
    assert_eq!(round_trip(&loads(MAX_DEPTH)).ok(), Some(loads(MAX_DEPTH)));
    assert!(round_trip(&loads(MAX_DEPTH + 1)).is_err());
}

#[test]
fn nesting_is_limited_when_built_from_values_already_read() {
    let wrap = |shape: &Shape| Some(Shape::At { offset: 0, shape: Arc::new(shape.clone()) });
    let ladder = |steps| std::iter::successors(Some(Shape::Pointer), wrap).take(steps).collect();
    assert!(round_trip::<Vec<Shape>>(&ladder(MAX_DEPTH as usize + 1)).is_ok());
    assert!(round_trip::<Vec<Shape>>(&ladder(MAX_DEPTH as usize + 2)).is_err());
}

#[test]
fn a_shape_that_doubles_at_each_level_is_refused() {
    let doubled = |levels: usize| {
        let mut out = Encoder::default();
        let member =
            Member { name: "".into(), bit_offset: 0, bit_size: None, shape: Shape::Pointer };
        Shape::Struct([member].into()).put(&mut out);
        for _ in 0..levels {
            // The bytes are the tag of a struct, the number of its members, and their end.
            let member = [&[0, 0, 0], &out.bytes[..], &[0]].concat();
            out.bytes.truncate(1);
            out.put_shared(|out| out.bytes.extend([&[2], &member[..], &member[..]].concat()));
            out.end_fields();
        }
        read_back::<Shape>(&out).is_ok()
    };
    assert!(doubled(8));
    assert!(!doubled(60));
}

#[test]
fn version_1_registers_become_dwarf_numbers_and_argument_indexes() {
    let read = |bytes: &[u8]| decoder(bytes, Version::One).get::<Expr>();
    // rdx, rsp, rdi and the flags.
    for (stored, dwarf) in [(2, 1), (4, 7), (7, 5), (16, 49)] {
        assert_eq!(read(&[1, stored]), Ok(Expr::Reg(Reg(dwarf))));
    }
    assert_eq!(read(&[5, 6]), Ok(Expr::Entry(1)));
    assert_eq!(read(&[12, 0]), Err(Malformed));
}

#[test]
fn an_added_field_is_stored_only_if_it_is_set() {
    let read = |bytes: &[u8], version| decoder(bytes, version).get::<Object>();
    let plain =
        Object { id: ObjectId(7), path: "".into(), build_id: [].into(), symbols: Vec::new() };
    assert_eq!(read(&[7, 0], Version::One), Ok(plain.clone()));
    for (object, bytes) in [
        (plain.clone(), &[7, 0, 0][..]),
        (Object { path: "/a".into(), ..plain }, &[7, 0, 1, 3, 2, b'/', b'a', 0]),
    ] {
        let mut out = Encoder::default();
        object.put(&mut out);
        assert_eq!(out.bytes, bytes);
        assert_eq!(read(bytes, Version::Two), Ok(object));
    }
    assert_eq!(read(&[7, 0, 99, 1, 1, 0], Version::Two), Err(Flaw::Unknown));
}

#[test]
fn an_item_of_a_later_release_is_stepped_over() {
    let mut input = decoder(&[3, 99, 1, 2, 3, 0, 5, 0], Version::Two);
    assert_eq!(input.get_item::<Expr>(), Ok(None));
    assert_eq!(input.get_item(), Ok(Some(Expr::Const(5))));
}

/// Records do not say where their reads begin, so this is as fixed as the tags are.
#[test]
fn each_stored_read_takes_the_words_that_it_always_has() {
    let words = |bytes: &[u8]| {
        let read = Read::Word(decoder(bytes, Version::Two).get().unwrap());
        record::words_of(&read).0
    };
    for tag in [0, 1, 2, 3, 12, 13] {
        assert_eq!(words(&[tag, 1, 0]), 1, "{tag}");
    }
    assert_eq!([4, 14, 15, 16].map(|tag| words(&[tag, 0])), [1, 2, 1, 1]);
    assert_eq!(words(&[5, 1, 0]), 2);
    assert_eq!(words(&[6, 4, 0, 8, 0]), 2);
    assert_eq!(words(&[7, 0, 4, 0, 4, 0, 0]), 1);
    assert_eq!(words(&[10, 4, 0, 0, 0, 0]), 2);
    assert_eq!(words(&[11, 0, 0, 0]), 1);
    for op in 0..=18 {
        let divides = (3..=6).contains(&op);
        assert_eq!(words(&[8, op, 0, 4, 0, 4, 0, 0]), 1 + usize::from(divides), "{op}");
    }
    assert_eq!(decoder(&[3, 0], Version::Two).get(), Ok(BinaryOp::DivSigned));
}
