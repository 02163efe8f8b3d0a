//! An event in the form in which runs are compared: bytes that are equal if the events are alike.
//!
//! A token is a header, the values that are compared, and then what is kept only to be shown: the
//! addresses of the pointers among them, which differ in every run, and what ended a call that did
//! not return. Tokens never leave the process that made them, so reading one trusts its bytes.

use std::sync::Arc;

use callscope_model::{Nanos, Value};

/// The kind, the function, the time and the two lengths.
const HEADER_SIZE: usize = 1 + 4 * 4;
/// Time only orders differences between threads, so it is kept in units of 16 microseconds.
const TIME_SHIFT: u32 = 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Call,
    Hit,
    /// The first of its values is the result, which is absent if there is none.
    Return,
    Unwind,
    /// The call's end is not known, or is on another lane.
    Cut,
}

impl Kind {
    const ALL: [Kind; 5] = [Kind::Call, Kind::Hit, Kind::Return, Kind::Unwind, Kind::Cut];

    pub fn ends_call(self) -> bool {
        !matches!(self, Kind::Call | Kind::Hit)
    }
}

/// The first byte of each kind of value.
mod tag {
    pub const ABSENT: u8 = 0;
    pub const SIGNED: u8 = 1;
    pub const UNSIGNED: u8 = 2;
    pub const WIDE_SIGNED: u8 = 3;
    pub const WIDE_UNSIGNED: u8 = 4;
    pub const HEX: u8 = 5;
    pub const OCTAL: u8 = 6;
    pub const CHAR: u8 = 7;
    pub const BOOL: u8 = 8;
    pub const SINGLE: u8 = 9;
    pub const DOUBLE: u8 = 10;
    pub const WIDE_FLOAT: u8 = 11;
    pub const ERRNO: u8 = 12;
    pub const NULL: u8 = 13;
    pub const POINTER: u8 = 14;
    pub const NAME: u8 = 15;
    pub const TEXT: u8 = 16;
    pub const STRUCT: u8 = 17;
    pub const LIST: u8 = 18;
    pub const UNAVAILABLE: u8 = 19;
}

/// What a token says, before it is written.
pub struct Content<'a> {
    pub kind: Kind,
    pub function: u32,
    pub time: Nanos,
    pub result: Option<&'a Value>,
    pub args: &'a [(&'a str, Value)],
    /// What is shown for a call that did not return. Empty for any other.
    pub unwound: &'a str,
}

/// Appends a token. `pointers` is scratch space.
#[inline]
pub fn write(out: &mut Vec<u8>, pointers: &mut Vec<u8>, content: Content<'_>) {
    let start = out.len();
    out.extend_from_slice(&[0; HEADER_SIZE]);
    pointers.clear();
    let mut writer = Writer { out, pointers };
    match content.result {
        Some(result) => writer.value(result),
        None => writer.out.push(tag::ABSENT),
    }
    for (name, value) in content.args {
        writer.bytes(name.as_bytes());
        writer.value(value);
    }
    let compared = out.len() - start - HEADER_SIZE;
    pointers.extend_from_slice(content.unwound.as_bytes());
    out.extend_from_slice(pointers);
    let time = u32::try_from(content.time.0 >> TIME_SHIFT).unwrap_or(u32::MAX);
    let fields = [content.function, time, compared as u32, pointers.len() as u32];
    out[start] = content.kind as u8;
    out[start + 1..start + HEADER_SIZE]
        .copy_from_slice(fields.map(u32::to_le_bytes).as_flattened());
}

struct Writer<'a> {
    out: &'a mut Vec<u8>,
    pointers: &'a mut Vec<u8>,
}

