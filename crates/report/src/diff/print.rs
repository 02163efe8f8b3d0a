//! Differences as text and as JSON.

use std::io::{self, Write};
use std::sync::Arc;

use callscope_model::Value;

use super::run::{Cursor, ERRNO, Name, Position, Run};
use super::token::Values;
use super::{Change, Comparison, Difference, Part, Side};
use crate::escape::push_name;
use crate::json::{json_object, json_string, json_value};
use crate::style::{Colour, Style};
use crate::text::{push_named, text_value};
use crate::units::Append;

/// How many callers are shown for the first differences. They are the innermost.
const CALLERS_SHOWN: usize = 6;
/// How many calls in a row that only one run made are shown, before the rest are counted.
const CALLS_SHOWN: usize = 4;

/// A call or a hit, read back whole.
struct Call<'a> {
    name: &'a Name,
    start: Values,
    end: Values,
}

impl<'a> Call<'a> {
    fn read(run: &'a Run, position: Position) -> io::Result<Call<'a>> {
        let mut cursor = Cursor::at(run, position)?;
        let token = cursor.token().expect("a position is that of a token");
        let (name, _) = &run.functions[token.function as usize];
        let mut call = Call { name, start: token.values(), end: Values::default() };
        cursor.go_to_end()?;
        if let Some(end) = cursor.token().filter(|token| token.kind.ends_call()) {
            call.end = end.values();
        }
        Ok(call)
    }

    fn is_unwound(&self) -> bool {
        !self.end.unwound.is_empty()
    }

    fn values_with(&self, part: Part) -> &[(Arc<str>, Value)] {
        if matches!(part, Part::AtReturn(_)) { &self.end.args } else { &self.start.args }
    }

    /// `None` for a result.
    fn name_of(&self, part: Part) -> Option<&str> {
        let (Part::Argument(index) | Part::AtReturn(index)) = part else { return None };
        Some(&self.values_with(part)[index as usize].0)
    }

    /// The value that has this name, or else the result.
    fn value(&self, part: Part, name: Option<&str>) -> Option<&Value> {
        let Some(name) = name else { return self.end.result.as_ref() };
        self.values_with(part).iter().find(|(own, _)| **own == *name).map(|(_, value)| value)
    }

    /// Follows the result of a library call that failed with its error's name.
    fn push_errno(&self, out: &mut Vec<u8>) {
        if let Some((name, Value::Name(errno))) = self.end.args.last()
            && **name == *ERRNO
        {
            out.display(format_args!(" {errno}"));
        }
    }

    fn push_start(&self, out: &mut Vec<u8>, style: Style) {
        if self.name.is_hit {
            out.text("@ ");
        }
        style.paint(out, Colour::Bold, |out| push_name(out, &self.name.function));
        if let Some(line) = self.name.line {
            out.display(format_args!(":{line}"));
        }
        out.push(b'(');
        push_named(out, &self.start.args);
        out.push(b')');
    }

    fn push_whole(&self, out: &mut Vec<u8>, style: Style) {
        self.push_start(out, style);
        if let Some(result) = &self.end.result {
            out.text(" = ");
            text_value(out, result);
        }
        out.text(&self.end.unwound);
        if !self.end.args.is_empty() {
            out.text(" (");
            push_named(out, &self.end.args);
            out.push(b')');
        }
    }
}

impl Comparison<'_> {
    fn run_of(&self, change: Change) -> &Run {
        self.runs[change.side() as usize]
    }

    fn read_both(&self, calls: [Position; 2]) -> io::Result<[Call<'_>; 2]> {
        Ok([Call::read(self.runs[0], calls[0])?, Call::read(self.runs[1], calls[1])?])
    }

    /// The names of a difference's callers. `known` has those of the last one, to be used again.
    fn follow_path<'a>(
        &'a self,
        difference: &Difference,
        known: &mut Vec<(Side, Position, &'a str)>,
    ) -> io::Result<()> {
        let side = difference.change.side();
        let run = self.runs[side as usize];
        let shared = known.iter().zip(&difference.callers);
        let shared =
            shared.take_while(|(known, caller)| known.0 == side && known.1 == **caller).count();
        known.truncate(shared);
        for caller in &difference.callers[shared..] {
            let function = Cursor::at(run, *caller)?.token().expect("a token").function;
            known.push((side, *caller, &run.functions[function as usize].0.function));
        }
        Ok(())
    }

