//! Finds which of `printf`'s arguments are strings, so that no other is followed.

use callscope_model::interpret::{FORMAT_LIMIT, FORMAT_MODIFIERS, FORMAT_NON_INTEGERS};

use super::body::Body;
use super::pointers::STOP_AT_NUL;
use super::writer::{COUNT, DESTINATION, MODE, OTHER, SOURCE, VALUE};
use crate::assembler::{Label, TEMP};
use crate::decode::{Operation, Register};

/// The letters are the codes that have this bit and no higher. The flags and the digits are below.
const LETTER_BIT: u32 = 6;
/// The next argument's bit.
const ARGUMENT: Register = SOURCE;
/// The bits of the strings so far.
const STRINGS: Register = MODE;

impl Body<'_> {
    /// Takes the format's address in `VALUE`, and leaves there what
    /// [`callscope_model::interpret::string_conversions`] gives.
    pub fn string_conversions(&mut self) {
        let [star, other, numbered, done] = self.w.labels();
        self.w.comment("copy the format, and find its end");
        self.copy_to_scratch(FORMAT_LIMIT.into(), STOP_AT_NUL);
        self.w.compute(Operation::Add, COUNT, DESTINATION, VALUE);
        self.w.constant(STRINGS, 0);
        self.w.constant(ARGUMENT, 1);

        let text = self.w.here();
        self.next_character(done);
        self.compare_character(b'%');
        self.w.if_not_zero(TEMP, text);

        self.w.comment("for each character of a conversion");
        let conversion = self.w.here();
        self.next_character(done);
        for (character, then) in [(b'%', text), (b'$', numbered), (b'*', star)] {
            self.compare_character(character);
            self.w.if_zero(TEMP, then);
        }
        self.w.if_set(OTHER, LETTER_BIT + 1, done);
        self.w.if_clear(OTHER, LETTER_BIT, conversion);
        for (letters, then) in [(FORMAT_MODIFIERS, conversion), (FORMAT_NON_INTEGERS, text)] {
            self.w.constant(TEMP, letters.iter().map(|letter| 1 << (letter % 64)).sum());
            self.w.compute(Operation::ShiftRight, TEMP, TEMP, OTHER);
            self.w.if_set(TEMP, 0, then);
        }
        self.compare_character(b's');
        self.w.if_not_zero(TEMP, other);
        self.w.compute(Operation::Or, STRINGS, STRINGS, ARGUMENT);
        self.w.comment("on to the next argument. A width or a precision is one too");
        for (label, then) in [(other, text), (star, conversion)] {
            self.w.place(label);
            self.w.shift_left(ARGUMENT, ARGUMENT, 1);
            self.w.jump(then);
        }

        self.w.place(numbered);
        self.w.constant(STRINGS, 0);
        self.w.place(done);
        self.w.copy(VALUE, STRINGS);
    }

    /// Leaves it in `OTHER`, or jumps to `end`.
    fn next_character(&mut self, end: Label) {
        self.w.if_equal(DESTINATION, COUNT, end);
        self.w.load_part(1, OTHER, DESTINATION, 0);
        self.w.add_constant(DESTINATION, DESTINATION, 1);
    }

    /// Leaves `TEMP` zero if it is this one.
    fn compare_character(&mut self, character: u8) {
        self.w.add_constant(TEMP, OTHER, -i64::from(character));
    }
}
