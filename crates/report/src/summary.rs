//! The closing summary of a trace, for people.

use std::collections::BTreeMap;

use callscope_model::{Crash, Reason, Refusal, StackFrame, Summary};

use crate::escape::escape;
use crate::units::{count_text, grouped};

/// How many functions are named for each reason.
const EXAMPLES: usize = 3;
/// How many crashes are described, and how many frames of each.
const CRASHES: usize = 3;
const FRAMES: usize = 20;

/// A line of totals, then a few lines for each reason to skip a function and for each crash.
/// No final newline.
pub fn summary_text(summary: &Summary) -> String {
    let mut text = format!(
        "{} probed, {}, {} lost, {} skipped",
        count_text(summary.probed, "function"),
        count_text(summary.calls, "call"),
        count_text(summary.lost, "event"),
        grouped(summary.skipped.len() as u64),
    );
    let mut by_reason: BTreeMap<Reason, Vec<&Refusal>> = BTreeMap::new();
    for refusal in &summary.skipped {
        by_reason.entry(refusal.reason).or_default().push(refusal);
    }
    for (reason, refusals) in by_reason {
        text += &format!("\n  {} ({}):", reason.word(), grouped(refusals.len() as u64));
        for Refusal { function, message, .. } in refusals.iter().take(EXAMPLES) {
            text += &format!("\n    {}: {}", escape(function), escape(message));
        }
        if let more @ 1.. = refusals.len().saturating_sub(EXAMPLES) {
            text += &format!(
                "\n    and {} more (trace and replay list all with --format json)",
                grouped(more as u64)
            );
        }
    }
    for crash in summary.crashes.iter().take(CRASHES) {
        text += &crash_text(crash);
    }
    if let more @ 1.. = summary.crashes.len().saturating_sub(CRASHES) {
        text +=
            &format!("\n  and {more} more crashed (trace and replay list all with --format json)");
    }
    text
}

fn crash_text(Crash { thread, comm, signal, address, stack }: &Crash) -> String {
    let mut text = format!("\n  {}/{} was killed by {}", escape(comm), thread.tid, escape(signal));
    if let Some(address) = address {
        text += &format!(" at address {address:#x}");
    }
    for (index, frame) in stack.iter().take(FRAMES).enumerate() {
        let word = if index == 0 { "in" } else { "from" };
        text += &format!("\n    {word} {}", escape(&frame_text(frame)));
    }
    if stack.len() > FRAMES {
        text += "\n    ...";
    }
    text
}

fn frame_text(StackFrame { pc, object, function, file, line }: &StackFrame) -> String {
    let name = function.as_deref().map_or_else(|| format!("{pc:#x}"), str::to_owned);
    match (file, line, object) {
        (Some(file), Some(line), _) => format!("{name} at {file}:{line}"),
        (_, _, Some(object)) => format!("{name} ({object})"),
        _ => name,
    }
}
