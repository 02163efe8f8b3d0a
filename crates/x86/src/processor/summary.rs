//! Reduces a decoded instruction to the summary that every processor gives.

use callscope_arch::x86_64;
use callscope_code::{Carrier, CarrierSet, Class, Control, Instruction, MemoryOperand, Uses};
use callscope_model::FileAddress;
use iced_x86::{
    FlowControl, InstructionInfo, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

type Full = iced_x86::Instruction;

pub(super) fn of(full: &Full, factory: &mut InstructionInfoFactory) -> Instruction {
    let info = factory.info(full);
    let mut writes = CarrierSet::default();
    let mut writes_other_state = full.fpu_stack_increment_info().writes_top();
    for used in info.used_registers().iter().filter(|used| is_write(used.access())) {
        match carrier(used.register()) {
            Some(carrier) => writes.insert(carrier),
            None => writes_other_state = true,
        }
    }
    if full.rflags_modified() != 0 {
        writes.insert(Carrier::General(x86_64::FLAGS));
    }
    Instruction {
        address: FileAddress(full.ip()),
        length: full.len() as u8,
        control: control(full),
        class: class(full),
        operation: full.mnemonic() as u16,
        form: full.code() as u16,
        writes,
        uses: uses(full, info),
        writes_memory: info.used_memory().iter().any(|memory| is_write(memory.access())),
        writes_other_state,
        reads_flags: full.rflags_read() != 0,
        memory: match carrier(full.memory_base()) {
            Some(Carrier::General(base)) => {
                Some(MemoryOperand { base, offset: full.memory_displacement64() as i64 })
            }
            _ => None,
        },
        mentions: mentions(full),
        works_on_vectors: works_on_vectors(full),
        has_wide_vector: (0..full.op_count()).any(|operand| full.op_register(operand).is_ymm()),
        takes_stack_address: full.op1_register() == Register::RSP
            || full.mnemonic() == Mnemonic::Lea && full.memory_base() == Register::RSP,
    }
}

/// The carrier that `register` is all or part of.
pub(super) fn carrier(register: Register) -> Option<Carrier> {
    if register.is_gpr() {
        let number = register.full_register().number();
        return x86_64::GENERAL.get(number).copied().map(Carrier::General);
    }
    register.is_vector_register().then(|| Carrier::Vector(register.number() as u8))
}

pub(crate) fn is_write(access: OpAccess) -> bool {
    !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess)
}

#[rustfmt::skip]
pub(super) fn is_move(mnemonic: Mnemonic) -> bool {
    use Mnemonic::*;
    matches!(
        mnemonic,
        Mov | Movzx | Movsx | Movsxd
            | Movd | Movq | Movss | Movsd | Movlps | Movlpd | Movaps | Movapd | Movups | Movupd | Movdqa | Movdqu
            | Vmovd | Vmovq | Vmovss | Vmovsd | Vmovlps | Vmovlpd | Vmovaps | Vmovapd | Vmovups | Vmovupd | Vmovdqa | Vmovdqu
    )
}

fn control(full: &Full) -> Control {
    let target = FileAddress(full.near_branch_target());
    match full.flow_control() {
        _ if full.is_invalid() => Control::Invalid,
        FlowControl::Next => Control::Next,
        FlowControl::ConditionalBranch => Control::Branch(target),
        FlowControl::UnconditionalBranch => Control::Jump(target),
        FlowControl::IndirectBranch => Control::IndirectJump,
        FlowControl::Call if full.is_call_near() => Control::Call(target),
        FlowControl::IndirectCall => Control::IndirectCall,
        FlowControl::Return => Control::Return,
        FlowControl::Interrupt => Control::Breakpoint,
        FlowControl::Exception => Control::Trap,
        _ => Control::System,
    }
}

