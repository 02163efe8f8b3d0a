//! A program of functions with random signatures. For each call it prints a line of JSON: a list
//! of the arguments, and last the result.

use std::fmt::Write;

use crate::types::Language::{self, C, Go, Rust};
use crate::types::{Generator, Ty, join};

pub const FUNCTIONS: usize = 60;

/// How much the optimiser is free to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Linkage {
    /// Every value is used, and C functions are external.
    Kept,
    /// Functions are local. Some arguments are constant or unused, and some results are ignored.
    Loose,
}

const C_PRELUDE: &str = "#include <stdbool.h>\n#include <stdint.h>\n#include <stdio.h>\n\
    #define keep(x) do { volatile __typeof__((x) + 0) kept = (x); (void)kept; } while (0)\n";
const RUST_PRELUDE: &str =
    "#![allow(warnings)]\nuse std::{hint::black_box as keep, process::abort};\n";
const GO_PRELUDE: &str =
    "package main\nimport \"fmt\"\nvar kept interface{}\nfunc keep(x interface{}) { kept = x }\n";

pub fn generate(language: Language, linkage: Linkage, seed: u64) -> String {
    let mut generator = Generator::new(language, seed);
    let functions: String =
        (0..FUNCTIONS).map(|index| function(&mut generator, linkage, index)).collect();
    let calls: String = (0..FUNCTIONS).map(|index| format!("call{index}(); ")).collect();
    let prelude = generator.pick([C_PRELUDE, RUST_PRELUDE, GO_PRELUDE]);
    let main = generator.pick(["int main(void)", "fn main()", "func main()"]);
    format!("{prelude}{}{functions}{main} {{ {calls}}}\n", generator.definitions)
}

/// The function `t_N`, its values as globals, and `callN`, which prints them and calls it.
fn function(generator: &mut Generator, linkage: Linkage, index: usize) -> String {
    let language = generator.language;
    let types: Vec<Ty> = (0..=generator.below(12)).map(|_| generator.ty(0)).collect();
    let (result, parameters) = types.split_last().unwrap();
    let global = |position| format!("g{index}_{position}");
    let now_and_then =
        |generator: &mut Generator| linkage == Linkage::Loose && generator.below(3) == 0;
    let opaque = |value| if language == Rust { format!("keep({value})") } else { value };

    let mut source = String::new();
    let mut declared = Vec::new();
    let mut uses = String::new();
    let mut arguments = Vec::new();
    let mut printed = Vec::new();
    for (position, ty) in types.iter().enumerate() {
        let value = generator.instance(ty, &global(position));
        let storage = generator.pick(["", "static ", "var "]);
        writeln!(
            source,
            "{storage}{} = {};",
            generator.declare(&global(position), ty),
            value.literal
        )
        .unwrap();
        if position < parameters.len() {
            let name = format!("p{position}");
            let is_blank = language == Go && now_and_then(generator);
            declared.push(generator.declare(if is_blank { "_" } else { &name }, ty));
            let is_constant = !matches!(ty, Ty::Struct(..)) && now_and_then(generator);
            arguments.push(if is_constant {
                value.literal.clone()
            } else {
                opaque(global(position))
            });
            let parts = if linkage == Linkage::Kept && language != C {
                &[global(position)][..]
            } else {
                &value.leaves
            };
            for part in parts.iter().filter(|_| !is_blank && !now_and_then(generator)) {
                write!(uses, "keep({}); ", part.replace(&global(position), &name)).unwrap();
            }
        }
        printed.push(value);
    }

    let (declared, returned) = (declared.join(", "), opaque(global(parameters.len())));
    let spelled = generator.spell(result);
    let printed = join(printed.into_iter());
    let call = format!("t_{index}({})", arguments.join(", "));
    let call = match language {
        _ if now_and_then(generator) => call,
        C => format!("volatile {spelled} result = {call}; (void)result"),
        _ => format!("keep({call})"),
    };
    let leaves: String = printed.leaves.iter().map(|leaf| format!(", {leaf}")).collect();
    let print = format!(
        "{}(\"[{}]\\n\"{leaves})",
        generator.pick(["printf", "print!", "fmt.Printf"]),
        printed.format
    );
    let storage = if linkage == Linkage::Loose { "static " } else { "" };
    source
        + &match language {
            C => format!(
                "{storage}__attribute__((noinline)) {spelled} t_{index}({declared}) {{ keep(0); {uses}return {returned}; }}\n\
             void call{index}(void) {{ {print}; {call}; }}\n"
            ),
            Rust => format!(
                "#[inline(never)] fn t_{index}({declared}) -> {spelled} {{ keep({index}); {uses}{returned} }}\n\
             fn call{index}() {{ {print}; {call}; }}\n"
            ),
            Go => format!(
                "//go:noinline\nfunc t_{index}({declared}) {spelled} {{ {uses}return {returned} }}\n\
             func call{index}() {{ {print}; {call} }}\n"
            ),
        }
}
