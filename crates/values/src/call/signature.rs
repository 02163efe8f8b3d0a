//! A function's signature, as its own language writes one.

use callscope_dwarf::{Dwarf, Language, Subprogram, Variable};
use callscope_model::{Type, TypeId, TypeSource};

use super::{Conventions, go};
use crate::types::{element_count, peek};
use crate::{signature, type_name};

impl Conventions<'_> {
    /// Just the name, if the debug info has no types.
    pub fn signature(&self, function: &Subprogram) -> String {
        let dwarf = match self.dwarf {
            Some(dwarf) if function.typed => dwarf,
            _ => return function.name.clone(),
        };
        let name = &function.name;
        let language = function.language;
        let spell = |ty| spell(dwarf, language, ty);
        let declare = |between: &str| {
            let one = |known: &Variable| format!("{}{between}{}", known.name, spell(known.ty));
            function.parameters.iter().map(one).collect::<Vec<_>>().join(", ")
        };
        match language {
            Language::Rust if *peek(dwarf, function.result) == Type::Void => {
                format!("fn {name}({})", declare(": "))
            }
            Language::Rust => format!("fn {name}({}) -> {}", declare(": "), spell(function.result)),
            Language::Go => {
                let results: Vec<String> =
                    go::results(function).map(|known| spell(known.ty)).collect();
                match &results[..] {
                    [] => format!("func {name}({})", declare(" ")),
                    [only] => format!("func {name}({}) {only}", declare(" ")),
                    several => format!("func {name}({}) ({})", declare(" "), several.join(", ")),
                }
            }
            _ => {
                let parameters: Vec<_> =
                    function.parameters.iter().map(|known| (&*known.name, known.ty)).collect();
                let text = signature(dwarf, name, &parameters, function.result, function.variadic);
                if language == Language::Cpp { text.replace("struct ", "") } else { text }
            }
        }
    }
}

/// Rust and Go give every type its name in the debug info, except for arrays.
fn spell(dwarf: &Dwarf, language: Language, ty: TypeId) -> String {
    let named = |ty| type_name(dwarf, ty).trim_start_matches("struct ").to_owned();
    match &*dwarf.peek(ty) {
        Type::Array { element, counts, .. } if let Some(count) = element_count(counts) => {
            match language {
                Language::Rust => format!("[{}; {count}]", named(*element)),
                _ => format!("[{count}]{}", named(*element)),
            }
        }
        Type::Enum { name: Some(name), .. } => name.to_string(),
        _ => named(ty),
    }
}
