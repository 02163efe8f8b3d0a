//! What the keys do.

use callscope_report::escape;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use crate::browser::{Browser, Direction, Row};
use crate::call_report::CallReport;
use crate::page::Node;
use crate::survey::Bookmark;

pub const KEYS: [(&str, &str); 16] = [
    ("Up Down k j", "move by a row"),
    ("PgUp PgDn b Space", "move by a screen"),
    ("Home End g G", "go to the thread's first or last row"),
    ("Enter", "fold or unfold the call"),
    ("Left h", "fold the call, or go to its caller"),
    ("Right l", "unfold the call"),
    ("1-9 0", "show that many levels, or all"),
    ("/ n N", "search names and values; next, previous"),
    ("s", "go to the slowest call, by self time"),
    ("S", "go to this function's longest call"),
    ("t", "choose a thread"),
    ("d", "show or hide the details"),
    ("D", "show the whole of the details"),
    ("r", "show a report of what the call did"),
    ("?", "show these keys"),
    ("q", "quit"),
];

pub enum Activity {
    Quit,
    Searching,
    Surveying,
    Idle,
}

pub enum Mode {
    Browsing,
    /// The text of a search is being typed.
    Typing(String),
    /// It has looked at the nodes of `block` up to the one at `passed`, if any.
    Searching {
        direction: Direction,
        block: usize,
        passed: Option<usize>,
    },
    /// A jump to the slowest call waits for the survey.
    Awaiting {
        same_function: bool,
    },
    /// The thread at this index is selected.
    Threads(usize),
    /// A call's report is being added up, or waits for the survey.
    Reporting(CallReport),
    /// The whole screen has that report, or else the details, from this line on.
    Reading {
        report: Option<Vec<String>>,
        top: usize,
    },
    Help,
    Quit,
}

pub struct App {
    pub title: String,
    pub browser: Browser,
    /// `None` while no row has been found.
    pub cursor: Option<Row>,
    /// How many rows are above the cursor on the screen.
    rows_above: usize,
    /// How many rows fitted on the screen when it was last drawn.
    height: usize,
    pub shows_details: bool,
    pub mode: Mode,
    pub search: String,
    /// Shown until the next key.
    pub notice: Option<String>,
}

impl App {
    pub fn new(browser: Browser, title: &str) -> App {
        App {
            title: escape(title).into_owned(),
            browser,
            cursor: None,
            rows_above: 0,
            height: 1,
            shows_details: true,
            mode: Mode::Browsing,
            search: String::new(),
            notice: None,
        }
    }

    /// Does a little of what takes too long for one key press.
    pub fn work(&mut self) -> Activity {
        self.browser.survey.update();
        if self.cursor.is_none() {
            let first = self.browser.edge(Direction::Down);
            self.jump(first);
        }
        let is_surveyed = self.browser.survey.is_complete();
        match self.mode {
            Mode::Quit => return Activity::Quit,
            Mode::Searching { direction, block, passed } => {
                self.search_page(direction, block, passed)
            }
            Mode::Awaiting { same_function } if is_surveyed => self.go_to_slowest(same_function),
            Mode::Reporting(ref mut report) if is_surveyed => {
                let is_done = report.advance(&mut self.browser);
                if is_done {
                    self.mode = Mode::Reading { report: Some(report.lines()), top: 0 };
                }
            }
            _ => {}
        }
        match self.mode {
            Mode::Searching { .. } => Activity::Searching,
            Mode::Reporting(_) if is_surveyed => Activity::Searching,
            _ if is_surveyed => Activity::Idle,
            _ => Activity::Surveying,
        }
    }

    /// The rows to draw, and the index of the cursor among them.
    pub fn screen(&mut self, height: usize) -> (Vec<Row>, usize) {
        self.height = height.max(1);
        let Some(cursor) = self.cursor.clone() else { return (Vec::new(), 0) };
        let mut rows = self.walk(&cursor, Direction::Up, self.rows_above.min(self.height - 1));
        self.rows_above = rows.len();
        let below = self.walk(&cursor, Direction::Down, self.height - 1 - rows.len());
        rows.reverse();
        rows.push(cursor);
        rows.extend(below);
        (rows, self.rows_above)
    }

