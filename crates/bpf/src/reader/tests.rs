use callscope_model::record;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

/// What a consumer was given, with a line for each record however they were batched.
#[derive(Default)]
struct Lines(Vec<String>);

impl Consumer for Lines {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        match item {
            Item::Records { thread, words } => {
                self.0.extend(Record::all(words).map(|it| format!("{thread:?} {:?}", it.words())));
            }
            item => self.0.push(format!("{item:?}")),
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Sites 1 and 3 are entries, 2 and 4 their returns, and 5 is a hit.
fn reader(returns_go_missing: bool) -> Reader {
    let landing = SiteId(0);
    let mut reader =
        Reader::new(Rules { patched: false, has_uprobes: false, returns_go_missing, landing });
    for entry in [1, 3] {
        reader.define(SiteId(entry), Meaning::Entry { exit: SiteId(entry + 1) });
        reader.define(SiteId(entry + 1), Meaning::Return);
    }
    reader
}

fn message(kind: Message, tid: u32, body: &[u64]) -> Vec<u64> {
    let length = (MESSAGE_WORDS + body.len()) as u64;
    [&[kind as u64 | length << 16 | u64::from(tid) << 32, 7], body].concat()
}

/// Each is a kind, a thread, a site, a context and a depth, from ranges so small that many nest.
fn steps() -> impl Strategy<Value = Vec<(Message, u32, u32, u16, u64)>> {
    let kind = prop_oneof![
        30 => Just(Message::Record),
        1 => Just(Message::Provisional),
        1 => Just(Message::Amendment),
        1 => Just(Message::LeftKernel),
    ];
    let rarely_other = || prop::bool::weighted(0.1);
    let tid = rarely_other().prop_map(|other| 7 + u32::from(other));
    prop::collection::vec(
        (kind, tid, 1..6_u32, rarely_other().prop_map(u16::from), 0..3_u64),
        0..60,
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_short_cut_gives_what_the_general_path_gives(steps in steps(), go_missing: bool) {
        let mut messages = Vec::from([7, 8].map(|tid| message(Message::Named, tid, &[0x61, 0])));
        for (time_ns, (kind, tid, site, context, depth)) in (100..).zip(steps) {
            let header = record::header(SiteId(site), record::HEADER_WORDS, context);
            messages.push(message(kind, tid, &[header, time_ns, 0x1000 - 0x10 * depth]));
        }
        let mut inbox = Inbox::default();

        let mut quick = reader(go_missing);
        let mut shown = Lines::default();
        quick.read(&messages.concat(), &mut inbox, &mut shown).unwrap();
        quick.finish(Nanos(0), 0, &mut inbox, &mut shown).unwrap();

        let mut general = reader(go_missing);
        let mut expected = Lines::default();
        let mut out = general.output(&mut inbox, &mut expected);
        messages.iter().for_each(|message| general.read_any(message, &mut out).unwrap());
        out.flush().unwrap();
        general.finish(Nanos(0), 0, &mut inbox, &mut expected).unwrap();
        prop_assert_eq!(shown.0, expected.0);
    }
}
