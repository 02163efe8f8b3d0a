//! Library calls: seen where they are made, or in the callee if they go through a pointer.

use callscope_arch::Registers;
use callscope_code::module::{Access, Use};
use callscope_elf::{Import, ImportKind, SymbolKind};
use callscope_model::{Expr, FileAddress, Place, Role, Target};
use rustc_hash::FxHashMap;

use crate::analysis::Analysis;
use crate::claim::{Claim, Draft};
use crate::process::{Location, Process};

/// What the C runtime's start-up and shut-down code calls.
const RUNTIME_IMPORTS: [&str; 5] = [
    "__libc_start_main",
    "__cxa_finalize",
    "__gmon_start__",
    "_ITM_registerTMCloneTable",
    "_ITM_deregisterTMCloneTable",
];

/// The calls that one object makes to one symbol.
pub(crate) struct LibraryCall<'a> {
    pub object: usize,
    pub target: &'a Target,
    pub definitions: Vec<Location>,
    /// The PLT stubs, and the calls and jumps that use the GOT themselves.
    uses: Vec<Use>,
    is_address_taken: bool,
}

/// What one object must do for one library call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Duty {
    /// Its function is named after the library that defines it.
    target: Target,
    uses: Vec<Use>,
    entries: Vec<FileAddress>,
}

/// The library calls of a process, less those whose callee is probed in its own right.
pub(crate) fn library_calls<'a>(process: &Process<'a>) -> Vec<LibraryCall<'a>> {
    let mut calls = Vec::new();
    for (object, (analysis, targets)) in process.objects.iter().enumerate() {
        let imports = std::cell::LazyCell::new(|| imports_by_name(analysis));
        for target in *targets {
            let Place::Import { symbol } = &target.place else { continue };
            if RUNTIME_IMPORTS.contains(&&**symbol) {
                continue;
            }
            let imports = imports.get(&**symbol).map_or(&[][..], Vec::as_slice);
            let mut definitions = process.definitions(symbol);
            let mut slots: Vec<FileAddress> = imports.iter().map(|import| import.slot).collect();
            for (slot, address) in own_ifuncs(analysis, symbol) {
                slots.push(slot);
                definitions.extend(process.implementations(Location { object, address }));
            }
            let uses = slots.into_iter().flat_map(|slot| analysis.uses_of(slot));
            let uses: Vec<Use> = uses.filter(|it| it.access.is_transfer()).collect();
            let is_address_taken = imports.iter().any(|import| is_address_taken(analysis, import));
            let is_used = is_address_taken || !uses.is_empty();
            if is_used && !definitions.iter().any(|it| process.is_probed(it)) {
                calls.push(LibraryCall { object, target, definitions, uses, is_address_taken });
            }
        }
    }
    calls
}

fn imports_by_name(analysis: &Analysis) -> FxHashMap<&str, Vec<&Import>> {
    let mut by_name: FxHashMap<&str, Vec<&Import>> = FxHashMap::default();
    for import in analysis.elf.imports() {
        by_name.entry(&import.name).or_default().push(import);
    }
    by_name
}

/// The slots through which an object calls its own IFUNC of this name, each with the resolver.
fn own_ifuncs(analysis: &Analysis, name: &str) -> Vec<(FileAddress, FileAddress)> {
    let resolvers = analysis.elf.symbols_named(name).filter(|it| it.kind == SymbolKind::Ifunc);
    let slots =
        |resolver: FileAddress| analysis.elf.irelative().iter().filter(move |it| it.1 == resolver);
    resolvers.flat_map(|resolver| slots(resolver.address)).copied().collect()
}

/// The definitions of the imported functions whose address an object takes.
pub(crate) fn address_taken_imports(
    process: &Process,
    object: usize,
) -> impl Iterator<Item = Location> {
    let analysis = process.analysis(object);
    let imports = analysis.elf.imports().iter();
    imports
        .filter(|import| import.is_function && is_address_taken(analysis, import))
        .flat_map(|import| process.definitions(&import.name))
}

/// The implementations of an object's own IFUNCs whose address it takes.
pub(crate) fn address_taken_ifuncs(
    process: &Process,
    object: usize,
) -> impl Iterator<Item = Location> {
    let analysis = process.analysis(object);
    let is_taken = |slot: FileAddress| {
        !analysis.is_in_got(slot) || analysis.uses_of(slot).any(|it| it.access == Access::Other)
    };
    let taken = analysis.elf.irelative().iter().filter(move |(slot, _)| is_taken(*slot));
    taken.flat_map(move |&(_, address)| process.implementations(Location { object, address }))
}

fn is_address_taken(analysis: &Analysis, import: &Import) -> bool {
    match import.kind {
        ImportKind::JumpSlot => false,
        ImportKind::GlobalData => {
            analysis.uses_of(import.slot).any(|it| it.access == Access::Other)
        }
        ImportKind::Absolute => true,
    }
}

/// The duties of each object.
pub(crate) fn duties(process: &Process, calls: Vec<LibraryCall>) -> Vec<Vec<Duty>> {
    let mut duties = vec![Vec::new(); process.objects.len()];
    for LibraryCall { object, target, definitions, uses, is_address_taken } in calls {
        let mut target = target.clone();
        if let Some(first) = definitions.first() {
            target.function.object = process.analysis(first.object).elf.name().clone();
        }
        let entered = if is_address_taken { &definitions[..] } else { &[] };
        for callee in entered.chunk_by(|a, b| a.object == b.object) {
            let entries = callee.iter().map(|it| it.address).collect();
            duties[callee[0].object].push(Duty {
                target: target.clone(),
                uses: Vec::new(),
                entries,
            });
        }
        duties[object].push(Duty { target, uses, entries: Vec::new() });
    }
    duties
}

impl Duty {
    pub fn claim(&self, analysis: &Analysis) -> Claim<'_> {
        let call_pushes = Registers::of(analysis.elf.architecture()).pushed_by_call != 0;
        let calls = self.uses.iter().map(|made| {
            let draft = Draft::of(&self.target, made.address, Role::LibraryCall);
            let as_callee = call_pushes && matches!(made.access, Access::Call { .. });
            let draft = Draft { at_boundary: true, as_callee, ..draft };
            draft.with_return_address(match made.access {
                Access::Call { next } => Expr::Address(next),
                _ => Expr::ReturnAddress,
            })
        });
        let entries = self.entries.iter().filter_map(|entry| {
            let address = analysis.module().past_landing_pad(*entry);
            let mut draft = Draft::of(&self.target, address, Role::LibraryEntry);
            let outline = analysis.outline_at(*entry).ok()?;
            draft.want.loops = outline.loops.iter().map(|back| back.address).collect();
            Some(draft.with_return_address(Expr::ReturnAddress))
        });
        Claim { function: Some(&self.target.function), drafts: Ok(calls.chain(entries).collect()) }
    }
}
