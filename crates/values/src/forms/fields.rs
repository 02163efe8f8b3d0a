//! Builds the fields whose shapes are known without any type information.

use callscope_model::{Expr, Field, Member, Piece, Plan, Read, Shape, Source};

/// The most bytes of a data buffer that are copied.
pub const BUFFER_LIMIT: u32 = 256;

/// A field whose bytes are these 64-bit words, in order.
pub fn words<const N: usize>(plan: &mut Plan, name: &str, shape: Shape, words: [Expr; N]) -> Field {
    let pieces = words.map(|word| piece(plan, Read::Word(word), 0, 8));
    Field { name: name.into(), shape, source: Source::Pieces(pieces.into()) }
}

/// A field that is all of one read.
pub fn whole(plan: &mut Plan, name: &str, shape: Shape, read: Read) -> Field {
    Field { name: name.into(), shape, source: Source::Whole(plan.add(read)) }
}

/// Some bytes of one read.
pub fn piece(plan: &mut Plan, read: Read, offset: u32, size: u32) -> Piece {
    Piece::Read { read: plan.add(read), offset, size }
}

/// A read of exactly `size` bytes.
pub fn bytes(address: Expr, size: u32) -> Read {
    Read::Bytes { address, length: Expr::Const(size.into()), limit: size }
}

/// A struct of members, each with its offset in bytes.
pub fn structure<const N: usize>(members: [(&str, u32, Shape); N]) -> Shape {
    let member = |(name, offset, shape): (&str, u32, Shape)| Member {
        name: name.into(),
        bit_offset: 8 * offset,
        bit_size: None,
        shape,
    };
    Shape::Struct(members.map(member).into())
}
