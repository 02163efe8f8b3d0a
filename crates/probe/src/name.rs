//! Matching a probe's `FUNCTION` against symbols and source names.

use std::borrow::Cow;

use callscope_names::{is_mangled, source_name};

use crate::Pattern;
use crate::pattern::is_word_char;

/// Words that a demangler writes although the symbol does not hold them.
const IMPLIED_WORDS: &str = "std basic_string allocator basic_istream basic_ostream basic_iostream \
    char_traits operator anonymous namespace lambda closure shim unsigned short long int char \
    wchar_t double float bool void const volatile true false delete new abi as for dyn mut str \
    isize usize i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64";

/// Parts of a name that are not written where the function is used.
const UNWRITTEN: [&str; 3] = ["(anonymous namespace)::", "__cxx11::", "__1::"];

/// Matches a function by its qualified name, with or without template arguments or a C++ parameter
/// list, or by its symbol. Spaces do not count.
#[derive(Clone, Debug)]
pub(crate) struct NameMatcher {
    pattern: Pattern,
    /// A word that every matching symbol holds, which spares demangling the others.
    needle: String,
}

impl NameMatcher {
    pub fn new(pattern: &Pattern) -> NameMatcher {
        let outside_brackets = plain(pattern.as_str().split('[').next().unwrap_or_default());
        let name = outside_brackets.split("operator").next().unwrap_or_default();
        let name = name.split(['(', '{']).next().unwrap_or_default();
        let words = name.split(|c: char| !(c.is_ascii_alphanumeric() || c == '_'));
        let verbatim = words.filter(|word| name.is_ascii() && !IMPLIED_WORDS.contains(word));
        let needle = verbatim.max_by_key(|word| word.len()).unwrap_or_default().to_owned();
        NameMatcher { pattern: pattern.without_spaces(), needle }
    }

    pub fn matches_symbol(&self, symbol: &str) -> bool {
        if self.pattern.as_str() == "*" {
            return true;
        }
        if !symbol.contains(&self.needle) {
            return false;
        }
        // Mangling is full of letters and digits that a glob would match by accident.
        if (!is_mangled(symbol) || is_mangled(self.pattern.as_str())) && self.accepts(symbol) {
            return true;
        }
        let name = source_name(symbol);
        self.matches_name(&name)
            || self.pattern.as_str().contains('(')
                && parameter_list(symbol, &name).is_some_and(|list| self.matches_with(&name, &list))
    }

    /// Whether the symbol could match if only it could be demangled.
    pub fn is_defeated_by(&self, symbol: &str) -> bool {
        symbol.starts_with("_Z")
            && symbol.contains(&self.needle)
            && is_mangled(&source_name(symbol))
    }

    /// For a name that is already demangled.
    pub fn matches_name(&self, name: &str) -> bool {
        name.contains(&self.needle) && self.matches_with(name, "")
    }

    /// `parse_*` stands for functions, and not for the closures inside them. `app::*` takes both.
    fn accepts(&self, name: &str) -> bool {
        let stem = self.pattern.as_str().strip_suffix('*');
        let ends_word = stem.is_some_and(|stem| stem.ends_with(is_word_char));
        let is_overreach = || enclosing(name).is_some_and(|outer| self.pattern.matches(outer));
        self.pattern.matches(name) && !(ends_word && is_overreach())
    }

    fn matches_with(&self, name: &str, parameters: &str) -> bool {
        let matches = |name: &str| {
            if parameters.is_empty() && !name.contains(' ') {
                return self.accepts(name);
            }
            let whole = format!("{name}{parameters}").replace(' ', "");
            self.accepts(&whole)
                || !parameters.is_empty() && self.accepts(whole.trim_end_matches("const"))
        };
        matches(name) || matches!(plain(name), Cow::Owned(plain) if matches(&plain))
    }
}

/// The function that a closure or a lambda is written in.
fn enclosing(name: &str) -> Option<&str> {
    const NAMED: [&str; 3] = ["::{", "::$_", "·dwrap·"];
    const NUMBERED: [&str; 3] = [".func", ".deferwrap", ".gowrap"];
    let named = NAMED.iter().filter_map(|mark| name.find(mark));
    let numbered = NUMBERED.iter().flat_map(|mark| name.match_indices(mark));
    let has_number =
        |(at, mark): &(usize, &str)| name[at + mark.len()..].starts_with(char::is_numeric);
    Some(&name[..named.chain(numbered.filter(has_number).map(|(at, _)| at)).min()?])
}

/// What follows `name` in a C++ symbol's full demangling, such as `(int, char const*) const`.
pub(crate) fn parameter_list(symbol: &str, name: &str) -> Option<String> {
    let symbol = cpp_demangle::Symbol::new(symbol.split('.').next()?).ok()?;
    let options = cpp_demangle::DemangleOptions::new().no_return_type();
    let whole = symbol.demangle_with_options(&options).ok()?;
    whole.strip_prefix(name).filter(|list| list.starts_with('(')).map(str::to_owned)
}

