//! Shapes: how to turn captured bytes into a value, whatever language they came from.
//!
//! A shape that follows a pointer finds the memory by its address among the record's `Bytes` and
//! `Text` reads. Whoever builds the shape adds those reads to the plan.

use std::sync::Arc;

/// Names for integers, by the integer's bits after extension to 64.
pub type Names = Arc<[(u64, Box<str>)]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FloatFormat {
    Half,
    /// `__bf16`: the high half of a `Single`.
    Brain,
    Single,
    Double,
    X87,
    Quad,
}

impl FloatFormat {
    /// The bytes that hold the value, without padding.
    pub fn size(self) -> u8 {
        match self {
            FloatFormat::Half | FloatFormat::Brain => 2,
            FloatFormat::Single => 4,
            FloatFormat::Double => 8,
            FloatFormat::X87 => 10,
            FloatFormat::Quad => 16,
        }
    }
}

/// A part of a larger value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Member {
    pub name: Arc<str>,
    pub bit_offset: u32,
    /// Set for a bitfield, which is extended to its shape's size as that shape's sign demands.
    pub bit_size: Option<u8>,
    pub shape: Shape,
}

/// One case of a [`Shape::Variant`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Arm {
    /// `None` for the case that takes every other tag.
    pub tag: Option<u128>,
    pub name: Arc<str>,
    /// Laid over the whole value. With none, the value is the name; else `{name: payload}`.
    pub payload: Option<Shape>,
}

/// Sizes and offsets are in bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Shape {
    Int {
        size: u8,
        signed: bool,
    },
    /// An unsigned integer that text output shows in hexadecimal.
    Hex {
        size: u8,
    },
    /// An unsigned integer that text output shows in octal.
    Octal {
        size: u8,
    },
    /// A character code: a number in JSON, and also the character in text.
    Char {
        size: u8,
        signed: bool,
    },
    Bool {
        size: u8,
    },
    Float(FloatFormat),
    /// The name of the value, or the number if it has none.
    Enum {
        size: u8,
        signed: bool,
        names: Names,
    },
    /// Names joined by `|`: for the bits under `choice_mask` the one name that equals them, then
    /// every other name whose bits are all set.
    Flags {
        size: u8,
        choice_mask: u64,
        names: Names,
    },
    /// A kernel result: from -4095 to -1 it is an error number, and otherwise the inner shape.
    OrErrno {
        size: u8,
        otherwise: Arc<Shape>,
    },
    Pointer,
    /// A pointer to a function, shown as its name.
    FunctionPointer,
    /// A return address, shown as `function+0xOFFSET`.
    CodeAddress,
    /// The whole of a `Stack` read: a list of code addresses.
    Stack,
    /// A pointer to NUL-terminated text.
    CString,
    /// Text held in place, up to the first NUL.
    CharArray {
        size: u32,
    },
    /// The whole of a `Text` or `Bytes` read, as text.
    Buffer,
    /// Text behind a pointer and a 64-bit length, at these offsets.
    Str {
        pointer: u32,
        length: u32,
    },
    /// Elements behind a pointer. The word at `length` is their count, or with `length_is_end`
    /// the address just past them.
    Slice {
        pointer: u32,
        length: u32,
        length_is_end: bool,
        stride: u32,
        element: Arc<Shape>,
    },
    /// A pointer, shown as the `size` bytes that it points to.
    Deref {
        size: u32,
        target: Arc<Shape>,
    },
    /// Shown as just one part of the value, which starts at `offset`.
    At {
        offset: u32,
        shape: Arc<Shape>,
    },
    /// Shown as an object.
    Struct(Arc<[Member]>),
    /// Shown as a list: the members' names are not used.
    Tuple(Arc<[Member]>),
    /// With no count, as many elements as the read holds.
    Array {
        count: Option<u32>,
        stride: u32,
        element: Arc<Shape>,
    },
    /// One of several cases, chosen by an unsigned tag. An arm with an empty name shows as its
    /// bare payload, or as null if it has none.
    Variant {
        tag_offset: u32,
        tag_size: u8,
        arms: Arc<[Arm]>,
    },
    /// A part whose value cannot be known, and why.
    Unavailable(Box<str>),
}

impl Shape {
    /// Whether any part of the value is shown as the name of a function.
    pub fn names_code(&self) -> bool {
        match self {
            Shape::FunctionPointer | Shape::CodeAddress | Shape::Stack => true,
            Shape::OrErrno { otherwise: inner, .. }
            | Shape::Slice { element: inner, .. }
            | Shape::Array { element: inner, .. }
            | Shape::Deref { target: inner, .. }
            | Shape::At { shape: inner, .. } => inner.names_code(),
            Shape::Struct(members) | Shape::Tuple(members) => {
                members.iter().any(|member| member.shape.names_code())
            }
            Shape::Variant { arms, .. } => {
                arms.iter().flat_map(|arm| &arm.payload).any(Shape::names_code)
            }
            _ => false,
        }
    }
}
