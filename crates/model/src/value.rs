//! Decoded values.

use std::sync::Arc;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Signed(i128),
    Unsigned(u128),
    Hex(u64),
    Octal(u64),
    Char(i64),
    Bool(bool),
    Single(f32),
    Double(f64),
    /// A finite float wider than 64 bits, as decimal digits that identify it.
    WideFloat(String),
    /// A kernel error return, from -4095 to -1.
    Errno(i32),
    Null,
    Pointer(u64),
    /// An enumerator, flags or a function.
    Name(String),
    /// Bytes from the traced program, which need not be UTF-8.
    Text {
        bytes: Vec<u8>,
        cut: bool,
    },
    Struct(Vec<(Arc<str>, Value)>),
    List {
        items: Vec<Value>,
        cut: bool,
    },
    Unavailable(String),
}
