//! The routines that read through the program's pointers, which may dangle.
//!
//! They keep what the kernel says of each page as x86-64's do: see `Block::readable`. The pages
//! here are of 4 KiB, which is right for any larger size too.

use callscope_contract::{Block, Header};
use callscope_model::record::Status;

use super::linux;
use super::writer::{
    Argument, BLOCK, COUNT, DESTINATION, MODE, OTHER, SCRATCH, SOURCE, VALUE, Writer,
};
use crate::assembler::{Label, TEMP, encode};
use crate::decode::{LINK, Operation, Register, Shift, ZERO};

/// In `MODE`, has `copy` stop at a NUL. With zero there it copies every byte.
pub const STOP_AT_NUL: u64 = 0x8080_8080_8080_8080;

/// Every answer expires after two to the power of this many steps.
const EXPIRY_BITS: u32 = 8;
const PAGE_BITS: u32 = 12;
/// An entry of the cache is for two to the power of this many pages.
const ENTRY_BITS: u32 = 6;
/// A program's address has no more bits than this, but for a tag in its top byte.
const ADDRESS_BITS: u32 = 52;
const UNTAGGED_BITS: u32 = 56;

const KEY: Register = SCRATCH[0];
const ENTRY: Register = SCRATCH[1];
/// What `VALUE` held, during a system call.
const KEPT: Register = SCRATCH[2];
/// Where `copy` returns to.
const BACK: Register = SCRATCH[3];
/// The count at which a page, or the whole copy, ends.
const END: Register = SCRATCH[4];

pub fn set_epoch(w: &mut Writer) -> Label {
    let entry = w.routine("ROUTINE set_epoch");
    let [expire, sum] = w.labels();
    let step_bits = w.step_bits;
    w.shift_right(VALUE, VALUE, step_bits);
    w.load(OTHER, BLOCK, field!(step));
    w.if_equal(VALUE, OTHER, sum);
    w.comment("a new step: have the answers expired?");
    w.store(VALUE, BLOCK, field!(step));
    w.shift_right(TEMP, TEMP, EXPIRY_BITS);
    w.if_not_zero(TEMP, expire);
    w.if_keeper_is_dead(expire);
    w.if_no_system_calls(expire);
    w.comment("they have if faults are blocked. If the call fails, they seem so");
    let [how, new] = [Argument::Constant(0); 2];
    let old = Argument::Buffer([linux::FAULT_SIGNALS, 0]);
    w.system_call(linux::RT_SIGPROCMASK, &[how, new, old, Argument::Constant(8)]);
    w.constant(VALUE, linux::FAULT_SIGNALS);
    w.compute(Operation::And, VALUE, VALUE, OTHER);
    w.if_zero(VALUE, sum);
    w.place(expire);
    w.increment(BLOCK, field!(expiries), VALUE);

    w.place(sum);
    w.comment("the epoch is the sum of all that voids every answer");
    w.header_address(OTHER);
    w.load(VALUE, BLOCK, field!(expiries));
    for part in [header!(unmaps), header!(dead_man)] {
        w.load(TEMP, OTHER, part);
        w.compute(Operation::Add, VALUE, VALUE, TEMP);
    }
    w.store(VALUE, BLOCK, field!(epoch));
    w.ret();
    entry
}

pub fn readable(w: &mut Writer) -> Label {
    let entry = w.routine("ROUTINE readable");
    let [known, yes, no] = w.labels();
    w.comment("the page's number. Neither the first page nor the kernel's half is readable");
    w.extract(OTHER, OTHER, PAGE_BITS, UNTAGGED_BITS - PAGE_BITS);
    w.if_zero(OTHER, no);
    w.shift_right(TEMP, OTHER, ADDRESS_BITS - PAGE_BITS);
    w.if_not_zero(TEMP, no);
    w.comment("the key: the epoch and the region's unmaps, over the address");
    w.extract(ENTRY, OTHER, Header::REGION_BITS - PAGE_BITS, 8);
    w.header_address(KEY);
    w.add_scaled(KEY, KEY, ENTRY, 3);
    w.load(KEY, KEY, header!(region_unmaps));
    w.load(TEMP, BLOCK, field!(epoch));
    w.compute(Operation::Add, KEY, KEY, TEMP);
    w.shift_right(ENTRY, OTHER, ENTRY_BITS);
    w.add_scaled(KEY, ENTRY, KEY, UNTAGGED_BITS - PAGE_BITS - ENTRY_BITS);
    w.comment("the entry of the cache");
    w.extract(ENTRY, ENTRY, 0, Block::READABLE.ilog2());
    w.add_scaled(ENTRY, BLOCK, ENTRY, 4);
    w.add_constant(ENTRY, ENTRY, field!(readable).cast_signed());
    w.load(TEMP, ENTRY, 0);
    w.if_equal(TEMP, KEY, known);
    w.store_pair([KEY, ZERO], ENTRY, 0);
    w.place(known);
    w.load(KEY, ENTRY, 8);
    w.compute(Operation::ShiftRight, TEMP, KEY, OTHER);
    w.if_set(TEMP, 0, yes);
    ask_kernel(w, yes, no);
    for (outcome, label) in [(0, yes), (1, no)] {
        w.place(label);
        w.constant(OTHER, outcome);
        w.ret();
    }
    entry
}

