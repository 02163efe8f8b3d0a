//! Why a spec matches no function: the one true reason, and the next step.

use callscope_elf::SymbolKind;
use callscope_model::{Reason, Refusal};
use callscope_names::source_name;

use super::markers;
use super::object::Object;
use super::selector::Selector;
use crate::name::{parameter_list, plain};
use crate::spec::is_source_file;
use crate::{Pattern, Provider, Spec, did_you_mean, nearest_names};

/// More names than this would bury the message.
const MOST_LISTED: usize = 8;

/// A message and a remedy, and the object that they are about.
type Finding<'a> = Option<(&'a Object, String, String)>;

/// With `may_search`, it takes the time to look for a name that is near, or only inlined.
pub(super) fn diagnose(selector: &Selector, objects: &[Object], may_search: bool) -> Refusal {
    let spec = &selector.spec;
    let searched: Vec<&Object> =
        objects.iter().filter(|object| selector.looks_at(object)).collect();
    let Some(first) = searched.first() else { return no_object(spec, objects) };
    if spec.provider == Provider::Usdt {
        return markers::diagnose(spec, &searched);
    }
    let mut finding = in_other_file(selector, &searched)
        .or_else(|| a_marker(spec, &searched))
        .or_else(|| in_system_library(selector, objects))
        .or_else(|| not_a_function(selector, &searched))
        .or_else(|| imported(selector, &searched))
        .or_else(|| other_overload(spec, &searched));
    if finding.is_none() && may_search {
        finding =
            misspelt(spec, &searched).or_else(|| inlined_in_system_library(selector, objects));
    }
    let (object, message, remedy) = finding.unwrap_or_else(|| {
        let remedy = match first.dwarf() {
            Some(_) => "a macro or an unused function has no code: see `callscope list '*'`".into(),
            None => format!("it may be inlined or stripped: {}", first.no_debug_info("").remedy),
        };
        (first, nothing_matches(spec, first), remedy)
    });
    object.refuse(spec.subject(), Reason::NotFound, message, remedy)
}

fn listed(names: impl Iterator<Item = String>) -> String {
    let mut names: Vec<String> = names.collect();
    names.sort_unstable();
    names.dedup();
    let more = if names.len() > MOST_LISTED { ", ..." } else { "" };
    names.truncate(MOST_LISTED);
    names.join(", ") + more
}

fn no_object(spec: &Spec, objects: &[Object]) -> Refusal {
    let wanted = spec.object.as_ref().map_or("", Pattern::as_str);
    if objects.is_empty() && spec.provider == Provider::Usdt {
        return Refusal {
            function: spec.subject().to_owned(),
            object: wanted.to_owned(),
            reason: Reason::NotFound,
            message: format!("`{spec}` needs a program to look in"),
            remedy: "add -x FILE or -p PID".to_owned(),
        };
    }
    let names = || objects.iter().map(|object| object.name().to_string());
    let stems = names().filter_map(|name| Some(name.split_once('.')?.0.to_owned()));
    let remedy = did_you_mean(&nearest_names(wanted.trim_end_matches('*'), names().chain(stems)));
    Refusal {
        function: spec.subject().to_owned(),
        object: wanted.to_owned(),
        reason: Reason::NotFound,
        message: match spec.object {
            Some(_) => format!("no executable or library that is loaded matches `{wanted}`"),
            None => "none of the program's own files was loaded".to_owned(),
        },
        remedy: remedy.unwrap_or_else(|| format!("those loaded are {}", listed(names()))),
    }
}

fn in_other_file<'a>(selector: &Selector, searched: &[&'a Object]) -> Finding<'a> {
    let source = selector.spec.source.as_ref()?;
    let subject = selector.spec.subject();
    searched.iter().find_map(|object| {
        let files =
            selector.callees(object).into_iter().filter_map(|it| object.subprogram(it.entry)?.file);
        let files = listed(files.filter_map(|file| Some(file.rsplit('/').next()?.to_owned())));
        let message = format!("no function that matches `{subject}` is defined in {source}");
        (!files.is_empty()).then(|| (*object, message, format!("there are some in {files}")))
    })
}

/// Without an `OBJECT`, globs and inlined functions are not sought in system libraries.
fn passed_over<'a>(
    spec: &Spec,
    objects: &'a [Object],
    has_match: impl Fn(&Object) -> bool,
    what: &str,
) -> Finding<'a> {
    let mut libraries = objects.iter().filter(|object| spec.object.is_none() && !object.is_own());
    let library = libraries.find(|library| has_match(library))?;
    let name = library.name();
    let subject = spec.subject();
    let message = format!("`{subject}` {what} the system library {name}");
    Some((library, message, format!("name the library: '{name}!{subject}'")))
}

fn in_system_library<'a>(selector: &Selector, objects: &'a [Object]) -> Finding<'a> {
    let has_match =
        |library: &Object| selector.spec.is_glob() && !selector.callees(library).is_empty();
    passed_over(
        &selector.spec,
        objects,
        has_match,
        "matches nothing of the program's own, but does in",
    )
}

