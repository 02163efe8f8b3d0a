//! For each failure, the calls that carried it up from where it began.
//!
//! Nothing records that one error became another, so it is inferred as each call ends. A call that
//! fails is put down to one of its callees that failed, or else is an origin. A call that succeeds
//! has handled whatever failed inside it.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::rc::Rc;
use std::sync::Arc;

use callscope_model::{
    Cause, Exit, Function, FunctionId, Milestone, Nanos, Space, Summary, Thread, Value,
};
use callscope_tree::{End, Event, EventKind, Happening, Outcome, PerCall, Sink};
use rustc_hash::FxHashMap;

use crate::escape::push_name;
use crate::json::{json_object, json_string, json_value};
use crate::life::unwound_text;
use crate::print::push_indent;
use crate::style::{Colour, Style};
use crate::text::{push_named, text_result};
use crate::units::Append;
use callscope_names::errno_name;

/// How many failed callees a call remembers. They are the latest.
const MAX_SUSPECTS: usize = 8;

/// How many failures wait for the exits of their processes.
const MAX_DOUBTFUL: usize = 1 << 10;

/// Picks functions.
pub type FunctionTest = Box<dyn Fn(&Function) -> bool>;

/// A call that carried a failure.
struct Link {
    function: Rc<Function>,
    args: Vec<(Box<str>, Value)>,
    outcome: Outcome,
    errno: Option<i32>,
    /// The last line of its own that was hit.
    line: Option<(Arc<str>, u32)>,
}

impl Link {
    fn result(&self) -> Option<&Value> {
        if let Outcome::Returned(result) = &self.outcome { result.as_ref() } else { None }
    }
}

/// The calls that carried one failure so far, from its origin outwards. Never empty.
struct Chain {
    links: Vec<Link>,
    /// The number of the call that is its last link.
    last_call: u64,
    /// What the outermost of its links that had one gave as an error number.
    errno: Option<i32>,
}

/// A failure that reached an outermost call which has no result to say whether it mattered.
struct Doubtful {
    pid: u32,
    /// As it would be printed.
    text: Vec<u8>,
    /// That call never returned, as when the program gives up by calling `exit`.
    is_unwound: bool,
}

struct OpenCall {
    args: Vec<(Box<str>, Value)>,
    start: Nanos,
    line: Option<(Arc<str>, u32)>,
    /// The number of its latest callee.
    last_callee: u64,
    /// The failures of its callees, oldest first.
    suspects: Vec<Chain>,
}

/// A sink that prints each failure with its chain, as soon as that is complete.
pub struct Why {
    writer: Box<dyn Write>,
    /// `None` for JSON.
    style: Option<Style>,
    /// If there are any, these functions' failures are the ones to explain.
    chosen: Vec<FunctionTest>,
    functions: FxHashMap<FunctionId, (Rc<Function>, bool)>,
    open: PerCall<OpenCall>,
    /// They wait to see how their processes exit. Oldest first.
    doubtful: VecDeque<Doubtful>,
    /// How many calls have failed.
    pub failed_calls: u64,
    /// How many chains have been printed.
    pub printed: u64,
    /// One of those ends at a call that has no result to say whether the failure was handled.
    pub has_printed_doubtful: bool,
}

impl Why {
    /// Explains the failures of the `chosen` functions, or with none those that nothing handled.
    /// With no style, it writes JSON.
    pub fn new(writer: Box<dyn Write>, style: Option<Style>, chosen: Vec<FunctionTest>) -> Why {
        let functions = FxHashMap::default();
        Why {
            writer,
            style,
            chosen,
            functions,
            open: PerCall::default(),
            doubtful: VecDeque::new(),
            failed_calls: 0,
            printed: 0,
            has_printed_doubtful: false,
        }
    }

