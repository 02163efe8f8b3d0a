//! The `json` format: an object a line.

use std::io;

use callscope_model::{
    Crash, Exit, Function, Nanos, Provider, StackFrame, Summary, Thread, Value, Waker, dynamic,
};
use callscope_tree::{End, Event, EventKind, Happening, Loss, OffCpu, Outcome, Sink};

use super::{Output, PerFunction, PerThread};
use crate::json::{json_object, json_string, json_value};
use crate::life::{event_name, push_exit_field, push_milestone_field};
use crate::units::Append;
use callscope_names::errno_name;

/// The name of the list of `printf`'s arguments, which has a field of its own.
const VARIADIC: &str = "...";

pub(super) struct JsonPrinter {
    output: Output,
    functions: PerFunction,
    thread: PerThread,
    shows_milestones: bool,
}

impl JsonPrinter {
    pub fn new(output: Output, shows_milestones: bool) -> Self {
        JsonPrinter {
            output,
            functions: PerFunction::default(),
            thread: PerThread::default(),
            shows_milestones,
        }
    }

    /// Writes the fields that every event has.
    #[inline]
    fn begin(&mut self, event: &str, time: Nanos, who: (Thread, &str, Option<u64>)) {
        let out = &mut self.output.bytes;
        out.text("{\"event\":\"");
        out.text(event);
        out.text("\",\"time_ns\":");
        out.number(time.0);
        let (Thread { pid, tid }, comm, goroutine) = who;
        out.extend_from_slice(self.thread.get(who, |out| {
            out.display(format_args!(",\"pid\":{pid},\"tid\":{tid}"));
            push_string_field(out, "comm", comm);
            if let Some(goroutine) = goroutine {
                out.display(format_args!(",\"goroutine\":{goroutine}"));
            }
        }));
    }
}

impl Sink for JsonPrinter {
    fn event(&mut self, event: &Event<'_>) -> io::Result<()> {
        let name = match event.kind {
            EventKind::Call(_) => "call",
            EventKind::End(End { outcome: Outcome::Returned(_), .. }) => "return",
            EventKind::End(End { outcome: Outcome::Unwound(_), .. }) => "unwind",
            EventKind::Hit { .. } => "hit",
        };
        self.begin(name, event.time, (event.thread, event.comm, event.goroutine()));
        let out = &mut self.output.bytes;
        out.extend_from_slice(self.functions.get(event, push_function));
        out.text(",\"depth\":");
        out.number(event.depth);
        if let Some(context) = event.interrupt() {
            push_string_field(out, "interrupt", context);
        }
        match &event.kind {
            EventKind::Call(_) => {}
            EventKind::End(end) => {
                out.text(",\"duration_ns\":");
                out.number(end.duration.0);
                if let Some(value) = end.result() {
                    push_result(out, value, end.errno);
                }
                if let Outcome::Unwound(cause) = end.outcome {
                    push_string_field(out, "cause", cause.word().unwrap_or("unknown"));
                }
            }
            EventKind::Hit { file, line, inlined } => {
                if let Some(file) = file {
                    push_string_field(out, "file", file);
                }
                if let Some(line) = line {
                    out.display(format_args!(",\"line\":{line}"));
                }
                if *inlined {
                    out.text(",\"inlined\":true");
                }
            }
        }
        let args = if push_interpreter_field(out, event) { &[] } else { event.args };
        out.text(",\"args\":");
        let named = args.iter().filter(|(name, _)| *name != VARIADIC);
        json_object(out, named.map(|(name, value)| (*name, value)));
        if let Some((_, values)) = args.iter().find(|(name, _)| *name == VARIADIC) {
            out.text(",\"varargs\":");
            json_value(out, values);
        }
        push_decoded(out, args);
        out.text("}\n");
        self.output.write_if_full()
    }

    fn lost(&mut self, Loss { thread, comm, time, count }: Loss<'_>) -> io::Result<()> {
        self.begin("lost", time, (thread, comm, None));
        self.output.bytes.display(format_args!(",\"count\":{count}}}\n"));
        self.output.write_if_full()
    }

    fn milestone(&mut self, happening: Happening<'_>) -> io::Result<()> {
        if !self.shows_milestones {
            return Ok(());
        }
        let Happening { milestone, thread, comm, time, .. } = happening;
        self.begin(event_name(milestone), time, (thread, comm, None));
        self.output.bytes.push(b',');
        push_milestone_field(&mut self.output.bytes, milestone);
        self.output.bytes.text("}\n");
        self.output.write_if_full()
    }

