//! How text is fitted to where it goes.

use unicode_width::UnicodeWidthChar;

use crate::units::Append;

/// The default suits a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Style {
    /// Colour codes are written.
    pub colour: bool,
    /// Lines are cut to this many columns.
    pub width: Option<usize>,
    /// Someone is watching. A call that has not ended a moment after it began is shown at once,
    /// so which calls take a single line then depends on timing.
    pub watched: bool,
    /// Long runs of the same call, and long values, are printed in full.
    pub unfolded: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Colour {
    Faint,
    Bold,
    Kernel,
    Error,
    Notice,
    Good,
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
                Colour::Good => "\x1b[32m",
            });
        }
        write(out);
        if self.colour {
            out.text(RESET);
        }
    }

    /// Ends the line that starts at `start`, cutting it if it is too wide.
    pub(crate) fn end_line(&self, out: &mut Vec<u8>, start: usize) {
        self.end_line_keeping(out, start, 0);
    }

    /// As [`Style::end_line`], but the cut comes before the last `ending` bytes if they are short.
    #[inline]
    pub(crate) fn end_line_keeping(&self, out: &mut Vec<u8>, start: usize, ending: usize) {
        if let Some(width) = self.width {
            self.cut(out, start, ending, width);
        }
        out.push(b'\n');
    }

    fn cut(&self, out: &mut Vec<u8>, start: usize, ending: usize, width: usize) {
        let width_of = |text| characters(text).map(|(_, columns)| columns).sum::<usize>();
        if width_of(&out[start..]) <= width {
            return;
        }
        let mut end = out.len() - ending;
        let mut used = width_of(&out[end..]);
        if used > width / 3 {
            end = out.len();
            used = 0;
        }
        let overflow = characters(&out[start..end]).find(|(_, columns)| {
            used += columns;
            used >= width
        });
        let cut = overflow.map_or(end, |(at, _)| start + at);
        out.splice(cut..end, (if self.colour { RESET } else { "" }).bytes().chain("…".bytes()));
    }
}

/// The offset and the width of each character that shows.
fn characters(line: &[u8]) -> impl Iterator<Item = (usize, usize)> {
    let mut in_colour_code = false;
    str::from_utf8(line).unwrap_or_default().char_indices().filter_map(move |(at, character)| {
        // The only escape sequences in a line are those of `paint`.
        if in_colour_code || character == '\x1b' {
            in_colour_code = character != 'm';
            return None;
        }
        Some((at, character.width().unwrap_or(0)))
    })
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

    #[test]
    fn a_short_ending_survives_the_cut() {
        let mut out = b"function(argument=1) = 2".to_vec();
        Style { width: Some(14), ..Style::default() }.end_line_keeping(&mut out, 0, 4);
        assert_eq!(out, "function(… = 2\n".as_bytes());
    }
}
