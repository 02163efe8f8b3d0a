//! The variables that can be named at a place.

use callscope_elf::{ImportKind, SymbolKind};
use callscope_model::{Expr, FileAddress, Location, Storage, TypeId};
use gimli::constants as c;
use rustc_hash::FxHashSet;

use crate::body::Body;
use crate::die::{Die, Lineage};
use crate::dwarf::Dwarf;
use crate::function::{Variable, View};
use crate::index::unqualified;
use crate::subprogram::{parameters_of, signature};
use crate::types::aliases;

/// Blocks nest no deeper than this.
const MAX_BLOCKS: usize = 256;

/// A moment in the run of a source function, at which variables are wanted.
#[derive(Clone, Copy, Debug)]
pub struct Position<'a> {
    /// The copy of the function.
    pub body: &'a Body,
    /// The instruction that is about to run.
    pub address: FileAddress,
    /// The address whose locations hold. It is the next one for a statement that has no code.
    pub described_at: FileAddress,
    /// Which of the statements at that address is meant.
    pub view: Option<View>,
    /// The source file.
    pub file: Option<&'a str>,
    /// The source line.
    pub line: Option<u32>,
    /// None of the line's code can have run yet.
    pub begins_line: bool,
}

impl Position<'_> {
    /// Whether a local variable's declaration is still to run.
    fn precedes(&self, variable: &Lineage) -> bool {
        if self.begins_line
            && self.described_at == self.body.entry
            && self.line == self.body.call_line
        {
            return true;
        }
        let Some((here, declared)) = self.line.zip(variable.declared_line()) else { return false };
        (declared > here || (declared == here && self.begins_line))
            && variable.declared_file().is_none_or(|file| Some(&*file) == self.file)
    }
}

/// A variable outside any function.
#[derive(Clone, Debug)]
pub struct Global {
    /// Its type.
    pub ty: TypeId,
    /// Where it is, at any instruction.
    pub location: Location,
}

impl Dwarf {
    /// The named variables and parameters in scope, innermost scope first, less those that are
    /// shadowed.
    pub fn variables(&self, point: &Position) -> Vec<Variable> {
        let Some(body) = self.units.die(point.body.die) else { return Vec::new() };
        let inner = |scope: &Die| inner_block(scope, point.address).map(|block| block.id());
        let scopes = std::iter::successors(Some(body.clone()), |scope| body.at(inner(scope)?));
        let scopes: Vec<Die> = scopes.take(MAX_BLOCKS).collect();
        let mut variables = Vec::new();
        for scope in scopes.into_iter().rev() {
            let scope = scope.lineage();
            let own = |variable| Variable { scope: Some(scope.own().id()), ..variable };
            if scope.own().id() == body.id() {
                let (parameters, _) = signature(&scope, point.body.function.language);
                variables.extend(parameters_of(&parameters).into_iter().map(own));
            }
            let local =
                |entry| Variable { unset: point.precedes(&entry), ..own(Variable::new(&entry)) };
            variables.extend(locals(&scope).into_iter().map(local));
        }
        // A variable shadows another only from its declaration on.
        let set: FxHashSet<_> =
            variables.iter().filter(|v| !v.unset).map(|v| v.name.clone()).collect();
        let mut seen = FxHashSet::default();
        variables.retain(|variable| {
            let is_premature = variable.unset && set.contains(&variable.name);
            !variable.name.is_empty() && !is_premature && seen.insert(variable.name.clone())
        });
        let view = point.view.map(|view| (point.described_at, view));
        variables.into_iter().map(|variable| Variable { view, ..variable }).collect()
    }

    /// Whether the block or the inlined call that a variable was found in holds an instruction.
    pub fn is_in_scope(&self, variable: &Variable, address: FileAddress) -> bool {
        let scope = variable.scope.and_then(|scope| self.units.die(scope));
        scope.is_none_or(|scope| scope.ranges().iter().any(|code| code.contains(&address)))
    }

    /// Whether the source declares a variable `const`, and not `volatile` or the like outside that.
    pub fn is_declared_const(&self, variable: &Variable) -> bool {
        let is_transparent =
            |ty: &Die| matches!(ty.tag(), c::DW_TAG_typedef | c::DW_TAG_restrict_type);
        let mut types = self.units.die(variable.ty.into()).into_iter().flat_map(aliases);
        types.find(|ty| !is_transparent(ty)).is_some_and(|ty| ty.tag() == c::DW_TAG_const_type)
    }

    /// The size that a variable's type states, in bytes.
    pub fn declared_size(&self, variable: &Variable) -> Option<u64> {
        aliases(self.units.die(variable.ty.into())?).last()?.number(c::DW_AT_byte_size)
    }

