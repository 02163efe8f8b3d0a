//! Which values of one call differ between two runs.
//!
//! Addresses, ids of processes and times differ in every run, and so do not count. Neither does a
//! value that is unavailable in either.

use std::ops::Range;
use std::sync::Arc;

use callscope_model::Value;
use rustc_hash::FxHashSet;

use super::Part;
use super::run::Run;
use super::token::{Kind, Token};

/// Functions whose results are ids or times. Other values that equal such a result are taken to be
/// that result, passed on.
#[rustfmt::skip]
const IDS_AND_TIMES: [&str; 19] = [
    "getpid", "getppid", "gettid", "getpgrp", "getpgid", "getsid", "setsid", "fork", "vfork",
    "clone", "clone3", "set_tid_address", "wait", "wait4", "waitpid", "pthread_self", "time",
    "times", "clock",
];
/// Members and parameters that hold a part of a time.
const PARTS_OF_TIMES: [&str; 3] = ["tv_sec", "tv_usec", "tv_nsec"];
/// No more pairs of such results are remembered.
const MAX_EQUIVALENTS: usize = 1 << 20;

/// Where Linux puts what it places at random: in a process, and in the kernel below its errors.
const RANDOM_ADDRESSES: [Range<u64>; 2] =
    [0x5500_0000_0000..1 << 48, 0xff00_0000_0000_0000..0xffff_ffff_ff00_0000];
/// A program may compute a time a little before or after it runs, as for a deadline.
const TIME_MARGIN_NS: i128 = 3600 * 1_000_000_000;
/// Seconds, milliseconds, microseconds and nanoseconds.
const TIME_UNITS_NS: [i128; 4] = [1_000_000_000, 1_000_000, 1_000, 1];
/// A number below this is never taken for a time, even soon after a clock has started.
const LEAST_TIME: i128 = 10_000_000;

pub struct Comparer<'a> {
    runs: [&'a Run; 2],
    /// A number of the good run, and the one that stands for it in the bad run.
    equivalents: FxHashSet<[i128; 2]>,
}

