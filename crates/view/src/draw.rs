//! What the screen shows.

use callscope_model::Nanos;
use callscope_report::{count_text, duration_text, escape};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders, Clear, List, ListState, Padding, Paragraph};

use crate::app::{App, KEYS, Mode};
use crate::browser::{Browser, Row};
use crate::page::{Content, Node, Outcome, Part};

/// From this width on, the details are beside the tree and not below it.
const WIDE: u16 = 120;
const DETAILS_HEIGHT: u16 = 7;
const HINTS: &str = "? keys   Enter fold   / search   s slowest   r report   t threads   q quit";

pub fn draw(frame: &mut Frame, app: &mut App) {
    use Constraint::{Fill, Length, Percentage};
    let [title, body, status] =
        Layout::vertical([Length(1), Fill(1), Length(1)]).areas(frame.area());
    let is_wide = body.width >= WIDE;
    let [tree, details] = match (app.shows_details, is_wide) {
        (false, _) => [body, Rect::ZERO],
        (true, true) => Layout::horizontal([Fill(1), Percentage(35)]).areas(body),
        (true, false) => Layout::vertical([Fill(1), Length(DETAILS_HEIGHT)]).areas(body),
    };
    draw_title(frame, title, app);
    draw_tree(frame, tree, app);
    if let Some(row) = &app.cursor {
        let border = Block::new().borders(if is_wide { Borders::LEFT } else { Borders::TOP });
        let border = border.border_style(Style::new().dim()).padding(Padding::left(1));
        let text =
            Paragraph::new(wrapped(details_of(row.node(), &app.browser), border.inner(details)));
        frame.render_widget(text.block(border), details);
    }
    frame.render_widget(status_line(app), status);
    match app.mode {
        Mode::Help => {
            let lines = KEYS
                .map(|(keys, effect)| Line::from(vec![format!("{keys:19}").bold(), effect.into()]));
            draw_popup(frame, " Keys ", lines.into(), None);
        }
        Mode::Threads(selected) => {
            draw_popup(frame, " Threads ", thread_lines(app), Some(selected))
        }
        Mode::Reading { .. } => draw_reading(frame, body, app),
        _ => {}
    }
}

/// Covers the tree with a call's report, or with its details.
fn draw_reading(frame: &mut Frame, area: Rect, app: &mut App) {
    let (Mode::Reading { report, top }, Some(row)) = (&mut app.mode, &app.cursor) else { return };
    let mut lines = details_of(row.node(), &app.browser);
    if let Some(report) = report {
        lines.truncate(1);
        lines.extend(report.iter().cloned().map(Line::from));
    }
    let mut lines = wrapped(lines, Rect { height: u16::MAX, ..area });
    *top = lines.len().saturating_sub(area.height.into()).min(*top);
    frame.render_widget(Clear, area);
    frame.render_widget(Paragraph::new(lines.split_off(*top)), area);
}

fn draw_title(frame: &mut Frame, area: Rect, app: &App) {
    let survey = &app.browser.survey;
    let thread = app.cursor.as_ref().map_or_else(String::new, |row| {
        let thread = row.node().thread;
        format!("{}/{}", row.page.comms.get(&thread).map_or("", String::as_str), thread.tid)
    });
    let threads = &survey.findings.threads;
    let totals = if survey.is_complete() {
        let calls = threads.values().map(|thread| thread.calls).sum();
        format!("{}, {}", count_text(calls, "call"), count_text(threads.len() as u64, "thread"))
    } else {
        format!("indexing {}%", percent(survey.findings.blocks_read, app))
    };
    frame.render_widget(Line::from(format!(" {}  {thread}", app.title)).reversed(), area);
    frame.render_widget(Line::from(format!("  {totals} ")).right_aligned(), area);
}

fn percent(block: usize, app: &App) -> usize {
    100 * block / app.browser.block_count().max(1)
}

