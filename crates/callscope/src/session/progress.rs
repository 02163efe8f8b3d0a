//! The bar that a terminal shows while a large program is analysed.

use std::time::Duration;

use callscope_patch::MappedObject;
use callscope_report::escape;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Less code than this is analysed before a bar could be read.
const BYTES_WORTH_A_BAR: u64 = 8 << 20;
const TICK: Duration = Duration::from_millis(100);

/// It is drawn only if standard error is a terminal, and is wiped when dropped.
pub struct AnalysisBar(ProgressBar);

impl AnalysisBar {
    /// For the analysis of these objects, which begins with finding what to probe.
    pub fn new<'a>(objects: impl Iterator<Item = &'a MappedObject>) -> AnalysisBar {
        let size = |object: &MappedObject| -> u64 {
            object.elf.code_ranges().iter().map(|range| range.end - range.start).sum()
        };
        let largest = objects.max_by_key(|object| size(object));
        let template = "analysing {prefix} {bar:20} step {pos} of {len}: {msg} {elapsed}";
        let (Some(largest), Ok(style)) = (
            largest.filter(|object| size(object) >= BYTES_WORTH_A_BAR),
            ProgressStyle::with_template(template),
        ) else {
            return AnalysisBar(ProgressBar::hidden());
        };
        let bar = ProgressBar::new(2)
            .with_style(style)
            .with_prefix(escape(largest.elf.name()).into_owned())
            .with_message("finding functions")
            .with_position(1)
            .with_finish(ProgressFinish::AndClear);
        // Its clock needs a thread, and with only one worker threads are scarce.
        if !bar.is_hidden() && rayon::current_num_threads() > 1 {
            callscope_sys::signals::while_blocked(|| bar.enable_steady_tick(TICK));
        }
        bar.tick();
        AnalysisBar(bar)
    }

    /// Hides the bar while something may print.
    pub fn aside<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.suspend(work)
    }

    pub fn begin_planning(&self) {
        self.0.set_position(2);
        self.0.set_message("planning patches");
    }
}
