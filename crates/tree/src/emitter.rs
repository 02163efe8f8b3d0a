//! The last stage: decodes the values of what is shown, and hands events to the sink.

use std::io;
use std::rc::Rc;

use crate::{Event, EventKind, Sink};
use callscope_arch::Registers;
use callscope_model::{Architecture, Plan, ReadMap, Readings, Role, Thread, Value, decode};
use smallvec::SmallVec;

use crate::definitions::{KnownFunction, Payload, reads_of};
use crate::filter::{Values, Verdict, is_error};
use crate::symbols::Symbols;

type Args<'a> = SmallVec<[(&'a str, Value); 8]>;

/// A thread under one of its names.
pub(crate) struct Owner {
    pub thread: Thread,
    pub comm: Box<str>,
    /// The filter lets its calls through.
    pub shown: bool,
}

/// How a call ended.
#[derive(Clone, Copy)]
pub(crate) enum Ending {
    /// At one of its own exits.
    Returned,
    /// At an exit of a function that it tail-called.
    ReturnedByCallee,
    /// It must have returned, but no record says with what, for this reason.
    Unobserved(&'static str),
    Unwound,
}

#[derive(Clone, Copy)]
pub(crate) enum StepKind {
    Call,
    Hit,
    End { ending: Ending, duration_ns: u64 },
}

/// An event whose values are not decoded yet.
#[derive(Clone, Copy)]
pub(crate) struct Step<'a> {
    pub kind: StepKind,
    pub time_ns: u64,
    pub function: &'a Rc<KnownFunction>,
    pub payload: Option<Payload<'a>>,
}

/// Where in the tree an event goes.
pub(crate) struct Position<'a> {
    pub owner: &'a Owner,
    pub lane: u64,
    pub goroutine: Option<u64>,
    pub depth: u32,
}

pub(crate) struct Emitter<S> {
    pub sink: S,
    pub symbols: Symbols,
    /// Of the traced processor.
    pub registers: &'static Registers,
    /// When the trace started.
    pub start_ns: u64,
    pub calls: u64,
    wants_values: bool,
}

impl<S: Sink> Emitter<S> {
    pub fn new(sink: S) -> Self {
        let wants_values = sink.wants_values();
        let symbols = Symbols::default();
        Emitter {
            sink,
            symbols,
            registers: Registers::of(Architecture::HOST),
            start_ns: 0,
            calls: 0,
            wants_values,
        }
    }

    #[inline(always)]
    pub fn emit(&mut self, step: Step<'_>, at: Position<'_>) -> io::Result<()> {
        let kind = match step.kind {
            StepKind::Call => {
                self.calls += 1;
                EventKind::Call
            }
            StepKind::End { ending: Ending::Unwound, duration_ns } => {
                EventKind::Unwind { duration_ns }
            }
            StepKind::End { duration_ns, .. } => EventKind::Return { duration_ns, value: None },
            StepKind::Hit => match step.payload.map(|payload| &payload.site().role) {
                Some(Role::Hit { file, line, inlined }) => {
                    EventKind::Hit { file: file.clone(), line: *line, inlined: *inlined }
                }
                _ => EventKind::Hit { file: None, line: None, inlined: false },
            },
        };
        let mut event = Event {
            kind,
            time_ns: step.time_ns.saturating_sub(self.start_ns),
            thread: at.owner.thread,
            comm: &at.owner.comm,
            lane: at.lane,
            goroutine: at.goroutine,
            function_id: step.function.id,
            function: &step.function.function,
            depth: at.depth,
            args: &[],
        };
        if !self.wants_values {
            return self.sink.event(&event);
        }
        let mut args = Args::new();
        let result = self.decode(step, at.owner, &mut args);
        if let EventKind::Return { value, .. } = &mut event.kind {
            *value = result;
        }
        event.args = &args;
        self.sink.event(&event)
    }

    /// Whether `verdict` holds for a call or a hit, by the values at its start.
    pub fn holds_on_entry(&mut self, verdict: &Verdict, call: Step<'_>, owner: &Owner) -> bool {
        let mut args = Args::new();
        if let Verdict::Depends(_) = verdict {
            self.decode(call, owner, &mut args);
        }
        verdict.holds(&Values { args: &args, result: None, comm: &owner.comm })
    }

    /// Whether a call passes the tests that wait for its end.
    pub fn passes_at_end(
        &mut self,
        [call, end]: [Step<'_>; 2],
        owner: &Owner,
        only_errors: bool,
    ) -> bool {
        let known = call.function;
        if let Some(read) = known.function.exit.keep_if {
            let word = |payload| with_exit_readings(known, payload, |exit| exit.word(read));
            // A condition that a tail call has put out of reach hides nothing.
            let is_untestable =
                matches!(end.kind, StepKind::End { ending: Ending::ReturnedByCallee, .. })
                    && !survives_tail_call(self.registers, &known.function.exit.plan, read);
            if !is_untestable && end.payload.and_then(word).unwrap_or(0) == 0 {
                return false;
            }
        }
        let mut args = Args::new();
        if let Verdict::Depends(_) = known.shown {
            self.decode(call, owner, &mut args);
        } else if !only_errors {
            return true;
        }
        let result = self.decode(end, owner, &mut args);
        let values = Values { args: &args, result: result.as_ref(), comm: &owner.comm };
        known.shown.holds(&values) && (!only_errors || values.result.is_some_and(is_error))
    }

    /// Appends the step's named values to `args`, and gives its result.
    #[inline(always)]
    fn decode<'a>(&mut self, step: Step<'a>, owner: &Owner, args: &mut Args<'a>) -> Option<Value> {
        let mut name_code = |address| self.symbols.name(owner.thread.pid, address);
        let exit = &step.function.function.exit;
        let StepKind::End { ending, .. } = step.kind else {
            let payload = step.payload?;
            let readings = payload.readings();
            for field in &payload.site().capture.args {
                args.push((&field.name, decode(field, &readings, &mut name_code)));
            }
            return None;
        };
        if let Ending::Unobserved(why) = ending {
            let unavailable = || Value::Unavailable(why.into());
            args.extend(exit.args.iter().map(|field| (&*field.name, unavailable())));
            return exit.value.as_ref().map(|_| unavailable());
        }
        with_exit_readings(step.function, step.payload?, |readings| {
            for field in &exit.args {
                let holds = matches!(ending, Ending::Returned)
                    || reads_of(field)
                        .all(|read| survives_tail_call(self.registers, &exit.plan, read));
                let gone = || Value::Unavailable("the function left by a tail call".into());
                args.push((
                    &field.name,
                    if holds { decode(field, readings, &mut name_code) } else { gone() },
                ));
            }
            exit.value.as_ref().map(|field| decode(field, readings, &mut name_code))
        })
    }
}

/// Whether a read of a function's exit means the same at the exit of one that it tail-called.
fn survives_tail_call(registers: &Registers, exit: &Plan, read: usize) -> bool {
    exit.reads.get(read).is_none_or(|read| registers.survives_tail_call(read))
}

/// Lends the readings of any return site's record, indexed as in the exit plan of `function`.
#[inline(always)]
fn with_exit_readings<T>(
    function: &KnownFunction,
    payload: Payload<'_>,
    read: impl FnOnce(&Readings<'_>) -> T,
) -> T {
    let foreign;
    let map = if payload.site().function == Some(function.id) {
        &payload.known.exit_reads
    } else {
        foreign = ReadMap::new(&function.function.exit.plan, &payload.site().capture.plan);
        &foreign
    };
    read(&payload.readings().mapped(map))
}
