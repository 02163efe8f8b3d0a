//! What follows a probe's place: `[CAPTURE]... [if CONDITION]`.

use super::cursor::{Cursor, Parsed};
use super::expression;
use super::term::{Format, Item, Style, Term};

const MAX_CAPTURES: usize = 128;
const TYPES: &str = "u8 to u64, s8 to s64, x8 to x64, u, s, x, string, char, symbol, \
                     path, errno, dev, ipv4, ipv6, be16, be32 \
                     or bWIDTH@OFFSET/CONTAINER";

pub(super) fn parse(cursor: &mut Cursor<'_>) -> Parsed<(Vec<Item>, Option<Term>)> {
    let mut items = Vec::new();
    loop {
        cursor.skip_spaces();
        if cursor.peek().is_none() {
            return Ok((items, None));
        }
        if cursor.eat_word("if") {
            let condition = condition(cursor, &items)?;
            return Ok((items, Some(condition)));
        }
        if items.len() == MAX_CAPTURES {
            return Err(cursor.error(format!("a probe may have at most {MAX_CAPTURES} captures")));
        }
        let start = cursor.at;
        let item = item(cursor)?;
        if let Item::Value { name, .. } = &item
            && items.iter().any(|earlier| is_named(earlier, name) && *earlier != item)
        {
            let message = format!("two captures are named `{name}`: write NAME= before one");
            return Err(cursor.error_at(start, message));
        }
        items.push(item);
        if !cursor.at_break() {
            return Err(cursor.expected("a space or the end of the probe"));
        }
    }
}

fn is_named(item: &Item, wanted: &str) -> bool {
    matches!(item, Item::Value { name, .. } if name == wanted)
}

fn condition(cursor: &mut Cursor<'_>, items: &[Item]) -> Parsed<Term> {
    let term = expression::condition(cursor, items)?;
    cursor.skip_spaces();
    match cursor.peek() {
        None => Ok(term),
        Some('=') => Err(cursor.error("write `==` to compare")),
        Some(_) => Err(cursor.expected("an operator or the end of the probe")),
    }
}

fn item(cursor: &mut Cursor<'_>) -> Parsed<Item> {
    if cursor.eat_word("$params") || cursor.eat("$arg*") {
        return Ok(Item::Parameters);
    }
    if cursor.eat_word("$vars") {
        return Ok(Item::Variables);
    }
    let mut ahead = *cursor;
    let label = ahead.word();
    let is_labelled = !label.is_empty() && ahead.eat("=") && ahead.peek() != Some('=');
    if is_labelled {
        *cursor = ahead;
    }
    let start = cursor.at;
    let term = expression::capture(cursor)?;
    let name = if is_labelled { label } else { cursor.since(start) }.to_owned();
    // perf needs to be told which pointers lead to user memory. Here the address tells.
    cursor.eat_word("@user");
    let format = if cursor.eat(":") { Some(format(cursor)?) } else { None };
    cursor.eat_word("@user");
    Ok(Item::Value { name, term, format })
}

fn format(cursor: &mut Cursor<'_>) -> Parsed<Format> {
    let start = cursor.at;
    for (word, format) in [
        ("path", Format::Path),
        ("errno", Format::Errno),
        ("dev", Format::Device),
        ("ipv4", Format::Ipv4),
        ("ipv6", Format::Ipv6),
        ("be16", Format::BigEndian { size: 2 }),
        ("be32", Format::BigEndian { size: 4 }),
    ] {
        if cursor.eat_word(word) {
            return Ok(format);
        }
    }
    let style = match cursor.take_while(char::is_alphabetic) {
        "string" | "ustring" => return Ok(count(cursor)?.map_or(Format::String, Format::Strings)),
        "char" => return Ok(count(cursor)?.map_or(Format::Char, Format::Chars)),
        "symbol" | "symstr" => return Ok(Format::Symbol),
        "b" => return bits(cursor, start),
        "u" => Style::Unsigned,
        "s" => Style::Signed,
        "x" => Style::Hex,
        _ => return Err(cursor.error_at(start, format!("expected a type: {TYPES}"))),
    };
    if !cursor.peek().is_some_and(|c| c.is_ascii_digit()) {
        return Ok(Format::Integer { style, size: None, count: None });
    }
    Ok(Format::Integer { style, size: Some(size(cursor)?), count: count(cursor)? })
}

/// The `[N]` that makes a type an array, if it comes next.
fn count(cursor: &mut Cursor<'_>) -> Parsed<Option<u32>> {
    if !cursor.eat("[") {
        return Ok(None);
    }
    let count = cursor.small_number("a count of elements")?;
    cursor.expect("]")?;
    Ok(Some(count))
}

/// Reads a width in bits, and gives it in bytes.
fn size(cursor: &mut Cursor<'_>) -> Parsed<u8> {
    let start = cursor.at;
    match cursor.small_number::<u8>("a width in bits")? {
        bits @ (8 | 16 | 32 | 64) => Ok(bits / 8),
        _ => Err(cursor.error_at(start, "the width must be 8, 16, 32 or 64")),
    }
}

fn bits(cursor: &mut Cursor<'_>, start: usize) -> Parsed<Format> {
    let width: u8 = cursor.small_number("the bitfield's width")?;
    cursor.expect("@")?;
    let offset: u8 = cursor.small_number("the bitfield's offset")?;
    cursor.expect("/")?;
    let size = size(cursor)?;
    if width == 0 || width.saturating_add(offset) > 8 * size {
        return Err(cursor.error_at(start, "this bitfield does not fit in its container"));
    }
    Ok(Format::Bits { width, offset, size })
}
