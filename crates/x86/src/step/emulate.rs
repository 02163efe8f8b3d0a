//! The instructions that cannot simply be run here: those that branch, use the stack or enter the
//! kernel.

use callscope_model::Address;
use iced_x86::{Code, ConditionCode, Instruction, OpKind};

use super::cpu::{Cpu, Process, RAX, RBP, RCX, RDI, RSI, RSP};
use crate::linux::{
    EFAULT, FUTEX_PRIVATE_FLAG, FUTEX_WAIT, SYS_FUTEX, SYS_PRCTL, SYS_RT_SIGPROCMASK,
};

/// Runs an instruction that branches or uses the stack, and returns the next program counter.
/// `None` if it is of another kind or faults, and then nothing has changed.
pub fn branch_or_stack(
    cpu: &mut Cpu,
    process: &mut impl Process,
    instruction: &Instruction,
) -> Option<u64> {
    let next = instruction.next_ip();
    let stack = cpu.general[RSP];
    let target_if = |is_taken| if is_taken { instruction.near_branch64() } else { next };
    match instruction.code() {
        Code::Jmp_rel8_64 | Code::Jmp_rel32_64 | Code::Jmp_rm64 => {
            operand(cpu, process, instruction)
        }
        Code::Call_rel32_64 | Code::Call_rm64 => {
            let target = operand(cpu, process, instruction)?;
            push(cpu, process, next)?;
            Some(target)
        }
        Code::Retnq | Code::Retnq_imm16 => {
            let target = word(process, stack)?;
            cpu.general[RSP] =
                stack.wrapping_add_signed(instruction.stack_pointer_increment().into());
            Some(target)
        }
        Code::Push_r64 | Code::Push_rm64 | Code::Pushq_imm8 | Code::Pushq_imm32 => {
            let value = operand(cpu, process, instruction)?;
            push(cpu, process, value)?;
            Some(next)
        }
        Code::Pop_r64 => {
            pop(cpu, process, stack, instruction.op0_register().number())?;
            Some(next)
        }
        Code::Leaveq => {
            pop(cpu, process, cpu.general[RBP], RBP)?;
            Some(next)
        }
        Code::Jrcxz_rel8_64 => Some(target_if(cpu.general[RCX] == 0)),
        Code::Jecxz_rel8_64 => Some(target_if(cpu.general[RCX] as u32 == 0)),
        _ if instruction.is_jcc_short_or_near() => {
            Some(target_if(holds(instruction.condition_code(), cpu.flags)))
        }
        _ => None,
    }
}

/// Stands in for the calls that stubs make: waiting, testing a page, and asking for the thread's
/// name or its signal mask. Returns whether it was a wait, which ends at once.
pub fn system_call(cpu: &mut Cpu, process: &mut impl Process) -> Option<bool> {
    let [number, first, second] = [RAX, RDI, RSI].map(|register| cpu.general[register]);
    let is_wait = number as u32 == SYS_FUTEX && second as u32 & !FUTEX_PRIVATE_FLAG == FUTEX_WAIT;
    let succeeded = match number as u32 {
        SYS_FUTEX => is_wait || process.read(Address(first), &mut [0]),
        SYS_PRCTL => {
            let name = process.thread_name()?;
            process.write(cpu, Address(second), &name)
        }
        // The stub then assumes the worst.
        SYS_RT_SIGPROCMASK => false,
        _ => return None,
    };
    cpu.general[RAX] = if succeeded { 0 } else { -i64::from(EFAULT) as u64 };
    Some(is_wait)
}

fn operand(cpu: &Cpu, process: &mut impl Process, instruction: &Instruction) -> Option<u64> {
    match instruction.op0_kind() {
        OpKind::NearBranch64 => Some(instruction.near_branch64()),
        OpKind::Register => cpu.address_part(instruction.op0_register()),
        OpKind::Memory => {
            let part = |register, _, _| cpu.address_part(register);
            word(process, instruction.virtual_address(0, 0, part)?)
        }
        _ => instruction.try_immediate(0).ok(),
    }
}

fn word(process: &mut impl Process, address: u64) -> Option<u64> {
    let mut bytes = [0; 8];
    process.read(Address(address), &mut bytes).then(|| u64::from_le_bytes(bytes))
}

fn push(cpu: &mut Cpu, process: &mut impl Process, value: u64) -> Option<()> {
    let top = cpu.general[RSP].wrapping_sub(8);
    if !process.write(cpu, Address(top), &value.to_le_bytes()) {
        return None;
    }
    cpu.general[RSP] = top;
    Some(())
}

fn pop(cpu: &mut Cpu, process: &mut impl Process, from: u64, register: usize) -> Option<()> {
    let value = word(process, from)?;
    cpu.general[RSP] = from.wrapping_add(8);
    cpu.general[register] = value;
    Some(())
}

fn holds(condition: ConditionCode, flags: u64) -> bool {
    use ConditionCode as C;
    let [carry, parity, zero, sign, overflow] = [0, 2, 6, 7, 11].map(|bit| flags >> bit & 1 == 1);
    match condition {
        C::None => true,
        C::o | C::no => overflow == (condition == C::o),
        C::b | C::ae => carry == (condition == C::b),
        C::e | C::ne => zero == (condition == C::e),
        C::be | C::a => (carry || zero) == (condition == C::be),
        C::s | C::ns => sign == (condition == C::s),
        C::p | C::np => parity == (condition == C::p),
        C::l | C::ge => (sign != overflow) == (condition == C::l),
        C::le | C::g => (zero || sign != overflow) == (condition == C::le),
    }
}