    fn off_cpu(&mut self, OffCpu { span, thread, comm, depth, .. }: OffCpu<'_>) -> io::Result<()> {
        self.begin("offcpu", span.start, (thread, comm, None));
        let out = &mut self.output.bytes;
        out.display(format_args!(",\"depth\":{depth},\"duration_ns\":{}", span.duration().0));
        push_string_field(out, "state", span.state.word());
        if let Some(waker) = &span.waker {
            push_waker(out, waker);
        }
        out.text("}\n");
        self.output.write_if_full()
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.write_all()
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        let Summary { calls, lost, probed, skipped, .. } = summary;
        let out = &mut self.output.bytes;
        out.display(format_args!(
            "{{\"event\":\"summary\",\"calls\":{calls},\"lost\":{lost},\"probed\":{probed},\"skipped\":["
        ));
        out.joined(skipped, ",", |out, refusal| {
            out.text("{\"function\":");
            json_string(out, &refusal.function);
            push_string_field(out, "object", &refusal.object);
            push_string_field(out, "reason", refusal.reason.word());
            push_string_field(out, "message", &refusal.message);
            push_string_field(out, "remedy", &refusal.remedy);
            out.push(b'}');
        });
        out.push(b']');
        if let Some(exit) = summary.exit {
            push_exit(out, exit, summary);
        }
        if !summary.crashes.is_empty() {
            out.text(",\"crashes\":[");
            out.joined(&summary.crashes, ",", |out, crash| push_crash(out, crash));
            out.push(b']');
        }
        out.text("}\n");
        self.output.write_all()
    }
}

/// Appends how the command ended, and where if it crashed.
fn push_exit(out: &mut Vec<u8>, exit: Exit, summary: &Summary) {
    out.text(",\"exit\":{");
    push_exit_field(out, exit);
    let is_commands = |crash: &Crash| Some(crash.thread.pid) == summary.command_pid;
    if let Exit::Killed(signal) = exit
        && let Some(crash) = summary.crashes.iter().find(|crash| is_commands(crash))
        && crash.signal == signal.to_string()
    {
        if let Some(address) = crash.address {
            push_string_field(out, "address", &format!("{address:#x}"));
        }
        if let Some(innermost) = crash.stack.first() {
            json_place(out, innermost);
        }
    }
    out.push(b'}');
}

/// Appends the fields that say where in the source a frame is, as far as they are known.
pub fn json_place(out: &mut Vec<u8>, frame: &StackFrame) {
    let StackFrame { object, function, file, line, .. } = frame;
    for (name, text) in [("object", object), ("function", function), ("file", file)] {
        if let Some(text) = text {
            push_string_field(out, name, text);
        }
    }
    if let Some(line) = line {
        out.display(format_args!(",\"line\":{line}"));
    }
}

fn push_crash(out: &mut Vec<u8>, Crash { thread, comm, signal, address, stack }: &Crash) {
    out.display(format_args!("{{\"pid\":{},\"tid\":{}", thread.pid, thread.tid));
    push_string_field(out, "comm", comm);
    push_string_field(out, "signal", signal);
    if let Some(address) = address {
        push_string_field(out, "address", &format!("{address:#x}"));
    }
    out.text(",\"stack\":[");
    out.joined(stack, ",", |out, frame| {
        out.display(format_args!("{{\"pc\":\"{:#x}\"", frame.pc));
        json_place(out, frame);
        out.push(b'}');
    });
    out.text("]}");
}

fn push_waker(out: &mut Vec<u8>, waker: &Waker) {
    let (Thread { pid, tid }, comm) = waker.identity();
    out.display(format_args!(",\"waker\":{{\"pid\":{pid},\"tid\":{tid}"));
    push_string_field(out, "comm", comm);
    if !matches!(waker, Waker::Thread(..)) {
        push_string_field(out, "interrupt", comm);
    }
    out.push(b'}');
}

fn push_function(out: &mut Vec<u8>, function: &Function) {
    push_string_field(out, "function", &function.name);
    push_string_field(out, "object", &function.object);
    push_string_field(out, "space", function.space.word());
    if function.provider == Provider::Python {
        push_string_field(out, "language", "python");
        if let Some((file, line)) = function.file.as_ref().zip(function.line) {
            push_string_field(out, "file", file);
            out.display(format_args!(",\"line\":{line}"));
        }
    }
}

/// What an interpreter says of a resumption or an exception is a field of its own, not an argument.
fn push_interpreter_field(out: &mut Vec<u8>, event: &Event<'_>) -> bool {
    let is_unwind = matches!(event.kind, EventKind::End(End { outcome: Outcome::Unwound(_), .. }));
    let (name, value) = match event.args {
        _ if event.function.provider != Provider::Python => return false,
        [(dynamic::RESUMED, value)] => (",\"resumed\":", value),
        [(dynamic::EXCEPTION, value)] if is_unwind => (",\"exception\":", value),
        _ => return false,
    };
    out.text(name);
    json_value(out, value);
    true
}

/// What the addresses in `args` point to, where the tree shows that instead.
fn push_decoded(out: &mut Vec<u8>, args: &[(&str, Value)]) {
    let decoded = args.iter().filter_map(|(name, value)| match value {
        Value::Described { data, shown } => match (&**data, &**shown) {
            (Value::Pointer(_), Value::List { .. } | Value::Struct(_)) => Some((*name, &**shown)),
            _ => None,
        },
        _ => None,
    });
    let mut decoded = decoded.peekable();
    if decoded.peek().is_some() {
        out.text(",\"decoded\":");
        json_object(out, decoded);
    }
}

fn push_result(out: &mut Vec<u8>, value: &Value, errno: Option<i32>) {
    out.text(",\"value\":");
    json_value(out, value);
    if let Some(name) = errno.and_then(errno_name) {
        push_string_field(out, "errno", name);
    }
}

fn push_string_field(out: &mut Vec<u8>, name: &str, text: &str) {
    out.display(format_args!(",\"{name}\":"));
    json_string(out, text);
}
