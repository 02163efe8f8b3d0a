//! Finds what may refer to an address, without decoding the module.
//!
//! Every byte is tried as if it came just before a displacement. That finds all true references
//! and some false ones, which decoding the few parts that they lie in then weeds out.

use std::ops::Range;

/// Its `from` is the byte before a displacement, or the first of a constant.
pub(crate) use callscope_code::module::Mention as Candidate;
use callscope_model::FileAddress;

/// How far before or after its target a short jump can start.
pub(crate) const SHORT_REACH: u64 = 130;
/// How many bytes are tested at once.
const STRIDE: usize = 64;

/// Adds the 32-bit relative branches and `rip`-relative operands of `code` whose target is wanted.
pub(crate) fn relative(
    code: &[u8],
    start: FileAddress,
    is_wanted: impl Fn(FileAddress) -> bool,
    found: &mut Vec<Candidate>,
) {
    let mut try_at = |at: usize| {
        let Some(displacement) = code.get(at + 1..).and_then(<[u8]>::first_chunk) else { return };
        let from = start + at as u64;
        let to = (from + 5).offset(i32::from_le_bytes(*displacement).into());
        if is_wanted(to) {
            found.push(Candidate { to, from });
        }
    };
    for at in (0..code.len()).step_by(STRIDE) {
        let whole = at.checked_sub(1).and_then(|before| code[before..].first_chunk());
        let mut hits = match whole {
            Some(bytes) => before_displacements(bytes),
            None => {
                let (bytes, mut padded) = (&code[at.saturating_sub(1)..], [0; STRIDE + 1]);
                let room = padded[usize::from(at == 0)..].iter_mut();
                room.zip(bytes).for_each(|(to, from)| *to = *from);
                before_displacements(&padded)
            }
        };
        while hits != 0 {
            try_at(at + hits.trailing_zeros() as usize);
            hits &= hits - 1;
        }
    }
}

/// A bit for each byte but the first, set if a displacement may follow that byte.
#[cfg(any(test, not(target_arch = "x86_64")))]
fn before_displacements_bytewise(bytes: &[u8; STRIDE + 1]) -> u64 {
    let mut hits = 0;
    for (at, pair) in bytes.array_windows().enumerate() {
        let is_hit = matches!(pair, [_, 0xe8 | 0xe9] | [0x0f, 0x80..=0x8f] | [0xc7, 0xf8]);
        hits |= u64::from(is_hit || pair[1] & 0xc7 == 0x05) << at;
    }
    hits
}
#[cfg(not(target_arch = "x86_64"))]
use before_displacements_bytewise as before_displacements;

/// The same, 16 bytes at a time.
#[cfg(target_arch = "x86_64")]
#[inline]
fn before_displacements(bytes: &[u8; STRIDE + 1]) -> u64 {
    use safe_arch::{cmp_eq_mask_i8_m128i, m128i, move_mask_i8_m128i};
    let vector = |at: usize| m128i::from(bytes[at..].first_chunk().copied().unwrap_or([0u8; 16]));
    let is = |bytes: m128i, mask: u8, value: u8| {
        cmp_eq_mask_i8_m128i(bytes & [mask; 16].into(), [value; 16].into())
    };
    (0..STRIDE).step_by(16).fold(0, |hits, at| {
        let before = vector(at);
        let byte = vector(at + 1);
        let is_call_or_jump = is(byte, 0xfe, 0xe8);
        let is_branch = is(before, 0xff, 0x0f) & is(byte, 0xf0, 0x80);
        let is_xbegin = is(before, 0xff, 0xc7) & is(byte, 0xff, 0xf8);
        let is_rip_operand = is(byte, 0xc7, 0x05);
        let any = is_call_or_jump | is_branch | is_xbegin | is_rip_operand;
        hits | (move_mask_i8_m128i(any) as u64) << at
    })
}

/// Adds the 32-bit constants of `code` that are wanted addresses.
pub(crate) fn absolute(
    code: &[u8],
    start: FileAddress,
    is_wanted: impl Fn(FileAddress) -> bool,
    found: &mut Vec<Candidate>,
) {
    let constants =
        code.array_windows().map(|bytes| FileAddress(u32::from_le_bytes(*bytes).into()));
    let candidates =
        constants.zip((start.0..).map(FileAddress)).map(|(to, from)| Candidate { to, from });
    found.extend(candidates.filter(|candidate| is_wanted(candidate.to)));
}

/// The small negative constants that `code` may load with `movabs`. That is how the large code model
/// names a function: by its distance from the global offset table, which comes after the code.
pub(crate) fn negative(code: &[u8]) -> impl Iterator<Item = i64> {
    let loads = memchr::memchr2_iter(0x48, 0x49, code);
    loads.filter_map(|at| match *code[at + 1..].first_chunk::<9>()? {
        [0xb8..=0xbf, a, b, c, d, 0xff, 0xff, 0xff, 0xff] => {
            Some(i32::from_le_bytes([a, b, c, d]).into())
        }
        _ => None,
    })
}

/// The short jumps of `code` that go into `range`.
pub(crate) fn short(
    code: &[u8],
    start: FileAddress,
    range: &Range<FileAddress>,
) -> impl Iterator<Item = Candidate> {
    let pairs = code.array_windows().zip((start.0..).map(FileAddress));
    let jumps = pairs.filter(|([opcode, _], _)| matches!(opcode, 0x70..=0x7f | 0xe0..=0xe3 | 0xeb));
    jumps
        .map(|([_, offset], from)| Candidate {
            to: (from + 2).offset((*offset as i8).into()),
            from,
        })
        .filter(|candidate| range.contains(&candidate.to))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_searches_for_displacements_agree() {
        for pair in 0..=u16::MAX {
            let mut bytes = [0x90; STRIDE + 1];
            bytes[usize::from(pair) % STRIDE..][..2].copy_from_slice(&pair.to_le_bytes());
            assert_eq!(before_displacements(&bytes), before_displacements_bytewise(&bytes));
        }
    }

    #[test]
    fn a_branch_is_found_at_every_offset_and_only_if_it_is_whole() {
        for at in 0..3 * STRIDE {
            let code = [&vec![0x90; at][..], &[0x0f, 0x84, 0x10, 0, 0, 0]].concat();
            let mut found = Vec::new();
            relative(&code[..at + 5], FileAddress::ZERO, |_| true, &mut found);
            relative(&code, FileAddress::ZERO, |_| true, &mut found);
            assert_eq!(
                found,
                [Candidate { to: FileAddress(at as u64 + 0x16), from: FileAddress(at as u64 + 1) }]
            );
        }
    }
}
