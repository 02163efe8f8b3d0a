//! Evidence that a register really carries a value into or out of an optimised function.
//!
//! An optimiser drops parameters that the function does not use, and results that no caller uses.
//! It reads no register that holds nothing, so a read is proof. A write is only a hint, because a
//! volatile load or inline assembly leaves values that nothing uses.

use std::ops::Range;
use std::sync::OnceLock;

use callscope_arch::x86_64;
use callscope_elf::Elf;
use callscope_model::FileAddress;
use iced_x86::{
    FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

use super::callers::Caller;
use super::{Callers, Carrier, instructions, is_move};

/// The most instructions visited in the search for one read.
const SEARCH_STEPS: usize = 256;
const MAX_CALLERS: usize = 32;

/// The code of one function.
pub(crate) struct Body<'a> {
    pub elf: &'a Elf,
    pub entry: FileAddress,
    pub ranges: &'a [Range<FileAddress>],
    /// Shared by the functions of the object, and filled when one first needs it.
    pub callers: &'a OnceLock<Callers>,
}

/// What becomes of the value in a register, from least to most use.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    Overwritten,
    /// It is still there when the code returns or calls a function that could take it.
    PassedOn,
    Read,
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
        fate(self.elf, self.entry, carrier) == Fate::Read
    }

    /// Whether the function leaves a value in the register for its callers.
    pub(crate) fn returns(&self, carrier: Carrier) -> bool {
        let callers = self.callers.get_or_init(|| Callers::find(self.elf)).of(self.entry);
        let fates = callers.take(MAX_CALLERS).map(|caller| match caller {
            Caller::Call(after) => fate(self.elf, after, carrier),
            Caller::Jump => Fate::PassedOn,
        });
        match fates.max() {
            Some(Fate::Read) => self.may_change(carrier),
            Some(Fate::Overwritten) => false,
            Some(Fate::PassedOn) | None => self.scan_returns(carrier, |at| !is_load(at)),
        }
    }

    /// Whether the function was compiled for AVX.
    pub(crate) fn uses_wide_vectors(&self) -> bool {
        self.instructions()
            .any(|at| (0..at.op_count()).any(|operand| at.op_register(operand).is_ymm()))
    }

    pub(crate) fn instructions(&self) -> impl Iterator<Item = Instruction> {
        let within = |range: &Range<FileAddress>| {
            let end = range.end;
            instructions(self.elf, range.start).take_while(move |at| FileAddress(at.ip()) < end)
        };
        self.ranges.iter().flat_map(within)
    }

    /// Whether some `ret` follows a write that nothing else has a use for.
    pub(crate) fn sets_before_return(&self, carrier: Carrier) -> bool {
        self.scan_returns(carrier, |_| true)
    }

    fn scan_returns(&self, carrier: Carrier, counts: impl Fn(&Instruction) -> bool) -> bool {
        let mut factory = InstructionInfoFactory::new();
        let (mut is_set, mut set_flags) = (false, false);
        self.instructions().any(|instruction| {
            match (instruction.flow_control(), usage(&mut factory, &instruction, carrier)) {
                (FlowControl::Return, _) => return std::mem::take(&mut is_set),
                (FlowControl::Next, Use::Defines | Use::Updates) => {
                    (is_set, set_flags) = (
                        counts(&instruction) && !takes_stack_address(&instruction),
                        instruction.rflags_modified() != 0,
                    );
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
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => !self
                .ranges
                .iter()
                .any(|range| range.contains(&FileAddress(instruction.near_branch_target()))),
            _ => !matches!(usage(&mut factory, &instruction, carrier), Use::None | Use::Reads),
        })
    }
}

/// The most use that any path from `address` makes of the register, up to its first call.
fn fate(elf: &Elf, address: FileAddress, carrier: Carrier) -> Fate {
    let mut factory = InstructionInfoFactory::new();
    let (mut starts, mut next, mut steps) = (vec![address], 0, 0);
    let mut fate = Fate::Overwritten;
    while let Some(&start) = starts.get(next) {
        next += 1;
        for instruction in instructions(elf, start).take(SEARCH_STEPS - steps) {
            steps += 1;
            match usage(&mut factory, &instruction, carrier) {
                Use::Reads | Use::Updates => return Fate::Read,
                Use::Defines | Use::Unclear => break,
                Use::None => {}
            }
            let (flow, target) =
                (instruction.flow_control(), FileAddress(instruction.near_branch_target()));
            match flow {
                FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch => {
                    starts.extend(Some(target).filter(|target| !starts.contains(target)));
                }
                FlowControl::Return => fate = Fate::PassedOn,
                FlowControl::Next => {}
                _ if carrier != Carrier::General(x86_64::RAX) => fate = Fate::PassedOn,
                _ => {}
            }
            if !matches!(flow, FlowControl::Next | FlowControl::ConditionalBranch) {
                break;
            }
        }
    }
    fate
}

/// A move from memory, which may be made only because the memory is volatile.
fn is_load(instruction: &Instruction) -> bool {
    instruction.op1_kind() == OpKind::Memory && is_move(instruction.mnemonic())
}

/// No function returns an address in its own frame. This is how Rust's `black_box` compiles.
fn takes_stack_address(instruction: &Instruction) -> bool {
    instruction.op1_register() == Register::RSP
        || instruction.mnemonic() == Mnemonic::Lea && instruction.memory_base() == Register::RSP
}

fn usage(factory: &mut InstructionInfoFactory, instruction: &Instruction, carrier: Carrier) -> Use {
    use Mnemonic::{
        Cvtsd2ss, Cvtsi2sd, Cvtsi2ss, Cvtss2sd, Movhlps, Nop, Or, Pcmpeqd, Pop, Push, Roundsd,
        Roundss, Sbb, Sqrtsd, Sqrtss, Vcvtsi2sd, Vcvtsi2ss, Vzeroupper,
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
    let is_also_source = instruction.op0_register() == instruction.op1_register();
    match instruction.mnemonic() {
        _ if !reads && !writes => Use::None,
        // The first two also align the stack. The others take upper bits from any register.
        Push | Pop | Vcvtsi2sd | Vcvtsi2ss => Use::Unclear,
        _ if !writes => Use::Reads,
        _ if !is_destination || is_exchange(instruction) => Use::Unclear,
        _ if !reads => Use::Defines,
        // These read their destination without depending on it, or only to keep its upper part.
        Sbb | Pcmpeqd if is_also_source => Use::Defines,
        Or if instruction.try_immediate(1).is_ok_and(|bits| bits as i32 == -1) => Use::Defines,
        _ if is_also_source => Use::Updates,
        Cvtsd2ss | Cvtsi2sd | Cvtsi2ss | Cvtss2sd | Movhlps | Roundsd | Roundss | Sqrtsd
        | Sqrtss => Use::Defines,
        mnemonic if is_move(mnemonic) && matches!(carrier, Carrier::Vector(_)) => Use::Defines,
        _ => Use::Updates,
    }
}

/// An exchange may be made for the sake of its other operand.
fn is_exchange(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Xchg | Mnemonic::Xadd | Mnemonic::Mulx)
}
