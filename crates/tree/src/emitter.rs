//! The last stage: decodes the values of what is shown, and hands events to the sink.

use std::io;
use std::mem::ManuallyDrop;
use std::rc::Rc;

use callscope_arch::Registers;
use callscope_model::{
    Architecture, Expr, Nanos, Plan, Read, ReadMap, Readings, Shape, Span, Value, decode,
};
use smallvec::SmallVec;

use crate::definitions::{KnownFunction, Payload, reads_of};
use crate::failure::Convention;
use crate::filter::{Values, Verdict};
use crate::nesting::{Ending, Owner};
use crate::numbers::{Numbers, Room};
use crate::symbols::Symbols;
use crate::{CallId, End, Event, EventKind, OffCpu, Outcome, RuntimeLane, Sink, Spent};

type Args<'a> = SmallVec<[(&'a str, Value); 8]>;

#[derive(Clone, Copy)]
pub(crate) enum StepKind {
    Call,
    Hit,
    /// Its function is that of the innermost call, and its record holds the span.
    OffCpu,
    End {
        ending: Ending,
        duration: Nanos,
        spent: Spent,
    },
}

/// An event that has no place in the tree yet, and whose values are not decoded.
#[derive(Clone, Copy)]
pub(crate) struct Step<'a> {
    pub kind: StepKind,
    pub time: Nanos,
    pub function: &'a Rc<KnownFunction>,
    pub payload: Option<Payload<'a>>,
}

/// Where in the tree an event goes.
pub(crate) struct Position<'a> {
    pub owner: &'a Owner,
    pub lane: u64,
    pub runtime_lane: Option<RuntimeLane>,
    pub depth: u32,
    pub parent: Option<CallId>,
}

impl<'a> Position<'a> {
    /// The event of a step here, with no values yet, in a trace that began at `start`.
    #[inline(always)]
    fn event(&self, step: Step<'a>, start: Nanos, kind: impl FnOnce() -> EventKind) -> Event<'a> {
        Event {
            time: step.time.since(start),
            thread: self.owner.thread,
            comm: &self.owner.comm,
            cpu: step.payload.and_then(|payload| payload.record.cpu()),
            lane: self.lane,
            runtime_lane: self.runtime_lane,
            function_id: step.function.id,
            function: &step.function.function,
            depth: self.depth,
            parent: self.parent,
            args: &[],
            kind: kind(),
        }
    }
}

pub(crate) struct Emitter<S> {
    pub sink: S,
    pub symbols: Symbols,
    /// Of the traced processor.
    pub registers: &'static Registers,
    /// When the trace started.
    pub start: Nanos,
    /// How many calls have been given to the sink.
    pub calls: u64,
    /// Values of [`CallId::index`] that no lane holds.
    pub free_indexes: Vec<u32>,
    indexes_made: u32,
    wants_values: bool,
}

impl<S: Sink> Emitter<S> {
    pub fn new(sink: S) -> Self {
        Emitter {
            wants_values: sink.wants_values(),
            sink,
            symbols: Symbols::default(),
            registers: Registers::of(Architecture::HOST),
            start: Nanos(0),
            calls: 0,
            free_indexes: Vec::new(),
            indexes_made: 0,
        }
    }

    /// A value of [`CallId::index`] that no lane holds.
    pub fn take_index(&mut self) -> u32 {
        self.free_indexes.pop().unwrap_or_else(|| {
            self.indexes_made += 1;
            self.indexes_made - 1
        })
    }

    /// `kind` makes what the event is, with no values yet. It is called last, so that what it makes
    /// need not be moved. `numbers`, if given, must be those of the step's values.
    #[inline(always)]
    pub fn emit(
        &mut self,
        step: Step<'_>,
        at: Position<'_>,
        numbers: Option<&Numbers>,
        kind: impl FnOnce() -> EventKind,
    ) -> io::Result<()> {
        // Two separate events, so that one which an inlined sink only looks at is never stored.
        if !self.wants_values {
            let event = ManuallyDrop::new(at.event(step, self.start, kind));
            let outcome = self.sink.event(&event);
            // Nothing else owns memory, and dropping an event needs it stored.
            if let StepKind::Hit = step.kind {
                drop(ManuallyDrop::into_inner(event));
            }
            return outcome;
        }
        let mut room;
        let mut decoded;
        let mut event = at.event(step, self.start, kind);
        if let (Some(numbers), Some(payload)) = (numbers, step.payload)
            && numbers.are_in(payload.record.payload())
        {
            let words = payload.record.payload();
            let mut fields = &payload.site().capture.args;
            if let EventKind::End(End { outcome: Outcome::Returned(result), .. }) = &mut event.kind
            {
                numbers.decode_result(words, result);
                fields = &step.function.function.exit.args;
            }
            if !fields.is_empty() {
                room = Room::new();
                event.args = numbers.decode_args(fields, words, &mut room);
            }
        } else {
            decoded = Args::new();
            self.decode_event(step, at.owner, &mut event.kind, &mut decoded);
            event.args = &decoded;
        }
        if let EventKind::End(end) = &mut event.kind {
            end.failed = step.function.convention().has_failed(&end.outcome);
            if end.failed {
                end.errno = errno_of(step.function, step.payload, end.result());
            }
        }
        self.sink.event(&event)
    }

