//! Expressions: a part of C, with perf's registers, symbols and fetches.

use callscope_model::TaskValue;

use super::cursor::{Cursor, Parsed};
use super::term::{Format, Infix, Item, Prefix, Term};
use crate::pattern::is_word_char;
use crate::{did_you_mean, nearest_names};

/// Bounds the depth of a [`Term`], and so of every recursion over one.
const MAX_OPERATORS: usize = 64;

/// Each with its precedence, which is C's. Longer spellings come first.
const INFIXES: [(&str, Infix, u8); 19] = [
    ("||", Infix::Or, 1),
    ("&&", Infix::And, 2),
    ("==", Infix::Eq, 6),
    ("!=", Infix::Ne, 6),
    ("<=", Infix::Le, 7),
    (">=", Infix::Ge, 7),
    ("<<", Infix::Shl, 8),
    (">>", Infix::Shr, 8),
    ("|", Infix::BitOr, 3),
    ("^", Infix::BitXor, 4),
    ("&", Infix::BitAnd, 5),
    ("~", Infix::Like, 6),
    ("<", Infix::Lt, 7),
    (">", Infix::Gt, 7),
    ("+", Infix::Add, 9),
    ("-", Infix::Sub, 9),
    ("*", Infix::Mul, 10),
    ("/", Infix::Div, 10),
    ("%", Infix::Rem, 10),
];

const PREFIXES: [(&str, Prefix); 5] = [
    ("*", Prefix::Deref),
    ("&", Prefix::AddressOf),
    ("-", Prefix::Negate),
    ("!", Prefix::Not),
    ("~", Prefix::Complement),
];

/// In a capture, a space outside brackets ends the expression.
pub(super) fn capture(cursor: &mut Cursor<'_>) -> Parsed<Term> {
    Parser { cursor, captures: &[], spaced: false, operators: 0 }.expression(0)
}

/// A condition may use the names given to the probe's captures.
pub(super) fn condition(cursor: &mut Cursor<'_>, captures: &[Item]) -> Parsed<Term> {
    Parser { cursor, captures, spaced: true, operators: 0 }.expression(0)
}

struct Parser<'a, 'text> {
    cursor: &'a mut Cursor<'text>,
    captures: &'a [Item],
    /// Spaces may stand between tokens.
    spaced: bool,
    operators: usize,
}

impl Parser<'_, '_> {
    fn gap(&mut self) {
        if self.spaced {
            self.cursor.skip_spaces();
        }
    }

    fn count_operator(&mut self) -> Parsed<()> {
        self.operators += 1;
        if self.operators > MAX_OPERATORS {
            let message = format!("an expression may have at most {MAX_OPERATORS} operators");
            return Err(self.cursor.error(message));
        }
        Ok(())
    }

    /// Takes the operators that bind tighter than `floor`.
    fn expression(&mut self, floor: u8) -> Parsed<Term> {
        let mut left = self.operand()?;
        loop {
            self.gap();
            let next = INFIXES.iter().find(|(text, ..)| self.cursor.rest().starts_with(text));
            let Some(&(text, infix, precedence)) = next.filter(|(.., own)| *own > floor) else {
                return Ok(left);
            };
            self.count_operator()?;
            self.cursor.eat(text);
            left = Term::Infix(infix, left.into(), self.expression(precedence)?.into());
        }
    }

    /// Runs `parse` on what stands between an opening bracket, already taken, and `close`.
    fn bracketed(
        &mut self,
        close: &str,
        parse: impl FnOnce(&mut Self) -> Parsed<Term>,
    ) -> Parsed<Term> {
        self.count_operator()?;
        let outer = std::mem::replace(&mut self.spaced, true);
        self.gap();
        let term = parse(self)?;
        self.spaced = outer;
        self.cursor.expect(close)?;
        Ok(term)
    }

    fn operand(&mut self) -> Parsed<Term> {
        self.gap();
        if let Some(offset) = fetch_offset(self.cursor) {
            let base = self.bracketed(")", |parser| parser.expression(0))?;
            // To perf, `$stack` is the stack pointer.
            let base = if base == Term::Stack { Term::StackPointer } else { base };
            return Ok(Term::Fetch { base: base.into(), offset });
        }
        if let Some((_, prefix)) = PREFIXES.iter().find(|(text, _)| self.cursor.eat(text)) {
            self.count_operator()?;
            return Ok(Term::Prefix(*prefix, self.operand()?.into()));
        }
        if let Some((type_name, pointers)) = cast(self.cursor) {
            self.count_operator()?;
            return Ok(Term::Cast { type_name, pointers, operand: self.operand()?.into() });
        }
        let mut term = self.primary()?;
        loop {
            self.gap();
            term = if self.cursor.eat("->") || self.cursor.eat(".") {
                self.count_operator()?;
                self.gap();
                match self.cursor.word() {
                    "" => return Err(self.cursor.expected("a member's name")),
                    member => Term::Member(term.into(), member.to_owned()),
                }
            } else if self.cursor.eat("[") {
                self.bracketed("]", |parser| parser.subscript(term))?
            } else {
                return Ok(term);
            };
        }
    }

