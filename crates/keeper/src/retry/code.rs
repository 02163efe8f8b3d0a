//! The instructions that are added: a gate for each check, and one body that makes a call again.

use std::io;
use std::ops::Range;

use callscope_sys::memory::Memory;
use callscope_sys::procfs::BlockedCall;
use callscope_sys::ptrace::{Registers, register_fields};
use iced_x86::code_asm::*;
use iced_x86::{BlockEncoderOptions, IcedError, Register};

use super::path::Check;
use crate::RED_ZONE;

const JMP: u8 = 0xe9;
const JMP_BYTES: u64 = 5;
/// What the body keeps on the stack, below the red zone, in order of address.
const SAVED: [AsmRegister64; 16] =
    [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15];
const FRAME_BYTES: u64 = RED_ZONE + 8 * SAVED.len() as u64;
/// The results with which the kernel has a call restarted.
const RESTARTS: Range<i64> = -516..-511;

/// Sends one thread, known by its stack pointer, to the body, and the others on their way.
///
/// A check can become a jump to it while threads run through. Its operand changes to another that
/// tells errors as well, and then one byte turns the two into an opcode and an offset.
pub struct Gate {
    pub site: u64,
    pub check: Vec<u8>,
    pub start: u64,
}

impl Gate {
    pub const BYTES: u64 = 43;
    const ONWARD: u64 = 9;
    const TO_BODY: u64 = 21;
    const STACK_POINTER: u64 = 35;

    /// A gate at `start`, if the check can be made to jump there.
    pub fn at(start: u64, check: &Check) -> Option<Gate> {
        let gate = Gate { site: check.site, check: check.bytes.clone(), start };
        let distance = i32::try_from(start.wrapping_sub(gate.jump_at() + JMP_BYTES) as i64).ok()?;
        let [low, .., high] = distance.to_le_bytes();
        // The low byte is not the operand's, so cannot change. The high one keeps it below errors.
        (low == gate.replaced()[1] && high != 0xff).then_some(gate)
    }

    pub fn range(&self) -> Range<u64> {
        self.start..self.start + Gate::BYTES
    }

    pub fn bytes(&self, body: u64) -> Vec<u8> {
        let onward = self.start + Gate::ONWARD + self.check.len() as u64;
        let mut bytes = [
            &[0x48, 0x3b, 0x25, Gate::STACK_POINTER as u8 - 7, 0, 0, 0][..], // cmp rsp, [...]
            &[0x74, (Gate::TO_BODY - Gate::ONWARD) as u8],                   // je
            &self.check,
            &jump(onward, self.site + self.check.len() as u64),
        ]
        .concat();
        bytes.resize(Gate::TO_BODY as usize, 0xcc);
        bytes.extend(far_jump(body));
        bytes
    }

    /// The writes that lead the check here, in order.
    pub fn switch_in(&self) -> [(u64, Vec<u8>); 3] {
        let jump = jump(self.jump_at(), self.start);
        [4..5, 2..4, 0..1].map(|part| (self.jump_at() + part.start as u64, jump[part].to_vec()))
    }

    pub fn switch_out(&self) -> [(u64, Vec<u8>); 3] {
        [0..1, 2..4, 4..5]
            .map(|part| (self.jump_at() + part.start as u64, self.replaced()[part].to_vec()))
    }

    /// The address of the stack pointer that is let through to the body.
    pub fn key(&self) -> u64 {
        self.start + Gate::STACK_POINTER
    }

    /// The check's last six bytes: one for the opcode, one that stays, and the operand.
    fn replaced(&self) -> &[u8] {
        &self.check[self.check.len() - 6..]
    }

    fn jump_at(&self) -> u64 {
        self.site + self.check.len() as u64 - 6
    }
}

/// Takes the ticket, makes the call again if it has failed with `EINTR`, and returns to the gate.
pub struct Body {
    pub bytes: Vec<u8>,
    site: u64,
    stack_pointer: u64,
    holders: Vec<Register>,
    /// Where all registers have been saved.
    saved: u64,
    /// Where the second result is in `rax`, and not yet among them.
    called: Range<u64>,
}

