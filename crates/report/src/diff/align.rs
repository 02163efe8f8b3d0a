//! Walks the tracks of two runs side by side.
//!
//! Two calls are the same call if their callers are, and they have the same place among the calls
//! that those made. So a difference stays inside its caller, and the walk picks up again after it.

use std::io;

use super::compare::Comparer;
use super::pairing::pair_tracks;
use super::run::{Cursor, Names, Position, Run};
use super::siblings::{self, Move};
use super::token::{Kind, Token};
use super::{Change, Found, Side};

/// A call that both runs are inside.
pub struct Caller {
    pub calls: [Position; 2],
    pub function: u32,
    /// The moves that were planned for its siblings.
    moves: Vec<Move>,
}

/// Tells `report` of every difference.
pub fn align(
    runs: [&Run; 2],
    names: &Names<'_>,
    report: &mut dyn FnMut(Found<'_>),
) -> io::Result<()> {
    let mut comparer = Comparer::new(runs);
    for pair in pair_tracks(runs, names) {
        match pair {
            [Some(good), Some(bad)] => {
                let cursors = [Cursor::at_start(runs[0], good)?, Cursor::at_start(runs[1], bad)?];
                let mut walk = Walk {
                    cursors,
                    callers: Vec::new(),
                    moves: Vec::new(),
                    time: 0,
                    names,
                    comparer: &mut comparer,
                    report,
                };
                while walk.step()? {}
            }
            [Some(track), None] => report_unpaired(runs, Side::Good, track, names, report)?,
            [None, Some(track)] => report_unpaired(runs, Side::Bad, track, names, report)?,
            [None, None] => {}
        }
    }
    Ok(())
}

/// Reports the outermost calls of a track that the other run does not have.
fn report_unpaired(
    runs: [&Run; 2],
    side: Side,
    track: u32,
    names: &Names<'_>,
    report: &mut dyn FnMut(Found<'_>),
) -> io::Result<()> {
    let mut cursor = Cursor::at_start(runs[side as usize], track)?;
    while let Some(Token { function, time, .. }) = cursor.sibling() {
        let change = Change::Only { side, call: cursor.position() };
        report(Found {
            change,
            function: names.number(side as usize, function),
            callers: &[],
            time,
        });
        cursor.skip()?;
    }
    Ok(())
}

struct Walk<'a, 'run> {
    cursors: [Cursor<'run>; 2],
    callers: Vec<Caller>,
    /// What is planned for the next calls of the innermost caller, last first.
    moves: Vec<Move>,
    /// The time of the last token that the bad run's cursor has passed.
    time: u32,
    names: &'a Names<'run>,
    comparer: &'a mut Comparer<'run>,
    report: &'a mut dyn FnMut(Found<'_>),
}

impl Walk<'_, '_> {
    /// Goes past at least one token. Returns `false` at the end of both tracks.
    fn step(&mut self) -> io::Result<bool> {
        let next = match (self.moves.pop(), self.cursors[0].sibling(), self.cursors[1].sibling()) {
            (Some(planned), _, _) => planned,
            (None, Some(good), Some(bad)) => {
                let is_same_function =
                    self.names.number(0, good.function) == self.names.number(1, bad.function);
                if !is_same_function || good.compared != bad.compared {
                    self.moves = siblings::plan(&self.cursors, self.names)?;
                    return Ok(true);
                }
                Move::Pair
            }
            (None, Some(_), None) => Move::Skip(Side::Good, 1),
            (None, None, Some(_)) => Move::Skip(Side::Bad, 1),
            (None, None, None) => return self.leave(),
        };
        match next {
            Move::Pair => self.enter()?,
            Move::Skip(side, count) => self.skip(side, count)?,
        }
        Ok(true)
    }

    /// Goes into the next call of both runs, or past their next hit.
    fn enter(&mut self) -> io::Result<()> {
        let calls = self.cursors.each_ref().map(Cursor::position);
        let Some(Token { kind, function, .. }) = self.cursors[0].token() else { return Ok(()) };
        let function = self.names.number(0, function);
        self.compare_and_advance(calls, function)?;
        if kind == Kind::Call {
            self.callers.push(Caller { calls, function, moves: std::mem::take(&mut self.moves) });
        }
        Ok(())
    }

    /// Goes past the ends of the innermost caller. Returns `false` if there is none.
    fn leave(&mut self) -> io::Result<bool> {
        let Some(Caller { calls, function, moves }) = self.callers.pop() else { return Ok(false) };
        self.moves = moves;
        self.compare_and_advance(calls, function)?;
        Ok(true)
    }

    fn compare_and_advance(&mut self, calls: [Position; 2], function: u32) -> io::Result<()> {
        if let (Some(good), Some(bad)) = (self.cursors[0].token(), self.cursors[1].token()) {
            self.time = bad.time;
            if good.kind != bad.kind || good.compared != bad.compared {
                let name = &self.names.name(function).function;
                for part in self.comparer.differences(name, [good, bad]) {
                    let change = Change::Value { calls, part };
                    (self.report)(Found {
                        change,
                        function,
                        callers: &self.callers,
                        time: bad.time,
                    });
                }
            }
        }
        self.cursors[0].advance()?;
        self.cursors[1].advance()
    }

    fn skip(&mut self, side: Side, count: usize) -> io::Result<()> {
        let cursor = &mut self.cursors[side as usize];
        for _ in 0..count {
            let Some(token) = cursor.sibling() else { break };
            if side == Side::Bad {
                self.time = token.time;
            }
            (self.report)(Found {
                change: Change::Only { side, call: cursor.position() },
                function: self.names.number(side as usize, token.function),
                callers: &self.callers,
                time: self.time,
            });
            cursor.skip()?;
        }
        Ok(())
    }
}
