//! The `tree` format.
//!
//! A call's line is written as if the call had callees. If its end comes next, the line is
//! rewritten in the output buffer as a leaf, so the last line is held back until the next event.

use std::io;
use std::time::{Duration, Instant};

use callscope_model::{Exit, Function, Milestone, Nanos, Space, Summary, Thread, Value};
use callscope_tree::{CallId, End, Event, EventKind, Happening, Loss, OffCpu, Outcome, Sink};
use rustc_hash::FxHashSet;
use unicode_width::UnicodeWidthStr;

use super::fold::{Edit, Finished, Folded, Folder};
use super::{CHUNK, Output, PerFunction, PerThread, Who, push_indent};
use crate::brief::brief_value;
use crate::escape::{escape, push_name};
use crate::life::{milestone_text, unwound_text};
use crate::scheduling::span_text;
use crate::style::{Colour, Style};
use crate::text::{text_result, text_value};
use crate::units::{Append, count_text, duration_field, duration_text, right_align};

const HEADER: &str = "      TIME  DURATION  THREAD";
/// Nothing is held back across a pause this long between events. A replay sees the pause in their
/// times and a live trace sees it on the clock, so both print a blocked call on two lines.
const PAUSE: Duration = Duration::from_millis(1500);
/// How long text is held back from someone who is watching.
const GLANCE: Duration = Duration::from_millis(100);

/// How long flushes have come with no event between them.
#[derive(Clone, Copy)]
enum Silence {
    None,
    Since(Instant),
    /// Long enough, but only the next flush proves that no earlier event was on its way.
    Long,
}

/// The last line, which is a call's and has no ending yet.
struct Unfinished {
    start: usize,
    /// Where its duration goes.
    duration_at: usize,
}

/// The columns before the text of a line, which many lines in a row share, and then spaces.
#[derive(Default)]
struct Margin {
    microsecond: Option<u64>,
    text: Vec<u8>,
    /// The bytes before the spaces.
    width: usize,
    duration_at: usize,
}

impl Margin {
    const INDENT: usize = 128;
}

pub(super) struct TreePrinter {
    output: Output,
    style: Style,
    names: PerFunction,
    thread: PerThread,
    margin: Margin,
    /// The thread column only ever widens.
    thread_width: usize,
    /// Whose lines the last ones were.
    lane: Option<(u64, Thread)>,
    /// The processes that have had events since they began or called exec.
    processes: FxHashSet<u32>,
    unfinished: Option<Unfinished>,
    folder: Folder,
    /// The time of the last event.
    last: Nanos,
    silence: Silence,
}

impl TreePrinter {
    pub fn new(output: Output, style: Style) -> Self {
        TreePrinter {
            output,
            style,
            names: PerFunction::default(),
            thread: PerThread::default(),
            margin: Margin::default(),
            thread_width: 0,
            lane: None,
            processes: FxHashSet::default(),
            unfinished: None,
            folder: Folder::default(),
            last: Nanos(0),
            silence: Silence::None,
        }
    }

    /// Writes the columns before the text of a line, and its indent.
    #[inline(always)]
    fn begin(&mut self, time: Nanos, who: Who<'_>, depth: u32) -> Unfinished {
        if self.margin.microsecond != Some(time.0 / 1000) || !self.thread.is_for(who) {
            self.renew_margin(time, who);
        }
        let start = self.output.position();
        let Margin { text, width, duration_at, .. } = &self.margin;
        match text.get(..width + 2 * depth as usize) {
            Some(indented) => self.output.bytes.extend_from_slice(indented),
            None => {
                self.output.bytes.extend_from_slice(&text[..*width]);
                push_indent(&mut self.output.bytes, depth, 2);
            }
        }
        Unfinished { start, duration_at: start + duration_at }
    }