    /// `[INDEX]`, `[:END]` or `[START:END]`.
    fn subscript(&mut self, base: Term) -> Parsed<Term> {
        let mut start = None;
        if !self.cursor.eat(":") {
            let index = self.expression(0)?.into();
            if !self.cursor.eat(":") {
                return Ok(Term::Index(base.into(), index));
            }
            start = Some(index);
        }
        Ok(Term::Slice { base: base.into(), start, end: self.expression(0)?.into() })
    }

    fn primary(&mut self) -> Parsed<Term> {
        let start = self.cursor.at;
        match self.cursor.peek() {
            Some(c) if c.is_ascii_digit() => self.number(),
            Some(c) if is_word_char(c) => Ok(self.name()),
            Some(quote @ ('"' | '\'')) => quoted(self.cursor, quote),
            _ if self.cursor.eat("(") => self.bracketed(")", |parser| parser.expression(0)),
            // perf writes constants as `\1` and `\"text"`.
            _ if self.cursor.eat("\\") => self.count_operator().and_then(|()| self.operand()),
            _ if self.cursor.eat("@") => symbol(self.cursor),
            _ if self.cursor.eat("$") => builtin(self.cursor.word(), self.cursor.is_in_marker)
                .map_err(|message| self.cursor.error_at(start, message)),
            _ if self.cursor.eat("%") => named_register(self.cursor.word()).ok_or_else(|| {
                let message = "expected a register, such as %ax, %rdi, %esi, %r8 or %flags";
                self.cursor.error_at(start, message)
            }),
            _ => Err(self.cursor.expected("a value")),
        }
    }

    fn number(&mut self) -> Parsed<Term> {
        if let Some(nanoseconds) = self.cursor.time() {
            return Ok(Term::Number(nanoseconds));
        }
        let start = self.cursor.at;
        let number = self.cursor.number("a number")?;
        if self.cursor.peek() == Some('.') {
            return Err(self.cursor.error_at(start, "only whole numbers can be used"));
        }
        Ok(Term::Number(number))
    }

    fn name(&mut self) -> Term {
        let start = self.cursor.at;
        while !self.cursor.word().is_empty() && self.cursor.eat("::") {}
        let name = self.cursor.since(start);
        let captured = self.captures.iter().find_map(|item| match item {
            Item::Value { name: own, term, format } if own == name => Some(match (term, format) {
                (Term::Comm | Term::Text(_) | Term::Stack, _)
                | (_, None | Some(Format::Symbol | Format::Strings(_) | Format::Chars(_)))
                | (_, Some(Format::Integer { count: Some(_), .. })) => term.clone(),
                (_, Some(format)) => Term::Formatted(term.clone().into(), *format),
            }),
            _ => None,
        });
        captured.unwrap_or_else(|| match name {
            "NULL" | "nullptr" | "false" => Term::Number(0),
            "true" => Term::Number(1),
            _ => Term::Name { name: name.to_owned(), source: variable_source(self.cursor) },
        })
    }
}

/// The `@SOURCE` after a static's name. It ends with its extension, so a member can follow.
fn variable_source(cursor: &mut Cursor<'_>) -> Option<String> {
    let mut ahead = *cursor;
    ahead.eat("@").then_some(())?;
    ahead.take_while(|c| is_word_char(c) || c == '/' || c == '-');
    (ahead.eat(".") && !ahead.word().is_empty()).then(|| {
        let source = ahead.since(cursor.at + 1).to_owned();
        *cursor = ahead;
        source
    })
}

/// Takes the `+8(` of `+8(%di)`, or the `-u8(` that marks user memory for the kernel.
fn fetch_offset(cursor: &mut Cursor<'_>) -> Option<i64> {
    let mut ahead = *cursor;
    let sign = ahead.take().filter(|c| matches!(c, '+' | '-'))?;
    ahead.eat("u");
    let offset = ahead.number("an offset").ok()? as i64;
    ahead.eat("(").then(|| {
        *cursor = ahead;
        if sign == '-' { offset.wrapping_neg() } else { offset }
    })
}

/// Takes `(TYPE *...)`. The parser does not know which names are types, so the form decides.
fn cast(cursor: &mut Cursor<'_>) -> Option<(String, usize)> {
    let (inside, after) = cursor.rest().strip_prefix('(')?.split_once(')')?;
    let name = inside.trim_end_matches(|c: char| c == '*' || c.is_whitespace());
    let pointers = inside[name.len()..].matches('*').count();
    let is_qualifier = |word: &&str| matches!(*word, "const" | "volatile");
    let words: Vec<&str> = name.split_whitespace().filter(|word| !is_qualifier(word)).collect();
    let is_plain = |word: &&str| word.chars().all(|c| is_word_char(c) || c == ':');
    let starts_operand = |c: char| is_word_char(c) || "($%@".contains(c);
    let is_cast = match words[..] {
        [] => false,
        _ if pointers > 0 => !name.contains('('),
        [word] if crate::capture::is_integer_name(word) || word.ends_with("_t") => {
            is_plain(&word)
                && after.trim_start().starts_with(|c| starts_operand(c) || "*&-~".contains(c))
        }
        [word] => is_plain(&word) && after.starts_with(|c| starts_operand(c) && c != '%'),
        _ => words.iter().all(is_plain),
    };
    is_cast.then(|| {
        cursor.at += inside.len() + 2;
        cursor.skip_spaces();
        (words.join(" "), pointers)
    })
}

