//! The reader, on rings that are written as a stub would and as a stray pointer would.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use callscope_contract::Geometry;
use callscope_model::{Capture, Expr, Layout, Plan, Read, Record, Role, Site, Space, record};
use callscope_sys::clock;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;

const GEOMETRY: Geometry = Geometry { ring_bytes: 1 << 17, counters: 0 };
const THREAD: Thread = Thread { pid: 1, tid: 2 };
const WORD: u32 = 1;
const TEXT: u32 = 2;
const CONDITIONAL: u32 = 3;
const STACK: u32 = 4;
const KERNEL: u32 = 99;

/// What reached the consumer. A record is given by its site and its stack pointer.
#[derive(Debug, PartialEq, Eq)]
enum Seen {
    Record(u32, u64),
    Repeat(u32),
    Lost(u64),
}

#[derive(Default)]
struct Collector {
    seen: Vec<Seen>,
    times: Vec<Nanos>,
}

impl Consumer for Collector {
    fn accept(&mut self, item: Item<'_>) -> io::Result<()> {
        match item {
            Item::Records { words, .. } => {
                assert_eq!(
                    Record::all(words).map(|it| it.words().len()).sum::<usize>(),
                    words.len()
                );
                for record in Record::all(words) {
                    self.seen.push(Seen::Record(record.site().0, record.words()[2]));
                    self.times.push(record.time());
                }
            }
            Item::Repeat { site, .. } => self.seen.push(Seen::Repeat(site.0)),
            Item::Lost { count, .. } => self.seen.push(Seen::Lost(count)),
            other => panic!("{other:?}"),
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Rig {
    pool: Vec<AtomicU64>,
    reader: RingReader,
    clock: TickClock,
    inbox: Inbox,
    out: Collector,
}

fn facts(plan: Plan) -> SiteFacts {
    SiteFacts::of(&Site {
        id: SiteId(0),
        role: Role::Entry,
        space: Space::User,
        function: None,
        trigger: false,
        capture: Arc::new(Capture { plan, ..Capture::default() }),
        layout: Layout::default(),
    })
}

fn record_of(site: u32, ticks: Ticks, stack_pointer: u64, payload: &[u64]) -> Vec<u64> {
    let header = record::header(SiteId(site), HEADER_WORDS + payload.len(), 0);
    [&[header, ticks.0, stack_pointer], payload].concat()
}

impl Rig {
    fn new() -> Rig {
        let mut clock = TickClock::start();
        clock.adjust();
        Rig {
            pool: (0..GEOMETRY.offset_of(2) / 8).map(|_| AtomicU64::new(0)).collect(),
            reader: RingReader::new(THREAD),
            clock,
            inbox: Inbox::default(),
            out: Collector::default(),
        }
    }

    fn ring(&self) -> Ring<'_> {
        GEOMETRY.ring(&self.pool, 1).unwrap()
    }

    fn write(&self, site: u32, stack_pointer: u64, payload: &[u64]) {
        assert!(self.ring().append(&record_of(site, clock::ticks(), stack_pointer, payload)));
    }

    /// Unwinding is stood in for by a change of the stack pointer.
    fn read_until(&mut self, until: Option<Ticks>) -> Vec<Seen> {
        let reading = |read| facts(Plan { reads: vec![read], ..Plan::default() });
        let sites = [
            SiteFacts::default(),
            reading(Read::Word(Expr::Argument(0))),
            reading(Read::Text { address: Expr::Argument(0), limit: 20_000 }),
            facts(Plan { condition: Some(Expr::Argument(0)), ..Plan::default() }),
            reading(Read::Stack),
        ];
        let ring = GEOMETRY.ring(&self.pool, 1).unwrap();
        self.reader.mark(ring);
        let mut pass = Pass {
            sites: &sites,
            clock: self.clock,
            now: self.clock.to_nanos(clock::ticks()),
            buffer: &mut [0; MAX_WORDS],
            inbox: &mut self.inbox,
            out: &mut self.out,
        };
        let unwind = |record: &[u64]| record_of(STACK, Ticks(record[1]), record[2] + 1000, &[]);
        self.reader.drain(ring, &mut pass, until, &unwind).unwrap();
        std::mem::take(&mut self.out.seen)
    }

    fn read(&mut self) -> Vec<Seen> {
        self.read_until(None)
    }
}

#[test]
fn records_of_every_length_come_out_whole_as_the_ring_wraps() {
    let mut rig = Rig::new();
    for round in 0..200 {
        let numbers = round * 5..round * 5 + 5;
        for number in numbers.clone() {
            rig.write(TEXT, number, &vec![0; 2 + number as usize * 37 % 2500]);
        }
        assert_eq!(rig.read(), Vec::from_iter(numbers.map(|number| Seen::Record(TEXT, number))));
        assert_eq!(rig.ring().block.consumed.load(Relaxed), rig.ring().committed());
    }
    assert!(rig.ring().committed() > 50 * GEOMETRY.ring_bytes);
}

#[test]
fn nothing_is_read_beyond_the_commit() {
    let mut rig = Rig::new();
    rig.write(WORD, 1, &[0]);
    let first = rig.ring().committed();
    rig.write(WORD, 2, &[0]);
    rig.ring().block.committed.store(first, Relaxed);
    assert_eq!(rig.read(), [Seen::Record(WORD, 1)]);
}

#[test]
fn times_neither_go_back_nor_lie_in_the_future() {
    let mut rig = Rig::new();
    let now = clock::ticks().0;
    for ticks in [now, now - 1_000_000, now + (1 << 50), now] {
        assert!(rig.ring().append(&record_of(WORD, Ticks(ticks), 0, &[0])));
    }
    rig.read();
    let times = &rig.out.times;
    assert_eq!(times[..2], [rig.clock.to_nanos(Ticks(now)); 2]);
    assert!(times.is_sorted() && times[3] <= rig.clock.to_nanos(clock::ticks()));
}

#[test]
fn kernel_records_go_by_position() {
    let mut rig = Rig::new();
    for number in [1, 3] {
        rig.write(WORD, number, &[0]);
        let position = rig.ring().committed();
        rig.inbox.push(THREAD, position, &record_of(KERNEL, Ticks(0), number + 1, &[]));
    }
    let expected = [(WORD, 1), (KERNEL, 2), (WORD, 3), (KERNEL, 4)];
    assert_eq!(rig.read(), expected.map(|(site, number)| Seen::Record(site, number)));
}

#[test]
fn reading_up_to_a_time_takes_at_least_one_record() {
    let mut rig = Rig::new();
    for ticks in [10, 20, 30, 40] {
        assert!(rig.ring().append(&record_of(WORD, Ticks(ticks), ticks, &[0])));
    }
    assert_eq!(rig.read_until(Some(Ticks(5))), [Seen::Record(WORD, 10)]);
    assert_eq!(rig.read_until(Some(Ticks(30))), [20, 30].map(|it| Seen::Record(WORD, it)));
    assert_eq!(rig.reader.next_ticks(rig.ring()), Some(Ticks(40)));
}

#[test]
fn markers_become_items_and_stacks_are_unwound() {
    let mut rig = Rig::new();
    rig.write(GAP_SITE, 5, &[]);
    rig.write(GAP_SITE, 7, &[]);
    rig.write(STACK, 1, &[0, 0]);
    rig.write(REPEAT_SITE, 1, &[WORD.into(), CONDITIONAL.into(), 0, 1 << 40]);
    rig.write(CONDITIONAL, 2, &[]);
    rig.write(REPEAT_SITE, 2, &[CONDITIONAL.into()]);
    let expected = [
        Seen::Lost(5),
        Seen::Lost(2),
        Seen::Record(STACK, 1001),
        Seen::Repeat(WORD),
        Seen::Record(CONDITIONAL, 2),
        Seen::Repeat(CONDITIONAL),
    ];
    assert_eq!(rig.read(), expected);
}

#[test]
fn a_bad_record_loses_the_rest_up_to_the_mark_and_no_more() {
    for (site, payload) in [(0, 1), (77, 1), (WORD, 2), (TEXT, 1)] {
        let mut rig = Rig::new();
        rig.write(WORD, 1, &[0]);
        rig.write(site, 2, &vec![0; payload]);
        rig.write(WORD, 3, &[0]);
        assert_eq!(rig.read(), [Seen::Record(WORD, 1), Seen::Lost(2)]);
        rig.write(WORD, 4, &[0]);
        assert_eq!(rig.read(), [Seen::Record(WORD, 4)]);
    }
}

#[test]
fn any_damage_is_survived_and_the_ring_is_given_back() {
    let header = (0..6u32, 0..5000usize).prop_map(|(site, n)| record::header(SiteId(site), n, 0));
    let scribbles = prop::collection::vec((0..400usize, prop_oneof![any::<u64>(), header]), 1..6);
    let committed = prop::option::of(prop_oneof![any::<u64>(), 0..200_000u64]);
    let config = Config {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let check = |(scribbles, committed): (Vec<(usize, u64)>, Option<u64>)| {
        let mut rig = Rig::new();
        for number in 0..100 {
            rig.write(WORD, number, &[0]);
        }
        for (index, word) in scribbles {
            rig.ring().at(0)[index].store(word, Relaxed);
        }
        if let Some(committed) = committed {
            rig.ring().block.committed.store(committed, Relaxed);
        }
        let seen = rig.read();
        prop_assert_eq!(rig.ring().block.consumed.load(Relaxed), rig.ring().committed());
        let has_loss = seen.iter().any(|seen| matches!(seen, Seen::Lost(_)));
        prop_assert!(committed.is_some() || has_loss || seen.len() == 100);
        Ok(())
    };
    TestRunner::new(config).run(&(scribbles, committed), check).unwrap();
}
