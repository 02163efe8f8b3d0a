//! Functions and sites by id, with what is worked out once for all their records.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use callscope_model::{
    Expr, Field, Function, FunctionId, MAX_ID, Piece, Plan, Read, ReadMap, Readings, Record, Role,
    Runtime, Shape, Site, SiteId, Source, Space, record,
};

use crate::RuntimeLane;
use crate::failure::Convention;
use crate::filter::{Filter, Verdict};
use crate::numbers::{Numbers, fixed_length};

pub(crate) struct KnownFunction {
    pub id: FunctionId,
    pub function: Arc<Function>,
    convention: OnceCell<Convention>,
    pub is_in_user_space: bool,
    pub shown: Verdict,
    pub trigger: Verdict,
    pub excluded: Verdict,
    pub hidden: Verdict,
    /// What is left to test of the trace's own conditions, at the end of a call.
    pub deferred_probe: Verdict,
    pub deferred_trigger: Verdict,
    /// Whether a call is shown depends on how it ends.
    pub needs_result: bool,
    /// Neither the filter nor a return condition singles out its calls.
    pub plain: bool,
}

impl KnownFunction {
    #[inline(always)]
    pub fn convention(&self) -> Convention {
        *self.convention.get_or_init(|| Convention::of(&self.function))
    }
}

/// Whether a site's records can take the short cut: those of ordinary calls on a user stack.
pub(crate) enum Usual {
    /// Of a function that is [`KnownFunction::plain`].
    Entry(Rc<KnownFunction>),
    Return,
    No,
}

pub(crate) struct KnownSite {
    pub usual: Usual,
    pub site: Site,
    /// Set if all its values are plain numbers: for a return, those of its function's `exit`.
    pub numbers: Option<Numbers>,
    /// It is a user site that reads the program's memory, and so costs more.
    pub reads_memory: bool,
    pub function: Option<Rc<KnownFunction>>,
    /// Some of its values are left out when they are null.
    pub has_optional_values: bool,
    /// Where the reads of its function's `exit` are in its records.
    pub exit_reads: ReadMap,
    /// Set if its reads are single words and then the return address, which no value needs. That
    /// is most entries, and without the last read their values are found with no search.
    before_return_address: Option<Plan>,
    /// Where its records have their lane and their key, if it is a runtime's.
    runtime: Option<(Runtime, [WordAt; 2])>,
}

/// Where the value of a `Word` read is in a payload.
#[derive(Clone, Copy)]
enum WordAt {
    /// This many words from the start. With `has_status`, the word before says if it faulted.
    FromStart { offset: usize, has_status: bool },
    /// This many words before the last.
    FromEnd { offset: usize, has_status: bool },
    /// Among reads of varying length, at this index.
    Search(usize),
}

impl WordAt {
    fn find(plan: &Plan, index: usize) -> WordAt {
        let Some(read @ Read::Word(_)) = plan.reads.get(index) else {
            return WordAt::Search(index);
        };
        let has_status = record::words_of(read).0 == 2;
        if let Some(before) = fixed_length(&plan.reads[..index]) {
            WordAt::FromStart { offset: before + usize::from(has_status), has_status }
        } else if let Some(offset) = fixed_length(&plan.reads[index + 1..]) {
            WordAt::FromEnd { offset, has_status }
        } else {
            WordAt::Search(index)
        }
    }

    /// `None` if the read faulted, or the record is malformed.
    #[inline]
    fn read(self, payload: Payload<'_>) -> Option<u64> {
        let words = payload.record.payload();
        let (at, has_status) = match self {
            WordAt::FromStart { offset, has_status } => (offset, has_status),
            WordAt::FromEnd { offset, has_status } => {
                (words.len().checked_sub(offset + 1)?, has_status)
            }
            WordAt::Search(index) => return payload.readings().word(index),
        };
        if has_status && *words.get(at.checked_sub(1)?)? != record::Status::Whole as u64 {
            return None;
        }
        words.get(at).copied()
    }
}

/// A record, and the site that gives it meaning.
#[derive(Clone, Copy)]
pub(crate) struct Payload<'a> {
    pub known: &'a Rc<KnownSite>,
    pub record: Record<'a>,
}

impl<'a> Payload<'a> {
    #[inline]
    pub fn site(self) -> &'a Site {
        &self.known.site
    }

    #[inline]
    pub fn function(self) -> Option<&'a Rc<KnownFunction>> {
        self.known.function.as_ref()
    }

    #[inline(always)]
    pub fn readings(self) -> Readings<'a> {
        let words = self.record.payload();
        match &self.known.before_return_address {
            Some(plan) => Readings::new(plan, words.get(..plan.reads.len()).unwrap_or_default()),
            None => Readings::new(&self.site().capture.plan, words),
        }
    }

    /// Zero if it is not known.
    #[inline(always)]
    pub fn return_address(self) -> u64 {
        if self.known.before_return_address.is_some() {
            // A read that faults leaves zero.
            return self.record.payload().last().copied().unwrap_or(0);
        }
        let read = self.site().layout.return_address;
        read.and_then(|read| self.readings().word(read)).unwrap_or(0)
    }

    /// Of a runtime's record: its lane, and what stands for its stack pointer.
    #[inline]
    pub fn runtime_place(self) -> Option<(RuntimeLane, u64)> {
        let (runtime, [lane, key]) = self.known.runtime?;
        Some((RuntimeLane { runtime, id: lane.read(self)? }, key.read(self)?))
    }
}

#[derive(Default)]
pub(crate) struct Definitions {
    functions: Table<Rc<KnownFunction>>,
    sites: Table<DefinedSite>,
}

