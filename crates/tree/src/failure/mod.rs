//! What it means for a call to fail.

use std::sync::LazyLock;

use callscope_model::{Function, Shape, Space, Value};
use rustc_hash::FxHashMap;

use crate::Outcome;

/// How the files of a C library's objects are named.
const C_LIBRARIES: [&str; 8] =
    ["libc.so", "libc-", "libc.musl", "ld-musl", "libm.so", "libpthread", "libdl", "librt"];

/// The functions of `c_library.txt`.
static C_FUNCTIONS: LazyLock<FxHashMap<&str, Convention>> = LazyLock::new(|| {
    let mut functions = FxHashMap::default();
    let mut convention = Convention::Never;
    for line in include_str!("c_library.txt").lines().filter(|line| !line.starts_with('#')) {
        match line {
            "[null]" => convention = Convention::Null,
            "[zero]" => convention = Convention::Zero,
            "[not zero]" => convention = Convention::NotZero,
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
    /// For code that callscope knows nothing about: an error number, a negative integer or `Err`.
    General,
    Null,
    Zero,
    NotZero,
    /// -1, as an integer or as a pointer.
    AllOnes,
    /// Its only result, or its last, is a Go `error`.
    GoError,
    Never,
}

impl Convention {
    pub fn of(function: &Function) -> Convention {
        if function.space == Space::Kernel {
            return Convention::General;
        }
        if function.exit.value.as_ref().is_some_and(|result| ends_in_error(&result.shape)) {
            return Convention::GoError;
        }
        if &*function.name == "main" {
            return Convention::NotZero;
        }
        // In a static program, only its name shows a function to be the C library's.
        if let Some(listed) = listed(&function.name) {
            return listed;
        }
        let is_c_library = C_LIBRARIES.iter().any(|name| function.object.starts_with(name));
        if is_c_library { Convention::AllOnes } else { Convention::General }
    }

    /// A call that an exception or a panic leaves has failed, whatever its convention.
    #[inline]
    pub fn has_failed(self, outcome: &Outcome) -> bool {
        match outcome {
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
            (Convention::General | Convention::NotZero, Value::Name(name)) => name == "Err",
            (Convention::General | Convention::NotZero, Value::Struct(members)) => {
                matches!(&members[..], [(name, _)] if &**name == "Err")
            }
            (Convention::General, Value::Signed(number)) => *number < 0,
            (Convention::Null, Value::Null) => true,
            (Convention::Zero, Value::Signed(0) | Value::Unsigned(0)) => true,
            (Convention::NotZero, Value::Signed(number)) => *number != 0,
            (Convention::AllOnes, Value::Signed(number)) => *number == -1,
            (Convention::AllOnes, Value::Pointer(address)) => *address == u64::MAX,
            (Convention::AllOnes, Value::Unsigned(number)) => *number == u64::MAX.into(),
            _ => false,
        }
    }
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
            ("getpwnam_r", Some(Convention::NotZero)),
            ("pthread_mutex_lock", Some(Convention::NotZero)),
            ("pthread_equal", Some(Convention::Never)),
            ("__isoc23_strtol", Some(Convention::Never)),
            ("getc_unlocked", Some(Convention::Never)),
            ("open", None),
        ] {
            assert_eq!(listed(name), convention, "{name}");
        }
    }
}
