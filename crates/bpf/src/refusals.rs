//! What could not be probed, or was probed late.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use callscope_model::{Consumer, Item, Reason, Refusal};

/// The refusals that have been reported. Each new resolution meets them again.
#[derive(Default)]
pub struct Refusals(HashSet<Refusal>);

impl Refusals {
    /// Passes on those that are new.
    pub fn report(
        &mut self,
        refusals: Vec<Refusal>,
        consumer: &mut dyn Consumer,
    ) -> io::Result<()> {
        for refusal in refusals {
            if self.0.insert(refusal.clone()) {
                consumer.accept(Item::Skipped(Arc::new(refusal)))?;
            }
        }
        Ok(())
    }
}

/// The refusal for a module or a library that was found only once it could be running.
pub fn probed_late(object: &str, remedy: String) -> Refusal {
    Refusal {
        function: "*".to_owned(),
        object: object.to_owned(),
        reason: Reason::CallsMayBeMissed,
        message: format!("{object} was probed only after it was loaded"),
        remedy,
    }
}
