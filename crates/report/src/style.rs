//! How text is fitted to where it goes.

use unicode_width::UnicodeWidthChar;

use crate::units::Append;

/// The default suits a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Style {
    pub colour: bool,
    /// Lines are cut to this many columns.
    pub width: Option<usize>,
    /// Someone is watching. A call that has not ended a moment after it began is shown at once,
    /// so which calls take a single line then depends on timing.
    pub watched: bool,
    /// Long runs of the same call are printed in full.
    pub unfolded: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Colour {
    Faint,
    Bold,
    Kernel,
    Error,
    Notice,
}

const RESET: &str = "\x1b[0m";

impl Style {
    /// Appends what `write` writes, in a colour if colours are on.
    #[inline]
    pub(crate) fn paint(
        &self,
        out: &mut Vec<u8>,
        colour: Colour,
        write: impl FnOnce(&mut Vec<u8>),
    ) {
        if self.colour {
            out.text(match colour {
                Colour::Faint => "\x1b[2m",
                Colour::Bold => "\x1b[1m",
                Colour::Kernel => "\x1b[35m",
                Colour::Error => "\x1b[31m",
                Colour::Notice => "\x1b[33m",
            });
        }
        write(out);
        if self.colour {
            out.text(RESET);
        }
    }

    /// Ends the line that starts at `start`, cutting it if it is too wide.
    #[inline]
    pub(crate) fn end_line(&self, out: &mut Vec<u8>, start: usize) {
        if let Some(width) = self.width
            && let Some(length) = cut_length(&out[start..], width)
        {
            out.truncate(start + length);
            out.text(if self.colour { RESET } else { "" });
            out.text("…");
        }
        out.push(b'\n');
    }
}

/// How many bytes of a line fit before an ellipsis. `None` if all of it fits without one.
fn cut_length(line: &[u8], width: usize) -> Option<usize> {
    let (mut columns, mut fitting, mut in_colour_code) = (0, 0, false);
    for (at, character) in str::from_utf8(line).ok()?.char_indices() {
        // The only escape sequences in a line are those of `paint`.
        if in_colour_code || character == '\x1b' {
            in_colour_code = character != 'm';
            continue;
        }
        if columns < width {
            fitting = at;
        }
        columns += character.width().unwrap_or(0);
        if columns > width {
            return Some(fitting);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cut(line: &str, width: usize) -> String {
        let mut out = line.as_bytes().to_vec();
        Style { width: Some(width), ..Style::default() }.end_line(&mut out, 0);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn lines_are_cut_by_columns_and_not_by_bytes() {
        assert_eq!(cut("abcde", 5), "abcde\n");
        assert_eq!(cut("abcdef", 5), "abcd…\n");
        assert_eq!(cut("日本語", 4), "日…\n");
        assert_eq!(cut("\x1b[1mabc\x1b[0m", 3), "\x1b[1mabc\x1b[0m\n");
    }
}