/// This reads all of a library's debug info, so it comes last.
fn inlined_in_system_library<'a>(selector: &Selector, objects: &'a [Object]) -> Finding<'a> {
    let has_match = |library: &Object| {
        // Debug info that is not installed is not worth a download for a hint.
        let is_installed = library.elf.symbols().iter().any(|symbol| !symbol.global);
        selector.is_named()
            && is_installed
            && library
                .dwarf()
                .is_some_and(|it| !it.inlined_calls(&|name| selector.matches_name(name)).is_empty())
    };
    passed_over(&selector.spec, objects, has_match, "is only inlined, in")
}

fn not_a_function<'a>(selector: &Selector, searched: &[&'a Object]) -> Finding<'a> {
    let name = selector.spec.function.as_ref()?.literal()?;
    let symbol =
        searched.iter().find_map(|object| Some((*object, object.elf.symbols_named(name).next()?)));
    let (object, message, remedy) = match symbol {
        Some((object, symbol)) if symbol.kind == SymbolKind::Ifunc => (
            object,
            format!("{name} is an IFUNC, and the functions that it chooses from cannot be found"),
            "it is shown as a library call in a trace with no probes".to_owned(),
        ),
        Some((object, symbol)) if symbol.is_code() => (
            object,
            format!("{name} is a part of another function, and is not called"),
            format!(
                "probe `{}`, which covers it",
                object.function_name(object.entry_of(symbol.address)?)
            ),
        ),
        Some((object, _)) => (
            object,
            format!("`{name}` is a variable, not a function"),
            format!("capture it in a probe, as in 'main {name}'"),
        ),
        None if is_source_file(name) => (
            *searched.first()?,
            format!("`{name}` is a source file, not a function"),
            format!("write '*@{name}' for its functions, or '{name}:LINE' for a line"),
        ),
        None => return None,
    };
    Some((object, message, remedy))
}

fn a_marker<'a>(spec: &Spec, searched: &[&'a Object]) -> Finding<'a> {
    let name = spec.function.as_ref()?.literal()?;
    let (object, marker) = markers::named(name, searched)?;
    let message = format!("`{name}` is a marker, not a function");
    Some((object, message, format!("probe 'usdt:{}'", marker.name)))
}

fn imported<'a>(selector: &Selector, searched: &[&'a Object]) -> Finding<'a> {
    if !selector.is_named() {
        return None;
    }
    let (object, import) = searched.iter().find_map(|object| {
        let mut imports = object.elf.imports().iter().filter(|import| !import.defined);
        Some((*object, imports.find(|import| selector.matches_symbol(&import.name))?))
    })?;
    let name = source_name(&import.name);
    let user = object.name();
    let libraries = crate::libraries::libraries_of(&object.elf, object.elf.search());
    let home = libraries.iter().find(|it| it.symbols_named(&import.name).any(|it| it.exported));
    Some(match home.map(|home| home.name()) {
        Some(home) => {
            (object, format!("{user} imports {name} from {home}"), format!("probe '{home}!{name}'"))
        }
        None => (
            object,
            format!("{user} imports {name} from a library that cannot be found"),
            format!(
                "it needs {}: set LD_LIBRARY_PATH",
                listed(object.elf.needed().map(str::to_owned))
            ),
        ),
    })
}

fn other_overload<'a>(spec: &Spec, searched: &[&'a Object]) -> Finding<'a> {
    let (name, _) = spec.subject().rsplit_once('(')?;
    let any_overload = Selector::new(Spec::parse(name).ok()?);
    searched.iter().find_map(|object| {
        let spell = |it: super::selector::Callee| {
            parameter_list(it.symbol_name(), &it.name).map(|list| it.name + &list)
        };
        let overloads = listed(any_overload.callees(object).into_iter().filter_map(spell));
        let message = format!("no overload of {name} has these parameters");
        (!overloads.is_empty()).then(|| (*object, message, format!("there are {overloads}")))
    })
}

fn misspelt<'a>(spec: &Spec, searched: &[&'a Object]) -> Finding<'a> {
    let subject = spec.subject();
    let first = *searched.first()?;
    let is_close = |object: &Object| object.is_own() || spec.object.is_some();
    let nearest = |close: bool| {
        let objects = searched.iter().filter(|object| is_close(object) == close);
        let symbols = objects.flat_map(|object| object.elf.symbols());
        let functions = symbols.filter(|it| it.is_code() && (close || it.exported));
        let names = functions.map(|symbol| plain(&source_name(&symbol.name)).into_owned());
        did_you_mean(&nearest_names(subject.trim_matches(['*', ':', '.']), names))
    };
    let nearest_inlined = || {
        let is_near = |name: &str| !nearest_names(subject, [name]).is_empty();
        if !is_close(first) {
            return None;
        }
        let bodies = first.dwarf()?.inlined_calls(&is_near);
        did_you_mean(&nearest_names(subject, bodies.iter().map(|body| &body.name)))
    };
    let remedy = nearest(true).or_else(nearest_inlined).or_else(|| nearest(false))?;
    Some((first, nothing_matches(spec, first), remedy))
}

fn nothing_matches(spec: &Spec, first: &Object) -> String {
    let subject = spec.subject();
    let name = first.name();
    let place = if spec.object.is_some() { "" } else { " or its libraries" };
    let is_stripped = !first.elf.has_symbol_table() && first.dwarf().is_none();
    let remark = if is_stripped { format!(", and {name} is stripped") } else { String::new() };
    format!("no function in {name}{place} matches `{subject}`{remark}")
}
