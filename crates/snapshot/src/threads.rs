//! What is copied of each thread while the process is stopped.

use std::io;

use callscope_arch::Registers;
use callscope_keeper::Frozen;
use callscope_model::interpret::Machine;
use callscope_model::{Address, Architecture};
use callscope_sys::memory::Memory;
use callscope_sys::procfs::{self, Mapping, Status};
use callscope_sys::ptrace;

/// The most of a stack that is copied.
const STACK_BYTES: u64 = 1 << 20;
/// A leaf function may keep its variables this far below the stack pointer.
const RED_ZONE: u64 = 128;

pub struct Stopped {
    pub tid: u32,
    /// The id by which its own process knows it, which differs in a pid namespace.
    pub own_tid: u32,
    pub comm: String,
    /// `None` if not even that is known.
    pub pc: Option<Address>,
    /// Its registers, its stack, and whatever else has been copied for it.
    pub machine: Machine,
    pub futex: Option<Futex>,
}

/// The futex call that a thread is in.
pub struct Futex {
    pub address: Address,
    pub operation: i32,
    /// The futex, and the three 32-bit words after it.
    pub words: [u32; 4],
}

/// A system call's number, and its first two arguments.
type Syscall = (i64, u64, u64);

/// Copies every thread, and the list of mappings.
pub fn copy(
    pid: u32,
    frozen: &Frozen,
    memory: &Memory,
) -> io::Result<(Vec<Stopped>, Vec<Mapping>)> {
    let live = *frozen.keys().next().ok_or_else(|| io::Error::other("it has just exited"))?;
    let mappings = procfs::mappings(live)?;
    let stack_pointer = Registers::of(Architecture::HOST).stack_pointer;
    let mut threads = Vec::new();
    for (tid, registers) in frozen {
        let mut stopped = Stopped::named(*tid);
        let syscall = match registers {
            Some(registers) if !registers.is_64_bit() => {
                return Err(io::Error::other("it is not a 64-bit program"));
            }
            Some(registers) => stopped.take_registers(registers),
            None => stopped.ask_kernel(pid),
        };
        stopped.futex = syscall.and_then(|syscall| futex_of(syscall, memory));
        if let Some(sp) = stopped.machine.registers.get(&stack_pointer) {
            stopped.machine.memory.extend(stack_at(*sp, &mappings, memory));
        }
        threads.push(stopped);
    }
    Ok((threads, mappings))
}

impl Stopped {
    fn named(tid: u32) -> Stopped {
        let status = Status::of(tid).ok();
        let innermost_id =
            |status: &Status| status.field("NSpid").split_whitespace().last()?.parse().ok();
        Stopped {
            tid,
            own_tid: status.as_ref().and_then(innermost_id).unwrap_or(tid),
            comm: procfs::comm(tid).unwrap_or_default(),
            pc: None,
            machine: Machine::default(),
            futex: None,
        }
    }

    fn take_registers(&mut self, registers: &ptrace::Registers) -> Option<Syscall> {
        self.pc = Some(registers.pc());
        self.machine.registers.extend(registers.general());
        let number = registers.syscall_number()?;
        // The call has no result yet, so this holds nothing of the program's but an argument.
        let Registers { results, syscall_arguments, .. } = Registers::of(Architecture::HOST);
        if !syscall_arguments.contains(&results[0]) {
            self.machine.registers.remove(&results[0]);
        }
        Some((number, registers.first_syscall_argument(), registers.second_syscall_argument()))
    }

    /// For a thread that cannot be stopped, the kernel gives the call that it is in, with its six
    /// arguments, and then its stack pointer and its next instruction.
    fn ask_kernel(&mut self, pid: u32) -> Option<Syscall> {
        let text =
            std::fs::read_to_string(format!("/proc/{pid}/task/{}/syscall", self.tid)).ok()?;
        let (number, rest) = text.split_once(' ')?;
        let parse = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        let words: Vec<u64> = rest.split_whitespace().map(parse).collect::<Option<_>>()?;
        let [arguments @ .., sp, pc] = &words[..] else { return None };
        let registers = Registers::of(Architecture::HOST);
        self.pc = Some(Address(*pc));
        self.machine.registers.insert(registers.stack_pointer, *sp);
        for (register, value) in registers.syscall_arguments.iter().zip(arguments) {
            self.machine.registers.insert(*register, *value);
        }
        Some((number.parse().ok()?, *arguments.first()?, *arguments.get(1)?))
    }
}

fn futex_of((number, address, operation): Syscall, memory: &Memory) -> Option<Futex> {
    if number != libc::SYS_futex {
        return None;
    }
    let mut bytes = [[0; 4]; 4];
    memory.read(Address(address), bytes.as_flattened_mut()).ok()?;
    let words = bytes.map(u32::from_le_bytes);
    Some(Futex { address: Address(address), operation: operation as i32, words })
}

/// Where the copy starts, and its bytes.
fn stack_at(sp: u64, mappings: &[Mapping], memory: &Memory) -> Option<(u64, Vec<u8>)> {
    let range = &mappings.iter().find(|mapping| mapping.range.contains(&sp))?.range;
    let start = sp.saturating_sub(RED_ZONE).max(range.start);
    let mut bytes = vec![0; (range.end - start).min(STACK_BYTES) as usize];
    let length = memory.read_some(Address(start), &mut bytes);
    bytes.truncate(length);
    Some((start, bytes))
}
