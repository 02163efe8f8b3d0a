//! The whole browser on a recording of many blocks, driven by keys and read off the screen.

use std::sync::Arc;

use callscope_recording::{Reader, Writer};
use callscope_testkit::{Scratch, Script, wait_until};
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::KeyCode;

use crate::app::{Activity, App};
use crate::browser::Browser;
use crate::draw::draw;

const STACK: u64 = 0x7ffd_0000_0000;
const STEPS: i64 = 100_000;

/// `main` calls `run`, which takes many steps of which one is slow, and then `finish`. A second
/// thread makes one call in the middle.
fn program() -> Script {
    let mut script = Script::default();
    script.call("main", STACK, 0).call("run", STACK - 64, 1);
    for step in 0..STEPS {
        script.call("step", STACK - 128, step);
        if step == 70_000 {
            script
                .wait(5_000_000)
                .name_thread(101, "work\x1ber")
                .leaf("k_open", 64, -2)
                .on(Script::PID);
        }
        script.ret("step", STACK - 128, step + 1);
    }
    script.ret("run", STACK - 64, 42).leaf("finish", STACK - 64, 7).ret("main", STACK, 0);
    script
}

struct Session {
    app: App,
    terminal: Terminal<TestBackend>,
}

impl Session {
    fn new(script: &Script) -> Session {
        let scratch = Scratch::empty();
        let mut writer = Writer::create(&scratch.join("recording")).unwrap();
        writer.started().unwrap();
        script.play(&mut writer);
        writer.close().unwrap();
        let reader = Arc::new(Reader::open(&scratch.join("recording")).unwrap());
        let terminal = Terminal::new(TestBackend::new(80, 24)).unwrap();
        Session { app: App::new(Browser::new(reader).unwrap(), "recording"), terminal }
    }

    /// Presses keys, lets all work finish after each, and gives the lines of the screen.
    fn press(&mut self, keys: &str) -> Vec<String> {
        let code = |key| if key == '\n' { KeyCode::Enter } else { KeyCode::Char(key) };
        for key in [KeyCode::Null].into_iter().chain(keys.chars().map(code)) {
            if key != KeyCode::Null {
                self.app.press(key.into());
            }
            wait_until("the browser", || matches!(self.app.work(), Activity::Idle));
            self.terminal.draw(|frame| draw(frame, &mut self.app)).unwrap();
        }
        let buffer = self.terminal.backend().buffer();
        let lines = buffer.content.chunks(buffer.area.width.into());
        lines
            .map(|cells| {
                String::from_iter(cells.iter().map(|cell| cell.symbol())).trim_end().into()
            })
            .collect()
    }

    /// The text of the cursor's row, after some keys.
    fn selected(&mut self, keys: &str) -> String {
        self.press(keys);
        let node = self.app.cursor.as_ref().unwrap().node();
        let mut text = String::new();
        node.describe(self.app.browser.end_of(node), |_, part| text.push_str(part));
        text
    }
}

#[test]
fn a_folded_call_is_passed_over_however_many_blocks_it_spans() {
    let mut session = Session::new(&program());
    assert!(session.app.browser.block_count() > 2);
    let screen = session.press("j\n");
    assert!(screen[0].ends_with("100,004 calls, 2 threads"), "{screen:#?}");
    let rows = [
        "  0.000000    7.0 ms  ▾ main(n=0) = 0",
        "  0.000000    7.0 ms    ▸ run(n=1) = 42",
        "  0.007000     10 ns      finish(n=7) = 7",
        "",
    ];
    assert_eq!(screen[2..6], rows);
    let details = [
        " run in prog at /src/main.c:3",
        " depth 1, at 0.000000 s, took 7.0 ms",
        " n=1",
        " returned 42",
    ];
    assert_eq!(screen[17..21], details);
    assert_eq!(session.selected("Gk"), "run(n=1) = 42");
    assert_eq!(session.selected("lGk"), "step(n=99999) = 100000");
    assert_eq!(session.selected("h"), "run(n=1) = 42");
    assert_eq!(session.selected("Gk1"), "main(n=0) = 0");
}

#[test]
fn scrolling_meets_every_row_once_across_blocks() {
    let mut session = Session::new(&program());
    session.press("");
    let (rows, _) = session.app.screen(2 * STEPS as usize);
    let steps = rows
        .iter()
        .filter_map(|row| row.node().call())
        .filter(|call| &*call.function.name == "step");
    assert!(steps.map(|call| call.values.to_string()).eq((0..STEPS).map(|n| format!("n={n}\n"))));
    assert_eq!(rows.len(), STEPS as usize + 3);
}

#[test]
fn searches_and_jumps_open_folds_and_change_thread() {
    let mut session = Session::new(&program());
    assert_eq!(session.selected("1s"), "step(n=70000) = 70001");
    assert_eq!(session.selected("g/n=9999\n"), "step(n=9999) = 10000");
    assert_eq!(session.selected("n"), "step(n=99990) = 99991");
    assert_eq!(session.selected("N"), "step(n=9999) = 10000");
    assert_eq!(session.selected("S"), "step(n=70000) = 70001");
    assert_eq!(session.selected("/ENOENT\n"), "[k] k_open(n=-2) = -2 ENOENT");
    assert_eq!(session.press("n")[23], " no more rows have 'ENOENT'");
    assert!(session.press("t").iter().any(|line| line.contains(r"work\x1ber")));
    assert_eq!(session.selected("k\n"), "main(n=0) = 0");
}

#[test]
fn a_calls_report_adds_up_all_the_blocks_that_it_spans() {
    let mut session = Session::new(&program());
    let screen = session.press("jr");
    let rows =
        Vec::from_iter(screen[3..6].iter().map(|row| row.split_whitespace().collect::<Vec<_>>()));
    assert_eq!([rows[0][0], rows[0][5], rows[1][0], rows[1][5]], ["100000", "step", "1", "run"]);
    assert!(rows[1][1..3] == ["7.0", "ms"] && rows[2].is_empty(), "{screen:#?}");
}

#[test]
fn arguments_give_way_to_the_result() {
    let mut session = Session::new(Script::default().leaf("f", STACK, i64::MAX));
    session.terminal.backend_mut().resize(64, 24);
    assert!(session.press("")[2].ends_with("f(n=922337203685…) = 9223372036854775807"));
}

#[test]
fn a_number_is_never_cut_without_a_mark() {
    let mut session = Session::new(Script::default().leaf("a_long_name", STACK, i64::MAX));
    for width in 20..140 {
        session.terminal.backend_mut().resize(width, 24);
        let screen = session.press("");
        let row = screen[2].split('│').next().unwrap().trim_end();
        assert!(row.ends_with(&format!("= {}", i64::MAX)) || row.ends_with('…'), "{width}: {row}");
        let details: String = screen[17..23].concat().split_whitespace().collect();
        let is_whole = details.contains(&format!("returned{}", i64::MAX));
        assert!(width >= 120 || is_whole || details.ends_with('…'), "{width}: {details}");
    }
}

#[test]
fn no_key_fails_on_an_empty_recording_or_a_tiny_screen() {
    let mut one_call = Script::default();
    one_call.call("main", STACK, 0).lose(3);
    for (script, expected) in
        [(Script::default(), "There are no calls"), (one_call, "3 events lost")]
    {
        let mut session = Session::new(&script);
        assert!(session.press("").concat().contains(expected));
        for (width, height) in [(1, 1), (10, 3), (200, 2)] {
            session.terminal.backend_mut().resize(width, height);
            session.press("jkGg b\nhl10sSnNrjxDjkx/x\ntjk\n?xd");
        }
    }
}
