//! Turns a copy of a thread's stack into return addresses.

use callscope_arch::x86_64;
use callscope_model::interpret::Machine;
use callscope_model::record::{self, HEADER_WORDS, Reading, Status};
use callscope_model::{Address, Bias, Expr, Plan, Record};

use crate::Cfi;

const MAX_FRAMES: usize = 256;

/// A thread about to run the instruction at `pc`, and its stack from `rsp` up.
#[derive(Clone, Copy, Debug)]
pub struct Snapshot<'a> {
    pub pc: u64,
    pub rsp: u64,
    pub rbp: u64,
    pub stack: &'a [u8],
}

/// The return addresses on a stack, innermost first. `object_at` gives the tables and the load
/// bias of the object at a run-time address.
///
/// The list ends where the copy does, or at code without unwind tables: nothing is guessed.
pub fn unwind<'a>(
    snapshot: Snapshot,
    mut object_at: impl FnMut(u64) -> Option<(&'a Cfi, u64)>,
) -> Vec<u64> {
    let mut machine =
        Machine { memory: vec![(snapshot.rsp, snapshot.stack.to_vec())], ..Machine::default() };
    let (mut pc, mut rsp, mut rbp) = (snapshot.pc, snapshot.rsp, Some(snapshot.rbp));
    let step = || {
        let (cfi, bias) = object_at(pc)?;
        let frame = cfi.frame(Bias(bias).to_file(Address(pc)))?;
        machine.bias = Bias(bias);
        machine.registers.insert(x86_64::RSP, rsp);
        machine.registers.insert(x86_64::RBP, rbp.unwrap_or(0));
        let has_rbp = rbp.is_some();
        let is_unknown = |expr: &Expr| match expr {
            Expr::Reg(register) => {
                *register != x86_64::RSP && (*register != x86_64::RBP || !has_rbp)
            }
            _ => false,
        };
        let evaluate = |expr: &Expr| machine.evaluate(expr).filter(|_| !expr.contains(&is_unknown));
        let return_address = evaluate(frame.return_address.as_ref()?).filter(|at| *at != 0)?;
        let frame_address = evaluate(&frame.address).filter(|address| *address > rsp)?;
        rbp = frame.callers(x86_64::RBP).and_then(|saved| match saved {
            // An epilogue's rules still name the slot after the register has been popped from it.
            Expr::Load(slot, _) if evaluate(slot).is_some_and(|slot| slot < rsp) => rbp,
            _ => evaluate(saved),
        });
        rsp = frame_address;
        // A call can be the last instruction of its function, so look inside the call.
        pc = return_address - u64::from(!frame.is_signal);
        Some(return_address)
    };
    std::iter::from_fn(step).take(MAX_FRAMES).collect()
}

/// A record of `plan`, with return addresses in place of each copy of the stack. `None` if the
/// record is malformed.
pub fn unwind_record<'a>(
    record: Record<'_>,
    plan: &Plan,
    mut object_at: impl FnMut(u64) -> Option<(&'a Cfi, u64)>,
) -> Option<Vec<u64>> {
    let (mut words, mut payload) = (record.words()[..HEADER_WORDS].to_vec(), record.payload());
    for read in &plan.reads {
        let (reading, rest) = Reading::split(read, payload)?;
        if reading.status == Status::RawStack {
            let (pc, bytes) = reading.bytes.split_first_chunk()?;
            let (rbp, stack) = bytes.split_first_chunk()?;
            let (pc, rsp, rbp) =
                (u64::from_le_bytes(*pc), reading.address?, u64::from_le_bytes(*rbp));
            let frames = unwind(Snapshot { pc, rsp, rbp, stack }, &mut object_at);
            let bytes: Vec<u8> = frames.into_iter().flat_map(u64::to_le_bytes).collect();
            record::push_memory(&mut words, rsp, Status::Whole, &bytes);
        } else {
            words.extend(&payload[..payload.len() - rest.len()]);
        }
        payload = rest;
    }
    words[0] = record::header(record.site(), words.len(), record.context());
    Some(words)
}
