//! Names for the flags and the choices that system calls and the C library take.

use callscope_arch::Linux;
use callscope_model::Shape;

/// The shape for one set of `constants.txt`. `None` if there is no such set.
pub fn constants_shape(set: &str, size: u8, signed: bool) -> Option<Shape> {
    let mut paragraphs = include_str!("constants.txt").split("\n\n");
    let (kind, entries) = paragraphs
        .find_map(|paragraph| paragraph.strip_prefix(set)?.strip_prefix(": ")?.split_once('\n'))?;
    let entry = |text: &str| {
        let (name, value) = text.split_once('=')?;
        Some((on_host(name, value)?, name.into()))
    };
    let names = entries.split_whitespace().map(entry).collect::<Option<_>>()?;
    Some(match kind.strip_prefix("flags ") {
        Some(mask) => Shape::Flags { size, choice_mask: number(mask)?, names },
        None => Shape::Enum { size, signed, names },
    })
}

/// The value of a name in any of the sets.
pub fn constant(name: &str) -> Option<u64> {
    let mut entries = include_str!("constants.txt").split_whitespace();
    entries.find_map(|entry| on_host(name, entry.strip_prefix(name)?.strip_prefix('=')?))
}

/// The file has the values of x86-64, and a few differ on other processors.
fn on_host(name: &str, listed: &str) -> Option<u64> {
    let own = Linux::HOST.constants.iter().find(|(own, _)| *own == name);
    own.map_or_else(|| number(listed), |(_, value)| Some(*value))
}

/// A C integer constant in decimal or hexadecimal, without a suffix.
pub fn number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse::<i64>().ok().map(|value| value as u64),
    }
}
