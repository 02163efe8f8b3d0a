//! Shortens values that would swamp a line of the tree.

use callscope_model::Value;

use crate::escape::push_name;
use crate::text::text_value;
use crate::units::Append;

/// A struct or a list whose text has more bytes than this is shortened.
const LONGEST: usize = 120;
/// In a shortened one, a struct or a list that is longer than this shows only its brackets.
const LONGEST_INNER: usize = 40;

/// As [`text_value`], but a long struct or list keeps only its first parts. Each of those is whole,
/// or stands as `{…}` or `[…]`.
#[inline]
pub(crate) fn brief_value(out: &mut Vec<u8>, value: &Value) {
    let start = out.len();
    text_value(out, value);
    if out.len() - start > LONGEST {
        shorten(out, start, value);
    }
}

#[cold]
fn shorten(out: &mut Vec<u8>, start: usize, value: &Value) {
    let (brackets, parts, mut is_cut): (_, Vec<_>, _) = match value {
        Value::Struct(members) => {
            (b"{}", members.iter().map(|(name, member)| (Some(name), member)).collect(), false)
        }
        Value::List { items, cut } => (b"[]", items.iter().map(|it| (None, it)).collect(), *cut),
        _ => return,
    };
    out.truncate(start);
    out.push(brackets[0]);
    let first = out.len();
    for (name, part) in parts {
        let before = out.len();
        if before > first {
            out.text(", ");
        }
        if let Some(name) = name {
            push_name(out, name);
            out.push(b'=');
        }
        push_part(out, part);
        if out.len() - start > LONGEST {
            out.truncate(before);
            is_cut = true;
            break;
        }
    }
    if is_cut {
        out.text(if out.len() > first { ", …" } else { "…" });
    }
    out.push(brackets[1]);
}

fn push_part(out: &mut Vec<u8>, part: &Value) {
    let start = out.len();
    text_value(out, part);
    let stand_in = match part {
        Value::Struct(_) => "{…}",
        Value::List { .. } => "[…]",
        _ => return,
    };
    if out.len() - start > LONGEST_INNER {
        out.truncate(start);
        out.text(stand_in);
    }
}
