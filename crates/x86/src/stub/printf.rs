//! Finds which of `printf`'s arguments are strings, so that no other is followed.

use callscope_model::interpret::{FORMAT_LIMIT, FORMAT_MODIFIERS, FORMAT_NON_INTEGERS};
use iced_x86::code_asm::*;

use super::body::Body;
use super::pointers::STOP_AT_NUL;
use super::writer::{Emit, own_at};

/// The letters are among the 64 codes from here on. The flags and the digits are below it.
const LETTERS_FROM: u8 = 64;

impl Body<'_> {
    /// Takes the format's address in `rax`, and leaves there what
    /// [`callscope_model::interpret::string_conversions`] gives.
    pub fn string_conversions(&mut self) -> Emit {
        let [mut text, mut conversion, mut star, mut other, mut numbered, mut done] =
            self.w.labels();
        self.w.comment("copy the format");
        self.w.code.mov(rsi, rax)?;
        self.w.code.mov(ecx, FORMAT_LIMIT)?;
        self.w.code.mov(r10d, offset!(scratch) as u32)?;
        self.w.code.mov(r8, STOP_AT_NUL)?;
        self.w.code.call(self.runtime.copy)?;
        self.w.comment("rsi counts up to its length in rcx. r10 is the next argument's bit in r8");
        self.w.code.mov(rcx, rax)?;
        self.w.code.xor(esi, esi)?;
        self.w.code.xor(r8d, r8d)?;
        self.w.code.mov(r10d, 1)?;

        self.w.place(&mut text)?;
        self.next_character(done)?;
        self.w.code.cmp(edx, u32::from(b'%'))?;
        self.w.code.jne(text)?;

        self.w.place(&mut conversion)?;
        self.w.comment("for each character of a conversion");
        self.next_character(done)?;
        for (character, then) in [(b'%', text), (b'$', numbered), (b'*', star)] {
            self.w.code.cmp(edx, u32::from(character))?;
            self.w.code.je(then)?;
        }
        self.w.code.sub(edx, u32::from(LETTERS_FROM))?;
        self.w.code.jb(conversion)?;
        self.w.code.cmp(edx, 64)?;
        self.w.code.jae(done)?;
        for (letters, then) in [(FORMAT_MODIFIERS, conversion), (FORMAT_NON_INTEGERS, text)] {
            let set: u64 = letters.iter().map(|letter| 1 << (letter - LETTERS_FROM)).sum();
            self.w.code.mov(rax, set)?;
            self.w.code.bt(rax, rdx)?;
            self.w.code.jc(then)?;
        }
        self.w.code.cmp(edx, u32::from(b's' - LETTERS_FROM))?;
        self.w.code.jne(other)?;
        self.w.code.or(r8, r10)?;
        self.w.place(&mut other)?;
        self.w.code.add(r10, r10)?;
        self.w.code.jmp(text)?;

        self.w.place(&mut star)?;
        self.w.comment("a width or a precision is an argument too");
        self.w.code.add(r10, r10)?;
        self.w.code.jmp(conversion)?;

        self.w.place(&mut numbered)?;
        self.w.code.xor(r8d, r8d)?;
        self.w.place(&mut done)?;
        self.w.code.mov(rax, r8)
    }

    /// Leaves it in `edx`, or jumps to `end`.
    fn next_character(&mut self, end: CodeLabel) -> Emit {
        self.w.code.cmp(rsi, rcx)?;
        self.w.code.jae(end)?;
        self.w.code.movzx(edx, byte_ptr(own_at(rsi, offset!(scratch))))?;
        self.w.code.inc(rsi)
    }
}