impl Writer<'_> {
    #[inline]
    fn word(&mut self, tag: u8, word: u64) {
        let mut bytes = [tag; 9];
        bytes[1..].copy_from_slice(&word.to_le_bytes());
        self.out.extend_from_slice(&bytes);
    }

    fn wide(&mut self, tag: u8, number: u128) {
        self.out.push(tag);
        self.out.extend_from_slice(&number.to_le_bytes());
    }

    #[inline]
    fn bytes(&mut self, bytes: &[u8]) {
        self.out.extend_from_slice(&(bytes.len() as u32).to_le_bytes());
        self.out.extend_from_slice(bytes);
    }

    fn text(&mut self, tag: u8, text: &str) {
        self.out.push(tag);
        self.bytes(text.as_bytes());
    }

    fn value(&mut self, value: &Value) {
        match *value {
            Value::Signed(number) => match i64::try_from(number) {
                Ok(narrow) => self.word(tag::SIGNED, narrow as u64),
                Err(_) => self.wide(tag::WIDE_SIGNED, number as u128),
            },
            Value::Unsigned(number) => match u64::try_from(number) {
                Ok(narrow) => self.word(tag::UNSIGNED, narrow),
                Err(_) => self.wide(tag::WIDE_UNSIGNED, number),
            },
            Value::Hex(number) => self.word(tag::HEX, number),
            Value::Octal(number) => self.word(tag::OCTAL, number),
            Value::Char(code) => self.word(tag::CHAR, code as u64),
            Value::Bool(truth) => self.word(tag::BOOL, truth.into()),
            Value::Single(number) => self.word(tag::SINGLE, number.to_bits().into()),
            Value::Double(number) => self.word(tag::DOUBLE, number.to_bits()),
            Value::WideFloat(ref digits) => self.text(tag::WIDE_FLOAT, digits),
            Value::Errno(number) => self.word(tag::ERRNO, number as u64),
            Value::Described { ref shown, .. } => self.value(shown),
            Value::Null => self.out.push(tag::NULL),
            Value::Pointer(address) => {
                self.out.push(tag::POINTER);
                self.pointers.extend_from_slice(&address.to_le_bytes());
            }
            Value::Name(ref name) => self.text(tag::NAME, name),
            Value::Text { ref bytes, cut } => {
                self.out.extend_from_slice(&[tag::TEXT, cut.into()]);
                self.bytes(bytes);
            }
            Value::Struct(ref members) => {
                self.word(tag::STRUCT, members.len() as u64);
                for (name, member) in members {
                    self.bytes(name.as_bytes());
                    self.value(member);
                }
            }
            Value::List { ref items, cut } => {
                self.word(tag::LIST, items.len() as u64);
                self.out.push(cut.into());
                for item in items {
                    self.value(item);
                }
            }
            Value::Unavailable(ref why) => self.text(tag::UNAVAILABLE, why),
        }
    }
}

/// A token in a buffer.
#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub kind: Kind,
    /// An index into its run's functions.
    pub function: u32,
    pub time: u32,
    pub compared: &'a [u8],
    pointers: &'a [u8],
}

/// A token's values.
#[derive(Default)]
pub struct Values {
    pub result: Option<Value>,
    pub args: Vec<(Arc<str>, Value)>,
    /// As in [`Content`].
    pub unwound: String,
}

impl<'a> Token<'a> {
    /// The token at the start of `bytes`.
    #[inline]
    pub fn at(bytes: &'a [u8]) -> Token<'a> {
        let (header, rest) = bytes.split_first_chunk::<HEADER_SIZE>().expect("a whole token");
        let field = |index: usize| u32::from_le_bytes(header[1..].as_chunks().0[index]);
        let (compared, rest) = rest.split_at(field(2) as usize);
        Token {
            kind: Kind::ALL[usize::from(header[0])],
            function: field(0),
            time: field(1),
            compared,
            pointers: &rest[..field(3) as usize],
        }
    }

    #[inline]
    pub fn size(self) -> usize {
        HEADER_SIZE + self.compared.len() + self.pointers.len()
    }

    pub fn values(self) -> Values {
        let mut reader = Reader { rest: self.compared, pointers: self.pointers };
        let mut values = Values { result: reader.value(), ..Values::default() };
        while !reader.rest.is_empty() {
            values.args.push(reader.named());
        }
        values.unwound = String::from_utf8_lossy(reader.pointers).into_owned();
        values
    }
}

struct Reader<'a> {
    rest: &'a [u8],
    pointers: &'a [u8],
}

fn take<const N: usize>(bytes: &mut &[u8]) -> [u8; N] {
    let (taken, rest) = bytes.split_first_chunk().expect("a whole token");
    *bytes = rest;
    *taken
}

