//! Finds a module's `syscall` instructions, and which call each makes.

use callscope_code::module::SystemCall;
use callscope_model::FileAddress;
use iced_x86::{InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
use rustc_hash::FxHashSet;

use crate::body::{Arrival, Body};
use crate::instruction::Kind;
use crate::module::Module;

const SYSCALL: [u8; 2] = [0x0f, 0x05];
const MOV_EAX: u8 = 0xb8;
/// How many instructions are searched for the one that sets a call's number.
const MOST_SEARCHED: usize = 512;

impl Module {
    /// The `syscall` instructions, in order. A doubtful one is left out unless it has a number.
    pub(crate) fn find_system_calls(&self) -> Vec<SystemCall> {
        let mut calls = Vec::new();
        for code in self.code() {
            for offset in memchr::memmem::find_iter(self.bytes(code), &SYSCALL) {
                calls.extend(self.system_call_at(code.start + offset as u64));
            }
        }
        calls.retain(|call| !call.is_doubtful || call.number.is_some());
        calls
    }

    fn system_call_at(&self, address: FileAddress) -> Option<SystemCall> {
        // Most of these bytes are inside other instructions, which is much quicker to find out.
        let holder = self.instruction_holding(address)?;
        if holder.kind == Kind::Data {
            return self.system_call_among_data(address);
        }
        if holder.address != address {
            return None;
        }
        let (body, index) = self.locate(address)?;
        let instructions = &body.listing.instructions;
        let next = instructions[index].end();
        let is_garbled_gap = !body.part.is_function && body.listing.is_garbled(&body.part.range);
        Some(SystemCall {
            address,
            next,
            number: self.number_before(address),
            shares_next: index + 1 == instructions.len()
                || body.arrival(index + 1) != Arrival::Fall,
            is_doubtful: body.listing.undecodable || is_garbled_gap,
        })
    }

    /// Bytes that are not known to be code count if a `mov eax` with a likely number comes first.
    fn system_call_among_data(&self, address: FileAddress) -> Option<SystemCall> {
        let &[MOV_EAX, low, high @ ..4, 0, 0] = self.bytes(&(address.saturating_sub(5)..address))
        else {
            return None;
        };
        let number = Some(u16::from_le_bytes([low, high]).into());
        let next = address + SYSCALL.len() as u64;
        Some(SystemCall { address, next, number, shares_next: true, is_doubtful: true })
    }

    /// The instructions from which control is known to come to the `syscall` at `address`. Empty if
    /// one of them could not lead to a thunk instead.
    pub(crate) fn ways_to_syscall(&self, address: FileAddress) -> Vec<FileAddress> {
        let Some((body, index)) = self.locate(address) else { return Vec::new() };
        let (sources, _) = body.predecessors(index);
        let stays_in_place = |source: &FileAddress| {
            self.instruction_holding(*source).is_none_or(|it| it.is_call())
                || self.bytes_from(*source).starts_with(&SYSCALL)
        };
        if sources.iter().any(stays_in_place) { Vec::new() } else { sources }
    }

    /// What `eax` holds on every way to the `syscall` at `address`, if that is one constant.
    fn number_before(&self, address: FileAddress) -> Option<u32> {
        let mut factory = InstructionInfoFactory::new();
        // Each is an instruction, and the register that has the number once it has run. A probe is
        // reached only by the known ways, so for this first step any others do not matter.
        let first = self.ways_to_syscall(address).into_iter();
        let mut pending: Vec<_> = first.map(|source| (source, Register::RAX)).collect();
        let mut seen = FxHashSet::default();
        let mut number = None;
        while let Some((at, register)) = pending.pop() {
            if !seen.insert((at, register)) {
                continue;
            }
            if seen.len() > MOST_SEARCHED {
                return None;
            }
            match origin(&self.decode(at), register, &mut factory)? {
                Origin::Constant(value) if *number.get_or_insert(value) == value => {}
                Origin::Constant(_) => return None,
                Origin::Register(earlier) => {
                    let (body, index) = self.locate(at)?;
                    pending.extend(all_ways_to(body, index)?.into_iter().map(|it| (it, earlier)));
                }
            }
        }
        number
    }
}

/// `None` if there may be others, or if the instruction is where its function begins.
fn all_ways_to(body: Body<'_>, index: usize) -> Option<Vec<FileAddress>> {
    let before = &body.listing.instructions[index.checked_sub(1)?];
    if before.kind == Kind::Endbr {
        return None;
    }
    if body.arrival(index) == Arrival::Fall {
        return Some(vec![before.address]);
    }
    let (sources, is_all) = body.predecessors(index);
    is_all.then_some(sources)
}

/// Where the low half of a register has come from, after an instruction.
enum Origin {
    Constant(u32),
    /// It is what this register held before the instruction.
    Register(Register),
}

/// `None` if the instruction computes it.
fn origin(
    instruction: &iced_x86::Instruction,
    register: Register,
    factory: &mut InstructionInfoFactory,
) -> Option<Origin> {
    let is_overwritten = match instruction.mnemonic() {
        Mnemonic::Call => true,
        Mnemonic::Syscall => matches!(register, Register::RAX | Register::RCX | Register::R11),
        _ => factory.info(instruction).used_registers().iter().any(|used| {
            used.register().full_register() == register
                && !matches!(used.access(), OpAccess::Read | OpAccess::CondRead)
        }),
    };
    if !is_overwritten {
        return Some(Origin::Register(register));
    }
    let target = instruction.op0_register();
    if target.full_register() != register || target.size() < 4 {
        return None;
    }
    match (instruction.mnemonic(), instruction.op1_kind()) {
        (Mnemonic::Xor, OpKind::Register) if instruction.op1_register() == target => {
            Some(Origin::Constant(0))
        }
        (Mnemonic::Mov, OpKind::Register) => {
            Some(Origin::Register(instruction.op1_register().full_register()))
        }
        (Mnemonic::Mov, _) => Some(Origin::Constant(instruction.try_immediate(1).ok()? as u32)),
        _ => None,
    }
}
