//! The routines that keep a thread's table of open triggers. Each takes a stack pointer in `VALUE`.

use super::writer::{BLOCK, OTHER, RECORD, VALUE, Writer};
use crate::assembler::{Label, TEMP};
use crate::decode::Operation;

/// A landing ends the triggers that lie less than two to this power below it.
const SAME_STACK_BITS: u32 = 23;

/// Leaves the number of open triggers in `OTHER`. The latest is then at `triggers` from `RECORD`.
/// That number is one byte, so that no value of it can index out of their table.
pub fn find_latest(w: &mut Writer) {
    w.load_part(1, OTHER, BLOCK, field!(open));
    w.add_scaled(RECORD, BLOCK, OTHER, 3);
}

fn drop_latest(w: &mut Writer) {
    w.add_constant(OTHER, OTHER, -1);
    w.store_part(1, OTHER, BLOCK, field!(open));
}

pub fn open_gate(w: &mut Writer) -> Label {
    let entry = w.routine("ROUTINE open_gate");
    let [done] = w.labels();
    find_latest(w);
    w.comment("a tail call from a trigger to a trigger opens nothing more");
    w.load(TEMP, RECORD, field!(triggers));
    w.if_equal(TEMP, VALUE, done);
    w.comment("one that does not fit in the table is inside others that keep the gate open");
    w.add_constant(OTHER, OTHER, 1);
    w.if_set(OTHER, 8, done);
    w.store(VALUE, RECORD, field!(triggers) + 8);
    w.store_part(1, OTHER, BLOCK, field!(open));
    w.place(done);
    w.ret();
    entry
}

pub fn close_gate(w: &mut Writer) -> Label {
    let entry = w.routine("ROUTINE close_gate");
    let [done] = w.labels();
    find_latest(w);
    w.comment("search from the latest: with coroutines, another may be the one that ends");
    let search = w.here();
    w.if_equal(RECORD, BLOCK, done);
    w.load(TEMP, RECORD, field!(triggers));
    w.add_constant(RECORD, RECORD, -8);
    w.if_different(TEMP, VALUE, search);
    w.comment("the latest takes its place");
    w.add_scaled(VALUE, BLOCK, OTHER, 3);
    w.load(VALUE, VALUE, field!(triggers));
    w.store(VALUE, RECORD, field!(triggers) + 8);
    drop_latest(w);
    w.place(done);
    w.ret();
    entry
}

pub fn land(w: &mut Writer) -> Label {
    let entry = w.routine("ROUTINE land");
    let [done] = w.labels();
    find_latest(w);
    w.if_zero(OTHER, done);
    w.comment("drop the latest if it is a little below: a longjmp to another stack ends none");
    w.load(RECORD, RECORD, field!(triggers));
    w.compute(Operation::Subtract, RECORD, VALUE, RECORD);
    w.add_constant(RECORD, RECORD, -1);
    w.shift_right(RECORD, RECORD, SAME_STACK_BITS);
    w.if_not_zero(RECORD, done);
    drop_latest(w);
    w.jump(entry);
    w.place(done);
    w.ret();
    entry
}
