//! Captures for common library functions, which need no debug info.

mod prototype;
mod variadic;

use std::sync::{Arc, LazyLock};

use callscope_model::{
    BinaryOp, Capture, Encoding, Expr, Field, FloatFormat, Location, Plan, Read, Shape, Source,
    Type, TypeId, TypeSource, UnaryOp,
};
use rustc_hash::{FxHashMap, FxHashSet};

use self::prototype::{Parameter, Prototype};
use crate::{Options, forms, locate, shaped_field, word_at};

const LONG_DOUBLE: FloatFormat =
    callscope_arch::Registers::of(callscope_model::Architecture::HOST).long_double;

static LINES: LazyLock<FxHashMap<&str, &str>> = LazyLock::new(|| {
    let lines = include_str!("prototypes.txt").lines().filter(|line| !line.starts_with('#'));
    lines.filter_map(|line| Some((prototype::name(line)?, line))).collect()
});

static SETS_ERRNO: LazyLock<FxHashSet<&str>> = LazyLock::new(|| {
    let lines = include_str!("errno.txt").lines().filter(|line| !line.starts_with('#'));
    lines.flat_map(str::split_whitespace).collect()
});

/// What to capture at the entry and at the exit of the library function with this symbol.
pub fn library_call(symbol: &str, options: &Options) -> Option<(Capture, Capture)> {
    let (line, real) = find(symbol)?;
    let Prototype { result, parameters, variadic } = prototype::parse(line, real)?;
    let classes: Vec<TypeId> = parameters.iter().map(|known| Classes::of(&known.shape)).collect();
    let locations = locate(
        options.architecture,
        &Classes,
        &classes,
        result.as_ref().map_or(TypeId::VOID, Classes::of),
    );
    let located: Vec<(Parameter, Location)> =
        parameters.into_iter().zip(locations.parameters).collect();

    let mut entry = Capture::default();
    let mut exit = Capture::default();
    let plain = |plan: &mut Plan, name, shape: &Shape, location| {
        shaped_field(plan, name, shape.clone(), Classes::size(shape), location, options)
    };
    exit.value = result.as_ref().map(|shape| plain(&mut exit.plan, "", shape, &locations.result));
    if SETS_ERRNO.contains(prototype::name(line)?) {
        exit.plan.add(Read::Word(Expr::Errno));
    }
    for (index, (parameter, location)) in (0..).zip(&located) {
        let Parameter { name, ref shape, extent, form, .. } = *parameter;
        // Every length follows the pointer that it belongs to.
        let length = |word| widened(word, &located[usize::from(index) + 1].0.shape);
        let plan = &mut entry.plan;
        entry.args.push(match (extent, form) {
            (Some(extent), _) => buffer(plan, name, location, extent, &located, options)?,
            (None, None) => plain(plan, name, shape, location),
            (None, Some(form)) if let Some(written) = form.strip_prefix("output") => {
                let result = widened(Expr::Result(0), result.as_ref()?);
                let room = || length(Expr::Entry(index + 1));
                let pointer = Expr::Entry(index);
                exit.args.push(forms::output(&mut exit.plan, name, written, pointer, result, room));
                plain(plan, name, shape, location)
            }
            (None, Some(set)) if let Shape::Int { size, signed } = *shape => {
                let named = shape.clone().shown_as(forms::constants_shape(set, size, signed)?);
                plain(plan, name, &named, location)
            }
            (None, Some(form)) => {
                let length = || length(Expr::Argument(index + 1));
                let contents = forms::input(plan, name, form, &Expr::Argument(index), length)?;
                forms::as_address(contents, form)
            }
        });
    }
    match variadic {
        Some("printf") => {
            entry.args.push(variadic::printf(&mut entry.plan, located.len(), options)?)
        }
        Some("mode") => entry.args.push(variadic::mode(&mut entry.plan, located.len())?),
        Some(_) => return None,
        None => {}
    }
    entry.plan.keeps_arguments = exit.plan.reads_entry();
    Some((entry, exit))
}

/// An integer of this shape, from a register whose upper bits may hold anything.
fn widened(word: Expr, shape: &Shape) -> Expr {
    match *shape {
        Shape::Int { size: 4, signed: true } => Expr::Unary(UnaryOp::SignExtend(4), Box::new(word)),
        Shape::Int { size: 4, signed: false } => {
            Expr::Unary(UnaryOp::ZeroExtend(4), Box::new(word))
        }
        _ => word,
    }
}

/// For each parameter of the library function with this symbol, the shape of what it points to, if
/// that is a number, a string or another pointer.
pub fn library_pointees(symbol: &str) -> Vec<Option<Shape>> {
    let prototype = find(symbol).and_then(|(line, real)| prototype::parse(line, real));
    prototype.into_iter().flat_map(|it| it.parameters).map(|it| it.pointee).collect()
}

/// The C prototype of the library function with this symbol.
pub fn library_signature(symbol: &str) -> Option<String> {
    let (line, real) = find(symbol)?;
    let real = match real {
        FloatFormat::Single => "float ",
        LONG_DOUBLE => "long double ",
        _ => "double ",
    };
    let name = callscope_names::source_name(symbol);
    let renamed = prototype::without_forms(line).replacen(
        &format!("{}(", prototype::name(line)?),
        &format!("{name}("),
        1,
    );
    let additions = [("text char", "char"), ("raw char", "char"), ("[<=", "["), ("real ", real)];
    Some(additions.iter().fold(renamed, |text, (addition, c)| text.replace(addition, c)))
}

