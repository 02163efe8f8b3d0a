//! Describes what a probe resolves to, for `list`, `explain`, `lines` and `vars`.

use std::sync::Arc;

use callscope_dwarf::Language;
use callscope_elf::{Elf, SymbolKind};
use callscope_model::{Place, Refusal, Source, Target};
use callscope_values::{Options, library_signature};

use super::Resolver;
use super::gather::{Gathered, Origin};
use super::object::Object;
use super::selector::Callee;
use super::targets::Builder;
use super::{markers, merged};
use crate::capture::{Scope, Variable, var_rows};
use crate::name::parameter_list;
use crate::source::Spot;
use crate::{Request, Row, Spec, VarKind, VarRow};

/// One probe, resolved as a trace would.
pub struct Inspection {
    /// The objects in which it has targets or refusals.
    pub objects: Vec<Inspected>,
    /// Set if it has no target anywhere.
    pub unmatched: Option<Refusal>,
}

/// What a probe gives in one object.
pub struct Inspected {
    object: Object,
    origins: Vec<Origin>,
    /// The program, if it imports a matching function from this library.
    importer: Option<Arc<Elf>>,
    /// The places that it would have.
    pub targets: Vec<Target>,
    /// The places that it would not have, and warnings about the others.
    pub refusals: Vec<Refusal>,
}

impl Inspection {
    /// The first of `files` is the program.
    pub fn new(spec: &Spec, files: &[Arc<Elf>]) -> Inspection {
        let probes = vec![spec.clone()];
        let mut resolver =
            Resolver::new(Request { probes, vector_registers: true, ..Request::default() });
        let mut objects = Vec::new();
        for (index, elf) in files.iter().enumerate() {
            let object = Object::new(elf, index == 0);
            let Gathered { mut placed, refusals } = resolver.gather(&object);
            placed.retain(|(_, origin)| !matches!(origin, Origin::Other));
            if !placed.is_empty() || !refusals.is_empty() {
                let (targets, origins) = placed.into_iter().unzip();
                let importer = (index > 0).then(|| Arc::clone(&files[0]));
                objects.push(Inspected { object, origins, importer, targets, refusals });
            }
        }
        Inspection { objects, unmatched: resolver.unmatched().pop() }
    }

    /// The variables at each of the probe's places that has debug info.
    pub fn variables(&self, spec: &Spec) -> Result<Vec<(Row, Vec<VarRow>)>, Refusal> {
        let at_return = spec.reads_at_return();
        let mut places = Vec::new();
        for inspected in &self.objects {
            let builder = inspected.builder();
            for (row, origin) in inspected.rows(false).into_iter().zip(&inspected.origins) {
                let scope = origin.scope(&builder).filter(|scope| scope.types().is_some());
                places.extend(scope.map(|scope| (row, var_rows(&scope, at_return))));
            }
        }
        if places.is_empty() { Err(self.why_undescribed(spec)) } else { Ok(places) }
    }

    fn why_undescribed(&self, spec: &Spec) -> Refusal {
        let placed = || self.objects.iter().find(|inspected| !inspected.targets.is_empty());
        let lacking = || placed().map(|inspected| inspected.object.no_debug_info(spec.subject()));
        self.unmatched.clone().or_else(lacking).expect("a spec has a target or is unmatched")
    }
}

impl Origin {
    fn scope<'a>(&self, builder: &Builder<'a>) -> Option<impl Scope + use<'a>> {
        match self {
            Origin::Call(callee) => Some(builder.call(callee).1),
            Origin::Spot(spot) => Some(builder.spot(spot).1),
            Origin::Marker(marker) => Some(markers::hit(builder, marker, &Options::default()).1),
            Origin::Other => None,
        }
    }
}

impl Inspected {
    /// The object.
    pub fn elf(&self) -> &Arc<Elf> {
        &self.object.elf
    }

    /// The contents of a source file of the object, if they can be found.
    pub fn source_text(&self, file: &str) -> Option<String> {
        self.object.dwarf()?.source_text(file)
    }

