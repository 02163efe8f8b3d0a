//! The closing summary of a trace, for people.

use std::collections::BTreeMap;

use callscope_model::{Reason, Refusal, Summary};

use crate::escape::escape;
use crate::units::{count_text, grouped};

/// How many functions are named for each reason.
const EXAMPLES: usize = 3;

/// A line of totals, then a few lines for each reason to skip a function. No final newline.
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
    text
}
