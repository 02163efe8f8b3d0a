//! x86-64 as the neutral analyses see it.

mod prologue;
mod stores;
pub(crate) mod summary;

use callscope_arch::{Registers, x86_64};
use callscope_code::module::Use;
use callscope_code::{Caller, Instruction, Processor, Prologue, Store};
use callscope_model::FileAddress;
use iced_x86::{
    Decoder, DecoderOptions, FlowControl, InstructionInfoFactory, Mnemonic, OpKind, Register,
};

use crate::scan;

const CALL: u8 = 0xe8;
const JUMP: u8 = 0xe9;
/// Go's stack check takes no more instructions than this, even for a very large frame.
const LONGEST_STACK_CHECK: usize = 12;

/// The processor of x86-64 files.
pub struct X86_64;

impl Processor for X86_64 {
    fn registers(&self) -> &'static Registers {
        &x86_64::REGISTERS
    }

    fn decode<'a>(
        &self,
        bytes: &'a [u8],
        start: FileAddress,
    ) -> Box<dyn Iterator<Item = Instruction> + 'a> {
        let mut factory = InstructionInfoFactory::new();
        Box::new(decoder(bytes, start).into_iter().map(move |it| summary::of(&it, &mut factory)))
    }

    fn find_callers(
        &self,
        bytes: &[u8],
        start: FileAddress,
        found: &mut dyn FnMut(FileAddress, Caller),
    ) {
        for at in memchr::memchr2_iter(CALL, JUMP, bytes) {
            let Some(&[opcode, a, b, c, d]) = bytes[at..].first_chunk() else { break };
            let after = start + at as u64 + 5;
            let target = after.offset(i32::from_le_bytes([a, b, c, d]).into());
            found(target, if opcode == CALL { Caller::Call(after) } else { Caller::Jump });
        }
    }

    fn uses(&self, bytes: &[u8], start: FileAddress) -> Vec<Use> {
        scan::uses_in(bytes, start).collect()
    }

    fn called_or_taken(&self, bytes: &[u8], start: FileAddress) -> Vec<FileAddress> {
        scan::called_or_taken(bytes, start).collect()
    }

    /// `mov rsp, [rdi + 56]; pop rdi`
    fn libunwind_resume(&self) -> &'static [u8] {
        &[0x48, 0x8b, 0x67, 0x38, 0x5f]
    }

    fn jump_table<'a>(
        &self,
        bytes: &'a [u8],
        table: FileAddress,
        _before: &[u8],
        jump: &Instruction,
    ) -> Box<dyn Iterator<Item = FileAddress> + 'a> {
        if jump.mentions == Some(table) {
            // `jmp [table + index * 8]`, in code that is not position-independent.
            let entries = bytes.as_chunks().0.iter();
            Box::new(entries.map(|entry| FileAddress(u64::from_le_bytes(*entry))))
        } else {
            let entries = bytes.as_chunks().0.iter();
            Box::new(entries.map(move |entry| table.offset(i32::from_le_bytes(*entry).into())))
        }
    }

    fn prologue(&self, bytes: &[u8], entry: FileAddress, body: FileAddress) -> Prologue {
        prologue::follow(valid_instructions(bytes, entry), body)
    }

    fn stores(&self, path: &[(FileAddress, &[u8])]) -> Vec<Store> {
        stores::stores(path.iter().map(|(address, bytes)| decoder(bytes, *address).decode()))
    }

    fn after_go_stack_check(&self, bytes: &[u8], entry: FileAddress) -> Option<FileAddress> {
        // The stack pointer is compared with the limit in the goroutine, which `r14` points to.
        let mut has_compared = false;
        for at in valid_instructions(bytes, entry).take(LONGEST_STACK_CHECK) {
            match at.mnemonic() {
                Mnemonic::Cmp => has_compared = at.memory_base() == Register::R14,
                Mnemonic::Jbe if has_compared => return Some(FileAddress(at.next_ip())),
                Mnemonic::Jb => {}
                _ if at.flow_control() != FlowControl::Next => break,
                _ => {}
            }
        }
        None
    }

    /// These are the rules of the kernel's `arch_prepare_kprobe`.
    fn kprobe_can_step(&self, bytes: &[u8]) -> bool {
        let instruction = decoder(bytes, FileAddress::ZERO).decode();
        match instruction.flow_control() {
            FlowControl::IndirectCall | FlowControl::IndirectBranch => {
                instruction.op0_kind() != OpKind::Memory
            }
            _ => instruction.op0_register() != Register::SS,
        }
    }
}

fn decoder(bytes: &[u8], start: FileAddress) -> Decoder<'_> {
    Decoder::with_ip(64, bytes, start.0, DecoderOptions::NONE)
}

/// The instructions up to the first that cannot be decoded.
fn valid_instructions(
    bytes: &[u8],
    start: FileAddress,
) -> impl Iterator<Item = iced_x86::Instruction> {
    decoder(bytes, start).into_iter().take_while(|instruction| !instruction.is_invalid())
}
