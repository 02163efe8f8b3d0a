//! Shapes: how to turn captured bytes into a value, whatever language they came from.
//!
//! A shape that follows a pointer finds the memory by its address among the record's `Bytes` and
//! `Text` reads. Whoever builds the shape adds those reads to the plan.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Names for integers, by the integer's bits after extension to 64.
pub type Names = Arc<[(u64, Box<str>)]>;

/// How a float is encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum FloatFormat {
    /// IEEE 754's 16 bits.
    Half,
    /// `__bf16`: the high half of a `Single`.
    Brain,
    /// IEEE 754's 32 bits.
    Single,
    /// IEEE 754's 64 bits.
    Double,
    /// The 80-bit extended format.
    X87,
    /// IEEE 754's 128 bits.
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
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Member {
    /// What it is shown as.
    pub name: Arc<str>,
    /// Where it starts in the larger value.
    pub bit_offset: u32,
    /// Set for a bitfield, which is extended to its shape's size as that shape's sign demands.
    pub bit_size: Option<u8>,
    /// How its bytes become a value.
    pub shape: Shape,
}

/// One case of a [`Shape::Variant`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Arm {
    /// `None` for the case that takes every other tag.
    pub tag: Option<u128>,
    /// What the case is shown as.
    pub name: Arc<str>,
    /// Laid over the whole value. With none, the value is the name; else `{name: payload}`.
    pub payload: Option<Shape>,
}

/// Sizes and offsets are in bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Shape {
    /// An integer.
    Int {
        /// Its width in bytes.
        size: u8,
        /// Whether it has a sign.
        signed: bool,
    },
    /// An unsigned integer that text output shows in hexadecimal.
    Hex {
        /// Its width in bytes.
        size: u8,
    },
    /// An unsigned integer that text output shows in octal.
    Octal {
        /// Its width in bytes.
        size: u8,
    },
    /// A character code: a number in JSON, and also the character in text.
    Char {
        /// Its width in bytes.
        size: u8,
        /// Whether it has a sign.
        signed: bool,
    },
    /// A truth value.
    Bool {
        /// Its width in bytes.
        size: u8,
    },
    /// A floating-point number.
    Float(FloatFormat),
    /// The name of the value, or the number if it has none.
    Enum {
        /// Its width in bytes.
        size: u8,
        /// Whether it has a sign.
        signed: bool,
        /// The enumerators.
        names: Names,
    },
    /// Names joined by `|`: for the bits under `choice_mask` the one name that equals them, then
    /// every other name whose bits are all set.
    Flags {
        /// Its width in bytes.
        size: u8,
        /// The bits that hold one of several choices.
        choice_mask: u64,
        /// The flags and the choices.
        names: Names,
    },
    /// A kernel result: from -4095 to -1 it is an error number, and otherwise the inner shape.
    OrErrno {
        /// Its width in bytes.
        size: u8,
        /// How any other value is shown.
        otherwise: Arc<Shape>,
    },
    /// An address.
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
        /// The room that it has.
        size: u32,
    },
    /// The whole of a `Text` or `Bytes` read, as text.
    Buffer,
    /// Text behind a pointer and a 64-bit length, at these offsets.
    Str {
        /// Where the pointer is.
        pointer: u32,
        /// Where the length is.
        length: u32,
    },
    /// Elements behind a pointer. The word at `length` is their count, or with `length_is_end`
    /// the address just past them.
    Slice {
        /// Where the pointer is.
        pointer: u32,
        /// Where the count or the end is.
        length: u32,
        /// That word is an address.
        length_is_end: bool,
        /// How far apart the elements are.
        stride: u32,
        /// How each is shown.
        element: Arc<Shape>,
    },
    /// A pointer, shown as the `size` bytes that it points to.
    Deref {
        /// How much is read.
        size: u32,
        /// How that is shown.
        target: Arc<Shape>,
    },
    /// Shown as just one part of the value, which starts at `offset`.
    At {
        /// Where the part starts.
        offset: u32,
        /// How it is shown.
        shape: Arc<Shape>,
    },
    /// Shown as what it holds, which reports a failure unless it is null: Go's `error`.
    Error(Arc<Shape>),
    /// One word that says its own type: see [`crate::dynamic`].
    Dynamic,
    /// Shown as an object.
    Struct(Arc<[Member]>),
    /// Shown as a list: the members' names are not used.
    Tuple(Arc<[Member]>),
    /// With no count, as many elements as the read holds.
    Array {
        /// How many elements the type has.
        count: Option<u32>,
        /// How far apart they are.
        stride: u32,
        /// How each is shown.
        element: Arc<Shape>,
    },
    /// One of several cases, chosen by an unsigned tag. An arm with an empty name shows as its
    /// bare payload, or as null if it has none.
    Variant {
        /// Where the tag is.
        tag_offset: u32,
        /// Its width in bytes.
        tag_size: u8,
        /// The cases.
        arms: Arc<[Arm]>,
    },
    /// A part whose value cannot be known, and why.
    Unavailable(Box<str>),
    /// An integer in the low bits of its bytes, as C's `_BitInt` is. The other bits mean nothing.
    BitInt {
        /// Its width in bits, up to 128.
        bits: u8,
        /// Whether it has a sign.
        signed: bool,
    },
    /// An integer that may or may not have a sign. It is shown only where that makes no difference.
    NotNegative {
        /// Its width in bytes.
        size: u8,
    },
    /// A number whose most significant byte comes first.
    BigEndian {
        /// Its width in bytes.
        size: u8,
        /// How it is shown once its bytes are reversed.
        shape: Arc<Shape>,
    },
    /// A device number as the kernel holds it in 4 bytes, shown as `MAJOR,MINOR`.
    Device,
    /// An IPv4 address, in 4 bytes as they are sent.
    Ipv4,
    /// An IPv6 address, in 16 bytes as they are sent.
    Ipv6,
    /// Two readings of the same bytes: one for programs, and one for people.
    Described {
        /// What JSON, exports and conditions see.
        data: Arc<Shape>,
        /// What the tree shows.
        shown: Arc<Shape>,
    },
    /// The shape of a whole field, which is left out if its value is null.
    Optional(Arc<Shape>),
    /// The arguments that a `printf` format takes, or null if it takes none. The value's words are
    /// the format's address, the argument registers that follow it, and some of the stack.
    Formatted {
        /// How many words are from integer registers.
        integers: u8,
        /// How many after those are from vector registers.
        floats: u8,
    },
    /// Text in UTF-16 or UTF-32. Behind a pointer, it is found among the `Bytes` reads.
    Wide {
        /// The bytes in a code unit: 2 or 4.
        unit: u8,
        /// How it is held: as a `CString`, a `CharArray`, or a `Str` whose length counts units.
        text: Arc<Shape>,
    },
}

impl Shape {
    /// This shape for programs, and `shown` for people.
    #[must_use]
    pub fn shown_as(self, shown: Shape) -> Shape {
        Shape::Described { data: Arc::new(self), shown: Arc::new(shown) }
    }

    /// Whether any part of the value is shown as the name of a function.
    pub fn names_code(&self) -> bool {
        match self {
            Shape::FunctionPointer | Shape::CodeAddress | Shape::Stack => true,
            Shape::OrErrno { otherwise: inner, .. }
            | Shape::Slice { element: inner, .. }
            | Shape::Array { element: inner, .. }
            | Shape::Deref { target: inner, .. }
            | Shape::Error(inner)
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
