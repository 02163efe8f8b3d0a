//! Which functions of an object a spec names.

use std::collections::BTreeMap;
use std::sync::Arc;

use callscope_dwarf::Body;
use callscope_elf::{Name, Symbol, SymbolKind};
use callscope_model::FileAddress;
use callscope_names::source_name;
use callscope_sites::ifunc_implementations;
use rayon::prelude::*;

use super::object::{Object, names_object};
use super::thunk::Thunk;
use crate::name::NameMatcher;
use crate::{Pattern, Provider, Spec};

/// What the C runtime runs before and after the program's own code. Only a probe that names one of
/// these gets it.
const START_UP_CODE: [&str; 23] = [
    "_start",
    "_start_c",
    "_init",
    "_fini",
    "call_weak_fn",
    "frame_dummy",
    "register_tm_clones",
    "deregister_tm_clones",
    "__do_global_dtors_aux",
    "__do_global_ctors_aux",
    "__libc_csu_init",
    "__libc_csu_fini",
    "_dl_relocate_static_pie",
    "__libc_start_main",
    "__libc_start_main_impl",
    "__libc_start_call_main",
    "__libc_setup_tls",
    "__libc_init_first",
    "__libc_init_secure",
    "libc_start_main_stage2",
    "libc_start_init",
    "__init_libc",
    "__init_tls",
];

/// How the names start of the routines that stand in for indirect jumps and returns.
const RETPOLINES: [&str; 3] = ["__x86_indirect_thunk", "__x86_return_thunk", "__llvm_retpoline"];

/// A function that has code of its own.
#[derive(Clone)]
pub(super) struct Callee {
    pub entry: FileAddress,
    /// Of its aliases, the one that was asked for.
    pub name: String,
    pub symbol: Option<Symbol>,
}

impl Callee {
    pub fn at(object: &Object, entry: FileAddress) -> Callee {
        let symbol = object.elf.symbols_at(entry).iter().find(|symbol| symbol.is_code()).cloned();
        Callee { entry, name: object.function_name(entry), symbol }
    }

    fn of(object: &Object, symbol: &Symbol, entry: FileAddress) -> Callee {
        Callee { entry, name: object.name_of(symbol), symbol: Some(symbol.clone()) }
    }

    /// GCC may split `f` into a head, which keeps the name and is often inlined, and `f.part.0`.
    /// For such a part, this is the symbol of its head.
    pub fn head(&self) -> Option<&str> {
        let (head, number) = self.symbol_name().split_once(".part.")?;
        if number.starts_with(|c: char| c.is_ascii_digit()) { Some(head) } else { None }
    }

    pub fn symbol_name(&self) -> &str {
        self.symbol.as_ref().map_or(&self.name, |symbol| &symbol.name)
    }
}

/// A spec, ready to be matched against many objects.
pub(super) struct Selector {
    pub spec: Spec,
    matcher: Option<NameMatcher>,
    /// The name and the version, if the spec gives one.
    versioned: Option<(String, String)>,
}

impl Selector {
    pub fn new(spec: Spec) -> Selector {
        let literal = spec.function.as_ref().and_then(Pattern::literal);
        let versioned = literal
            .and_then(|it| it.split_once('@'))
            .map(|(name, version)| (name.to_owned(), version.trim_start_matches('@').to_owned()));
        let function = spec.function.as_ref().filter(|_| spec.provider == Provider::User);
        Selector { versioned, matcher: function.map(NameMatcher::new), spec }
    }

    /// Whether it gives one function's name, which is sought in every object.
    pub fn is_named(&self) -> bool {
        self.matcher.is_some() && !self.spec.is_glob()
    }

    /// Whether the object is worth loading debug info for before anything is known to match.
    pub fn looks_closely_at(&self, object: &Object) -> bool {
        match &self.spec.object {
            Some(pattern) => names_object(pattern, &object.elf),
            None => object.is_own(),
        }
    }

    pub fn looks_at(&self, object: &Object) -> bool {
        let is_sought_everywhere = self.is_named() || self.spec.provider != Provider::User;
        self.spec.object.is_none() && is_sought_everywhere || self.looks_closely_at(object)
    }

    pub fn matches_name(&self, name: &str) -> bool {
        self.matcher.as_ref().is_some_and(|matcher| matcher.matches_name(name))
    }

    pub fn matches_symbol(&self, symbol: &Name) -> bool {
        self.matcher.as_ref().is_some_and(|matcher| matcher.matches_symbol(symbol))
    }

