//! Runs one instruction of a stopped thread.
//!
//! Branches, the stack and the stubs' system calls are emulated. Everything else runs on this
//! processor, with its memory operand copied in and out.
#![allow(unsafe_code)]

use callscope_sys::native::Runner;
use callscope_sys::procfs;
use iced_x86::{
    Code, ConditionCode, CpuidFeature, Decoder, DecoderOptions, Encoder, FlowControl, Instruction,
    InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

use super::access::{FLAGS, RAX, RBP, RCX, RDI, RSI, RSP, Thread};
use crate::arena::Arena;

const ZERO_FLAG: u64 = 1 << 6;

pub enum Step {
    Done,
    /// The stub's wait was skipped, as if it had been woken.
    Waited,
    /// Nothing was changed.
    Refused,
}

/// Which registers an instruction needs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    General,
    Vector,
}

pub struct Executor<'a> {
    runner: Option<&'a mut Runner>,
    info: InstructionInfoFactory,
}

impl<'a> Executor<'a> {
    pub fn new(runner: Option<&'a mut Runner>) -> Self {
        Executor { runner, info: InstructionInfoFactory::new() }
    }

    /// `optional`: the thread can be sent back to run this instruction itself.
    pub fn step(&mut self, thread: &mut Thread<'_>, arena: &Arena, optional: bool) -> Step {
        let instruction = decode(thread, arena);
        let in_stub = arena.plan.stubs.contains(&thread.pc);
        let mut step = Step::Done;
        let next = match instruction.mnemonic() {
            Mnemonic::Pause if in_stub => {
                step = Step::Waited;
                Some(instruction.next_ip())
            }
            Mnemonic::Syscall if in_stub => {
                system_call(thread, &mut step).map(|()| instruction.next_ip())
            }
            Mnemonic::Nop | Mnemonic::Endbr64 | Mnemonic::Pause | Mnemonic::Prefetchw => {
                Some(instruction.next_ip())
            }
            _ if instruction.is_stack_instruction()
                || instruction.flow_control() != FlowControl::Next =>
            {
                emulate(thread, &instruction)
            }
            _ => self.run(thread, &instruction, in_stub, optional).map(|()| instruction.next_ip()),
        };
        // A stub only compares through GS until it has found the magic word. If that memory is gone,
        // the program has taken GS, and "not equal" leads the stub to say so.
        let unequal = || {
            (instruction.mnemonic() == Mnemonic::Cmp
                && instruction.segment_prefix() == Register::GS)
                .then(|| {
                    thread.general[FLAGS] &= !ZERO_FLAG;
                    instruction.next_ip()
                })
        };
        let Some(next) = next.or_else(|| arena.fixup(instruction.ip())).or_else(unequal) else {
            return Step::Refused;
        };
        thread.pc = next;
        step
    }

