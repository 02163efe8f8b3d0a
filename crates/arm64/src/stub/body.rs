//! A stub's body: saving registers, deciding whether to act, and getting room for a record.
//!
//! The probe has made a frame, and saved `SITE` and the link there. Every body saves five more
//! registers in it. One that *computes* needs more, and saves those in the block once it has
//! claimed that.

use std::ops::RangeInclusive;

use callscope_arch::arm64::REGISTERS;
use callscope_contract::{Awaiting, Block, Gate, Hook, KeptArguments, Recipe};
use callscope_model::{Expr, Plan, Read, SiteId};

use super::runtime::Runtime;
use super::writer::{BLOCK, OTHER, RECORD, SITE, VALUE, Writer};
use super::{BLOCK_WORD, triggers};
use crate::assembler::{Label, TEMP, encode};
use crate::decode::{LINK, Operation, Register, SP, THREAD_POINTER, ZERO};

/// The frame's top 16 bytes stay as they are, since Go keeps a word below its stack pointer.
pub const FRAME_BYTES: i64 = 80;
/// What the frame holds, from its bottom. After these comes the way back to the thunk.
const IN_FRAME: [Register; 7] = [SITE, LINK, BLOCK, VALUE, OTHER, RECORD, TEMP];
const SAVED_TO_COMPUTE: RangeInclusive<Register> = 2..=11;
/// The bits of an entry of [`Block::syscalls`] that hold the number.
const NUMBER_BITS: u32 = 16;

/// The ways into a body.
#[derive(Clone, Copy)]
pub struct Entries {
    pub entry: Label,
    /// Just after it has saved its registers and found the block.
    pub has_block: Label,
}

/// A body being written.
pub struct Body<'a> {
    pub w: &'a mut Writer,
    pub runtime: &'a Runtime,
    pub recipe: Recipe<'a>,
    /// How many of the block's temporaries are in use.
    pub temporaries: u64,
    computes: bool,
}

/// Whether a read needs only the registers that every stub has, and cannot go wrong.
fn is_plain(read: &Read) -> bool {
    match read {
        Read::Word(Expr::ReturnAddress | Expr::Const(_) | Expr::Address(_))
        | Read::Vector { .. } => true,
        Read::Word(expr) => REGISTERS.register_of(expr).is_some(),
        _ => false,
    }
}