    #[inline(never)]
    fn renew_margin(&mut self, time: Nanos, who: Who<'_>) {
        if self.output.position() == 0 {
            self.style.paint(&mut self.output.bytes, Colour::Faint, |out| out.text(HEADER));
            self.style.end_line(&mut self.output.bytes, 0);
        }
        let Margin { microsecond, text, width, duration_at } = &mut self.margin;
        text.clear();
        *microsecond = Some(time.0 / 1000);
        *duration_at = push_time(text, &self.style, time);
        let (Thread { tid, .. }, comm, goroutine) = who;
        text.extend_from_slice(self.thread.get(who, |out| {
            let goroutine = goroutine.map(|id| format!(":g{id}")).unwrap_or_default();
            let label = format!("{}/{tid}{goroutine}", escape(comm));
            self.thread_width = self.thread_width.max(label.width());
            self.style.paint(out, Colour::Faint, |out| out.text(&label));
            out.resize(out.len() + 2 + self.thread_width - label.width(), b' ');
        }));
        *width = text.len();
        text.extend_from_slice(&[b' '; Margin::INDENT]);
    }

    /// Writes a line up to the end of its function's name, with `sign` before the name.
    #[inline(always)]
    fn begin_event(&mut self, event: &Event<'_>, sign: &str) -> Unfinished {
        let who = (event.thread, event.comm, event.goroutine());
        let line = self.begin(event.time, who, event.depth);
        let out = &mut self.output.bytes;
        if event.function.space == Space::Kernel {
            self.style.paint(out, Colour::Kernel, |out| match event.interrupt() {
                Some(context) => out.display(format_args!("[k {context}] ")),
                None => out.text("[k] "),
            });
        }
        out.text(sign);
        out.extend_from_slice(self.names.get(event, |out, Function { name, space, .. }| {
            let colour = if *space == Space::Kernel { Colour::Kernel } else { Colour::Bold };
            self.style.paint(out, colour, |out| push_name(out, name));
        }));
        line
    }

    /// The last `ending` bytes are worth more than those before them, if the line must be cut.
    #[inline]
    fn end_line(&mut self, line: &Unfinished, ending: usize) {
        self.style.end_line_keeping(
            &mut self.output.bytes,
            line.start - self.output.written,
            ending,
        );
    }

    /// The last call is not a leaf.
    #[inline]
    fn open_block(&mut self) {
        if let Some(line) = self.unfinished.take() {
            self.output.bytes.text(" {");
            self.end_line(&line, " {".len());
            self.folder.open(line.start);
        }
    }

    #[inline]
    fn end_call(&mut self, event: &Event<'_>, end: &End) {
        let (line, text_start, callees) = match self.unfinished.take() {
            Some(leaf) => {
                let start = leaf.start;
                (leaf, Some(start), 0)
            }
            None => {
                let (start, callees, edit) = self.folder.close();
                self.edit(edit);
                (self.begin_event(event, "} "), start, callees)
            }
        };
        let out = &mut self.output.bytes;
        let duration_at = line.duration_at - self.output.written;
        out[duration_at..][..8].copy_from_slice(&duration_field(end.duration.0));
        let ending_at = out.len();
        let ending = push_ending(out, &self.style, event, end);
        self.end_line(&line, self.output.bytes.len() - ending_at);
        let call = Finished {
            identity: u64::from(event.function_id.0) | ending << 32,
            time: event.time.since(end.duration),
            duration: Some(end.duration),
        };
        self.fold(call, callees, text_start, event.depth);
    }

    fn hit(&mut self, event: &Event<'_>, file: Option<&str>, number: Option<u32>, inlined: bool) {
        self.open_block();
        let line = self.begin_event(event, "@ ");
        let out = &mut self.output.bytes;
        push_arguments(out, &self.style, event.args);
        self.style.paint(out, Colour::Faint, |out| {
            out.text(if inlined { " inlined" } else { "" });
            if let (Some(file), Some(number)) = (file, number) {
                out.text(" at ");
                push_name(out, file.rsplit('/').next().unwrap_or(file));
                out.display(format_args!(":{number}"));
            }
        });
        self.end_line(&line, 0);
        let identity = u64::from(event.function_id.0) | !u64::from(number.unwrap_or(0)) << 32;
        let hit = Finished { identity, time: event.time, duration: None };
        self.fold(hit, 0, Some(line.start), event.depth);
    }

