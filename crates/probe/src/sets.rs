//! The probes file: named sets of probes, in TOML.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

use crate::Spec;

const MAX_BYTES: usize = 1 << 20;
/// The TOML parser's own limit.
const MAX_DEPTH: usize = 80;
const LAYOUT: &str = "a set is a [sets.NAME] table that holds probes = [\"PROBE\", ...]";

/// Why a probes file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file as a whole is at fault.
    #[error("{}: {reason}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// One line of it is.
    #[error("{}: line {line}: {message}", path.display())]
    Line {
        /// The file.
        path: PathBuf,
        /// Counted from 1.
        line: usize,
        /// What is wrong there.
        message: String,
    },
}

/// The sets of a file, in the order written.
pub fn load(path: &Path) -> Result<Vec<(String, Vec<Spec>)>, Error> {
    let whole_file = |reason| Error::File { path: path.into(), reason };
    let bytes = read(path).map_err(|error| whole_file(describe(&error)))?;
    if bytes.len() > MAX_BYTES {
        return Err(whole_file(format!("a probes file may be at most {} MiB", MAX_BYTES >> 20)));
    }
    let text = decode(&bytes);
    let sets = parse(&text).map_err(|Fault { at, message }| {
        let line = 1 + text.bytes().take(at).filter(|byte| *byte == b'\n').count();
        Error::Line { path: path.into(), line, message }
    })?;
    if sets.is_empty() {
        return Err(whole_file(format!("there is no set in it: {LAYOUT}")));
    }
    Ok(sets)
}

/// Reads one byte past the limit at most, so that an endless file is refused too.
fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn describe(error: &io::Error) -> String {
    let text = error.to_string();
    text.split(" (os error").next().unwrap_or(&text).to_owned()
}

/// UTF-8 or UTF-16, with any of the three line endings. Other encodings keep their ASCII, which is
/// enough unless a probe itself holds something else.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units)
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

/// What is wrong, at which byte of the text.
struct Fault {
    at: usize,
    message: String,
}

fn fault(span: Range<usize>, message: impl Into<String>) -> Fault {
    Fault { at: span.start, message: message.into() }
}

type Entry<'a, 'text> = (&'a Spanned<DeString<'text>>, &'a Spanned<DeValue<'text>>);

fn parse(text: &str) -> Result<Vec<(String, Vec<Spec>)>, Fault> {
    let root = DeTable::parse(text).map_err(|error| syntax_fault(text, &error))?;
    let Some(sets) = only_entry(root.get_ref(), "sets")? else { return Ok(Vec::new()) };
    let mut sets: Vec<Entry<'_, '_>> = table(sets)?.iter().collect();
    sets.sort_by_key(|(name, _)| name.span().start);
    sets.into_iter().map(set).collect()
}

fn syntax_fault(text: &str, error: &toml::de::Error) -> Fault {
    if !error.message().contains("recursion") {
        return fault(error.span().unwrap_or_default(), error.message().trim_end());
    }
    // The parser does not say where a key with too many parts is.
    let deepest_key = || text.lines().max_by_key(|line| line.matches('.').count());
    let at = error.span().map(|span| span.start).or_else(|| text.find(deepest_key()?));
    Fault {
        at: at.unwrap_or(0),
        message: format!("a probes file may nest at most {MAX_DEPTH} deep"),
    }
}

fn table<'a, 'text>(value: &'a Spanned<DeValue<'text>>) -> Result<&'a DeTable<'text>, Fault> {
    value.get_ref().as_table().ok_or_else(|| fault(value.span(), LAYOUT))
}

/// The value of the one key that a table may have.
fn only_entry<'a, 'text>(
    table: &'a DeTable<'text>,
    key: &str,
) -> Result<Option<&'a Spanned<DeValue<'text>>>, Fault> {
    match table.keys().find(|other| other.get_ref() != key) {
        Some(other) => {
            Err(fault(other.span(), format!("unknown key {:?}: {LAYOUT}", other.get_ref())))
        }
        None => Ok(table.values().next()),
    }
}

fn set((key, body): Entry<'_, '_>) -> Result<(String, Vec<Spec>), Fault> {
    let name = key.get_ref().to_string();
    // `--only` separates names with commas.
    if name.is_empty() || name.contains(|c: char| c == ',' || c.is_control()) {
        let message = "a set's name cannot be empty, or hold a comma or a control character";
        return Err(fault(key.span(), message));
    }
    let probes = only_entry(table(body)?, "probes")?
        .ok_or_else(|| fault(key.span(), format!("set `{name}` has no probes: {LAYOUT}")))?;
    let list = probes.get_ref().as_array().ok_or_else(|| fault(probes.span(), LAYOUT))?;
    Ok((name, list.iter().map(probe).collect::<Result<_, _>>()?))
}

fn probe(value: &Spanned<DeValue<'_>>) -> Result<Spec, Fault> {
    let text = value.get_ref().as_str();
    let text = text.ok_or_else(|| fault(value.span(), "a probe must be a string in quotes"))?;
    if text.contains(char::REPLACEMENT_CHARACTER) {
        return Err(fault(value.span(), "this probe is not valid text: save the file as UTF-8"));
    }
    Spec::parse(text).map_err(|error| fault(value.span(), format!("in this probe, {error}")))
}