/// What follows `@`: a symbol with an optional offset, or an address.
fn symbol(cursor: &mut Cursor<'_>) -> Parsed<Term> {
    let base = match cursor.peek() {
        Some(c) if c.is_ascii_digit() => Term::Number(cursor.number("an address")?),
        Some(c) if is_word_char(c) => {
            Term::Symbol(cursor.take_while(|c| is_word_char(c) || c == '.').to_owned())
        }
        Some('+') => {
            return Err(cursor.error("offsets in the file are not supported: write @SYMBOL"));
        }
        _ => return Err(cursor.expected("a symbol or an address")),
    };
    let offset = if cursor.eat("+") {
        cursor.number("an offset")? as i64
    } else if cursor.eat("-") {
        (cursor.number("an offset")? as i64).wrapping_neg()
    } else {
        0
    };
    Ok(Term::Fetch { base: base.into(), offset })
}

fn builtin(word: &str, is_in_marker: bool) -> Result<Term, String> {
    let numbered = |prefix| word.strip_prefix(prefix).and_then(|n: &str| n.parse::<u16>().ok());
    Ok(match word {
        "retval" => Term::Result,
        "duration" => Term::Duration,
        "errno" => Term::Errno,
        "comm" | "COMM" => Term::Comm,
        "pid" => Term::Task(TaskValue::Pid),
        "tid" => Term::Task(TaskValue::Tid),
        "uid" => Term::Task(TaskValue::Uid),
        "cpu" => Term::Task(TaskValue::Cpu),
        "cgroup" => Term::Task(TaskValue::Cgroup),
        "task" => Term::Task(TaskValue::Task),
        "caller" => Term::Caller,
        "stack" => Term::Stack,
        "vars" | "params" => return Err(format!("`${word}` is a whole capture, not a value")),
        _ if let Some(slot) = numbered("stack") => {
            Term::Fetch { base: Term::StackPointer.into(), offset: 8 * i64::from(slot) }
        }
        _ if is_in_marker && numbered("arg").is_some() => {
            Term::Name { name: format!("${word}"), source: None }
        }
        _ if let Some(position @ 1..=6) = numbered("arg") => Term::Argument(position as u8 - 1),
        _ if let Some(position @ 7..) = numbered("arg") => {
            let slot = position - 6;
            return Err(format!(
                "`${word}` is not in a register: at the entry it is `$stack{slot}`"
            ));
        }
        _ => {
            let known = [
                "$retval",
                "$duration",
                "$errno",
                "$comm",
                "$caller",
                "$stack",
                "$vars",
                "$params",
                "$pid",
                "$tid",
                "$uid",
                "$cpu",
                "$cgroup",
                "$task",
            ];
            let hint = did_you_mean(&nearest_names(&format!("${word}"), known));
            let hint =
                hint.unwrap_or_else(|| format!("use {} or $arg1 to $arg6", known.join(", ")));
            return Err(format!("there is no `${word}`: {hint}"));
        }
    })
}

/// A register of any processor. Which one the code is for is not known yet.
fn named_register(word: &str) -> Option<Term> {
    let name = word.to_ascii_lowercase();
    let is_known = callscope_arch::ALL.iter().any(|registers| (registers.named)(&name).is_some());
    is_known.then_some(Term::Register(name))
}

/// A string, or one byte between single quotes.
fn quoted(cursor: &mut Cursor<'_>, quote: char) -> Parsed<Term> {
    let start = cursor.at;
    cursor.take();
    let mut bytes = Vec::new();
    loop {
        match cursor.take() {
            None => return Err(cursor.error_at(start, "this string is never closed")),
            Some('\\') => bytes.push(escape(cursor)?),
            Some(c) if c == quote => break,
            Some(c) => bytes.extend(c.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
    Ok(match bytes[..] {
        [byte] if quote == '\'' => Term::Number(byte.into()),
        _ => Term::Text(bytes),
    })
}

fn escape(cursor: &mut Cursor<'_>) -> Parsed<u8> {
    let start = cursor.at - 1;
    let byte = match cursor.take() {
        Some('n') => Some(b'\n'),
        Some('t') => Some(b'\t'),
        Some('r') => Some(b'\r'),
        Some('0') => Some(0),
        Some(c @ ('\\' | '"' | '\'')) => Some(c as u8),
        Some('x') => {
            let mut digit = || cursor.take()?.to_digit(16);
            digit().zip(digit()).map(|(high, low)| (high << 4 | low) as u8)
        }
        _ => None,
    };
    byte.ok_or_else(|| cursor.error_at(start, r#"the escapes are \n \t \r \0 \\ \" \' and \xHH"#))
}
