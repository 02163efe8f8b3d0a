//! `usdt:` probes: the markers that a spec selects, and their arguments.

use callscope_elf::{Marker, SymbolKind};
use callscope_model::{
    Expr, FileAddress, FloatFormat, Location, Place, Provider, Reason, Refusal, Shape, Storage,
};
use callscope_values::{Options, shaped_field};

use super::object::{Object, names_object};
use super::targets::{Builder, Placed};
use crate::source::Spot;
use crate::{Spec, did_you_mean, nearest_names};

/// Whether a `usdt:` spec means this marker of this object.
pub(super) fn selects(spec: &Spec, object: &Object, marker: &Marker) -> bool {
    spec.provider == Provider::Usdt
        && spec.object.as_ref().is_none_or(|name| names_object(name, &object.elf))
        && spec.function.as_ref().is_some_and(|name| name.matches(&marker.name))
}

/// The hit of a marker, which shows its arguments, and the scope of the code around it.
pub(super) fn hit<'a>(builder: &Builder<'a>, marker: &Marker, options: &Options) -> Placed<'a> {
    let object = builder.object;
    let (mut target, scope) = builder.spot(&Spot::at(object.lines(), marker.address));
    let (file, line) = match target.place {
        Place::Point { file, line, .. } => (file, line),
        _ => (None, None),
    };
    target.place =
        Place::Marker { address: marker.address, semaphore: marker.semaphore, file, line };
    target.function.name = marker.name.as_str().into();
    target.function.provider = Provider::Usdt;
    target.function.file = None;
    target.function.line = None;
    for (number, text) in (1..).zip(split(&marker.arguments)) {
        let (shape, size, location) = argument(object, &text, options);
        let name = format!("arg{number}");
        let capture = &mut target.capture;
        capture.args.push(shaped_field(&mut capture.plan, &name, shape, size, &location, options));
    }
    (target, scope)
}

/// What `list` shows for a marker: its name, and the type of each argument.
pub(super) fn signature(marker: &Marker) -> String {
    let mut parameters = Vec::new();
    for (number, text) in (1..).zip(split(&marker.arguments)) {
        let (letter, size) = match Format::of(&text) {
            Some((Format { size, is_float: true, .. }, _)) => ('f', size),
            Some((Format { size, is_signed: true, .. }, _)) => ('s', size),
            Some((Format { size, .. }, _)) => ('u', size),
            None => ('u', 8),
        };
        parameters.push(format!("{letter}{} arg{number}", 8 * u32::from(size)));
    }
    format!("{}({})", marker.name, parameters.join(", "))
}

/// Spaces separate the arguments, but an operand may hold one after a comma.
fn split(arguments: &str) -> Vec<String> {
    let mut all: Vec<String> = Vec::new();
    for word in arguments.replace(", ", ",").split_whitespace() {
        match all.last_mut() {
            // On arm64 a shift has a space in it, as in `[x0,x1,lsl 3]`.
            Some(last) if last.contains('[') && !last.ends_with(']') => {
                *last += &format!(" {word}")
            }
            _ => all.push(word.to_owned()),
        }
    }
    all
}

/// What stands before an argument's `@`.
struct Format {
    size: u8,
    is_signed: bool,
    is_float: bool,
}

impl Format {
    /// Also gives the operand. The first releases of `sys/sdt.h` wrote nothing else.
    fn of(text: &str) -> Option<(Format, &str)> {
        let Some((prefix, operand)) = text.split_once('@') else {
            return Some((Format { size: 8, is_signed: true, is_float: false }, text));
        };
        let size = prefix.trim_start_matches('-').trim_end_matches('f').parse().ok()?;
        let is_signed = prefix.starts_with('-');
        Some((Format { size, is_signed, is_float: prefix.ends_with('f') }, operand))
    }

    fn shape(&self) -> Option<Shape> {
        Some(match (self.size, self.is_float) {
            (2, true) => Shape::Float(FloatFormat::Half),
            (4, true) => Shape::Float(FloatFormat::Single),
            (8, true) => Shape::Float(FloatFormat::Double),
            // The note does not tell a pointer from a number.
            (8, false) if !self.is_signed => Shape::Hex { size: 8 },
            (size @ (1 | 2 | 4 | 8), false) => Shape::Int { size, signed: self.is_signed },
            _ => return None,
        })
    }
}

fn argument(object: &Object, text: &str, options: &Options) -> (Shape, u64, Location) {
    let understood = || {
        let (format, operand) = Format::of(text)?;
        let storage = (options.registers().operand)(operand, &|name| variable(object, name))?;
        // As a word, it can be used in captures and conditions.
        let storage = match storage {
            Storage::Memory(address) => Storage::Value(address.load(format.size)),
            other => other,
        };
        Some((format.shape()?, format.size.into(), Location::Whole(storage)))
    };
    understood().unwrap_or_else(|| {
        let why = format!("the marker's operand {text} is not understood, or its symbol is gone");
        (Shape::Pointer, 8, Location::Unavailable(why.into()))
    })
}

/// The address of a symbol, unless several static variables have its name.
fn variable(object: &Object, name: &str) -> Option<Expr> {
    let symbols = object.elf.symbols_named(name).filter(|it| it.kind != SymbolKind::Tls);
    let addresses: Vec<FileAddress> = symbols.map(|symbol| symbol.address).collect();
    let first = *addresses.first()?;
    addresses.iter().all(|address| *address == first).then_some(Expr::Address(first))
}

/// `NAME`, of `PROVIDER:NAME`.
fn short_name(name: &str) -> &str {
    name.split_once(':').map_or(name, |(_, name)| name)
}

/// The first object that has a marker of this name, with or without its provider.
pub(super) fn named<'a>(name: &str, objects: &[&'a Object]) -> Option<(&'a Object, Marker)> {
    objects.iter().find_map(|object| {
        let mut markers = object.elf.markers().into_iter();
        Some((*object, markers.find(|marker| short_name(&marker.name) == name)?))
    })
}

/// Why a spec matches no marker in these objects, of which there is at least one.
pub(super) fn diagnose(spec: &Spec, searched: &[&Object]) -> Refusal {
    let first = searched[0];
    let subject = spec.subject().trim_start_matches("*:");
    let markers: Vec<Marker> = searched.iter().flat_map(|object| object.elf.markers()).collect();
    let place = if spec.object.is_some() { "" } else { " or its libraries" };
    let message = format!("no marker in {}{place} matches `{subject}`", first.name());
    let names = markers.iter().map(|marker| short_name(&marker.name));
    let remedy = match did_you_mean(&nearest_names(short_name(subject), names)) {
        Some(question) => question,
        None if markers.is_empty() => "there are none: it was built without sys/sdt.h".to_owned(),
        None => "see `callscope list 'usdt:*'`".to_owned(),
    };
    first.refuse(spec.subject(), Reason::NotFound, message, remedy)
}
