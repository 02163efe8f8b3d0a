//! Decoded values.

use std::sync::Arc;

/// A value, as outputs show it.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// A signed integer.
    Signed(i128),
    /// An unsigned integer.
    Unsigned(u128),
    /// An unsigned integer that text output shows in hexadecimal.
    Hex(u64),
    /// An unsigned integer that text output shows in octal.
    Octal(u64),
    /// A character code.
    Char(i64),
    /// A truth value.
    Bool(bool),
    /// A float of at most 32 bits.
    Single(f32),
    /// A float of 64 bits.
    Double(f64),
    /// A finite float wider than 64 bits, as decimal digits that identify it.
    WideFloat(String),
    /// A kernel error return, from -4095 to -1.
    Errno(i32),
    /// A null pointer, or another language's word for nothing.
    Null,
    /// An address that was not followed.
    Pointer(u64),
    /// An enumerator, flags or a function.
    Name(String),
    /// Bytes from the traced program, which need not be UTF-8.
    Text {
        /// As much as was read.
        bytes: Vec<u8>,
        /// There was more.
        cut: bool,
    },
    /// Named members, in order.
    Struct(Vec<(Arc<str>, Value)>),
    /// The elements of an array, a slice or a tuple.
    List {
        /// As many as were read.
        items: Vec<Value>,
        /// There were more.
        cut: bool,
    },
    /// A value that reads better another way, as a device number does.
    Described {
        /// What JSON, exports and conditions see.
        data: Box<Value>,
        /// What the tree shows.
        shown: Box<Value>,
    },
    /// It cannot be known, and why.
    Unavailable(String),
}
