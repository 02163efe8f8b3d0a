//! What it means for a call to fail.

use std::sync::LazyLock;

use callscope_model::{Function, Provider, Shape, Space, Value};
use rustc_hash::FxHashMap;

use crate::Outcome;

/// How the files of a C library's objects are named.
const C_LIBRARIES: [&str; 8] =
    ["libc.so", "libc-", "libc.musl", "ld-musl", "libm.so", "libpthread", "libdl", "librt"];

/// No error code is lower than this. Few hashes are between it and zero.
const LOWEST_CODE: i128 = -0xffff;
/// A function that has one of these in its name gives a negative number as an answer.
const ANSWERING: [&str; 6] = ["cmp", "compar", "collat", "<=>", "hash", "checksum"];

/// The functions of `c_library.txt`.
static C_FUNCTIONS: LazyLock<FxHashMap<&str, Convention>> = LazyLock::new(|| {
    let mut functions = FxHashMap::default();
    let mut convention = Convention::Never;
    for line in include_str!("c_library.txt").lines().filter(|line| !line.starts_with('#')) {
        match line {
            "[null]" => convention = Convention::Null,
            "[zero]" => convention = Convention::Zero,
            "[not zero]" => convention = Convention::NotZero,
            "[error number]" => convention = Convention::ErrorNumber,
            "[all ones]" => convention = Convention::AllOnes,
            "[never]" => convention = Convention::Never,
            names => functions.extend(names.split_whitespace().map(|name| (name, convention))),
        }
    }
    functions
});

/// Which results of a function report failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Convention {
    /// For code that callscope knows nothing about: an error number, or a small negative integer.
    General,
    /// `Err`, in Rust.
    Result,
    Null,
    Zero,
    NotZero,
    /// Anything but zero, which is then the number of the error.
    ErrorNumber,
    /// -1, as an integer or as a pointer.
    AllOnes,
    /// Its only result, or its last, is a Go `error`.
    GoError,
    Never,
}

impl Convention {
    pub fn of(function: &Function) -> Convention {
        // It fails by raising an exception.
        if function.provider == Provider::Python {
            return Convention::Never;
        }
        if function.space == Space::Kernel {
            return Convention::General;
        }
        if function.exit.value.as_ref().is_some_and(|result| ends_in_error(&result.shape)) {
            return Convention::GoError;
        }
        if &*function.name == "main" {
            return Convention::NotZero;
        }
        match function.file.as_deref().and_then(|file| file.rsplit_once('.')) {
            Some((_, "go")) => return Convention::Never,
            Some((_, "rs")) => return Convention::Result,
            _ => {}
        }
        // In a static program, only its name shows a function to be the C library's.
        if let Some(listed) = listed(&function.name) {
            return listed;
        }
        let is_c_library = C_LIBRARIES.iter().any(|name| function.object.starts_with(name));
        if is_c_library {
            Convention::AllOnes
        } else if gives_answers(&function.name) {
            Convention::Never
        } else {
            Convention::General
        }
    }

    /// A call that an exception or a panic leaves has failed, whatever its convention.
    #[inline(always)]
    pub fn has_failed(self, outcome: &Outcome) -> bool {
        match outcome {
            // By far the commonest case.
            Outcome::Returned(Some(Value::Signed(0..))) if self == Convention::General => false,
            Outcome::Returned(result) => result.as_ref().is_some_and(|it| self.is_failure(it)),
            Outcome::Unwound(cause) => cause.is_jump(),
        }
    }

    #[inline]
    fn is_failure(self, result: &Value) -> bool {
        match (self, result) {
            (Convention::Never, _) => false,
            (_, Value::Errno(_)) => true,
            (Convention::GoError, Value::List { items, .. }) => items.last().is_some_and(is_set),
            (Convention::GoError, error) => is_set(error),
            (Convention::Result | Convention::General, Value::Name(name)) => name == "Err",
            (Convention::Result | Convention::General, Value::Struct(members)) => {
                matches!(&members[..], [(name, _)] if &**name == "Err")
            }
            (Convention::General, Value::Signed(number)) => (LOWEST_CODE..0).contains(number),
            (Convention::Null, Value::Null) => true,
            (Convention::Zero, Value::Signed(0) | Value::Unsigned(0)) => true,
            (Convention::NotZero | Convention::ErrorNumber, Value::Signed(number)) => *number != 0,
            (Convention::AllOnes, Value::Signed(number)) => *number == -1,
            (Convention::AllOnes, Value::Pointer(address)) => *address == u64::MAX,
            (Convention::AllOnes, Value::Unsigned(number)) => *number == u64::MAX.into(),
            _ => false,
        }
    }
}

/// Whether a function's own name, without its class or namespace, is a comparison's or a hash's.
fn gives_answers(name: &str) -> bool {
    let own = name.rsplit("::").next().unwrap_or(name).to_ascii_lowercase();
    // `hash_insert` may well fail.
    let is_answer =
        |word: &&str| if *word == "hash" { own.ends_with(word) } else { own.contains(word) };
    ANSWERING.iter().any(is_answer)
}

fn ends_in_error(result: &Shape) -> bool {
    match result {
        Shape::Tuple(members) => {
            members.last().is_some_and(|last| matches!(last.shape, Shape::Error(_)))
        }
        other => matches!(other, Shape::Error(_)),
    }
}

fn is_set(error: &Value) -> bool {
    !matches!(error, Value::Null | Value::Unavailable(_))
}

/// The convention that `c_library.txt` gives a function, under any of its names.
fn listed(name: &str) -> Option<Convention> {
    let mut name = name.trim_start_matches('_');
    for prefix in ["GI_", "libc_", "IO_new_", "IO_", "isoc99_", "isoc23_"] {
        name = name.strip_prefix(prefix).unwrap_or(name).trim_start_matches('_');
    }
    for suffix in ["", "_chk", "_unlocked", "_r", "64"] {
        name = name.strip_suffix(suffix).unwrap_or(name);
        if let Some(convention) = C_FUNCTIONS.get(name) {
            return Some(*convention);
        }
    }
    let (family, _) = name.split_once('_')?;
    C_FUNCTIONS.get(&*format!("{family}_*")).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_is_known_by_any_of_its_names() {
        for (name, convention) in [
            ("fopen64", Some(Convention::Null)),
            ("_IO_new_fopen", Some(Convention::Null)),
            ("__GI___libc_malloc", Some(Convention::Null)),
            ("__realpath_chk", Some(Convention::Null)),
            ("localtime_r", Some(Convention::Null)),
            ("getpwnam_r", Some(Convention::ErrorNumber)),
            ("pthread_mutex_lock", Some(Convention::ErrorNumber)),
            ("pthread_equal", Some(Convention::Never)),
            ("__isoc23_strtol", Some(Convention::Never)),
            ("getc_unlocked", Some(Convention::Never)),
            ("open", None),
        ] {
            assert_eq!(listed(name), convention, "{name}");
        }
    }
}
