//! Chooses the points of a line probe, and lists the lines of functions.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use callscope_dwarf::{Body, Dwarf, Subprogram};
use callscope_lines::{Lines, NoCode, Point};
use callscope_model::{Place, Reason, Refusal, Target};
use rustc_hash::FxHashMap;

use crate::{LineRow, Pattern, Position, Spec, did_you_mean, nearest_names};

/// Line numbers come from the debug info, which could claim billions for one function.
const MAX_LISTED_LINES: usize = 100_000;

/// The points of `FUNCTION:LINE`, `FUNCTION:*` or `FUNCTION;PATTERN` in the function's `bodies`.
pub(super) fn function_lines(
    spec: &Spec,
    lines: &Lines,
    bodies: &[Arc<Body>],
) -> Result<Vec<Point>, Refusal> {
    let dwarf = lines.dwarf();
    let all: Vec<Point> = bodies.iter().flat_map(|body| lines.line_points(body)).collect();
    // A line is numbered as the spec does it.
    let number = |point: &Point| {
        let first = if spec.function.is_some() { point.body.line? } else { 0 };
        point.line?.checked_sub(first)
    };
    let mut texts = Texts::new(|file| dwarf.source_text(file));
    let mut wanted = |point: &&Point| match &spec.position {
        Position::Lines { first, last } => {
            number(point).is_some_and(|n| (*first..=*last).contains(&n))
        }
        Position::Text(pattern) => {
            let text =
                point.file.as_ref().zip(point.line).and_then(|(file, line)| texts.line(file, line));
            text.is_some_and(|text| pattern.matches(&text.replace(char::is_whitespace, "")))
        }
        _ => false,
    };
    let chosen: Vec<Point> = all.iter().filter(&mut wanted).cloned().collect();
    if !chosen.is_empty() {
        return Ok(chosen);
    }
    let Position::Lines { first, last } = spec.position else {
        let (message, remedy) = if texts.found_any() {
            ("no line with code matches the pattern", "end it with * to match a line's start")
        } else {
            ("the source file cannot be found", "give its folder with --debug-dir")
        };
        return Err(refusal(spec, dwarf, Reason::NoCodeAtLine, message.into(), remedy.into()));
    };
    let numbers: BTreeSet<u32> = all.iter().filter_map(number).collect();
    let nearest = [numbers.range(..first).next_back(), numbers.range(last..).next()];
    let nearest: Vec<u32> = nearest.into_iter().flatten().copied().collect();
    let is_one_relative_line = first == last && spec.function.is_some();
    let function = if is_one_relative_line { bodies.first() } else { None };
    let place = function.and_then(|body| {
        Some(format!(" ({}:{})", file_name(body.file.as_ref()?), body.line?.checked_add(first)?))
    });
    Err(no_code(spec, dwarf, &place.unwrap_or_default(), &nearest))
}

/// The points of `SOURCE:LINE`, `SOURCE:*` or `SOURCE;PATTERN`.
pub(super) fn source_lines(spec: &Spec, lines: &Lines) -> Result<Vec<Point>, Refusal> {
    let dwarf = lines.dwarf();
    let Some(source) = &spec.source else { return Ok(Vec::new()) };
    if let Position::Lines { first, last } = spec.position
        && first == last
    {
        return lines.source_points(&|path| source.matches_path(path), first).map_err(
            |no| match no {
                NoCode { file: Some(_), nearest } => no_code(spec, dwarf, "", &nearest),
                NoCode { file: None, .. } => no_file(spec, dwarf, source),
            },
        );
    }
    let mut bodies = dwarf.inlined_calls(&|_| true);
    bodies.retain(|body| body.file.as_ref().is_some_and(|file| source.matches_path(file)));
    bodies.extend(functions_in(dwarf, source).map(Body::of));
    if bodies.is_empty() {
        return Err(no_file(spec, dwarf, source));
    }
    bodies.sort_by_key(|body| body.function.entry);
    function_lines(spec, lines, &bodies)
}

