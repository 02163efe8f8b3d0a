//! Suggestions for a name that was not found.

const MOST_SUGGESTIONS: usize = 3;

/// The few `candidates` that `wanted` is most likely a slip for, best first.
pub fn nearest_names<S: AsRef<str>>(
    wanted: &str,
    candidates: impl IntoIterator<Item = S>,
) -> Vec<String> {
    let wanted = wanted.to_lowercase();
    let score = |candidate: S| {
        let candidate = candidate.as_ref();
        Some((distance(&wanted, candidate)?, candidate.len(), candidate.to_owned()))
    };
    let mut scored: Vec<_> = candidates.into_iter().filter_map(score).collect();
    scored.sort_unstable();
    scored.dedup();
    scored.into_iter().take(MOST_SUGGESTIONS).map(|(_, _, name)| name).collect()
}

/// A question that offers `names`, or `None` if there are none.
pub fn did_you_mean(names: &[String]) -> Option<String> {
    let (last, others) = names.split_last()?;
    Some(match others {
        [] => format!("did you mean {last}?"),
        _ => format!("did you mean {} or {last}?", others.join(", ")),
    })
}

/// Edits from `wanted` to the candidate or to its last components, if they are few enough.
fn distance(wanted: &str, candidate: &str) -> Option<usize> {
    let candidate = candidate.to_lowercase();
    let allowed = (wanted.len() / 3).clamp(1, 4);
    let edits = |name: &str| {
        (name.len().abs_diff(wanted.len()) <= allowed)
            .then(|| strsim::osa_distance(wanted, name))
            .filter(|edits| *edits <= allowed)
    };
    let tails = candidate.match_indices([':', '.', '/']).map(|(at, _)| &candidate[at + 1..]);
    let is_part = || wanted.len() >= 4 && candidate.contains(wanted);
    let fewest = tails.chain([candidate.as_str()]).filter_map(edits).min();
    fewest.or_else(|| is_part().then_some(allowed + 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slips_come_before_longer_names() {
        let names = ["vfs_writev", "vfs_read", "vfs_write", "ksys_write", "vfs_write"];
        assert_eq!(nearest_names("vfs_wirte", names), ["vfs_write", "vfs_writev"]);
        assert!(nearest_names("zzzzzz", names).is_empty());
    }

    #[test]
    fn a_missing_qualifier_is_suggested() {
        let names = ["ns::Parser::parse", "main.parse", "other"];
        assert_eq!(nearest_names("parse", names), ["main.parse", "ns::Parser::parse"]);
    }
}