    /// Writes an object a line.
    pub fn write_json(&self, writer: &mut dyn Write) -> io::Result<()> {
        let mut path = Vec::new();
        for difference in &self.earliest {
            let change = difference.change;
            let call = Call::read(self.run_of(change), change.call())?;
            let mut out = Vec::new();
            out.text("{\"kind\":");
            json_string(
                &mut out,
                match change {
                    Change::Value { part: Part::Result, .. } => "result",
                    Change::Value { .. } => "argument",
                    Change::Only { side: Side::Good, .. } => "only-good",
                    Change::Only { side: Side::Bad, .. } => "only-bad",
                },
            );
            out.text(",\"function\":");
            json_string(&mut out, &call.name.function);
            if let Some(line) = call.name.line {
                out.display(format_args!(",\"line\":{line}"));
            }
            out.text(",\"path\":[");
            self.follow_path(difference, &mut path)?;
            out.joined(&path, ",", |out, (_, _, name)| json_string(out, name));
            out.push(b']');
            if let Change::Value { calls, part } = change {
                push_json_values(&mut out, &self.read_both(calls)?, part);
            } else if let Some(result) = &call.end.result {
                out.text(",\"value\":");
                json_value(&mut out, result);
            }
            let track = &self.run_of(change).tracks[change.call().track as usize];
            out.display(format_args!(",\"pid\":{},\"tid\":{}", track.thread.pid, track.thread.tid));
            out.text(",\"args\":");
            json_object(&mut out, call.start.args.iter().map(|(name, value)| (&**name, value)));
            out.text("}\n");
            writer.write_all(&out)?;
        }
        writer.flush()
    }

    /// Writes the first difference in values and the first in flow with their callers, and then all
    /// in brief.
    pub fn write_text(&self, writer: &mut dyn Write, style: Style) -> io::Result<()> {
        let firsts = [("values", &self.first_in_values), ("flow", &self.first_in_flow)];
        let mut firsts: Vec<(&str, &Difference)> =
            firsts.into_iter().filter_map(|(what, first)| Some((what, first.as_ref()?))).collect();
        firsts.sort_by_key(|(_, first)| first.order);
        let mut page = Page { out: Vec::new(), style };
        for (what, first) in &firsts {
            self.push_first(&mut page, what, first)?;
        }
        if self.count > firsts.len() as u64 && !self.earliest.is_empty() {
            page.line(0, |out| {
                style.paint(out, Colour::Notice, |out| out.text("All differences, in order"))
            });
            self.write_all(&mut page, writer)?;
        }
        writer.write_all(&page.out)?;
        writer.flush()
    }

    fn push_first(&self, page: &mut Page, what: &str, difference: &Difference) -> io::Result<()> {
        let style = page.style;
        page.line(0, |out| {
            style.paint(out, Colour::Notice, |out| {
                out.display(format_args!("First difference in {what}, in "));
                self.push_thread(out, difference.change);
            });
        });
        let hidden = difference.callers.len().saturating_sub(CALLERS_SHOWN);
        if hidden > 0 {
            page.line(1, |out| out.text("…"));
        }
        let shown = &difference.callers[hidden..];
        for (depth, caller) in shown.iter().enumerate() {
            let caller = Call::read(self.run_of(difference.change), *caller)?;
            page.line(1 + depth, |out| caller.push_start(out, style));
        }
        self.push_change(page, difference.change, shown.len())?;
        page.out.push(b'\n');
        Ok(())
    }