impl<'a> Comparer<'a> {
    pub fn new(runs: [&'a Run; 2]) -> Comparer<'a> {
        Comparer { runs, equivalents: FxHashSet::default() }
    }

    /// What differs between the starts of one call, or between its ends.
    pub fn differences(&mut self, function: &str, tokens: [Token<'_>; 2]) -> Vec<Part> {
        let [good_kind, bad_kind] = tokens.map(|token| token.kind);
        if good_kind == Kind::Cut || bad_kind == Kind::Cut {
            return Vec::new();
        }
        if good_kind != bad_kind {
            return vec![Part::Result];
        }
        let [good, bad] = tokens.map(Token::values);
        let mut parts = Vec::new();
        if let Some((good, bad)) = good.result.as_ref().zip(bad.result.as_ref()) {
            self.learn_from(function, good, bad);
            if !self.is_same(good, bad) {
                parts.push(Part::Result);
            }
        }
        for (index, (name, value)) in (0..).zip(&good.args) {
            if !self.is_same_as_namesake(name, value, &bad.args) {
                parts.push(if good_kind.ends_call() {
                    Part::AtReturn(index)
                } else {
                    Part::Argument(index)
                });
            }
        }
        parts
    }

    fn learn_from(&mut self, function: &str, good: &Value, bad: &Value) {
        // Zero and errors mean the same in every run.
        if let Some((good @ 1.., bad @ 1..)) = integer(good).zip(integer(bad))
            && IDS_AND_TIMES.contains(&function.trim_start_matches('_'))
            && self.equivalents.len() < MAX_EQUIVALENTS
        {
            self.equivalents.insert([good, bad]);
        }
    }

    /// A value that only one run has, as after a change to the source, is no difference.
    fn is_same_as_namesake(&self, name: &str, good: &Value, bad: &[(Arc<str>, Value)]) -> bool {
        let namesake = bad.iter().find(|(other, _)| **other == *name);
        PARTS_OF_TIMES.iter().any(|part| name.ends_with(part))
            || namesake.is_none_or(|(_, bad)| self.is_same(good, bad))
    }

    fn is_same(&self, good: &Value, bad: &Value) -> bool {
        if let Some((good, bad)) = integer(good).zip(integer(bad)) {
            return self.is_same_number([good, bad]);
        }
        match (good, bad) {
            (Value::Unavailable(_), _) | (_, Value::Unavailable(_)) => true,
            (Value::Pointer(_), Value::Pointer(_)) => true,
            (Value::Single(good), Value::Single(bad)) => good.to_bits() == bad.to_bits(),
            (Value::Double(good), Value::Double(bad)) => {
                good.to_bits() == bad.to_bits()
                    || self.are_times([*good, *bad].map(|number| number as i128))
            }
            (Value::Text { bytes: good, .. }, Value::Text { bytes: bad, .. }) => {
                self.is_same_text(good, bad) || differ_only_in_addresses(good, bad)
            }
            (Value::Struct(good), Value::Struct(bad)) => {
                // The cases of a Rust enum are structs with one member, which has the case's name.
                let is_other_case = matches!((&good[..], &bad[..]), ([a], [b]) if a.0 != b.0);
                !is_other_case
                    && good.iter().all(|(name, value)| self.is_same_as_namesake(name, value, bad))
            }
            (Value::List { items: good, .. }, Value::List { items: bad, .. }) => {
                good.len() == bad.len() && good.iter().zip(bad).all(|(a, b)| self.is_same(a, b))
            }
            _ => good == bad,
        }
    }

    fn is_same_number(&self, numbers: [i128; 2]) -> bool {
        let is_id = |side: usize| {
            u32::try_from(numbers[side]).is_ok_and(|id| self.runs[side].ids.contains(&id))
        };
        numbers[0] == numbers[1]
            || self.equivalents.contains(&numbers)
            || is_id(0) && is_id(1)
            || numbers.iter().all(|number| is_address(*number as u64))
            || self.are_times(numbers)
    }

    /// Whether each is about when its run was recorded, by the same clock and in the same unit.
    fn are_times(&self, numbers: [i128; 2]) -> bool {
        let is_during = |side: usize, start: u64, unit: i128, margin: i128| {
            let start = i128::from(start);
            let end = start + i128::from(self.runs[side].length.0);
            (start - margin..=end + margin).contains(&numbers[side].saturating_mul(unit))
        };
        numbers.iter().all(|number| *number >= LEAST_TIME)
            && TIME_UNITS_NS.into_iter().any(|unit| {
                let is_date = |side: usize| {
                    is_during(side, self.runs[side].start.unix_time.0, unit, TIME_MARGIN_NS)
                };
                let is_uptime =
                    |side: usize| is_during(side, self.runs[side].start.time.0, unit, unit);
                is_date(0) && is_date(1) || is_uptime(0) && is_uptime(1)
            })
    }

    /// Text is the same if only such numbers differ in it as do not count, as in `/proc/4242/maps`.
    fn is_same_text(&self, good: &[u8], bad: &[u8]) -> bool {
        let is_same_class = |a: &u8, b: &u8| a.is_ascii_digit() == b.is_ascii_digit();
        let number = |digits: &[u8]| -> Option<i128> { str::from_utf8(digits).ok()?.parse().ok() };
        let mut bad_parts = bad.chunk_by(is_same_class);
        let is_matched = |good: &[u8]| {
            let Some(bad) = bad_parts.next() else { return false };
            good == bad
                || number(good)
                    .zip(number(bad))
                    .is_some_and(|(a, b)| a != b && self.is_same_number([a, b]))
        };
        good.chunk_by(is_same_class).all(is_matched) && bad_parts.next().is_none()
    }
}

fn integer(value: &Value) -> Option<i128> {
    match *value {
        Value::Signed(number) => Some(number),
        Value::Unsigned(number) => number.try_into().ok(),
        Value::Hex(number) => Some(number.into()),
        _ => None,
    }
}

fn is_address(word: u64) -> bool {
    RANDOM_ADDRESSES.iter().any(|range| range.contains(&word))
}

/// Memory that is read as text may hold addresses, as a buffer does that is fresh from `malloc`.
fn differ_only_in_addresses(good: &[u8], bad: &[u8]) -> bool {
    let word_at = |bytes: &[u8], index: usize| {
        let bytes = bytes.chunks(8).nth(index).unwrap_or_default();
        bytes.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte))
    };
    // Six letters can look like an address too, but an address is seldom six letters.
    let is_binary_address = |word: u64| {
        is_address(word)
            && !word.to_le_bytes()[..6]
                .iter()
                .all(|byte| matches!(byte, b' '..=b'~' | b'\n' | b'\t'))
    };
    (0..good.len().max(bad.len()).div_ceil(8)).all(|index| {
        let good = word_at(good, index);
        let bad = word_at(bad, index);
        // A zero in an address ends the text, but randomising leaves the lowest byte as it is.
        let is_like_other = is_address(good) && is_address(bad) || good as u8 == bad as u8;
        good == bad || (is_binary_address(good) || is_binary_address(bad)) && is_like_other
    })
}
