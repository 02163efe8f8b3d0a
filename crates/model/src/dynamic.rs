//! [`Shape::Dynamic`](crate::Shape::Dynamic): values that carry their own types, as an
//! interpreter's do.
//!
//! A value is one word. An odd word is an integer, shifted left by one. [`NULL`], [`FALSE`] and
//! [`TRUE`] are themselves. Any other is twice the sum of 4 and an offset into the record's *heap*,
//! which is the `Bytes` read at address 0. There a value is a tag, and then:
//!
//! | Tag | Value | Bytes |
//! |---|---|---|
//! | 0 | One that a word holds | That word |
//! | 1, 2 | An integer, a float | 16, 8 |
//! | 3, 4, 5 | Decimal digits, a name, why it is unavailable | A length in 2 bytes, and UTF-8 |
//! | 6, 7 | Text, text that was cut | A length in 2 bytes, and the bytes |
//! | 8, 9 | A list, a list that was cut | A count in 2 bytes, and the items |
//! | 10 | Named members | A count in 2 bytes, and for each a length, a name and a value |

use crate::record::{self, Status};
use crate::{BinaryOp, Expr, Read, Value};

/// A language's word for nothing.
pub const NULL: u64 = 0;
/// False.
pub const FALSE: u64 = 2;
/// True.
pub const TRUE: u64 = 4;
/// The word for the start of the heap.
const FIRST_IN_HEAP: u64 = 8;

/// The one argument of a call that is a generator's or a coroutine's resumption.
pub const RESUMED: &str = "$resumed";
/// The one argument of an unwind that has one: the name of the exception's type.
pub const EXCEPTION: &str = "exception";

/// The heap leaves room in a record for its other words.
const HEAP_LIMIT: usize = 30 * 1024;
/// What is kept back of that, for saying that values do not fit.
const HEAP_RESERVE: usize = 1024;
const MAX_DEPTH: u32 = 8;

mod tag {
    pub const WORD: u8 = 0;
    pub const INTEGER: u8 = 1;
    pub const FLOAT: u8 = 2;
    pub const DIGITS: u8 = 3;
    pub const NAME: u8 = 4;
    pub const UNAVAILABLE: u8 = 5;
    pub const TEXT: u8 = 6;
    pub const CUT_TEXT: u8 = 7;
    pub const LIST: u8 = 8;
    pub const CUT_LIST: u8 = 9;
    pub const STRUCT: u8 = 10;
}

/// The read that holds a record's heap.
pub fn heap_read() -> Read {
    let limit = HEAP_LIMIT as u32;
    Read::Bytes { address: Expr::Const(0), length: Expr::Const(limit.into()), limit }
}

/// Computes the word for an integer that fits in 63 bits.
pub fn integer_expr(value: Expr) -> Expr {
    Expr::binary(BinaryOp::Shl, value, Expr::Const(1)).offset(1)
}

/// Whether a word is all of its value.
#[inline]
pub fn is_in_place(word: u64) -> bool {
    word & 1 == 1 || word <= TRUE
}

/// The value of a word that is all of it.
#[inline]
pub fn in_place(word: u64) -> Option<Value> {
    match word {
        NULL => Some(Value::Null),
        FALSE | TRUE => Some(Value::Bool(word == TRUE)),
        _ if word & 1 == 1 => Some(Value::Signed((word.cast_signed() >> 1).into())),
        _ => None,
    }
}

fn word_of(value: &Value) -> Option<u64> {
    match *value {
        Value::Null => Some(NULL),
        Value::Bool(truth) => Some(if truth { TRUE } else { FALSE }),
        Value::Signed(number) => {
            Some(i64::try_from(number).ok()?.checked_mul(2)?.cast_unsigned() | 1)
        }
        _ => None,
    }
}

/// The heap of a record that is being made.
#[derive(Default)]
pub struct Heap(Vec<u8>);

impl Heap {
    /// Whether no value has needed it.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Gives the word for a value, which goes in the heap unless that word can hold it.
    pub fn add(&mut self, value: &Value) -> u64 {
        if let Some(word) = word_of(value) {
            return word;
        }
        let start = self.0.len();
        self.put(value);
        if self.0.len() > HEAP_LIMIT - HEAP_RESERVE {
            self.0.truncate(start);
            self.put_bytes(tag::UNAVAILABLE, b"too large");
        }
        FIRST_IN_HEAP + 2 * start as u64
    }