    fn run(
        &mut self,
        thread: &mut Thread<'_>,
        instruction: &Instruction,
        in_stub: bool,
        optional: bool,
    ) -> Option<()> {
        let class = classify(instruction, in_stub)?;
        let runner = self.runner.as_deref_mut()?;
        let (slot, operand) = runner.addresses();
        let mut copy = *instruction;
        let access = match self.info.info(instruction).used_memory() {
            [] => None,
            // Others may share memory that is not the stack, and copies are not atomic.
            [used]
                if !in_stub
                    && (optional && used.base() != Register::RSP || is_atomic(instruction)) =>
            {
                return None;
            }
            [used] => {
                let size = Some(used.memory_size().size())
                    .filter(|size| (1..=Runner::OPERAND_SIZE).contains(size))?;
                let address =
                    used.virtual_address(0, |register, _, _| thread.address_part(register))?;
                if used.access() != OpAccess::Write || size > 64 {
                    thread.read(address, &mut runner.operand()[..size])?;
                }
                instruction.op_kinds().find(|kind| *kind == OpKind::Memory)?;
                copy.set_code(with_general_operand(copy.code()));
                copy.set_segment_prefix(Register::None);
                copy.set_memory_base(Register::RIP);
                copy.set_memory_index(Register::None);
                copy.set_memory_index_scale(1);
                copy.set_memory_displ_size(8);
                copy.set_memory_displacement64(operand);
                (!matches!(used.access(), OpAccess::Read | OpAccess::CondRead))
                    .then_some((address, size))
            }
            _ => return None,
        };
        if copy.mnemonic() == Mnemonic::Lea && copy.is_ip_rel_memory_operand() {
            let register = Some(copy.op0_register()).filter(|register| register.is_gpr64())?;
            thread.general[register.number()] = copy.ip_rel_memory_address();
            return Some(());
        }
        let mut encoder = Encoder::new(64);
        encoder.encode(&copy, slot).ok()?;
        let code = encoder.take_buffer();

        let mut general = thread.general;
        let vectors = match class {
            Class::General => None,
            // The stubs only copy vector registers out, which cannot trap.
            Class::Vector => {
                Some(thread.with_vectors(!in_stub).filter(|state| in_stub || !state.can_trap())?)
            }
        };
        // SAFETY: `classify` admits only instructions that compute, without trapping, on registers
        // of this class and on one memory operand, which now points at the runner's aligned buffer
        // and fits in it. The caller has dealt with those that branch or use the stack.
        unsafe { runner.run(&code, &mut general, vectors) };
        if let Some((address, size)) = access {
            thread.write(address, &runner.operand()[..size])?;
        }
        thread.general = general;
        Some(())
    }
}

