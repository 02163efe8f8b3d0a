//! Values as text for people.

use callscope_model::Value;

use crate::escape::{push_name, push_quoted};
use crate::json::whole_characters;
use crate::units::Append;
use callscope_names::errno_name;

/// Appends a value as valid UTF-8 with no control characters.
pub fn text_value(out: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Signed(number) => out.signed(*number),
        Value::Unsigned(number) => out.unsigned(*number),
        Value::Hex(number) | Value::Pointer(number) => out.hex(*number),
        Value::Octal(0) => out.push(b'0'),
        Value::Octal(number) => out.display(format_args!("0{number:o}")),
        Value::Char(code) => push_character(out, *code),
        Value::Bool(truth) => out.display(truth),
        Value::Single(number) => out.display(format_args!("{number:?}")),
        Value::Double(number) => out.display(format_args!("{number:?}")),
        Value::WideFloat(text) | Value::Name(text) => push_name(out, text),
        Value::Errno(result) => {
            out.number(*result);
            if let Some(name) = errno_name(*result) {
                out.push(b' ');
                out.text(name);
            }
        }
        Value::Described { shown, .. } => text_value(out, shown),
        Value::Null => out.text("NULL"),
        Value::Text { bytes, cut } => {
            push_quoted(out, whole_characters(bytes, *cut), b'"');
            if *cut {
                out.pop();
                out.text("…\"");
            }
        }
        Value::Struct(members) => {
            out.push(b'{');
            push_named(out, members);
            out.push(b'}');
        }
        Value::List { items, cut } => {
            out.push(b'[');
            out.joined(items, ", ", text_value);
            if *cut {
                out.text(if items.is_empty() { "…" } else { ", …" });
            }
            out.push(b']');
        }
        Value::Unavailable(why) => {
            out.text("<unavailable: ");
            push_name(out, why);
            out.push(b'>');
        }
    }
}

/// Appends a call's result, with the name of its error where the result does not give that.
pub fn text_result(out: &mut Vec<u8>, result: &Value, errno: Option<i32>) {
    text_value(out, result);
    if let Some(name) = errno.and_then(errno_name)
        && !matches!(result, Value::Errno(_))
    {
        out.push(b' ');
        out.text(name);
    }
}

/// Appends `a=1, b=2`.
#[inline]
pub(crate) fn push_named(out: &mut Vec<u8>, values: &[(impl AsRef<str>, Value)]) {
    out.joined(values, ", ", |out, (name, value)| {
        push_name(out, name.as_ref());
        out.push(b'=');
        text_value(out, value);
    });
}

/// The code, and the character if it is one in every encoding and width.
fn push_character(out: &mut Vec<u8>, code: i64) {
    out.number(code);
    if let Ok(byte @ (b' '..=b'~' | b'\n' | b'\r' | b'\t')) = u8::try_from(code) {
        out.push(b' ');
        push_quoted(out, &[byte], b'\'');
    }
}
