//! `--budget`: measures what the probes cost, and picks those to take out.
//!
//! The records of a stretch of time, times what one costs, are compared with the rest of the time
//! for which their threads ran.
//! A function that is over budget leaves the stream at once, and the target a little later.

use std::cmp::Reverse;
use std::io;
use std::sync::Arc;

use callscope_model::{
    Consumer, Function, Item, Nanos, Place, ProbeCost, Reason, Record, Refusal, Role, Site, Space,
    Target, Thread,
};
use callscope_report::count_text;
use callscope_sys::clock;
use rustc_hash::{FxHashMap, FxHashSet};

/// A stretch is judged once its probes have cost the budget for this long a run.
const EVIDENCE_NS: f64 = 50e6;
/// Probes that have not cost that much in this time are of no account.
const LONGEST_STRETCH_NS: f64 = 1e9;
/// The kernel's count of a running thread's time can be this far behind.
const TICK_NS: f64 = 4e6;
/// Each change stops the target for a while, so it takes out enough to leave this part of the budget.
const AIM: f64 = 0.25;
/// The most by which the probes are taken to slow a thread. It stands in for a measurement when a
/// buffer has been full, since the thread's wait would pass for the program's own time.
const WORST_SLOWDOWN: f64 = 10.0;

/// Probes are first taken out of the patches as they are, which is quick. That leaves the hidden
/// exits that only they needed, so the patches are planned afresh once none has gone for this long.
const SETTLED_AFTER: Nanos = Nanos(5_000_000_000);

/// A function's name and its object's. Its compiled copies and its lines go together.
type Name = (Box<str>, Arc<str>);

fn name_of(function: &Function) -> Name {
    (function.name.clone(), function.object.clone())
}

/// The functions that have been taken out.
#[derive(Clone, Default)]
pub struct Withdrawn(FxHashMap<Box<str>, Vec<Arc<str>>>);

impl Withdrawn {
    pub fn includes(&self, target: &Target) -> bool {
        let Some(objects) = self.0.get(&target.function.name) else { return false };
        // A library call does not know yet which object it goes to.
        let is_import = matches!(target.place, Place::Import { .. });
        !target.trigger && (is_import || objects.contains(&target.function.object))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, function: &Function) -> bool {
        self.0.get(&function.name).is_some_and(|objects| objects.contains(&function.object))
    }
}

#[derive(Clone, Default)]
struct Meter {
    /// `None` for a site that is the kernel's, or is not known.
    site: Option<Arc<Site>>,
    /// In this stretch.
    records: u64,
    /// Its records are left out of the stream.
    is_muted: bool,
}

pub struct Budget {
    /// Of the program's own time.
    share: f64,
    cpus: usize,
    functions: FxHashMap<u32, Arc<Function>>,
    /// By site id.
    meters: Vec<Meter>,
    /// The triggers, and the functions of runtimes, whose probes cannot be taken out.
    spared: FxHashSet<Name>,
    pub withdrawn: Withdrawn,
    /// Some of those are still in the target, so what is measured says nothing of what is to come.
    pub is_withdrawing: bool,
    /// When the last of them went, unless the patches have since been planned afresh.
    last_withdrawal: Option<Nanos>,
    stretch: Stretch,
    kept: Vec<u64>,
}

#[derive(Default)]
struct Stretch {
    start: Nanos,
    records: u64,
    lost: u64,
    threads: FxHashSet<Thread>,
    /// The CPU time at its start, of the threads of the stretch before.
    cpu_before: FxHashMap<Thread, Nanos>,
    had_full_buffer: bool,
    /// The time that the output has taken over the records.
    output_time: Nanos,
}

impl Stretch {
    fn new() -> Stretch {
        Stretch { start: clock::now(), ..Stretch::default() }
    }

    /// For how long its threads have been on a CPU. Where that is not known, it is all the time.
    fn running_time(&self, elapsed: f64) -> f64 {
        let of_thread = |thread: &Thread| {
            let before = *self.cpu_before.get(thread)?;
            Some((cpu_time(*thread)?.since(before).0 as f64 + TICK_NS).min(elapsed))
        };
        self.threads.iter().map(|thread| of_thread(thread).unwrap_or(elapsed)).sum()
    }
}