    fn walk(&mut self, from: &Row, direction: Direction, most: usize) -> Vec<Row> {
        let mut rows: Vec<Row> = Vec::new();
        while rows.len() < most
            && let Some(next) = self.browser.step(rows.last().unwrap_or(from), direction)
        {
            rows.push(next);
        }
        rows
    }

    pub fn press(&mut self, key: KeyEvent) {
        self.notice = None;
        if key.code == KeyCode::Char('c') && key.modifiers.contains(KeyModifiers::CONTROL) {
            self.mode = Mode::Quit;
            return;
        }
        match std::mem::replace(&mut self.mode, Mode::Browsing) {
            Mode::Typing(text) => self.press_typing(key.code, text),
            Mode::Threads(selected) => self.press_in_threads(key.code, selected),
            Mode::Reading { report, top } => {
                if let Some(by) = self.lines_for(key.code) {
                    self.mode = Mode::Reading { report, top: top.saturating_add_signed(by) };
                }
            }
            Mode::Help => {}
            // A key cancels what is under way, and then does what it always does.
            _ => self.press_browsing(key.code),
        }
    }

    fn press_browsing(&mut self, key: KeyCode) {
        use Direction::{Down, Up};
        use KeyCode::Char;
        match key {
            Char('q') => self.mode = Mode::Quit,
            Char('?') | KeyCode::F(1) => self.mode = Mode::Help,
            Char('/') => self.mode = Mode::Typing(String::new()),
            Char('n') => self.start_search(Down),
            Char('N') => self.start_search(Up),
            Char('s') => self.mode = Mode::Awaiting { same_function: false },
            Char('S') => self.mode = Mode::Awaiting { same_function: true },
            Char('d') => self.shows_details = !self.shows_details,
            Char('D') if self.cursor.is_some() => {
                self.mode = Mode::Reading { report: None, top: 0 }
            }
            Char('r') => match self.cursor.as_ref().and_then(CallReport::new) {
                Some(report) => self.mode = Mode::Reporting(report),
                None => self.notice = Some("only a call has a report".into()),
            },
            Char('t') => {
                let own = self.cursor.as_ref().map(|row| row.node().thread);
                let mut threads = self.browser.survey.findings.threads.keys();
                self.mode =
                    Mode::Threads(threads.position(|thread| Some(*thread) == own).unwrap_or(0));
            }
            Char('j') | KeyCode::Down => self.scroll(Down, 1),
            Char('k') | KeyCode::Up => self.scroll(Up, 1),
            Char(' ') | KeyCode::PageDown => self.scroll(Down, self.height),
            Char('b') | KeyCode::PageUp => self.scroll(Up, self.height),
            Char('g') | KeyCode::Home => self.go_to_edge(Down),
            Char('G') | KeyCode::End => self.go_to_edge(Up),
            Char(digit @ '0'..='9') => self.show_levels(digit.to_digit(10).filter(|n| *n != 0)),
            _ => self.press_on_row(key),
        }
    }

    fn press_on_row(&mut self, key: KeyCode) {
        let Some(row) = self.cursor.clone() else { return };
        let node = row.node();
        let is_folded = self.browser.is_folded(node);
        match key {
            KeyCode::Enter => self.browser.set_folded(node, !is_folded),
            KeyCode::Char('l') | KeyCode::Right => self.browser.set_folded(node, false),
            KeyCode::Char('h') | KeyCode::Left if node.has_children && !is_folded => {
                self.browser.set_folded(node, true);
            }
            KeyCode::Char('h') | KeyCode::Left => self.go_to_ancestor(&row, row.ancestors().next()),
            _ => {}
        }
    }

    fn press_typing(&mut self, key: KeyCode, mut text: String) {
        match key {
            KeyCode::Esc => return,
            KeyCode::Enter => {
                if !text.is_empty() {
                    self.search = text;
                }
                return self.start_search(Direction::Down);
            }
            KeyCode::Backspace => drop(text.pop()),
            KeyCode::Char(character) => text.push(character),
            _ => {}
        }
        self.mode = Mode::Typing(text);
    }

