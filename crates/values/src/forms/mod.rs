//! The forms in which the parameters of system calls and of library calls are shown.
//!
//! Both have tables that give a parameter its form with `as FORM`. A form is one of those that
//! [`input`] or [`output`] knows, or the name of a set in `constants.txt`.

mod constants;
pub mod fields;

use std::sync::Arc;

use callscope_arch::Linux;
use callscope_model::{Arm, BinaryOp, Expr, Field, Plan, Read, Shape, Source};

pub use self::constants::{constant, constants_shape, number};
use self::fields::{BUFFER_LIMIT, bytes, piece, structure, whole, words};

/// The longest path that the kernel takes.
const PATH_MAX: u32 = 4096;
/// How many of `execve`'s arguments are shown.
const MOST_STRINGS: u32 = 8;
/// How many buffers of a vectored read or write are shown.
const MOST_IOVECS: u32 = 4;
const IOVEC_SIZE: u32 = 16;
/// Where the pointer is in the value that [`socket_address`] puts together.
const SOCKET_POINTER_AT: u32 = 4;
const IOVEC: Shape = Shape::Str { pointer: 0, length: 8 };
const INT: Shape = Shape::Int { size: 4, signed: true };
const LONG: Shape = Shape::Int { size: 8, signed: true };

/// What `pointer` leads to as a call begins. `None` if the form is not of that kind.
pub fn input(
    plan: &mut Plan,
    name: &str,
    form: &str,
    pointer: &Expr,
    length: impl Fn() -> Expr,
) -> Option<Field> {
    Some(match form {
        "string" => {
            let shape = string(plan, pointer.clone(), PATH_MAX);
            words(plan, name, shape, [pointer.clone()])
        }
        "input" => {
            let read =
                Read::Bytes { address: pointer.clone(), length: length(), limit: BUFFER_LIMIT };
            whole(plan, name, Shape::Buffer, read)
        }
        "strings" => strings(plan, name, pointer),
        "iovecs" => iovecs(plan, name, pointer, &length()),
        "timespec" => {
            let shape = timespec(plan, pointer.clone());
            words(plan, name, shape, [pointer.clone()])
        }
        "socket_address" => socket_address(plan, name, pointer, length()),
        _ => return None,
    })
}

/// A list or a struct from [`input`], as its address for programs. People still see the contents.
pub fn as_address(field: Field, form: &str) -> Field {
    let offset = if form == "socket_address" { SOCKET_POINTER_AT } else { 0 };
    let address = Shape::At { offset, shape: Arc::new(Shape::Pointer) };
    Field { shape: address.shown_as(field.shape), ..field }
}

/// What the call wrote behind `pointer`. If it failed it wrote nothing, and the pointer is shown.
///
/// `form` is what follows `output` in the form's name, and `result` is extended to 64 bits.
pub fn output(
    plan: &mut Plan,
    name: &str,
    form: &str,
    pointer: Expr,
    result: Expr,
    room: impl Fn() -> Expr,
) -> Field {
    let succeeded = match form {
        // Some calls give the length that they would have needed, and write less or nothing.
        "" => Expr::binary(BinaryOp::LeUnsigned, result.clone(), room()),
        // `wait4` gives 0 when it has no status to report.
        _ => Expr::binary(
            BinaryOp::LeSigned,
            Expr::Const(u64::from(form == "_status")),
            result.clone(),
        ),
    };
    let address = Expr::select(succeeded.clone(), pointer.clone(), Expr::Const(0));
    let shape = match form {
        "_string" => string(plan, address, PATH_MAX),
        "_timespec" => timespec(plan, address),
        "_status" => behind(plan, address, 4, Shape::Hex { size: 4 }),
        "_pair" => behind(
            plan,
            address,
            8,
            Shape::Array { count: Some(2), stride: 4, element: INT.into() },
        ),
        "_stat" => {
            let mode_at = Linux::HOST.stat_mode_offset;
            let members = [("st_mode", mode_at, Shape::Octal { size: 4 }), ("st_size", 48, LONG)];
            behind(plan, address, 56, structure(members))
        }
        _ => {
            plan.add(Read::Bytes { address, length: result.clone(), limit: BUFFER_LIMIT });
            Shape::Str { pointer: 0, length: 8 }
        }
    };
    let arms = [arm(Some(1), shape), arm(None, Shape::Pointer)].into();
    let shape = Shape::Variant { tag_offset: 16, tag_size: 8, arms };
    words(plan, name, shape, [pointer, result, succeeded])
}

fn arm(tag: Option<u128>, payload: Shape) -> Arm {
    Arm { tag, name: "".into(), payload: Some(payload) }
}

fn string(plan: &mut Plan, address: Expr, limit: u32) -> Shape {
    plan.add(Read::Text { address, limit });
    Shape::CString
}