fn cpu_time(Thread { pid, tid }: Thread) -> Option<Nanos> {
    let figures = std::fs::read_to_string(format!("/proc/{pid}/task/{tid}/schedstat")).ok()?;
    // A kernel that keeps no such figures gives zeros.
    figures.split(' ').next()?.parse().ok().filter(|time| *time > 0).map(Nanos)
}

impl Budget {
    pub fn new(share: f64) -> Budget {
        Budget {
            share,
            cpus: std::thread::available_parallelism().map_or(1, usize::from),
            functions: FxHashMap::default(),
            meters: Vec::new(),
            spared: FxHashSet::default(),
            withdrawn: Withdrawn::default(),
            is_withdrawing: false,
            last_withdrawal: None,
            stretch: Stretch::new(),
            kept: Vec::new(),
        }
    }

    /// What the engines are to write to, in place of `out`.
    pub fn before<'a>(&'a mut self, out: &'a mut dyn Consumer) -> Metered<'a> {
        Metered { budget: self, out }
    }

    /// Forgets what has been measured.
    pub fn restart(&mut self) {
        if self.stretch.records > 0 {
            self.meters.iter_mut().for_each(|meter| meter.records = 0);
        }
        let ended = std::mem::replace(&mut self.stretch, Stretch::new());
        for thread in ended.threads {
            self.stretch.cpu_before.extend(cpu_time(thread).map(|time| (thread, time)));
        }
    }

    /// Call after each pass over the buffers. Gives a refusal for each function that is to go now.
    pub fn review(&mut self, cost: ProbeCost, had_full_buffer: bool) -> Vec<Refusal> {
        self.stretch.had_full_buffer |= had_full_buffer;
        let Stretch { records, lost, had_full_buffer, output_time, .. } = self.stretch;
        let elapsed = clock::now().since(self.stretch.start).0 as f64;
        // However cheap the probes are, the target goes no faster than their records are taken.
        let is_held_up = had_full_buffer && output_time.0 as f64 > elapsed / 2.0;
        let has_evidence = cost.of(records, 0).0 as f64 > self.share * EVIDENCE_NS;
        if !has_evidence && elapsed < LONGEST_STRETCH_NS && !(is_held_up && elapsed > EVIDENCE_NS) {
            return Vec::new();
        }
        let (spent, candidates) = self.costs(cost);
        if spent < self.share * EVIDENCE_NS && !is_held_up {
            self.restart();
            return Vec::new();
        }
        // The records that were dropped are taken to be like the rest.
        let seen = records as f64 / (records + lost).max(1) as f64;
        let running = self.stretch.running_time(elapsed).min(elapsed * self.cpus as f64) * seen;
        let mut own = (running - spent).max(spent / WORST_SLOWDOWN);
        let mut refusals = Vec::new();
        if spent > self.share * own || is_held_up {
            if had_full_buffer {
                own = spent / WORST_SLOWDOWN;
            }
            // What cannot be taken out is no reason to take out all the rest.
            let mut left: f64 = candidates.iter().map(|(_, usage)| usage.cost.0 as f64).sum();
            for (name, usage) in candidates {
                if left <= AIM * self.share * own {
                    break;
                }
                left -= usage.cost.0 as f64;
                refusals.push(self.withdraw(name, usage.calls, elapsed));
            }
        }
        if !refusals.is_empty() {
            self.last_withdrawal = Some(clock::now());
            for index in 0..self.meters.len() {
                self.mute_if_withdrawn(index);
            }
        }
        self.restart();
        refusals
    }

    /// True once, when it is time to plan the patches afresh.
    pub fn has_settled(&mut self) -> bool {
        self.last_withdrawal.take_if(|time| clock::now().since(*time) > SETTLED_AFTER).is_some()
    }