impl<'a> Reader<'a> {
    fn word(&mut self) -> u64 {
        u64::from_le_bytes(take(&mut self.rest))
    }

    fn flag(&mut self) -> bool {
        take(&mut self.rest) != [0]
    }

    fn bytes(&mut self) -> &'a [u8] {
        let length = u32::from_le_bytes(take(&mut self.rest)) as usize;
        self.rest.split_off(..length).expect("a whole token")
    }

    fn text(&mut self) -> String {
        String::from_utf8_lossy(self.bytes()).into_owned()
    }

    fn named(&mut self) -> (Arc<str>, Value) {
        (self.text().into(), self.value().expect("only a result can be absent"))
    }

    fn value(&mut self) -> Option<Value> {
        let [tag] = take(&mut self.rest);
        Some(match tag {
            tag::SIGNED => Value::Signed(self.word().cast_signed().into()),
            tag::UNSIGNED => Value::Unsigned(self.word().into()),
            tag::WIDE_SIGNED => Value::Signed(i128::from_le_bytes(take(&mut self.rest))),
            tag::WIDE_UNSIGNED => Value::Unsigned(u128::from_le_bytes(take(&mut self.rest))),
            tag::HEX => Value::Hex(self.word()),
            tag::OCTAL => Value::Octal(self.word()),
            tag::CHAR => Value::Char(self.word().cast_signed()),
            tag::BOOL => Value::Bool(self.word() != 0),
            tag::SINGLE => Value::Single(f32::from_bits(self.word() as u32)),
            tag::DOUBLE => Value::Double(f64::from_bits(self.word())),
            tag::WIDE_FLOAT => Value::WideFloat(self.text()),
            tag::ERRNO => Value::Errno(self.word() as i32),
            tag::NULL => Value::Null,
            tag::POINTER => Value::Pointer(u64::from_le_bytes(take(&mut self.pointers))),
            tag::NAME => Value::Name(self.text()),
            tag::TEXT => Value::Text { cut: self.flag(), bytes: self.bytes().to_vec() },
            tag::STRUCT => Value::Struct((0..self.word()).map(|_| self.named()).collect()),
            tag::LIST => {
                let count = self.word();
                Value::List {
                    cut: self.flag(),
                    items: (0..count).filter_map(|_| self.value()).collect(),
                }
            }
            tag::UNAVAILABLE => Value::Unavailable(self.text()),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(value: &Value) -> Vec<u8> {
        let args = [("a", value.clone())];
        let content = Content {
            kind: Kind::Return,
            function: 7,
            time: Nanos(0),
            result: Some(value),
            args: &args,
            unwound: "",
        };
        let mut out = Vec::new();
        write(&mut out, &mut Vec::new(), content);
        out
    }

    #[test]
    fn every_kind_of_value_comes_back() {
        let items = vec![
            Value::Signed(-1),
            Value::Signed(i128::MIN),
            Value::Unsigned(2),
            Value::Unsigned(u128::MAX),
            Value::Hex(3),
            Value::Octal(4),
            Value::Char(-5),
            Value::Bool(true),
            Value::Single(0.5),
            Value::Double(-0.25),
            Value::WideFloat("1e4000".into()),
            Value::Errno(-2),
            Value::Null,
            Value::Pointer(6),
            Value::Name("RED".into()),
            Value::Text { bytes: vec![0xff], cut: true },
            Value::Unavailable("gone".into()),
        ];
        let value = Value::Struct(vec![("all".into(), Value::List { items, cut: true })]);
        let bytes = written(&value);
        let token = Token::at(&bytes);
        assert_eq!((token.kind, token.function, token.size()), (Kind::Return, 7, bytes.len()));
        assert_eq!(token.values().result, Some(value.clone()));
        assert_eq!(token.values().args, [("a".into(), value)]);
    }

    #[test]
    fn the_address_in_a_pointer_is_not_compared() {
        let [one, other] = [1, 2].map(|address| written(&Value::Pointer(address)));
        assert_eq!(Token::at(&one).compared, Token::at(&other).compared);
    }
}
