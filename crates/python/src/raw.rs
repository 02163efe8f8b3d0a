//! What the walks write, and how that is read back. The target can have written anything here.
//!
//! | Event | Words |
//! |---|---|
//! | [`Event::Begin`] | perhaps a description; the code object; [`RESUMED`], or a count and so many values |
//! | [`Event::Leave`] | a value |
//! | [`Event::Unwind`] | the name of the exception's type, as copied text |
//!
//! A description is [`DESCRIPTION`], the first line, the qualified name, the file, the first key and
//! value of the globals, the kinds of the locals as copied bytes, and a count and so many names.
//!
//! A value is one word that [`dynamic`] holds in place, or else a [`tag`] and what that says.

use callscope_model::record::{Reading, Status};
use callscope_model::{Value, dynamic};

/// What a site's records say. It is the label of its walk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Event {
    /// A frame starts or goes on. It may say so twice.
    Begin,
    /// It returns or yields.
    Leave,
    /// An exception leaves it.
    Unwind,
    /// The JIT is on, and the thread may go on in compiled code, which passes no handler.
    Compiled,
}

impl Event {
    pub fn of_label(label: u32) -> Option<Event> {
        let all = [Event::Begin, Event::Leave, Event::Unwind, Event::Compiled];
        all.into_iter().find(|event| *event as u32 == label)
    }
}

/// No code object has this address.
pub(crate) const DESCRIPTION: u64 = 1;
pub(crate) const RESUMED: u64 = u64::MAX;

/// The most parameters of a call, and items of a container, that are copied.
pub(crate) const MOST_PARAMETERS: u32 = 20;
pub(crate) const MOST_ITEMS: u32 = 8;
/// An `int` has this many bits in each 4 bytes.
const DIGIT_BITS: u32 = 30;

pub(crate) mod tag {
    /// A null pointer.
    pub const ABSENT: u64 = 6;
    /// Its bits.
    pub const FLOAT: u64 = 8;
    /// Whether it is negative, and its digits as copied bytes.
    pub const INT: u64 = 10;
    /// The bytes in a character, and the characters as copied bytes.
    pub const STR: u64 = 12;
    /// Copied bytes.
    pub const BYTES: u64 = 14;
    /// The length of a list or a tuple, and its first items.
    pub const SEQUENCE: u64 = 16;
    /// The length, the count of entries, and the key and value of the first of them.
    pub const DICT: u64 = 18;
    /// The name of its type, as copied text.
    pub const OBJECT: u64 = 20;
    /// What the cell holds.
    pub const CELL: u64 = 22;
}

/// The words of a record that are still to be read. Each method gives `None` if they end too soon.
#[derive(Clone, Copy)]
pub(crate) struct Words<'a>(pub &'a [u64]);

impl<'a> Words<'a> {
    #[inline]
    pub fn word(&mut self) -> Option<u64> {
        self.0.split_off_first().copied()
    }

    /// Takes the next word if it passes a test.
    #[inline]
    pub fn word_if(&mut self, test: impl Fn(u64) -> bool) -> Option<u64> {
        self.0.first().filter(|word| test(**word))?;
        self.word()
    }

    /// Copied bytes or text, and whether there was more.
    pub fn copied(&mut self) -> Option<(&'a [u8], bool)> {
        let (reading, rest) = Reading::split_memory(self.0)?;
        self.0 = rest;
        match reading.status {
            Status::Whole => Some((reading.bytes, false)),
            Status::Cut => Some((reading.bytes, true)),
            _ => None,
        }
    }

    /// A type's `__name__`. A type that is written in C has its module before that.
    pub fn type_name(&mut self) -> Option<String> {
        let (bytes, cut) = self.copied()?;
        let full = String::from_utf8_lossy(bytes);
        let name = full.rsplit('.').next().unwrap_or_default();
        Some(if cut { format!("{full}…") } else { name.to_owned() })
    }

    /// The inner `None` is for anything but a string.
    pub fn name(&mut self) -> Option<Option<String>> {
        let Some(Value::Text { bytes, cut }) = self.item()? else { return Some(None) };
        Some(Some(String::from_utf8_lossy(&bytes).into_owned() + if cut { "…" } else { "" }))
    }

    /// A parameter that an inner function uses is put in a cell before the frame starts.
    pub fn value(&mut self, is_in_cell: bool) -> Option<Value> {
        let is_cell = self.word_if(|word| word == tag::CELL).is_some();
        let value = match self.word_if(|word| word == tag::SEQUENCE || word == tag::DICT) {
            Some(tag::SEQUENCE) => self.sequence()?,
            Some(_) => self.dict()?,
            None => self.item()?.unwrap_or_else(unbound),
        };
        Some(if is_cell && !is_in_cell { of_type("cell") } else { value })
    }