impl<'a> Body<'a> {
    pub fn new(w: &'a mut Writer, runtime: &'a Runtime, recipe: Recipe<'a>) -> Body<'a> {
        let computes = recipe.plan.condition.is_some()
            || !recipe.plan.reads.iter().all(is_plain)
            || matches!(recipe.hook, Some(Hook::Ask(_) | Hook::Sandbox));
        Body { w, runtime, recipe, temporaries: 0, computes }
    }

    /// The usual way through has no taken jump. The rare ways follow it.
    pub fn emit(mut self) -> Entries {
        let [foreign, busy, full, room, recorded, acted, done] = self.w.labels();
        let entry = self.enter(foreign);
        let has_block = self.w.here();
        self.skip_if_idle(done);
        if self.computes {
            self.claim_block(busy);
        }
        if let Some(condition) = &self.recipe.plan.condition {
            self.test_condition(condition, acted);
        }
        if let Some(hook) = self.recipe.hook {
            self.run_hook(hook, acted);
        } else {
            self.before_record();
            self.w.comment("is there room?");
            self.w.load(RECORD, BLOCK, field!(cursor));
            self.w.load(TEMP, BLOCK, field!(limit));
            self.w.compute(Operation::Subtract, TEMP, RECORD, TEMP);
            self.w.shift_right(TEMP, TEMP, 63);
            self.w.if_zero(TEMP, full);
            self.w.place(room);
            self.write_record();
            self.w.place(recorded);
            self.after_record(acted);
        }
        self.w.place(acted);
        if self.computes {
            self.release_block();
        }
        self.w.place(done);
        self.leave();

        if self.recipe.hook.is_none() {
            self.w.place(full);
            self.w.comment("rare: the limit has been reached");
            self.w.call(self.runtime.make_room);
            self.w.load(RECORD, BLOCK, field!(cursor));
            self.w.if_zero(VALUE, room);
            self.w.jump(recorded);
        }
        if self.computes {
            self.w.place(busy);
            self.w.comment("rare: another stub has the block");
            if matches!(self.recipe.hook, None | Some(Hook::Count)) {
                self.w.increment_atomically(BLOCK, field!(lost));
            }
            self.w.jump(done);
        }
        self.w.place(foreign);
        self.w.comment("rare: the thread pointer leads to no block");
        self.w.header_address(BLOCK);
        self.w.increment_atomically(BLOCK, header!(foreign));
        self.w.jump(done);
        Entries { entry, has_block }
    }

    fn enter(&mut self, foreign: Label) -> Label {
        let entry = self.w.routine("BODY");
        self.w.store_pair([BLOCK, VALUE], SP, 16);
        self.w.store_pair([OTHER, RECORD], SP, 32);
        self.w.store_pair([TEMP, LINK], SP, 48);
        self.w.comment("find the block, and see that it is one");
        self.w.put(encode::read_system(BLOCK, THREAD_POINTER));
        for (size, to, offset) in [(8, BLOCK, BLOCK_WORD), (4, VALUE, field!(magic))] {
            self.w.if_zero(BLOCK, foreign);
            self.w.risky(foreign);
            self.w.load_part(size, to, BLOCK, offset);
        }
        self.w.constant(OTHER, (Block::MAGIC as u32).into());
        self.w.if_different(VALUE, OTHER, foreign);
        entry
    }

    fn leave(&mut self) {
        self.w.comment("back to the thunk");
        self.w.load_pair([BLOCK, VALUE], SP, 16);
        self.w.load_pair([OTHER, RECORD], SP, 32);
        self.w.load_pair([TEMP, LINK], SP, 48);
        self.w.ret();
    }

    fn claim_block(&mut self, busy: Label) {
        self.w.comment("claim the block, and save more registers there");
        self.w.add_constant(TEMP, BLOCK, field!(claimed).cast_signed());
        let again = self.w.here();
        self.w.put(encode::load_exclusive(VALUE, TEMP));
        self.w.put(encode::store_exclusive(OTHER, BLOCK, TEMP));
        self.w.if_not_zero(OTHER, again);
        self.w.if_not_zero(VALUE, busy);
        self.w.add_constant(TEMP, BLOCK, field!(saved).cast_signed());
        for register in SAVED_TO_COMPUTE.step_by(2) {
            self.w.store_pair([register, register + 1], TEMP, 8 * i64::from(register));
        }
    }

    fn release_block(&mut self) {
        self.w.comment("restore those registers, and release the block");
        self.w.add_constant(TEMP, BLOCK, field!(saved).cast_signed());
        for register in SAVED_TO_COMPUTE.step_by(2) {
            self.w.load_pair([register, register + 1], TEMP, 8 * i64::from(register));
        }
        self.w.store_release(ZERO, BLOCK, field!(claimed));
    }

    /// Where a register was saved, if it was: a base and an offset.
    pub fn slot(&self, register: Register) -> Option<(Register, u64)> {
        if let Some(index) = IN_FRAME.iter().position(|saved| *saved == register) {
            return Some((SP, 8 * index as u64));
        }
        let is_in_block = self.computes && SAVED_TO_COMPUTE.contains(&register);
        is_in_block.then_some((BLOCK, field!(saved) + 8 * u64::from(register)))
    }

    /// Leaves the stack pointer, as the record and the plan see it, in a register.
    pub fn stack_pointer(&mut self, to: Register) {
        let lower = if self.recipe.as_callee { 8 } else { 0 };
        let higher = if self.recipe.lands { REGISTERS.landing_offset() } else { 0 };
        self.w.add_constant(to, SP, FRAME_BYTES - lower + higher);
    }

    /// Leaves the stack pointer in `VALUE`. Its entry in a table of the block, which has this many
    /// of this size, is then at the table's offset from `OTHER`.
    pub fn hash_stack_pointer(&mut self, entries: usize, size: usize) {
        self.stack_pointer(VALUE);
        self.w.extract(OTHER, VALUE, 4, entries.ilog2());
        self.w.add_scaled(OTHER, BLOCK, OTHER, size.ilog2());
    }

    pub fn find_kept_arguments(&mut self) {
        self.hash_stack_pointer(Block::KEPT, size_of::<KeptArguments>());
    }

    /// Jumps to `idle` outside a trigger, or at a hidden exit that nothing awaits.
    fn skip_if_idle(&mut self, idle: Label) {
        if self.recipe.needs_open_gate() {
            self.w.comment("is a trigger open?");
            self.w.load_part(1, VALUE, BLOCK, field!(open));
            self.w.if_zero(VALUE, idle);
        }
        if self.recipe.awaiting == Awaiting::Needed {
            let [awaited] = self.w.labels();
            self.w.comment("is a return awaited at this stack pointer? All ones stand for any");
            self.hash_stack_pointer(Block::AWAITED, 8);
            self.w.load(RECORD, OTHER, field!(awaited));
            self.w.if_set(RECORD, 63, awaited);
            self.w.if_different(RECORD, VALUE, idle);
            self.w.store(ZERO, OTHER, field!(awaited));
            self.w.place(awaited);
        }
    }

    fn test_condition(&mut self, condition: &Expr, declined: Label) {
        self.w.comment("the condition");
        if condition.can_fault() {
            self.w.read_clock(VALUE);
            self.w.call(self.runtime.set_epoch);
        }
        self.evaluate(condition, declined);
        self.w.if_zero(VALUE, declined);
    }

    /// What is done here and in [`Body::after_record`] is done even if the record is dropped.
    fn before_record(&mut self) {
        if self.recipe.gate == Gate::Opens {
            self.w.comment("open a trigger");
            self.stack_pointer(VALUE);
            self.w.call(self.runtime.open_gate);
        }
        if self.recipe.awaiting == Awaiting::Begins {
            let [store] = self.w.labels();
            self.w.comment("await a return at this stack pointer, or at any if the entry is taken");
            self.hash_stack_pointer(Block::AWAITED, 8);
            self.w.load(RECORD, OTHER, field!(awaited));
            self.w.if_zero(RECORD, store);
            self.w.if_equal(RECORD, VALUE, store);
            self.w.compute(Operation::OrNot, VALUE, ZERO, ZERO);
            self.w.place(store);
            self.w.store(VALUE, OTHER, field!(awaited));
        }
        if self.recipe.awaiting == Awaiting::Ends {
            let [other] = self.w.labels();
            self.w.comment("no other return is awaited at this stack pointer");
            self.hash_stack_pointer(Block::AWAITED, 8);
            self.w.load(RECORD, OTHER, field!(awaited));
            self.w.if_different(RECORD, VALUE, other);
            self.w.store(ZERO, OTHER, field!(awaited));
            self.w.place(other);
        }
        if self.recipe.plan.keeps_arguments {
            self.w.comment("keep the arguments for the return");
            self.find_kept_arguments();
            self.w.store(VALUE, OTHER, field!(kept));
            for (index, register) in (1..).zip(REGISTERS.kept) {
                let value = self.register(*register);
                self.w.store(value, OTHER, field!(kept) + 8 * index);
            }
        }
    }

    fn after_record(&mut self, done: Label) {
        let routine = match self.recipe.gate {
            Gate::Closes | Gate::ClosesInnermost => self.runtime.close_gate,
            Gate::Lands => self.runtime.land,
            Gate::Ignores | Gate::Obeys | Gate::Opens => return,
        };
        self.w.comment("close the triggers that end here");
        self.stack_pointer(VALUE);
        if self.recipe.gate == Gate::ClosesInnermost {
            triggers::find_latest(self.w);
            self.w.load(OTHER, RECORD, field!(triggers));
            self.w.if_different(OTHER, VALUE, done);
        }
        self.w.call(routine);
    }
}

/// One way out of a switch.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Arm {
    pub number: u32,
    pub site: SiteId,
    /// Where the site's body has found the block.
    pub body: Label,
}

