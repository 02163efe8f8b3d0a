//! Recognising an interpreter, and finding in its file all that the probes rely on.

use std::ops::Range;

use callscope_elf::{Elf, ImportKind};
use callscope_model::{Expr, FileAddress};
use callscope_sites::{code_of, pointer_at};

use crate::dispatch::{State, Table};
use crate::jit::{self, Sign};
use crate::release::{RELEASES, Release, offset};
use crate::unwinding::{self, Unwinding};

/// The level in `PY_VERSION_HEX` from which a release's layouts are frozen.
const RELEASE_CANDIDATE: u8 = 0xc;

/// One build of CPython.
pub(crate) struct Interpreter {
    pub release: &'static Release,
    /// The start of `_PyEval_EvalFrameDefault`, which holds the handlers.
    pub evaluate: FileAddress,
    pub table: Table,
    pub state: State,
    pub unwindings: Vec<Unwinding>,
    /// The function that frees a code object.
    pub free_code: FileAddress,
    pub objects: Objects,
    /// Empty unless it was built with the JIT, which may be on or off.
    pub jit_signs: Vec<Sign>,
}

/// The addresses of the built-in objects by which values are told apart.
pub(crate) struct Objects {
    pub none: Expr,
    pub true_: Expr,
    pub bool: Expr,
    pub int: Expr,
    pub float: Expr,
    pub str: Expr,
    pub bytes: Expr,
    pub list: Expr,
    pub tuple: Expr,
    pub dict: Expr,
    pub cell: Expr,
}

impl Interpreter {
    /// An error says what about the build is not known. It completes "the interpreter ...".
    pub fn of(elf: &Elf) -> Result<Interpreter, String> {
        let release = release_of(elf)?;
        if elf.architecture() != callscope_model::Architecture::X86_64 {
            return Err("is built for arm64, where Python functions cannot be probed".to_owned());
        }
        if elf.symbols_named("_Py_DecRefShared").next().is_some() {
            return Err("is a free-threaded build".to_owned());
        }
        let code_type = symbol(elf, "PyCode_Type")?.start;
        let size = elf.bytes_at(code_type.offset(offset::TP_BASICSIZE), 8);
        let free_code = pointer_at(elf, code_type.offset(offset::TP_DEALLOC))
            .filter(|_| size == Some(&release.code.size.to_le_bytes()))
            .ok_or("does not lay out its objects as its release does")?;

        let code = code_of(elf);
        let evaluate = symbol(elf, "_PyEval_EvalFrameDefault")?;
        let table = Table::find(code, &evaluate)
            .ok_or("is a tail-calling build, or one without computed gotos")?;
        let state = State::find(code, &table, release)
            .ok_or("was compiled in a way that hides where its handlers keep the frame")?;
        let unwindings = unwinding::find(code, &table, release);
        if unwindings.is_empty() {
            return Err("was compiled in a way that hides where exceptions leave a frame".into());
        }
        log::info!("{} is CPython 3.{}: {state:?}, {unwindings:?}", elf.name(), release.minor);

        let jit_signs = jit::signs(code, &table, release)
            .ok_or("was compiled in a way that hides whether its JIT is on")?;
        Ok(Interpreter {
            release,
            evaluate: evaluate.start,
            table,
            state,
            unwindings,
            free_code,
            objects: Objects::of(elf)?,
            jit_signs,
        })
    }
}

fn release_of(elf: &Elf) -> Result<&'static Release, String> {
    let version = symbol(elf, "Py_Version").ok().and_then(|it| elf.bytes_at(it.start, 4));
    let Some(&[level, _, minor, major]) = version else {
        return Err("is older than 3.11".to_owned());
    };
    let known = RELEASES.iter().find(|release| major == 3 && release.minor == minor);
    let release = known.ok_or_else(|| format!("is version {major}.{minor}"))?;
    if level >> 4 < RELEASE_CANDIDATE {
        return Err(format!("is an alpha or a beta of {major}.{minor}"));
    }
    Ok(release)
}

fn symbol(elf: &Elf, name: &str) -> Result<Range<FileAddress>, String> {
    let symbol = elf.symbols_named(name).next().ok_or_else(|| format!("has no symbol {name}"))?;
    Ok(symbol.address..symbol.address.saturating_add(symbol.size))
}

impl Objects {
    fn of(elf: &Elf) -> Result<Objects, String> {
        // A program that embeds the library may have its own copy, which the GOT then leads to.
        let address = |name: &str| -> Result<Expr, String> {
            let mut imports = elf.imports().iter();
            match imports.find(|it| it.kind == ImportKind::GlobalData && it.name == *name) {
                Some(import) => Ok(Expr::Address(import.slot).load(8)),
                None => Ok(Expr::Address(symbol(elf, name)?.start)),
            }
        };
        Ok(Objects {
            none: address("_Py_NoneStruct")?,
            true_: address("_Py_TrueStruct")?,
            bool: address("PyBool_Type")?,
            int: address("PyLong_Type")?,
            float: address("PyFloat_Type")?,
            str: address("PyUnicode_Type")?,
            bytes: address("PyBytes_Type")?,
            list: address("PyList_Type")?,
            tuple: address("PyTuple_Type")?,
            dict: address("PyDict_Type")?,
            cell: address("PyCell_Type")?,
        })
    }
}
