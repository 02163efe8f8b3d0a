//! Runs a stopped thread's instructions for it, one at a time, in another process.
//!
//! Branches, the stack and the stubs' system calls are emulated. Everything else runs on this
//! processor, with its memory operand copied in and out.

mod classify;
mod cpu;
mod emulate;
mod native;
#[cfg(test)]
mod tests;

use std::io;

use callscope_contract::{Owner, Step};
use callscope_model::Address;
use iced_x86::{
    Code, Decoder, DecoderOptions, Encoder, FlowControl, Instruction, InstructionInfoFactory,
    Mnemonic, OpAccess, OpKind, Register,
};

use classify::{Class, classify};
pub use cpu::{Cpu, Process, VectorState};
use native::Runner;

/// The length of the longest instruction.
pub const MAX_INSTRUCTION: usize = 15;
const ZERO_FLAG: u64 = 1 << 6;

/// Runs instructions.
pub struct Stepper {
    runner: Runner,
    info: InstructionInfoFactory,
}

impl Stepper {
    /// Fails where a process may not generate code.
    ///
    /// # Safety
    /// No signal handler may run on a thread while that steps, since its stack pointer is briefly
    /// the other thread's.
    #[allow(unsafe_code)]
    pub unsafe fn new() -> io::Result<Stepper> {
        Ok(Stepper { runner: Runner::new()?, info: InstructionInfoFactory::new() })
    }

    /// Runs the instruction at the start of `code`, which is what the process has at `cpu.pc`.
    pub fn step(
        &mut self,
        cpu: &mut Cpu,
        process: &mut impl Process,
        code: &[u8],
        owner: Owner,
    ) -> Step {
        let instruction = Decoder::with_ip(64, code, cpu.pc.0, DecoderOptions::NONE).decode();
        if let Some(step) = self.execute(cpu, process, &instruction, owner) {
            return step;
        }
        let compares_block =
            instruction.mnemonic() == Mnemonic::Cmp && instruction.segment_prefix() == Register::GS;
        match owner {
            Owner::Stub { on_fault: Some(then) } => cpu.pc = then,
            // A stub only compares through GS until it has found the magic word. If that memory is
            // gone, the program has taken GS, and "not equal" leads the stub to say so.
            Owner::Stub { on_fault: None } if compares_block => {
                cpu.flags &= !ZERO_FLAG;
                cpu.pc = Address(instruction.next_ip());
            }
            _ => return Step::Refused,
        }
        Step::Done
    }

    /// `None` if the instruction cannot be run, and then nothing has changed.
    fn execute(
        &mut self,
        cpu: &mut Cpu,
        process: &mut impl Process,
        instruction: &Instruction,
        owner: Owner,
    ) -> Option<Step> {
        let in_stub = matches!(owner, Owner::Stub { .. });
        let mut next = instruction.next_ip();
        let mut waited = false;
        match instruction.mnemonic() {
            Mnemonic::Pause => waited = in_stub,
            Mnemonic::Syscall if in_stub => waited = emulate::system_call(cpu, process)?,
            Mnemonic::Nop | Mnemonic::Endbr64 | Mnemonic::Prefetchw | Mnemonic::Prefetcht0 => {}
            Mnemonic::Lea if instruction.is_ip_rel_memory_operand() => {
                let register = instruction.op0_register();
                if !register.is_gpr64() {
                    return None;
                }
                cpu.general[register.number()] = instruction.ip_rel_memory_address();
            }
            _ if instruction.is_stack_instruction()
                || instruction.flow_control() != FlowControl::Next =>
            {
                next = emulate::branch_or_stack(cpu, process, instruction)?;
            }
            _ => self.run_natively(cpu, process, instruction, owner)?,
        }
        cpu.pc = Address(next);
        Some(if waited { Step::Waited } else { Step::Done })
    }

