//! The text that describes a CTF trace.

use std::io::{self, Write};

use callscope_model::Nanos;
use rustc_hash::{FxHashMap, FxHashSet};

/// As in LTTng, with the NUL.
pub const PROCNAME_SIZE: usize = 17;
const SIGNATURE: &str = "/* CTF 1.8 */\n/* Written by callscope. */\n";

pub fn is_ours(metadata: &[u8]) -> bool {
    metadata.starts_with(SIGNATURE.as_bytes())
}

/// Tools choose how to read a trace by `domain` and the tracer's name and version.
pub fn write_preamble(out: &mut impl Write, host: &str, unix_time: Nanos) -> io::Result<()> {
    let host = host.replace(|c: char| c.is_control() || matches!(c, '"' | '\\'), "_");
    let seconds = unix_time.0 / 1_000_000_000;
    let nanoseconds = unix_time.0 % 1_000_000_000;
    write!(
        out,
        r#"{SIGNATURE}
typealias integer {{ size = 32; align = 8; signed = false; }} := uint32_t;
typealias integer {{ size = 32; align = 8; signed = true; }} := int32_t;
typealias integer {{ size = 64; align = 8; signed = false; }} := uint64_t;
typealias integer {{ size = 64; align = 8; signed = true; }} := int64_t;
typealias integer {{ size = 64; align = 8; signed = false; base = 16; }} := address_t;
typealias floating_point {{ exp_dig = 11; mant_dig = 53; align = 8; }} := double_t;
typealias string := empty_t;

trace {{
    major = 1;
    minor = 8;
    byte_order = le;
    packet.header := struct {{ uint32_t magic; uint32_t stream_id; }};
}};

env {{
    hostname = "{host}";
    domain = "ust";
    tracer_name = "lttng-ust";
    tracer_major = 2;
    tracer_minor = 13;
}};

clock {{
    name = "monotonic";
    freq = 1000000000;
    offset_s = {seconds};
    offset = {nanoseconds};
    absolute = true;
}};

typealias integer {{ size = 64; align = 8; signed = false; map = clock.monotonic.value; }} := time_t;

stream {{
    id = 0;
    packet.context := struct {{
        time_t timestamp_begin;
        time_t timestamp_end;
        uint64_t content_size;
        uint64_t packet_size;
    }};
    event.header := struct {{ uint32_t id; time_t timestamp; }};
    event.context := struct {{
        int32_t _vpid;
        int32_t _vtid;
        integer {{ size = 8; align = 8; signed = true; encoding = UTF8; }} _procname[{PROCNAME_SIZE}];
    }};
}};
"#
    )
}

#[derive(Clone, Copy)]
pub enum Type {
    Signed,
    Unsigned,
    Address,
    Double,
    String,
    /// babeltrace 2.0 shows an empty string as whatever that field of that class held last time.
    /// With a type of its own, it is in a class where the field has never held anything else.
    EmptyString,
}

/// The event classes that have been declared, and the description of the next event's.
#[derive(Default)]
pub struct Classes {
    ids: FxHashMap<String, u32>,
    /// Lines: the event's name, then `TYPE NAME` for each field, with an empty one before `args`.
    description: String,
}

impl Classes {
    pub fn begin(&mut self, name: &str) {
        self.description.clear();
        self.description.push_str(name);
    }

    pub fn add(&mut self, name: &str, kind: Type) {
        self.description.push_str(match kind {
            Type::Signed => "\nint64_t ",
            Type::Unsigned => "\nuint64_t ",
            Type::Address => "\naddress_t ",
            Type::Double => "\ndouble_t ",
            Type::String => "\nstring ",
            Type::EmptyString => "\nempty_t ",
        });
        let name = name.trim_start_matches('$').chars();
        self.description.extend(name.map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }));
    }

    /// The fields from here on are members of `args`.
    pub fn begin_args(&mut self) {
        self.description.push('\n');
    }

    /// The id of the class that has been described, which is declared if it is new.
    pub fn end(&mut self, metadata: &mut impl Write) -> io::Result<u32> {
        if let Some(id) = self.ids.get(&self.description) {
            return Ok(*id);
        }
        let id = self.ids.len() as u32;
        self.ids.insert(self.description.clone(), id);
        let (name, fields) = self.description.split_once('\n').unwrap_or_default();
        let (fields, args) = fields.split_once("\n\n").unwrap_or((fields, ""));
        let mut fields = members(fields);
        if !args.is_empty() {
            fields += &format!(" struct {{{} }} _args;", members(args));
        }
        writeln!(
            metadata,
            "\nevent {{\n    name = \"{name}\";\n    id = {id};\n    stream_id = 0;"
        )?;
        writeln!(metadata, "    fields := struct {{{fields} }};\n}};")?;
        Ok(id)
    }
}

/// Readers drop the leading underscore, which keeps a name from being taken for a keyword.
fn members(lines: &str) -> String {
    let mut taken = FxHashSet::default();
    let declare = |(kind, name): (&str, &str)| {
        let mut name = if name.is_empty() { "_" } else { name }.to_owned();
        while !taken.insert(name.clone()) {
            name.push('_');
        }
        format!(" {kind} _{name};")
    };
    lines.lines().filter_map(|line| line.split_once(' ')).map(declare).collect()
}