    fn end(&mut self, event: &Event<'_>, end: &End) -> io::Result<()> {
        let Some(mut call) = self.open.remove(end.call) else { return Ok(()) };
        // A call with no result to judge by may have passed a failure on in some other way.
        let is_silent = matches!(end.result(), None | Some(Value::Unavailable(_)));
        // A program that goes on to run another has not given up.
        let is_silent = is_silent && end.outcome != Outcome::Unwound(Cause::Exec);
        if is_silent && !end.failed {
            // Programs ask whether they have a terminal as they print the real error.
            call.suspects.retain(|chain| chain.errno.and_then(errno_name) != Some("ENOTTY"));
        }
        if !end.failed && (!is_silent || call.suspects.is_empty()) {
            self.forget_retried(event);
            return Ok(());
        }
        self.failed_calls += u64::from(end.failed);
        let (function, is_chosen) = self.functions.entry(event.function_id).or_insert_with(|| {
            (event.function.clone().into(), self.chosen.iter().any(|test| test(event.function)))
        });
        let is_chosen = *is_chosen;
        let mut args = std::mem::take(&mut call.args);
        // A buffer that has been filled says more than its address did.
        args.retain(|(name, _)| event.args.iter().all(|(later, _)| **name != **later));
        args.extend(owned(event.args));
        let link = Link {
            function: function.clone(),
            args,
            outcome: end.outcome.clone(),
            errno: end.errno,
            line: call.line.take(),
        };
        let mut chain = match blame(&call, &link) {
            Some(index) => call.suspects.swap_remove(index),
            None => Chain { links: Vec::new(), last_call: 0, errno: None },
        };
        chain.errno = link.errno.or(chain.errno);
        chain.last_call = end.call.number;
        chain.links.push(link);

        let has_caller = event.parent.is_some_and(|parent| self.open.get_mut(parent).is_some());
        let is_wanted = if self.chosen.is_empty() { !has_caller } else { is_chosen };
        let is_unwound = matches!(end.outcome, Outcome::Unwound(_));
        if is_wanted && (end.failed || is_chosen && is_unwound) {
            self.print(&self.text_of(&chain, event, call.start))?;
        } else if is_wanted && !is_chosen {
            let text = self.text_of(&chain, event, call.start);
            self.doubtful.push_back(Doubtful { pid: event.thread.pid, text, is_unwound });
            if self.doubtful.len() > MAX_DOUBTFUL {
                self.settle_oldest()?;
            }
        }
        if let Some(caller) = event.parent.and_then(|parent| self.open.get_mut(parent)) {
            if caller.suspects.len() == MAX_SUSPECTS {
                caller.suspects.remove(0);
            }
            caller.suspects.push(chain);
        }
        Ok(())
    }

    /// A function that has failed and then succeeds was tried again, and its failure was handled.
    fn forget_retried(&mut self, event: &Event<'_>) {
        if let Some(caller) = event.parent.and_then(|parent| self.open.get_mut(parent)) {
            let is_same = |link: &Link| link.function.name == event.function.name;
            caller.suspects.retain(|chain| !chain.links.last().is_some_and(is_same));
        }
    }

    /// Decides a doubtful failure without the exit of its process.
    fn settle_oldest(&mut self) -> io::Result<()> {
        match self.doubtful.pop_front() {
            Some(failure) if failure.is_unwound => self.print_doubtful(&failure),
            _ => Ok(()),
        }
    }

    fn text_of(&self, chain: &Chain, event: &Event<'_>, start: Nanos) -> Vec<u8> {
        let mut out = Vec::new();
        match self.style {
            Some(style) => push_text(&mut out, style, chain, event, start),
            None => push_json(&mut out, chain, event, start),
        }
        out
    }

    fn print_doubtful(&mut self, failure: &Doubtful) -> io::Result<()> {
        self.has_printed_doubtful = true;
        self.print(&failure.text)
    }

    fn print(&mut self, text: &[u8]) -> io::Result<()> {
        if self.style.is_some() && self.printed > 0 {
            self.writer.write_all(b"\n")?;
        }
        self.printed += 1;
        self.writer.write_all(text)
    }
}

/// The index of the callee's failure that a call passed on, if it did not make its own.
fn blame(call: &OpenCall, link: &Link) -> Option<usize> {
    let suspects = &call.suspects;
    let Some(errno) = link.errno else {
        let is_same =
            |chain: &Chain| chain.links.last().is_some_and(|last| last.outcome == link.outcome);
        // An exception goes straight up. A result such as -1 says too little to go by.
        let thrown = matches!(link.outcome, Outcome::Unwound(cause) if cause.is_jump());
        let rethrown = if thrown { suspects.iter().rposition(is_same) } else { None };
        return rethrown.or(suspects.len().checked_sub(1));
    };
    // A different error counts only if it came just before, and so was translated.
    let is_translated = |chain: &Chain| chain.last_call == call.last_callee;
    let same = suspects.iter().rposition(|chain| chain.errno == Some(errno));
    same.or_else(|| suspects.iter().rposition(is_translated))
}

fn owned(args: &[(&str, Value)]) -> Vec<(Box<str>, Value)> {
    args.iter().map(|(name, value)| ((*name).into(), value.clone())).collect()
}

