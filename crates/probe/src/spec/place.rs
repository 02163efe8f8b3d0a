//! The first word of a probe: `[PROVIDER:][OBJECT!]PLACE`.

use super::cursor::{Cursor, Parsed};
use super::{Position, Provider, Spec};
use crate::pattern::is_word_char;
use crate::{Pattern, did_you_mean, nearest_names};

const PROVIDERS: [(&str, Provider); 8] = [
    ("user", Provider::User),
    ("kernel", Provider::Kernel),
    ("k", Provider::Kernel),
    ("syscall", Provider::Syscall),
    ("tracepoint", Provider::Tracepoint),
    ("tp", Provider::Tracepoint),
    ("usdt", Provider::Usdt),
    ("python", Provider::Python),
];

/// These tell `SOURCE:LINE` from `FUNCTION:LINE`. A dot alone would not, as Go names have one.
const SOURCE_EXTENSIONS: [&str; 33] = [
    "c", "h", "cc", "cp", "cpp", "cxx", "c++", "C", "hh", "hpp", "hxx", "inl", "ipp", "tcc", "inc",
    "def", "rs", "go", "s", "S", "asm", "y", "zig", "*", "f90", "f95", "f03", "f08", "F90", "adb",
    "ads", "cppm", "ixx",
];

/// Longer ones come first. `operator*` is missing because it is also a glob.
const OPERATORS: [&str; 39] = [
    "<=>", "<<=", ">>=", "->*", "()", "[]", "->", "<<", ">>", "<=", ">=", "==", "!=", "&&", "||",
    "++", "--", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "\"\" ", "+", "-", "/", "%", "&",
    "|", "^", "~", "!", "=", "<", ">", ",",
];

pub(super) fn parse(cursor: &mut Cursor<'_>) -> Parsed<Spec> {
    cursor.skip_spaces();
    let mut spec = Spec::blank(cursor.text.trim(), provider(cursor)?);
    match spec.provider {
        Provider::User | Provider::Kernel => code(cursor, &mut spec)?,
        Provider::Syscall | Provider::Tracepoint => event(cursor, &mut spec)?,
        Provider::Usdt => marker(cursor, &mut spec)?,
        Provider::Python => python(cursor, &mut spec)?,
    }
    if !cursor.at_break() {
        return Err(cursor.expected("a space or the end of the probe"));
    }
    Ok(spec)
}

fn provider(cursor: &mut Cursor<'_>) -> Parsed<Provider> {
    let mut ahead = *cursor;
    let word = ahead.word();
    if word.is_empty() || !ahead.eat(":") || ahead.peek() == Some(':') {
        return Ok(Provider::User);
    }
    if let Some((_, provider)) = PROVIDERS.iter().find(|(name, _)| *name == word) {
        *cursor = ahead;
        return Ok(*provider);
    }
    if !ahead.word().starts_with(|c: char| c.is_alphabetic() || c == '_') {
        return Ok(Provider::User);
    }
    if ahead.eat("=") {
        return Err(event_name_error(cursor, cursor.at));
    }
    let hint = did_you_mean(&nearest_names(word, PROVIDERS.map(|(name, _)| name)));
    let hint =
        hint.unwrap_or_else(|| "use user, kernel, syscall, tracepoint, usdt or python".to_owned());
    Err(cursor.error(format!("`{word}` is not a provider: {hint}")))
}

fn event_name_error(cursor: &Cursor<'_>, start: usize) -> super::SpecError {
    cursor.error_at(start, "a probe has no event name: leave out everything up to the `=`")
}

/// A syscall, or a tracepoint with or without its category.
fn event(cursor: &mut Cursor<'_>, spec: &mut Spec) -> Parsed<()> {
    let is_syscall = spec.provider == Provider::Syscall;
    let name =
        cursor.take_while(|c| is_word_char(c) || "*?[]-^".contains(c) || c == ':' && !is_syscall);
    if name.is_empty() || name.ends_with(':') {
        return Err(cursor.expected(if is_syscall { "a syscall" } else { "a tracepoint" }));
    }
    let any_category = if is_syscall || name.contains(':') { "" } else { "*:" };
    spec.function = Some(Pattern::new(&format!("{any_category}{name}")));
    if is_syscall && cursor.eat_word("%return") {
        spec.position = Position::Return;
    }
    Ok(())
}

