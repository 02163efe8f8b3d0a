//! Numbers, counts and durations as text.

use std::fmt::Display;
use std::io::Write;

/// Appending to a buffer, which cannot fail. Printing is the cost of a replay, so the common
/// cases do not go through `std::fmt`.
pub(crate) trait Append {
    fn text(&mut self, text: &str);
    fn number(&mut self, number: impl itoa::Integer);
    fn signed(&mut self, number: i128);
    fn unsigned(&mut self, number: u128);
    fn hex(&mut self, number: u64);
    fn joined<T>(&mut self, items: &[T], separator: &str, push: impl FnMut(&mut Self, &T));
    fn display(&mut self, value: impl Display);
}

impl Append for Vec<u8> {
    #[inline]
    fn text(&mut self, text: &str) {
        self.extend_from_slice(text.as_bytes());
    }

    #[inline]
    fn number(&mut self, number: impl itoa::Integer) {
        self.text(itoa::Buffer::new().format(number));
    }

    #[inline]
    fn signed(&mut self, number: i128) {
        if number < 0 {
            self.push(b'-');
        }
        self.unsigned(number.unsigned_abs());
    }

    #[inline]
    fn unsigned(&mut self, number: u128) {
        match u64::try_from(number) {
            Ok(narrow) => self.number(narrow),
            Err(_) => self.number(number),
        }
    }

    #[inline]
    fn joined<T>(&mut self, items: &[T], separator: &str, mut push: impl FnMut(&mut Self, &T)) {
        for (index, item) in items.iter().enumerate() {
            if index != 0 {
                self.text(separator);
            }
            push(self, item);
        }
    }

    fn hex(&mut self, number: u64) {
        self.text("0x");
        let digit = |at: u32| b"0123456789abcdef"[(number >> (4 * at)) as usize & 15];
        self.extend((0..=number.max(1).ilog2() / 4).rev().map(digit));
    }

    fn display(&mut self, value: impl Display) {
        // Writing to memory does not fail.
        let _ = write!(self, "{value}");
    }
}

/// Writes a fixed-point number at the right of `field`, and leaves the rest of it alone.
#[inline]
pub(crate) fn right_align(field: &mut [u8], mut scaled: u64, decimals: usize) {
    for (place, byte) in field.iter_mut().rev().enumerate() {
        if place == decimals && decimals != 0 {
            *byte = b'.';
            continue;
        }
        *byte = b'0' + (scaled % 10) as u8;
        scaled /= 10;
        if scaled == 0 && place >= decimals {
            break;
        }
    }
}

/// A duration in eight columns, such as `  212 ns` or `  1.9 us`.
#[inline]
pub(crate) fn duration_field(ns: u64) -> [u8; 8] {
    let rounded = |unit: u64| ns.saturating_add(unit / 2) / unit;
    let (scaled, decimals, unit): (_, _, &[u8]) = match ns {
        0..1_000 => (ns, 0, b"ns"),
        1_000..999_950 => (rounded(100), 1, b"us"),
        999_950..999_950_000 => (rounded(100_000), 1, b"ms"),
        999_950_000..999_995_000_000 => (rounded(10_000_000), 2, b"s"),
        999_995_000_000..99_999_000_000_000 => (rounded(1_000_000_000), 0, b"s"),
        _ => (rounded(86_400_000_000_000), 0, b"d"),
    };
    let mut field = [b' '; 8];
    let (number, tail) = field.split_at_mut(7 - unit.len());
    right_align(number, scaled, decimals);
    tail[1..].copy_from_slice(unit);
    field
}

/// Such as `212 ns`, `1.9 us` or `2.50 s`.
pub fn duration_text(ns: u64) -> String {
    String::from_utf8_lossy(duration_field(ns).trim_ascii()).into_owned()
}

/// Such as `1 call` or `7,049,155 calls`.
pub fn count_text(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(count), if count == 1 { "" } else { "s" })
}

/// A number with commas between its thousands.
pub(crate) fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_change_unit_where_rounding_would_overflow() {
        let cases = [
            (0, "0 ns"),
            (999, "999 ns"),
            (1_940, "1.9 us"),
            (999_949, "999.9 us"),
            (999_950, "1.0 ms"),
            (999_950_000, "1.00 s"),
            (3_600_000_000_000, "3600 s"),
            (u64::MAX, "213503 d"),
        ];
        for (ns, text) in cases {
            assert_eq!(duration_text(ns), text);
        }
    }

    #[test]
    fn counts_are_grouped_and_agree_with_their_noun() {
        assert_eq!(count_text(1, "call"), "1 call");
        assert_eq!(count_text(7_049_055, "call"), "7,049,055 calls");
    }
}
