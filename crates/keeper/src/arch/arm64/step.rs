//! Joins the runner of instructions to a real thread.

use std::io;

use callscope_arm64::step::{Cpu, Process};
use callscope_contract::{Owner, Step};
use callscope_model::Address;
use callscope_sys::arch::{strip, ticks};
use callscope_sys::ptrace::{Registers, Tracee};

use super::pointer::thread_pointer;
use super::{VECTOR_BYTES, VECTORS};
use crate::arch::{SteppedMemory, padded_name};

pub const MAX_INSTRUCTION: usize = 4;

/// Every instruction is emulated, which needs nothing to be set up.
pub struct Stepper;

pub fn new_stepper() -> io::Result<Stepper> {
    Ok(Stepper)
}

/// The registers of a thread that is being stepped. No instruction that is run changes the flags.
pub struct Stepped {
    cpu: Cpu,
    tracee: Tracee,
    /// As the thread was found.
    found: Registers,
}

impl Stepped {
    pub fn new(tracee: Tracee, found: Registers) -> io::Result<Stepped> {
        let cpu = Cpu {
            general: found.general,
            pc: found.pc(),
            flags: found.state & 0xf000_0000,
            thread_pointer: thread_pointer(tracee.0)?,
            has_reservation: false,
        };
        Ok(Stepped { cpu, tracee, found })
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
        _: &mut Stepper,
        memory: &mut impl SteppedMemory,
        code: &[u8],
        owner: Owner,
    ) -> Step {
        self.cpu.step(&mut Access { tracee: self.tracee, found: &self.found, memory }, code, owner)
    }

    /// Gives the real thread the state reached so far, and returns its registers.
    pub fn commit(&mut self) -> io::Result<Registers> {
        commit(self.tracee, self.found, &self.cpu)
    }
}

fn commit(tracee: Tracee, mut registers: Registers, cpu: &Cpu) -> io::Result<Registers> {
    registers.general = cpu.general;
    registers.set_pc(cpu.pc);
    tracee.set_registers(&registers)?;
    Ok(registers)
}

/// If ptrace fails here, the instruction is refused, and the next commit gives the error.
struct Access<'a, M> {
    tracee: Tracee,
    found: &'a Registers,
    memory: &'a mut M,
}

impl<M: SteppedMemory> Process for Access<'_, M> {
    fn read(&mut self, address: Address, bytes: &mut [u8]) -> bool {
        self.memory.read(address, bytes)
    }

    fn write(&mut self, before: &Cpu, address: Address, bytes: &[u8]) -> bool {
        let is_ready = !self.memory.needs_commit(address, bytes.len())
            || commit(self.tracee, *self.found, before).is_ok();
        is_ready && self.memory.write(address, bytes)
    }

    fn vector(&mut self, number: u8) -> Option<[u8; 16]> {
        let mut bytes = [0; VECTOR_BYTES];
        self.tracee.read_set(VECTORS, &mut bytes).ok()?;
        bytes.as_chunks().0.get(usize::from(number)).copied()
    }

    fn thread_name(&mut self) -> Option<[u8; 16]> {
        padded_name(self.tracee.0)
    }

    fn ticks(&mut self) -> u64 {
        ticks().0
    }

    fn strip(&mut self, address: u64) -> u64 {
        strip(address)
    }
}

/// There are no tables to build ahead of their use.
pub fn prepare() {}
