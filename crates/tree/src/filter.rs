//! What a reader of a trace asks to see.

use std::rc::Rc;

use callscope_model::{Function, Nanos, Shape, Thread, Value};

/// Narrows a trace further than its own [`callscope_model::Selection`]. The default keeps all.
#[derive(Clone, Default)]
pub struct Filter {
    /// If there are any, a call is shown only if one of them holds.
    pub probes: Vec<Rc<Rule>>,
    /// If there are any, only the calls for which one holds are shown, and what runs inside them.
    pub triggers: Vec<Rc<Rule>>,
    /// Calls that are left out, while their callees stay. Their conditions are tested on entry.
    pub excludes: Vec<Rc<Rule>>,
    /// Calls that are left out with all that runs inside them. They too are tested on entry.
    pub hidden: Vec<Rc<Rule>>,
    /// What is left to test of the trace's own triggers. A call of a trigger that some of these
    /// match counts as one only if one of them holds.
    pub deferred_triggers: Vec<Rc<Rule>>,
    /// The same for its other probes: a call that some of these match is shown only if one holds.
    pub deferred_probes: Vec<Rc<Rule>>,
    /// If there are any, a thread is shown only if one of them holds.
    pub threads: Vec<ThreadRule>,
    /// Keeps this many levels of what the rest leave.
    pub depth: Option<u32>,
    /// Keeps only calls that took this long.
    pub min_time: Option<Nanos>,
    /// Leaves out calls that ended before this time, counted from the start of the trace.
    pub since: Option<Nanos>,
    /// Leaves out calls that began after this time.
    pub until: Option<Nanos>,
    /// Keeps only calls that failed.
    pub errors: bool,
}

/// Picks calls by their function, and perhaps by their values.
pub struct Rule {
    /// Asked once for each function.
    pub matches: Box<dyn Fn(&Function) -> bool>,
    /// What a call of such a function must pass as well.
    pub condition: Option<Condition>,
}

/// A test of the values of a call.
pub struct Condition {
    /// The test.
    pub holds: Box<dyn Fn(&Values<'_>) -> bool>,
    /// It can be tested only once the call has ended.
    pub needs_result: bool,
}

/// What a [`Condition`] is tested on.
pub struct Values<'a> {
    /// Parameters and captures, followed by those read at the return.
    pub args: &'a [(&'a str, Value)],
    /// The shape of each of those.
    pub shapes: &'a [&'a Shape],
    /// Once the call has returned.
    pub result: Option<(&'a Value, &'a Shape)>,
    /// Once the call has ended.
    pub duration: Option<Nanos>,
    /// The thread's name.
    pub comm: &'a str,
}

/// Picks threads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ThreadRule {
    /// The thread with this id.
    Tid(u32),
    /// The threads of this process.
    Pid(u32),
    /// Threads while they have this name.
    Comm(String),
}

impl Filter {
    /// Whether it is the default.
    pub fn keeps_all(&self) -> bool {
        let own = [&self.probes, &self.triggers, &self.excludes, &self.hidden];
        let mut rules = own.into_iter().chain([&self.deferred_triggers, &self.deferred_probes]);
        rules.all(Vec::is_empty)
            && self.threads.is_empty()
            && self.depth.is_none()
            && [self.min_time, self.since, self.until] == [None; 3]
            && !self.errors
    }

    pub(crate) fn shows_thread(&self, thread: Thread, comm: &str) -> bool {
        let holds = |rule: &ThreadRule| match rule {
            ThreadRule::Tid(tid) => *tid == thread.tid,
            ThreadRule::Pid(pid) => *pid == thread.pid,
            ThreadRule::Comm(name) => name == comm,
        };
        self.threads.is_empty() || self.threads.iter().any(holds)
    }
}

/// What a list of rules says about the calls of one function.
pub(crate) enum Verdict {
    Never,
    Always,
    /// The rules that match the function, all of which have a condition.
    Depends(Vec<Rc<Rule>>),
}

impl Verdict {
    pub fn of(rules: &[Rc<Rule>], function: &Function) -> Verdict {
        let matching: Vec<_> =
            rules.iter().filter(|rule| (rule.matches)(function)).cloned().collect();
        if matching.is_empty() {
            Verdict::Never
        } else if matching.iter().any(|rule| rule.condition.is_none()) {
            Verdict::Always
        } else {
            Verdict::Depends(matching)
        }
    }

    /// As [`Verdict::of`], for rules that say nothing against the functions that they do not match.
    pub fn unless_matched(rules: &[Rc<Rule>], function: &Function) -> Verdict {
        match Verdict::of(rules, function) {
            Verdict::Never => Verdict::Always,
            other => other,
        }
    }

    pub fn needs_result(&self) -> bool {
        self.conditions().any(|condition| condition.needs_result)
    }

    pub fn holds(&self, values: &Values<'_>) -> bool {
        matches!(self, Verdict::Always) || self.conditions().any(|test| (test.holds)(values))
    }

    fn conditions(&self) -> impl Iterator<Item = &Condition> {
        let rules = if let Verdict::Depends(rules) = self { &rules[..] } else { &[] };
        rules.iter().filter_map(|rule| rule.condition.as_ref())
    }
}
