//! Which tasks a trace of all tasks is narrowed to. `programs/tasks.h` applies it.

/// The longest name that the kernel keeps for a task.
const LONGEST_NAME: usize = 15;

/// A task is traced while it passes every test that is given.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// A pattern for its name.
    pub name: Option<NamePattern>,
    /// Its real user id.
    pub uid: Option<u32>,
    /// The id of its cgroup, or of one above that.
    pub cgroup: Option<u64>,
}

impl Filter {
    /// Whether every task passes.
    pub fn is_empty(&self) -> bool {
        self.name.is_none() && self.uid.is_none() && self.cgroup.is_none()
    }
}

/// A glob for a task's name, as an automaton.
///
/// Bit N of the state is set while the name so far can have matched N of the pattern's single
/// bytes. Each byte of the name moves the bits up by one, and keeps those that `steps` has for it.
/// A `*` lets a bit stay where it is as well.
#[derive(Clone, Debug)]
pub struct NamePattern {
    pub(crate) steps: Box<[u32; 256]>,
    pub(crate) loops: u32,
    pub(crate) end: u32,
}

/// Why a pattern can match no task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "the kernel keeps only the first {LONGEST_NAME} bytes of a task's name, so nothing matches"
)]
pub struct NameTooLong;

impl NamePattern {
    /// Reads `*`, `?` and classes such as `[a-f]` and `[!0-9]`. A backslash makes the next byte
    /// stand for itself.
    pub fn new(glob: &str) -> Result<NamePattern, NameTooLong> {
        let mut pattern = NamePattern { steps: Box::new([0; 256]), loops: 0, end: 1 };
        let mut rest = glob.as_bytes();
        while !rest.is_empty() {
            if let [b'*', after @ ..] = rest {
                pattern.loops |= pattern.end;
                rest = after;
                continue;
            }
            pattern.end <<= 1;
            if pattern.end > 1 << LONGEST_NAME {
                return Err(NameTooLong);
            }
            let accepted;
            (accepted, rest) = split_single(rest);
            for (steps, is_accepted) in pattern.steps.iter_mut().zip(accepted) {
                if is_accepted {
                    *steps |= pattern.end;
                }
            }
        }
        Ok(pattern)
    }
}

/// Takes what stands for one byte off a glob that is not empty, and gives the bytes that it accepts.
fn split_single(glob: &[u8]) -> ([bool; 256], &[u8]) {
    let only = |byte: u8| std::array::from_fn(|other| other == usize::from(byte));
    match glob {
        [b'?', rest @ ..] => ([true; 256], rest),
        [b'\\', byte, rest @ ..] => (only(*byte), rest),
        [b'[', rest @ ..] if let Some(end @ 1..) = rest.iter().position(|byte| *byte == b']') => {
            (class(&rest[..end]), &rest[end + 1..])
        }
        _ => (only(glob[0]), &glob[1..]),
    }
}

fn class(mut members: &[u8]) -> [bool; 256] {
    let is_negated = matches!(members, [b'!' | b'^', _, ..]);
    if is_negated {
        members = &members[1..];
    }
    let mut accepted = [is_negated; 256];
    loop {
        let range;
        (range, members) = match members {
            [low, b'-', high, rest @ ..] => (*low..=*high, rest),
            [byte, rest @ ..] => (*byte..=*byte, rest),
            [] => return accepted,
        };
        for byte in range {
            accepted[usize::from(byte)] = !is_negated;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As `name_matches` in `tasks.h`.
    fn matches(glob: &str, name: &str) -> bool {
        let pattern = NamePattern::new(glob).unwrap();
        let step = |states: u32, byte: u8| {
            states << 1 & pattern.steps[usize::from(byte)] | states & pattern.loops
        };
        name.bytes().fold(1, step) & pattern.end != 0
    }

    #[test]
    fn globs_match_whole_names() {
        for (glob, yes, no) in [
            ("cat", "cat", "cats"),
            ("kworker/*", "kworker/0:1", "kworker"),
            ("*d", "sshd", "sshd-session"),
            ("a*b*c", "aXbbYc", "acb"),
            ("?s", "ls", "s"),
            ("cc[1-3]", "cc1", "cc4"),
            ("[!a-c]x", "dx", "bx"),
            ("a\\*", "a*", "ab"),
            ("[x", "[x", "x"),
        ] {
            assert!(matches(glob, yes) && !matches(glob, no), "{glob}");
        }
    }

    #[test]
    fn a_pattern_that_no_name_is_long_enough_for_is_refused() {
        assert!(NamePattern::new("systemd-journal*").is_ok());
        assert_eq!(NamePattern::new("systemd-journald").err(), Some(NameTooLong));
    }
}
