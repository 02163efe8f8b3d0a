//! Following a system call's result to where the C library asks whether it is an error.
//!
//! In glibc that is usually the next instruction. In musl it is two functions away.

use std::collections::VecDeque;
use std::rc::Rc;

use callscope_sys::memory::Memory;
use callscope_sys::procfs::BlockedCall;
use iced_x86::{
    Code, Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic,
    OpAccess, OpKind, Register,
};

use super::code::Gate;
use crate::RED_ZONE;
use crate::arena::Arena;

/// How many instructions are looked at, on all ways together.
const STEPS: usize = 200;
/// How large a frame, in words, and a function, in bytes, can be left by `leave`.
const FRAME_WORDS: u64 = 32;
const FUNCTION_BYTES: u64 = 1024;

/// A `cmp` of the result with -4096 or -4095, before which nothing has been made of the result.
pub struct Check {
    /// Where it runs, which is in a thunk if it has been displaced.
    pub site: u64,
    pub bytes: Vec<u8>,
    pub stack_pointer: u64,
    pub compared: Register,
    /// All that hold the result there, as 64-bit or 32-bit registers.
    pub holders: Vec<Register>,
}

/// The program's code as it would be without patches.
pub struct Program<'a> {
    pub memory: &'a Memory,
    pub arenas: &'a [Rc<Arena>],
}

#[derive(Clone)]
struct Way {
    pc: u64,
    stack_pointer: u64,
    /// The return addresses of the calls made on the way.
    returns: Vec<u64>,
    holders: Vec<Register>,
}

impl Program<'_> {
    pub fn check_of(&self, call: &BlockedCall, gates: &[Gate]) -> Option<Check> {
        let (pc, stack_pointer) = (call.pc, call.stack_pointer);
        let first = Way { pc, stack_pointer, returns: Vec::new(), holders: vec![Register::RAX] };
        let (mut ways, mut facts) = (VecDeque::from([first]), InstructionInfoFactory::new());
        for _ in 0..STEPS {
            let mut way = ways.pop_front()?;
            let (instruction, bytes) = self.decode(way.pc, gates);
            if way.is_checked_by(&instruction) {
                let copy = self.arenas.iter().find_map(|arena| arena.original(instruction.ip()));
                return Some(Check {
                    site: copy.map_or(instruction.ip(), |copy| copy.instruction),
                    bytes,
                    stack_pointer: way.stack_pointer,
                    compared: instruction.op0_register(),
                    holders: way.holders,
                });
            }
            let goes_on = way.carry(&instruction, &mut facts)
                && self.advance(&mut way, &instruction).is_some();
            // What an argument points to must still be there when the call is made again.
            let released = call.stack_pointer.saturating_sub(RED_ZONE)..way.stack_pointer;
            let is_stale = way.stack_pointer > call.stack_pointer
                && call.arguments.iter().any(|argument| released.contains(argument));
            if goes_on && !is_stale {
                if instruction.flow_control() == FlowControl::ConditionalBranch {
                    ways.push_back(Way { pc: instruction.near_branch_target(), ..way.clone() });
                }
                ways.push_back(way);
            }
        }
        None
    }

    fn decode(&self, pc: u64, gates: &[Gate]) -> (Instruction, Vec<u8>) {
        let displaced = self.arenas.iter().find_map(|arena| arena.displaced(pc));
        let pc = displaced.map_or(pc, |it| it.original);
        let mut bytes = vec![0; 15];
        match gates.iter().find(|gate| gate.site == pc) {
            Some(gate) => bytes.clone_from(&gate.check),
            None => drop(self.memory.read_some(pc, &mut bytes)),
        }
        for (address, byte) in (pc..).zip(&mut bytes) {
            *byte = self.arenas.iter().find_map(|it| it.original_byte(address)).unwrap_or(*byte);
        }
        let instruction = Decoder::with_ip(64, &bytes, pc, DecoderOptions::NONE).decode();
        bytes.truncate(instruction.len());
        (instruction, bytes)
    }

    /// Moves the program counter and the stack pointer past an instruction, where they can be known.
    fn advance(&self, way: &mut Way, instruction: &Instruction) -> Option<()> {
        way.pc = match (instruction.code(), instruction.flow_control()) {
            (Code::Retnq, _) => {
                way.returns.pop().or_else(|| self.memory.word(way.stack_pointer).ok())?
            }
            (Code::Call_rel32_64, _) => {
                way.returns.push(instruction.next_ip());
                instruction.near_branch_target()
            }
            (_, FlowControl::UnconditionalBranch) => instruction.near_branch_target(),
            (_, FlowControl::Next | FlowControl::ConditionalBranch) => instruction.next_ip(),
            _ => return None,
        };
        let sets_it = instruction.op0_register() == Register::RSP;
        let amount = || instruction.try_immediate(1).ok();
        way.stack_pointer = match instruction.mnemonic() {
            Mnemonic::Leave if way.returns.is_empty() => self.frame_end(way)?,
            Mnemonic::Add if sets_it => way.stack_pointer.wrapping_add(amount()?),
            Mnemonic::Sub if sets_it => way.stack_pointer.wrapping_sub(amount()?),
            mnemonic if sets_it || mnemonic == Mnemonic::Leave => return None,
            _ => {
                way.stack_pointer.wrapping_add_signed(instruction.stack_pointer_increment().into())
            }
        };
        Some(())
    }

    /// The frame pointer of a sleeping thread cannot be read. So this looks for the nearest return
    /// address that follows a call of the function that is being left.
    fn frame_end(&self, way: &Way) -> Option<u64> {
        (1..FRAME_WORDS).map(|words| way.stack_pointer + 8 * words).find(|slot| {
            let Some(caller) = self.memory.word(*slot).ok().and_then(|to| to.checked_sub(5)) else {
                return false;
            };
            let call = self.decode(caller, &[]).0;
            call.code() == Code::Call_rel32_64
                && way.pc.wrapping_sub(call.near_branch_target()) < FUNCTION_BYTES
        })
    }
}