    #[inline]
    fn fold(&mut self, call: Finished, callees: u64, start: Option<usize>, depth: u32) {
        if !self.style.unfolded {
            let edit = self.folder.add(call, callees, (start, self.output.position()), depth);
            self.edit(edit);
        }
    }

    #[inline]
    fn edit(&mut self, edit: Option<Edit>) {
        let written = self.output.written;
        match edit {
            None => {}
            Some(Edit::Remove(text)) => {
                self.output.bytes.drain(text.start - written..text.end - written);
            }
            Some(Edit::Insert(folded)) => {
                let at = folded.position - written;
                let line = self.folded_line(folded);
                self.output.bytes.splice(at..at, line);
            }
        }
    }

    #[cold]
    fn folded_line(&self, folded: Folded) -> Vec<u8> {
        let mut line = Vec::new();
        let duration_at = push_time(&mut line, &self.style, folded.time);
        line.extend_from_slice(&self.thread.text);
        push_indent(&mut line, folded.depth, 2);
        let mut text = match (folded.round_length, folded.durations) {
            (1, Some(_)) => format!("... {}", count_text(folded.count, "more such call")),
            (1, None) => format!("... {}", count_text(folded.count, "more such hit")),
            (length, _) => {
                format!("... {} of the last {length}", count_text(folded.count, "more round"))
            }
        };
        if let Some((total, longest)) = folded.durations {
            line[duration_at..][..8].copy_from_slice(&duration_field(total.0));
            text += &format!(", the longest {}", duration_text(longest.0));
        }
        self.style.paint(&mut line, Colour::Notice, |out| out.text(&text));
        self.style.end_line(&mut line, 0);
        line
    }

    /// Comes before each line of a lane.
    #[inline(always)]
    fn move_to(&mut self, lane: u64, thread: Thread, time: Nanos) {
        let lane = Some((lane, thread));
        let paused = time.since(self.last).0 >= PAUSE.as_nanos() as u64;
        self.last = time;
        self.silence = Silence::None;
        if self.lane != lane || paused || self.folder.holds_too_much(self.output.position()) {
            self.settle();
            self.lane = lane;
        }
    }

    /// Makes all the text so far final.
    fn settle(&mut self) {
        self.open_block();
        self.folder.reset().into_iter().for_each(|edit| self.edit(Some(edit)));
    }

    fn write_final_text(&mut self) -> io::Result<()> {
        let held_from = self.folder.held_from().or(self.unfinished.as_ref().map(|line| line.start));
        self.output.write_until(held_from.unwrap_or(self.output.position()))
    }
}

impl Sink for TreePrinter {
    fn event(&mut self, event: &Event<'_>) -> io::Result<()> {
        if self.lane != Some((event.lane, event.thread)) {
            self.processes.insert(event.thread.pid);
        }
        self.move_to(event.lane, event.thread, event.time);
        match &event.kind {
            EventKind::Call(_) => {
                self.open_block();
                self.unfinished = Some(self.begin_event(event, ""));
                push_arguments(&mut self.output.bytes, &self.style, event.args);
            }
            EventKind::End(end) => self.end_call(event, end),
            EventKind::Hit { file, line, inlined } => {
                self.hit(event, file.as_deref(), *line, *inlined);
            }
        }
        if self.output.bytes.len() < CHUNK { Ok(()) } else { self.write_final_text() }
    }

    fn lost(&mut self, Loss { thread, comm, time, count }: Loss<'_>) -> io::Result<()> {
        self.settle();
        let line = self.begin(time, (thread, comm, None), 0);
        self.style.paint(&mut self.output.bytes, Colour::Error, |out| {
            out.display(format_args!("!! {} lost", count_text(count, "event")));
        });
        self.end_line(&line, 0);
        self.output.write_if_full()
    }

