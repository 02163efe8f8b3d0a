//! Forks, execs, signals and exits, as text and as JSON.

use callscope_model::{Cause, Exit, Milestone, Signal, Value};

use crate::json::json_string;
use crate::text::text_value;
use crate::units::Append;

const SIGURG: Signal = Signal(23);

/// What follows a call that did not return.
pub fn unwound_text(cause: Cause) -> String {
    match cause.word() {
        Some(word) => format!(" <unwound> by {word}"),
        None => " <unwound>".to_owned(),
    }
}

/// A milestone's row in a call tree. A new thread has none, and nor has the command's success, nor
/// the signal with which Go preempts its goroutines.
pub fn milestone_text(milestone: &Milestone) -> Option<String> {
    let text = match milestone {
        Milestone::Spawn { .. }
        | Milestone::Exit { exit: Exit::Code(0), is_command: true }
        | Milestone::Signal(SIGURG) => {
            return None;
        }
        Milestone::Fork { child } => format!("forked process {child}"),
        Milestone::Exec { argv } => format!("exec {}", list_text(argv)),
        Milestone::Signal(signal) => format!("received {signal}"),
        Milestone::Exit { exit: Exit::Code(code), .. } => format!("exited with {code}"),
        Milestone::Exit { exit: Exit::Killed(signal), .. } => format!("killed by {signal}"),
    };
    Some(format!("** {text}"))
}

fn list_text(words: &[String]) -> String {
    let text_of = |word: &String| Value::Text { bytes: word.clone().into_bytes(), cut: false };
    let mut text = Vec::new();
    text_value(&mut text, &Value::List { items: words.iter().map(text_of).collect(), cut: false });
    String::from_utf8_lossy(&text).into_owned()
}

/// What a milestone's `event` field holds.
pub(crate) fn event_name(milestone: &Milestone) -> &'static str {
    match milestone {
        Milestone::Fork { .. } => "fork",
        Milestone::Spawn { .. } => "thread",
        Milestone::Exec { .. } => "exec",
        Milestone::Signal(_) => "signal",
        Milestone::Exit { .. } => "exit",
    }
}

/// Appends the one field that is a milestone's own.
pub(crate) fn push_milestone_field(out: &mut Vec<u8>, milestone: &Milestone) {
    match milestone {
        Milestone::Fork { child } | Milestone::Spawn { child } => {
            out.display(format_args!("\"child\":{child}"));
        }
        Milestone::Exec { argv } => {
            out.text("\"argv\":[");
            out.joined(argv, ",", |out, word| json_string(out, word));
            out.push(b']');
        }
        Milestone::Signal(signal) => out.display(format_args!("\"signal\":\"{signal}\"")),
        Milestone::Exit { exit, .. } => push_exit_field(out, *exit),
    }
}

/// Appends `code` or `signal`.
pub(crate) fn push_exit_field(out: &mut Vec<u8>, exit: Exit) {
    match exit {
        Exit::Code(code) => out.display(format_args!("\"code\":{code}")),
        Exit::Killed(signal) => out.display(format_args!("\"signal\":\"{signal}\"")),
    }
}