fn draw_tree(frame: &mut Frame, area: Rect, app: &mut App) {
    let (rows, cursor) = app.screen(area.height.saturating_sub(1).into());
    // Deep calls are moved left, so that the cursor's text has most of the width.
    let shallowest = rows.iter().map(|row| row.node().depth).min().unwrap_or(0);
    let room = u32::from(area.width / 6);
    let hidden_levels = rows.get(cursor).map_or(0, |row| row.node().depth.saturating_sub(room / 2));
    let hidden_levels = hidden_levels.min(shallowest).max(hidden_levels.saturating_sub(room / 2));

    let mut lines = vec![Line::from("      TIME  DURATION  CALL").dim()];
    lines.extend(rows.iter().map(|row| row_line(row, hidden_levels, area.width, &app.browser)));
    if rows.is_empty() && app.browser.survey.is_complete() {
        lines.push("  There are no calls to show.".into());
    }
    frame.render_widget(Paragraph::new(lines), area);
    if !rows.is_empty() {
        let line = Rect { y: area.y + 1 + cursor as u16, height: 1, ..area };
        frame.buffer_mut().set_style(line.intersection(area), Style::new().reversed().not_dim());
    }
}

fn row_line(row: &Row, hidden_levels: u32, width: u16, browser: &Browser) -> Line<'static> {
    let node = row.node();
    let end = browser.end_of(node);
    let duration = match browser.duration_of(node) {
        Some(duration) => duration_text(duration.0),
        None => node.open_call().map_or("", |_| "…").to_owned(),
    };
    let marker = match (browser.has_children(node), browser.is_folded(node)) {
        (false, _) => "  ",
        (true, false) => "▾ ",
        (true, true) => "▸ ",
    };
    let indent = 2 * node.depth.saturating_sub(hidden_levels).min(width.into()) as usize;
    let mut spans = vec![
        format!("{:>10}  ", seconds(node.time)).dim(),
        format!("{duration:>8}  {:indent$}{marker}", "").into(),
    ];
    spans.extend(node.call().and_then(|call| call.goroutine).map(|id| format!("g{id} ").dim()));
    let mut arguments = None;
    node.describe(end, |part, text| {
        let span = Span::from(text.to_owned());
        if matches!(part, Part::Arguments) {
            arguments = Some(spans.len());
        }
        spans.push(match part {
            Part::Plain | Part::Arguments => span,
            Part::Name => span.bold(),
            Part::KernelName => span.magenta(),
            Part::Trouble => span.red(),
            Part::Waiting => span.yellow(),
        });
    });
    let excess = spans.iter().map(Span::width).sum::<usize>().saturating_sub(width.into());
    if let Some(index) = arguments
        && excess != 0
    {
        spans[index] = shortened(&spans[index], excess);
    }
    fitted(Line::from(spans), width)
}

