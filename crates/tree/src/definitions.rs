//! Functions and sites by id, with all that can be worked out before their first record.

use std::rc::Rc;
use std::sync::Arc;

use callscope_model::{
    Field, Function, FunctionId, MAX_ID, Piece, Plan, Read, ReadMap, Readings, Role, Site, SiteId,
    Source, Space, record,
};

use crate::filter::{Filter, Verdict};

pub(crate) struct KnownFunction {
    pub id: FunctionId,
    pub function: Arc<Function>,
    pub shown: Verdict,
    pub trigger: Verdict,
    pub excluded: Verdict,
    /// Whether a call is shown depends on how it ends.
    pub needs_result: bool,
    /// Neither the filter nor a return condition singles out its calls.
    pub plain: bool,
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
    pub function: Option<Rc<KnownFunction>>,
    /// Where the reads of its function's `exit` are in its records.
    pub exit_reads: ReadMap,
    /// Set if its reads are single words and then the return address, which no value needs. That
    /// is most entries, and without the last read their values are found with no search.
    before_return_address: Option<Plan>,
}

/// The payload of a record, and the site that gives it meaning.
#[derive(Clone, Copy)]
pub(crate) struct Payload<'a> {
    pub known: &'a Rc<KnownSite>,
    pub words: &'a [u64],
}

impl<'a> Payload<'a> {
    #[inline]
    pub fn site(self) -> &'a Site {
        &self.known.site
    }

    #[inline]
    pub fn readings(self) -> Readings<'a> {
        match &self.known.before_return_address {
            Some(plan) => {
                Readings::new(plan, self.words.get(..plan.reads.len()).unwrap_or_default())
            }
            None => Readings::new(&self.site().capture.plan, self.words),
        }
    }

    /// Zero if it is not known.
    #[inline(always)]
    pub fn return_address(self) -> u64 {
        match self.known.before_return_address {
            // A read that faults leaves zero.
            Some(_) => self.words.last().copied(),
            None => self.word(self.site().layout.return_address),
        }
        .unwrap_or(0)
    }

    /// The value of one of the reads that the site's layout names.
    #[inline]
    pub fn word(self, read: Option<usize>) -> Option<u64> {
        read.and_then(|read| self.readings().word(read))
    }
}

#[derive(Default)]
pub(crate) struct Definitions {
    functions: Table<KnownFunction>,
    sites: Table<KnownSite>,
}

impl Definitions {
    pub fn add_function(&mut self, id: FunctionId, function: Arc<Function>, filter: &Filter) {
        let shown = match &filter.probes[..] {
            [] => Verdict::Always,
            probes => Verdict::of(probes, &function),
        };
        let trigger = Verdict::of(&filter.triggers, &function);
        let excluded = Verdict::of(&filter.excludes, &function);
        let needs_result = filter.errors || function.exit.keep_if.is_some() || shown.needs_result();
        let plain = !needs_result
            && matches!(
                (&shown, &trigger, &excluded),
                (Verdict::Always, Verdict::Never, Verdict::Never)
            );
        let known = KnownFunction { id, function, shown, trigger, excluded, needs_result, plain };
        self.functions.insert(id.0, known);
    }

    pub fn add_site(&mut self, site: &Site) {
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
        let known =
            KnownSite { usual, site: site.clone(), function, exit_reads, before_return_address };
        self.sites.insert(site.id.0, known);
    }

    #[inline]
    pub fn site(&self, id: SiteId) -> Option<&Rc<KnownSite>> {
        self.sites.get(id.0)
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
    applies.then(|| Plan { reads: others.to_vec(), ..Plan::default() })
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

struct Table<T>(Vec<Option<Rc<T>>>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Table(Vec::new())
    }
}

impl<T> Table<T> {
    fn insert(&mut self, id: u32, entry: T) {
        if id < MAX_ID {
            let index = id as usize;
            self.0.resize(self.0.len().max(index + 1), None);
            self.0[index] = Some(Rc::new(entry));
        }
    }

    #[inline]
    fn get(&self, id: u32) -> Option<&Rc<T>> {
        self.0.get(id as usize)?.as_ref()
    }
}
