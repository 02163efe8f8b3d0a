//! Browses a recording in the terminal.
//!
//! Only the blocks near the cursor are decoded, each into a `page`. What no single block can tell
//! comes from a `survey` that reads the file in the background: the threads, the slowest calls,
//! and how the calls that span blocks end. Nothing waits for it. With filters, all is read first,
//! into one `selected` page.
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

mod app;
mod browser;
mod call_report;
mod draw;
mod page;
mod selected;
mod survey;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use callscope_recording::{Error, Reader};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyEventKind};

use crate::app::{Activity, App};
use crate::browser::Browser;
pub use crate::selected::Selected;

/// Takes over the terminal until the user quits. `title` names the recording.
pub fn run(reader: Reader, title: &str) -> Result<(), Error> {
    Ok(browse(App::new(Browser::new(Arc::new(reader))?, title))?)
}

/// As [`run`], for what some filters have left.
pub fn run_selected(selected: Selected, title: &str) -> io::Result<()> {
    browse(App::new(Browser::of_selected(selected), title))
}

fn browse(mut app: App) -> io::Result<()> {
    let ran = ratatui::try_init().and_then(|mut terminal| interact(&mut terminal, &mut app));
    ratatui::restore();
    ran
}

fn interact(terminal: &mut DefaultTerminal, app: &mut App) -> io::Result<()> {
    loop {
        let patience = match app.work() {
            Activity::Quit => return Ok(()),
            Activity::Searching => Duration::ZERO,
            Activity::Surveying => Duration::from_millis(100),
            Activity::Idle => Duration::from_secs(3600),
        };
        terminal.draw(|frame| draw::draw(frame, app))?;
        if event::poll(patience)?
            && let Event::Key(key) = event::read()?
            && key.kind != KeyEventKind::Release
        {
            app.press(key);
        }
    }
}