/// `[OBJECT!][PROVIDER:]NAME`
fn marker(cursor: &mut Cursor<'_>, spec: &mut Spec) -> Parsed<()> {
    spec.object = object(cursor);
    let name = cursor.take_while(|c| is_word_char(c) || "*?[]-^:.".contains(c));
    if name.is_empty() || name.ends_with(':') {
        return Err(cursor.expected("a marker"));
    }
    // DTrace, and so many manuals, write `query-start` for `query__start`.
    let name = if name.contains('[') { name.to_owned() } else { name.replace('-', "__") };
    let any_provider = if name.contains(':') { "" } else { "*:" };
    spec.function = Some(Pattern::new(&format!("{any_provider}{name}")));
    cursor.is_in_marker = true;
    Ok(())
}

/// `[MODULE!]QUALNAME[@SOURCE][%return]`
fn python(cursor: &mut Cursor<'_>, spec: &mut Spec) -> Parsed<()> {
    spec.object = object(cursor);
    let name = cursor.take_while(|c| is_word_char(c) || "*?[]-^.<>".contains(c));
    if name.is_empty() {
        return Err(cursor.expected("a function's qualified name"));
    }
    spec.function = Some(Pattern::new(name));
    source(cursor, spec)?;
    if cursor.eat_word("%return") {
        spec.position = Position::Return;
    }
    if cursor.rest().starts_with([':', ';', '+']) {
        let message = "a Python function's lines cannot be probed; for a module, write MODULE!NAME";
        return Err(cursor.error(message));
    }
    Ok(())
}

fn code(cursor: &mut Cursor<'_>, spec: &mut Spec) -> Parsed<()> {
    spec.object = object(cursor);
    let start = cursor.at;
    if cursor.rest().starts_with("0x") {
        spec.position = Position::Address(cursor.number("an address")?);
        spec.at_return = cursor.eat_word("%return");
        return Ok(());
    }
    let first = match source_file(cursor) {
        Some(file) => {
            spec.source = Some(Pattern::new(file));
            ""
        }
        None => name(cursor)?,
    };
    if cursor.peek() == Some('=') {
        return Err(event_name_error(cursor, start));
    }
    if first.is_empty() && spec.source.is_none() && cursor.peek() != Some('@') {
        return Err(cursor.expected("a function or SOURCE:LINE"));
    }
    if !first.is_empty() {
        spec.function = Some(Pattern::new(first));
    }
    source(cursor, spec)?;
    let position_start = cursor.at;
    spec.position = position(cursor)?;
    // perf also takes `FUNCTION:LINE@SOURCE`.
    source(cursor, spec)?;
    if spec.function.is_none() {
        match spec.position {
            Position::Call | Position::Return => spec.function = Some(Pattern::new("*")),
            Position::Offset(_) => {
                return Err(cursor.error_at(position_start, "an offset needs a function"));
            }
            _ => {}
        }
    }
    Ok(())
}

/// File names hold `+`, which would end a function's name, so this looks ahead for the `!`.
fn object(cursor: &mut Cursor<'_>) -> Option<Pattern> {
    let mut ahead = *cursor;
    loop {
        ahead.take_while(|c| !c.is_whitespace() && !"!<(:;@\\".contains(c));
        let escaped = ahead.eat("\\") && ahead.take().is_some();
        if !(escaped || ahead.since(cursor.at).ends_with('[') && ahead.eat("!")) {
            break;
        }
    }
    let name = ahead.since(cursor.at);
    if name.is_empty() || name == "operator" || !ahead.eat("!") {
        return None;
    }
    *cursor = ahead;
    Some(Pattern::new(name))
}

/// The `SOURCE` of `SOURCE:LINE` or `SOURCE;PATTERN`, if that is what comes next.
fn source_file<'a>(cursor: &mut Cursor<'a>) -> Option<&'a str> {
    let mut ahead = *cursor;
    let file = path(&mut ahead, ":;@");
    let has_line = ahead.rest().starts_with([':', ';']) && !ahead.rest().starts_with("::");
    // `main.*:*` is every line of a Go package, and `src/lex.*:12` is a line of a file.
    let is_go_glob = file.ends_with(".*") && ahead.rest().starts_with(":*");
    if !has_line || is_go_glob || !is_source_file(file) {
        return None;
    }
    *cursor = ahead;
    Some(file)
}

pub(crate) fn is_source_file(name: &str) -> bool {
    name.rsplit_once('.').is_some_and(|(_, extension)| SOURCE_EXTENSIONS.contains(&extension))
}