/// A body for an `svc` that can make any call. It goes on in the body of the site whose number it
/// finds. The kernel may change `x8` to restart a call, so that is remembered for the return.
pub fn switch(w: &mut Writer, runtime: &Runtime, arms: &[Arm], is_return: bool) -> Label {
    let plan = Plan::default();
    let mut body = Body::new(w, runtime, Recipe::recording(&plan));
    let [done] = body.w.labels();
    let entry = body.enter(done);
    body.hash_stack_pointer(Block::SYSCALLS, 8);
    let w = &mut *body.w;
    w.shift_left(VALUE, VALUE, NUMBER_BITS);
    if is_return {
        w.comment("this leaves the number, or more if a signal handler took the entry");
        w.load(RECORD, OTHER, field!(syscalls));
        w.compute(Operation::Xor, RECORD, RECORD, VALUE);
    } else {
        let [fits] = w.labels();
        w.comment("remember the number, or all ones for one that is too large");
        w.extract(RECORD, 8, 0, 32);
        w.shift_right(TEMP, RECORD, NUMBER_BITS);
        w.if_zero(TEMP, fits);
        w.constant(RECORD, (1 << NUMBER_BITS) - 1);
        w.place(fits);
        w.compute(Operation::Or, VALUE, VALUE, RECORD);
        w.store(VALUE, OTHER, field!(syscalls));
    }
    w.comment("find the site for that number");
    for arm in arms {
        let [next] = w.labels();
        w.add_constant(VALUE, RECORD, -i64::from(arm.number));
        w.if_not_zero(VALUE, next);
        w.put(encode::move_wide(SITE, arm.site.0 as u16, 0, true));
        w.put(encode::move_wide(SITE, (arm.site.0 >> 16) as u16, 16, true));
        w.jump(arm.body);
        w.place(next);
    }
    w.place(done);
    body.leave();
    entry
}
