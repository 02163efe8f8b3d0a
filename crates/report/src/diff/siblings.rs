//! Lines up the calls that two calls made, where they stop being the same.

use std::hash::BuildHasher;
use std::io;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::Side;
use super::run::{Cursor, Names};

/// How many calls of each run are lined up at a time. The work grows with its square.
const WINDOW: usize = 64;
/// How many calls are searched for common ground, when the windows have none.
const REACH: usize = 1 << 16;

/// What to do with the next calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    /// The next call of each run is the same call.
    Pair,
    /// This many calls were made in only one run.
    Skip(Side, usize),
}

#[derive(Clone, Copy)]
struct Sibling {
    function: u32,
    /// A hash of its arguments.
    arguments: u64,
}

/// The next moves, last first. Both cursors must be at a call or a hit.
pub fn plan(cursors: &[Cursor<'_>; 2], names: &Names<'_>) -> io::Result<Vec<Move>> {
    let mut ahead = cursors.clone();
    let good = window(&mut ahead[0], 0, names)?;
    let bad = window(&mut ahead[1], 1, names)?;
    let mut moves = best_moves(&good, &bad);
    let Some(first_pair) = moves.iter().position(|step| *step == Move::Pair) else {
        return search_further(ahead, [&good, &bad], names);
    };
    if ahead.iter().any(|cursor| cursor.sibling().is_some()) {
        // What comes after the windows may change how their later calls are best paired.
        let last_pair = moves.iter().take(WINDOW / 2).rposition(|step| *step == Move::Pair);
        moves.truncate(last_pair.unwrap_or(first_pair) + 1);
    }
    moves.reverse();
    Ok(moves)
}

fn window(cursor: &mut Cursor<'_>, side: usize, names: &Names<'_>) -> io::Result<Vec<Sibling>> {
    let mut siblings = Vec::new();
    while siblings.len() < WINDOW
        && let Some(token) = cursor.sibling()
    {
        let function = names.number(side, token.function);
        siblings.push(Sibling { function, arguments: FxBuildHasher.hash_one(token.compared) });
        cursor.skip()?;
    }
    Ok(siblings)
}

/// The longest common subsequence, in which calls with equal arguments count for more. Among equals
/// it pairs the earliest calls, so that the extra iterations of a loop are its last.
fn best_moves(good: &[Sibling], bad: &[Sibling]) -> Vec<Move> {
    let worth = |i: usize, j: usize| -> Option<u16> {
        let is_exact = good[i].arguments == bad[j].arguments;
        (good[i].function == bad[j].function).then_some(if is_exact { 3 } else { 2 })
    };
    // The best that can be made of what is left from each pair of places on.
    let width = bad.len() + 1;
    let mut best = vec![0; (good.len() + 1) * width];
    for i in (0..good.len()).rev() {
        for j in (0..bad.len()).rev() {
            let paired = worth(i, j).map_or(0, |worth| worth + best[(i + 1) * width + j + 1]);
            best[i * width + j] =
                paired.max(best[(i + 1) * width + j]).max(best[i * width + j + 1]);
        }
    }
    let mut moves = Vec::new();
    let mut i = 0;
    let mut j = 0;
    while i < good.len() && j < bad.len() {
        let here = best[i * width + j];
        if worth(i, j).is_some_and(|worth| here == worth + best[(i + 1) * width + j + 1]) {
            moves.push(Move::Pair);
            i += 1;
            j += 1;
        } else if here == best[(i + 1) * width + j] {
            moves.push(Move::Skip(Side::Good, 1));
            i += 1;
        } else {
            moves.push(Move::Skip(Side::Bad, 1));
            j += 1;
        }
    }
    moves
}

/// For windows that have no function in common, with cursors that are just past them. The runs may
/// have made long detours, and come back to the same function.
fn search_further(
    mut ahead: [Cursor<'_>; 2],
    windows: [&[Sibling]; 2],
    names: &Names<'_>,
) -> io::Result<Vec<Move>> {
    // Where each function was first called in each run. The earliest is inserted last.
    let mut first_calls: [FxHashMap<u32, usize>; 2] = windows.map(|window| {
        window.iter().enumerate().rev().map(|(place, sibling)| (sibling.function, place)).collect()
    });
    let mut passed = windows.map(<[Sibling]>::len);
    for _ in 0..REACH {
        if ahead.iter().all(|cursor| cursor.sibling().is_none()) {
            break;
        }
        for index in 0..2 {
            let Some(token) = ahead[index].sibling() else { continue };
            let function = names.number(index, token.function);
            if let Some(place) = first_calls[1 - index].get(&function) {
                passed[1 - index] = *place;
                return Ok(skips(passed));
            }
            first_calls[index].entry(function).or_insert(passed[index]);
            ahead[index].skip()?;
            passed[index] += 1;
        }
    }
    // Giving up a part of what was searched keeps the work in proportion to the calls.
    let given_up =
        |index: usize| windows[index].len().max(passed[0].min(passed[1]) / 16).min(passed[index]);
    Ok(skips([0, 1].map(given_up)))
}

/// The moves that pass this many calls of each run, last first.
fn skips([good, bad]: [usize; 2]) -> Vec<Move> {
    vec![Move::Skip(Side::Bad, bad), Move::Skip(Side::Good, good)]
}
