//! Statistics for each function: collected by a [`Profile`], and printed as a [`Table`].

mod csv;
mod groups;
mod histogram;
mod key;
mod table;
mod tally;
mod text;

use std::io;
use std::sync::Arc;

use callscope_model::{CallTotals, Function, ProbeCost, Reason, Refusal, Start, Summary};
use callscope_tree::{CallId, End, Event, EventKind, PerCall, Sink};
use rustc_hash::{FxHashMap, FxHashSet};

use self::groups::Groups;
pub use self::histogram::Bucket;
pub use self::key::Key;
use self::key::Keyed;
pub use self::table::{Column, Table};
pub use self::tally::Row;
use self::tally::Tally;
use crate::FunctionTest;

/// Stands for the caller of an outermost call.
const NO_CALLER: &str = "(top level)";

/// Which calls are counted, and under which function's name.
pub enum Grouping {
    /// Every call, under its own function.
    Functions,
    /// The calls of the functions that pass a test, under their callers.
    CallersOf(FunctionTest),
    /// The calls made by the functions that pass a test, under their own functions.
    CalleesOf(FunctionTest),
}

/// A function's name and its object's.
type Name = (Box<str>, Arc<str>);

#[derive(Clone, Copy)]
struct Known {
    /// The index of its name.
    name: u32,
    /// It passes the grouping's test.
    chosen: bool,
}

struct OpenCall {
    function: Known,
    /// The index of the name that it is counted under.
    counted_as: Option<u32>,
}

/// A sink that adds up calls, in memory that does not grow with their number.
pub struct Profile {
    grouping: Grouping,
    /// By function id.
    functions: Vec<Option<Known>>,
    indexes: FxHashMap<Name, u32>,
    /// The first is [`NO_CALLER`].
    names: Vec<Name>,
    /// One for each name. They stay empty if there are keys.
    tallies: Vec<Tally>,
    groups: Option<Groups>,
    /// The open calls of a tally in lanes other than its latest.
    open_elsewhere: FxHashMap<(u32, u64), u32>,
    open: PerCall<OpenCall>,
    probe_cost: ProbeCost,
    has_scheduling: bool,
    /// The functions whose probes were taken out.
    partial: FxHashSet<Name>,
}

impl Profile {
    /// Makes a row for each function.
    pub fn new(grouping: Grouping) -> Profile {
        Profile {
            grouping,
            functions: Vec::new(),
            indexes: FxHashMap::default(),
            names: vec![(NO_CALLER.into(), Arc::default())],
            tallies: vec![Tally::default()],
            groups: None,
            open_elsewhere: FxHashMap::default(),
            open: PerCall::default(),
            probe_cost: ProbeCost::default(),
            has_scheduling: false,
            partial: FxHashSet::default(),
        }
    }

    /// Makes a row for each function and each set of values that these keys have, if there are any.
    /// Once the rows take about `max_bytes`, a function's further values share one.
    #[must_use]
    pub fn by(mut self, keys: &[Key], max_bytes: usize) -> Profile {
        if !keys.is_empty() {
            self.groups = Some(Groups::new(keys.to_vec(), max_bytes));
        }
        self
    }

    /// The figures so far.
    pub fn rows(&self) -> Vec<Row> {
        let row = |name: u32, by: &[_], tally: &Tally| {
            let name @ (function, object) = &self.names[name as usize];
            Row {
                has_scheduling: self.has_scheduling,
                is_partial: self.is_partial(name),
                ..tally.row(function, object, by, self.probe_cost)
            }
        };
        match &self.groups {
            Some(groups) => groups.iter().map(|it| row(it.name, &it.by, &it.tally)).collect(),
            None => {
                let used =
                    (0..).zip(&self.tallies).filter(|(_, tally)| tally.calls + tally.hits != 0);
                used.map(|(name, tally)| row(name, &[], tally)).collect()
            }
        }
    }

    /// Adds calls that an engine has added up. They have no callers, so only
    /// [`Grouping::Functions`] makes sense of them.
    pub fn add_totals(&mut self, function: &Function, totals: &CallTotals) {
        let id = totals.function.0 as usize;
        let known = self.functions.get(id).copied().flatten();
        let name = known.unwrap_or_else(|| self.learn(id, function)).name;
        match &mut self.groups {
            Some(groups) => groups.add_totals(name, totals),
            None => self.tallies[name as usize].add_totals(totals, false),
        }
    }

    /// Marks a function's rows as partial, if the refusal says that its probes were taken out.
    pub fn note(&mut self, refusal: &Refusal) {
        if refusal.reason == Reason::OverBudget {
            self.partial.insert((refusal.function.as_str().into(), refusal.object.as_str().into()));
        }
    }

    /// A row of callers or of callees lacks calls too, if a function that was asked about does.
    fn is_partial(&self, name: &Name) -> bool {
        let mut chosen = self.functions.iter().flatten().filter(|known| known.chosen);
        let is_partial = |name| self.partial.contains(name);
        is_partial(name)
            || !matches!(self.grouping, Grouping::Functions)
                && chosen.any(|known| is_partial(&self.names[known.name as usize]))
    }