    /// What all the probes have cost, and the functions that can go, dearest first. A function that
    /// is called so often is a short one, whose time says least.
    fn costs(&self, cost: ProbeCost) -> (f64, Vec<(Name, Usage)>) {
        let mut spent = Nanos(0);
        let mut by_name: FxHashMap<Name, Usage> = FxHashMap::default();
        for meter in self.meters.iter().filter(|meter| meter.records > 0) {
            let Some(site) = &meter.site else { continue };
            let reading = if site.capture.plan.reads_memory() { meter.records } else { 0 };
            let own = cost.of(meter.records, reading);
            spent += own;
            if let Some(function) = self.function_of(site).filter(|it| !self.withdrawn.has(it)) {
                let usage = by_name.entry(name_of(function)).or_default();
                usage.cost += own;
                if !matches!(site.role, Role::Return | Role::Tail | Role::Loop) {
                    usage.calls += meter.records;
                }
            }
        }
        by_name.retain(|name, _| !self.spared.contains(name));
        let mut candidates = Vec::from_iter(by_name);
        candidates.sort_by_key(|(_, usage)| Reverse(usage.cost));
        (spent.0 as f64, candidates)
    }

    fn withdraw(&mut self, (function, object): Name, calls: u64, elapsed: f64) -> Refusal {
        let rate = count_text((calls as f64 * 1e9 / elapsed.max(1.0)) as u64, "time");
        let refusal = Refusal {
            function: function.to_string(),
            object: object.to_string(),
            reason: Reason::OverBudget,
            message: format!("it ran {rate} a second, so its probes were taken out"),
            remedy: "raise --budget, or trace it inside a trigger".to_owned(),
        };
        self.withdrawn.0.entry(function).or_default().push(object);
        refusal
    }

    fn function_of(&self, site: &Site) -> Option<&Arc<Function>> {
        self.functions.get(&site.function?.0)
    }

    fn add_site(&mut self, site: &Arc<Site>) {
        if (site.trigger || site.layout.runtime.is_some())
            && let Some(function) = self.function_of(site)
        {
            self.spared.insert(name_of(function));
        }
        let index = site.id.0 as usize;
        self.meters.resize(self.meters.len().max(index + 1), Meter::default());
        self.meters[index].site = Some(site.clone());
        self.mute_if_withdrawn(index);
    }

    /// Returns stay, since they also end the calls that have tail-called the function.
    fn mute_if_withdrawn(&mut self, index: usize) {
        let site = self.meters[index].site.as_ref();
        let site = site.filter(|site| site.role != Role::Return && !site.trigger);
        let function = site.and_then(|site| self.function_of(site));
        self.meters[index].is_muted = function.is_some_and(|it| self.withdrawn.has(it));
    }

    /// Counts some records, and passes on those that are not muted.
    fn pass_on(&mut self, thread: Thread, words: &[u64], out: &mut dyn Consumer) -> io::Result<()> {
        let start = clock::now();
        let mut has_muted = false;
        for record in Record::all(words) {
            if let Some(meter) = self.meters.get_mut(record.site().0 as usize) {
                meter.records += 1;
                has_muted |= meter.is_muted;
                self.stretch.records += 1;
            }
        }
        self.stretch.threads.insert(thread);
        self.kept.clear();
        if has_muted {
            for record in Record::all(words) {
                if !self.meters.get(record.site().0 as usize).is_some_and(|meter| meter.is_muted) {
                    self.kept.extend_from_slice(record.words());
                }
            }
        }
        out.accept(Item::Records { thread, words: if has_muted { &self.kept } else { words } })?;
        self.stretch.output_time += clock::now().since(start);
        Ok(())
    }
}

#[derive(Default)]
struct Usage {
    cost: Nanos,
    calls: u64,
}

/// Measures a stream on its way to the output.
pub struct Metered<'a> {
    budget: &'a mut Budget,
    out: &'a mut dyn Consumer,
}

impl Consumer for Metered<'_> {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        let budget = &mut *self.budget;
        match item {
            Item::Function(id, ref function) => {
                drop(budget.functions.insert(id.0, function.clone()))
            }
            Item::Site(ref site) if site.space == Space::User => budget.add_site(site),
            Item::Lost { count, .. } => budget.stretch.lost += count,
            Item::Records { thread, words } => return budget.pass_on(thread, words, self.out),
            _ => {}
        }
        self.out.accept(item)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
