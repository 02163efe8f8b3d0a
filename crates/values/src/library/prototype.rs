//! Reads one line of `prototypes.txt`.

use callscope_model::{FloatFormat, Shape};

pub(super) struct Prototype<'a> {
    /// `None` for `void`.
    pub result: Option<Shape>,
    pub parameters: Vec<Parameter<'a>>,
    /// The form of what `...` stands for.
    pub variadic: Option<&'a str>,
}

pub(super) struct Parameter<'a> {
    pub name: &'a str,
    pub shape: Shape,
    /// For a pointer to a number, a string or another pointer: the shape of that.
    pub pointee: Option<Shape>,
    /// What is between the brackets of `buf[n]`.
    pub extent: Option<&'a str>,
    /// What follows `as`.
    pub form: Option<&'a str>,
}

/// The name that a line declares.
pub(super) fn name(line: &str) -> Option<&str> {
    Some(split_declaration(line.split_once('(')?.0).1)
}

/// `real` is the format that the type of that name stands for. `None` if the line is malformed.
pub(super) fn parse(line: &str, real: FloatFormat) -> Option<Prototype<'_>> {
    let (head, parameters) = line.strip_suffix(')')?.split_once('(')?;
    let result = match split_declaration(head).0 {
        "void" => None,
        "char *" => Some(Shape::CString),
        ty => Some(shape(ty, real)?),
    };
    let parameter = |text| {
        let (text, form) = split_form(text);
        let (declaration, extent) = match text.strip_suffix(']') {
            Some(array) => array.split_once('[').map(|(head, extent)| (head, Some(extent)))?,
            None => (text, None),
        };
        let (ty, name) = split_declaration(declaration);
        let shape = if extent.is_some() { Shape::Pointer } else { shape(ty, real)? };
        Some(Parameter { name, shape, pointee: pointee(ty, real), extent, form })
    };
    let named = parameters.split(", ").filter(|text| *text != "void" && !text.starts_with("..."));
    let variadic = parameters.split_once("... as ").map(|(_, form)| form);
    Some(Prototype { result, parameters: named.map(parameter).collect::<Option<_>>()?, variadic })
}

/// A line without the forms of its parameters.
pub(super) fn without_forms(line: &str) -> String {
    let parts = line.trim_end_matches(')').split(", ").map(|part| split_form(part).0);
    parts.collect::<Vec<_>>().join(", ") + ")"
}

fn split_form(text: &str) -> (&str, Option<&str>) {
    match text.split_once(" as ") {
        Some((declaration, form)) => (declaration, Some(form)),
        None => (text, None),
    }
}

/// The type and the name.
fn split_declaration(text: &str) -> (&str, &str) {
    let (ty, name) = text.split_at(text.rfind([' ', '*']).map_or(0, |last| last + 1));
    (ty.trim_end(), name)
}

fn pointee(pointer: &str, real: FloatFormat) -> Option<Shape> {
    match pointer.strip_suffix('*')?.trim_end().trim_end_matches("const") {
        "char *" => Some(Shape::CString),
        ty => shape(ty, real).or_else(|| shape(ty.strip_prefix("const ")?, real)),
    }
}

fn shape(ty: &str, real: FloatFormat) -> Option<Shape> {
    let integer = |size, signed| Shape::Int { size, signed };
    Some(match ty {
        "const char *" | "text char *" => Shape::CString,
        "const wchar_t *" => Shape::Wide { unit: 4, text: Shape::CString.into() },
        "va_list" | "jmp_buf" => Shape::Pointer,
        _ if ty.ends_with('*') => Shape::Pointer,
        "function" => Shape::FunctionPointer,
        "char" => Shape::Char { size: 1, signed: true },
        "wchar_t" => Shape::Char { size: 4, signed: true },
        "uint16_t" => integer(2, false),
        "int" | "pid_t" | "clockid_t" => integer(4, true),
        "unsigned" | "uint32_t" | "uid_t" | "gid_t" | "socklen_t" | "useconds_t" | "wint_t"
        | "pthread_key_t" => integer(4, false),
        "long" | "long long" | "ssize_t" | "off_t" | "time_t" | "clock_t" | "intptr_t"
        | "intmax_t" | "ptrdiff_t" => integer(8, true),
        "unsigned long" | "unsigned long long" | "size_t" | "uintmax_t" | "nfds_t" => {
            integer(8, false)
        }
        "pthread_t" => Shape::Hex { size: 8 },
        "mode_t" => Shape::Octal { size: 4 },
        "float" => Shape::Float(FloatFormat::Single),
        "double" => Shape::Float(FloatFormat::Double),
        "long double" => Shape::Float(super::LONG_DOUBLE),
        "real" => Shape::Float(real),
        _ => return None,
    })
}
