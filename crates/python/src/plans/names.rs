//! A quick test of a function's name, so that most calls that no probe selects write nothing.
//!
//! It lets through too much, and never too little. The translator applies the probes exactly.

use callscope_model::{BinaryOp, Expr};
use callscope_probe::Pattern;

use super::values::{ASCII, state};
use super::{add, and, equal, field, select};
use crate::release::{Release, offset};

/// No more than this is compared at each end of a name.
const MOST_BYTES: usize = 32;
/// With more patterns than this, testing them would cost more than it saves.
const MOST_PATTERNS: usize = 32;

/// Not zero if the string object at `name` may match one of the patterns.
pub(super) fn may_match(patterns: Vec<&Pattern>, name: &Expr, release: &Release) -> Expr {
    if patterns.len() > MOST_PATTERNS {
        return Expr::Const(1);
    }
    let tests = patterns.into_iter().map(|pattern| test(pattern, name, release));
    tests.rfold(Expr::Const(0), |others, test| select(test, Expr::Const(1), others))
}

fn test(pattern: &Pattern, name: &Expr, release: &Release) -> Expr {
    let typed = pattern.as_str();
    if !typed.is_ascii() {
        return Expr::Const(1);
    }
    let length = field(name, offset::STR_LENGTH);
    let text = name.clone().offset(release.ascii_text);
    if !pattern.is_glob() {
        let is_as_long = equal(length, Expr::Const(typed.len() as u64));
        return select(is_as_long, holds(&text, start_of(typed)), Expr::Const(0));
    }

    let prefix = start_of(typed.split(['*', '?', '[']).next().unwrap_or_default());
    let suffix = typed.rsplit(['*', '?', ']']).next().unwrap_or_default().as_bytes();
    let suffix = &suffix[suffix.len().saturating_sub(MOST_BYTES)..];
    let least = prefix.len().max(suffix.len());
    if least == 0 {
        return Expr::Const(1);
    }
    let end = add(text.clone(), length.clone()).offset(-(suffix.len() as i64));
    let has_ends = select(holds(&text, prefix), holds(&end, suffix), Expr::Const(0));
    let is_long_enough = Expr::binary(BinaryOp::LeUnsigned, Expr::Const(least as u64), length);
    let matches = select(is_long_enough, has_ends, Expr::Const(0));
    select(and(state(name), ASCII), matches, Expr::Const(1))
}

fn start_of(text: &str) -> &[u8] {
    &text.as_bytes()[..text.len().min(MOST_BYTES)]
}

/// Whether these bytes are at `address`.
fn holds(address: &Expr, bytes: &[u8]) -> Expr {
    if bytes.is_empty() {
        return Expr::Const(1);
    }
    let size = 1 << bytes.len().min(8).ilog2();
    let mut wanted = [0; 8];
    wanted[..size].copy_from_slice(&bytes[..size]);
    let is_equal = equal(address.clone().load(size as u8), Expr::Const(u64::from_le_bytes(wanted)));
    select(is_equal, holds(&address.clone().offset(size as i64), &bytes[size..]), Expr::Const(0))
}