    /// Appends it to a record as [`heap_read`], and starts afresh.
    pub fn move_to(&mut self, words: &mut Vec<u64>) {
        record::push_memory(words, 0, Status::Whole, &self.0);
        self.0.clear();
    }

    fn put(&mut self, value: &Value) {
        match value {
            _ if let Some(word) = word_of(value) => self.put_number(tag::WORD, &word.to_le_bytes()),
            Value::Signed(number) => self.put_number(tag::INTEGER, &number.to_le_bytes()),
            Value::Double(number) => self.put_number(tag::FLOAT, &number.to_le_bytes()),
            Value::WideFloat(digits) => self.put_bytes(tag::DIGITS, digits.as_bytes()),
            Value::Name(name) => self.put_bytes(tag::NAME, name.as_bytes()),
            Value::Unavailable(why) => self.put_bytes(tag::UNAVAILABLE, why.as_bytes()),
            Value::Text { bytes, cut } => {
                self.put_bytes(if *cut { tag::CUT_TEXT } else { tag::TEXT }, bytes);
            }
            Value::List { items, cut } => {
                self.0.push(if *cut { tag::CUT_LIST } else { tag::LIST });
                self.put_length(items.len());
                items.iter().for_each(|item| self.put(item));
            }
            Value::Struct(members) => {
                self.0.push(tag::STRUCT);
                self.put_length(members.len());
                for (name, member) in members {
                    self.put_length(name.len());
                    self.0.extend(name.as_bytes());
                    self.put(member);
                }
            }
            _ => self.put_bytes(tag::UNAVAILABLE, b"it cannot be stored"),
        }
    }

    fn put_number(&mut self, tag: u8, bytes: &[u8]) {
        self.0.push(tag);
        self.0.extend(bytes);
    }

    fn put_bytes(&mut self, tag: u8, bytes: &[u8]) {
        self.0.push(tag);
        self.put_length(bytes.len());
        self.0.extend(bytes);
    }

    /// A value whose length does not fit is larger than the heap, and is taken out again.
    fn put_length(&mut self, length: usize) {
        self.0.extend((length as u16).to_le_bytes());
    }
}

/// The value of a word. `None` if the heap is damaged.
pub(crate) fn decode(word: u64, heap: &[u8]) -> Option<Value> {
    if is_in_place(word) {
        return in_place(word);
    }
    let offset = usize::try_from(word.checked_sub(FIRST_IN_HEAP)? / 2).ok()?;
    Reader(heap.get(offset..)?).value(0)
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn value(&mut self, depth: u32) -> Option<Value> {
        let [tag] = self.array().filter(|_| depth < MAX_DEPTH)?;
        Some(match tag {
            tag::WORD => in_place(u64::from_le_bytes(self.array()?))?,
            tag::INTEGER => Value::Signed(i128::from_le_bytes(self.array()?)),
            tag::FLOAT => Value::Double(f64::from_le_bytes(self.array()?)),
            tag::DIGITS => {
                // Outputs write these as they are.
                let digits = self.text()?;
                let unsigned = digits.strip_prefix('-').unwrap_or(digits);
                let is_number = unsigned.starts_with(|c| matches!(c, '1'..='9'))
                    && unsigned.bytes().all(|byte| byte.is_ascii_digit());
                is_number.then(|| Value::WideFloat(digits.to_owned()))?
            }
            tag::NAME => Value::Name(self.text()?.to_owned()),
            tag::UNAVAILABLE => Value::Unavailable(self.text()?.to_owned()),
            tag::TEXT | tag::CUT_TEXT => {
                Value::Text { bytes: self.bytes()?.to_vec(), cut: tag == tag::CUT_TEXT }
            }
            tag::LIST | tag::CUT_LIST => {
                let items = (0..self.length()?).map(|_| self.value(depth + 1));
                Value::List { items: items.collect::<Option<_>>()?, cut: tag == tag::CUT_LIST }
            }
            tag::STRUCT => {
                let mut members = Vec::new();
                for _ in 0..self.length()? {
                    members.push((self.text()?.into(), self.value(depth + 1)?));
                }
                Value::Struct(members)
            }
            _ => return None,
        })
    }

    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn length(&mut self) -> Option<usize> {
        Some(u16::from_le_bytes(self.array()?).into())
    }

    fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.length()?;
        self.0.split_off(..length)
    }

    fn text(&mut self) -> Option<&'a str> {
        str::from_utf8(self.bytes()?).ok()
    }
}