/// A header's functions are in other files' units, so every function is asked.
fn functions_in(dwarf: &Dwarf, source: &Pattern) -> impl Iterator<Item = Subprogram> {
    let entries = dwarf.elf().functions().iter().map(|code| code.range.start);
    let all = entries.filter_map(|entry| dwarf.function_at(entry).filter(|it| it.entry == entry));
    all.filter(|it| it.file.as_ref().is_some_and(|file| source.matches_path(file)))
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn no_file(spec: &Spec, dwarf: &Dwarf, source: &Pattern) -> Refusal {
    let nearest = nearest_names(file_name(source.as_str()), dwarf.file_names());
    let remedy = did_you_mean(&nearest)
        .unwrap_or_else(|| "`callscope list` shows each function's file".into());
    let message = format!("{} has no code from a file {source}", dwarf.elf().name());
    refusal(spec, dwarf, Reason::NotFound, message, remedy)
}

fn no_code(spec: &Spec, dwarf: &Dwarf, place: &str, nearest: &[u32]) -> Refusal {
    let owner = spec.function.as_ref().or(spec.source.as_ref()).map_or("", Pattern::as_str);
    let lines = match spec.position {
        Position::Lines { first, last } if first == last => format!("{owner}:{first}{place}"),
        Position::Lines { first, last } if last != u32::MAX => format!("{owner}:{first}-{last}"),
        _ => owner.to_owned(),
    };
    let probes: Vec<String> = nearest.iter().map(|line| format!("{owner}:{line}")).collect();
    let remedy = match &probes[..] {
        [] => "`callscope lines` shows the lines that can be probed".to_owned(),
        [only] => format!("the nearest line that works is {only}"),
        _ => format!("the nearest lines that work are {}", probes.join(" and ")),
    };
    refusal(spec, dwarf, Reason::NoCodeAtLine, format!("there is no code at {lines}"), remedy)
}

fn refusal(spec: &Spec, dwarf: &Dwarf, reason: Reason, message: String, remedy: String) -> Refusal {
    let function = spec.subject().to_owned();
    let object = dwarf.elf().name().to_string();
    Refusal { function, object, reason, message, remedy }
}

/// Every line of the functions that `hits` are in, from the first to the last that has code. Each
/// hit comes with whether it can be placed, and a line is probeable if all of its hits can.
pub fn line_rows<'a>(
    hits: impl IntoIterator<Item = (&'a Target, bool)>,
    read_source: impl Fn(&str) -> Option<String>,
) -> Vec<LineRow> {
    let mut functions = BTreeMap::<_, BTreeMap<u32, bool>>::new();
    for (Target { function, place, .. }, placeable) in hits {
        if let (Place::Point { line: Some(line), .. }, Some(file), Some(first)) =
            (place, &function.file, function.line)
        {
            // The instances of a template share their lines.
            let lines =
                functions.entry((file, first, crate::name::plain(&function.name))).or_default();
            *lines.entry(*line).or_insert(true) &= placeable;
        }
    }
    let mut texts = Texts::new(read_source);
    let mut rows = Vec::new();
    for ((file, first, function), lines) in functions {
        let last = lines.keys().next_back().copied().unwrap_or(first);
        rows.extend((first..=last).take(MAX_LISTED_LINES).map(|line| LineRow {
            function: function.to_string(),
            file: Arc::clone(file),
            line,
            offset: line - first,
            probeable: lines.get(&line) == Some(&true),
            text: texts.line(file, line).map(str::to_owned),
        }));
    }
    rows
}

/// Source files, each read once.
struct Texts<Read> {
    read: Read,
    files: FxHashMap<Arc<str>, Vec<String>>,
}

impl<Read: Fn(&str) -> Option<String>> Texts<Read> {
    fn new(read: Read) -> Self {
        Texts { read, files: FxHashMap::default() }
    }

    fn line(&mut self, file: &Arc<str>, line: u32) -> Option<&str> {
        let split =
            |text: String| text.trim_start_matches('\u{feff}').lines().map(str::to_owned).collect();
        let read = || (self.read)(file).map(split).unwrap_or_default();
        let lines: &Vec<String> = self.files.entry(Arc::clone(file)).or_insert_with(read);
        lines.get(line.checked_sub(1)? as usize).map(String::as_str)
    }

    fn found_any(&self) -> bool {
        self.files.values().any(|lines| !lines.is_empty())
    }
}