fn class(full: &Full) -> Class {
    use Mnemonic::{Add, Dec, Inc, Int3, Lea, Mov, Movaps, Movsxd, Movzx, Nop, Sub, Xor};
    let mnemonic = full.mnemonic();
    let to_register = full.op0_kind() == OpKind::Register;
    let is_setup = to_register && matches!(mnemonic, Mov | Movzx | Movsxd | Movaps | Lea | Xor);
    let constant = full.try_immediate(1).ok().map(|bits| i64::from(bits as i32));
    let count = |amount: Option<i64>| Class::Count {
        decrement: amount.and_then(|amount| u64::try_from(amount).ok()),
    };
    match mnemonic {
        Nop if full.len() == 1 => Class::Nop,
        Nop | Int3 => Class::Padding,
        _ if is_move(mnemonic) && full.op1_kind() == OpKind::Memory => Class::Load { is_setup },
        _ if is_setup => Class::Setup,
        Sub if to_register => count(constant),
        Add if to_register => count(constant.map(|constant| -constant)),
        Inc | Dec if to_register => count(None),
        _ => Class::Other,
    }
}

fn mentions(full: &Full) -> Option<FileAddress> {
    let is_absolute_table = full.memory_base() == Register::None && full.memory_index_scale() == 8;
    (full.is_ip_rel_memory_operand() || is_absolute_table)
        .then(|| FileAddress(full.memory_displacement64()))
}

fn works_on_vectors(full: &Full) -> bool {
    use Mnemonic::*;
    let is_also_scalar = match full.mnemonic() {
        Andpd | Andps | Andnpd | Andnps | Orpd | Orps | Xorpd | Xorps | Pxor => true,
        Vandpd | Vandps | Vandnpd | Vandnps | Vorpd | Vorps | Vxorpd | Vxorps | Vpxor => true,
        Movaps | Movapd | Movdqa | Vmovaps | Vmovapd | Vmovdqa => {
            full.op_kinds().all(|kind| kind == OpKind::Register)
        }
        _ => false,
    };
    full.memory_size().is_packed() && !is_also_scalar
}

fn uses(full: &Full, info: &InstructionInfo) -> Uses {
    use Mnemonic::{Mulx, Nop, Pop, Push, Vcvtsi2sd, Vcvtsi2ss, Vzeroupper, Xadd, Xchg};
    let mut uses = Uses::default();
    let mnemonic = full.mnemonic();
    if matches!(mnemonic, Nop | Vzeroupper) {
        return uses;
    }
    let touched = || {
        let all = info.used_registers().iter();
        all.filter_map(|used| Some((carrier(used.register())?, used.access())))
    };
    let mut read = CarrierSet::default();
    let mut written = CarrierSet::default();
    for (carrier, access) in touched() {
        if !matches!(access, OpAccess::Write | OpAccess::CondWrite) {
            read.insert(carrier);
        }
        if !matches!(access, OpAccess::Read | OpAccess::CondRead) {
            written.insert(carrier);
        }
    }
    let destination = carrier(full.op0_register());
    for (carrier, _) in touched() {
        let kind = match mnemonic {
            // The first two also align the stack. The others take upper bits from any register.
            Push | Pop | Vcvtsi2sd | Vcvtsi2ss => &mut uses.unclear,
            _ if !written.contains(carrier) => &mut uses.reads,
            // An exchange may be made for the sake of its other operand.
            Xchg | Xadd | Mulx => &mut uses.unclear,
            _ if destination != Some(carrier) => &mut uses.unclear,
            _ if !read.contains(carrier) || ignores_destination(full) => &mut uses.defines,
            _ => &mut uses.updates,
        };
        kind.insert(carrier);
    }
    uses
}

/// Whether an instruction reads its destination without depending on it, or only to keep its upper
/// part.
fn ignores_destination(full: &Full) -> bool {
    use Mnemonic::{
        Cvtsd2ss, Cvtsi2sd, Cvtsi2ss, Cvtss2sd, Movhlps, Or, Pcmpeqd, Roundsd, Roundss, Sbb,
        Sqrtsd, Sqrtss,
    };
    let is_also_source = full.op0_register() == full.op1_register();
    match full.mnemonic() {
        Sbb | Pcmpeqd => is_also_source,
        Or => full.try_immediate(1).is_ok_and(|bits| bits as i32 == -1),
        _ if is_also_source => false,
        Cvtsd2ss | Cvtsi2sd | Cvtsi2ss | Cvtss2sd | Movhlps | Roundsd | Roundss | Sqrtsd
        | Sqrtss => true,
        mnemonic => is_move(mnemonic) && full.op0_register().is_vector_register(),
    }
}