    fn sequence(&mut self) -> Option<Value> {
        let length = self.word()?;
        let mut items = Vec::new();
        for _ in 0..length.min(MOST_ITEMS.into()) {
            items.push(self.item()?.unwrap_or_else(unbound));
        }
        Some(Value::List { cut: length > items.len() as u64, items })
    }

    fn dict(&mut self) -> Option<Value> {
        let length = self.word()?;
        let entries = self.word()?;
        let mut members: Vec<(std::sync::Arc<str>, Value)> = Vec::new();
        for _ in 0..entries.min(MOST_ITEMS.into()) {
            // The entry of a key that was deleted stays, and is empty.
            let (Some(key), Some(value)) = (self.item()?, self.item()?) else { continue };
            let key = key_text(&key);
            // Two keys may look alike, and JSON has room for only one of them.
            if members.iter().all(|(other, _)| **other != *key) {
                members.push((key.into(), value));
            }
        }
        let more = length.saturating_sub(members.len() as u64);
        if more > 0 {
            members.push(("…".into(), Value::Name(format!("{more} more"))));
        }
        Some(Value::Struct(members))
    }

    /// A value that is not followed into other values. The inner `None` is for a null pointer.
    fn item(&mut self) -> Option<Option<Value>> {
        let word = self.word()?;
        let value = match word {
            tag::ABSENT => return Some(None),
            tag::FLOAT => Value::Double(f64::from_bits(self.word()?)),
            tag::INT => {
                let is_negative = self.word()? != 0;
                match self.copied()? {
                    (digits, false) => integer(digits, is_negative),
                    (_, true) => of_type("int"),
                }
            }
            tag::STR => {
                let width = self.word()?;
                let (characters, cut) = self.copied()?;
                Value::Text { bytes: utf8(characters, width)?, cut }
            }
            tag::BYTES => {
                let (bytes, cut) = self.copied()?;
                Value::Text { bytes: bytes.to_vec(), cut }
            }
            tag::OBJECT => of_type(&self.type_name()?),
            _ => dynamic::in_place(word)?,
        };
        Some(Some(value))
    }
}

fn of_type(name: &str) -> Value {
    Value::Name(["<", name, ">"].concat())
}

fn unbound() -> Value {
    Value::Unavailable("it has no value".to_owned())
}

fn key_text(key: &Value) -> String {
    match key {
        Value::Text { bytes, cut } => {
            String::from_utf8_lossy(bytes).into_owned() + if *cut { "…" } else { "" }
        }
        Value::Signed(number) => number.to_string(),
        Value::Double(number) => format!("{number:?}"),
        Value::Bool(true) => "True".to_owned(),
        Value::Bool(false) => "False".to_owned(),
        Value::Name(text) | Value::WideFloat(text) => text.clone(),
        _ => "None".to_owned(),
    }
}

/// A string holds each character in `width` bytes.
fn utf8(characters: &[u8], width: u64) -> Option<Vec<u8>> {
    if width == 1 && characters.is_ascii() {
        return Some(characters.to_vec());
    }
    if !matches!(width, 1 | 2 | 4) {
        return None;
    }
    let mut text = String::new();
    for unit in characters.chunks_exact(width as usize) {
        let mut code = [0; 4];
        code[..unit.len()].copy_from_slice(unit);
        text.push(char::from_u32(u32::from_le_bytes(code)).unwrap_or(char::REPLACEMENT_CHARACTER));
    }
    Some(text.into_bytes())
}

/// The least significant digit comes first.
fn integer(digits: &[u8], is_negative: bool) -> Value {
    const BILLION: u64 = 1_000_000_000;
    // The same number in base one billion, again with the least significant digit first.
    let mut groups = vec![0];
    for digit in digits.as_chunks().0.iter().rev() {
        let mut carry = u64::from(u32::from_le_bytes(*digit));
        for group in &mut groups {
            carry += *group << DIGIT_BITS;
            *group = carry % BILLION;
            carry /= BILLION;
        }
        while carry != 0 {
            groups.push(carry % BILLION);
            carry /= BILLION;
        }
    }
    let sign = if is_negative { "-" } else { "" };
    let mut text = format!("{sign}{}", groups.pop().unwrap_or(0));
    for group in groups.iter().rev() {
        text += &format!("{group:09}");
    }
    text.parse().map_or(Value::WideFloat(text), Value::Signed)
}
