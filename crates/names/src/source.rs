//! Source names from symbol names.

use std::ops::Range;

/// The name that a user knows a symbol by: demangled and qualified, without parameter types, hash
/// or clone suffix. A bare `walk.cold` stays as it is, since it could be a function of Go's.
pub fn source_name(symbol: &str) -> String {
    // A mangled Rust name has dots of its own, so its suffix is removed afterwards.
    if let Ok(rust) = rustc_demangle::try_demangle(symbol) {
        return plain_rust(without_clone_suffix(&format!("{rust:#}")));
    }
    let bare = without_clone_suffix(symbol);
    if !bare.starts_with("_Z") {
        let may_be_whole = matches!(&symbol[bare.len()..], ".cold" | ".warm");
        return if may_be_whole { symbol } else { bare }.to_owned();
    }
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    // The name comes first, so a signature that the demangler cannot read is left as a tail.
    let Ok((cpp, _)) = cpp_demangle::Symbol::with_tail(bare) else { return bare.to_owned() };
    let Ok(name) = cpp.demangle_with_options(&options) else { return bare.to_owned() };
    // Clang's helper for a `co_await` is no call of the coroutine that it is named after.
    let helper = bare.find(".__await_suspend_wrapper").map_or("", |start| &bare[start..]);
    plain_cpp(name) + helper
}

/// Whether a symbol, or what [`source_name`] made of it, is mangled C++ or Rust.
pub fn is_mangled(name: &str) -> bool {
    name.starts_with("_Z") || name.starts_with("_R")
}

/// A C, C++ or Rust symbol, and what a compiler has added to it after a dot, such as `isra.0`.
pub fn split_suffix(symbol: &str) -> (&str, &str) {
    // Rust's older mangling has dots of its own, but only before its hash.
    let hash = if symbol.starts_with("_ZN") { symbol.rfind("17h").unwrap_or(0) } else { 0 };
    match symbol[hash..].find('.') {
        Some(dot) => (&symbol[..hash + dot], &symbol[hash + dot + 1..]),
        None => (symbol, ""),
    }
}

fn without_clone_suffix(symbol: &str) -> &str {
    const NUMBERED: [&str; 7] =
        ["isra", "constprop", "part", "llvm", "lto_priv", "specialized", "__uniq"];
    const ALONE: [&str; 6] = ["cold", "warm", "localalias", "argprom", "argelim", "abi0"];
    let is_number = |word: &str| !word.is_empty() && word.bytes().all(|c| c.is_ascii_digit());
    // Go's names are full of dots, so a suffix counts only if the rest looks like one too.
    let is_suffix = |(index, (at, _)): &(usize, (usize, &str))| {
        let mut words = symbol[at + 1..].split('.');
        match (words.next().unwrap_or_default(), words.next()) {
            (word, Some(next)) if NUMBERED.contains(&word) => is_number(next),
            (word, next) if ALONE.contains(&word) => next.is_none_or(is_number),
            // A nested function, or a static one that was renamed to make it unique.
            (word, _) => *index == 0 && is_number(word),
        }
    };
    let start = symbol.match_indices('.').enumerate().find(is_suffix);
    start.map_or(symbol, |(_, (at, _))| &symbol[..at])
}

/// Removes ABI tags, and the qualifiers that the demangler leaves on a local class's method.
fn plain_cpp(mut name: String) -> String {
    while let Some(start) = name.find("[abi:")
        && let Some(length) = name[start..].find(']')
    {
        name.replace_range(start..=start + length, "");
    }
    for qualifier in [" &&", " &", " volatile", " const"] {
        name.truncate(name.strip_suffix(qualifier).unwrap_or(&name).len());
    }
    name
}

/// Spells a name of Rust's v0 mangling as the legacy one does, so that one pattern matches both:
/// `<a::T>::f::<u8>` is `a::T::f`.
fn plain_rust(name: &str) -> String {
    let mut name = name.to_owned();
    let mut from = 0;
    while let Some(start) = name[from..].find("::<").map(|at| from + at)
        && let Some(arguments) = bracketed(&name, start + 2)
    {
        if name[arguments.clone()].starts_with("impl ") {
            from = arguments.end;
        } else {
            name.replace_range(start..=arguments.end, "");
        }
    }
    if let Some(inside) = bracketed(&name, 0) {
        let path = name[inside.clone()].split('<').next().unwrap_or_default();
        let is_path = path.contains("::") && !path.contains([' ', '[', '(', '&', '*']);
        if is_path && !name[inside.clone()].contains(" as ") {
            name = format!("{}{}", &name[inside.clone()], &name[inside.end + 1..]);
        }
    }
    name
}

/// What lies between a `<` at `open` and its `>`.
fn bracketed(text: &str, open: usize) -> Option<Range<usize>> {
    let bytes = text.as_bytes();
    if *bytes.get(open)? != b'<' {
        return None;
    }
    let mut depth = 1;
    let close = (open + 1..bytes.len()).find(|&at| {
        depth += i32::from(bytes[at] == b'<');
        depth -= i32::from(bytes[at] == b'>' && bytes[at - 1] != b'-');
        depth == 0
    });
    Some(open + 1..close?)
}

#[cfg(test)]
mod tests {
    use super::source_name;

    #[test]
    fn symbols_read_as_in_the_source() {
        for (symbol, name) in [
            ("walk.part.0.constprop.0", "walk"),
            ("walk.cold.1", "walk"),
            ("_Z4walkv.cold", "walk"),
            ("walk.llvm.12.warm", "walk"),
            ("main.warm", "main.warm"),
            ("inner.0", "inner"),
            ("_ZN2ns6Parser5parseEi.isra.0", "ns::Parser::parse"),
            ("_Z5greetB5cxx11v", "greet"),
            ("_ZN2ns3VecplERKS0_", "ns::Vec::operator+"),
            ("_ZN2ns3VecC2Ei", "ns::Vec::Vec"),
            ("_Z5twiceIiET_S0_", "twice<int>"),
            ("_Z5twiceIiENSt9enable_ifIXsrSt11is_integralIT_E5valueES2_E4typeES2_", "twice<int>"),
            ("_Z4nexti.resume", "next"),
            ("_Z4nexti.__await_suspend_wrapper__init", "next.__await_suspend_wrapper__init"),
            ("_ZZ4mainENKUliE_clEi", "main::{lambda(int)#1}::operator()"),
            ("_ZN4prog4walk17h0123456789abcdefE.llvm.123", "prog::walk"),
            ("_ZN4prog4walk17h0123456789abcdefE.specialized.1", "prog::walk"),
            ("_RINvCs123_4prog4samelEB2_", "prog::same"),
            ("_RNvMCs123_4progNtB2_7Counter4bump", "prog::Counter::bump"),
            ("main.part", "main.part"),
            ("main.init.0", "main.init.0"),
            ("main.(*T).Run.func1.2", "main.(*T).Run.func1.2"),
            ("main.sum.abi0", "main.sum"),
        ] {
            assert_eq!(source_name(symbol), name);
        }
    }
}
