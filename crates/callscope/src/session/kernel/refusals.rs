//! What the BPF side could not probe, or probed late.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use callscope_model::{Consumer, Item, Reason, Refusal};

/// Those that have been reported. Each resolution meets them again.
#[derive(Default)]
pub struct Refusals(HashSet<Refusal>);

impl Refusals {
    pub fn report(&mut self, refusals: Vec<Refusal>, consumer: &mut dyn Consumer) -> Result<()> {
        for refusal in refusals.into_iter().filter(|refusal| self.0.insert(refusal.clone())) {
            consumer.accept(Item::Skipped(Arc::new(refusal)))?;
        }
        Ok(())
    }
}

/// For a module or a library that was found only once it could be running.
pub fn probed_late(object: &str, remedy: String) -> Refusal {
    Refusal {
        function: "*".to_owned(),
        object: object.to_owned(),
        reason: Reason::CallsMayBeMissed,
        message: format!("{object} was probed only after it was loaded"),
        remedy,
    }
}
