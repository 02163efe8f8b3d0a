//! arm64 as the neutral analyses see it.

mod jump_table;
mod prologue;
mod summary;

use callscope_arch::{Registers, arm64};
use callscope_code::module::{Access, Use};
use callscope_code::{Caller, Instruction, Processor, Prologue};
use callscope_model::{FileAddress, Reg};

use crate::INSTRUCTION;
use crate::addresses::{self, Addresses};
use crate::decode::{Op, THREAD_POINTER, Test, Transfer, Word, ZERO, words};

/// Go's stack check takes no more instructions than this, even for a very large frame.
const LONGEST_STACK_CHECK: usize = 8;

/// The processor of arm64 files.
pub struct Arm64;

impl Processor for Arm64 {
    fn registers(&self) -> &'static Registers {
        &arm64::REGISTERS
    }

    fn decode<'a>(
        &self,
        bytes: &'a [u8],
        start: FileAddress,
    ) -> Box<dyn Iterator<Item = Instruction> + 'a> {
        let mut known = Addresses::default();
        Box::new(words(bytes, start).map(move |(at, word)| summary::of(at, word, &mut known)))
    }

    fn find_callers(
        &self,
        bytes: &[u8],
        start: FileAddress,
        found: &mut dyn FnMut(FileAddress, Caller),
    ) {
        for (address, word) in words(bytes, start).filter(|(_, word)| word.bits(26, 5) == 0b101) {
            if let Op::Jump { target, links } = word.decode(address) {
                found(
                    target,
                    if links { Caller::Call(address + INSTRUCTION) } else { Caller::Jump },
                );
            }
        }
    }

    fn uses(&self, bytes: &[u8], start: FileAddress) -> Vec<Use> {
        let is_outside = |it: &Use| it.target - start >= bytes.len() as u64;
        addresses::uses(bytes, start).filter(is_outside).collect()
    }

    fn called_or_taken(&self, bytes: &[u8], start: FileAddress) -> Vec<FileAddress> {
        // An `adr` gives a label, such as that which a jump table counts from.
        let is_adr = |at: FileAddress| {
            let word = Word::of(&bytes[(at - start) as usize..]);
            word.is_some_and(|word| matches!(word.decode(at), Op::Address { .. }))
        };
        let all = addresses::uses(bytes, start);
        all.filter(|it| it.access != Access::Jump && !is_adr(it.address))
            .map(|it| it.target)
            .collect()
    }

    fn jump_table<'a>(
        &self,
        bytes: &'a [u8],
        table: FileAddress,
        before: &[u8],
        jump: &Instruction,
    ) -> Box<dyn Iterator<Item = FileAddress> + 'a> {
        let cases = jump_table::cases(bytes, table, before, jump.address - before.len() as u64);
        Box::new(cases.unwrap_or_default().into_iter())
    }

    fn prologue(&self, bytes: &[u8], entry: FileAddress, body: FileAddress) -> Prologue {
        prologue::follow(words(bytes, entry), body)
    }

    fn thread_pointer_changes(&self, bytes: &[u8], start: FileAddress) -> Vec<(FileAddress, Reg)> {
        let mut found = Vec::new();
        for (address, word) in words(bytes, start).filter(|(_, word)| word.0 >> 24 == 0xd5) {
            if let Op::WriteSystem { from, which: THREAD_POINTER } = word.decode(address)
                && from != ZERO
            {
                found.push((address, Reg(from.into())));
            }
        }
        found
    }

    /// `ldp x0, x1, [x0]; mov sp, x16`
    fn libunwind_resume(&self) -> &'static [u8] {
        &[0x00, 0x04, 0x40, 0xa9, 0x1f, 0x02, 0x00, 0x91]
    }

    fn after_go_stack_check(&self, bytes: &[u8], entry: FileAddress) -> Option<FileAddress> {
        /// The flags at which a `b.ls` is taken, and a `b.lo`.
        const LOWER_OR_SAME: Test = Test::Flags(0xf3f3);
        const LOWER: Test = Test::Flags(0x3333);
        // The stack pointer is compared with the limit in the goroutine, which `x28` points to.
        let mut has_limit = false;
        for (address, word) in words(bytes, entry).take(LONGEST_STACK_CHECK) {
            match word.decode(address) {
                Op::Transfer(Transfer { base, .. }) => has_limit = base == 28,
                Op::Branch { test: LOWER_OR_SAME, .. } if has_limit => {
                    return Some(address + INSTRUCTION);
                }
                Op::Branch { test: LOWER, .. } => {}
                op if op.jump_target().is_some() || op.is_call() || !op.falls_through() => break,
                _ => {}
            }
        }
        None
    }

    fn kprobe_can_step(&self, bytes: &[u8]) -> bool {
        Word::of(bytes).is_some_and(kernel_can_step)
    }
}

/// Whether the kernel's probes can run an instruction elsewhere, or emulate it.
pub(crate) fn kernel_can_step(word: Word) -> bool {
    const INTERRUPT_MASKS: u32 = 0x5a11;
    match word.decode(FileAddress::ZERO) {
        Op::Indirect { is_signed, .. } => !is_signed,
        Op::ReadSystem { which, .. } => which != INTERRUPT_MASKS,
        // Those that wait, send events or check a signature.
        Op::Hint(number) => !matches!(number, 1..=5 | 12 | 14 | 28..=31),
        // Those that change the processor's state by a constant.
        Op::Other => !word.is(0xfff8_f01f, 0xd500_401f),
        Op::Exclusive { .. } | Op::WriteSystem { .. } | Op::SystemCall | Op::Breakpoint(_) => false,
        Op::Trap | Op::Invalid | Op::Scalable | Op::Bound => false,
        _ => true,
    }
}
