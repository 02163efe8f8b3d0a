//! What the names in a capture stand for at a place in the kernel.

use std::sync::Arc;

use callscope_code::Effects;
use callscope_model::{Architecture, BinaryOp, Expr, Field, Location, Storage, TypeId, TypeSource};
use callscope_probe::VarKind;
use callscope_probe::capture::{Scope, Variable};
use callscope_probe::source::DwarfScope;
use callscope_values::Options;

use crate::image::Image;
use crate::{Kernel, notation};

pub const OPTIONS: Options = Options {
    architecture: Architecture::HOST,
    vector_registers: false,
    kernel: true,
    string_limit: 256,
};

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
    /// The names that this place prints for numbers.
    pub constants: Vec<(u64, Box<str>)>,
}

impl KernelScope<'_> {
    /// A name that callscope prints, as a variable of the type `long`.
    fn constant(&self, name: &str) -> Option<Variable> {
        let own = match &self.known {
            Known::Plain(plain) => plain.constants.iter().find(|(_, own)| **own == *name),
            Known::Dwarf(_) => None,
        };
        let value = own.map(|(value, _)| *value).or_else(|| self.kernel.constant(name))?;
        let types = self.types()?;
        // GCC and Clang spell it differently.
        let ty = types.find("long int").or_else(|| types.find("long"))?;
        let location = Location::Whole(Storage::Value(Expr::Const(value)));
        Some(Variable { name: name.into(), ty, location, kind: VarKind::Local })
    }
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
        let variable = match &self.known {
            Known::Dwarf(scope) => scope.global(name, source),
            Known::Plain(_) => None,
        };
        variable.or_else(|| self.constant(name))
    }

    fn symbol(&self, name: &str) -> Option<Expr> {
        let mut images = self.kernel.images().ok()?.iter();
        images.find_map(|image| Some(symbol_location(image, image.symbols.address(name)?)))
    }

    fn result(&self) -> Option<Variable> {
        match &self.known {
            Known::Dwarf(scope) => scope.result(),
            Known::Plain(plain) => plain.result.clone(),
        }
    }

    fn caller(&self) -> Option<Expr> {
        let caller = match &self.known {
            Known::Dwarf(scope) => scope.caller()?,
            Known::Plain(plain) => plain.is_entry.then_some(Expr::ReturnAddress)?,
        };
        // A function that a probed one tail-calls returns to that probe's trampoline.
        let vmlinux = self.kernel.images().ok()?.first()?;
        Some(Expr::select(is_unhooked(vmlinux, &caller), caller, Expr::fault()))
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

    fn apply_notation(&self, ty: TypeId, field: &mut Field) {
        if let Some(types) = self.types() {
            notation::apply(self.kernel, types, ty, field);
        }
    }

    fn options(&self) -> Options {
        OPTIONS
    }

    fn arguments_survive(&self) -> bool {
        matches!(self.known, Known::Plain(Plain { address: None, .. }))
    }
}

/// Where the code that runs at a probe finds the symbol that `image` has at `address`.
pub fn symbol_location(image: &Image, address: u64) -> Expr {
    if image.is_per_cpu(address) {
        return Expr::binary(BinaryOp::Add, Expr::ThreadPointer, Expr::Const(address));
    }
    Expr::Const(address)
}

/// Whether a return address is the real one, and has not been replaced by a return probe.
pub fn is_unhooked(image: &Image, return_address: &Expr) -> Expr {
    let differs = |hook| Expr::binary(BinaryOp::Ne, return_address.clone(), Expr::Const(hook));
    let tests = image.return_trampolines().into_iter().map(differs);
    tests.reduce(|all, test| Expr::binary(BinaryOp::And, all, test)).unwrap_or(Expr::Const(1))
}
