//! What the analysis keeps of each instruction.

use std::sync::LazyLock;

use callscope_model::FileAddress;
use iced_x86::{EncodingKind, FlowControl, Mnemonic, OpKind, Register};

/// What an instruction does to the flow of control.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Plain,
    /// A `nop` or an `int3`: padding, unless control reaches it.
    Filler,
    Endbr,
    /// A conditional jump.
    Branch,
    Jump,
    Call,
    IndirectCall,
    /// A jump through a word at a fixed address, such as a GOT slot.
    SlotJump,
    /// An indirect jump that may leave the function.
    IndirectJump,
    /// An indirect jump that is known to stay in the function.
    Switch,
    Return,
    /// `ud2` or `hlt`.
    Stop,
    /// A byte that is not known to be code.
    Data,
}

/// Where in a window an instruction may stand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mobility {
    Free,
    /// It may fault, and a handler may resume at its address: only a window's first byte is
    /// still code.
    First,
    Fixed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Instruction {
    pub address: FileAddress,
    /// The address that it branches to or mentions, or zero.
    pub target: FileAddress,
    /// At least how many bytes it adds to the stack. `i16::MIN` if it may drop the whole frame.
    pub growth: i16,
    pub length: u8,
    pub kind: Kind,
    pub mobility: Mobility,
}

impl Instruction {
    /// `frame_pointer` says that `rbp` points into the stack.
    pub fn new(full: &iced_x86::Instruction, frame_pointer: bool) -> Instruction {
        if full.is_invalid() {
            return Instruction::data(FileAddress(full.ip()));
        }
        let target = FileAddress(match full.op0_kind() {
            OpKind::NearBranch64 => full.near_branch64(),
            _ if full.is_ip_rel_memory_operand() => full.ip_rel_memory_address(),
            _ => 0,
        });
        let (kind, growth, mobility) = if is_ordinary(full) {
            let may_fault = may_fault(full, Kind::Plain, frame_pointer);
            (Kind::Plain, 0, if may_fault { Mobility::First } else { Mobility::Free })
        } else {
            let kind = kind(full);
            (kind, growth(full), mobility(full, kind, frame_pointer))
        };
        Instruction {
            address: FileAddress(full.ip()),
            target,
            growth,
            length: full.len() as u8,
            kind,
            mobility,
        }
    }

    pub fn data(address: FileAddress) -> Instruction {
        Instruction {
            address,
            target: FileAddress::ZERO,
            growth: 0,
            length: 1,
            kind: Kind::Data,
            mobility: Mobility::Fixed,
        }
    }

    pub fn end(&self) -> FileAddress {
        self.address + u64::from(self.length)
    }

    pub fn is_call(&self) -> bool {
        matches!(self.kind, Kind::Call | Kind::IndirectCall)
    }

    pub fn is_direct_jump(&self) -> bool {
        matches!(self.kind, Kind::Branch | Kind::Jump)
    }

    pub fn is_direct_transfer(&self) -> bool {
        self.is_direct_jump() || self.kind == Kind::Call
    }

    pub fn is_computed_jump(&self) -> bool {
        matches!(self.kind, Kind::IndirectJump | Kind::Switch)
    }

    /// Control always goes elsewhere, so that padding may follow.
    pub fn is_terminator(&self) -> bool {
        self.is_computed_jump() || matches!(self.kind, Kind::Jump | Kind::SlotJump | Kind::Return)
    }

    pub fn falls_through(&self) -> bool {
        !self.is_terminator() && !matches!(self.kind, Kind::Stop | Kind::Data)
    }
}

/// Whether it is `jrcxz`, `loop` or one of their kin, which exist only as short jumps.
pub(crate) fn tests_counter(full: &iced_x86::Instruction) -> bool {
    full.is_jcx_short() || full.is_loop() || full.is_loopcc()
}

/// An immediate operand that is wide enough for an address.
pub(crate) fn wide_constant(full: &iced_x86::Instruction) -> Option<FileAddress> {
    use OpKind::{Immediate32, Immediate32to64, Immediate64};
    let is_wide =
        |at: &u32| matches!(full.op_kind(*at), Immediate32 | Immediate32to64 | Immediate64);
    Some(FileAddress(full.immediate((0..full.op_count()).find(is_wide)?)))
}

/// Whether only its memory operand can make an instruction any different from a plain move between
/// registers. That is most of them, and the opcode's part of the answer is looked up.
fn is_ordinary(full: &iced_x86::Instruction) -> bool {
    static BY_OPCODE: LazyLock<Vec<bool>> = LazyLock::new(|| {
        let is_ordinary = |code| {
            let mut bare = iced_x86::Instruction::default();
            bare.set_code(code);
            (kind(&bare), growth(&bare), mobility(&bare, Kind::Plain, false))
                == (Kind::Plain, 0, Mobility::Free)
        };
        iced_x86::Code::values().map(is_ordinary).collect()
    });
    BY_OPCODE[full.code() as usize]
        & (full.op0_register() != Register::RSP)
        & (full.memory_base() != Register::EIP)
}

