//! Source names from symbol names.

/// The name that a user knows a symbol by: demangled and qualified, without parameter types, hash
/// or clone suffix.
pub fn source_name(symbol: &str) -> String {
    if let Ok(rust) = rustc_demangle::try_demangle(symbol) {
        return format!("{rust:#}");
    }
    let bare = without_clone_suffix(symbol);
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let cpp = bare.starts_with("_Z").then(|| cpp_demangle::Symbol::new(bare).ok()).flatten();
    cpp.and_then(|cpp| cpp.demangle_with_options(&options).ok()).unwrap_or_else(|| bare.to_owned())
}

fn without_clone_suffix(symbol: &str) -> &str {
    const SUFFIXES: [&str; 9] = [
        "isra",
        "constprop",
        "part",
        "cold",
        "llvm",
        "lto_priv",
        "specialized",
        "localalias",
        "argprom",
    ];
    let is_suffix = |rest: &str| SUFFIXES.contains(&rest.split('.').next().unwrap_or(rest));
    let start = symbol.match_indices('.').map(|(at, _)| at).find(|at| is_suffix(&symbol[at + 1..]));
    &symbol[..start.unwrap_or(symbol.len())]
}