    /// Gives an end its result, and appends the values that are shown to `args`.
    #[inline(always)]
    fn decode_event<'a>(
        &mut self,
        step: Step<'a>,
        owner: &Owner,
        kind: &mut EventKind,
        args: &mut Args<'a>,
    ) {
        let result = self.decode(step, owner, args);
        if let EventKind::End(end) = kind {
            if let Outcome::Returned(value) = &mut end.outcome {
                *value = result;
            }
        } else if let Some(payload) = step.payload.filter(|it| it.known.has_optional_values) {
            let mut fields = payload.site().capture.args.iter();
            args.retain(|(_, value)| {
                let is_optional =
                    fields.next().is_some_and(|it| matches!(it.shape, Shape::Optional(_)));
                !is_optional || *value != Value::Null
            });
        }
    }

    /// A span is shown only inside a call.
    #[cold]
    pub fn emit_off_cpu(&mut self, step: Step<'_>, at: Position<'_>) -> io::Result<()> {
        let span = step.payload.and_then(|payload| Span::of(payload.record));
        let (Some(mut span), Some(parent)) = (span, at.parent) else { return Ok(()) };
        span.start = span.start.since(self.start);
        span.end = span.end.since(self.start);
        let Owner { thread, comm, .. } = at.owner;
        let Position { lane, depth, .. } = at;
        self.sink.off_cpu(OffCpu { span: &span, thread: *thread, comm, lane, depth, parent })
    }

    /// Whether `verdict` holds for a call or a hit, by the values at its start.
    pub fn holds_on_entry(&mut self, verdict: &Verdict, call: Step<'_>, owner: &Owner) -> bool {
        let Verdict::Depends(_) = verdict else { return matches!(verdict, Verdict::Always) };
        let mut args = Args::new();
        self.decode(call, owner, &mut args);
        let shapes = shapes_of(call);
        verdict.holds(&Values {
            args: &args,
            shapes: &shapes,
            result: None,
            duration: None,
            comm: &owner.comm,
        })
    }

    /// Whether a call passes the tests that wait for its end. The filter's probes do not apply to
    /// a call that `is_trigger`.
    pub fn passes_at_end(
        &mut self,
        [call, end]: [Step<'_>; 2],
        owner: &Owner,
        only_errors: bool,
        is_trigger: bool,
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
        if only_errors {
            let outcome = match end.kind {
                StepKind::End { ending: Ending::Unwound(cause), .. } => Outcome::Unwound(cause),
                _ => Outcome::Returned(self.decode(end, owner, &mut Args::new())),
            };
            if !known.convention().has_failed(&outcome) {
                return false;
            }
        }
        self.holds_at_end(&known.deferred_probe, [call, end], owner)
            && (is_trigger || self.holds_at_end(&known.shown, [call, end], owner))
    }

    /// Whether `verdict` holds for a call, by the values at its start and at its end.
    pub fn holds_at_end(
        &mut self,
        verdict: &Verdict,
        [call, end]: [Step<'_>; 2],
        owner: &Owner,
    ) -> bool {
        let Verdict::Depends(_) = verdict else { return matches!(verdict, Verdict::Always) };
        let exit = &call.function.function.exit;
        let mut args = Args::new();
        self.decode(call, owner, &mut args);
        let result = self.decode(end, owner, &mut args);
        let mut shapes = shapes_of(call);
        shapes.extend(exit.args.iter().map(|field| &field.shape));
        let result = result.as_ref().zip(exit.value.as_ref().map(|field| &field.shape));
        let duration = Some(end.time.since(call.time));
        verdict.holds(&Values { args: &args, shapes: &shapes, result, duration, comm: &owner.comm })
    }

    /// Appends the step's named values to `args`, and gives its result.
    #[inline(always)]
    fn decode<'a>(&mut self, step: Step<'a>, owner: &Owner, args: &mut Args<'a>) -> Option<Value> {
        let mut name_code = |address| self.symbols.name(owner.thread.pid, address);
        let exit = &step.function.function.exit;
        let ending = match step.kind {
            StepKind::End { ending, .. } if !matches!(ending, Ending::Unwound(_)) => ending,
            _ => {
                let payload = step.payload?;
                let readings = payload.readings();
                for field in &payload.site().capture.args {
                    args.push((&field.name, decode(field, &readings, &mut name_code)));
                }
                return None;
            }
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
                let value = if holds {
                    decode(field, readings, &mut name_code)
                } else {
                    Value::Unavailable("the function left by a tail call".into())
                };
                args.push((&field.name, value));
            }
            exit.value.as_ref().map(|field| decode(field, readings, &mut name_code))
        })
    }
}

/// The error number of a call that has failed.
fn errno_of(
    known: &KnownFunction,
    exit: Option<Payload<'_>>,
    result: Option<&Value>,
) -> Option<i32> {
    match (result?, known.convention()) {
        (Value::Errno(negated), _) => negated.checked_neg(),
        (Value::Signed(number), Convention::ErrorNumber) => i32::try_from(*number).ok(),
        _ if known.function.exit.plan.reads.contains(&Read::Word(Expr::Errno)) => {
            let payload = exit?;
            Some(payload.readings().word(payload.site().layout.errno?)? as i32)
        }
        _ => None,
    }
    .filter(|errno| *errno > 0)
}

/// The shapes of the values that a call or a hit has at its start.
fn shapes_of(step: Step<'_>) -> SmallVec<[&Shape; 8]> {
    let fields = step.payload.iter().flat_map(|payload| &payload.site().capture.args);
    fields.map(|field| &field.shape).collect()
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
