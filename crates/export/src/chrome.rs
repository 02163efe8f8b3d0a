//! Chrome's trace event format: JSON, an event a line.

use std::io::{self, Write};

use callscope_model::{Span, Start};
use callscope_report::{json_object, json_string};

use crate::Output;
use crate::timeline::{Format, Mark, Phase, Track, notes_on};

pub struct Chrome {
    out: Output,
    line: Vec<u8>,
    separator: &'static [u8],
}

impl Chrome {
    pub fn new(out: Output) -> Chrome {
        Chrome { out, line: Vec::new(), separator: b"\n" }
    }

    /// Writes an event. `fields` are ready-made, and `args` adds an object.
    fn event(
        &mut self,
        track: &Track,
        name: &str,
        fields: &[&str],
        args: impl FnOnce(&mut Vec<u8>),
    ) -> io::Result<()> {
        let line = &mut self.line;
        line.clear();
        line.extend_from_slice(std::mem::replace(&mut self.separator, b",\n"));
        line.extend_from_slice(b"{\"name\":");
        json_string(line, name);
        fields.iter().for_each(|text| line.extend_from_slice(text.as_bytes()));
        let mut number = |prefix: &str, number: u64, skip| {
            line.extend_from_slice(prefix.as_bytes());
            line.extend_from_slice(&itoa::Buffer::new().format(number).as_bytes()[skip..]);
        };
        number(",\"pid\":", track.pid.into(), 0);
        number(",\"tid\":", track.tid.into(), 0);
        // Microseconds, to three places: the thousand keeps the fraction's leading zeros.
        number(",\"ts\":", track.time.0 / 1000, 0);
        number(".", 1000 + track.time.0 % 1000, 1);
        line.extend_from_slice(b",\"args\":");
        args(line);
        line.push(b'}');
        self.out.write_all(line)
    }
}

fn phase_field(phase: Phase) -> &'static str {
    match phase {
        Phase::Begin => r#","ph":"B""#,
        Phase::End => r#","ph":"E""#,
        Phase::Instant => r#","ph":"i","s":"t""#,
    }
}

impl Format for Chrome {
    fn start(&mut self, start: &Start) -> io::Result<()> {
        let mut head = b"{\"displayTimeUnit\":\"ns\",\"otherData\":{\"host\":".to_vec();
        json_string(&mut head, &start.host);
        write!(head, ",\"start_unix_ns\":\"{}\"}},\"traceEvents\":[", start.unix_time.0)?;
        self.out.write_all(&head)
    }

    fn name(&mut self, track: &Track) -> io::Result<()> {
        let args = |line: &mut Vec<u8>| {
            line.extend_from_slice(b"{\"name\":");
            json_string(line, &track.name());
            line.push(b'}');
        };
        if track.tid == track.pid {
            self.event(track, "process_name", &[r#","ph":"M""#], args)?;
        }
        self.event(track, "thread_name", &[r#","ph":"M""#], args)
    }

    fn mark(&mut self, track: &Track, mark: &Mark<'_>) -> io::Result<()> {
        let fields = [phase_field(mark.phase), r#","cat":""#, mark.function.space.word(), "\""];
        self.event(track, &mark.function.name, &fields, |line| json_object(line, mark.values()))
    }

    fn lost(&mut self, track: &Track, count: u64) -> io::Result<()> {
        let args = |line: &mut Vec<u8>| line.extend(format!("{{\"count\":{count}}}").bytes());
        self.event(track, "lost events", &[r#","ph":"i","s":"t","cat":"callscope""#], args)
    }

    fn off_cpu(&mut self, track: &Track, phase: Phase, span: &Span) -> io::Result<()> {
        let notes = notes_on(span);
        let args =
            |line: &mut Vec<u8>| json_object(line, notes.iter().map(|(name, it)| (*name, it)));
        self.event(track, span.state.word(), &[phase_field(phase), r#","cat":"sched""#], args)
    }

    fn finish(&mut self) -> io::Result<()> {
        self.out.write_all(b"\n]}\n")?;
        self.out.flush()
    }
}
