//! Types and prototypes as C writes them.

use callscope_model::{Type, TypeId, TypeSource};

use super::MAX_DEPTH;

/// The type as a cast would name it.
pub fn type_name(types: &dyn TypeSource, ty: TypeId) -> String {
    declaration(types, ty, "")
}

/// A declaration of `name`: `int (*name)(char *)`.
pub fn declaration(types: &dyn TypeSource, ty: TypeId, name: &str) -> String {
    Speller { types, steps: 0 }.declare(ty, name.to_owned())
}

/// A function's prototype, with the names of its parameters.
pub fn signature(
    types: &dyn TypeSource,
    name: &str,
    parameters: &[(&str, TypeId)],
    result: TypeId,
    variadic: bool,
) -> String {
    let declared = parameters.iter().map(|(name, ty)| declaration(types, *ty, name)).collect();
    declaration(types, result, &format!("{name}({})", parameter_list(declared, variadic)))
}

fn parameter_list(mut parameters: Vec<String>, variadic: bool) -> String {
    if variadic {
        parameters.push("...".to_owned());
    }
    if parameters.is_empty() { "void".to_owned() } else { parameters.join(", ") }
}

struct Speller<'a> {
    types: &'a dyn TypeSource,
    steps: usize,
}

impl Speller<'_> {
    /// C declarations read from the inside out: each type wraps the `inner` declarator.
    fn declare(&mut self, ty: TypeId, inner: String) -> String {
        self.steps += 1;
        if self.steps > 4 * MAX_DEPTH {
            return join("?", &inner);
        }
        match &*self.types.peek(ty) {
            Type::Void => join("void", &inner),
            Type::Base { name, .. }
            | Type::Typedef { name, .. }
            | Type::Unknown { name, .. }
            | Type::Pointer { name: Some(name), .. } => join(name, &inner),
            Type::Pointer { target, .. } => self.indirect('*', *target, &inner),
            Type::Reference(target) => self.indirect('&', *target, &inner),
            Type::Qualified { qualifier, target } => match *self.types.peek(*target) {
                Type::Pointer { .. } => self.declare(*target, join(qualifier, &inner)),
                _ => join(qualifier, &self.declare(*target, inner)),
            },
            Type::Enum { name, .. } => join(&tagged("enum", name.as_deref()), &inner),
            Type::Aggregate(aggregate) => {
                let keyword = if aggregate.is_union { "union" } else { "struct" };
                join(&tagged(keyword, aggregate.name.as_deref()), &inner)
            }
            Type::Array { element, counts, .. } => {
                let dimension = |count: &Option<u64>| match count {
                    Some(count) => format!("[{count}]"),
                    None => "[]".to_owned(),
                };
                self.declare(*element, inner + &String::from_iter(counts.iter().map(dimension)))
            }
            Type::Function { result, parameters, variadic } => {
                let declared =
                    parameters.iter().map(|ty| self.declare(*ty, String::new())).collect();
                self.declare(*result, format!("{inner}({})", parameter_list(declared, *variadic)))
            }
        }
    }

    fn indirect(&mut self, sign: char, target: TypeId, inner: &str) -> String {
        match *self.types.peek(target) {
            Type::Array { .. } | Type::Function { .. } => {
                self.declare(target, format!("({sign}{inner})"))
            }
            _ => self.declare(target, format!("{sign}{inner}")),
        }
    }
}

/// A name that is not a plain identifier is not C's, and needs no keyword.
fn tagged(keyword: &str, name: Option<&str>) -> String {
    match name {
        None => format!("{keyword} {{...}}"),
        Some(name) if name.chars().all(|c| c.is_alphanumeric() || c == '_') => join(keyword, name),
        Some(name) => name.to_owned(),
    }
}

fn join(left: &str, right: &str) -> String {
    if right.is_empty() { left.to_owned() } else { format!("{left} {right}") }
}
