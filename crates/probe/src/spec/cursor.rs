//! A position in a probe's text, and the words and numbers that all parts of the grammar use.

use super::SpecError;
use crate::pattern::is_word_char;

pub(super) type Parsed<T> = Result<T, SpecError>;

#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    pub text: &'a str,
    /// A byte offset, always at the start of a character.
    pub at: usize,
    /// The probe is a marker's, so `$argN` is not a register.
    pub is_in_marker: bool,
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str) -> Cursor<'a> {
        Cursor { text, at: 0, is_in_marker: false }
    }

    pub fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    pub fn since(&self, start: usize) -> &'a str {
        &self.text[start..self.at]
    }

    pub fn peek(&self) -> Option<char> {
        self.rest().chars().next()
    }

    pub fn take(&mut self) -> Option<char> {
        self.peek().inspect(|c| self.at += c.len_utf8())
    }

    pub fn take_while(&mut self, test: impl Fn(char) -> bool) -> &'a str {
        let start = self.at;
        self.at += self.rest().find(|c| !test(c)).unwrap_or(self.rest().len());
        self.since(start)
    }

    pub fn skip_spaces(&mut self) {
        self.take_while(char::is_whitespace);
    }

    pub fn at_break(&self) -> bool {
        self.peek().is_none_or(char::is_whitespace)
    }

    pub fn word(&mut self) -> &'a str {
        self.take_while(is_word_char)
    }

    pub fn eat(&mut self, token: &str) -> bool {
        let found = self.rest().starts_with(token);
        if found {
            self.at += token.len();
        }
        found
    }

    /// Like [`Cursor::eat`], but not if the word goes on.
    pub fn eat_word(&mut self, word: &str) -> bool {
        let after = self.rest().strip_prefix(word);
        after.is_some_and(|after| !after.starts_with(is_word_char)) && self.eat(word)
    }

    pub fn expect(&mut self, token: &str) -> Parsed<()> {
        if self.eat(token) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    /// An unsigned number as C writes it: decimal, `0x`, `0b`, or octal with a leading zero.
    pub fn number(&mut self, what: &str) -> Parsed<u64> {
        if !self.peek().is_some_and(|c| c.is_ascii_digit()) {
            return Err(self.expected(what));
        }
        let start = self.at;
        let word = self.word().to_ascii_lowercase();
        let digits = word.trim_end_matches(['u', 'l']);
        let (digits, radix) = match digits.split_at_checked(2) {
            Some(("0x", digits)) => (digits, 16),
            Some(("0b", digits)) => (digits, 2),
            _ if digits.starts_with('0') => (digits, 8),
            _ => (digits, 10),
        };
        u64::from_str_radix(digits, radix)
            .map_err(|_| self.error_at(start, format!("`{word}` is not a 64-bit number")))
    }

    /// A time such as `10ms` or `1.5s`, in nanoseconds. Anything else is left unread.
    pub fn time(&mut self) -> Option<u64> {
        let mut ahead = *self;
        let number: f64 = ahead.take_while(|c| c.is_ascii_digit() || c == '.').parse().ok()?;
        let unit = match ahead.word() {
            "ns" => 1.0,
            "us" => 1e3,
            "ms" => 1e6,
            "s" => 1e9,
            _ => return None,
        };
        *self = ahead;
        Some((number * unit).round() as u64)
    }

    /// A decimal number that must fit in a smaller type.
    pub fn small_number<T: std::str::FromStr>(&mut self, what: &str) -> Parsed<T> {
        let start = self.at;
        match self.take_while(|c| c.is_ascii_digit()) {
            "" => Err(self.expected(what)),
            digits => digits.parse().map_err(|_| self.error_at(start, "this number is too large")),
        }
    }

    pub fn expected(&self, what: &str) -> SpecError {
        self.error(match self.peek() {
            None => format!("expected {what}, but the probe ends here"),
            Some(c) if c.is_whitespace() => format!("expected {what}, not a space"),
            Some(c) if c.is_control() => format!("expected {what}, not a control character"),
            Some(c) => format!("expected {what}, not `{c}`"),
        })
    }

    pub fn error(&self, message: impl Into<String>) -> SpecError {
        self.error_at(self.at, message)
    }

    pub fn error_at(&self, at: usize, message: impl Into<String>) -> SpecError {
        let column = self.text[..at].chars().count() + 1;
        SpecError { text: self.text.to_owned(), column, message: message.into() }
    }
}
