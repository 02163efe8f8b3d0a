//! Values as JSON.

use std::fmt::Debug;

use callscope_model::Value;

use crate::escape::{is_control, is_plain};
use crate::units::Append;

/// Appends a JSON string. More is escaped than JSON asks for, so that it is safe on a terminal.
pub fn json_string(out: &mut Vec<u8>, text: &str) {
    out.push(b'"');
    push_contents(out, text);
    out.push(b'"');
}

fn push_contents(out: &mut Vec<u8>, text: &str) {
    if is_plain(text.as_bytes()) {
        return out.text(text);
    }
    for character in text.chars() {
        match character {
            '"' | '\\' | '\n' | '\r' | '\t' => out.display(character.escape_default()),
            _ if is_control(character) => {
                out.display(format_args!("\\u{:04x}", u32::from(character)))
            }
            _ => out.text(character.encode_utf8(&mut [0; 4])),
        }
    }
}

/// Appends a value. Integers are exact however wide, and invalid UTF-8 becomes U+FFFD.
pub fn json_value(out: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Signed(number) => out.signed(*number),
        Value::Unsigned(number) => out.unsigned(*number),
        Value::Hex(number) | Value::Octal(number) => out.number(*number),
        Value::Char(code) => out.number(*code),
        Value::Errno(result) => out.number(*result),
        Value::Bool(truth) => out.display(truth),
        Value::Single(number) => push_float(out, number, number.is_finite()),
        Value::Double(number) => push_float(out, number, number.is_finite()),
        Value::WideFloat(digits) => out.text(digits),
        Value::Described { data, .. } => json_value(out, data),
        Value::Null => out.text("null"),
        Value::Pointer(address) => {
            out.push(b'"');
            out.hex(*address);
            out.push(b'"');
        }
        Value::Name(name) => json_string(out, name),
        Value::Text { bytes, cut } => {
            out.push(b'"');
            push_contents(out, &String::from_utf8_lossy(whole_characters(bytes, *cut)));
            out.text(if *cut { "…\"" } else { "\"" });
        }
        Value::Struct(members) => {
            json_object(out, members.iter().map(|(name, value)| (&**name, value)))
        }
        Value::List { items, cut } => {
            out.push(b'[');
            out.joined(items, ",", json_value);
            if *cut {
                out.text(if items.is_empty() { "\"…\"" } else { ",\"…\"" });
            }
            out.push(b']');
        }
        Value::Unavailable(why) => {
            out.text("{\"unavailable\":");
            json_string(out, why);
            out.push(b'}');
        }
    }
}

/// Appends named values as an object.
#[inline]
pub fn json_object<'a>(out: &mut Vec<u8>, members: impl Iterator<Item = (&'a str, &'a Value)>) {
    out.push(b'{');
    for (index, (name, value)) in members.enumerate() {
        out.text(if index == 0 { "" } else { "," });
        json_string(out, name);
        out.push(b':');
        json_value(out, value);
    }
    out.push(b'}');
}

fn push_float(out: &mut Vec<u8>, number: impl Debug, finite: bool) {
    let quote = if finite { "" } else { "\"" };
    out.display(format_args!("{quote}{number:?}{quote}"));
}

/// Leaves out the start of a character that the cut went through.
pub fn whole_characters(bytes: &[u8], cut: bool) -> &[u8] {
    match str::from_utf8(bytes) {
        Err(error) if cut && error.error_len().is_none() => &bytes[..error.valid_up_to()],
        _ => bytes,
    }
}
