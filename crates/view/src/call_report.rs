//! The figures of each function within one call, gathered a block at a time.

use std::cmp::Reverse;

use callscope_model::{Nanos, Thread};
use callscope_report::{duration_text, escape};
use rustc_hash::FxHashMap;

use crate::browser::{Browser, Row};
use crate::page::{CallKey, Content, Node};

#[derive(Default)]
struct Figures {
    calls: u64,
    /// Recursion counts once.
    total: Nanos,
    /// Of all the calls, and of all that they called.
    sum: Nanos,
    callees: Nanos,
}

pub struct CallReport {
    call: CallKey,
    /// `None` for a goroutine, which may go on in any thread.
    thread: Option<Thread>,
    /// The next to read.
    pub block: usize,
    by_name: FxHashMap<String, Figures>,
}

impl CallReport {
    /// `None` if the row is not a call's.
    pub fn new(row: &Row) -> Option<CallReport> {
        let call = row.node().call().filter(|call| !call.is_hit)?;
        let thread = call.goroutine.is_none().then_some(row.node().thread);
        Some(CallReport { call: call.key, thread, block: row.block, by_name: FxHashMap::default() })
    }

    /// Adds the next block, once the survey is complete. Returns whether that was the last.
    pub fn advance(&mut self, browser: &mut Browser) -> bool {
        let page = browser.page(self.block);
        let mut is_inside: Vec<bool> = Vec::with_capacity(page.nodes.len());
        let mut has_ended = false;
        for (index, node) in page.nodes.iter().enumerate() {
            let own = node.call().filter(|call| call.key == self.call && !call.is_hit);
            has_ended |= own.is_some_and(|call| call.end.is_some());
            is_inside.push(own.is_some() || node.parent.is_some_and(|parent| is_inside[parent]));
            if is_inside[index] && !node.carried {
                let ancestors = std::iter::successors(node.parent, |at| page.nodes[*at].parent);
                let callers = ancestors.take_while(|at| is_inside[*at]).map(|at| &page.nodes[at]);
                self.add(node, callers, browser);
            }
        }
        let may_have =
            |block: &usize| self.thread.is_none_or(|it| browser.survey.may_have(*block, it));
        let next = (self.block + 1..browser.block_count()).find(may_have);
        self.block = next.unwrap_or(self.block);
        has_ended || next.is_none()
    }

    fn add<'a>(
        &mut self,
        node: &'a Node,
        callers: impl Iterator<Item = &'a Node>,
        browser: &Browser,
    ) {
        let Some(name) = name_of(node) else { return };
        let duration = browser.duration_of(node).unwrap_or_default();
        let mut callers = callers.filter_map(name_of).peekable();
        if let Some(caller) = callers.peek() {
            self.figures(caller).callees += duration;
        }
        let figures = self.figures(name);
        figures.calls += 1;
        figures.sum += duration;
        if !callers.any(|caller| caller == name) {
            figures.total += duration;
        }
    }

    fn figures(&mut self, name: &str) -> &mut Figures {
        self.by_name.entry(name.to_owned()).or_default()
    }

    /// The table, with the most time of their own first.
    pub fn lines(&self) -> Vec<String> {
        let own = |figures: &Figures| figures.sum.since(figures.callees);
        let mut rows = Vec::from_iter(&self.by_name);
        rows.sort_by_key(|(name, figures)| (Reverse(own(figures)), *name));
        let mut lines = vec![format!("{:>11}  {:>8}  {:>8}  FUNCTION", "CALLS", "TOTAL", "SELF")];
        for (name, figures) in rows {
            let [total, own] = [figures.total.0, own(figures).0].map(duration_text);
            lines.push(format!("{:>11}  {total:>8}  {own:>8}  {}", figures.calls, escape(name)));
        }
        lines
    }
}

/// What a node is counted as. Times off the CPU get rows as callees do.
fn name_of(node: &Node) -> Option<&str> {
    match &node.content {
        Content::Call(call) if !call.is_hit => Some(&call.function.name),
        Content::OffCpu { text, .. } => Some(text),
        _ => None,
    }
}
