//! The value of an expression: a type and a location.

use callscope_model::{
    BinaryOp, Capture, Expr, Field, Location, Piece, Read, Shape, Source, Storage, TypeId, UnaryOp,
};
use callscope_values::word_at;

/// The types that an expression can have, which are more than the debug info holds.
#[derive(Clone, Debug)]
pub(super) enum Ty {
    Declared(TypeId),
    Pointer(Box<Ty>),
    Array(Box<Ty>, Option<u64>),
    /// Known only by how it is shown: a result of arithmetic, or a library call's argument.
    Shown(Shape),
    /// A register or raw memory.
    Untyped,
}

#[derive(Clone, Debug)]
pub(super) struct Operand {
    pub ty: Ty,
    pub location: Location,
}

/// A computation, or why its inputs cannot be read here. That is no error in the probe.
pub(super) type Word = Result<Expr, Box<str>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Integer {
    pub size: u8,
    pub signed: bool,
}

impl Integer {
    pub const INT: Integer = Integer { size: 4, signed: true };
    pub const LONG: Integer = Integer { size: 8, signed: true };
    pub const ADDRESS: Integer = Integer { size: 8, signed: false };

    /// The type of a number in a probe: the first of `int`, `long` and `unsigned long` to hold it.
    pub fn of_literal(value: u64) -> Integer {
        let size = if i32::try_from(value).is_ok() { 4 } else { 8 };
        Integer { size, signed: i64::try_from(value).is_ok() }
    }

    /// How the values of a shape take part in arithmetic, if they can.
    pub fn of(shape: &Shape) -> Option<Integer> {
        let (size, signed) = match *shape {
            Shape::Int { size, signed }
            | Shape::Char { size, signed }
            | Shape::Enum { size, signed, .. } => (size, signed),
            Shape::Hex { size }
            | Shape::Octal { size }
            | Shape::Bool { size }
            | Shape::Flags { size, .. } => (size, false),
            Shape::OrErrno { size, .. } => (size, true),
            Shape::BitInt { bits: bits @ 1.., signed } => {
                (bits.div_ceil(8).next_power_of_two(), signed)
            }
            Shape::BigEndian { ref shape, .. } => return Integer::of(shape),
            Shape::Wide { ref text, .. } => return Integer::of(text),
            Shape::Device | Shape::Ipv4 => (4, false),
            Shape::Pointer | Shape::FunctionPointer | Shape::CodeAddress | Shape::CString => {
                (8, false)
            }
            _ => return None,
        };
        if matches!(size, 1 | 2 | 4 | 8) { Some(Integer { size, signed }) } else { None }
    }

    /// C's and the kernel's names for integer types, which need no debug info.
    pub fn named(name: &str) -> Option<Integer> {
        let signed = !name.starts_with('u') && name != "size_t";
        let size = match name.trim_start_matches("unsigned ").trim_start_matches("signed ") {
            "char" | "u8" | "s8" | "i8" | "int8_t" | "uint8_t" => 1,
            "short" | "u16" | "s16" | "i16" | "int16_t" | "uint16_t" => 2,
            "int" | "unsigned" | "u32" | "s32" | "i32" | "int32_t" | "uint32_t" => 4,
            "long" | "long long" | "u64" | "s64" | "i64" | "int64_t" | "uint64_t" => 8,
            "size_t" | "ssize_t" | "intptr_t" | "uintptr_t" | "usize" | "isize" => 8,
            _ => return None,
        };
        Some(Integer { size, signed })
    }

    /// Extends the low bytes of a word to all of it.
    pub fn extend(self, word: Expr) -> Expr {
        let op = match self {
            Integer { size: 8, .. } => return word,
            Integer { size, signed: true } => UnaryOp::SignExtend(size),
            Integer { size, signed: false } => UnaryOp::ZeroExtend(size),
        };
        match word {
            Expr::Const(value) => Expr::Const(callscope_model::interpret::unary(op, value)),
            Expr::Load(_, size) if op == UnaryOp::ZeroExtend(size) => word,
            Expr::Unary(done, _) if done == op => word,
            _ if is_zero_or_one(&word) => word,
            _ => Expr::Unary(op, word.into()),
        }
    }

    pub(super) fn ty(self) -> Ty {
        Ty::Shown(Shape::Int { size: self.size, signed: self.signed })
    }
}

fn is_zero_or_one(word: &Expr) -> bool {
    use BinaryOp::{Eq, LeSigned, LeUnsigned, LtSigned, LtUnsigned, Ne};
    match word {
        Expr::Const(0 | 1) | Expr::TextIs(..) | Expr::CommIs(_) => true,
        Expr::Binary(op, ..) => {
            matches!(op, Eq | Ne | LtSigned | LeSigned | LtUnsigned | LeUnsigned)
        }
        Expr::Select(parts) => parts[1..].iter().all(is_zero_or_one),
        _ => false,
    }
}

pub(super) const TEXT_RUN: Shape = Shape::Str { pointer: 0, length: 8 };

pub(super) fn run_of(element: Shape, stride: u32) -> Shape {
    Shape::Slice { pointer: 0, length: 8, length_is_end: false, stride, element: element.into() }
}

pub(crate) fn is_integer_name(name: &str) -> bool {
    Integer::named(name).is_some()
}

impl Operand {
    pub fn value(ty: Ty, word: Word) -> Operand {
        Operand::new(ty, word.map(Storage::Value))
    }

    pub fn in_memory(ty: Ty, address: Word) -> Operand {
        Operand::new(ty, address.map(Storage::Memory))
    }