    fn builder(&self) -> Builder<'_> {
        Builder::new(&self.object, Options::default())
    }

    /// One row for each target. Finding the notes can be slow.
    pub fn rows(&self, with_notes: bool) -> Vec<Row> {
        let builder = self.builder();
        let row = |(target, origin): (&Target, &Origin)| {
            let function = &target.function;
            let mut row = Row {
                function: function.name.to_string(),
                object: function.object.to_string(),
                file: function.file.clone(),
                line: function.line,
                ..Row::default()
            };
            match origin {
                Origin::Call(callee) => describe_call(&mut row, &builder, callee),
                Origin::Spot(spot) => describe_spot(&mut row, &builder, spot, target),
                Origin::Marker(marker) => {
                    row.address = Some(marker.address);
                    row.signature = Some(markers::signature(marker));
                    if let Place::Marker { file, line, .. } = &target.place {
                        row.file = file.clone();
                        row.line = *line;
                    }
                }
                Origin::Other => {}
            }
            if with_notes {
                row.notes.extend(self.notes(target, origin, &row));
            }
            row
        };
        self.targets.iter().zip(&self.origins).map(row).collect()
    }

    fn notes(&self, target: &Target, origin: &Origin, row: &Row) -> Vec<String> {
        let mut notes = Vec::new();
        if let Origin::Call(callee) = origin {
            notes.extend(self.provenance(callee));
            let is_namesake = |other: &&Target| {
                matches!(other.place, Place::Call(_))
                    && other.function.name == target.function.name
                    && other.function.file != target.function.file
            };
            let others = self.targets.iter().filter(is_namesake).count();
            if others > 0
                && let Some(file) = row.file.as_ref().and_then(|file| file.rsplit('/').next())
            {
                let count = others + 1;
                let name = &callee.name;
                notes.push(format!(
                    "This is one of {count} functions named {name}. All are probed, and \
                     {name}@{file} chooses this one."
                ));
            }
        }
        if row.signature.is_none() && row.file.is_none() {
            let Refusal { message, remedy, .. } = self.object.no_debug_info(&row.function);
            notes.push(format!("No values are shown, because {message}: {remedy}."));
        }
        let exit = &target.function.exit;
        for field in target.capture.args.iter().chain(&exit.args).chain(&exit.value) {
            if let Source::Unavailable(why) = &field.source {
                let name = if field.name.is_empty() { "The result" } else { &field.name };
                notes.push(format!("{name} is unavailable here: {why}."));
            }
        }
        notes
    }

    /// What the compiler or the linker did to the function.
    fn provenance(&self, callee: &Callee) -> Vec<String> {
        let Some(symbol) = &callee.symbol else { return Vec::new() };
        let name = &callee.name;
        let own = symbol.name.as_str();
        let is_imported =
            |user: &&Arc<Elf>| user.imports().iter().any(|import| import.name == symbol.name);
        let importer = self.importer.as_ref().filter(is_imported);
        let imported =
            importer.map(|user| format!("{} imports it from {}.", user.name(), self.object.name()));
        let made = if symbol.kind == SymbolKind::Ifunc {
            Some(format!("{name} is an IFUNC: this is one of the functions that it chooses from."))
        } else if callee.head().is_some() {
            Some(format!(
                "{own} is a clone with the later part of {name}: it is a call only where \
                 the first part is inlined."
            ))
        } else {
            let is_clone = own.contains('.')
                && self.object.subprogram(callee.entry).is_some_and(|it| it.is_clone_or_rewritten);
            is_clone.then(|| {
                format!("{own} is a clone of {name}, whose parameters the compiler has changed.")
            })
        };
        imported.into_iter().chain(made).collect()
    }
}

fn describe_call(row: &mut Row, builder: &Builder<'_>, callee: &Callee) {
    let subprogram = merged::subprogram(builder.object, callee);
    let symbol = callee.symbol_name();
    row.address = Some(callee.entry);
    if builder.has_known_prototype(callee, subprogram.as_ref()) {
        row.signature = library_signature(symbol);
    }
    if row.signature.is_none() {
        row.signature = match &subprogram {
            Some(subprogram) if subprogram.typed => Some(builder.conventions.signature(subprogram)),
            _ => parameter_list(symbol, &callee.name).map(|list| callee.name.clone() + &list),
        };
    }
}

fn describe_spot(row: &mut Row, builder: &Builder<'_>, spot: &Spot, target: &Target) {
    row.address = Some(spot.address());
    row.inlined = spot.is_inlined();
    let Some(point) = spot.point() else { return };
    let body = &point.body;
    if !matches!(spot, Spot::InlinedCall(_)) {
        (row.file, row.line) = (point.file.clone(), point.line);
    }
    if !body.inlined {
        row.signature = body.function.typed.then(|| builder.conventions.signature(&body.function));
        return;
    }
    let site = body.call_file.as_ref().zip(body.call_line);
    let site = site.map(|(file, line)| format!(" at {file}:{line}")).unwrap_or_default();
    row.notes.push(format!("It is inlined into {}{site}.", body.function.name));
    if !matches!(body.function.language, Language::C | Language::Cpp) {
        return;
    }
    let (_, scope) = builder.spot(spot);
    let is_parameter = |variable: &&Variable| variable.kind == VarKind::Parameter;
    let parameters: Vec<_> =
        scope.variables().iter().filter(is_parameter).map(|it| (&*it.name, it.ty)).collect();
    let result = builder.object.dwarf().map(|dwarf| dwarf.result_of(body));
    row.signature = scope.types().zip(result).map(|(types, result)| {
        callscope_values::signature(types, &target.function.name, &parameters, result, false)
    });
}