impl Way {
    fn is_checked_by(&self, instruction: &Instruction) -> bool {
        matches!(instruction.code(), Code::Cmp_RAX_imm32 | Code::Cmp_rm64_imm32)
            && self.holders.contains(&instruction.op0_register())
            && matches!(instruction.immediate32to64(), -4096 | -4095)
    }

    /// Notes which registers hold the result after an instruction. Returns false if the result is
    /// gone, or has had an effect that a later result could not replace.
    fn carry(&mut self, instruction: &Instruction, facts: &mut InstructionInfoFactory) -> bool {
        let holder = |register: Register| {
            self.holders.iter().copied().find(|it| it.full_register() == register.full_register())
        };
        let (to, from) = match instruction.code() {
            Code::Cdqe => (Register::RAX, Register::EAX),
            _ => (instruction.op0_register(), instruction.op1_register()),
        };
        let is_whole = |register: Register| register.is_gpr64() || register.is_gpr32();
        let is_copy =
            matches!(instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Movsxd | Mnemonic::Cdqe)
                && is_whole(to)
                && is_whole(from)
                && holder(from).is_some_and(|it| it.size() >= from.size());
        // These lead to cancellation, or to an older call. Both stay true to a second result.
        let is_harmless = instruction.mnemonic() == Mnemonic::Cmp
            && instruction.op0_kind() == OpKind::Register
            && instruction
                .try_immediate(1)
                .is_ok_and(|number| [-libc::EINTR, -libc::ENOSYS].contains(&(number as i32)));
        let used = facts.info(instruction).used_registers();
        let mut held = used.iter().filter(|it| holder(it.register()).is_some());
        if !is_copy && !is_harmless && held.any(|it| it.access() != OpAccess::Write) {
            return false;
        }
        for written in used.iter().filter(|it| it.access() == OpAccess::Write) {
            self.holders.retain(|it| it.full_register() != written.register().full_register());
        }
        if is_copy {
            self.holders.retain(|it| it.full_register() != to.full_register());
            self.holders.push(to);
        }
        !self.holders.is_empty()
    }
}