    /// A pointer and a count, in a shape that is [`TEXT_RUN`] or comes from [`run_of`].
    pub fn run(shape: Shape, address: Word, count: Word) -> Operand {
        let pieces = [address, count].into_iter().map(|word| Ok((Storage::Value(word?), 8)));
        let pieces = pieces.collect::<Result<_, _>>();
        Operand {
            ty: Ty::Shown(shape),
            location: pieces.map_or_else(Location::Unavailable, Location::Pieces),
        }
    }

    fn new(ty: Ty, storage: Result<Storage, Box<str>>) -> Operand {
        Operand { ty, location: storage.map_or_else(Location::Unavailable, Location::Whole) }
    }

    /// The value of a field that is one word of its capture. A buffer gives its address.
    pub fn of_field(field: &Field, capture: &Capture) -> Option<Operand> {
        let read = match &field.source {
            Source::Pieces(pieces) if let [Piece::Read { read, offset: 0, .. }] = pieces[..] => {
                read
            }
            Source::Whole(read) => *read,
            _ => return None,
        };
        let (shape, word) = match (capture.plan.reads.get(read)?, &field.shape) {
            (Read::Word(word), shape) => (shape.clone(), word),
            (
                Read::Text { address, .. } | Read::Bytes { address, .. },
                Shape::Buffer | Shape::CharArray { .. },
            ) => (Shape::CString, address),
            _ => return None,
        };
        Some(Operand::value(Ty::Shown(shape), Ok(word.clone())))
    }

    /// `size` bytes from `offset` on. The bytes above them are not cleared.
    pub fn bytes(&self, offset: u64, size: u8) -> Word {
        word_at(&self.location, offset, size).ok_or_else(|| self.why_not("optimised out"))
    }

    pub fn address(&self) -> Word {
        match &self.location {
            Location::Whole(Storage::Memory(address)) => Ok(address.clone()),
            Location::Whole(Storage::Missing) => Err("optimised out".into()),
            _ => Err(self.why_not("not in memory here")),
        }
    }

    fn why_not(&self, otherwise: &str) -> Box<str> {
        match &self.location {
            Location::Unavailable(why) => why.clone(),
            _ => otherwise.into(),
        }
    }

    /// The part of this value that has `size` bytes from `offset` on.
    pub fn part(&self, ty: Ty, offset: u64, size: u64) -> Operand {
        let location = match &self.location {
            Location::Whole(storage) => Location::Whole(skip(storage, offset)),
            Location::Pieces(pieces) => overlap(pieces, offset, offset.saturating_add(size)),
            Location::Unavailable(_) => self.location.clone(),
        };
        Operand { ty, location }
    }
}

fn overlap(pieces: &[(Storage, u32)], start: u64, end: u64) -> Location {
    let mut inside = Vec::new();
    let mut piece_start = 0;
    for (storage, size) in pieces {
        let piece_end = piece_start + u64::from(*size);
        let from = start.max(piece_start);
        let to = end.min(piece_end);
        if (from, to) == (start, end) && from < to {
            return Location::Whole(skip(storage, from - piece_start));
        }
        if from < to {
            inside.push((skip(storage, from - piece_start), (to - from) as u32));
        }
        piece_start = piece_end;
    }
    if inside.is_empty() { Location::Whole(Storage::Missing) } else { Location::Pieces(inside) }
}

fn skip(storage: &Storage, bytes: u64) -> Storage {
    let shifted = |word| Storage::Value(Expr::binary(BinaryOp::Shr, word, Expr::Const(8 * bytes)));
    match storage {
        _ if bytes == 0 => storage.clone(),
        Storage::Memory(address) => Storage::Memory(address.clone().offset(bytes as i64)),
        Storage::Value(word) if bytes < 8 => shifted(word.clone()),
        Storage::Vector(register) if bytes < 8 => shifted(Expr::Vector(*register)),
        Storage::Const(all) if bytes < all.len() as u64 => {
            Storage::Const(all[bytes as usize..].into())
        }
        _ => Storage::Missing,
    }
}

/// A binary operation, done now if it can be.
pub(super) fn fold(op: BinaryOp, left: Expr, right: Expr) -> Expr {
    match (op, &left, &right) {
        (_, Expr::Const(a), Expr::Const(b))
            if let Some(value) = callscope_model::interpret::binary(op, *a, *b) =>
        {
            Expr::Const(value)
        }
        (BinaryOp::Add, _, Expr::Const(by)) => left.offset(*by as i64),
        (BinaryOp::Mul, _, Expr::Const(1)) => left,
        (BinaryOp::Sub | BinaryOp::Shl | BinaryOp::Shr | BinaryOp::Sar, _, Expr::Const(0)) => left,
        _ => Expr::binary(op, left, right),
    }
}

/// The low `size` bytes of a word, in the opposite order.
pub(super) fn reverse_bytes(word: Expr, size: u8) -> Expr {
    (0..u64::from(size)).fold(Expr::Const(0), |reversed, index| {
        let byte = bit_field(word.clone(), 8 * index, 8, false);
        fold(BinaryOp::Or, fold(BinaryOp::Shl, reversed, Expr::Const(8)), byte)
    })
}

/// `width` bits of a word, from bit `offset` on, extended to 64.
pub(super) fn bit_field(word: Expr, offset: u64, width: u64, signed: bool) -> Expr {
    let at_top = fold(BinaryOp::Shl, word, Expr::Const(64 - offset - width));
    fold(if signed { BinaryOp::Sar } else { BinaryOp::Shr }, at_top, Expr::Const(64 - width))
}
