//! The routines that wait for the front end: for room in the ring, or for a demand to be met.

use callscope_contract::ring::{GAP_SITE, RESERVE};
use callscope_model::SiteId;
use callscope_model::record::{self, HEADER_WORDS};

use super::linux;
use super::writer::{Argument, BLOCK, COUNT, OTHER, RECORD, VALUE, Writer};
use crate::assembler::{Label, TEMP, encode};
use crate::decode::{Operation, YIELD};

/// How long a stub sleeps before it looks again whether the keeper is alive.
const SLEEP_NS: u64 = 100_000_000;
/// That is about this many steps.
const SLEEP_STEPS: u64 = 32;
/// The most sleeps for one demand, where the target must not wait on the front end.
const MOST_SLEEPS: u64 = 20;

/// Sleeps while the block's word at `offset` is `OTHER`, or until the time is up. Changes `RECORD`.
fn sleep(w: &mut Writer, offset: u64) {
    let [spin, done] = w.labels();
    w.if_no_system_calls(spin);
    w.comment("futex(the word, FUTEX_WAIT, its value, a timespec)");
    w.load(VALUE, BLOCK, field!(address));
    w.add_constant(VALUE, VALUE, offset.cast_signed());
    let wait = Argument::Constant(linux::FUTEX_WAIT);
    w.system_call(
        linux::FUTEX,
        &[Argument::In(VALUE), wait, Argument::In(OTHER), Argument::Buffer([0, SLEEP_NS])],
    );
    w.jump(done);

    w.place(spin);
    w.comment("without system calls, spin for about as long");
    w.read_clock(RECORD);
    let again = w.here();
    w.put(encode::hint(YIELD));
    w.load(VALUE, BLOCK, offset);
    w.if_different(VALUE, OTHER, done);
    w.read_clock(VALUE);
    w.compute(Operation::Subtract, VALUE, VALUE, RECORD);
    let bits = w.step_bits + SLEEP_STEPS.ilog2();
    w.shift_right(VALUE, VALUE, bits);
    w.if_zero(VALUE, again);
    w.place(done);
}

pub fn make_room(w: &mut Writer) -> Label {
    let entry = w.routine("ROUTINE make_room");
    let [room, lose, noted] = w.labels();
    w.comment("the new limit, from what the reader has consumed, with acquire ordering");
    w.load_acquire(OTHER, BLOCK, field!(consumed));
    let capacity = w.setting.ring_bytes - RESERVE;
    w.add_constant(VALUE, OTHER, capacity.cast_signed());
    w.load(RECORD, BLOCK, field!(cursor));
    w.compute(Operation::Subtract, TEMP, RECORD, VALUE);
    w.if_set(TEMP, 63, room);
    w.comment("the ring is full");
    w.load(TEMP, BLOCK, field!(drops));
    w.if_not_zero(TEMP, lose);
    w.if_keeper_is_dead(lose);
    w.constant(VALUE, 1);
    w.store(VALUE, BLOCK, field!(waiting));
    sleep(w, field!(consumed));
    w.jump(entry);

    w.place(lose);
    w.comment("count a loss, atomically, as threads without a ring share one block");
    w.increment_atomically(BLOCK, field!(lost));
    w.constant(VALUE, 1);
    w.ret();

    w.place(room);
    w.comment("there is room");
    w.store(VALUE, BLOCK, field!(limit));
    w.load_pair([VALUE, OTHER], BLOCK, field!(lost).cast_signed());
    w.if_equal(VALUE, OTHER, noted);
    write_gap(w);
    w.place(noted);
    w.constant(VALUE, 0);
    w.ret();
    entry
}

const _: () = assert!(field!(lost_noted) == field!(lost) + 8);

/// Takes the count of losses in `VALUE`, and the cursor in `RECORD`.
fn write_gap(w: &mut Writer) {
    w.comment("records have been lost since the last one: write a gap record");
    w.store(VALUE, BLOCK, field!(lost_noted));
    w.add_constant(OTHER, RECORD, 8 * HEADER_WORDS as i64);
    w.locate_record();
    w.store(VALUE, RECORD, 16);
    w.constant(VALUE, record::header(SiteId(GAP_SITE), HEADER_WORDS, 0));
    w.read_clock(TEMP);
    w.store_pair([VALUE, TEMP], RECORD, 0);
    w.commit(OTHER);
}

pub fn ask(w: &mut Writer) -> Label {
    let entry = w.routine("ROUTINE ask");
    let [request, done] = w.labels();
    w.comment("the sleeps allowed when dropping: none if the last demand is still open");
    w.constant(COUNT, MOST_SLEEPS);
    w.load(VALUE, BLOCK, field!(requested));
    w.load(OTHER, BLOCK, field!(answered));
    w.if_equal(VALUE, OTHER, request);
    w.constant(COUNT, 0);
    w.place(request);
    w.add_constant(VALUE, VALUE, 1);
    w.store_release(VALUE, BLOCK, field!(requested));

    w.comment("wait for the answer");
    let again = w.here();
    w.load_acquire(OTHER, BLOCK, field!(answered));
    w.load(VALUE, BLOCK, field!(requested));
    w.if_equal(VALUE, OTHER, done);
    w.if_keeper_is_dead(done);
    w.load(VALUE, BLOCK, field!(drops));
    w.compute(Operation::Subtract, COUNT, COUNT, VALUE);
    w.if_set(COUNT, 63, done);
    sleep(w, field!(answered));
    w.jump(again);
    w.place(done);
    w.ret();
    entry
}
