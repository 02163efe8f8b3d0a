//! Names as an object's DWARF and symbols give them.

use std::cell::OnceCell;
use std::sync::{Arc, OnceLock};

use callscope_code::Effects;
use callscope_dwarf::{Cfi, Dwarf};
use callscope_elf::{Elf, ImportKind, SymbolKind};
use callscope_lines::{Lines, Point};
use callscope_model::{Expr, FileAddress, Shape, Type, TypeId, TypeSource};
use callscope_values::Options;

use crate::capture::{Scope, Variable};
use crate::{Pattern, VarKind};

/// The scope at one instruction of an object. Variables are looked up on first use.
pub struct DwarfScope<'a> {
    elf: &'a Elf,
    cfi: &'a Cfi,
    address: FileAddress,
    options: Options,
    described: Option<Described<'a>>,
    pending: Option<Effects>,
    variables: OnceCell<Vec<Variable>>,
    /// At the entry of a call: the parameters and the result, as the calling convention has them.
    call: Option<(Vec<Variable>, Option<Variable>)>,
    several_results: Vec<Variable>,
    library_pointees: Option<Vec<Option<Shape>>>,
    /// Where the object's scopes keep the address of `errno`. `None` in the kernel.
    errno: Option<&'a OnceLock<Option<Expr>>>,
}

/// A place that has debug info. Its own unit is asked first for a type's name.
struct Described<'a> {
    dwarf: &'a Dwarf,
    lines: &'a Lines,
    point: Point,
}

impl<'a> DwarfScope<'a> {
    /// The scope of a line, an offset or an inlined call that has debug info.
    pub fn at_point(lines: &'a Lines, point: &Point, options: Options) -> DwarfScope<'a> {
        let dwarf = lines.dwarf();
        let described =
            point.body.function.typed.then(|| Described { dwarf, lines, point: point.clone() });
        DwarfScope {
            described,
            pending: point.early.as_ref().map(|early| early.effects),
            ..DwarfScope::bare(dwarf.elf(), dwarf.cfi(), point.described_at(), options)
        }
    }

    /// Where there is no debug info: only symbols are known.
    pub fn bare(
        elf: &'a Elf,
        cfi: &'a Cfi,
        address: FileAddress,
        options: Options,
    ) -> DwarfScope<'a> {
        let variables = OnceCell::new();
        DwarfScope {
            elf,
            cfi,
            address,
            options,
            described: None,
            pending: None,
            variables,
            call: None,
            several_results: Vec::new(),
            library_pointees: None,
            errno: None,
        }
    }

    /// Makes this the scope of a call that is entered here.
    #[must_use]
    pub fn of_call(self, parameters: Vec<Variable>, result: Option<Variable>) -> DwarfScope<'a> {
        DwarfScope { call: Some((parameters, result)), ..self }
    }

    /// Gives the call of a Go function its results, if it has more than one.
    #[must_use]
    pub(crate) fn with_several_results(self, several_results: Vec<Variable>) -> DwarfScope<'a> {
        DwarfScope { several_results, ..self }
    }

    /// Makes this the scope of a library function whose prototype is known.
    #[must_use]
    pub(crate) fn of_library_function(self, pointees: Vec<Option<Shape>>) -> DwarfScope<'a> {
        DwarfScope { library_pointees: Some(pointees), ..self }
    }

    /// Lets captures read `errno`, whose address is sought once for each `cache`.
    #[must_use]
    pub(crate) fn with_errno(self, cache: &'a OnceLock<Option<Expr>>) -> DwarfScope<'a> {
        DwarfScope { errno: Some(cache), ..self }
    }

    /// Parameters first, then locals from the innermost block out.
    fn find_variables(&self) -> Vec<Variable> {
        let mut variables = self.call.as_ref().map(|call| call.0.clone()).unwrap_or_default();
        let Some(Described { dwarf, lines, point }) = &self.described else { return variables };
        let mut found = dwarf.variables(&point.position());
        found.retain(|own| !variables.iter().any(|passed| passed.name == own.name));
        // GCC declares `__func__` and its kin in every function that asserts.
        found.retain(|own| own.is_parameter || !own.artificial);
        found.sort_by_key(|own| !own.is_parameter);
        variables.extend(found.iter().map(|own| Variable {
            name: own.name.clone(),
            ty: own.ty,
            location: lines.location(own, point),
            kind: if own.is_parameter { VarKind::Parameter } else { VarKind::Local },
        }));
        variables
    }
}

impl Scope for DwarfScope<'_> {
    fn types(&self) -> Option<&dyn TypeSource> {
        self.described.as_ref().map(|described| described as _)
    }

    fn variables(&self) -> &[Variable] {
        self.variables.get_or_init(|| self.find_variables())
    }

    fn global(&self, name: &str, source: Option<&str>) -> Option<Variable> {
        let dwarf = self.described.as_ref()?.dwarf;
        let near = match source.map(Pattern::new) {
            Some(source) => dwarf.functions_from(&|path| source.matches_path(path)).first()?.entry,
            None => self.address,
        };
        // Go's source leaves out the name of its own package.
        let in_package = || {
            if !self.elf.is_go() {
                return None;
            }
            let function = &self.described.as_ref()?.point.body.name;
            let folders = function.rfind('/').unwrap_or(0);
            let package = &function[..folders + function[folders..].find('.')?];
            dwarf.global(&format!("{package}.{name}"), near)
        };
        let global = dwarf
            .global(name, near)
            .or_else(in_package)
            .or_else(|| dwarf.enumerator(name, near))?;
        Some(Variable {
            name: name.into(),
            ty: global.ty,
            location: global.location,
            kind: VarKind::Local,
        })
    }

    fn symbol(&self, name: &str) -> Option<Expr> {
        // What an object reaches through its GOT may be another object's copy.
        let mut imports = self.elf.imports().iter();
        if let Some(import) =
            imports.find(|it| it.kind == ImportKind::GlobalData && it.name == *name)
        {
            return Some(Expr::Address(import.slot).load(8));
        }
        let symbol = self.elf.symbols_named(name).find(|symbol| symbol.kind != SymbolKind::Tls)?;
        Some(Expr::Address(symbol.address))
    }

    fn result(&self) -> Option<Variable> {
        self.call.as_ref()?.1.clone()
    }

    fn several_results(&self) -> &[Variable] {
        &self.several_results
    }

    fn library_pointees(&self) -> Option<&[Option<Shape>]> {
        self.library_pointees.as_deref()
    }

    fn errno(&self) -> Option<Expr> {
        self.errno?.get_or_init(|| super::errno::address(self.elf)).clone()
    }

    fn caller(&self) -> Option<Expr> {
        match self.call {
            Some(_) => Some(Expr::ReturnAddress),
            None => self.cfi.return_address(self.address),
        }
    }

    fn address(&self) -> Option<Expr> {
        Some(Expr::Address(self.address))
    }

    fn pending(&self) -> Option<&Effects> {
        self.pending.as_ref()
    }

    fn options(&self) -> Options {
        self.options
    }
}

impl TypeSource for Described<'_> {
    fn architecture(&self) -> callscope_model::Architecture {
        self.dwarf.architecture()
    }

    fn get(&self, id: TypeId) -> Arc<Type> {
        self.dwarf.get(id)
    }

    fn peek(&self, id: TypeId) -> Arc<Type> {
        self.dwarf.peek(id)
    }

    fn find(&self, name: &str) -> Option<TypeId> {
        self.dwarf.find_near(name, self.point.address)
    }
}
