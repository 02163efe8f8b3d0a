//! Functions that share their code, because a linker or a compiler found them identical.
//!
//! Nothing in a call says which of them was meant. A probe shows every call with the name and the
//! types of the one that it asked for, and the user is told.

use std::cell::{LazyCell, OnceCell};

use callscope_dwarf::{Definition, Dwarf, Subprogram};
use callscope_elf::{Symbol, SymbolKind};
use callscope_model::{Encoding, FileAddress, Reason, Refusal, Type, TypeId};
use callscope_names::source_name;
use callscope_values::{size_of, strip, type_name};

use super::object::Object;
use super::selector::Callee;

/// More names than this would bury the message.
const MOST_LISTED: usize = 4;

/// One of the symbols at an address. Hundreds may be compared, so each is demangled only once.
struct Candidate<'a> {
    symbol: &'a Symbol,
    name: OnceCell<String>,
}

impl Candidate<'_> {
    fn name(&self) -> &str {
        self.name.get_or_init(|| source_name(&self.symbol.name))
    }
}

/// The warning for code that several functions share. `name` is the one that it is shown under.
pub(super) fn warning(object: &Object, entry: FileAddress, name: &str) -> Option<Refusal> {
    let functions = functions_at(object, entry);
    let mut others: Vec<&str> = functions.iter().map(Candidate::name).collect();
    if let Some(own) = others.iter().position(|other| *other == name) {
        others.remove(own);
    }
    if others.is_empty() {
        return None;
    }
    // The copies of a generic or static function share its name.
    let copies = match others.iter().filter(|other| **other == name).count() {
        1 => "another function of its name".to_owned(),
        count => format!("{count} other functions of its name"),
    };
    let mut others: Vec<&str> =
        others.into_iter().map(|other| if other == name { &copies } else { other }).collect();
    others.sort_unstable();
    others.dedup();
    let more = if others.len() > MOST_LISTED { " and others" } else { "" };
    others.truncate(MOST_LISTED);
    let others = others.join(", ");
    let message = format!("{name} is merged with {others}{more}, whose calls are shown as its own");
    let remedy = "build without the folding of identical code (--icf, -fipa-icf)";
    Some(object.refuse(name, Reason::Merged, message, remedy))
}

/// The debug info of the code that a callee starts, with the signature of that very function.
pub(super) fn subprogram(object: &Object, callee: &Callee) -> Option<Subprogram> {
    let mut code = object.subprogram(callee.entry)?;
    if functions_at(object, callee.entry).is_empty() {
        return Some(code);
    }
    let dwarf = object.dwarf()?;
    let Some(own) = callee.symbol.as_ref().and_then(|it| dwarf.definition_of(it)) else {
        return Some(code);
    };
    // The locations are those of another function's parameters, and only fit ones of their kind.
    code.typed &= is_passed_alike(dwarf, &code, &own);
    for (parameter, declared) in code.parameters.iter_mut().zip(own.parameters) {
        parameter.name = declared.name;
        parameter.ty = declared.ty;
    }
    code.name.clone_from(&callee.name);
    code.file = own.file;
    code.line = own.line;
    code.result = own.result;
    Some(code)
}

/// A symbol for each function that starts at `entry`, if there are several. Aliases do not count.
fn functions_at(object: &Object, entry: FileAddress) -> Vec<Candidate<'_>> {
    let symbols = object.elf.symbols_at(entry);
    // The system's libraries are full of aliases, and telling them apart means reading all units.
    if symbols.len() < 2 || object.is_system_library() || object.elf.is_go() {
        return Vec::new();
    }
    let dwarf = || object.dwarf().filter(|_| object.subprogram(entry).is_some());
    let dwarf = LazyCell::new(dwarf);
    let mut functions: Vec<Candidate> = Vec::new();
    for symbol in symbols.iter().filter(|symbol| symbol.kind == SymbolKind::Function) {
        let candidate = Candidate { symbol, name: OnceCell::new() };
        if !functions.iter().any(|other| is_alias(&candidate, other, dwarf.is_some())) {
            functions.push(candidate);
        }
    }
    if functions.len() > 1
        && let Some(dwarf) = *dwarf
    {
        functions.retain(|it| dwarf.definition_of(it.symbol).is_some());
    }
    if functions.len() < 2 { Vec::new() } else { functions }
}

/// Whether two names alone show that they are of one function.
fn is_alias(one: &Candidate, other: &Candidate, has_debug_info: bool) -> bool {
    if has_debug_info {
        return one.symbol.name.strip_suffix(".localalias") == Some(&other.symbol.name);
    }
    if are_variants(&one.symbol.name, &other.symbol.name) {
        return true;
    }
    // Such as `puts` and `_IO_puts`.
    one.name().contains(other.name()) || other.name().contains(one.name())
}

/// Whether two C++ symbols are variants of one constructor or destructor, such as `C1` and `C2`.
/// Most aliases are, and it takes long to demangle them.
fn are_variants(one: &str, other: &str) -> bool {
    let common = one.bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
    let is_variant = |name: &str| {
        let around = name.as_bytes().get(common.wrapping_sub(1)..);
        matches!(around, Some([b'C' | b'D', b'1' | b'2', b'E', ..]))
    };
    one.starts_with("_ZN")
        && is_variant(one)
        && is_variant(other)
        && one[common + 1..] == other[common + 1..]
}

fn is_passed_alike(dwarf: &Dwarf, code: &Subprogram, own: &Definition) -> bool {
    let is_word = |ty: TypeId| match *strip(dwarf, ty) {
        Type::Base { encoding, .. } => !matches!(encoding, Encoding::Float | Encoding::Complex),
        Type::Enum { .. } | Type::Pointer { .. } | Type::Reference(_) => true,
        _ => false,
    };
    let is_alike = |one: TypeId, other: TypeId| {
        size_of(dwarf, one) == size_of(dwarf, other)
            && (is_word(one) && is_word(other) || type_name(dwarf, one) == type_name(dwarf, other))
    };
    code.parameters.len() == own.parameters.len()
        && code
            .parameters
            .iter()
            .zip(&own.parameters)
            .all(|(one, other)| is_alike(one.ty, other.ty))
}
