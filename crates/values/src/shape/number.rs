//! Shapes for base types: numbers, characters and truth values.

use callscope_model::{Encoding, FloatFormat, Member, Shape};

use super::{field, unavailable};

pub(super) fn shape(name: &str, size: u64, encoding: Encoding, long_double: FloatFormat) -> Shape {
    let float = |name, size| match float_format(name, size, long_double) {
        Some(format) => Shape::Float(format),
        None => unavailable("an unknown float format"),
    };
    let integer = |signed| Shape::Int { size: size as u8, signed };
    let swapped = |shape: Shape| Shape::BigEndian { size: size as u8, shape: shape.into() };
    match (encoding, size) {
        (_, 0) => Shape::Tuple([].into()),
        (Encoding::Float, _) => float(name, size),
        (Encoding::Complex, ..=32) => complex(float(name, size / 2), size),
        // Only GCC says whether the parts have a sign, and only for this one type.
        (Encoding::ComplexInteger, 8) if name == "complex int" => {
            complex(Shape::Int { size: 4, signed: true }, size)
        }
        (Encoding::ComplexInteger, ..=32) => {
            complex(Shape::NotNegative { size: size as u8 / 2 }, size)
        }
        (_, 17..) => unavailable("an integer of more than 128 bits"),
        (Encoding::Opaque, _) => unavailable("the debug info does not say how its bits are used"),
        (Encoding::BitPrecise { bits, signed }, _) => Shape::BitInt { bits, signed },
        (Encoding::BigEndianInteger { signed }, _) => swapped(integer(signed)),
        (Encoding::BigEndianFloat, _) => swapped(float(name, size)),
        (Encoding::Bool, _) => Shape::Bool { size: size as u8 },
        (Encoding::Unicode, _) => Shape::Char { size: size as u8, signed: false },
        _ if name == "char" || name == "wchar_t" => Shape::Char {
            size: size as u8,
            signed: matches!(encoding, Encoding::Signed | Encoding::SignedChar),
        },
        (Encoding::Signed | Encoding::SignedChar, _) => integer(true),
        _ => integer(false),
    }
}

/// Two parts of one shape, which take `size` bytes together.
fn complex(part: Shape, size: u64) -> Shape {
    let real = Member { name: "re".into(), ..field(0, part.clone()) };
    let imaginary = Member { name: "im".into(), ..field(size as u32 / 2, part) };
    Shape::Struct([real, imaginary].into())
}

/// Formats of one size differ only in their names.
pub(crate) fn float_format(name: &str, size: u64, long_double: FloatFormat) -> Option<FloatFormat> {
    Some(match size {
        2 if name.contains("bf16") => FloatFormat::Brain,
        2 => FloatFormat::Half,
        4 => FloatFormat::Single,
        8 => FloatFormat::Double,
        // Fortran's `real(kind=16)` is a quad, and its `real(kind=10)` takes 16 bytes too.
        16 if name.contains("128") || name.contains("kind=16") => FloatFormat::Quad,
        16 => long_double,
        _ => return None,
    })
}