fn source(cursor: &mut Cursor<'_>, spec: &mut Spec) -> Parsed<()> {
    if spec.source.is_none() && cursor.eat("@") {
        match path(cursor, ":;%") {
            "" => return Err(cursor.expected("a source file")),
            file => spec.source = Some(Pattern::new(file)),
        }
    }
    Ok(())
}

/// A path, which may hold a `+` unless a number follows.
fn path<'a>(cursor: &mut Cursor<'a>, ends: &str) -> &'a str {
    let start = cursor.at;
    while let Some(c) = cursor.peek().filter(|c| !c.is_whitespace() && !ends.contains(*c)) {
        if c == '+' && cursor.rest()[1..].starts_with(|c: char| c.is_ascii_digit()) {
            break;
        }
        cursor.take();
        if c == '\\' {
            cursor.take();
        }
    }
    cursor.since(start)
}

/// A function's name. Anything may stand between brackets, and after `operator`.
fn name<'a>(cursor: &mut Cursor<'a>) -> Parsed<&'a str> {
    let start = cursor.at;
    let mut open = Vec::new();
    while let Some(c) = cursor.peek() {
        if cursor.eat("::") || cursor.eat("->") {
            continue;
        }
        if is_word_char(c) {
            if cursor.word() == "operator" {
                operator(cursor);
            }
            continue;
        }
        match c {
            '\\' => cursor.at += 1,
            '<' | '(' | '[' | '{' => open.push((cursor.at, c)),
            '>' | ')' | ']' | '}' => {
                open.pop().ok_or_else(|| cursor.error(format!("this `{c}` closes nothing")))?;
            }
            _ if !open.is_empty() => {}
            // A library's own name stands in for the names that were stripped from it.
            '+' if cursor.rest().starts_with("++") => cursor.at += 1,
            ' ' if cursor.since(start).ends_with(')') && cursor.eat_word(" const") => continue,
            ':' | ';' | '@' | '+' | '%' | '=' | '!' => break,
            _ if c.is_whitespace() || c.is_control() => break,
            _ => {}
        }
        cursor.take();
    }
    match open.pop() {
        Some((at, c)) => Err(cursor.error_at(at, format!("this `{c}` is never closed"))),
        None => Ok(cursor.since(start)),
    }
}

/// Skips what follows the word `operator`.
fn operator(cursor: &mut Cursor<'_>) {
    if cursor.rest().starts_with("%return") {
        return;
    }
    if OPERATORS.iter().any(|operator| cursor.eat(operator)) {
        // The demangler writes `operator<< <T>`.
        if cursor.rest().starts_with(" <") {
            cursor.take();
        }
        return;
    }
    // `operator new`, or a conversion such as `operator unsigned char const*`.
    const TYPE_WORDS: [&str; 7] = ["const", "volatile", "char", "short", "int", "long", "double"];
    let mut ahead = *cursor;
    if ahead.eat(" ") && !matches!(ahead.word(), "" | "if") {
        *cursor = ahead;
        while ahead.eat(" ") && TYPE_WORDS.contains(&ahead.word()) {
            *cursor = ahead;
        }
    }
}

fn position(cursor: &mut Cursor<'_>) -> Parsed<Position> {
    Ok(if cursor.eat(":*") {
        Position::EVERY_LINE
    } else if cursor.eat(":") {
        lines(cursor)?
    } else if cursor.eat("+") {
        Position::Offset(cursor.number("an offset in bytes")?)
    } else if cursor.eat("%") {
        if !cursor.eat_word("return") {
            return Err(cursor.expected("`return`"));
        }
        Position::Return
    } else if cursor.eat(";") {
        match cursor.take_while(|c| !c.is_whitespace()) {
            "" => return Err(cursor.expected("a pattern for the line's text")),
            text => Position::Text(Pattern::new(text)),
        }
    } else {
        Position::Call
    })
}

/// `LINE`, `FIRST-LAST` or `FIRST+COUNT`.
fn lines(cursor: &mut Cursor<'_>) -> Parsed<Position> {
    let start = cursor.at;
    let first: u32 = cursor.small_number("a line number or `*`")?;
    let last = if cursor.eat("-") {
        Some(cursor.small_number("the last line")?)
    } else if cursor.eat("+") {
        first.saturating_add(cursor.small_number("a count of lines")?).checked_sub(1)
    } else {
        Some(first)
    };
    match last {
        Some(last) if last >= first => Ok(Position::Lines { first, last }),
        _ => Err(cursor.error_at(start, "this range holds no line")),
    }
}