    fn milestone(&mut self, happening: Happening<'_>) -> io::Result<()> {
        let Happening { milestone, thread, comm, time, depth, .. } = happening;
        if let Milestone::Exec { .. } | Milestone::Exit { .. } = milestone {
            let has_shown_calls = self.processes.remove(&thread.pid);
            // The success of a program that has made no traced call is of no interest.
            if !has_shown_calls && matches!(milestone, Milestone::Exit { exit: Exit::Code(0), .. })
            {
                return Ok(());
            }
        }
        let Some(text) = milestone_text(milestone) else { return Ok(()) };
        self.settle();
        let line = self.begin(time, (thread, comm, None), depth);
        self.style.paint(&mut self.output.bytes, Colour::Notice, |out| out.text(&text));
        self.end_line(&line, 0);
        self.output.write_if_full()
    }

    fn off_cpu(
        &mut self,
        OffCpu { span, thread, comm, lane, depth, .. }: OffCpu<'_>,
    ) -> io::Result<()> {
        self.move_to(lane, thread, span.end);
        self.open_block();
        let line = self.begin(span.start, (thread, comm, None), depth);
        let out = &mut self.output.bytes;
        let duration_at = line.duration_at - self.output.written;
        out[duration_at..][..8].copy_from_slice(&duration_field(span.duration().0));
        self.style.paint(out, Colour::Notice, |out| out.text(&span_text(span)));
        self.end_line(&line, 0);
        // No function has such an id.
        let identity = u64::from(u32::MAX) - span.state as u64;
        let finished = Finished { identity, time: span.start, duration: Some(span.duration()) };
        self.fold(finished, 0, Some(line.start), depth);
        if self.output.bytes.len() < CHUNK { Ok(()) } else { self.write_final_text() }
    }

    fn split(&mut self, _lane: u64, _calls: &[CallId], _new_lane: u64) -> io::Result<()> {
        self.settle();
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        let patience = if self.style.watched { GLANCE } else { PAUSE };
        self.silence = match self.silence {
            Silence::None => Silence::Since(Instant::now()),
            Silence::Since(start) if start.elapsed() < patience => self.silence,
            Silence::Since(_) => Silence::Long,
            Silence::Long => {
                self.settle();
                Silence::Long
            }
        };
        self.write_final_text()
    }

    fn finish(&mut self, _summary: &Summary) -> io::Result<()> {
        self.settle();
        self.output.write_all()
    }
}

/// Appends the time column and an empty duration column, and says where that is.
#[inline]
fn push_time(out: &mut Vec<u8>, style: &Style, time: Nanos) -> usize {
    let microseconds = time.0 / 1000;
    style.paint(out, Colour::Faint, |out| {
        if microseconds < 1_000_000_000 {
            let mut field = [b' '; 10];
            right_align(&mut field, microseconds, 6);
            out.extend_from_slice(&field);
        } else {
            out.display(format_args!(
                "{}.{:06}",
                microseconds / 1_000_000,
                microseconds % 1_000_000
            ));
        }
    });
    out.extend_from_slice(&[b' '; 12]);
    out.len() - 10
}

#[inline]
fn push_arguments(out: &mut Vec<u8>, style: &Style, args: &[(&str, Value)]) {
    out.push(b'(');
    out.joined(args, ", ", |out, (name, value)| {
        push_name(out, name);
        out.push(b'=');
        push_value(out, style, value);
    });
    out.push(b')');
}

#[inline]
fn push_value(out: &mut Vec<u8>, style: &Style, value: &Value) {
    if style.unfolded { text_value(out, value) } else { brief_value(out, value) }
}

/// Appends how a call ended, and gives a number for each kind of ending that must stand out.
#[inline]
fn push_ending(out: &mut Vec<u8>, style: &Style, event: &Event<'_>, end: &End) -> u64 {
    let kind = match &end.outcome {
        Outcome::Returned(None) => 0,
        Outcome::Returned(Some(value)) => {
            out.text(" = ");
            match end.errno {
                None => push_value(out, style, value),
                errno => style.paint(out, Colour::Error, |out| text_result(out, value, errno)),
            }
            u64::from(end.failed)
        }
        Outcome::Unwound(cause) => {
            style.paint(out, Colour::Notice, |out| out.text(&unwound_text(*cause)));
            2
        }
    };
    if !event.args.is_empty() {
        out.push(b' ');
        push_arguments(out, style, event.args);
    }
    kind
}
