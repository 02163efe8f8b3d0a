//! What some filters leave of a recording, as one page.
//!
//! Whether a call passes a filter can depend on blocks far from its own, so they are read in order.

use std::cell::{Cell, RefCell};
use std::io;
use std::sync::mpsc::channel;

use callscope_model::Summary;
use callscope_report::count_text;
use callscope_tree::{Event, EventKind, Happening, Loss, OffCpu, Sink};

use crate::page::{Page, PageSink};
use crate::survey::{Survey, Surveyor};

/// Each takes about 250 bytes.
const MAX_ROWS: usize = 1_000_000;

/// The rows of a filtered recording.
pub struct Selected {
    pub(crate) page: Page,
    pub(crate) survey: Survey,
}

impl Selected {
    /// Keeps what `read` gives to a sink.
    pub fn collect<E>(read: impl FnOnce(&mut dyn Sink) -> Result<(), E>) -> Result<Selected, E> {
        let context = RefCell::default();
        let block = Cell::new(0);
        let (sender, updates) = channel();
        let mut collector = Collector {
            rows: PageSink::new(&context),
            surveyor: Surveyor::new(&block, &sender),
            is_cut: false,
        };
        read(&mut collector)?;
        let Collector { rows, is_cut, .. } = collector;
        let mut survey = Survey::from_updates(updates);
        if is_cut {
            let rows = count_text(MAX_ROWS as u64, "row");
            survey.findings.warning =
                Some(format!("only the first {rows} are here; --since gives later ones"));
        }
        Ok(Selected { page: rows.page, survey })
    }
}

struct Collector<'a> {
    rows: PageSink<'a>,
    surveyor: Surveyor<'a>,
    is_cut: bool,
}

impl Collector<'_> {
    /// Gives both sinks something that makes a row, if there is room for one.
    fn add_row(&mut self, give: impl Fn(&mut dyn Sink) -> io::Result<()>) -> io::Result<()> {
        self.is_cut |= self.rows.page.nodes.len() >= MAX_ROWS;
        if self.is_cut {
            return Ok(());
        }
        give(&mut self.rows)?;
        give(&mut self.surveyor)
    }
}

impl Sink for Collector<'_> {
    fn event(&mut self, event: &Event<'_>) -> io::Result<()> {
        if let EventKind::End(_) = event.kind {
            self.rows.event(event)?;
            return self.surveyor.event(event);
        }
        self.add_row(|sink| sink.event(event))
    }

    fn lost(&mut self, loss: Loss<'_>) -> io::Result<()> {
        self.add_row(|sink| sink.lost(loss))
    }

    fn milestone(&mut self, happening: Happening<'_>) -> io::Result<()> {
        self.add_row(|sink| sink.milestone(happening))
    }

    fn off_cpu(&mut self, off: OffCpu<'_>) -> io::Result<()> {
        self.add_row(|sink| sink.off_cpu(off))
    }

    fn finish(&mut self, summary: &Summary) -> io::Result<()> {
        self.surveyor.finish(summary)
    }
}