    fn selects(&self, object: &Object, symbol: &Symbol) -> bool {
        let Some(matcher) = &self.matcher else { return false };
        // perf writes a version as `realpath\@\@GLIBC_2.3`.
        if let Some((name, version)) = &self.versioned {
            return symbol.name == **name
                && object.elf.address_of_version(name, version) == Some(symbol.address);
        }
        matcher.matches_symbol(&symbol.name)
            || matcher.is_defeated_by(&symbol.name)
                && self.looks_closely_at(object)
                && matcher.matches_name(&object.name_of(symbol))
    }

    pub fn matches_file(&self, file: Option<&Arc<str>>) -> bool {
        self.spec
            .source
            .as_ref()
            .is_none_or(|source| file.is_some_and(|file| source.matches_path(file)))
    }

    pub fn matches_body(&self, body: &Body) -> bool {
        self.matches_name(&body.name) && self.matches_file(body.file.as_ref())
    }

    pub fn is_in_source(&self, object: &Object, entry: FileAddress) -> bool {
        self.spec.source.is_none()
            || self.matches_file(object.subprogram(entry).and_then(|it| it.file).as_ref())
    }

    /// The functions whose names match, whatever their source files, in order of address.
    pub fn callees(&self, object: &Object) -> Vec<Callee> {
        let elf = &object.elf;
        let looks_closely = self.looks_closely_at(object);
        if looks_closely {
            // A debug file that has to be fetched brings symbols too.
            object.dwarf();
        }
        let matching: Vec<&Symbol> = elf
            .symbols()
            .par_iter()
            .filter(|it| it.is_code() && self.selects(object, it))
            .collect();
        let (ifuncs, plain): (Vec<&Symbol>, _) =
            matching.iter().partition(|it| it.kind == SymbolKind::Ifunc);
        let is_glob = self.spec.is_glob();
        let is_wanted = |symbol: &&&Symbol| {
            object.entry_of(symbol.address) == Some(symbol.address)
                && !(is_glob && is_plumbing(object, symbol.address))
        };
        let best_aliases: Vec<&Symbol> = plain
            .chunk_by(|a, b| a.address == b.address)
            .map(|aliases| &aliases[0])
            .filter(is_wanted)
            .copied()
            .collect();
        let named = best_aliases
            .par_iter()
            .map(|symbol| (symbol.address, Callee::of(object, symbol, symbol.address)));
        let mut callees: BTreeMap<FileAddress, Callee> = named.collect();
        for symbol in ifuncs {
            for entry in ifunc_implementations(elf, symbol.address) {
                // Compilers name the versions that they make `f.avx2` and `f.default`.
                let is_version =
                    |own: &Callee| own.symbol_name().split('.').next() == Some(&symbol.name);
                if callees.get(&entry).is_none_or(is_version) {
                    callees.insert(entry, Callee::of(object, symbol, entry));
                }
            }
        }
        for symbol in elf.symbols() {
            if let Some(thunk) = Thunk::of(elf, symbol)
                && self.matches_symbol(&thunk.method.name)
                && thunk.holds_copy(object)
            {
                let name = source_name(&thunk.method.name);
                callees.insert(
                    symbol.address,
                    Callee { name, ..Callee::of(object, symbol, symbol.address) },
                );
            }
        }
        if looks_closely && (is_glob || object.dwarf().is_some()) {
            let unnamed = elf
                .functions()
                .iter()
                .filter(|code| code.symbol.is_none() && code.cold_of.is_none());
            let unnamed = unnamed.map(|code| Callee::at(object, code.range.start));
            for callee in
                unnamed.filter(|it| self.matches_name(&it.name) && !is_plumbing(object, it.entry))
            {
                callees.entry(callee.entry).or_insert(callee);
            }
        }
        callees.into_values().collect()
    }
}

/// Start-up code, a retpoline, or the resolver of an IFUNC, which runs while the loader relocates.
fn is_plumbing(object: &Object, entry: FileAddress) -> bool {
    let is_marked = |it: &Symbol| {
        it.kind == SymbolKind::Ifunc
            || START_UP_CODE.contains(&it.name.as_str())
            || RETPOLINES.iter().any(|start| it.name.starts_with(start))
    };
    object.elf.is_program() && entry == object.elf.entry()
        || object.elf.symbols_at(entry).iter().any(is_marked)
}
