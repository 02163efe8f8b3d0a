//! Files with right checksums that no callscope of today wrote: by an attacker, or by a later one.

use callscope_recording::{Damage, Error};

use crate::fuzz::{BLOCKS, put_together, write};
use crate::replay;

/// Replays the sample with bytes added to one section of its first block of a kind.
fn replay_with(kind: u8, section: usize, bytes: &[u8]) -> Result<Damage, Error> {
    let mut blocks = BLOCKS.clone();
    let block = blocks.iter_mut().find(|parts| parts[0][4] == kind).unwrap();
    block[1 + section].extend(bytes);
    let file = write(blocks.iter().map(|parts| put_together(parts, |_| {})));
    assert!(file.path().metadata().unwrap().len() < 400 << 10);
    replay(file.path()).map(|(_, damage)| damage)
}

fn with_definitions(bytes: &[u8]) -> Result<Damage, Error> {
    replay_with(1, 1, bytes)
}

fn with_steps(bytes: &[u8]) -> Result<Damage, Error> {
    replay_with(2, 0, bytes)
}

#[test]
fn what_expands_beyond_its_allowance_is_refused() {
    let finish = [6, 5, 0, 0, 0, 0, 0];
    let ended = [6, 5, 1, 1, 0, 0, 0];
    // Its id is the highest that there can be, and all else about it is empty.
    let function = [&[25, 2, 0xff, 0xff, 0xff, 7][..], &[0; 20]].concat();
    assert_eq!(with_definitions(&finish).unwrap().blocks, 0);
    assert_eq!(with_steps(&ended).unwrap().blocks, 0);
    for outcome in [
        with_definitions(&finish.repeat(5 << 20)),
        with_definitions(&function),
        with_steps(&ended.repeat(3 << 20)),
    ] {
        assert!(matches!(outcome, Err(Error::TooLarge(_))), "{outcome:?}");
    }
}

#[test]
fn a_later_releases_items_are_counted_and_its_fields_are_refused() {
    for outcome in [with_definitions(&[3, 200, 1, 2]), with_steps(&[3, 200, 1, 2])] {
        let damage = outcome.unwrap();
        assert_eq!((damage.unknown, damage.blocks), (1, 0));
        assert!(damage.to_string().contains("only a newer callscope can show"));
    }
    let finish_with_a_field = [9, 5, 0, 0, 0, 99, 1, 1, 0, 0];
    let outcome = with_definitions(&finish_with_a_field);
    assert!(matches!(outcome, Err(Error::UnknownFeature(_))), "{outcome:?}");
}