fn behind(plan: &mut Plan, address: Expr, size: u32, target: Shape) -> Shape {
    plan.add(bytes(address, size));
    Shape::Deref { size, target: Arc::new(target) }
}

fn timespec(plan: &mut Plan, address: Expr) -> Shape {
    behind(plan, address, 16, structure([("tv_sec", 0, LONG), ("tv_nsec", 8, LONG)]))
}

/// A list of `count` elements at `array`, of which at most `most` are copied.
fn list(
    plan: &mut Plan,
    name: &str,
    array: &Expr,
    count: Expr,
    most: u32,
    of: (Shape, u32),
) -> Field {
    let element = Arc::new(of.0);
    let stride = of.1;
    let length = Expr::binary(BinaryOp::Mul, count.clone(), Expr::Const(stride.into()));
    plan.add(Read::Bytes { address: array.clone(), length, limit: most * stride });
    let shape = Shape::Slice { pointer: 0, length: 8, length_is_end: false, stride, element };
    words(plan, name, shape, [array.clone(), count])
}

/// A list of strings that a null pointer ends. The environment usually follows it, and may hold
/// secrets, so nothing past the end is copied.
fn strings(plan: &mut Plan, name: &str, array: &Expr) -> Field {
    let element = |index: u32| array.clone().offset(8 * i64::from(index)).load(8);
    // Gives `then` if the first `count` elements are all there, and else `short` of their number.
    let if_present = |count: u32, then: Expr, short: fn(u32) -> u64| {
        let test = |rest, index| Expr::select(element(index), rest, Expr::Const(short(index)));
        (0..count).rev().fold(then, test)
    };
    for index in 0..MOST_STRINGS {
        string(plan, if_present(index, element(index), |_| 0), BUFFER_LIMIT);
    }
    let count = if_present(MOST_STRINGS + 1, Expr::Const(u64::from(MOST_STRINGS) + 1), u64::from);
    let count = Expr::select(array.clone(), count, Expr::Const(0));
    list(plan, name, array, count, MOST_STRINGS, (Shape::CString, 8))
}

fn iovecs(plan: &mut Plan, name: &str, array: &Expr, count: &Expr) -> Field {
    for index in 0..MOST_IOVECS {
        let member = |offset| array.clone().offset(i64::from(index * IOVEC_SIZE + offset)).load(8);
        let present = Expr::binary(BinaryOp::LtUnsigned, Expr::Const(index.into()), count.clone());
        let length = Expr::select(present, member(8), Expr::Const(0));
        plan.add(Read::Bytes { address: member(0), length, limit: BUFFER_LIMIT });
    }
    list(plan, name, array, count.clone(), MOST_IOVECS, (IOVEC, IOVEC_SIZE))
}

/// The value is put together as the family, the port in the host's byte order, the pointer, and
/// then the address as it is in memory.
fn socket_address(plan: &mut Plan, name: &str, pointer: &Expr, length: Expr) -> Field {
    const LARGEST: u32 = 110;
    const START: u32 = 12;
    let byte = |offset| pointer.clone().offset(offset).load(1);
    let high = Expr::binary(BinaryOp::Shl, byte(2), Expr::Const(8));
    let family = Expr::select(pointer.clone(), pointer.clone().load(2), Expr::Const(0));
    let pieces = vec![
        piece(plan, Read::Word(family), 0, 2),
        piece(plan, Read::Word(Expr::binary(BinaryOp::Or, high, byte(3))), 0, 2),
        piece(plan, Read::Word(pointer.clone()), 0, 8),
        piece(plan, Read::Bytes { address: pointer.clone(), length, limit: LARGEST }, 0, LARGEST),
    ];
    let family = || ("family", 0, constants_shape("family", 2, false).expect("a known set"));
    let internet = |offset, count, shown| {
        let element = Arc::new(Shape::Int { size: 1, signed: false });
        let address = Shape::Array { count: Some(count), stride: 1, element }.shown_as(shown);
        let port = Shape::Int { size: 2, signed: false };
        structure([family(), ("port", 2, port), ("address", START + offset, address)])
    };
    let path = Shape::CharArray { size: LARGEST - 2 };
    let arms = [
        arm(Some(0), Shape::At { offset: SOCKET_POINTER_AT, shape: Arc::new(Shape::Pointer) }),
        arm(Some(1), structure([family(), ("path", START + 2, path)])),
        arm(Some(2), internet(4, 4, Shape::Ipv4)),
        arm(Some(10), internet(8, 16, Shape::Ipv6)),
        arm(None, structure([family()])),
    ];
    let shape = Shape::Variant { tag_offset: 0, tag_size: 2, arms: arms.into() };
    Field { name: name.into(), shape, source: Source::Pieces(pieces) }
}
