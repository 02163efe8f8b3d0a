//! What a unit says about how it was compiled.

use gimli::DwLang;

/// The language of a unit's source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Language {
    /// Any standard of C.
    C,
    /// Any standard of C++.
    Cpp,
    /// Rust.
    Rust,
    /// Go.
    Go,
    /// Written by hand, so it has no types and need follow no convention.
    Assembly,
    /// One whose conventions are not known.
    #[default]
    Other,
}

/// What compiled a unit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compiler {
    /// GCC, for any language.
    Gcc,
    /// Clang.
    Clang,
    /// Rust's compiler.
    Rustc,
    /// Go's own compiler.
    Go,
    /// One whose habits are not known.
    #[default]
    Other,
}

impl Language {
    pub(crate) fn from_code(code: DwLang) -> Language {
        use gimli::constants as c;
        match code {
            c::DW_LANG_C89 | c::DW_LANG_C | c::DW_LANG_C99 | c::DW_LANG_C11 | c::DW_LANG_C17 => {
                Language::C
            }
            c::DW_LANG_C_plus_plus
            | c::DW_LANG_C_plus_plus_03
            | c::DW_LANG_C_plus_plus_11
            | c::DW_LANG_C_plus_plus_14
            | c::DW_LANG_C_plus_plus_17
            | c::DW_LANG_C_plus_plus_20 => Language::Cpp,
            c::DW_LANG_Rust => Language::Rust,
            c::DW_LANG_Go => Language::Go,
            c::DW_LANG_Mips_Assembler => Language::Assembly,
            _ => Language::Other,
        }
    }
}

impl Compiler {
    pub(crate) fn from_producer(producer: &str) -> Compiler {
        match producer {
            _ if producer.contains("rustc version") => Compiler::Rustc,
            _ if producer.contains("clang version") => Compiler::Clang,
            _ if producer.starts_with("Go cmd/compile") => Compiler::Go,
            _ if producer.starts_with("GNU ") => Compiler::Gcc,
            _ => Compiler::Other,
        }
    }

    /// Whether LLVM generates its code.
    pub fn is_llvm(self) -> bool {
        matches!(self, Compiler::Clang | Compiler::Rustc)
    }
}

/// The major version of clang, or of GCC: the 12 of `GNU C17 12.2.0 -O2`.
pub(crate) fn major_version(producer: &str) -> Option<u32> {
    let version = match Compiler::from_producer(producer) {
        Compiler::Clang => producer.split_once("clang version ")?.1,
        Compiler::Gcc => producer.split(' ').nth(2)?,
        _ => return None,
    };
    version.split('.').next()?.parse().ok()
}

/// Whether location lists say where a variable was before a statement that has no instruction.
pub(crate) fn has_views(producer: &str) -> bool {
    let drops_them = |flag| matches!(flag, "-gstrict-dwarf" | "-gno-variable-location-views");
    Compiler::from_producer(producer) == Compiler::Gcc && !producer.split(' ').any(drops_them)
}

/// Whether the flags that a producer string records ask for optimisation. `None` if it has none.
pub(crate) fn optimises(producer: &str) -> Option<bool> {
    let mut flags = producer.split(' ').filter(|word| word.starts_with('-'));
    if Compiler::from_producer(producer) == Compiler::Go {
        return Some(!flags.any(|flag| flag == "-N"));
    }
    flags.clone().next()?;
    Some(flags.rfind(|flag| flag.starts_with("-O")).is_some_and(|level| level != "-O0"))
}

#[cfg(test)]
mod tests {
    use super::optimises;

    #[test]
    fn the_last_optimisation_flag_decides() {
        assert_eq!(optimises("GNU C17 12.2.0 -mtune=generic -g"), Some(false));
        assert_eq!(optimises("GNU C17 12.2.0 -O2 -g -O0"), Some(false));
        assert_eq!(optimises("GNU C17 12.2.0 -O0 -g -Os"), Some(true));
        assert_eq!(optimises("Debian clang version 19.1.7 (3~deb12u1)"), None);
        assert_eq!(optimises("Go cmd/compile go1.19.8; regabi"), Some(true));
        assert_eq!(optimises("Go cmd/compile go1.19.8; -N -l regabi"), Some(false));
    }
}
