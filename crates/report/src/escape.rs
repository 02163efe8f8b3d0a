//! Text from the traced program, made safe for a terminal.

use std::borrow::Cow;

use crate::units::Append;

/// Whether a character could drive a terminal or reorder the text around it.
pub(crate) fn is_control(character: char) -> bool {
    let bidi = matches!(character,
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    character.is_control() || bidi
}

/// Whether bytes can go between quotes as they are, in text and in JSON.
#[inline]
pub(crate) fn is_plain(bytes: &[u8]) -> bool {
    bytes.iter().all(|byte| matches!(byte, b' '..=b'~') && !matches!(byte, b'"' | b'\\'))
}

/// Replaces C0 and C1 controls, DEL and bidirectional controls with visible escapes.
pub fn escape(text: &str) -> Cow<'_, str> {
    if !text.contains(is_control) {
        return Cow::Borrowed(text);
    }
    let mut escaped = Vec::new();
    push_name(&mut escaped, text);
    Cow::Owned(String::from_utf8_lossy(&escaped).into_owned())
}

/// Appends text with its controls escaped.
#[inline]
pub(crate) fn push_name(out: &mut Vec<u8>, name: &str) {
    if is_plain(name.as_bytes()) {
        out.text(name);
    } else {
        name.chars().for_each(|character| push_character(out, character));
    }
}

/// Appends bytes in quotes, as a C programmer would read them.
pub(crate) fn push_quoted(out: &mut Vec<u8>, bytes: &[u8], quote: u8) {
    out.push(quote);
    if quote == b'"' && is_plain(bytes) {
        out.extend_from_slice(bytes);
    } else {
        for chunk in bytes.utf8_chunks() {
            for character in chunk.valid().chars() {
                if character == '\\' || character == char::from(quote) {
                    out.push(b'\\');
                }
                push_character(out, character);
            }
            chunk.invalid().iter().for_each(|byte| out.display(format_args!("\\x{byte:02x}")));
        }
    }
    out.push(quote);
}

fn push_character(out: &mut Vec<u8>, character: char) {
    match character {
        _ if !is_control(character) => out.text(character.encode_utf8(&mut [0; 4])),
        '\n' | '\r' | '\t' => out.display(character.escape_default()),
        ..='\x7f' => out.display(format_args!("\\x{:02x}", u32::from(character))),
        _ => out.display(character.escape_unicode()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_control_is_made_visible() {
        assert_eq!(escape("a\x1b[2J\n\x7f\u{9b}\u{202e}é"), r"a\x1b[2J\n\x7f\u{9b}\u{202e}é");
    }

    #[test]
    fn quoted_bytes_are_unambiguous() {
        let mut out = Vec::new();
        push_quoted(&mut out, b"\"\\x\xff'\0", b'"');
        assert_eq!(out, br#""\"\\x\xff'\x00""#);
    }
}