fn decode(thread: &Thread<'_>, arena: &Arena) -> Instruction {
    let mut fetched = [0; 15];
    let own = thread
        .pc
        .checked_sub(arena.plan.base)
        .and_then(|offset| arena.plan.code.get(offset as usize..));
    let bytes = own.unwrap_or_else(|| {
        let length = thread.code(&mut fetched);
        &fetched[..length]
    });
    Decoder::with_ip(64, bytes, thread.pc, DecoderOptions::NONE).decode()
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

fn is_atomic(instruction: &Instruction) -> bool {
    instruction.has_lock_prefix() || instruction.mnemonic() == Mnemonic::Xchg
}

/// `None` for an instruction that could trap, or reach state that is not copied.
fn classify(instruction: &Instruction, in_stub: bool) -> Option<Class> {
    use CpuidFeature as F;
    use Mnemonic as M;
    #[rustfmt::skip]
    let barred = matches!(
        instruction.mnemonic(),
        M::Std | M::Cld | M::Xlatb | M::Sgdt | M::Sidt | M::Sldt | M::Str | M::Smsw
            | M::Lfs | M::Lgs | M::Lss | M::Ldmxcsr | M::Vldmxcsr | M::Fldcw | M::Fldenv | M::Frstor
            | M::Fxrstor | M::Fxrstor64 | M::Vmaskmovps | M::Vmaskmovpd | M::Vpmaskmovd | M::Vpmaskmovq
    );
    // A stub checks its operands before it divides.
    let may_trap = !in_stub && matches!(instruction.mnemonic(), M::Div | M::Idiv);
    let is_bit_string = matches!(instruction.mnemonic(), M::Bt | M::Btc | M::Btr | M::Bts)
        && (instruction.op0_kind(), instruction.op1_kind()) == (OpKind::Memory, OpKind::Register);
    let names_segment = (0..instruction.op_count()).any(|index| {
        instruction.op_kind(index) == OpKind::Register
            && instruction.op_register(index).is_segment_register()
    });
    if barred
        || may_trap
        || is_bit_string
        || names_segment
        || instruction.is_privileged()
        || instruction.is_string_instruction()
    {
        return None;
    }
    #[rustfmt::skip]
    let class_of = |feature: &F| match feature {
        F::INTEL8086 | F::INTEL186 | F::INTEL386 | F::INTEL486 | F::X64 | F::CMOV | F::TSC => Some(Class::General),
        F::BMI1 | F::BMI2 | F::LZCNT | F::POPCNT | F::MOVBE | F::ADX if is_supported(*feature) => Some(Class::General),
        F::FPU | F::FPU387 | F::FXSR | F::SSE | F::SSE2 => Some(Class::Vector),
        F::SSE3 | F::SSSE3 | F::SSE4_1 | F::SSE4_2 | F::AVX | F::AVX2 | F::FMA if is_supported(*feature) => Some(Class::Vector),
        _ => None,
    };
    instruction
        .cpuid_features()
        .iter()
        .try_fold(Class::General, |class, feature| Some(class.max(class_of(feature)?)))
}

/// The processors that have AVX2 have all of the others asked about, except that ADX came later.
fn is_supported(feature: CpuidFeature) -> bool {
    is_x86_feature_detected!("avx2")
        && (feature != CpuidFeature::ADX || is_x86_feature_detected!("adx"))
}

/// Runs an instruction that branches or uses the stack, and returns the next program counter.
fn emulate(thread: &mut Thread<'_>, instruction: &Instruction) -> Option<u64> {
    let (next, stack) = (instruction.next_ip(), thread.general[RSP]);
    let operand = |thread: &Thread<'_>| match instruction.op0_kind() {
        OpKind::NearBranch64 => Some(instruction.near_branch64()),
        OpKind::Register => thread.address_part(instruction.op0_register()),
        OpKind::Memory => thread.word(
            instruction.virtual_address(0, 0, |register, _, _| thread.address_part(register))?,
        ),
        _ => instruction.try_immediate(0).ok(),
    };
    let push = |thread: &mut Thread<'_>, value: u64| {
        thread.write(stack.wrapping_sub(8), &value.to_le_bytes())?;
        thread.general[RSP] = stack.wrapping_sub(8);
        Some(())
    };
    let pop = |thread: &mut Thread<'_>, from: u64| {
        let value = thread.word(from)?;
        thread.general[RSP] = from.wrapping_add(8);
        Some(value)
    };
    match instruction.code() {
        Code::Jmp_rel8_64 | Code::Jmp_rel32_64 | Code::Jmp_rm64 => operand(thread),
        Code::Call_rel32_64 | Code::Call_rm64 => {
            operand(thread).and_then(|target| push(thread, next).map(|()| target))
        }
        Code::Retnq | Code::Retnq_imm16 => {
            let target = pop(thread, stack)?;
            thread.general[RSP] =
                stack.wrapping_add_signed(instruction.stack_pointer_increment().into());
            Some(target)
        }
        Code::Push_r64 | Code::Push_rm64 | Code::Pushq_imm8 | Code::Pushq_imm32 => {
            operand(thread).and_then(|value| push(thread, value)).map(|()| next)
        }
        Code::Pop_r64 => {
            thread.general[instruction.op0_register().number()] = pop(thread, stack)?;
            Some(next)
        }
        Code::Leaveq => {
            thread.general[RBP] = pop(thread, thread.general[RBP])?;
            Some(next)
        }
        Code::Jrcxz_rel8_64 => {
            Some(if thread.general[RCX] == 0 { instruction.near_branch64() } else { next })
        }
        _ if instruction.is_jcc_short_or_near() => {
            let taken = holds(instruction.condition_code(), thread.general[FLAGS]);
            Some(if taken { instruction.near_branch64() } else { next })
        }
        _ => None,
    }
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

/// The three calls that stubs make: waiting, testing a page, and asking for the thread's name.
fn system_call(thread: &mut Thread<'_>, step: &mut Step) -> Option<()> {
    let [number, first, second] = [RAX, RDI, RSI].map(|register| thread.general[register]);
    let succeeded = match (number as i64, second as i32 & libc::FUTEX_CMD_MASK) {
        (libc::SYS_futex, libc::FUTEX_WAIT) => {
            *step = Step::Waited;
            true
        }
        (libc::SYS_futex, _) => thread.read(first, &mut [0]).is_some(),
        (libc::SYS_prctl, _) => {
            let mut name = procfs::comm(thread.tracee.0)?.into_bytes();
            name.resize(16, 0);
            thread.write(second, &name).is_some()
        }
        _ => return None,
    };
    thread.general[RAX] = if succeeded { 0 } else { -i64::from(libc::EFAULT) as u64 };
    Some(())
}