    #[allow(unsafe_code)]
    fn run_natively(
        &mut self,
        cpu: &mut Cpu,
        process: &mut impl Process,
        instruction: &Instruction,
        owner: Owner,
    ) -> Option<()> {
        let in_stub = matches!(owner, Owner::Stub { .. });
        let class = classify(instruction, in_stub)?;
        let (slot, buffer) = self.runner.addresses();
        let mut copy = *instruction;
        let operand = self.memory_operand(cpu, instruction, owner)?;
        if let Some(operand) = operand {
            if operand.is_read
                && !process.read(operand.address, &mut self.runner.operand()[..operand.size])
            {
                return None;
            }
            point_at(&mut copy, buffer);
        }
        let mut encoder = Encoder::new(64);
        encoder.encode(&copy, slot).ok()?;

        let mut vectors = None;
        if class == Class::Vector {
            // The stubs only copy vector registers out, which changes none and cannot trap.
            let state = process.vectors(!in_stub)?;
            if !in_stub && state.can_trap() {
                return None;
            }
            vectors = Some(state);
        }
        let mut after = *cpu;
        // SAFETY: `classify` admits only instructions that compute, without trapping, on registers
        // of this class and on one memory operand, which now points at the runner's aligned buffer
        // and fits in it. Whoever made the stepper has vouched that no signal handler can run.
        unsafe { self.runner.run(&encoder.take_buffer(), &mut after, vectors) };
        if let Some(operand) = operand
            && operand.is_written
            && !process.write(cpu, operand.address, &self.runner.operand()[..operand.size])
        {
            return None;
        }
        *cpu = after;
        Some(())
    }

    /// The memory that an instruction uses, if any. The outer `None` refuses the instruction.
    fn memory_operand(
        &mut self,
        cpu: &Cpu,
        instruction: &Instruction,
        owner: Owner,
    ) -> Option<Option<Operand>> {
        let used = match self.info.info(instruction).used_memory() {
            [] => return Some(None),
            [used] => used,
            _ => return None,
        };
        if let Owner::Program { is_optional } = owner {
            let is_atomic =
                instruction.has_lock_prefix() || instruction.mnemonic() == Mnemonic::Xchg;
            if is_atomic || (is_optional && used.base() != Register::RSP) {
                return None;
            }
        }
        let size = used.memory_size().size();
        let is_explicit = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
        if !is_explicit || !(1..=Runner::OPERAND_SIZE).contains(&size) {
            return None;
        }
        Some(Some(Operand {
            address: Address(used.virtual_address(0, |part, _, _| cpu.address_part(part))?),
            size,
            // `fxsave` is listed as a write, but leaves part of its area alone.
            is_read: used.access() != OpAccess::Write || size > 64,
            is_written: !matches!(used.access(), OpAccess::Read | OpAccess::CondRead),
        }))
    }
}

/// An instruction's memory operand.
#[derive(Clone, Copy)]
struct Operand {
    address: Address,
    size: usize,
    is_read: bool,
    is_written: bool,
}

/// Replaces an instruction's memory operand with one at an address of this process.
fn point_at(instruction: &mut Instruction, address: u64) {
    instruction.set_code(with_general_operand(instruction.code()));
    instruction.set_segment_prefix(Register::None);
    instruction.set_memory_base(Register::RIP);
    instruction.set_memory_index(Register::None);
    instruction.set_memory_index_scale(1);
    instruction.set_memory_displ_size(8);
    instruction.set_memory_displacement64(address);
}

/// The accumulator has moves of its own, which take nothing but an absolute address.
fn with_general_operand(code: Code) -> Code {
    match code {
        Code::Mov_AL_moffs8 => Code::Mov_r8_rm8,
        Code::Mov_EAX_moffs32 => Code::Mov_r32_rm32,
        Code::Mov_RAX_moffs64 => Code::Mov_r64_rm64,
        Code::Mov_moffs8_AL => Code::Mov_rm8_r8,
        Code::Mov_moffs32_EAX => Code::Mov_rm32_r32,
        Code::Mov_moffs64_RAX => Code::Mov_rm64_r64,
        other => other,
    }
}