    /// The variable that `name` means in the code at `near`, or else any of that name. The second
    /// can mean reading every unit.
    pub fn global(&self, name: &str, near: FileAddress) -> Option<Global> {
        let unit = self.units.containing(near).map(|unit| unit.index);
        let is_variable = |entry: &Lineage| entry.own().tag() == c::DW_TAG_variable;
        if let Some(unit) = unit {
            let suffix = format!("::{name}");
            let mut visible: Vec<_> = (self.units.named_in(unit, unqualified(name)))
                .filter(is_variable)
                .filter_map(|entry| Some((entry.qualified_name()?, entry)))
                .filter(|(full, _)| full == name || full.ends_with(&suffix))
                .collect();
            // As in the source, the innermost of the namespaces around the function comes first.
            let user = self.function_at(near).map(|function| function.name).unwrap_or_default();
            visible.sort_by_key(|(full, entry)| {
                let scope = &full[..full.len() - name.len()];
                let is_declaration = entry.own().flag(c::DW_AT_declaration);
                (!user.starts_with(scope), std::cmp::Reverse(scope.len()), is_declaration)
            });
            if let Some(global) = visible.first().and_then(|(_, entry)| self.placed(entry)) {
                return Some(global);
            }
        }
        // A declaration will do if the symbol table has the address, and is found much sooner.
        let is_placed = |entry: &Lineage| is_variable(entry) && self.placed(entry).is_some();
        self.placed(&self.units.die(self.units.find_named(name, None, is_placed)?)?.lineage())
    }

    /// An enumerator that the unit with the code at `near` knows, as a constant of its enum.
    pub fn enumerator(&self, name: &str, near: FileAddress) -> Option<Global> {
        let unit = self.units.containing(near)?;
        let steps = unit.root(&self.units)?.walk();
        let enums = steps.filter(|step| step.tag() == c::DW_TAG_enumeration_type);
        enums.filter_map(|step| Die::read(&self.units, unit, step.offset)).find_map(|declared| {
            let is_named = |child: &Die| child.text(c::DW_AT_name).is_some_and(|own| own == name);
            let value = declared.children().find(is_named)?.constant(c::DW_AT_const_value)?;
            let location = Location::Whole(Storage::Value(Expr::Const(value as u64)));
            Some(Global { ty: declared.id().into(), location })
        })
    }

    /// `None` for a declaration of something that the symbol tables do not place.
    fn placed(&self, variable: &Lineage) -> Option<Global> {
        let in_memory = |address| Location::Whole(Storage::Memory(address));
        let symbol = variable.linkage_name().or_else(|| variable.text(c::DW_AT_name))?;
        let is_external = variable.flag(c::DW_AT_external);
        // The loader may bind the name to another object's variable, or to the program's copy.
        let mut imports = self.elf.imports().iter().filter(|_| is_external);
        let import = imports.find(|i| i.kind == ImportKind::GlobalData && i.name == *symbol);
        let location = match (import, self.locate(variable, None)) {
            (Some(import), _) => in_memory(Expr::Address(import.slot).load(8)),
            (None, Ok(location)) => location,
            (None, Err(_)) if is_external => {
                let mut symbols = self.elf.symbols_named(&symbol);
                match symbols.find(|symbol| symbol.global && symbol.kind == SymbolKind::Data) {
                    Some(symbol) => in_memory(Expr::Address(symbol.address)),
                    None if variable.own().flag(c::DW_AT_declaration) => return None,
                    None => Location::Unavailable(self.locate(variable, None).err()?.into()),
                }
            }
            (None, Err(reason)) => Location::Unavailable(reason.into()),
        };
        Some(Global { ty: variable.type_id(), location })
    }
}

fn inner_block<'a>(scope: &Die<'a>, address: FileAddress) -> Option<Die<'a>> {
    let mut blocks = scope.children().filter(|child| child.tag() == c::DW_TAG_lexical_block);
    blocks.find(|block| block.ranges().iter().any(|range| range.contains(&address)))
}

/// A scope's own variables, and those that only its abstract origin lists: the static ones, the
/// constant ones and the ones that are gone.
fn locals<'a>(scope: &Lineage<'a>) -> Vec<Lineage<'a>> {
    let mut seen = FxHashSet::default();
    let children = scope.iter().flat_map(Die::children);
    let variables = children.filter(|child| child.tag() == c::DW_TAG_variable).map(Die::lineage);
    variables
        .filter(|entry| !entry.flag(c::DW_AT_declaration) && seen.insert(entry.root().id()))
        .collect()
}
