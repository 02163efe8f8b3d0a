//! Putting a capture in the place of a field of the same name.

use callscope_model::{Capture, Expr, Field, Piece, Read, Source};
use callscope_values::has_pointers;

/// Adds a field. Names are the keys of a JSON object, so `n:x32` replaces the parameter `n`.
pub(super) fn add_or_replace(capture: &mut Capture, field: Field) {
    match capture.args.iter_mut().find(|other| other.name == field.name) {
        Some(other) => {
            let replaced = std::mem::replace(other, field);
            stop_following(capture, &replaced);
        }
        None => capture.args.push(field),
    }
}

/// Reading memory is most of what a probe costs, so what only `replaced` pointed to is not read.
fn stop_following(capture: &mut Capture, replaced: &Field) {
    let [read] = reads_of(replaced)[..] else { return };
    let pointer = match &capture.plan.reads[read] {
        Read::Word(pointer) if has_pointers(&replaced.shape) => pointer.clone(),
        // A library call's buffer is a whole read.
        Read::Bytes { address, .. } if replaced.source == Source::Whole(read) => address.clone(),
        _ => return,
    };
    let leads_from_pointer = |read: &Read| match read {
        Read::Word(expr) | Read::Text { address: expr, .. } | Read::Bytes { address: expr, .. } => {
            expr.contains(&|part| *part == pointer)
        }
        _ => false,
    };
    let mut in_use = Vec::new();
    for field in capture.args.iter().chain(&capture.value) {
        let reads = reads_of(field);
        if has_pointers(&field.shape)
            && reads.iter().any(|at| leads_from_pointer(&capture.plan.reads[*at]))
        {
            return;
        }
        in_use.extend(reads);
    }
    for (index, read) in capture.plan.reads.iter_mut().enumerate() {
        if !matches!(read, Read::Word(_)) && leads_from_pointer(read) && !in_use.contains(&index) {
            // Other fields know their reads by their indexes, so it cannot be taken out.
            *read = Read::Word(Expr::Const(0));
        }
    }
}

/// The indexes of the reads that hold a field's own bytes.
fn reads_of(field: &Field) -> Vec<usize> {
    let read_of = |piece: &Piece| match piece {
        Piece::Read { read, .. } => Some(*read),
        _ => None,
    };
    match &field.source {
        Source::Pieces(pieces) => pieces.iter().filter_map(read_of).collect(),
        Source::Whole(read) => vec![*read],
        Source::Unavailable(_) => Vec::new(),
    }
}