    /// How far a key moves in a list.
    fn lines_for(&self, key: KeyCode) -> Option<isize> {
        match key {
            KeyCode::Char('j') | KeyCode::Down => Some(1),
            KeyCode::Char('k') | KeyCode::Up => Some(-1),
            KeyCode::Char(' ') | KeyCode::PageDown => Some(self.height as isize),
            KeyCode::Char('b') | KeyCode::PageUp => Some(-(self.height as isize)),
            _ => None,
        }
    }

    fn press_in_threads(&mut self, key: KeyCode, selected: usize) {
        let threads = &self.browser.survey.findings.threads;
        if key == KeyCode::Enter
            && let Some(&thread) = threads.keys().nth(selected)
        {
            self.browser.show_thread(thread);
            self.cursor = None;
            return;
        }
        let Some(by) = self.lines_for(key) else { return };
        self.mode =
            Mode::Threads(selected.saturating_add_signed(by).min(threads.len().saturating_sub(1)));
    }

    fn scroll(&mut self, direction: Direction, rows: usize) {
        let Some(cursor) = self.cursor.clone() else { return };
        let mut passed = self.walk(&cursor, direction, rows);
        self.rows_above = match direction {
            Direction::Down => self.rows_above + passed.len(),
            Direction::Up => self.rows_above.saturating_sub(passed.len()),
        };
        self.cursor = passed.pop().or(Some(cursor));
    }

    fn go_to_edge(&mut self, direction: Direction) {
        match self.browser.edge(direction) {
            Some(row) => {
                self.cursor = Some(row);
                self.rows_above = self.height;
            }
            None => self.notice = Some("this thread's last row has not been found yet".into()),
        }
    }

    fn show_levels(&mut self, levels: Option<u32>) {
        self.browser.show_levels(levels);
        if let Some(row) = self.cursor.clone() {
            let outermost_folded =
                row.ancestors().filter(|node| self.browser.is_folded(node)).last();
            self.go_to_ancestor(&row, outermost_folded);
        }
    }

    fn go_to_ancestor(&mut self, row: &Row, ancestor: Option<&Node>) {
        let bookmark =
            ancestor.and_then(Node::call).map(|call| Bookmark { key: call.key, block: row.block });
        let found = bookmark.and_then(|bookmark| self.browser.find(bookmark));
        self.jump(found);
    }

    fn go_to_slowest(&mut self, same_function: bool) {
        self.mode = Mode::Browsing;
        let findings = &self.browser.survey.findings;
        let call = self.cursor.as_ref().and_then(|row| row.node().call());
        let bookmark = match call {
            Some(call) if same_function => findings.longest.get(&call.key.function).copied(),
            _ => findings.slowest,
        };
        let found = bookmark.and_then(|bookmark| self.browser.find(bookmark));
        self.jump(found);
    }

    /// Puts a row in the middle of the screen.
    fn jump(&mut self, row: Option<Row>) {
        if let Some(row) = row {
            self.browser.reveal(&row);
            self.cursor = Some(row);
            self.rows_above = self.height / 2;
        }
    }

    fn start_search(&mut self, direction: Direction) {
        if let Some(row) = &self.cursor
            && !self.search.is_empty()
        {
            self.mode = Mode::Searching { direction, block: row.block, passed: Some(row.index) };
        }
    }

    /// Searches one block, in every thread.
    fn search_page(&mut self, direction: Direction, block: usize, passed: Option<usize>) {
        let page = self.browser.page(block);
        let mut text = String::new();
        let is_match = |index: &usize| {
            let node = &page.nodes[*index];
            text.clear();
            node.describe(self.browser.end_of(node), |_, part| text.push_str(part));
            !node.carried && text.contains(&self.search)
        };
        let (found, next) = match direction {
            Direction::Down => (
                (passed.map_or(0, |index| index + 1)..page.nodes.len()).find(is_match),
                Some(block + 1),
            ),
            Direction::Up => {
                ((0..passed.unwrap_or(page.nodes.len())).rfind(is_match), block.checked_sub(1))
            }
        };
        self.mode = Mode::Browsing;
        match (found, next.filter(|next| *next < self.browser.block_count())) {
            (Some(index), _) => self.jump(Some(Row { page, block, index })),
            (None, Some(block)) => self.mode = Mode::Searching { direction, block, passed: None },
            (None, None) => self.notice = Some(format!("no more rows have '{}'", self.search)),
        }
    }
}
