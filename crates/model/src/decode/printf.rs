//! The arguments of `printf` and its like, each shown as its conversion says.

use std::ops::Range;

use super::bytes::{Bytes, Why};
use super::{Decoder, scalar, unavailable};
use crate::interpret::FORMAT_MODIFIERS;
use crate::{FloatFormat, Shape, Value};

/// The words that hold the arguments still to come, by their indexes.
struct Arguments<'a> {
    bytes: Bytes<'a>,
    integers: Range<u32>,
    floats: Range<u32>,
    stack: Range<u32>,
}

impl Arguments<'_> {
    /// `None` if it lies beyond what was captured.
    fn next(&mut self, is_float: bool) -> Option<Result<u64, Why>> {
        let registers = if is_float { &mut self.floats } else { &mut self.integers };
        let index = registers.next().or_else(|| self.stack.next())?;
        Some(self.bytes.word(8 * index))
    }
}

impl Decoder<'_, '_> {
    pub(super) fn formatted(
        &mut self,
        integers: u8,
        floats: u8,
        bytes: Bytes<'_>,
    ) -> Result<Value, Why> {
        let Value::Text { bytes: format, cut } = self.c_string(bytes.word(0)?)? else {
            return Ok(Value::Null);
        };
        let floats_from = 1 + u32::from(integers);
        let stack_from = floats_from + u32::from(floats);
        let mut arguments = Arguments {
            bytes,
            integers: 1..floats_from,
            floats: floats_from..stack_from,
            stack: stack_from..bytes.len() as u32 / 8,
        };
        let mut items = Vec::new();
        let mut rest = &format[..];
        while let Some(start) = rest.iter().position(|byte| *byte == b'%') {
            rest = &rest[start + 1..];
            let is_modifier =
                |byte: &u8| FORMAT_MODIFIERS.contains(byte) || *byte < 64 && *byte != b'%';
            let (modifiers, after) =
                rest.split_at(rest.iter().take_while(|it| is_modifier(it)).count());
            let Some((letter, after)) = after.split_first() else { break };
            rest = after;
            if modifiers.contains(&b'$') {
                return Err("the format numbers its arguments");
            }
            if self.convert(modifiers, *letter, &mut arguments, &mut items).is_none() {
                return Ok(Value::List { items, cut: true });
            }
        }
        Ok(if items.is_empty() && !cut { Value::Null } else { Value::List { items, cut } })
    }

    /// Appends the arguments of one conversion. `None` if it is not known where they are.
    fn convert(
        &mut self,
        modifiers: &[u8],
        letter: u8,
        arguments: &mut Arguments<'_>,
        items: &mut Vec<Value>,
    ) -> Option<()> {
        let mut last_star = None;
        for _ in modifiers.iter().filter(|byte| **byte == b'*') {
            let number = arguments.next(false)?.ok()? as i32;
            items.push(Value::Signed(number.into()));
            last_star = Some(number);
        }
        let size = match modifiers {
            [.., b'h', b'h'] => 1,
            [.., b'h'] => 2,
            [.., b'l' | b'L' | b'q' | b'j' | b'z' | b'Z' | b't'] => 8,
            _ => 4,
        };
        let shape = match letter {
            b'%' | b'm' => return Some(()),
            b'd' | b'i' => Shape::Int { size, signed: true },
            b'u' | b'b' | b'B' => Shape::Int { size, signed: false },
            b'x' | b'X' => Shape::Hex { size },
            b'o' => Shape::Octal { size },
            b'c' if size == 4 => Shape::Char { size: 1, signed: false },
            b'c' | b'C' => Shape::Char { size: 4, signed: false },
            b's' if size == 4 => Shape::CString,
            b's' | b'S' | b'p' | b'n' => Shape::Pointer,
            // A `long double` is on the stack, and moves the arguments after it.
            _ if matches!(modifiers, [.., b'L' | b'q'] | [.., b'l', b'l']) => return None,
            b'a' | b'A' | b'e' | b'E' | b'f' | b'F' | b'g' | b'G' => {
                Shape::Float(FloatFormat::Double)
            }
            _ => return None,
        };
        items.push(match arguments.next(matches!(shape, Shape::Float(_)))? {
            Err(why) => unavailable(why),
            Ok(address) if shape == Shape::CString => {
                cut_to(self.c_string(address).ok()?, precision(modifiers, last_star))
            }
            Ok(word) => scalar::decode(&shape, word.into())?,
        });
        Some(())
    }
}

/// The most bytes of a string that a conversion prints.
fn precision(modifiers: &[u8], last_star: Option<i32>) -> Option<usize> {
    let (_, digits) = str::from_utf8(modifiers).ok()?.split_once('.')?;
    match digits {
        "" => Some(0),
        "*" => usize::try_from(last_star?).ok(),
        digits => digits.parse().ok(),
    }
}

fn cut_to(text: Value, precision: Option<usize>) -> Value {
    match (text, precision) {
        (Value::Text { mut bytes, .. }, Some(length)) if length <= bytes.len() => {
            bytes.truncate(length);
            Value::Text { bytes, cut: false }
        }
        (other, _) => other,
    }
}
