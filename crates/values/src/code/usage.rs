//! Evidence that a register really carries a value into or out of an optimised function.
//!
//! An optimiser drops parameters that the function does not use, and results that no caller uses.
//! It also writes no register without a reason, and reads none that holds nothing. Every test here
//! errs towards "no evidence".

use std::ops::Range;

use callscope_elf::Elf;
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind};

use super::{Carrier, instructions};

/// The most instructions visited in the search for one read.
const SEARCH_STEPS: usize = 256;
/// The callers of a local function are in its translation unit, and so usually within this distance.
const CALLER_DISTANCE: u64 = 64 * 1024;

/// The code of one function.
pub(crate) struct Body<'a> {
    pub elf: &'a Elf,
    pub entry: u64,
    pub ranges: &'a [Range<u64>],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Use {
    None,
    Reads,
    /// Computes a new value from the old one.
    Updates,
    Defines,
    /// Touches the register in a way that proves nothing.
    Unclear,
}

impl Body<'_> {
    /// Whether the function uses what the register holds on entry.
    pub(crate) fn receives(&self, carrier: Carrier) -> bool {
        is_read_from(self.elf, self.entry, carrier)
    }

    /// Whether the function leaves a value in the register for its callers.
    pub(crate) fn returns(&self, carrier: Carrier) -> bool {
        self.sets_before_return(carrier) || self.may_change(carrier) && self.caller_reads(carrier)
    }

    /// Whether the function was compiled for AVX.
    pub(crate) fn uses_wide_vectors(&self) -> bool {
        self.instructions()
            .any(|at| (0..at.op_count()).any(|operand| at.op_register(operand).is_ymm()))
    }

    pub(crate) fn instructions(&self) -> impl Iterator<Item = Instruction> {
        let within = |range: &Range<u64>| {
            let end = range.end;
            instructions(self.elf, range.start).take_while(move |at| at.ip() < end)
        };
        self.ranges.iter().flat_map(within)
    }

    /// Whether some `ret` follows a write that nothing else has a use for.
    pub(crate) fn sets_before_return(&self, carrier: Carrier) -> bool {
        let mut factory = InstructionInfoFactory::new();
        let (mut is_set, mut set_flags) = (false, false);
        self.instructions().any(|instruction| {
            match (instruction.flow_control(), usage(&mut factory, &instruction, carrier)) {
                (FlowControl::Return, _) => return std::mem::take(&mut is_set),
                (FlowControl::Next, Use::Defines | Use::Updates) => {
                    (is_set, set_flags) = (true, instruction.rflags_modified() != 0);
                }
                (FlowControl::Next, Use::None) if !set_flags || instruction.rflags_read() == 0 => {}
                _ => is_set = false,
            }
            false
        })
    }

    /// A caller that knows the function leaves a register alone may keep its own value there.
    pub(crate) fn may_change(&self, carrier: Carrier) -> bool {
        let mut factory = InstructionInfoFactory::new();
        self.instructions().any(|instruction| match instruction.flow_control() {
            FlowControl::Call | FlowControl::IndirectCall | FlowControl::IndirectBranch => true,
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
                !self.ranges.iter().any(|range| range.contains(&instruction.near_branch_target()))
            }
            _ => !matches!(usage(&mut factory, &instruction, carrier), Use::None | Use::Reads),
        })
    }

    fn caller_reads(&self, carrier: Carrier) -> bool {
        const CALL: u8 = 0xe8;
        let segment = self.elf.segments().iter().find(|segment| {
            self.entry.checked_sub(segment.address).is_some_and(|at| at < segment.file_size)
        });
        let start = self.entry.saturating_sub(CALLER_DISTANCE);
        let start = start.max(segment.map_or(self.entry, |segment| segment.address));
        let code = self.elf.bytes_from(start).unwrap_or_default();
        code.array_windows().take(2 * CALLER_DISTANCE as usize).zip(5..).any(|(bytes, end)| {
            let [opcode, displacement @ ..]: [u8; 5] = *bytes;
            let after = start.wrapping_add(end);
            opcode == CALL
                && after.wrapping_add_signed(i32::from_le_bytes(displacement).into()) == self.entry
                && is_read_from(self.elf, after, carrier)
        })
    }
}

/// Whether some path from `address` reads the register before it writes it or makes a call.
fn is_read_from(elf: &Elf, address: u64, carrier: Carrier) -> bool {
    let mut factory = InstructionInfoFactory::new();
    let (mut starts, mut next, mut steps) = (vec![address], 0, 0);
    while let Some(&start) = starts.get(next) {
        next += 1;
        for instruction in instructions(elf, start).take(SEARCH_STEPS - steps) {
            steps += 1;
            match usage(&mut factory, &instruction, carrier) {
                Use::Reads | Use::Updates => return true,
                Use::Defines | Use::Unclear => break,
                Use::None => {}
            }
            let flow = instruction.flow_control();
            if matches!(flow, FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch)
                && !starts.contains(&instruction.near_branch_target())
            {
                starts.push(instruction.near_branch_target());
            }
            if !matches!(flow, FlowControl::Next | FlowControl::ConditionalBranch) {
                break;
            }
        }
    }
    false
}

fn usage(factory: &mut InstructionInfoFactory, instruction: &Instruction, carrier: Carrier) -> Use {
    use Mnemonic::{
        Cvtsd2ss, Cvtsi2sd, Cvtsi2ss, Cvtss2sd, Nop, Or, Pcmpeqd, Pop, Push, Roundsd, Roundss, Sbb,
        Sqrtsd, Sqrtss, Vcvtsi2sd, Vcvtsi2ss, Vzeroupper,
    };
    if matches!(instruction.mnemonic(), Nop | Vzeroupper) {
        return Use::None;
    }
    let (mut reads, mut writes) = (false, false);
    for used in factory.info(instruction).used_registers() {
        if Carrier::of(used.register()) == Some(carrier) {
            reads |= !matches!(used.access(), OpAccess::Write | OpAccess::CondWrite);
            writes |= !matches!(used.access(), OpAccess::Read | OpAccess::CondRead);
        }
    }
    let is_destination = instruction.op0_kind() == OpKind::Register
        && Carrier::of(instruction.op0_register()) == Some(carrier);
    match instruction.mnemonic() {
        _ if !reads && !writes => Use::None,
        // These also align the stack.
        Push | Pop => Use::Unclear,
        _ if !writes => Use::Reads,
        _ if !is_destination || is_exchange(instruction) => Use::Unclear,
        _ if !reads => Use::Defines,
        // These read their destination without depending on it, or to keep its upper part.
        Sbb if instruction.op0_register() == instruction.op1_register() => Use::Defines,
        Or if instruction.try_immediate(1).is_ok_and(|bits| bits as i32 == -1) => Use::Defines,
        Cvtsd2ss
        | Cvtsi2sd
        | Cvtsi2ss
        | Cvtss2sd
        | Pcmpeqd
        | Roundsd
        | Roundss
        | Sqrtsd
        | Sqrtss
        | Vcvtsi2sd
        | Vcvtsi2ss
        | Mnemonic::Movsd
        | Mnemonic::Movss
        | Mnemonic::Movlps
        | Mnemonic::Movlpd
        | Mnemonic::Movhlps => Use::Defines,
        _ => Use::Updates,
    }
}

/// An exchange may be made for the sake of its other operand.
fn is_exchange(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Xchg | Mnemonic::Xadd | Mnemonic::Mulx)
}
