//! Reads the jump table of a `switch`.
//!
//! Compilers test the index, load a small entry, and add that, scaled, to a label. Nearly any byte
//! gives the address of an instruction, so a table is read only if that test shows its length.

use callscope_model::FileAddress;

use crate::decode::{Direction, Indexing, Op, Operation, Shift, Transfer, ZERO, words};

/// The cases of the table that `bytes` begin with. `code` leads up to its jump.
pub(super) fn cases(
    bytes: &[u8],
    table: FileAddress,
    code: &[u8],
    start: FileAddress,
) -> Option<Vec<FileAddress>> {
    let (mut count, mut entry, mut label, mut shift) = (None, None, None, None);
    for (address, word) in words(code, start) {
        match word.decode(address) {
            Op::AddConstant { to: ZERO, value, .. } => count = usize::try_from(1 - value).ok(),
            Op::Transfer(load @ Transfer { indexing: Indexing::Register(_), .. }) => {
                entry = Some(load)
            }
            Op::Address { target, is_page: false, .. } => label = Some(target),
            Op::Compute { op: Operation::Add, shift: own, .. } => shift = Some(own),
            _ => {}
        }
    }
    let (entry, label) = (entry?, label.filter(|label| *label != table)?);
    let (is_signed, scale) = match shift? {
        Shift::Extend(extension, scale) => (extension.signed, scale),
        Shift::Left(scale) => (entry.direction != Direction::Load, scale),
        _ => return None,
    };
    let size = usize::from(entry.size);
    if size > 4 {
        return None;
    }
    let case = |entry: &[u8]| {
        let is_negative = is_signed && entry[size - 1] >= 0x80;
        let mut whole = [if is_negative { 0xff } else { 0 }; 8];
        whole[..size].copy_from_slice(entry);
        label.offset(i64::from_le_bytes(whole) << scale)
    };
    Some(bytes.chunks_exact(size).take(count?).map(case).collect())
}
