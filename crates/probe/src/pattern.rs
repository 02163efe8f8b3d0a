//! Globs over the names of functions, objects and source files.
//!
//! `*`, `?` and `[a-z]` are also parts of C++, Rust and Go names. They are taken as themselves
//! where only that reading is likely, so that a name can be pasted from any output.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq)]
enum Token {
    Char(char),
    AnyChar,
    AnyRun,
    Class { negated: bool, ranges: Vec<(char, char)> },
}

impl Token {
    fn accepts(&self, c: char) -> bool {
        match self {
            Token::Char(own) => *own == c,
            Token::AnyChar | Token::AnyRun => true,
            Token::Class { negated, ranges } => {
                ranges.iter().any(|(low, high)| (*low..=*high).contains(&c)) != *negated
            }
        }
    }
}

/// A name, or a glob. A backslash makes the next character stand for itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// As typed, less the backslashes.
    text: String,
    tokens: Vec<Token>,
    is_glob: bool,
}

impl Pattern {
    /// Any text is a pattern: a `[` that is never closed stands for itself.
    pub fn new(typed: &str) -> Pattern {
        let mut text = String::new();
        let mut tokens = Vec::new();
        let mut depth = 0_usize;
        let mut rest = typed;
        while let Some(c) = rest.chars().next() {
            let mut spelling = &rest[..c.len_utf8()];
            rest = &rest[c.len_utf8()..];
            let token = match c {
                '\\' if let Some(escaped) = rest.chars().next() => {
                    (spelling, rest) = rest.split_at(escaped.len_utf8());
                    Token::Char(escaped)
                }
                '*' if !star_is_literal(&text, rest, depth) => Token::AnyRun,
                '?' => Token::AnyChar,
                '[' if depth == 0
                    && let Some((class, length)) = class(rest) =>
                {
                    text.push(c);
                    (spelling, rest) = rest.split_at(length);
                    class
                }
                _ => Token::Char(c),
            };
            match c {
                '<' | '(' if !text.ends_with("operator") => depth += 1,
                '>' | ')' => depth = depth.saturating_sub(1),
                _ => {}
            }
            text.push_str(spelling);
            tokens.push(token);
        }
        let is_glob = tokens.iter().any(|token| !matches!(token, Token::Char(_)));
        Pattern { text, tokens, is_glob }
    }

    /// As typed, less the backslashes.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Whether it has a wildcard.
    pub fn is_glob(&self) -> bool {
        self.is_glob
    }

    /// The one name that this matches, unless it is a glob.
    pub fn literal(&self) -> Option<&str> {
        (!self.is_glob).then_some(&self.text)
    }

    /// Whether it matches the whole of `name`.
    pub fn matches(&self, name: &str) -> bool {
        self.text == name || self.is_glob && self.glob_matches(name)
    }

    /// Whether this matches a file's name, or is that name without its version or its `.so`.
    pub fn matches_file_name(&self, name: &str) -> bool {
        let mut stems = name.match_indices('.').map(|(at, _)| &name[..at]);
        self.matches(name) || stems.any(|stem| self.literal() == Some(stem))
    }

    /// Whether this matches the whole of `path`, or any number of its last components.
    pub fn matches_path(&self, path: &str) -> bool {
        let mut tails = path.match_indices('/').map(|(at, _)| &path[at + 1..]);
        self.matches(path) || tails.any(|tail| self.matches(tail))
    }

    #[must_use]
    pub(crate) fn without_spaces(&self) -> Pattern {
        let tokens = self.tokens.iter().filter(|token| **token != Token::Char(' ')).cloned();
        Pattern { text: self.text.replace(' ', ""), tokens: tokens.collect(), ..*self }
    }

    /// Backs up only to the latest `*`, so the time is at worst the product of the two lengths.
    fn glob_matches(&self, name: &str) -> bool {
        let mut tokens = self.tokens.as_slice();
        let mut chars = name.chars();
        let mut retry = None;
        loop {
            match tokens {
                [Token::AnyRun] => return true,
                [Token::AnyRun, rest @ ..] => {
                    tokens = rest;
                    retry = Some((rest, chars.clone()));
                    continue;
                }
                _ => {}
            }
            match (tokens.split_first(), chars.next()) {
                (_, None) => return tokens.is_empty(),
                (Some((token, rest)), Some(c)) if token.accepts(c) => tokens = rest,
                _ => {
                    let Some((after_star, from)) = &mut retry else { return false };
                    from.next();
                    (tokens, chars) = (after_star, from.clone());
                }
            }
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

pub(crate) fn is_word_char(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

/// Recognises `f<char*>`, `operator*=`, Go's `pkg.(*T).m` and Rust's `<*const T>`.
fn star_is_literal(before: &str, after: &str, depth: usize) -> bool {
    let ends_type = before.trim_end().ends_with(|c| is_word_char(c) || c == '*' || c == '>')
        && after.starts_with(['>', ',', ')', ' ', '*', '&']);
    let starts_type = before.ends_with(".(") && after.starts_with(is_word_char)
        || after.starts_with("const ")
        || after.starts_with("mut ");
    depth > 0 && (ends_type || starts_type)
        || before.ends_with("operator") && after.starts_with('=')
}

/// Reads what follows a `[`, and gives its length. `operator[]` and `f[abi:cxx11]` hold no class.
fn class(after: &str) -> Option<(Token, usize)> {
    let (inside, _) = after.split_once(']')?;
    let members = inside.strip_prefix(['!', '^']).unwrap_or(inside);
    if members.is_empty() || !members.chars().all(|c| is_word_char(c) || c == '-') {
        return None;
    }
    let chars: Vec<char> = members.chars().collect();
    let mut ranges = Vec::new();
    let mut rest = chars.as_slice();
    while let [low, '-', high, more @ ..] | [low @ high, more @ ..] = rest {
        ranges.push((*low, *high));
        rest = more;
    }
    Some((Token::Class { negated: members.len() < inside.len(), ranges }, inside.len() + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn globs_match_whole_names() {
        for (pattern, name, expected) in [
            ("parse_*", "parse_", true),
            ("parse_*", "reparse_x", false),
            ("*_a*b", "x_a_ab_b", true),
            ("*_a*b", "x_a_ab_c", false),
            ("f?b", "fib", true),
            ("f?b", "fb", false),
            ("t_[a-cx]", "t_x", true),
            ("t_[!a-c]", "t_b", false),
            ("f<*>", "f<int, char>", true),
            ("**", "", true),
        ] {
            assert_eq!(Pattern::new(pattern).matches(name), expected, "{pattern} on {name}");
        }
    }

    #[test]
    fn pasted_names_are_not_globs() {
        for name in [
            "f<char*>",
            "f<char const**, int>",
            "main.(*T).m",
            "<*const T as Debug>::fmt",
            "<[T] as Index>::index",
            "V::operator[]",
            "V::operator*=",
            "name[abi:cxx11]",
            "main.Map[...]",
        ] {
            assert_eq!(Pattern::new(name).literal(), Some(name));
        }
        assert_eq!(Pattern::new(r"V::operator\*").literal(), Some("V::operator*"));
    }

    #[test]
    fn paths_match_by_whole_components() {
        assert!(Pattern::new("ext4/namei.c").matches_path("/src/fs/ext4/namei.c"));
        assert!(Pattern::new("fs/*.c").matches_path("/src/fs/ext4/namei.c"));
        assert!(!Pattern::new("amei.c").matches_path("/src/fs/ext4/namei.c"));
    }
}
