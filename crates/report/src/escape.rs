//! Text from the traced program, made safe for a terminal.

use std::borrow::Cow;

/// Whether a character could drive a terminal or reorder the text around it.
pub(crate) fn is_control(character: char) -> bool {
    let bidi = matches!(character,
        '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    character.is_control() || bidi
}

/// Replaces C0 and C1 controls, DEL and bidirectional controls with visible escapes.
pub fn escape(text: &str) -> Cow<'_, str> {
    if !text.contains(is_control) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len() + 8);
    for character in text.chars() {
        match character {
            '\n' | '\r' | '\t' => escaped.extend(character.escape_default()),
            _ if !is_control(character) => escaped.push(character),
            _ if character.is_ascii() => escaped += &format!("\\x{:02x}", u32::from(character)),
            _ => escaped.extend(character.escape_unicode()),
        }
    }
    Cow::Owned(escaped)
}
