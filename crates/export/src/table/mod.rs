//! A Parquet table with a row for each call, written when the call ends.

mod columns;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::rc::Rc;

use callscope_model::{Function, FunctionId, Nanos, Start, Summary, Thread, Value};
use callscope_report::{json_object, json_value};
use callscope_tree::{End, Event, EventKind, Outcome, PerCall, Sink};
use rustc_hash::FxHashMap;

use self::columns::{Cell, Columns};
use crate::Output;

/// Signed integers and microseconds, since those are what every query engine reads.
const SCHEMA: &str = "message call {
    required binary host (STRING);
    required int64 recording_id;
    required int64 call_id;
    optional int64 parent_id;
    required int64 pid;
    required int64 tid;
    required binary comm (STRING);
    optional int64 goroutine;
    required int64 depth;
    required binary function (STRING);
    required binary object (STRING);
    required binary space (STRING);
    required int64 start_time (TIMESTAMP(MICROS, true));
    required int64 time_ns;
    optional int64 duration_ns;
    optional int64 self_ns;
    optional binary ended_by (STRING);
    required binary args (JSON);
    optional binary value (JSON);
    optional binary return_args (JSON);
}";

struct Call {
    id: u64,
    parent: Option<u64>,
    thread: Thread,
    comm: Rc<str>,
    goroutine: Option<u64>,
    depth: u32,
    function: Rc<Function>,
    time: Nanos,
    args: Vec<u8>,
}

pub struct Table {
    columns: Columns,
    host: String,
    unix_time: Nanos,
    recording_id: u64,
    open: PerCall<Call>,
    functions: FxHashMap<FunctionId, Rc<Function>>,
    last_comm: Rc<str>,
}

impl Table {
    pub fn new(out: Output) -> io::Result<Table> {
        Ok(Table {
            columns: Columns::new(out, SCHEMA)?,
            host: String::new(),
            unix_time: Nanos(0),
            recording_id: 0,
            open: PerCall::default(),
            functions: FxHashMap::default(),
            last_comm: "".into(),
        })
    }

    /// What is kept about a call until its end.
    fn begin(&mut self, event: &Event<'_>, number: u64) -> Call {
        if *self.last_comm != *event.comm {
            self.last_comm = event.comm.into();
        }
        let function = self.functions.entry(event.function_id);
        Call {
            id: self.recording_id + number,
            parent: event.parent.map(|parent| self.recording_id + parent.number),
            thread: event.thread,
            comm: self.last_comm.clone(),
            goroutine: event.goroutine(),
            depth: event.depth,
            function: function.or_insert_with(|| event.function.clone().into()).clone(),
            time: event.time,
            args: json_args(event.args),
        }
    }

    /// `ending` is the event that ended the call, unless that was lost.
    fn write(&mut self, call: &Call, ending: Option<(&Event<'_>, &End)>) -> io::Result<()> {
        let (event, end) = ending.unzip();
        let ended_by = end.map(|end| match end.outcome {
            Outcome::Returned(_) => "return",
            Outcome::Unwound(_) => "unwind",
        });
        let value = end.and_then(End::result).map(|value| {
            let mut json = Vec::new();
            json_value(&mut json, value);
            json
        });
        let return_args = event.map(|event| event.args).filter(|args| !args.is_empty());
        let return_args = return_args.map(json_args);
        let number = |number: u64| Cell::Number(Some(number));
        self.columns.push(&[
            Cell::text(&self.host),
            number(self.recording_id),
            number(call.id),
            Cell::Number(call.parent),
            number(call.thread.pid.into()),
            number(call.thread.tid.into()),
            Cell::text(&call.comm),
            Cell::Number(call.goroutine),
            number(call.depth.into()),
            Cell::text(&call.function.name),
            Cell::text(&call.function.object),
            Cell::text(call.function.space.word()),
            number((self.unix_time + call.time).0 / 1000),
            number(call.time.0),
            Cell::Number(end.map(|end| end.duration.0)),
            Cell::Number(end.map(|end| end.own.0)),
            Cell::Bytes(ended_by.map(str::as_bytes)),
            Cell::Bytes(Some(&call.args)),
            Cell::Bytes(value.as_deref()),
            Cell::Bytes(return_args.as_deref()),
        ])
    }
}

fn json_args(args: &[(&str, Value)]) -> Vec<u8> {
    let mut json = Vec::with_capacity(64);
    json_object(&mut json, args.iter().map(|(name, value)| (*name, value)));
    json
}

impl Sink for Table {
    fn start(&mut self, start: &Start) -> io::Result<()> {
        // Calls count up from a point among 2^62, so two recordings' ids all but never meet.
        let mut hasher = DefaultHasher::new();
        (&start.host, start.unix_time.0).hash(&mut hasher);
        self.recording_id = hasher.finish() >> 2;
        self.host.clone_from(&start.host);
        self.unix_time = start.unix_time;
        Ok(())
    }

    fn event(&mut self, event: &Event<'_>) -> io::Result<()> {
        match &event.kind {
            EventKind::Call(id) => {
                let call = self.begin(event, id.number);
                if let Some(unended) = self.open.insert(*id, call) {
                    self.write(&unended, None)?;
                }
            }
            EventKind::End(end) => {
                if let Some(call) = self.open.remove(end.call) {
                    self.write(&call, Some((event, end)))?;
                }
            }
            EventKind::Hit { .. } => {}
        }
        Ok(())
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        for unended in std::mem::take(&mut self.open).drain() {
            self.write(&unended, None)?;
        }
        self.columns.finish("callscope.lost", summary.lost.to_string())
    }
}
