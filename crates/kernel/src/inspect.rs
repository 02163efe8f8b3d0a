//! The rows that `list`, `explain`, `lines` and `vars` print for the kernel.

use std::sync::Arc;

use callscope_model::{FileAddress, Place, Reason, Refusal};
use callscope_probe::capture::{Scope, var_rows};
use callscope_probe::{LineRow, Position, Provider, Row, Spec, VarRow, source};

use crate::event::Catalogue;
use crate::image::{Image, Origin};
use crate::missing::not_loaded;
use crate::places::{Kind, Match, Search};
use crate::probed::{Probed, Typing};
use crate::{Error, Kernel, awaited, captures};

impl Kernel {
    /// A row for each place that `spec` matches, or one with the reason why there is none.
    pub fn rows(&self, spec: &Spec) -> Vec<Row> {
        let rows = self.inspect(spec, |places| {
            let (mut rows, probed): (Vec<_>, Vec<_>) = places.into_iter().unzip();
            let fault = captures::check(spec, &Vec::from_iter(&probed)).err();
            for (row, probed) in rows.iter_mut().zip(&probed).filter(|_| spec.reads_values()) {
                let condition = probed.compile(&[spec], &[]).1.pop().map(|(_, refusal)| refusal);
                row.refusal = row.refusal.take().or(fault.clone()).or(condition);
            }
            Ok(rows)
        });
        rows.unwrap_or_else(|refusal| vec![self.with_hint(spec, refusal).into()])
    }

    /// The variables at each place that `spec` matches.
    pub fn variables(&self, spec: &Spec) -> Result<Vec<(Row, Vec<VarRow>)>, Refusal> {
        self.inspect(spec, |places| {
            let untyped = places.iter().all(|(_, probed)| probed.scope.types().is_none());
            if let Some((row, probed)) = places.first().filter(|_| untyped) {
                let missing = probed.image.and_then(|image| image.debug().err());
                let error = missing.unwrap_or_else(|| {
                    let message = format!("the debug info does not describe {}", row.function);
                    Error::new(Reason::NoDebugInfo, message, "read registers, such as %di")
                });
                return Err(error.about(&row.function, &row.object));
            }
            let at_return = spec.position == Position::Return;
            Ok(places.into_iter().map(|(row, p)| (row, var_rows(&p.scope, at_return))).collect())
        })
        .map_err(|refusal| self.with_hint(spec, refusal))
    }

    /// The lines of the functions that `spec` names.
    pub fn lines(&self, spec: &Spec) -> Result<Vec<LineRow>, Refusal> {
        self.line_rows(&spec.every_line()).map_err(|refusal| self.with_hint(spec, refusal))
    }

    fn line_rows(&self, spec: &Spec) -> Result<Vec<LineRow>, Refusal> {
        let images = self.images_for(spec)?;
        let copies = Search::new(&images, spec).line_copies()?;
        let Some(first) = copies.first() else { return Err(self.missing(&images, spec)) };
        let hit = |copy| Probed::new(self, copy, Typing::DwarfFirst).target;
        let hits: Vec<_> = copies.iter().map(hit).collect();
        let hits = hits.iter().zip(copies.iter().map(|copy| copy.objection.is_none()));
        Ok(source::line_rows(hits, |file| {
            first.found.image.debug().ok()?.dwarf().source_text(file)
        }))
    }

    /// Whoever names neither the kernel nor a file may have meant a program.
    fn with_hint(&self, spec: &Spec, mut refusal: Refusal) -> Refusal {
        let is_file = self.images().is_ok_and(|images| images[0].origin.file().is_some());
        let is_final =
            matches!(refusal.reason, Reason::NotFound | Reason::Permission | Reason::Unsupported);
        if spec.provider == Provider::User && is_final && !is_file {
            refusal.remedy +=
                " (to look in a program and not in the kernel, add -x FILE or -p PID)";
        }
        refusal
    }

