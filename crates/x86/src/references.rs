//! Finds what may refer to an address, without decoding the module.
//!
//! Every byte is tried as if it came just before a displacement. That finds all true references
//! and some false ones, which decoding the few parts that they lie in then weeds out.

use std::ops::Range;

/// Bytes at `from` that would refer to `to`, if they are what they seem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Candidate {
    pub to: u64,
    pub from: u64,
}

/// How far before or after its target a short jump can start.
pub(crate) const SHORT_REACH: u64 = 130;
/// How many bytes are tested at once.
const LANES: usize = 32;

/// Adds the 32-bit relative branches and `rip`-relative operands of `code` whose target is wanted.
pub(crate) fn relative(
    code: &[u8],
    start: u64,
    is_wanted: impl Fn(u64) -> bool,
    found: &mut Vec<Candidate>,
) {
    let mut try_at = |at: usize| {
        let Some(displacement) = code.get(at + 1..).and_then(<[u8]>::first_chunk) else { return };
        let from = start + at as u64;
        let to = (from + 5).wrapping_add_signed(i32::from_le_bytes(*displacement).into());
        if is_wanted(to) {
            found.push(Candidate { to, from });
        }
    };
    if code.first().is_some_and(|first| precedes_displacement(0, *first)) {
        try_at(0);
    }
    let mut at = 1;
    while let Some(pairs) = code.get(at - 1..).and_then(<[u8]>::first_chunk::<{ LANES + 1 }>) {
        // Free of branches, so that it compiles to vector instructions.
        let hits: [u8; LANES] =
            std::array::from_fn(|lane| precedes_displacement(pairs[lane], pairs[lane + 1]).into());
        for (word, hits) in hits.as_chunks().0.iter().enumerate() {
            let mut hits = u64::from_le_bytes(*hits);
            while hits != 0 {
                try_at(at + word * 8 + hits.trailing_zeros() as usize / 8);
                hits &= hits - 1;
            }
        }
        at += LANES;
    }
    (at..code.len()).filter(|at| precedes_displacement(code[at - 1], code[*at])).for_each(try_at);
}

fn precedes_displacement(before: u8, byte: u8) -> bool {
    let is_call_or_jump = byte & 0xfe == 0xe8;
    let is_branch = (before == 0x0f) & (byte & 0xf0 == 0x80);
    let is_xbegin = (before == 0xc7) & (byte == 0xf8);
    let is_rip_operand = byte & 0xc7 == 0x05;
    is_call_or_jump | is_branch | is_xbegin | is_rip_operand
}

/// Adds the 32-bit constants of `code` that are wanted addresses.
pub(crate) fn absolute(
    code: &[u8],
    start: u64,
    is_wanted: impl Fn(u64) -> bool,
    found: &mut Vec<Candidate>,
) {
    let constants = code.array_windows().map(|bytes| u64::from(u32::from_le_bytes(*bytes)));
    let candidates = constants.zip(start..).map(|(to, from)| Candidate { to, from });
    found.extend(candidates.filter(|candidate| is_wanted(candidate.to)));
}

/// The short jumps of `code` that go into `range`.
pub(crate) fn short(
    code: &[u8],
    start: u64,
    range: &Range<u64>,
) -> impl Iterator<Item = Candidate> {
    let pairs = code.array_windows().zip(start..);
    let jumps = pairs.filter(|([opcode, _], _)| matches!(opcode, 0x70..=0x7f | 0xe0..=0xe3 | 0xeb));
    jumps
        .map(|([_, offset], from)| Candidate {
            to: (from + 2).wrapping_add_signed((*offset as i8).into()),
            from,
        })
        .filter(|candidate| range.contains(&candidate.to))
}
