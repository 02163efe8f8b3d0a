//! Perfetto's trace format: track events in protobuf.

use std::io::{self, Write};

use callscope_model::{Span, Start, ThreadState, Value};
use prost::Message;
use rustc_hash::FxHashSet;

use crate::Output;
use crate::timeline::{Format, Mark, Phase, Track, notes_on};
use crate::values::Scalar;

const SEQUENCE: u32 = 1;
const SEQ_INCREMENTAL_STATE_CLEARED: u32 = 1;
/// Keeps the ids of process tracks apart from the others.
const PROCESS_TRACK: u64 = 1 << 32;
/// Perfetto takes thread states from the switches of CPUs. A trace has only some of those, so each
/// thread gets a made-up CPU, which it shares with the idle task. Perfetto allows this many.
const CPUS: usize = 1024;
const IDLE_TASK: &str = "swapper";

// The messages have the names and field numbers of Perfetto's `perfetto_trace.proto`.

/// Encoded traces may be joined end to end, so each packet is written as a trace of its own.
#[derive(Message)]
struct Trace {
    #[prost(message, required, tag = "1")]
    packet: TracePacket,
}

#[derive(Message)]
struct TracePacket {
    #[prost(message, optional, tag = "1")]
    ftrace_events: Option<FtraceEventBundle>,
    #[prost(uint64, optional, tag = "8")]
    timestamp: Option<u64>,
    #[prost(uint32, tag = "10")]
    trusted_packet_sequence_id: u32,
    #[prost(message, optional, tag = "11")]
    track_event: Option<TrackEvent>,
    #[prost(uint32, tag = "13")]
    sequence_flags: u32,
    #[prost(message, optional, tag = "60")]
    track_descriptor: Option<TrackDescriptor>,
}

#[derive(Message)]
struct FtraceEventBundle {
    #[prost(uint32, required, tag = "1")]
    cpu: u32,
    #[prost(message, repeated, tag = "2")]
    event: Vec<FtraceEvent>,
}

#[derive(Message)]
struct FtraceEvent {
    #[prost(uint64, required, tag = "1")]
    timestamp: u64,
    #[prost(uint32, required, tag = "2")]
    pid: u32,
    #[prost(message, required, tag = "4")]
    sched_switch: SchedSwitchFtraceEvent,
}

#[derive(Message)]
struct SchedSwitchFtraceEvent {
    #[prost(string, tag = "1")]
    prev_comm: String,
    #[prost(uint32, required, tag = "2")]
    prev_pid: u32,
    /// 0 is runnable, and 1 is sleeping.
    #[prost(int64, required, tag = "4")]
    prev_state: i64,
    #[prost(string, tag = "5")]
    next_comm: String,
    #[prost(uint32, required, tag = "6")]
    next_pid: u32,
}

#[derive(Message)]
struct TrackDescriptor {
    #[prost(uint64, tag = "1")]
    uuid: u64,
    #[prost(message, optional, tag = "3")]
    process: Option<ProcessDescriptor>,
    #[prost(message, optional, tag = "4")]
    thread: Option<ThreadDescriptor>,
}

#[derive(Message)]
struct ProcessDescriptor {
    #[prost(uint32, required, tag = "1")]
    pid: u32,
    #[prost(string, tag = "6")]
    process_name: String,
}

#[derive(Message)]
struct ThreadDescriptor {
    #[prost(uint32, required, tag = "1")]
    pid: u32,
    #[prost(uint32, required, tag = "2")]
    tid: u32,
    #[prost(string, tag = "5")]
    thread_name: String,
}

#[derive(Message)]
struct TrackEvent {
    #[prost(message, repeated, tag = "4")]
    debug_annotations: Vec<DebugAnnotation>,
    #[prost(int32, tag = "9")]
    r#type: i32,
    #[prost(uint64, tag = "11")]
    track_uuid: u64,
    #[prost(string, tag = "22")]
    categories: String,
    #[prost(string, tag = "23")]
    name: String,
}

#[derive(Message)]
struct DebugAnnotation {
    #[prost(oneof = "Plain", tags = "2, 3, 4, 5, 6, 7")]
    value: Option<Plain>,
    #[prost(string, tag = "10")]
    name: String,
    #[prost(message, repeated, tag = "11")]
    dict_entries: Vec<DebugAnnotation>,
    #[prost(message, repeated, tag = "12")]
    array_values: Vec<DebugAnnotation>,
}

#[derive(prost::Oneof)]
enum Plain {
    #[prost(bool, tag = "2")]
    Bool(bool),
    #[prost(uint64, tag = "3")]
    Uint(u64),
    #[prost(int64, tag = "4")]
    Int(i64),
    #[prost(double, tag = "5")]
    Double(f64),
    #[prost(string, tag = "6")]
    String(String),
    #[prost(uint64, tag = "7")]
    Pointer(u64),
}

