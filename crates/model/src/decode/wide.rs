//! Text whose code units are wider than a byte: UTF-16 and UTF-32.

/// The units before the first NUL, or `None` if there is no NUL.
pub(super) fn before_nul(bytes: &[u8], unit: u8) -> Option<&[u8]> {
    let unit = usize::from(unit);
    let end = bytes.chunks_exact(unit).position(|code| code.iter().all(|byte| *byte == 0))?;
    Some(&bytes[..end * unit])
}

/// The text as UTF-8. A unit that is no character becomes U+FFFD, and half a unit is dropped.
pub(super) fn to_utf8(bytes: &[u8], unit: u8) -> Vec<u8> {
    let text: String = if unit == 2 {
        let units = bytes.as_chunks().0.iter().map(|code| u16::from_le_bytes(*code));
        char::decode_utf16(units).map(|it| it.unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
    } else {
        let units = bytes.as_chunks().0.iter().map(|code| u32::from_le_bytes(*code));
        units.map(|code| char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
    };
    text.into_bytes()
}
