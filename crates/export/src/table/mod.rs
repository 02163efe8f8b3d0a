//! A Parquet table with a row for each call, written when the call ends.

mod columns;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::rc::Rc;

use callscope_model::{Function, FunctionId, Summary, Thread, Value};
use callscope_report::{json_object, json_value};
use callscope_tree::{Event, EventKind, Sink};
use rustc_hash::FxHashMap;

use self::columns::{Cell, Columns};
use crate::Output;
use crate::calls::OpenCalls;
use crate::values::result;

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
    time_ns: u64,
    /// In the calls that it has made on its own stack.
    inner_ns: u64,
    args: Vec<u8>,
}

pub struct Table {
    columns: Columns,
    host: String,
    unix_ns: u64,
    recording_id: u64,
    calls: u64,
    open: OpenCalls<Call>,
    functions: FxHashMap<FunctionId, Rc<Function>>,
    last_comm: Rc<str>,
}

impl Table {
    pub fn new(out: Output) -> io::Result<Table> {
        Ok(Table {
            columns: Columns::new(out, SCHEMA)?,
            host: String::new(),
            unix_ns: 0,
            recording_id: 0,
            calls: 0,
            open: OpenCalls::new(),
            functions: FxHashMap::default(),
            last_comm: "".into(),
        })
    }

    fn begin(&mut self, event: &Event<'_>) {
        let Event { thread, goroutine, depth, time_ns, .. } = *event;
        if *self.last_comm != *event.comm {
            self.last_comm = event.comm.into();
        }
        let function = self.functions.entry(event.function_id);
        let function = function.or_insert_with(|| event.function.clone().into()).clone();
        self.calls += 1;
        let (id, parent) =
            (self.recording_id + self.calls, self.open.parent(event).map(|it| it.id));
        let (comm, args) = (self.last_comm.clone(), json_args(event.args));
        let call = Call {
            id,
            parent,
            thread,
            comm,
            goroutine,
            depth,
            function,
            time_ns,
            inner_ns: 0,
            args,
        };
        self.open.push(event, call);
    }

    /// `end` is the event that ended the call and its duration, unless that was lost.
    fn write(&mut self, call: &Call, end: Option<(&Event<'_>, u64)>) -> io::Result<()> {
        let (event, duration_ns) = end.unzip();
        let ended_by = event.map(|event| match event.kind {
            EventKind::Unwind { .. } => "unwind",
            _ => "return",
        });
        let value = event.and_then(|event| result(&event.kind)).map(|value| {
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
            number(self.unix_ns.saturating_add(call.time_ns) / 1000),
            number(call.time_ns),
            Cell::Number(duration_ns),
            Cell::Number(duration_ns.map(|total| total.saturating_sub(call.inner_ns))),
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
    fn start(&mut self, host: &str, unix_ns: u64) -> io::Result<()> {
        // Calls count up from a point among 2^62, so two recordings' ids all but never meet.
        let mut hasher = DefaultHasher::new();
        (host, unix_ns).hash(&mut hasher);
        (self.host, self.unix_ns, self.recording_id) = (host.into(), unix_ns, hasher.finish() >> 2);
        Ok(())
    }

    fn event(&mut self, event: &Event<'_>) -> io::Result<()> {
        match event.kind {
            EventKind::Call => self.begin(event),
            EventKind::Return { duration_ns, .. } | EventKind::Unwind { duration_ns } => {
                let Some(call) = self.open.pop(event.lane) else { return Ok(()) };
                if let Some(caller) = self.open.innermost(event.lane) {
                    caller.inner_ns = caller.inner_ns.saturating_add(duration_ns);
                }
                self.write(&call, Some((event, duration_ns)))?;
            }
            EventKind::Hit { .. } => {}
        }
        Ok(())
    }

    /// The total goes in the file's metadata.
    fn lost(&mut self, _: Thread, _: &str, _: u64, _: u64) -> io::Result<()> {
        Ok(())
    }

    fn split(&mut self, lane: u64, calls: usize, new_lane: u64) -> io::Result<()> {
        self.open.split(lane, calls, new_lane);
        Ok(())
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        self.open.take_unended().iter().try_for_each(|call| self.write(call, None))?;
        self.columns.finish("callscope.lost", summary.lost.to_string())
    }
}
