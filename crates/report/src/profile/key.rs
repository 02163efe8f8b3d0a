//! The values by which calls are grouped.

use std::fmt;
use std::str::FromStr;

use callscope_model::{Thread, Value};
use callscope_tree::{Event, EventKind};

/// Something about a call that gives it a row of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Key {
    /// A parameter or a capture, or a member of one.
    Named(String),
    /// What the call returned.
    Result,
    /// The name of its thread.
    Comm,
    /// Its process.
    Pid,
    /// Its thread.
    Tid,
}

/// The parts of an event that keys are about. With only these passed on, a profile that has no keys
/// never needs a whole event in memory.
#[derive(Clone, Copy)]
pub(super) struct Keyed<'a> {
    thread: Thread,
    comm: &'a str,
    args: &'a [(&'a str, Value)],
    result: Option<&'a Value>,
}

impl<'a> Keyed<'a> {
    #[inline(always)]
    pub fn of(event: &'a Event<'_>) -> Keyed<'a> {
        let result = match &event.kind {
            EventKind::End(end) => end.result(),
            _ => None,
        };
        Keyed { thread: event.thread, comm: event.comm, args: event.args, result }
    }
}

impl FromStr for Key {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Key, Self::Err> {
        Ok(match text.trim() {
            "" => return Err("expected the name of a value, $retval, comm, pid or tid"),
            "$retval" => Key::Result,
            "comm" | "$comm" => Key::Comm,
            "pid" | "$pid" => Key::Pid,
            "tid" | "$tid" => Key::Tid,
            // For a parameter that has one of those names.
            name => Key::Named(name.strip_prefix("args.").unwrap_or(name).to_owned()),
        })
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Key::Named(name) => name,
            Key::Result => "$retval",
            Key::Comm => "comm",
            Key::Pid => "pid",
            Key::Tid => "tid",
        })
    }
}

impl Key {
    /// Whether it is known without decoding any value.
    pub fn is_about_thread(&self) -> bool {
        matches!(self, Key::Comm | Key::Pid | Key::Tid)
    }

    /// Its value, if this event has that.
    pub(super) fn value_in(&self, event: Keyed<'_>) -> Option<Value> {
        match self {
            Key::Named(path) => {
                let member = |(name, value): &(&str, Value)| {
                    member_at(value, path.strip_prefix(name)?).cloned()
                };
                // A capture that has the whole name comes before a parameter that has its start.
                event.args.iter().rev().find_map(member)
            }
            Key::Result => event.result.cloned(),
            Key::Comm | Key::Pid | Key::Tid => self.value_for(event.thread, event.comm),
        }
    }

    /// Its value, if it is about the thread.
    pub(super) fn value_for(&self, thread: Thread, comm: &str) -> Option<Value> {
        match self {
            Key::Comm => Some(Value::Text { bytes: comm.into(), cut: false }),
            Key::Pid => Some(Value::Unsigned(thread.pid.into())),
            Key::Tid => Some(Value::Unsigned(thread.tid.into())),
            Key::Named(_) | Key::Result => None,
        }
    }
}

/// Follows a path such as `.size` or `->head.next`. An empty one gives the value itself.
fn member_at<'a>(value: &'a Value, path: &str) -> Option<&'a Value> {
    if path.is_empty() {
        return Some(value);
    }
    let path = path.strip_prefix('.').or_else(|| path.strip_prefix("->"))?;
    let Value::Struct(members) = value else { return None };
    members.iter().find_map(|(name, member)| member_at(member, path.strip_prefix(&**name)?))
}
