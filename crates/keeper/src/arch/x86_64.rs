//! x86-64: the way to a block, interrupted and injected system calls, signal frames, and stepping.

use std::io;

use callscope_contract::{Owner, Step};
use callscope_model::Address;
use callscope_sys::arch::VECTOR_REGISTER_SET;
use callscope_sys::memory::Memory;
use callscope_sys::ptrace::{Registers, Tracee};
use callscope_sys::signals::Signals;
pub use callscope_x86::prepare;
use callscope_x86::step::{Cpu, Process, VectorState};
pub use callscope_x86::step::{MAX_INSTRUCTION, Stepper};

use super::{RESTARTABLE, SteppedMemory, padded_name};
use crate::error::Result;
use crate::task::Task;

/// Where [`block_pointer`] is, for messages.
pub const BLOCK_POINTER: &str = "the GS register";

/// What a stopped thread's stubs take for the address of its block.
pub fn block_pointer(tid: u32, _: &Memory) -> io::Result<Address> {
    Ok(Address(Tracee(tid).registers()?.0.gs_base))
}

/// Sets [`block_pointer`].
pub fn set_block_pointer(tid: u32, _: &Memory, block: Address) -> io::Result<()> {
    let mut registers = Tracee(tid).registers()?;
    registers.0.gs_base = block.0;
    Tracee(tid).set_registers(&registers)
}

/// Whether two threads of one address space have one [`block_pointer`] between them.
pub fn share_block_pointer(_: u32, _: u32, _: &Memory) -> io::Result<bool> {
    Ok(false)
}

/// The kernel cannot stop a blocked thread without waking it. This has its call made again.
#[derive(Clone, Copy)]
pub struct WakeUps;

impl WakeUps {
    /// For a thread that has been traced from its start.
    pub const NONE: WakeUps = WakeUps;
    /// For a thread that was running before it was traced.
    pub const UNKNOWN: WakeUps = WakeUps;

    /// Call just before asking the thread to stop.
    pub fn before_stop(&mut self, _tid: u32) {}

    /// The thread has stopped as it was asked to, or with a signal unless that is 0.
    pub fn hide(&mut self, tid: u32, mut registers: Registers, _signal: i32) -> io::Result<()> {
        /// `ERESTARTNOHAND`: restart the call if no handler runs, else fail it with `EINTR`.
        const RESTART_UNLESS_HANDLED: i64 = -514;
        let is_restartable =
            |number| number == libc::SYS_epoll_wait || RESTARTABLE.contains(&number);
        if registers.syscall_number().is_some_and(is_restartable)
            && registers.syscall_result() == -i64::from(libc::EINTR)
        {
            registers.set_syscall_result(RESTART_UNLESS_HANDLED);
            Tracee(tid).set_registers(&registers)?;
        }
        Ok(())
    }
}

/// What an injected call would change, beyond the general registers: nothing.
pub struct Perishables;

impl Perishables {
    /// Call before reading the registers that the task is to get back.
    pub fn save(_: &mut Task, _: &Signals) -> Result<Perishables> {
        Ok(Perishables)
    }

    pub fn restore(self, _: Tracee) -> io::Result<()> {
        Ok(())
    }
}

/// The bytes below the stack pointer that a function may use.
const RED_ZONE: u64 = 128;
/// Below the red zone: the signal mask, and the name for a new memfd.
const DATA_BYTES: u64 = 24;
const SYSCALL_BYTES: u64 = 2;

/// Makes a system call, and then restores the signal mask and the registers from a [`CallFrame`].
#[rustfmt::skip]
pub const CALL_CODE: [u8; 26] = [
    0x0f, 0x05,                                     // syscall
    0x58, 0x5f, 0x5e, 0x5a, 0x41, 0x5a,             // pop rax, rdi, rsi, rdx, r10
    0x0f, 0x05,                                     // syscall: rt_sigprocmask
    0x58, 0x5f, 0x5e, 0x5a, 0x41, 0x5a,             // pop rax, rdi, rsi, rdx, r10
    0x41, 0x58, 0x41, 0x59, 0x59, 0x41, 0x5b,       // pop r8, r9, rcx, r11
    0xc2, (RED_ZONE + DATA_BYTES) as u8, 0x00,      // ret
];