    /// The keys that no call has had, although there were calls.
    pub fn unknown_keys(&self) -> impl Iterator<Item = &Key> {
        self.groups.iter().flat_map(Groups::unknown_keys)
    }

    #[cold]
    fn learn(&mut self, id: usize, function: &Function) -> Known {
        let name = (function.name.clone(), function.object.clone());
        let name = *self.indexes.entry(name).or_insert_with_key(|name| {
            self.names.push(name.clone());
            self.tallies.push(Tally::default());
            self.names.len() as u32 - 1
        });
        let chosen = match &self.grouping {
            Grouping::Functions => true,
            Grouping::CallersOf(test) | Grouping::CalleesOf(test) => test(function),
        };
        self.functions.resize(self.functions.len().max(id + 1), None);
        *self.functions[id].insert(Known { name, chosen })
    }

    /// What a call or a hit is, and what it is counted as.
    #[inline(always)]
    fn classify(&mut self, event: &Event<'_>) -> OpenCall {
        let id = event.function_id.0 as usize;
        let known = self.functions.get(id).copied().flatten();
        let function = known.unwrap_or_else(|| self.learn(id, event.function));
        let parent = event.parent;
        let mut caller = || Some(self.open.get_mut(parent?)?.function);
        let counted_as = match self.grouping {
            Grouping::Functions => Some(function.name),
            Grouping::CallersOf(_) => {
                function.chosen.then(|| caller().map_or(0, |known| known.name))
            }
            Grouping::CalleesOf(_) => {
                caller().is_some_and(|known| known.chosen).then_some(function.name)
            }
        };
        OpenCall { function, counted_as }
    }

    /// A tally whose `open` counts the calls in `lane`.
    #[inline(always)]
    fn tally_in(&mut self, name: u32, lane: u64) -> &mut Tally {
        if self.tallies[name as usize].lane != lane {
            self.change_lane(name, lane);
        }
        &mut self.tallies[name as usize]
    }

    fn change_lane(&mut self, name: u32, lane: u64) {
        let tally = &mut self.tallies[name as usize];
        if tally.open != 0 {
            self.open_elsewhere.insert((name, tally.lane), tally.open);
        }
        tally.lane = lane;
        tally.open = self.open_elsewhere.remove(&(name, lane)).unwrap_or(0);
    }

    #[inline(always)]
    fn begin(&mut self, event: &Event<'_>, id: CallId) {
        let call = self.classify(event);
        let counted_as = call.counted_as;
        self.open.insert(id, call);
        let Some(name) = counted_as else { return };
        if let Some(groups) = &mut self.groups {
            return groups.begin(id, Keyed::of(event));
        }
        let tally = self.tally_in(name, event.lane);
        tally.calls += 1;
        tally.open += 1;
    }

    #[inline(always)]
    fn end(&mut self, event: &Event<'_>, end: &End) {
        let Some(name) = self.open.remove(end.call).and_then(|call| call.counted_as) else {
            return;
        };
        if let Some(groups) = &mut self.groups {
            if let Some(tally) = groups.end(name, end.call, Keyed::of(event)) {
                tally.add(end, true);
            }
            return;
        }
        let tally = self.tally_in(name, event.lane);
        tally.open -= 1;
        tally.add(end, tally.open == 0);
    }

    #[inline(always)]
    fn hit(&mut self, event: &Event<'_>) {
        let Some(name) = self.classify(event).counted_as else { return };
        match &mut self.groups {
            Some(groups) => groups.hit(name, Keyed::of(event)),
            None => self.tallies[name as usize].hits += 1,
        }
    }
}

impl Sink for Profile {
    fn wants_values(&self) -> bool {
        self.groups.as_ref().is_some_and(Groups::wants_values)
    }

    fn start(&mut self, start: &Start) -> io::Result<()> {
        self.has_scheduling = start.has_scheduling;
        Ok(())
    }

    #[inline(always)]
    fn event(&mut self, event: &Event<'_>) -> io::Result<()> {
        match &event.kind {
            EventKind::Call(call) => self.begin(event, *call),
            EventKind::End(end) => self.end(event, end),
            EventKind::Hit { .. } => self.hit(event),
        }
        Ok(())
    }

    fn split(&mut self, lane: u64, calls: &[CallId], new_lane: u64) -> io::Result<()> {
        if self.groups.is_some() {
            return Ok(());
        }
        for call in calls {
            if let Some(name) = self.open.get_mut(*call).and_then(|call| call.counted_as) {
                self.tally_in(name, lane).open -= 1;
                self.tally_in(name, new_lane).open += 1;
            }
        }
        Ok(())
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        self.probe_cost = summary.probe_cost;
        summary.skipped.iter().for_each(|refusal| self.note(refusal));
        Ok(())
    }
}