    /// Hands `then` a row and a place for each match of `spec`.
    fn inspect<T>(
        &self,
        spec: &Spec,
        then: impl FnOnce(Vec<(Row, Probed<'_>)>) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        if matches!(spec.provider, Provider::Syscall | Provider::Tracepoint) {
            return then(self.event_rows(spec)?);
        }
        let images = self.images_for(spec)?;
        let matches = self.matches_in(&images, spec)?;
        // Only DWARF has the files and lines, which are worth a short wait here.
        let typing = match Typing::for_functions(matches.len()) {
            Typing::BtfFirst => Typing::DwarfFirst,
            typing => typing,
        };
        let describe = |place| {
            let probed = Probed::new(self, place, typing);
            (row(place, &probed), probed)
        };
        then(matches.iter().map(describe).collect())
    }

    fn event_rows(&self, spec: &Spec) -> Result<Vec<(Row, Probed<'_>)>, Refusal> {
        let refusal = |error: Error| error.about(spec.subject(), Catalogue::object(spec.provider));
        let catalogue = Catalogue::read(self, spec.provider).map_err(refusal)?;
        let describe = |name| {
            let event = catalogue.event(name).map_err(refusal)?;
            let row = Row {
                function: event.name(),
                object: event.object().to_owned(),
                signature: Some(event.signature()),
                notes: vec![
                    "The kernel offers this event itself, so no code is patched.".to_owned(),
                ],
                ..Row::default()
            };
            Ok((row, Probed::event(self, &*event, true)))
        };
        let rows: Vec<_> =
            catalogue.matching(spec).map(describe).collect::<Result<_, Refusal>>()?;
        if rows.is_empty() { Err(catalogue.missing(spec)) } else { Ok(rows) }
    }

    /// The loaded images, and also the file of a module that is not loaded if only that can match.
    fn images_for(&self, spec: &Spec) -> Result<Vec<Arc<Image>>, Refusal> {
        let mut images = self.images_or_refusal(spec)?.to_vec();
        if let Some(path) = awaited::file_of(spec) {
            let about = |error: Error| error.about(spec.subject(), &path.to_string_lossy());
            let module = awaited::build::read(path, 0, &images[0]).map_err(about)?;
            return Ok(vec![images[0].clone(), module]);
        }
        if Search::new(&images, spec).functions().is_ok_and(|functions| functions.is_empty()) {
            images.extend(self.unloaded_home(spec));
        }
        Ok(images)
    }
}

fn row(place: &Match<'_>, probed: &Probed<'_>) -> Row {
    let image = place.found.image;
    let function = &probed.target.function;
    let (address, file, line) = match &probed.target.place {
        Place::Point { address, file, line, .. } => (address.0, file.clone(), *line),
        _ => (place.found.address(), function.file.clone(), function.line),
    };
    let is_loaded = !matches!(image.origin, Origin::Installed(_));
    let has_address = is_loaded && image.origin.build().is_none();
    let absent = || not_loaded(place.name(), &image.name).about(place.name(), &image.name);
    Row {
        function: function.name.to_string(),
        object: image.name.to_string(),
        signature: probed.signature(),
        file,
        line,
        inlined: matches!(place.kind, Kind::Inlined(_)),
        address: has_address.then_some(FileAddress(address)),
        notes: notes(place, probed, address),
        refusal: place.refusal().or_else(|| (!is_loaded).then(absent)),
    }
}

fn notes(place: &Match<'_>, probed: &Probed<'_>, address: u64) -> Vec<String> {
    let found = place.found;
    let name = place.name();
    let at = found.place(address);
    match place.kind {
        _ if place.objection.is_some() => return Vec::new(),
        Kind::Inlined(_) => {
            return vec![format!(
                "{name} is inlined into {}: a kprobe at {at} shows the call as a hit.",
                found.name()
            )];
        }
        Kind::Line(_) | Kind::Instruction(_) => return vec![format!("A kprobe goes at {at}.")],
        Kind::Call => {}
    }
    let mut notes =
        vec!["A kprobe goes at the entry, and a return probe sees the result.".to_owned()];
    if let Ok(Some(objection)) = found.objection(false) {
        notes.push(format!("Globs and bare triggers leave it out: {}.", objection.message));
    }
    let namesakes = found.image.symbols.named(&found.code.name).count();
    if namesakes > 1 {
        notes.push(format!(
            "This is one of {namesakes} static functions named {name}. All are probed unless \
             {name}@FILE chooses one."
        ));
    }
    if found.code.is_clone() {
        notes.push(format!(
            "The compiler made this copy, the clone {}, which need not take the source's parameters.",
            found.code.name
        ));
    }
    if found.head().is_some() {
        notes.push(format!("It is reported only for callers that inlined the start of {name}."));
    }
    if probed.scope.types().is_none() {
        let remedy =
            (place.found.image.debug().err()).map(|missing| format!(": {}", missing.remedy));
        notes.push(format!(
            "BTF does not describe it, so no values are shown{}.",
            remedy.unwrap_or_default()
        ));
    }
    notes
}