/// What [`CALL_CODE`] needs on a task's stack.
pub struct CallFrame {
    saved: Registers,
    top: Address,
}

impl CallFrame {
    /// Writes the frame that leads back to these registers and this signal mask.
    pub fn write(memory: &Memory, _: Tracee, saved: Registers, mask: u64) -> io::Result<CallFrame> {
        let (rip, rax) = resumption(&saved);
        let data = saved.sp() - (RED_ZONE + DATA_BYTES);
        let r = &saved.0;
        let unmask = [libc::SYS_rt_sigprocmask as u64, libc::SIG_SETMASK as u64, data.0, 0, 8];
        let restore = [rax, r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9, r.rcx, r.r11, rip];
        let mut bytes = Vec::new();
        for word in unmask.iter().chain(&restore).chain([&mask]) {
            bytes.extend(word.to_le_bytes());
        }
        bytes.extend(b"callscope\0\0\0\0\0\0\0");
        let top = saved.sp() - (RED_ZONE + bytes.len() as u64);
        memory.write(top, &bytes)?;
        Ok(CallFrame { saved, top })
    }

    /// The program keeps nothing so far below its stack pointer, so nothing is put back.
    pub fn remove(self, _: &Memory) -> io::Result<()> {
        Ok(())
    }

    /// The address of the text "callscope".
    pub fn name(&self) -> Address {
        self.saved.sp() - (RED_ZONE + DATA_BYTES) + 8
    }

    /// The registers with which the task makes a call, if [`CALL_CODE`] is at `code`.
    pub fn registers(&self, code: Address, number: i64, arguments: &[u64]) -> Registers {
        let mut r = self.saved.0;
        r.rip = code.0;
        r.rsp = self.top.0;
        r.rax = number as u64;
        r.orig_rax = u64::MAX;
        let places = [&mut r.rdi, &mut r.rsi, &mut r.rdx, &mut r.r10, &mut r.r8, &mut r.r9];
        for (place, argument) in places.into_iter().zip(arguments) {
            *place = *argument;
        }
        Registers(r)
    }
}

/// The `rip` and `rax` with which the kernel would resume a task, restarting its call if need be.
fn resumption(saved: &Registers) -> (u64, u64) {
    const RESTART_BLOCK: i64 = -516;
    let again = saved.pc().0.wrapping_sub(SYSCALL_BYTES);
    match (saved.syscall_number(), saved.syscall_result()) {
        (Some(_), RESTART_BLOCK) => (again, libc::SYS_restart_syscall as u64),
        // ERESTARTNOHAND, ERESTARTNOINTR and ERESTARTSYS.
        (Some(number), -514..=-512) => (again, number as u64),
        (_, result) => (saved.pc().0, result as u64),
    }
}

/// The flags of the call that a task is making to start another. `None` if they cannot be read.
pub fn clone_flags(registers: &Registers, memory: &Memory) -> Option<u64> {
    let argument = registers.first_syscall_argument();
    match registers.syscall_number()? {
        libc::SYS_clone => Some(argument),
        libc::SYS_clone3 => memory.word(Address(argument)).ok(),
        libc::SYS_vfork => Some((libc::CLONE_VM | libc::CLONE_VFORK) as u64),
        libc::SYS_fork => Some(0),
        _ => None,
    }
}

/// The program counters in what look like signal frames, in an aligned piece of a stack.
pub fn interrupted_addresses(stack: &[u8]) -> impl Iterator<Item = Address> {
    /// The saved code and stack segments, which come two words after the saved `rip`.
    const SEGMENTS: u64 = 0x002b_0000_0000_0033;
    let frames = stack.as_chunks().0.windows(3).filter(|words| words[2] == SEGMENTS.to_le_bytes());
    frames.map(|words| Address(u64::from_le_bytes(words[0])))
}