/// The name without template arguments, ABI tags, inner parameter lists or unwritten namespaces.
/// Rust's
/// `<T as Trait>::m` becomes `T::m`, and Go's `pkg.(*T).m` becomes `pkg.T.m`.
pub(crate) fn plain(name: &str) -> Cow<'_, str> {
    if !name.contains(['<', '(', '[']) && !name.contains("::__") {
        return name.into();
    }
    let mut plain = String::new();
    let mut rest = name;
    while let Some(c) = rest.chars().next() {
        let starts_component = plain.is_empty() || plain.ends_with("::");
        if starts_component
            && let Some(part) = UNWRITTEN.iter().find(|part| rest.starts_with(*part))
        {
            rest = &rest[part.len()..];
        } else if starts_component && let Some(symbol) = rest.strip_prefix("operator") {
            let after = symbol.trim_start_matches(|c| "<>=-[]".contains(c));
            plain.push_str(&rest[..rest.len() - after.len()]);
            rest = after;
        } else if c == '<' && rest.len() == name.len() {
            let (inside, after) = bracketed(rest);
            let own_type = inside.split(" as ").next().unwrap_or(inside);
            plain.push_str(own_type.split('<').next().unwrap_or(own_type));
            rest = after;
        } else if c == '<' || c == '[' && plain.ends_with(is_word_char) && !rest.starts_with("[]") {
            plain.truncate(plain.trim_end_matches([':', ' ']).len());
            rest = bracketed(rest).1;
        } else if rest.starts_with("(*") && plain.ends_with('.') {
            let (inside, after) = bracketed(rest);
            plain.push_str(inside[1..].split('[').next().unwrap_or_default());
            rest = after;
        } else if c == '('
            && let Some(local) = local_to_function(rest)
        {
            rest = local;
        } else {
            plain.push(c);
            rest = &rest[c.len_utf8()..];
        }
    }
    plain.into()
}

/// What follows the parameter list in the name of a local class or a lambda: `f(int)::$_0`.
fn local_to_function(from_list: &str) -> Option<&str> {
    Some(bracketed(from_list).1.trim_start_matches(" const")).filter(|rest| rest.starts_with("::"))
}

/// Splits text that starts with a bracket into what the bracket holds and what follows it.
fn bracketed(text: &str) -> (&str, &str) {
    let mut depth = 0_usize;
    for (at, c) in text.char_indices() {
        match c {
            '<' | '(' | '[' => depth += 1,
            '>' if text[..at].ends_with('-') => {}
            '>' | ')' | ']' if depth == 1 => return (&text[1..at], &text[at + 1..]),
            '>' | ')' | ']' => depth -= 1,
            _ => {}
        }
    }
    (&text[1..], "")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(pattern: &str, symbol: &str) -> bool {
        NameMatcher::new(&Pattern::new(pattern)).matches_symbol(symbol)
    }

    #[test]
    fn a_symbol_matches_each_way_of_writing_it() {
        for (symbol, spellings) in [
            (
                "walk.part.0.constprop.0",
                &["walk", "w*k", "walk.part.0.constprop.0", "*.part.*"][..],
            ),
            ("_ZN2ns6Parser5parseEPKc", &["ns::Parser::parse", "ns::Parser::*", "*::parse"]),
            ("_ZN2ns6Parser5parseEPKc", &["ns::Parser::parse(char const *)", "_ZN2ns*"]),
            ("_ZNK3BoxIiE3getEv", &["Box<int>::get", "Box::get", "Box<*>::get", "Box::get()"]),
            ("_Z3maxIPcET_S1_S1_", &["max", "max<char*>", "max<char *>"]),
            ("_ZN12_GLOBAL__N_14helpEv", &["help", "(anonymous namespace)::help", "h*"]),
            ("_Z4nameB5cxx11v", &["name"]),
            ("_ZN1VltERKS_", &["V::operator<", "V::operator*"]),
            (
                "_ZZ3runiENKUliE_clEi",
                &["run::*", "run(int)::*", "run::{lambda(int)#1}::operator()"],
            ),
            ("_ZN1VixEi", &["V::operator[]"]),
            ("_ZNSt6vectorIiSaIiEE5clearEv", &["std::vector::clear", "*allocator*"]),
            ("_ZN4prog4work17h0123456789abcdefE", &["prog::work", "prog::*"]),
            (
                "_ZN53_$LT$prog..Guard$u20$as$u20$core..ops..drop..Drop$GT$4drop17h0123456789abcdefE",
                &["prog::Guard::drop", "<prog::Guard as core::ops::drop::Drop>::drop", "prog::*"],
            ),
            ("_RINvCs123_4prog2idlEB2_", &["prog::id"]),
            ("main.work.func1", &["main.*", "main.work.*", "main.work.func*", "*"]),
            ("main.(*Server).Run", &["main.(*Server).Run", "main.Server.Run", "main.*"]),
            ("main.Map[go.shape.int_0]", &["main.Map", "main.Map[go.shape.int_0]"]),
        ] {
            for spelling in spellings {
                assert!(matches(spelling, symbol), "{spelling} on {symbol}");
            }
        }
    }

    #[test]
    fn other_functions_do_not_match() {
        for (pattern, symbol) in [
            ("parse", "_ZN2ns6Parser5parseEPKc"),
            ("ns::Parser::parse(int)", "_ZN2ns6Parser5parseEPKc"),
            ("*Kc", "_ZN2ns6Parser5parseEPKc"),
            ("Box<long>::get", "_ZNK3BoxIiE3getEv"),
            ("V::operator<<", "_ZN1VltERKS_"),
            ("walk", "walk_tree"),
            ("operator new", "_Znam"),
            ("r*", "_ZZ3runiENKUliE_clEi"),
            ("main.wo*", "main.work.func1"),
            ("prog::t_*", "_ZN4prog5t_try28_$u7b$$u7b$closure$u7d$$u7d$17h0123456789abcdefE"),
        ] {
            assert!(!matches(pattern, symbol), "{pattern} on {symbol}");
        }
    }
}