/// Cuts a line that is too wide, and marks the cut: what is left of a number reads as another.
fn fitted(line: Line<'static>, width: u16) -> Line<'static> {
    if line.width() <= width.into() {
        return line;
    }
    let mut room = usize::from(width).saturating_sub(1);
    let mut spans = Vec::new();
    for span in line.spans {
        if let Some(left) = room.checked_sub(span.width()) {
            room = left;
            spans.push(span);
        } else {
            spans.push(Span::styled(start_of(&span, room) + "…", span.style));
            break;
        }
    }
    Line { spans, ..line }
}

/// As much of a span's text as fits in some columns.
fn start_of(span: &Span<'_>, mut columns: usize) -> String {
    let text = span.styled_graphemes(Style::new()).map_while(|grapheme| {
        columns = columns.checked_sub(Span::raw(grapheme.symbol).width())?;
        Some(grapheme.symbol)
    });
    text.collect()
}

/// Wraps lines at any character, and marks the end if they do not all fit in `area`.
fn wrapped(lines: Vec<Line<'static>>, area: Rect) -> Vec<Line<'static>> {
    let width = usize::from(area.width);
    let height = usize::from(area.height);
    let mut rows = Vec::new();
    for line in &lines {
        let mut row = Line::default();
        let mut used = 0;
        for grapheme in line.styled_graphemes(Style::new()) {
            let span = Span::styled(grapheme.symbol.to_owned(), grapheme.style);
            if used + span.width() > width {
                rows.push(std::mem::take(&mut row));
                used = 0;
            }
            if rows.len() > height {
                break;
            }
            used += span.width();
            row.push_span(span);
        }
        rows.push(row);
    }
    if rows.len() > height {
        rows.truncate(height);
        if let Some(mut last) = rows.pop() {
            last.push_span(" …");
            rows.push(fitted(last, area.width));
        }
    }
    rows
}

/// Takes columns off the end of the arguments, so that the result after them stays in sight.
fn shortened(arguments: &Span<'_>, by: usize) -> Span<'static> {
    const ELLIPSIS: &str = "…)";
    const LEAST: usize = 12;
    let text = start_of(arguments, arguments.width().saturating_sub(by + 2).max(LEAST));
    if text == arguments.content { text.into() } else { (text + ELLIPSIS).into() }
}

fn seconds(Nanos(ns): Nanos) -> String {
    format!("{}.{:06}", ns / 1_000_000_000, ns % 1_000_000_000 / 1000)
}

fn details_of(node: &Node, browser: &Browser) -> Vec<Line<'static>> {
    if let Content::Milestone { text } | Content::OffCpu { text, .. } = &node.content {
        return vec![text.clone().into(), format!("at {} s", seconds(node.time)).dim().into()];
    }
    let Some(call) = node.call() else {
        return vec![
            "Events are missing here, so the calls around this row may be incomplete.".into(),
        ];
    };
    let end = browser.end_of(node);
    let line = call.line.map(|line| format!(":{line}")).unwrap_or_default();
    let source =
        call.file.as_ref().map(|file| format!(" at {}{line}", escape(file))).unwrap_or_default();
    let place = format!(" in {}{source}", escape(&call.function.object));
    let took =
        end.map(|end| format!(", took {}", duration_text(end.duration.0))).unwrap_or_default();
    let mut lines = vec![
        Line::from(vec![escape(&call.function.name).into_owned().bold(), place.into()]),
        format!("depth {}, at {} s{took}", node.depth, seconds(node.time)).dim().into(),
    ];
    lines.extend(call.values.lines().map(|value| Line::from(value.to_owned())));
    if let Some(end) = end {
        lines.push(match &end.outcome {
            Outcome::Void => "returned".into(),
            Outcome::Value { text, .. } => format!("returned {text}").into(),
            Outcome::Unwound(_) => "ended without returning".into(),
        });
        lines.extend(end.values.lines().map(|value| Line::from(value.to_owned())));
    }
    lines
}

fn status_line(app: &App) -> Line<'static> {
    let warning = app.browser.survey.findings.warning.as_ref();
    match (&app.mode, app.notice.as_ref().or(warning)) {
        (Mode::Typing(text), _) => format!("/{text}█").into(),
        (Mode::Searching { block, .. }, _) => {
            format!(" searching for '{}': at {}% (Esc stops)", app.search, percent(*block, app))
                .into()
        }
        (Mode::Awaiting { .. }, _) => {
            " the slowest call is known once indexing is done (Esc stops)".into()
        }
        (Mode::Reporting(report), _) => {
            let block = report.block.min(app.browser.survey.findings.blocks_read);
            format!(" adding up the call: at {}% (Esc stops)", percent(block, app)).into()
        }
        (Mode::Reading { .. }, _) => {
            " Up and Down scroll, and any other key goes back".dim().into()
        }
        (_, Some(notice)) => format!(" {}", escape(notice)).yellow().into(),
        (_, None) => format!(" {HINTS}").dim().into(),
    }
}

fn thread_lines(app: &App) -> Vec<Line<'static>> {
    let threads = app.browser.survey.findings.threads.iter();
    let lines = threads.map(|(thread, info)| {
        let calls = count_text(info.calls, "call");
        format!("{:16} pid {:<8} tid {:<8} {calls:>17}", info.comm, thread.pid, thread.tid).into()
    });
    lines.collect()
}

fn draw_popup(frame: &mut Frame, title: &str, lines: Vec<Line<'static>>, selected: Option<usize>) {
    let width = lines.iter().map(Line::width).max().unwrap_or(title.len()) + 4;
    let [width, height] = [width, lines.len() + 2].map(|size| size.try_into().unwrap_or(u16::MAX));
    let area = frame.area().centered(Constraint::Length(width), Constraint::Length(height));
    let border = Block::bordered().title(title).padding(Padding::horizontal(1));
    let room = border.inner(area).width;
    let list = List::new(lines.into_iter().map(|line| fitted(line, room)))
        .block(border)
        .highlight_style(Style::new().reversed());
    frame.render_widget(Clear, area);
    frame.render_stateful_widget(list, area, &mut ListState::default().with_selected(selected));
}