/// The line for a symbol, and what `real` means in it.
fn find(symbol: &str) -> Option<(&'static str, FloatFormat)> {
    let name = symbol.trim_start_matches("__isoc99_").trim_start_matches("__isoc23_");
    let name = name.replace("_unlocked", "");
    // In `strtof64` the number is the width of a float, not of a file offset.
    let name = if name.contains("f64") { name } else { name.replace("64", "") };
    let for_suffix = |(suffix, format)| {
        let line = LINES.get(name.strip_suffix(suffix)?).filter(|line| line.contains("real "))?;
        Some((*line, format))
    };
    match LINES.get(&*name) {
        Some(line) => Some((line, FloatFormat::Double)),
        None => [('f', FloatFormat::Single), ('l', LONG_DOUBLE)].into_iter().find_map(for_suffix),
    }
}

/// Input bytes whose length other parameters give.
fn buffer(
    plan: &mut Plan,
    name: &str,
    location: &Location,
    extent: &str,
    parameters: &[(Parameter, Location)],
    options: &Options,
) -> Option<Field> {
    let limit = options.string_limit;
    let (shape, factors) = match extent.strip_prefix("<=") {
        Some(bound) => (Shape::CharArray { size: limit }, bound),
        None => (Shape::Buffer, extent),
    };
    let value_of =
        |name| word_at(&parameters.iter().find(|(other, _)| other.name == name)?.1, 0, 8);
    let factors: Vec<Expr> = factors.split('*').map(value_of).collect::<Option<_>>()?;
    let length =
        factors.into_iter().reduce(|left, right| Expr::binary(BinaryOp::Mul, left, right))?;
    let read = plan.add(Read::Bytes { address: word_at(location, 0, 8)?, length, limit });
    Some(Field { name: name.into(), shape, source: Source::Whole(read) })
}

/// As much of a type as decides how it is passed. An id is a size, and whether it is a float's.
struct Classes;

impl Classes {
    const FLOAT: u64 = 1 << 8;

    fn size(shape: &Shape) -> u64 {
        if *shape == Shape::Float(LONG_DOUBLE) { 16 } else { 8 }
    }

    fn of(shape: &Shape) -> TypeId {
        let float = if matches!(shape, Shape::Float(_)) { Classes::FLOAT } else { 0 };
        TypeId(Classes::size(shape) | float)
    }
}

impl TypeSource for Classes {
    fn get(&self, id: TypeId) -> Arc<Type> {
        let encoding = if id.0 & Classes::FLOAT != 0 { Encoding::Float } else { Encoding::Signed };
        Arc::new(match id {
            TypeId::VOID => Type::Void,
            _ => Type::Base { name: "".into(), size: id.0 & !Classes::FLOAT, encoding },
        })
    }

    fn find(&self, _name: &str) -> Option<TypeId> {
        None
    }
}

#[cfg(test)]
mod tests {
    use callscope_arch::x86_64;
    use callscope_model::interpret::Machine;
    use callscope_model::{Readings, Value, decode};

    use super::*;

    /// The arguments of a call with these registers, where address 0x1000 holds `abcdef`.
    fn arguments(symbol: &str, words: &[u64]) -> Vec<Value> {
        let mut machine =
            Machine { memory: vec![(0x1000, b"abcdef\0".into())], ..Machine::default() };
        for (register, word) in x86_64::ARGUMENTS.iter().zip(words.iter().chain(&[0; 6])) {
            machine.registers.insert(*register, *word);
            machine.arguments.push(*word);
        }
        let (entry, _) = library_call(symbol, &Options::default()).unwrap();
        let payload = machine.run(&entry.plan).unwrap();
        let readings = Readings::new(&entry.plan, &payload);
        entry.args.iter().map(|field| decode(field, &readings, &mut |_| None)).collect()
    }

    fn text(text: &str) -> Value {
        Value::Text { bytes: text.into(), cut: false }
    }

    #[test]
    fn every_line_declares_one_usable_function() {
        let lines = include_str!("prototypes.txt").lines();
        let declarations = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
        assert_eq!(declarations.count(), LINES.len());
        for name in LINES.keys() {
            assert!(library_call(name, &Options::default()).is_some(), "{name}");
        }
        for name in SETS_ERRNO.iter() {
            assert!(LINES.contains_key(name), "{name}");
        }
    }

    #[test]
    fn inputs_are_as_long_as_their_lengths_say() {
        assert_eq!(arguments("write", &[1, 0x1000, 3])[1], text("abc"));
        assert_eq!(arguments("fwrite_unlocked", &[0x1000, 2, 2, 0])[0], text("abcd"));
        assert_eq!(arguments("strncmp", &[0x1000, 0x1004, 5])[..2], [text("abcde"), text("ef")]);
        assert_eq!(arguments("pread64", &[0, 0x1000, 3, 0])[1], Value::Pointer(0x1000));
    }

    #[test]
    fn variants_of_a_name_share_its_prototype() {
        let signature = |symbol| library_signature(symbol).unwrap_or_default();
        assert_eq!(signature("powf"), "float powf(float x, float y)");
        assert_eq!(signature("modf"), "double modf(double x, double *iptr)");
        assert_eq!(signature("_Znwm"), "void *operator new(size_t size)");
        assert!(signature("__isoc23_strtol").starts_with("long __isoc23_strtol(const char *nptr"));
        assert_eq!([signature("strtof64"), signature("putsf")], ["", ""]);
    }
}
