//! Turns a copy of a thread's stack into return addresses.

use callscope_arch::Registers;
use callscope_model::interpret::Machine;
use callscope_model::record::{self, HEADER_WORDS, Reading, Status};
use callscope_model::{Address, Architecture, Bias, Expr, Plan, Record, Reg};

use crate::cfi::Cfi;

const MAX_FRAMES: usize = 256;

/// A thread about to run an instruction, and a copy of its stack.
#[derive(Clone, Copy, Debug)]
pub struct Snapshot<'a> {
    /// The instruction.
    pub pc: Address,
    /// The stack pointer.
    pub stack_pointer: u64,
    /// The register that is the frame pointer, in code that keeps one.
    pub frame_pointer: u64,
    /// The register in which a call leaves its return address, if there is one.
    pub link: u64,
    /// The memory from the stack pointer up.
    pub stack: &'a [u8],
}

/// The return addresses on a stack, innermost first. `object_at` gives the tables and the load
/// bias of the object at an address.
///
/// The list ends where the copy does, or at code without unwind tables: nothing is guessed.
pub fn unwind<'a>(
    snapshot: Snapshot,
    mut object_at: impl FnMut(Address) -> Option<(&'a Cfi, Bias)>,
) -> Vec<Address> {
    let Snapshot { pc, stack_pointer, frame_pointer, link, stack } = snapshot;
    let Some((cfi, _)) = object_at(pc) else { return Vec::new() };
    let registers = cfi.registers();
    let mut machine =
        Machine { memory: vec![(stack_pointer, stack.to_vec())], ..Machine::default() };
    machine.registers.insert(registers.stack_pointer, stack_pointer);
    machine.registers.insert(registers.frame_pointer, frame_pointer);
    machine.registers.extend(registers.link.map(|register| (register, link)));
    let mut code = pc;
    let step = || {
        let (cfi, bias) = object_at(code)?;
        let caller = cfi.step_to_caller(&mut machine, code, bias)?;
        code = caller.code;
        Some(caller.return_address)
    };
    std::iter::from_fn(step).take(MAX_FRAMES).collect()
}

/// Where a frame returns to.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    /// The instruction that will run next.
    pub return_address: Address,
    /// An address in the instruction that it is at: the call, unless a signal interrupted it.
    pub code: Address,
}

impl Cfi {
    /// Given the registers and the stack of the frame at `code`, leaves in `machine` those of its
    /// caller's registers that can be known.
    pub fn step_to_caller(
        &self,
        machine: &mut Machine,
        code: Address,
        bias: Bias,
    ) -> Option<Caller> {
        let frame = self.frame(bias.to_file(code))?;
        let registers = self.registers();
        machine.bias = bias;
        let stack_pointer = *machine.registers.get(&registers.stack_pointer)?;
        let return_address = Address(machine.evaluate(frame.return_address.as_ref()?)?);
        let frame_address = machine.evaluate(&frame.address)?;
        let has_descended =
            frame_address < stack_pointer.wrapping_add_signed(registers.pushed_by_call);
        // A handler may run on a stack of its own.
        if return_address.0 == 0 || has_descended && !frame.is_signal {
            return None;
        }
        let restored = |register: &Reg| {
            let value = match frame.callers(*register)? {
                // An epilogue's rules still name the slot after the register has been popped from it.
                Expr::Load(slot, _)
                    if machine.evaluate(slot).is_some_and(|at| at < stack_pointer) =>
                {
                    *machine.registers.get(register)?
                }
                saved => machine.evaluate(saved)?,
            };
            Some((*register, value))
        };
        machine.registers = registers.callee_saved.iter().filter_map(restored).collect();
        machine.registers.insert(registers.stack_pointer, frame_address);
        // A call can be the last instruction of its function, so look inside the call.
        Some(Caller { return_address, code: return_address - u64::from(!frame.is_signal) })
    }
}

/// A record of `plan`, with return addresses in place of each copy of the stack. `None` if the
/// record is malformed.
pub fn unwind_record<'a>(
    record: Record<'_>,
    plan: &Plan,
    mut object_at: impl FnMut(u64) -> Option<(&'a Cfi, u64)>,
) -> Option<Vec<u64>> {
    let mut words = record.words()[..HEADER_WORDS].to_vec();
    let mut payload = record.payload();
    for read in &plan.reads {
        let (reading, rest) = Reading::split(read, payload)?;
        if reading.status == Status::RawStack {
            let (pc, bytes) = reading.bytes.split_first_chunk()?;
            let (frame_pointer, mut stack) = bytes.split_first_chunk()?;
            let mut link = &[0; 8];
            if Registers::of(Architecture::HOST).link.is_some() {
                (link, stack) = stack.split_first_chunk()?;
            }
            let snapshot = Snapshot {
                pc: Address(u64::from_le_bytes(*pc)),
                stack_pointer: reading.address?,
                frame_pointer: u64::from_le_bytes(*frame_pointer),
                link: u64::from_le_bytes(*link),
                stack,
            };
            let frames =
                unwind(snapshot, |at| object_at(at.0).map(|(cfi, bias)| (cfi, Bias(bias))));
            let bytes: Vec<u8> = frames.iter().flat_map(|frame| frame.0.to_le_bytes()).collect();
            record::push_memory(&mut words, snapshot.stack_pointer, Status::Whole, &bytes);
        } else {
            words.extend(&payload[..payload.len() - rest.len()]);
        }
        payload = rest;
    }
    words[0] = record::header(record.site(), words.len(), record.context());
    Some(words)
}