fn push_text(out: &mut Vec<u8>, style: Style, chain: &Chain, event: &Event<'_>, start: Nanos) {
    let heading = out.len();
    style.paint(out, Colour::Faint, |out| {
        push_name(out, event.comm);
        let microseconds = start.0 / 1000;
        let seconds = format!("{}.{:06}", microseconds / 1_000_000, microseconds % 1_000_000);
        out.display(format_args!("/{} at {seconds} s", event.thread.tid));
    });
    style.end_line(out, heading);
    for (depth, link) in (1..).zip(chain.links.iter().rev()) {
        let line = out.len();
        push_indent(out, depth, 2);
        if link.function.space == Space::Kernel {
            style.paint(out, Colour::Kernel, |out| out.text("[k] "));
        }
        style.paint(out, Colour::Bold, |out| push_name(out, &link.function.name));
        out.push(b'(');
        push_named(out, &link.args);
        out.push(b')');
        let ending = out.len();
        match &link.outcome {
            Outcome::Returned(Some(result)) => {
                out.text(" = ");
                style.paint(out, Colour::Error, |out| text_result(out, result, link.errno));
            }
            Outcome::Returned(None) => {}
            Outcome::Unwound(cause) => {
                style.paint(out, Colour::Notice, |out| out.text(&unwound_text(*cause)))
            }
        }
        if let Some((file, number)) = &link.line {
            style.paint(out, Colour::Faint, |out| {
                out.text(" after ");
                push_name(out, file.rsplit('/').next().unwrap_or(file));
                out.display(format_args!(":{number}"));
            });
        }
        style.end_line_keeping(out, line, out.len() - ending);
    }
}

fn push_json(out: &mut Vec<u8>, chain: &Chain, event: &Event<'_>, start: Nanos) {
    let Thread { pid, tid } = event.thread;
    out.display(format_args!("{{\"time_ns\":{},\"pid\":{pid},\"tid\":{tid},\"comm\":", start.0));
    json_string(out, event.comm);
    push_json_errno(out, chain.errno);
    out.text(",\"chain\":[");
    let links: Vec<&Link> = chain.links.iter().rev().collect();
    out.joined(&links, ",", |out, link| {
        out.text("{\"function\":");
        json_string(out, &link.function.name);
        out.text(",\"object\":");
        json_string(out, &link.function.object);
        if let Some(result) = link.result() {
            out.text(",\"value\":");
            json_value(out, result);
        }
        push_json_errno(out, link.errno);
        if let Outcome::Unwound(_) = link.outcome {
            out.text(",\"unwound\":true");
        }
        if let Some((file, line)) = &link.line {
            out.text(",\"file\":");
            json_string(out, file);
            out.display(format_args!(",\"line\":{line}"));
        }
        out.text(",\"args\":");
        json_object(out, link.args.iter().map(|(name, value)| (&**name, value)));
        out.push(b'}');
    });
    out.text("]}\n");
}

fn push_json_errno(out: &mut Vec<u8>, errno: Option<i32>) {
    if let Some(name) = errno.and_then(errno_name) {
        out.display(format_args!(",\"errno\":\"{name}\""));
    }
}

impl Sink for Why {
    fn event(&mut self, event: &Event<'_>) -> io::Result<()> {
        let caller = event.parent.and_then(|parent| self.open.get_mut(parent));
        match &event.kind {
            EventKind::Call(id) => {
                if let Some(caller) = caller {
                    caller.last_callee = id.number;
                }
                let call = OpenCall {
                    args: owned(event.args),
                    start: event.time,
                    line: None,
                    last_callee: 0,
                    suspects: Vec::new(),
                };
                self.open.insert(*id, call);
            }
            EventKind::Hit { file: Some(file), line: Some(line), .. } => {
                if let Some(caller) = caller {
                    caller.line = Some((file.clone(), *line));
                }
            }
            EventKind::Hit { .. } => {}
            EventKind::End(end) => self.end(event, end)?,
        }
        Ok(())
    }

    fn milestone(&mut self, happening: Happening<'_>) -> io::Result<()> {
        let Milestone::Exit { exit, .. } = happening.milestone else { return Ok(()) };
        let (own, others): (VecDeque<_>, _) =
            self.doubtful.drain(..).partition(|failure| failure.pid == happening.thread.pid);
        self.doubtful = others;
        if *exit != Exit::Code(0) {
            own.iter().try_for_each(|failure| self.print_doubtful(failure))?;
        }
        Ok(())
    }

    fn finish(&mut self, _: &Summary) -> io::Result<()> {
        while !self.doubtful.is_empty() {
            self.settle_oldest()?;
        }
        self.writer.flush()
    }
}
