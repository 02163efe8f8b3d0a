//! What a hook does in place of writing a record.

use callscope_contract::{Demand, Geometry, Header, Hook};
use callscope_model::Reg;

use super::body::Body;
use super::writer::{BLOCK, OTHER, RECORD, SITE, VALUE};
use super::{BLOCK_TAG, BLOCK_WORD, linux};
use crate::assembler::{Label, TEMP};
use crate::decode::Operation;

impl Body<'_> {
    /// It may jump to `done`, which follows it.
    pub fn run_hook(&mut self, hook: Hook, done: Label) {
        match hook {
            Hook::Count => self.count(done),
            Hook::Ask(demand) => self.ask(demand),
            Hook::Sandbox => {
                self.ask(Demand::Memory);
                self.w.comment("no stub makes a system call from here on");
                self.w.header_address(OTHER);
                self.w.constant(VALUE, 1);
                self.w.store(VALUE, OTHER, header!(sandboxed));
            }
            Hook::Unmap => self.void_all_pages(),
            Hook::UnmapRange => self.void_range(done),
            Hook::FollowChild(argument) => {
                self.w.comment("clear CLONE_UNTRACED in the argument");
                let flags = self.register(Reg(argument.into()));
                self.w.constant(OTHER, linux::CLONE_UNTRACED);
                self.w.compute(Operation::AndNot, flags, flags, OTHER);
                if let Some((base, offset)) = self.slot(argument) {
                    self.w.store(flags, base, offset);
                }
            }
            Hook::CarryBlock(register) => self.carry_block(register, done),
        }
    }

    fn count(&mut self, done: Label) {
        let [has_counter] = self.w.labels();
        self.w.comment("count, if the thread has a counter for this site");
        self.w.extract(RECORD, SITE, 0, 32);
        self.w.load(OTHER, BLOCK, field!(counters));
        self.w.is_below(VALUE, RECORD, OTHER);
        self.w.if_not_zero(VALUE, has_counter);
        self.w.increment_atomically(BLOCK, field!(lost));
        self.w.jump(done);
        self.w.place(has_counter);
        self.w.add_scaled(RECORD, BLOCK, RECORD, 3);
        let counters = Geometry::counters_at(self.w.setting.ring_bytes);
        self.w.increment(RECORD, counters, VALUE);
    }

    fn ask(&mut self, demand: Demand) {
        self.w.comment("make a demand");
        self.w.constant(VALUE, demand as u64);
        self.w.store(VALUE, BLOCK, field!(demand));
        self.w.call(self.runtime.ask);
    }

    fn void_all_pages(&mut self) {
        self.w.comment("void all that is known of readable pages");
        self.w.header_address(OTHER);
        self.w.increment(OTHER, header!(unmaps), VALUE);
    }

    /// No body saves the first two arguments, so they are where they were.
    fn void_range(&mut self, done: Label) {
        let [start, length] = [0, 1];
        let [long] = self.w.labels();
        self.w.comment("a short range lies in the regions of its start and its end");
        self.w.shift_right(TEMP, length, Header::REGION_BITS);
        self.w.if_not_zero(TEMP, long);
        self.w.header_address(RECORD);
        for end in [crate::decode::ZERO, length] {
            self.w.compute(Operation::Add, OTHER, start, end);
            self.w.extract(OTHER, OTHER, Header::REGION_BITS, 8);
            self.w.add_scaled(OTHER, RECORD, OTHER, 3);
            self.w.increment(OTHER, header!(region_unmaps), VALUE);
        }
        self.w.jump(done);
        self.w.place(long);
        self.void_all_pages();
    }

    fn carry_block(&mut self, register: Reg, done: Label) {
        self.w.comment("put the block's address at the new thread pointer, if that word is free");
        let pointer = self.register(register);
        self.w.if_zero(pointer, done);
        self.w.risky(done);
        self.w.load(OTHER, pointer, BLOCK_WORD);
        self.w.if_not_zero(OTHER, done);
        self.w.constant(OTHER, BLOCK_TAG);
        self.w.compute(Operation::Or, OTHER, OTHER, BLOCK);
        self.w.risky(done);
        self.w.store(OTHER, pointer, BLOCK_WORD);
    }
}
