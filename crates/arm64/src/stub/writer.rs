//! The registers that stubs use, and the steps that all their parts share.

use std::ops::{Deref, DerefMut};

use callscope_contract::{Header, Setting};

use crate::assembler::{Assembler, Label, TEMP, encode};
use crate::decode::{COUNTER, Register, SP, ZERO};

/// The offset of a field of the thread's block.
macro_rules! field {
    ($field:ident) => {
        std::mem::offset_of!(callscope_contract::Block, $field) as u64
    };
}

/// The offset of a field of the pool's header.
macro_rules! header {
    ($field:ident) => {
        std::mem::offset_of!(callscope_contract::Header, $field) as u64
    };
}

// Every stub has these, and `TEMP`.
/// The site's id, and the bit [`NO_SYSTEM_CALLS`].
pub const SITE: Register = 17;
pub const BLOCK: Register = 16;
/// What an expression gives, and what a routine takes.
pub const VALUE: Register = 15;
pub const OTHER: Register = 14;
/// Points to the record that is being written. Reads of varying length advance it.
pub const RECORD: Register = 13;

// Only a stub that has claimed the block has these.
/// The right operand, or the most bytes to copy.
pub const COUNT: Register = 11;
pub const SOURCE: Register = 10;
pub const DESTINATION: Register = 9;
pub const MODE: Register = 8;
/// Where the record starts.
pub const START: Register = 7;
/// For the routines that read through pointers.
pub const SCRATCH: [Register; 5] = [6, 5, 4, 3, 2];

/// The bit of [`SITE`] that says that a system call would harm the program.
pub const NO_SYSTEM_CALLS: u32 = 32;

/// What a system call saves registers in, and its buffer there.
const CALL_FRAME: i64 = 64;
const BUFFER: i64 = 48;

/// An argument of a system call.
#[derive(Clone, Copy)]
pub enum Argument {
    Constant(u64),
    /// What [`OTHER`] or [`VALUE`] holds.
    In(Register),
    /// The address of two words on the stack, which start with these values. Afterwards [`OTHER`]
    /// and [`TEMP`] hold them. A call that has a buffer has at most four arguments.
    Buffer([u64; 2]),
}

pub(crate) struct Writer {
    code: Assembler,
    pub setting: Setting,
    /// The loads and stores that may fault, each with the way on if it does.
    pub fixups: Vec<(Label, Label)>,
    /// A *step* of time, a few milliseconds, is two to the power of this many ticks.
    pub step_bits: u32,
}

impl Deref for Writer {
    type Target = Assembler;

    fn deref(&self) -> &Assembler {
        &self.code
    }
}

impl DerefMut for Writer {
    fn deref_mut(&mut self) -> &mut Assembler {
        &mut self.code
    }
}

impl Writer {
    pub fn new(setting: Setting) -> Writer {
        let step_bits = (super::ticks_per_second() / 256).max(256).ilog2();
        Writer { code: Assembler::default(), setting, fixups: Vec::new(), step_bits }
    }

    /// Begins a routine.
    pub fn routine(&mut self, name: &'static str) -> Label {
        self.comment(name);
        self.here()
    }

    /// Marks the next instruction as one that the keeper skips to `then` if it faults.
    pub fn risky(&mut self, then: Label) {
        let access = self.here();
        self.fixups.push((access, then));
    }

    pub fn read_clock(&mut self, to: Register) {
        self.put(encode::read_system(to, COUNTER));
    }

    pub fn header_address(&mut self, to: Register) {
        let Setting { header, .. } = self.setting;
        self.constant(to, header.0);
    }

    /// Changes [`TEMP`].
    pub fn if_keeper_is_dead(&mut self, to: Label) {
        self.header_address(TEMP);
        self.load(TEMP, TEMP, header!(dead_man));
        self.if_set(TEMP, Header::DIED.ilog2(), to);
    }

    /// Jumps in a sandbox, and at a site that forbids them. Changes [`TEMP`].
    pub fn if_no_system_calls(&mut self, to: Label) {
        self.if_set(SITE, NO_SYSTEM_CALLS, to);
        self.header_address(TEMP);
        self.load(TEMP, TEMP, header!(sandboxed));
        self.if_not_zero(TEMP, to);
    }

    /// Adds one to a word that no other thread writes at the same time. Changes `spare`.
    pub fn increment(&mut self, base: Register, offset: u64, spare: Register) {
        self.load(spare, base, offset);
        self.add_constant(spare, spare, 1);
        self.store(spare, base, offset);
    }

    /// Adds one to any word. Changes [`VALUE`], [`OTHER`] and [`TEMP`].
    pub fn increment_atomically(&mut self, base: Register, offset: u64) {
        self.add_constant(TEMP, base, offset.cast_signed());
        let again = self.here();
        self.put(encode::load_exclusive(VALUE, TEMP));
        self.add_constant(VALUE, VALUE, 1);
        self.put(encode::store_exclusive(OTHER, VALUE, TEMP));
        self.if_not_zero(OTHER, again);
    }

    /// Points [`RECORD`] to the place in the ring of the position that it holds.
    pub fn locate_record(&mut self) {
        let ring_bits = self.setting.ring_bytes.ilog2();
        self.extract(RECORD, RECORD, 3, ring_bits - 3);
        self.add_scaled(RECORD, BLOCK, RECORD, 3);
        self.add_constant(RECORD, RECORD, callscope_contract::Block::BYTES.cast_signed());
    }

    /// Moves the cursor to the position in a register, and commits all before it.
    pub fn commit(&mut self, position: Register) {
        self.comment("commit, with release ordering");
        self.store(position, BLOCK, field!(cursor));
        self.store_release(position, BLOCK, field!(committed));
    }

    /// Makes a call, marked so that kernel probes do not take it for the program's, and leaves its
    /// result in [`VALUE`]. Changes [`OTHER`] and [`TEMP`].
    pub fn system_call(&mut self, number: u64, arguments: &[Argument]) {
        const NUMBER: Register = 8;
        let used: Vec<Register> = (0..arguments.len() as Register).chain([NUMBER]).collect();
        self.add_constant(SP, SP, -CALL_FRAME);
        for (register, offset) in used.iter().zip((0..).step_by(8)) {
            self.store(*register, SP, offset);
        }
        for (register, argument) in (0..).zip(arguments) {
            match *argument {
                Argument::Constant(value) => self.constant(register, value),
                Argument::In(from) => self.copy(register, from),
                Argument::Buffer([first, second]) => {
                    self.constant(register, first);
                    self.constant(NUMBER, second);
                    self.store_pair([register, NUMBER], SP, BUFFER);
                    self.add_constant(register, SP, BUFFER);
                }
            }
        }
        self.constant(NUMBER, number);
        self.store(NUMBER, BLOCK, field!(in_stub));
        self.put(encode::SYSTEM_CALL);
        self.store(ZERO, BLOCK, field!(in_stub));
        self.copy(VALUE, 0);
        if arguments.iter().any(|argument| matches!(argument, Argument::Buffer(_))) {
            self.load_pair([OTHER, TEMP], SP, BUFFER);
        }
        for (register, offset) in used.iter().zip((0..).step_by(8)) {
            self.load(*register, SP, offset);
        }
        self.add_constant(SP, SP, CALL_FRAME);
    }
}