fn annotation(name: &str, value: &Value) -> DebugAnnotation {
    let mut whole = DebugAnnotation { name: name.into(), ..DebugAnnotation::default() };
    let text = |text: &str| Value::Name(text.into());
    match value {
        // An empty one would look like no value at all, so it is shown as its JSON.
        Value::Struct(members) if !members.is_empty() => {
            whole.dict_entries = members.iter().map(|(name, it)| annotation(name, it)).collect();
        }
        Value::List { items, cut } if !items.is_empty() => {
            whole.array_values = items.iter().map(|item| annotation("", item)).collect();
            whole.array_values.extend(cut.then(|| annotation("", &text("…"))));
        }
        Value::Unavailable(why) => whole.dict_entries = vec![annotation("unavailable", &text(why))],
        _ => {
            whole.value = Some(match Scalar::of(value) {
                Scalar::Signed(number) => Plain::Int(number),
                Scalar::Unsigned(number) => Plain::Uint(number),
                Scalar::Pointer(address) => Plain::Pointer(address),
                Scalar::Float(number) => Plain::Double(number),
                Scalar::Bool(truth) => Plain::Bool(truth),
                Scalar::Text(text) => Plain::String(text.into()),
            });
        }
    }
    whole
}

pub struct Perfetto {
    out: Output,
    bytes: Vec<u8>,
    described_processes: FxHashSet<u32>,
}

impl Perfetto {
    pub fn new(out: Output) -> Perfetto {
        Perfetto { out, bytes: Vec::new(), described_processes: FxHashSet::default() }
    }

    fn write(&mut self, packet: TracePacket) -> io::Result<()> {
        let packet = TracePacket { trusted_packet_sequence_id: SEQUENCE, ..packet };
        self.bytes.clear();
        Trace { packet }.encode(&mut self.bytes)?;
        self.out.write_all(&self.bytes)
    }

    fn describe(&mut self, descriptor: TrackDescriptor) -> io::Result<()> {
        self.write(TracePacket { track_descriptor: Some(descriptor), ..TracePacket::default() })
    }

    fn event(
        &mut self,
        track: &Track,
        phase: Phase,
        [category, name]: [&str; 2],
        debug_annotations: Vec<DebugAnnotation>,
    ) -> io::Result<()> {
        // An end takes its name from the slice's beginning.
        let (r#type, category, name) = match phase {
            Phase::Begin => (1, category, name),
            Phase::End => (2, "", ""),
            Phase::Instant => (3, category, name),
        };
        let event = TrackEvent {
            debug_annotations,
            r#type,
            track_uuid: uuid(track),
            categories: category.into(),
            name: name.into(),
        };
        let timestamp = Some(track.time.0);
        self.write(TracePacket { timestamp, track_event: Some(event), ..TracePacket::default() })
    }
}

fn uuid(track: &Track) -> u64 {
    track.index as u64 + 1
}

impl Format for Perfetto {
    fn start(&mut self, _: &Start) -> io::Result<()> {
        let sequence_flags = SEQ_INCREMENTAL_STATE_CLEARED;
        self.write(TracePacket { sequence_flags, ..TracePacket::default() })
    }

    fn name(&mut self, track: &Track) -> io::Result<()> {
        let Track { pid, tid, .. } = *track;
        if self.described_processes.insert(pid) || pid == tid {
            let process = Some(ProcessDescriptor { pid, process_name: track.comm.clone() });
            let uuid = PROCESS_TRACK | u64::from(pid);
            self.describe(TrackDescriptor { uuid, process, thread: None })?;
        }
        let thread = Some(ThreadDescriptor { pid, tid, thread_name: track.name() });
        self.describe(TrackDescriptor { uuid: uuid(track), process: None, thread })
    }

    fn mark(&mut self, track: &Track, mark: &Mark<'_>) -> io::Result<()> {
        let annotations = mark.values().map(|(name, value)| annotation(name, value)).collect();
        let names = [mark.function.space.word(), &mark.function.name];
        self.event(track, mark.phase, names, annotations)
    }

    fn lost(&mut self, track: &Track, count: u64) -> io::Result<()> {
        let count = annotation("count", &Value::Unsigned(count.into()));
        self.event(track, Phase::Instant, ["callscope", "lost events"], vec![count])
    }

    fn off_cpu(&mut self, track: &Track, phase: Phase, span: &Span) -> io::Result<()> {
        let notes = if phase == Phase::Begin { notes_on(span) } else { Vec::new() };
        let annotations = notes.iter().map(|(name, value)| annotation(name, value)).collect();
        self.event(track, phase, ["sched", span.state.word()], annotations)
    }

    fn thread_state(&mut self, track: &Track, span: &Span) -> io::Result<()> {
        let switch = |timestamp, from: (u32, &str), prev_state, to: (u32, &str)| FtraceEvent {
            timestamp,
            pid: from.0,
            sched_switch: SchedSwitchFtraceEvent {
                prev_comm: from.1.into(),
                prev_pid: from.0,
                prev_state,
                next_comm: to.1.into(),
                next_pid: to.0,
            },
        };
        let thread = (track.tid, track.comm.as_str());
        let idle = (0, IDLE_TASK);
        let state = i64::from(span.state == ThreadState::Blocked);
        let event =
            vec![switch(span.start.0, thread, state, idle), switch(span.end.0, idle, 0, thread)];
        let bundle = FtraceEventBundle { cpu: (track.index % CPUS) as u32, event };
        self.write(TracePacket { ftrace_events: Some(bundle), ..TracePacket::default() })
    }

    fn finish(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