impl Body {
    pub const BYTES: u64 = 256;

    pub fn new(
        start: u64,
        ticket: u64,
        call: &BlockedCall,
        check: &Check,
        gate: &Gate,
    ) -> Option<Body> {
        let (mut bytes, [saved, called, done]) = assemble(start, ticket, call, check).ok()?;
        bytes.extend(far_jump(gate.start + Gate::ONWARD));
        (bytes.len() as u64 <= Body::BYTES).then(|| Body {
            bytes,
            site: check.site,
            stack_pointer: check.stack_pointer,
            holders: check.holders.clone(),
            saved,
            called: called..done,
        })
    }

    /// Puts a thread that is stopped in the body back at the check.
    pub fn leave(&self, registers: &mut Registers, memory: &Memory) -> io::Result<()> {
        let (pc, result) = (registers.rip, registers.rax);
        let mut fields = register_fields(registers);
        if pc >= self.saved {
            let frame = (self.stack_pointer - FRAME_BYTES..).step_by(8);
            for (field, slot) in fields.iter_mut().zip(frame).take(SAVED.len()) {
                **field = memory.word(slot)?;
            }
        }
        if self.called.contains(&pc) && !RESTARTS.contains(&(result as i64)) {
            for holder in &self.holders {
                *fields[holder.number()] = result & (u64::MAX >> (64 - 8 * holder.size()));
            }
        }
        (registers.rip, registers.rsp, registers.orig_rax) =
            (self.site, self.stack_pointer, u64::MAX);
        Ok(())
    }
}

/// The body less its last jump, and the addresses of its three stages.
fn assemble(
    start: u64,
    ticket: u64,
    call: &BlockedCall,
    check: &Check,
) -> Result<(Vec<u8>, [u64; 3]), IcedError> {
    let slot = |register: Register| qword_ptr(rsp + 8 * register.number());
    let mut a = CodeAssembler::new(64)?;
    let [mut saved, mut called, mut done] = [(); 3].map(|()| a.create_label());
    a.lea(rsp, rsp - RED_ZONE)?;
    SAVED.iter().rev().try_for_each(|register| a.push(*register))?;
    a.set_label(&mut saved)?;
    a.mov(rax, ticket)?;
    a.xor(ecx, ecx)?;
    a.xchg(qword_ptr(rax), rcx)?;
    a.test(ecx, ecx)?;
    a.je(done)?;
    a.cmp(slot(check.compared), -libc::EINTR)?;
    a.jne(done)?;
    for (register, argument) in [rdi, rsi, rdx, r10, r8, r9].into_iter().zip(call.arguments) {
        a.mov(register, argument)?;
    }
    a.mov(eax, call.number as u32)?;
    a.syscall()?;
    a.set_label(&mut called)?;
    a.mov(ecx, eax)?;
    for holder in &check.holders {
        a.mov(slot(*holder), if holder.is_gpr64() { rax } else { rcx })?;
    }
    a.set_label(&mut done)?;
    for register in SAVED {
        if register == rsp { a.add(rsp, 8)? } else { a.pop(register)? }
    }
    a.lea(rsp, rsp + RED_ZONE)?;
    let code = a.assemble_options(start, BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS)?;
    let stages = [code.label_ip(&saved)?, code.label_ip(&called)?, code.label_ip(&done)?];
    Ok((code.inner.code_buffer, stages))
}

fn jump(from: u64, to: u64) -> [u8; JMP_BYTES as usize] {
    let [a, b, c, d] = (to.wrapping_sub(from + JMP_BYTES) as u32).to_le_bytes();
    [JMP, a, b, c, d]
}

fn far_jump(to: u64) -> Vec<u8> {
    [&[0xff, 0x25, 0, 0, 0, 0][..], &to.to_le_bytes()].concat()
}