fn kind(full: &iced_x86::Instruction) -> Kind {
    match full.mnemonic() {
        Mnemonic::Nop | Mnemonic::Int3 => Kind::Filler,
        Mnemonic::Endbr64 => Kind::Endbr,
        Mnemonic::Hlt => Kind::Stop,
        Mnemonic::Xbegin => Kind::Branch,
        Mnemonic::Ret => Kind::Return,
        _ => match full.flow_control() {
            FlowControl::ConditionalBranch => Kind::Branch,
            FlowControl::UnconditionalBranch => Kind::Jump,
            FlowControl::Call if full.is_call_near() => Kind::Call,
            FlowControl::IndirectCall => Kind::IndirectCall,
            FlowControl::IndirectBranch if full.is_ip_rel_memory_operand() => Kind::SlotJump,
            FlowControl::IndirectBranch => Kind::IndirectJump,
            FlowControl::Return | FlowControl::Exception => Kind::Stop,
            _ => Kind::Plain,
        },
    }
}

fn growth(full: &iced_x86::Instruction) -> i16 {
    let constant = || full.try_immediate(1).ok().map(|value| value as i64);
    let bytes = match full.mnemonic() {
        Mnemonic::Push | Mnemonic::Pushfq => Some(8),
        Mnemonic::Leave => None,
        Mnemonic::Pop | Mnemonic::Popfq if full.op0_register() != Register::RSP => Some(-8),
        _ if full.op0_register() != Register::RSP => Some(0),
        Mnemonic::Sub => constant().or(Some(0)),
        Mnemonic::Add => constant().map(i64::wrapping_neg),
        Mnemonic::Lea if (full.memory_base(), full.memory_index()) == STACK_TOP => {
            Some((full.memory_displacement64() as i64).wrapping_neg())
        }
        Mnemonic::And | Mnemonic::Cmp | Mnemonic::Test => Some(0),
        _ => None,
    };
    bytes.map_or(i16::MIN, |bytes| bytes.clamp(i16::MIN.into(), i16::MAX.into()) as i16)
}

/// The base and index registers of `[rsp + constant]`.
const STACK_TOP: (Register, Register) = (Register::RSP, Register::None);

fn mobility(full: &iced_x86::Instruction, kind: Kind, frame_pointer: bool) -> Mobility {
    let movable = match kind {
        Kind::Plain | Kind::Filler => full.flow_control() == FlowControl::Next,
        Kind::Branch => full.is_jcc_short_or_near() || tests_counter(full),
        Kind::IndirectCall => full.is_call_near_indirect(),
        Kind::SlotJump | Kind::IndirectJump | Kind::Switch => full.is_jmp_near_indirect(),
        Kind::Jump | Kind::Call | Kind::Return => true,
        Kind::Stop => full.flow_control() != FlowControl::Return,
        Kind::Endbr | Kind::Data => false,
    };
    if !movable || full.memory_base() == Register::EIP {
        Mobility::Fixed
    } else if kind == Kind::Stop || is_delicate(full) || may_fault(full, kind, frame_pointer) {
        Mobility::First
    } else {
        Mobility::Free
    }
}

/// Instructions that can raise a signal by themselves, or that do too much to be stepped over.
fn is_delicate(full: &iced_x86::Instruction) -> bool {
    use Mnemonic::{Cpuid, Div, Enter, Idiv, Popfq, Pushfq, Rdtsc, Rdtscp, Wait, Wrpkru};
    let is_x87 =
        (iced_x86::Code::Fadd_m32fp..=iced_x86::Code::Fcomip_st0_sti).contains(&full.code());
    is_x87
        || tests_counter(full)
        || full.is_privileged()
        || matches!(
            full.mnemonic(),
            Cpuid | Div | Enter | Idiv | Popfq | Pushfq | Rdtsc | Rdtscp | Wait | Wrpkru
        )
}

fn may_fault(full: &iced_x86::Instruction, kind: Kind, frame_pointer: bool) -> bool {
    let is_memory = |operand| (OpKind::MemorySegSI..=OpKind::Memory).contains(&operand);
    let Some(operand) = full.op_kinds().find(|operand| is_memory(*operand)) else { return false };
    if kind == Kind::Filler || full.mnemonic() == Mnemonic::Lea {
        return false;
    }
    let is_mapped = match full.memory_base() {
        Register::RSP => true,
        Register::RBP => frame_pointer,
        // A program may write-protect its own variables.
        Register::RIP => kind != Kind::Plain || !may_store(full),
        Register::None => full.segment_prefix() == Register::FS,
        _ => false,
    };
    let is_simple = operand == OpKind::Memory
        && full.memory_index() == Register::None
        && full.encoding() != EncodingKind::EVEX
        && (1..=32).contains(&full.memory_size().size());
    !(is_mapped && is_simple)
}

fn may_store(full: &iced_x86::Instruction) -> bool {
    use Mnemonic::{Cmp, Push, Test};
    full.op0_kind() == OpKind::Memory && !matches!(full.mnemonic(), Cmp | Push | Test)
}
