//! What the names in a capture stand for at a place in the kernel.

use std::sync::Arc;

use callscope_dwarf::Effects;
use callscope_model::{Expr, TypeSource};
use callscope_probe::capture::{Scope, Variable};
use callscope_probe::source::DwarfScope;
use callscope_values::Options;

use crate::Kernel;

pub const OPTIONS: Options = Options { vector_registers: false, kernel: true, string_limit: 256 };

/// Symbols come from kallsyms, so that a module's probe can name one of vmlinux.
pub struct KernelScope<'a> {
    pub kernel: &'a Kernel,
    pub known: Known<'a>,
}

pub enum Known<'a> {
    /// Its [`Expr::Address`]es are those of the debug info's file.
    Dwarf(Box<DwarfScope<'a>>),
    Plain(Plain),
}

/// The values at a place that no DWARF describes.
#[derive(Default)]
pub struct Plain {
    pub types: Option<Arc<dyn TypeSource>>,
    pub variables: Vec<Variable>,
    pub result: Option<Variable>,
    /// `None` for a syscall or a tracepoint.
    pub address: Option<u64>,
    /// The return address is on top of the stack.
    pub is_entry: bool,
}

impl Scope for KernelScope<'_> {
    fn types(&self) -> Option<&dyn TypeSource> {
        match &self.known {
            Known::Dwarf(scope) => scope.types(),
            Known::Plain(plain) => plain.types.as_deref(),
        }
    }

    fn variables(&self) -> &[Variable] {
        match &self.known {
            Known::Dwarf(scope) => scope.variables(),
            Known::Plain(plain) => &plain.variables,
        }
    }

    fn global(&self, name: &str, source: Option<&str>) -> Option<Variable> {
        match &self.known {
            Known::Dwarf(scope) => scope.global(name, source),
            Known::Plain(_) => None,
        }
    }

    fn symbol(&self, name: &str) -> Option<Expr> {
        self.kernel.symbol_address(name).map(in_kernel)
    }

    fn result(&self) -> Option<Variable> {
        match &self.known {
            Known::Dwarf(scope) => scope.result(),
            Known::Plain(plain) => plain.result.clone(),
        }
    }

    fn caller(&self) -> Option<Expr> {
        match &self.known {
            Known::Dwarf(scope) => scope.caller(),
            Known::Plain(plain) => plain.is_entry.then_some(Expr::ReturnAddress),
        }
    }

    fn address(&self) -> Option<Expr> {
        match &self.known {
            Known::Dwarf(scope) => scope.address(),
            Known::Plain(plain) => plain.address.map(Expr::Const),
        }
    }

    fn pending(&self) -> Option<&Effects> {
        match &self.known {
            Known::Dwarf(scope) => scope.pending(),
            Known::Plain(_) => None,
        }
    }

    fn options(&self) -> Options {
        OPTIONS
    }

    fn arguments_survive(&self) -> bool {
        matches!(self.known, Known::Plain(Plain { address: None, .. }))
    }
}

/// A per-CPU variable's symbol is only an offset. Read as an address it could give some of the
/// traced program's own memory, so it becomes an expression that faults.
pub fn in_kernel(address: u64) -> Expr {
    if address >> 63 == 1 { Expr::Const(address) } else { Expr::Const(0).load(8) }
}
