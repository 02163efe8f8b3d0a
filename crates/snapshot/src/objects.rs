//! What the files of a process say about the places in its code.

use std::sync::{Arc, OnceLock};

use callscope_dwarf::{Cfi, Dwarf};
use callscope_elf::{DebugSearch, SymbolKind};
use callscope_lines::{Lines, Point};
use callscope_mapped::{Files, MappedObject};
use callscope_model::{Address, Bias, Field, FileAddress, Plan, StackFrame};
use callscope_names::source_name;
use callscope_sys::procfs::Mapping;
use callscope_values::Options;
use rustc_hash::FxHashMap;

/// One source function that an instruction is part of.
pub struct Described {
    /// All but its `pc`.
    pub place: StackFrame,
    pub inlined: bool,
    /// How to read each parameter there. `None` without debug info.
    pub parameters: Option<Vec<(Plan, Field)>>,
}

pub struct Object {
    mapped: MappedObject,
    pub cfi: Cfi,
    lines: OnceLock<Option<Lines>>,
}

pub struct Objects {
    files: Files,
    all: Vec<Object>,
    /// For each instruction, its innermost inlined call first.
    described: FxHashMap<Address, Arc<[Described]>>,
}

impl Objects {
    pub fn new(search: DebugSearch) -> Objects {
        Objects { files: Files::new(search), all: Vec::new(), described: FxHashMap::default() }
    }

    /// Takes the objects that are mapped now. One that cannot be read leaves its frames unnamed.
    pub fn update(&mut self, tid: u32, mappings: &[Mapping]) {
        let known: Vec<_> = self.all.iter().map(|object| object.mapped.clone()).collect();
        let now = self.files.objects_in(tid, mappings, &known, &mut Vec::new());
        if known.iter().any(|old| !now.iter().any(|new| new.is(old))) {
            self.described.clear();
            self.all.clear();
        }
        for mapped in now {
            if !self.all.iter().any(|object| object.mapped.is(&mapped)) {
                self.all.push(Object {
                    cfi: Cfi::new(&mapped.elf),
                    mapped,
                    lines: OnceLock::new(),
                });
            }
        }
    }

    pub fn at(&self, address: Address) -> Option<&Object> {
        self.all.iter().find(|object| object.mapped.range().contains(&address.0))
    }

    /// What [`Objects::describe`] has said of an instruction, which takes no time.
    pub fn recall(&self, code: Address) -> &[Described] {
        self.described.get(&code).map_or(&[], |described| described)
    }

    /// Never empty.
    pub fn describe(&mut self, code: Address) -> Arc<[Described]> {
        if let Some(known) = self.described.get(&code) {
            return known.clone();
        }
        let described: Arc<[Described]> = match self.at(code) {
            Some(object) => object.describe(object.bias().to_file(code)).into(),
            None => [Described { place: StackFrame::default(), inlined: false, parameters: None }]
                .into(),
        };
        self.described.insert(code, described.clone());
        described
    }

    /// The function that holds an address, and the offset into it.
    pub fn function_name(&self, address: Address) -> Option<(String, u64)> {
        let object = self.at(address)?;
        object.function_name(object.bias().to_file(address))
    }

    /// The variable that holds an address, as `name` or `name+0x28`.
    pub fn variable_name(&self, address: Address) -> Option<String> {
        let object = self.at(address)?;
        let address = object.bias().to_file(address);
        let mut variables =
            object.mapped.elf.symbols().iter().filter(|it| it.kind == SymbolKind::Data);
        let symbol = variables.find(|it| (it.address..it.address + it.size).contains(&address))?;
        let name = source_name(symbol.name.as_str());
        Some(match address - symbol.address {
            0 => name,
            offset => format!("{name}+{offset:#x}"),
        })
    }
}

impl Object {
    pub fn bias(&self) -> Bias {
        Bias(self.mapped.bias)
    }

    fn function_name(&self, address: FileAddress) -> Option<(String, u64)> {
        let elf = &self.mapped.elf;
        let code = elf.function_at(address)?;
        let symbol = elf.symbols().get(code.symbol?)?;
        Some((source_name(symbol.name.as_str()), address - code.range.start))
    }

    /// Damaged debug info is as good as none.
    fn lines(&self) -> Option<&Lines> {
        let elf = &self.mapped.elf;
        let load = || {
            let dwarf = Dwarf::load(elf).ok()??;
            Some(Lines::new(dwarf, callscope_sites::processor(elf.architecture())))
        };
        self.lines.get_or_init(load).as_ref()
    }

    fn describe(&self, address: FileAddress) -> Vec<Described> {
        let mut place = StackFrame {
            object: Some(self.mapped.elf.name().clone()),
            function: self.function_name(address).map(|(name, _)| name.into()),
            ..StackFrame::default()
        };
        let Some((lines, mut point)) =
            self.lines().and_then(|lines| Some((lines, lines.point_at(address)?)))
        else {
            return vec![Described { place, inlined: false, parameters: None }];
        };
        let mut described = Vec::new();
        let bodies = lines.dwarf().bodies(&point.body.function);
        for body in bodies.into_iter().rev().filter(|body| body.contains(address)) {
            point.body = body.clone();
            if !body.name.is_empty() {
                place.function = Some(body.name.as_str().into());
            }
            place.file = point.file.clone();
            place.line = point.line;
            let parameters = body.function.typed.then(|| parameters_at(lines, &point));
            described.push(Described { place: place.clone(), inlined: body.inlined, parameters });
            point.file = body.call_file.clone();
            point.line = body.call_line;
        }
        described
    }
}

fn parameters_at(lines: &Lines, point: &Point) -> Vec<(Plan, Field)> {
    let dwarf = lines.dwarf();
    let options = Options { vector_registers: false, ..Options::default() };
    let mut parameters = Vec::new();
    for variable in dwarf.variables(&point.position()).iter().filter(|it| it.is_parameter) {
        let mut plan = Plan::default();
        let location = lines.location(variable, point);
        let field = callscope_values::field(
            &mut plan,
            dwarf,
            &variable.name,
            variable.ty,
            &location,
            &options,
        );
        parameters.push((plan, field));
    }
    parameters
}
