//! The environment variables that apply to every request.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

use ureq::http::{HeaderName, HeaderValue};

use super::warn;

pub(super) struct Settings {
    /// How long a server may be silent.
    pub silence: Option<Duration>,
    /// How long one download may take.
    pub duration: Option<Duration>,
    pub max_bytes: u64,
    /// How many times a request that failed is made again.
    pub retries: u64,
    pub headers: Vec<(HeaderName, HeaderValue)>,
}

impl Settings {
    pub fn from_environment() -> Settings {
        let headers_file = path_variable("DEBUGINFOD_HEADERS_FILE");
        Settings {
            silence: time_limit("DEBUGINFOD_TIMEOUT", 90),
            duration: time_limit("DEBUGINFOD_MAXTIME", 0),
            max_bytes: limit("DEBUGINFOD_MAXSIZE", 8 << 30).unwrap_or(u64::MAX),
            retries: limit("DEBUGINFOD_RETRY_LIMIT", 2).unwrap_or(0),
            headers: headers_file.as_deref().map(read_headers).unwrap_or_default(),
        }
    }
}

pub(super) fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// `None` if the variable is zero or negative.
fn limit(variable: &str, default: i64) -> Option<u64> {
    let given = env::var(variable).ok().and_then(|value| value.trim().parse::<i64>().ok());
    u64::try_from(given.unwrap_or(default)).ok().filter(|limit| *limit != 0)
}

fn time_limit(variable: &str, default_seconds: i64) -> Option<Duration> {
    let seconds = limit(variable, default_seconds)?;
    Some(Duration::from_secs(seconds.min(u32::MAX.into())))
}

/// Each line is `Name: value`. The values may be secrets, so a message gives only a line's number.
fn read_headers(path: &Path) -> Vec<(HeaderName, HeaderValue)> {
    let text = fs::read_to_string(path).unwrap_or_else(|error| {
        warn(&format!("cannot read DEBUGINFOD_HEADERS_FILE, {}: {error}", path.display()));
        String::new()
    });
    let mut headers = Vec::new();
    for (index, line) in text.lines().enumerate() {
        match parse_header(line) {
            Some(header) => headers.push(header),
            None if line.trim().is_empty() => {}
            None => warn(&format!("line {} of {} is not a header", index + 1, path.display())),
        }
    }
    headers
}

fn parse_header(line: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = line.split_once(':')?;
    Some((name.trim().parse().ok()?, value.trim().parse().ok()?))
}
