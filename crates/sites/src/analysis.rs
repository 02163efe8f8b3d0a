//! What is known about one file's code. It holds for every process, and grows as it is asked for.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use callscope_code::module::{Access, Mention, Module, Obstacle, Outline, Use};
use callscope_elf::{Elf, SymbolKind};
use callscope_model::{Call, Expr, FileAddress, Place, Reg, Target};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::callees::ifunc_implementations;
use crate::describe;
use crate::machine::AnyModule;

type Outlined = Result<Arc<Outline>, Obstacle>;

pub(crate) struct Analysis {
    pub elf: Arc<Elf>,
    module: OnceLock<AnyModule>,
    /// By entry.
    outlines: Mutex<FxHashMap<FileAddress, Outlined>>,
    slot_mentions: OnceLock<Vec<Mention>>,
    address_taken: OnceLock<Vec<FileAddress>>,
    ifunc_choices: OnceLock<Vec<FileAddress>>,
    errno: OnceLock<Option<Expr>>,
}

impl Analysis {
    pub fn new(elf: &Arc<Elf>) -> Analysis {
        Analysis {
            elf: elf.clone(),
            module: OnceLock::new(),
            outlines: Mutex::default(),
            slot_mentions: OnceLock::new(),
            address_taken: OnceLock::new(),
            ifunc_choices: OnceLock::new(),
            errno: OnceLock::new(),
        }
    }

    pub fn module(&self) -> &dyn Module {
        self.machine().module()
    }

    pub fn machine(&self) -> &AnyModule {
        self.module.get_or_init(|| describe::module(&self.elf))
    }

    /// Decodes every function, and finds the references between them.
    pub fn prepare_all(&self) {
        let module = self.module();
        let functions = self.elf.functions();
        let taken = AtomicUsize::new(0);
        // One worker is left for the resolver, much of whose work is on one thread.
        let workers = rayon::current_num_threads().saturating_sub(1).max(1);
        (0..workers).into_par_iter().for_each(|_| {
            while let Some(function) = functions.get(taken.fetch_add(1, Relaxed)) {
                module.prepare_function(function.range.start);
            }
        });
        module.prepare();
    }

    /// Analyses the functions of many targets at once.
    pub fn prepare(&self, targets: &[Target]) {
        let calls = Vec::from_iter(calls(targets));
        calls.par_iter().for_each(|(_, call)| drop(self.outline_of(call)));
    }

    pub fn outline_of(&self, call: &Call) -> Outlined {
        self.known(call.entry).unwrap_or_else(|| {
            let others: Vec<FileAddress> = call.ranges.iter().map(|range| range.start).collect();
            self.learn(call.entry, &others)
        })
    }

    pub fn outline_at(&self, entry: FileAddress) -> Outlined {
        self.known(entry).unwrap_or_else(|| self.learn(entry, &[]))
    }

    fn known(&self, entry: FileAddress) -> Option<Outlined> {
        self.outlines.lock().unwrap_or_else(PoisonError::into_inner).get(&entry).cloned()
    }

    fn learn(&self, entry: FileAddress, others: &[FileAddress]) -> Outlined {
        let outline = self.module().outline(entry, others).map(Arc::new);
        self.outlines.lock().unwrap_or_else(PoisonError::into_inner).insert(entry, outline.clone());
        outline
    }

    /// The instructions that use a slot which the loader fills.
    pub fn uses_of(&self, slot: FileAddress) -> impl Iterator<Item = Use> {
        let all = self.slot_mentions.get_or_init(|| {
            let imported = self.elf.imports().iter().map(|import| import.slot);
            let resolved = self.elf.irelative().iter().map(|(slot, _)| *slot);
            let mut slots: Vec<FileAddress> = imported.chain(resolved).collect();
            slots.sort_unstable();
            self.module().mentions_of(&slots)
        });
        let rest = all[all.partition_point(|it| it.to < slot)..].iter();
        let uses =
            rest.take_while(move |it| it.to == slot).filter_map(|it| self.module().confirm(it));
        uses.map(|mut found| {
            // A stub of a retpoline PLT loads its slot, and jumps there by way of the retpoline.
            let mut stubs = self.elf.sections().iter().filter(|section| section.is_plt());
            if found.access == Access::Other && stubs.any(|it| it.range().contains(&found.address))
            {
                found.access = Access::Jump;
            }
            found
        })
    }

    /// Only a loader or a static program sets up its first thread.
    pub fn thread_pointer_changes(&self) -> Vec<(FileAddress, Reg)> {
        let processor = crate::processor(self.elf.architecture());
        let mut found = Vec::new();
        if self.elf.needed().next().is_none() {
            for code in self.elf.code_ranges() {
                let bytes = self.elf.bytes_at(code.start, code.end - code.start);
                found.extend(
                    processor.thread_pointer_changes(bytes.unwrap_or_default(), code.start),
                );
            }
        }
        found
    }

    pub fn address_taken_functions(&self) -> &[FileAddress] {
        self.address_taken.get_or_init(|| self.module().address_taken_functions())
    }

    /// All that its IFUNC resolvers can return. Sorted.
    pub fn ifunc_choices(&self) -> &[FileAddress] {
        self.ifunc_choices.get_or_init(|| {
            let named = self.elf.symbols().iter().filter(|symbol| symbol.kind == SymbolKind::Ifunc);
            let unnamed = self.elf.irelative().iter().map(|(_, resolver)| *resolver);
            let resolvers: FxHashSet<FileAddress> =
                named.map(|it| it.address).chain(unnamed).collect();
            let choices = resolvers.into_iter().flat_map(|it| ifunc_implementations(&self.elf, it));
            let mut choices: Vec<FileAddress> = choices.collect();
            choices.sort_unstable();
            choices
        })
    }

    /// The address of the running thread's `errno`, if this is the object that defines it.
    pub fn errno(&self) -> Option<&Expr> {
        self.errno.get_or_init(|| self.elf.errno(Expr::Address)).as_ref()
    }

    pub fn is_in_got(&self, address: FileAddress) -> bool {
        let mut tables = self.elf.sections().iter().filter(|it| it.name.starts_with(".got"));
        tables.any(|table| table.range().contains(&address))
    }

    /// The addresses of the ordinary functions of this name that other files can link to.
    pub fn global_functions<'a>(
        &'a self,
        name: &str,
    ) -> impl Iterator<Item = FileAddress> + use<'a> {
        let symbols = self.elf.symbols_named(name);
        symbols.filter(|it| it.global && it.kind == SymbolKind::Function).map(|it| it.address)
    }
}

/// The targets that follow calls.
pub(crate) fn calls(targets: &[Target]) -> impl Iterator<Item = (&Target, &Call)> {
    targets.iter().filter_map(|target| match &target.place {
        Place::Call(call) => Some((target, call)),
        _ => None,
    })
}