/// Fails where a process may not generate code.
#[allow(unsafe_code)]
pub fn new_stepper() -> io::Result<Stepper> {
    // SAFETY: the keeper takes its signals from a descriptor. The runtime's handler for a stack
    // overflow runs on a stack of its own.
    unsafe { Stepper::new() }
}

/// The registers of a thread that is being stepped.
pub struct Stepped {
    cpu: Cpu,
    real: Real,
}

/// The thread itself, which lags behind.
struct Real {
    tracee: Tracee,
    registers: Registers,
    /// Fetched on first use.
    vectors: Option<Box<VectorState>>,
    have_vectors_changed: bool,
}

impl Stepped {
    pub fn new(tracee: Tracee, mut registers: Registers) -> io::Result<Stepped> {
        // If a stub's system call was interrupted, the stub itself decides whether to repeat it.
        registers.0.orig_rax = u64::MAX;
        let cpu = Cpu {
            general: in_machine_order(&mut registers).map(|field| *field),
            flags: registers.0.eflags,
            pc: registers.pc(),
            fs_base: registers.0.fs_base,
            gs_base: registers.0.gs_base,
        };
        let real = Real { tracee, registers, vectors: None, have_vectors_changed: false };
        Ok(Stepped { cpu, real })
    }

    pub fn pc(&self) -> Address {
        self.cpu.pc
    }

    pub fn set_pc(&mut self, pc: Address) {
        self.cpu.pc = pc;
    }

    /// Runs the instruction at the start of `code`.
    pub fn step(
        &mut self,
        stepper: &mut Stepper,
        memory: &mut impl SteppedMemory,
        code: &[u8],
        owner: Owner,
    ) -> Step {
        stepper.step(&mut self.cpu, &mut Access { real: &mut self.real, memory }, code, owner)
    }

    /// Gives the real thread the state reached so far, and returns its registers.
    pub fn commit(&mut self) -> io::Result<Registers> {
        self.real.commit(&self.cpu)
    }
}

impl Real {
    fn commit(&mut self, cpu: &Cpu) -> io::Result<Registers> {
        if std::mem::take(&mut self.have_vectors_changed)
            && let Some(vectors) = &mut self.vectors
        {
            self.tracee.write_set(VECTOR_REGISTER_SET, vectors.bytes())?;
        }
        for (field, value) in in_machine_order(&mut self.registers).into_iter().zip(cpu.general) {
            *field = value;
        }
        self.registers.0.eflags = cpu.flags;
        self.registers.set_pc(cpu.pc);
        self.tracee.set_registers(&self.registers)?;
        Ok(self.registers)
    }
}

#[rustfmt::skip]
fn in_machine_order(Registers(r): &mut Registers) -> [&mut u64; 16] {
    [
        &mut r.rax, &mut r.rcx, &mut r.rdx, &mut r.rbx, &mut r.rsp, &mut r.rbp, &mut r.rsi, &mut r.rdi,
        &mut r.r8, &mut r.r9, &mut r.r10, &mut r.r11, &mut r.r12, &mut r.r13, &mut r.r14, &mut r.r15,
    ]
}

/// If ptrace fails here, the instruction is refused, and the next commit gives the error.
struct Access<'a, M> {
    real: &'a mut Real,
    memory: &'a mut M,
}

impl<M: SteppedMemory> Process for Access<'_, M> {
    fn read(&mut self, address: Address, bytes: &mut [u8]) -> bool {
        self.memory.read(address, bytes)
    }

    fn write(&mut self, before: &Cpu, address: Address, bytes: &[u8]) -> bool {
        if self.memory.needs_commit(address, bytes.len()) && self.real.commit(before).is_err() {
            return false;
        }
        self.memory.write(address, bytes)
    }

    fn vectors(&mut self, changing: bool) -> Option<&mut VectorState> {
        let real = &mut *self.real;
        if real.vectors.is_none() {
            real.vectors =
                VectorState::fetch(|bytes| real.tracee.read_set(VECTOR_REGISTER_SET, bytes)).ok();
        }
        real.have_vectors_changed |= changing;
        real.vectors.as_deref_mut()
    }

    fn thread_name(&mut self) -> Option<[u8; 16]> {
        padded_name(self.real.tracee.0)
    }
}