/// Most of a large program's sites never write a record, so each is studied only at its first.
struct DefinedSite {
    site: Arc<Site>,
    known: OnceCell<Rc<KnownSite>>,
}

impl Definitions {
    pub fn add_function(&mut self, id: FunctionId, function: Arc<Function>, filter: &Filter) {
        let shown = match &filter.probes[..] {
            [] => Verdict::Always,
            probes => Verdict::of(probes, &function),
        };
        let trigger = Verdict::of(&filter.triggers, &function);
        let excluded = Verdict::of(&filter.excludes, &function);
        let hidden = Verdict::of(&filter.hidden, &function);
        let deferred_probe = Verdict::unless_matched(&filter.deferred_probes, &function);
        let deferred_trigger = Verdict::unless_matched(&filter.deferred_triggers, &function);
        let needs_result = filter.errors
            || function.exit.keep_if.is_some()
            || shown.needs_result()
            || deferred_probe.needs_result();
        let plain = !needs_result
            && matches!(hidden, Verdict::Never)
            && matches!(
                (&shown, &trigger, &excluded, &deferred_trigger),
                (Verdict::Always, Verdict::Never, Verdict::Never, Verdict::Always)
            );
        let known = KnownFunction {
            id,
            convention: OnceCell::new(),
            is_in_user_space: function.space == Space::User,
            function,
            shown,
            trigger,
            excluded,
            hidden,
            deferred_probe,
            deferred_trigger,
            needs_result,
            plain,
        };
        self.functions.insert(id.0, Rc::new(known));
    }

    pub fn add_site(&mut self, site: &Arc<Site>) {
        self.sites.insert(site.id.0, DefinedSite { site: site.clone(), known: OnceCell::new() });
    }

    #[cold]
    fn study(&self, site: &Site) -> Rc<KnownSite> {
        let function = site.function.and_then(|id| self.functions.get(id.0)).cloned();
        let exit_reads = function
            .as_ref()
            .map(|known| ReadMap::new(&known.function.exit.plan, &site.capture.plan))
            .unwrap_or_default();
        let before_return_address = before_return_address(site);
        let usual = match (&site.role, &function) {
            _ if site.space == Space::Kernel || site.layout.runtime.is_some() => Usual::No,
            (Role::Entry, Some(function)) if function.plain => Usual::Entry(function.clone()),
            (Role::Return, Some(_)) => Usual::Return,
            _ => Usual::No,
        };
        let plan = &site.capture.plan;
        let numbers = match (&usual, &function) {
            (Usual::Entry(_), _) => Numbers::of(&site.capture.args, None, plan, plan),
            (Usual::Return, Some(known)) => {
                let exit = &known.function.exit;
                Numbers::of(&exit.args, exit.value.as_ref(), &exit.plan, plan)
            }
            _ => None,
        };
        let runtime = site.layout.runtime.map(|frame| {
            let reads = [frame.lane, frame.key];
            (frame.runtime, reads.map(|read| WordAt::find(&site.capture.plan, read)))
        });
        let has_optional_values =
            site.capture.args.iter().any(|field| matches!(field.shape, Shape::Optional(_)));
        let reads_memory = site.space == Space::User && site.capture.plan.reads_memory();
        Rc::new(KnownSite {
            usual,
            site: site.clone(),
            numbers,
            reads_memory,
            function,
            has_optional_values,
            exit_reads,
            before_return_address,
            runtime,
        })
    }

    /// `None` if it is not known.
    pub fn function(&self, id: FunctionId) -> Option<&Function> {
        Some(&self.functions.get(id.0)?.function)
    }

    #[inline(always)]
    pub fn site(&self, id: SiteId) -> Option<&Rc<KnownSite>> {
        let DefinedSite { site, known } = self.sites.get(id.0)?;
        Some(known.get_or_init(|| self.study(site)))
    }

    /// `None` if the record's site is not known.
    #[inline(always)]
    pub fn payload<'a>(&'a self, record: Record<'a>) -> Option<Payload<'a>> {
        Some(Payload { known: self.site(record.site())?, record })
    }
}

fn before_return_address(site: &Site) -> Option<Plan> {
    let (last, others) = site.capture.plan.reads.split_last()?;
    let is_used = |field| reads_of(field).any(|read| read == others.len());
    let applies = site.role == Role::Entry
        && site.layout.return_address == Some(others.len())
        && matches!(last, Read::Word(_))
        && others.iter().all(|read| record::words_of(read) == (1, 0))
        && !site.capture.args.iter().any(is_used);
    // Only their sizes matter, and their expressions may be large.
    let one_word = Read::Word(Expr::Const(0));
    applies.then(|| Plan { reads: vec![one_word; others.len()], ..Plan::default() })
}

/// The indexes of the reads that hold a field's own bytes.
pub(crate) fn reads_of(field: &Field) -> impl Iterator<Item = usize> {
    let (whole, pieces) = match &field.source {
        Source::Whole(read) => (Some(*read), &[][..]),
        Source::Pieces(pieces) => (None, &pieces[..]),
        Source::Unavailable(_) => (None, &[][..]),
    };
    let of_piece =
        |piece: &Piece| if let Piece::Read { read, .. } = piece { Some(*read) } else { None };
    whole.into_iter().chain(pieces.iter().filter_map(of_piece))
}

struct Table<T>(Vec<Option<T>>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Table(Vec::new())
    }
}

impl<T> Table<T> {
    fn insert(&mut self, id: u32, entry: T) {
        if id < MAX_ID {
            let index = id as usize;
            self.0.resize_with(self.0.len().max(index + 1), || None);
            self.0[index] = Some(entry);
        }
    }

    #[inline]
    fn get(&self, id: u32) -> Option<&T> {
        self.0.get(id as usize)?.as_ref()
    }
}
