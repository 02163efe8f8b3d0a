//! One executable or library, as the resolver sees it.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use callscope_code::Code;
use callscope_dwarf::{Cfi, Dwarf, Subprogram};
use callscope_elf::{Elf, Symbol};
use callscope_lines::Lines;
use callscope_model::{Expr, FileAddress, Reason, Refusal};
use callscope_names::{is_mangled, source_name};

use super::package;
use crate::Pattern;

const SYSTEM_FOLDERS: [&str; 4] = ["/lib", "/lib64", "/usr/lib", "/usr/lib64"];

/// These belong to the system wherever a toolchain or a container has put them.
const RUNTIME_LIBRARIES: [&str; 14] = [
    "ld-linux",
    "ld-musl",
    "libc.so",
    "libc.musl",
    "libm.so",
    "libdl.so",
    "libpthread.so",
    "librt.so",
    "libgcc_s.so",
    "libstdc++.so",
    "libc++",
    "libstd-",
    "linux-vdso",
    "[vdso]",
];

pub(super) struct Object {
    pub elf: Arc<Elf>,
    pub is_program: bool,
    pub cfi: Cfi,
    /// The address of `errno`, once a capture has asked for it.
    pub errno: OnceLock<Option<Expr>>,
    lines: OnceLock<Result<Option<Lines>, callscope_dwarf::Error>>,
}

impl Object {
    pub fn new(elf: &Arc<Elf>, is_program: bool) -> Object {
        Object {
            elf: Arc::clone(elf),
            is_program,
            cfi: Cfi::new(elf),
            errno: OnceLock::new(),
            lines: OnceLock::new(),
        }
    }

    pub fn name(&self) -> &Arc<str> {
        self.elf.name()
    }

    pub fn is_system_library(&self) -> bool {
        !self.elf.is_program() && is_in_system_folder(self.elf.path()) || self.is_runtime_library()
    }

    /// Whether it is libc, or another part of a language's runtime.
    pub fn is_runtime_library(&self) -> bool {
        let name = self.elf.soname().unwrap_or(self.name());
        !self.elf.is_program() && RUNTIME_LIBRARIES.iter().any(|prefix| name.starts_with(prefix))
    }

    /// Whether it is one of the default set's objects.
    pub fn is_own(&self) -> bool {
        self.is_program || !self.is_system_library()
    }

    pub fn code(&self) -> Code<'_> {
        callscope_sites::code_of(&self.elf)
    }

    /// Loads the debug info on first use, which can take long.
    pub fn lines(&self) -> Option<&Lines> {
        let load = || {
            let dwarf = Dwarf::load(&self.elf)?;
            Ok(dwarf.map(|dwarf| Lines::new(dwarf, self.code().processor)))
        };
        self.lines.get_or_init(load).as_ref().ok()?.as_ref()
    }

    pub fn dwarf(&self) -> Option<&Dwarf> {
        self.lines().map(Lines::dwarf)
    }

    /// What is wrong with the debug info, as far as it has been read.
    pub fn damage(&self) -> Option<Refusal> {
        let error = match self.lines.get()? {
            Ok(lines) => lines.as_ref()?.dwarf().damage()?,
            Err(error) => error,
        };
        let message = format!("some values and lines are not known: {error}");
        Some(self.refuse("*", Reason::NoDebugInfo, message, "build it again, or reinstall it"))
    }

    /// The debug info of the function that starts at `entry`.
    pub fn subprogram(&self, entry: FileAddress) -> Option<Subprogram> {
        self.dwarf()?.function_at(entry).filter(|function| function.entry == entry)
    }

    /// The start of the function whose code, or whose cold part, holds `address`.
    pub fn entry_of(&self, address: FileAddress) -> Option<FileAddress> {
        let code = self.elf.function_at(address)?;
        Some(code.cold_of.map_or(code, |parent| &self.elf.functions()[parent]).range.start)
    }

    /// The source name of a function's symbol. If it cannot be demangled, the debug info has it.
    pub fn name_of(&self, symbol: &Symbol) -> String {
        let name = source_name(&symbol.name);
        if is_mangled(&name)
            && let Some(function) = self.subprogram(symbol.address)
        {
            return function.name;
        }
        name
    }

    pub fn function_name(&self, entry: FileAddress) -> String {
        match self.elf.symbols_at(entry).iter().find(|symbol| symbol.is_code()) {
            Some(symbol) => self.name_of(symbol),
            None => self
                .subprogram(entry)
                .map_or_else(|| format!("{}+{entry:#x}", self.name()), |function| function.name),
        }
    }

    pub fn refuse(
        &self,
        function: &str,
        reason: Reason,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Refusal {
        let function = function.to_owned();
        let object = self.name().to_string();
        Refusal { function, object, reason, message: message.into(), remedy: remedy.into() }
    }

    /// Why `function` has no debug info, and how to get it.
    pub fn no_debug_info(&self, function: &str) -> Refusal {
        let name = self.name();
        let (message, remedy) = match (
            self.dwarf(),
            self.lines.get(),
            self.elf.mismatched_debug_file(),
        ) {
            (Some(_), ..) => (
                format!("the debug info of {name} does not cover {function}"),
                "compile its source file with -g".to_owned(),
            ),
            (_, Some(Err(error)), _) => (
                format!("the debug info of {name} cannot be read: {error}"),
                "build it again, or reinstall it".to_owned(),
            ),
            (.., Some(other)) => (
                format!("{} is the debug info of another build of {name}", other.display()),
                "install the debug info of this very build, or give its folder with --debug-dir"
                    .to_owned(),
            ),
            _ => (format!("{name} has no debug info"), package::debug_info_remedy(self.elf.path())),
        };
        self.refuse(function, Reason::NoDebugInfo, message, remedy)
    }
}

fn is_in_system_folder(path: &Path) -> bool {
    SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder))
}

/// Whether a probe's `OBJECT` means this file: by its path, its name or its soname, with or without
/// the version and the `.so`.
pub(super) fn names_object(pattern: &Pattern, elf: &Elf) -> bool {
    let is_name = |name: &str| pattern.matches_file_name(name);
    let is_path = || {
        let resolved = Path::new(pattern.as_str()).canonicalize().ok();
        pattern.matches_path(&elf.path().to_string_lossy())
            || resolved.is_some() && resolved == elf.path().canonicalize().ok()
    };
    is_name(elf.name())
        || elf.soname().is_some_and(is_name)
        || pattern.as_str().contains('/') && is_path()
}
