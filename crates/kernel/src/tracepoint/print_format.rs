//! What a tracepoint's `print fmt` says about its fields, beyond their types.
//!
//! It is a `printk` format and its C arguments. Only arguments that are a bare field, or a table of
//! plain numbers with names for one, are understood here. `labels` reads the rest.

use callscope_model::{Names, Shape};

use crate::syscall::number;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Hint {
    Function,
    CodeAddress,
    Pointer,
    String,
    Hex,
    Octal,
    Choice(Names),
    Flags(Names),
}

impl Hint {
    /// `None` if the hint cannot be true of a field of this size.
    pub(super) fn shape(&self, size: u8, signed: bool) -> Option<Shape> {
        Some(match self {
            Hint::Hex => Shape::Hex { size },
            Hint::Octal => Shape::Octal { size },
            Hint::Choice(names) => Shape::Enum { size, signed, names: names.clone() },
            Hint::Flags(names) => Shape::Flags { size, choice_mask: 0, names: names.clone() },
            _ if size != 8 => return None,
            Hint::Function => Shape::FunctionPointer,
            Hint::CodeAddress => Shape::CodeAddress,
            Hint::Pointer => Shape::Pointer,
            Hint::String => Shape::CString,
        })
    }
}

/// Each argument, after its conversion from the letter on.
pub(super) fn arguments(text: &str) -> Vec<(&str, &str)> {
    let arguments = split_arguments(text);
    let Some((format, arguments)) = arguments.split_first() else { return Vec::new() };
    conversions(format).into_iter().zip(arguments.iter().copied()).collect()
}

/// The field that an argument prints, and how.
pub(super) fn hint<'a>(conversion: &str, argument: &'a str) -> Option<(&'a str, Hint)> {
    let call = |name| Some(split_arguments(argument.strip_prefix(name)?.strip_suffix(')')?));
    if let Some([value, table @ ..]) = call("__print_symbolic(").as_deref() {
        return Some((field(value)?, Hint::Choice(names(table)?)));
    }
    if let Some([value, _separator, table @ ..]) = call("__print_flags(").as_deref() {
        return Some((field(value)?, Hint::Flags(names(table)?)));
    }
    let hint = match conversion.as_bytes() {
        [b'p', b's' | b'f', ..] => Hint::Function,
        [b'p', b'S' | b'F', ..] => Hint::CodeAddress,
        [b'p', ..] => Hint::Pointer,
        [b's', ..] => Hint::String,
        [b'x' | b'X', ..] => Hint::Hex,
        [b'o', ..] => Hint::Octal,
        _ => return None,
    };
    Some((field(argument)?, hint))
}

/// The format from each conversion's letter on. A `*` takes an argument too, and gives an empty one.
fn conversions(format: &str) -> Vec<&str> {
    let mut all = Vec::new();
    let mut rest = format;
    while let Some((_, after)) = rest.split_once('%') {
        let letter = after.trim_start_matches(|c| "0123456789.*-+# hlLzt".contains(c));
        all.extend(after[..after.len() - letter.len()].matches('*').map(|_| ""));
        rest = letter.strip_prefix('%').unwrap_or_else(|| {
            all.push(letter);
            letter
        });
    }
    all
}

/// The name in `REC->name`, which may be cast or in parentheses.
fn field(argument: &str) -> Option<&str> {
    let (before, after) = argument.split_once("REC->")?;
    let name = after.trim_end_matches([')', ' ']);
    let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let before = before.trim_end_matches(['(', ' ']);
    let only_casts = before.is_empty() || before.starts_with('(') && before.ends_with(')');
    (only_casts && name.chars().all(is_word)).then_some(name)
}

/// Reads entries like `{ (1 << 3), "NAME" }`. `None` if any value is more than that.
fn names(table: &[&str]) -> Option<Names> {
    let entries = table.iter().filter_map(|entry| {
        let (value, name) = entry.strip_prefix('{')?.strip_suffix('}')?.split_once(',')?;
        Some((value, name.trim().strip_prefix('"')?.strip_suffix('"')?))
    });
    entries.map(|(value, name)| Some((constant(value)?, name.into()))).collect()
}

fn constant(text: &str) -> Option<u64> {
    let literal = |text: &str| {
        number(text.trim_matches(['(', ')', ' ']).trim_end_matches(['u', 'U', 'l', 'L']))
    };
    match text.split_once("<<") {
        Some((value, shift)) => literal(value)?.checked_shl(literal(shift)?.try_into().ok()?),
        None => literal(text),
    }
}

/// Splits at the commas that are outside brackets and strings.
fn split_arguments(text: &str) -> Vec<&str> {
    let mut depth = 0_usize;
    let mut quoted = false;
    let mut escaped = false;
    let is_separator = move |c: char| {
        match c {
            _ if std::mem::take(&mut escaped) => {}
            '\\' => escaped = true,
            '"' => quoted = !quoted,
            _ if quoted => {}
            '(' | '{' => depth += 1,
            ')' | '}' => depth = depth.saturating_sub(1),
            _ => return c == ',' && depth == 0,
        }
        false
    };
    text.split(is_separator).map(str::trim).collect()
}