    fn write_all(&self, page: &mut Page, writer: &mut dyn Write) -> io::Result<()> {
        let style = page.style;
        let is_same_run = |a: &Difference, b: &Difference| match (a.change, b.change) {
            (Change::Only { side, call }, Change::Only { side: other, call: next }) => {
                side == other && call.track == next.track && a.callers == b.callers
            }
            _ => false,
        };
        let mut path = Vec::new();
        let mut last_heading = Vec::new();
        for differences in self.earliest.chunk_by(is_same_run) {
            let first = &differences[0];
            self.follow_path(first, &mut path)?;
            let mut heading = Vec::new();
            push_name(
                &mut heading,
                &self.run_of(first.change).tracks[first.change.call().track as usize].comm,
            );
            let hidden = path.len().saturating_sub(CALLERS_SHOWN);
            if hidden > 0 {
                heading.text(" > …");
            }
            for (_, _, name) in &path[hidden..] {
                heading.text(" > ");
                push_name(&mut heading, name);
            }
            if heading != last_heading {
                page.line(0, |out| style.paint(out, Colour::Faint, |out| out.extend(&heading)));
                last_heading = heading;
            }
            for difference in differences.iter().take(CALLS_SHOWN) {
                self.push_change(page, difference.change, 0)?;
            }
            if let more @ 1.. = differences.len().saturating_sub(CALLS_SHOWN) {
                page.marked(first.change.side(), 0, |out| {
                    out.display(format_args!("... and {more} more"))
                });
            }
            writer.write_all(&std::mem::take(&mut page.out))?;
        }
        Ok(())
    }

    fn push_thread(&self, out: &mut Vec<u8>, change: Change) {
        let track = &self.run_of(change).tracks[change.call().track as usize];
        push_name(out, &track.comm);
        out.display(format_args!("/{}", track.thread.tid));
        if let Some(id) = track.goroutine {
            out.display(format_args!(":g{id}"));
        }
    }

    fn push_change(&self, page: &mut Page, change: Change, depth: usize) -> io::Result<()> {
        let style = page.style;
        let Change::Value { calls, part } = change else {
            let call = Call::read(self.run_of(change), change.call())?;
            page.marked(change.side(), depth, |out| call.push_whole(out, style));
            return Ok(());
        };
        let calls = self.read_both(calls)?;
        let name = calls[0].name_of(part);
        page.line(0, |out| {
            out.text("~ ");
            out.resize(out.len() + 2 * depth, b' ');
            calls[1].push_start(out, style);
        });
        for (side, call) in [Side::Good, Side::Bad].into_iter().zip(&calls) {
            page.marked(side, depth + 1, |out| {
                push_name(out, name.unwrap_or(""));
                out.text(if name.is_some() { "=" } else { "= " });
                match call.value(part, name) {
                    Some(value) => text_value(out, value),
                    None if call.is_unwound() => out.text(call.end.unwound.trim_start()),
                    None => out.text("<returned>"),
                }
                if name.is_none() {
                    call.push_errno(out);
                }
            });
        }
        Ok(())
    }
}

fn push_json_values(out: &mut Vec<u8>, calls: &[Call<'_>; 2], part: Part) {
    let name = calls[0].name_of(part);
    if let Some(name) = name {
        out.text(",\"name\":");
        json_string(out, name);
    }
    for (field, call) in [",\"good\":", ",\"bad\":"].into_iter().zip(calls) {
        out.text(field);
        match call.value(part, name) {
            Some(value) => json_value(out, value),
            None => out.display(format_args!("{{\"unwound\":{}}}", call.is_unwound())),
        }
    }
}

/// Lines of text that are not written yet.
struct Page {
    out: Vec<u8>,
    style: Style,
}

impl Page {
    fn line(&mut self, depth: usize, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.out.len();
        self.out.resize(start + 2 * depth, b' ');
        write(&mut self.out);
        self.style.end_line(&mut self.out, start);
    }

    /// A line about one run, with the mark that `diff` gives an old line or a new one.
    fn marked(&mut self, side: Side, depth: usize, write: impl FnOnce(&mut Vec<u8>)) {
        let style = self.style;
        self.line(0, |out| {
            match side {
                Side::Good => style.paint(out, Colour::Good, |out| out.text("- ")),
                Side::Bad => style.paint(out, Colour::Error, |out| out.text("+ ")),
            }
            out.resize(out.len() + 2 * depth, b' ');
            write(out);
        });
    }
}