/// The part of `readable` for a page that is not known. It goes on to `yes` if the page is there.
fn ask_kernel(w: &mut Writer, yes: Label, no: Label) {
    let [is_there] = w.labels();
    w.comment("without the keeper, a page that went just after the test would be fatal");
    w.if_keeper_is_dead(no);
    w.comment("without system calls the load is just tried");
    w.if_no_system_calls(yes);
    w.constant(TEMP, 1);
    w.compute(Operation::ShiftLeft, TEMP, TEMP, OTHER);
    w.compute(Operation::Or, KEY, KEY, TEMP);
    w.comment("a futex call that moves no waiter, and fails if the page cannot be read");
    w.copy(KEPT, VALUE);
    w.shift_left(OTHER, OTHER, PAGE_BITS);
    let (page, zero) = (Argument::In(OTHER), Argument::Constant(0));
    w.system_call(
        linux::FUTEX,
        &[page, Argument::Constant(linux::FUTEX_COMPARE), zero, zero, page, zero],
    );
    w.copy(OTHER, VALUE);
    w.copy(VALUE, KEPT);
    w.if_zero(OTHER, is_there);
    w.add_constant(OTHER, OTHER, linux::EAGAIN.cast_signed());
    w.if_not_zero(OTHER, no);
    w.place(is_there);
    w.store(KEY, ENTRY, 8);
}

pub fn copy(w: &mut Writer, readable: Label) -> Label {
    let entry = w.routine("ROUTINE copy");
    let [words, bytes, next, whole, full, fault] = w.labels();
    w.copy(BACK, LINK);
    w.constant(VALUE, 0);

    w.comment("for each page");
    let page = w.here();
    w.if_equal(VALUE, COUNT, full);
    w.compute(Operation::Add, OTHER, SOURCE, VALUE);
    w.call(readable);
    w.if_not_zero(OTHER, fault);
    w.comment("the count at which this page, or the whole copy, ends");
    w.compute(Operation::Add, OTHER, SOURCE, VALUE);
    w.extract(OTHER, OTHER, 0, PAGE_BITS);
    w.compute(Operation::Subtract, END, VALUE, OTHER);
    w.add_constant(END, END, 1 << PAGE_BITS);
    w.compute(Operation::Subtract, TEMP, END, COUNT);
    w.if_set(TEMP, 63, words);
    w.copy(END, COUNT);

    w.place(words);
    w.comment("for each whole word");
    w.compute(Operation::Subtract, TEMP, END, VALUE);
    w.shift_right(TEMP, TEMP, 3);
    w.if_zero(TEMP, bytes);
    copy_part(w, 8, fault);
    w.comment("(word - 0x0101..) & !word & 0x8080.. is not zero if a byte of the word is");
    w.put(encode::compute(Operation::Subtract, TEMP, OTHER, MODE, Shift::Right(7)));
    w.compute(Operation::AndNot, TEMP, TEMP, OTHER);
    w.compute(Operation::And, TEMP, TEMP, MODE);
    w.if_not_zero(TEMP, bytes);
    w.add_constant(VALUE, VALUE, 8);
    w.jump(words);

    w.place(bytes);
    w.comment("for each byte that is left");
    w.if_equal(VALUE, END, page);
    copy_part(w, 1, fault);
    w.if_not_zero(OTHER, next);
    w.if_not_zero(MODE, whole);
    w.place(next);
    w.add_constant(VALUE, VALUE, 1);
    w.jump(bytes);

    w.comment("how the copy ended");
    for (status, label) in [(Status::Whole, whole), (Status::Cut, full), (Status::Fault, fault)] {
        w.place(label);
        w.constant(OTHER, status as u64);
        w.copy(LINK, BACK);
        w.ret();
    }
    entry
}

/// Copies the next bytes by way of `OTHER`.
fn copy_part(w: &mut Writer, size: u8, fault: Label) {
    w.compute(Operation::Add, TEMP, SOURCE, VALUE);
    w.risky(fault);
    w.load_part(size, OTHER, TEMP, 0);
    w.compute(Operation::Add, TEMP, DESTINATION, VALUE);
    w.store_part(size, OTHER, TEMP, 0);
}
