//! Single instructions, with results worked out from the processor's manual.
#![allow(unsafe_code)]

use iced_x86::IcedError;
use iced_x86::code_asm::*;

use super::cpu::{RAX, RBP, RCX, RDI, RSI, RSP};
use super::*;

const CODE: Address = Address(0x40_0000);
/// The only memory that there is. The stack pointer starts in its middle.
const MEMORY: u64 = 0x7000;
const STACK: u64 = MEMORY + 0x80;
const CARRY: u64 = 1;
const OVERFLOW: u64 = 1 << 11;
const INTERRUPTS: u64 = 1 << 9;
const MXCSR: usize = 24;
const XMM0: usize = 160;

const STUB: Owner = Owner::Stub { on_fault: None };
const PROGRAM: Owner = Owner::Program { is_optional: false };

struct Thread {
    cpu: Cpu,
    rest: Rest,
}

struct Rest {
    memory: [u8; 0x100],
    vectors: Box<VectorState>,
}

impl Rest {
    fn at(&mut self, address: Address, length: usize) -> Option<&mut [u8]> {
        self.memory.get_mut(address.beyond(Address(MEMORY))? as usize..)?.get_mut(..length)
    }
}

impl Process for Rest {
    fn read(&mut self, address: Address, bytes: &mut [u8]) -> bool {
        self.at(address, bytes.len()).map(|memory| bytes.copy_from_slice(memory)).is_some()
    }

    fn write(&mut self, _: &Cpu, address: Address, bytes: &[u8]) -> bool {
        self.at(address, bytes.len()).map(|memory| memory.copy_from_slice(bytes)).is_some()
    }

    fn vectors(&mut self, _: bool) -> Option<&mut VectorState> {
        Some(&mut self.vectors)
    }

    fn thread_name(&mut self) -> Option<[u8; 16]> {
        Some(*b"worker\0\0\0\0\0\0\0\0\0\0")
    }
}

type Assemble = fn(&mut CodeAssembler) -> Result<(), IcedError>;

impl Thread {
    fn new(registers: &[(usize, u64)]) -> Thread {
        let mut cpu = Cpu { pc: CODE, flags: INTERRUPTS, gs_base: MEMORY, ..Cpu::default() };
        cpu.general[RSP] = STACK;
        for (register, value) in registers {
            cpu.general[*register] = *value;
        }
        let at_reset = |bytes: &mut [u8]| {
            const COMPONENTS_IN_USE: usize = 512;
            bytes[..2].copy_from_slice(&0x37fu16.to_le_bytes());
            bytes[MXCSR..MXCSR + 2].copy_from_slice(&0x1f80u16.to_le_bytes());
            bytes[COMPONENTS_IN_USE] = 0b11;
            Ok::<_, ()>(bytes.len())
        };
        let vectors = VectorState::fetch(at_reset).unwrap();
        Thread { cpu, rest: Rest { memory: [0; 0x100], vectors } }
    }

    fn step(&mut self, owner: Owner, assemble: Assemble) -> Step {
        let mut code = CodeAssembler::new(64).unwrap();
        assemble(&mut code).unwrap();
        let code = code.assemble(self.cpu.pc.0).unwrap();
        // SAFETY: nothing sends this process a signal.
        let mut stepper = unsafe { Stepper::new() }.unwrap();
        stepper.step(&mut self.cpu, &mut self.rest, &code, owner)
    }

    fn run(&mut self, assemble: Assemble) {
        assert_eq!(self.step(PROGRAM, assemble), Step::Done);
    }

    fn word(&mut self, address: u64) -> u64 {
        u64::from_le_bytes(self.rest.at(Address(address), 8).unwrap().try_into().unwrap())
    }
}

#[test]
fn arithmetic_sets_the_arithmetic_flags_and_keeps_the_others() {
    let mut thread = Thread::new(&[(RAX, 1 << 63), (RCX, 1 << 63)]);
    thread.run(|code| code.add(rax, rcx));
    assert_eq!(thread.cpu.general[RAX], 0);
    const PARITY: u64 = 1 << 2;
    assert_eq!(thread.cpu.flags, INTERRUPTS | CARRY | PARITY | ZERO_FLAG | OVERFLOW);
    thread.run(|code| code.adc(eax, 4));
    assert_eq!(thread.cpu.general[RAX], 5);
}

#[test]
fn memory_operands_are_read_and_written_where_they_point() {
    let mut thread = Thread::new(&[(RAX, 40), (RSI, MEMORY), (RCX, 3)]);
    thread.run(|code| code.mov(qword_ptr(rsi + rcx * 8), rax));
    thread.run(|code| code.add(qword_ptr(0x18).gs(), 2));
    assert_eq!(thread.word(MEMORY + 0x18), 42);
    thread.run(|code| code.mov(rax, qword_ptr(0x18).gs()));
    assert_eq!(thread.cpu.general[RAX], 42);
}

#[test]
fn a_call_with_a_frame_returns_to_where_it_was_made() {
    let mut thread = Thread::new(&[(RBP, 77)]);
    thread.run(|code| code.call(0x50_0000));
    assert_eq!(thread.cpu.pc, Address(0x50_0000));
    thread.run(|code| code.push(rbp));
    thread.run(|code| code.mov(rbp, rsp));
    thread.run(|code| code.sub(rsp, 32));
    thread.run(|code| code.leave());
    thread.run(|code| code.ret_1(16));
    assert_eq!(thread.cpu.pc, CODE + 5);
    assert_eq!(thread.cpu.general[RBP], 77);
    assert_eq!(thread.cpu.sp(), Address(STACK + 16));
}

/// The processor's own `setcc` is the oracle for the emulated `jcc`.
#[test]
fn every_condition_agrees_with_the_processor() {
    // SAFETY: nothing sends this process a signal.
    let mut stepper = unsafe { Stepper::new() }.unwrap();
    for condition in 0..16 {
        for setting in 0..32 {
            let Thread { mut cpu, mut rest } = Thread::new(&[]);
            for (index, bit) in [0, 2, 6, 7, 11].into_iter().enumerate() {
                cpu.flags |= (setting >> index & 1) << bit;
            }
            let set_al = [0x0f, 0x90 | condition, 0xc0];
            let skip_16 = [0x70 | condition, 16];
            assert_eq!(stepper.step(&mut cpu, &mut rest, &set_al, PROGRAM), Step::Done);
            assert_eq!(stepper.step(&mut cpu, &mut rest, &skip_16, PROGRAM), Step::Done);
            assert_eq!(cpu.pc, CODE + 5 + 16 * cpu.general[RAX], "{condition} {setting:05b}");
        }
    }
}

#[test]
fn vector_arithmetic_runs_only_while_it_cannot_trap() {
    let mut thread = Thread::new(&[(RAX, 1.5f64.to_bits())]);
    thread.run(|code| code.movq(xmm0, rax));
    thread.run(|code| code.addsd(xmm0, xmm0));
    assert_eq!(thread.rest.vectors.bytes()[XMM0..XMM0 + 8], 3f64.to_le_bytes());
    thread.rest.vectors.bytes()[MXCSR + 1] = 0;
    assert_eq!(thread.step(PROGRAM, |code| code.addsd(xmm0, xmm0)), Step::Refused);
}

#[test]
fn what_could_harm_either_process_is_refused_and_changes_nothing() {
    let refused: [Assemble; 12] = [
        |code| code.div(rcx),
        |code| code.syscall(),
        |code| code.ud2(),
        |code| code.hlt(),
        |code| code.std(),
        |code| code.rep().stosb(),
        |code| code.mov(fs, eax),
        |code| code.wrgsbase(rax),
        |code| code.bts(qword_ptr(rdi), rax),
        |code| code.lock().inc(qword_ptr(rdi)),
        |code| code.add(qword_ptr(rax), 1),
        |code| code.mov(qword_ptr(rax), rdi),
    ];
    for (index, assemble) in refused.into_iter().enumerate() {
        let mut thread = Thread::new(&[(RDI, MEMORY), (RAX, 1)]);
        let before = thread.cpu;
        assert_eq!(thread.step(PROGRAM, assemble), Step::Refused, "{index}");
        assert_eq!(thread.cpu, before, "{index}");
        assert_eq!(thread.rest.memory, [0; 0x100], "{index}");
    }
}

#[test]
fn a_push_onto_no_stack_is_refused() {
    let mut thread = Thread::new(&[(RSP, MEMORY)]);
    assert_eq!(thread.step(PROGRAM, |code| code.push(rax)), Step::Refused);
    assert_eq!(thread.cpu.sp(), Address(MEMORY));
}

#[test]
fn an_optional_instruction_may_use_only_the_stack() {
    let optional = Owner::Program { is_optional: true };
    let mut thread = Thread::new(&[(RDI, MEMORY)]);
    assert_eq!(thread.step(optional, |code| code.mov(rax, qword_ptr(rdi))), Step::Refused);
    assert_eq!(thread.step(optional, |code| code.mov(rax, qword_ptr(rsp))), Step::Done);
}

#[test]
fn a_stub_goes_on_after_a_fault_that_it_expects() {
    let mut thread = Thread::new(&[]);
    let owner = Owner::Stub { on_fault: Some(CODE + 100) };
    assert_eq!(thread.step(owner, |code| code.mov(rax, qword_ptr(rax))), Step::Done);
    assert_eq!(thread.cpu.pc, CODE + 100);

    thread.cpu.gs_base = 0;
    thread.cpu.flags |= ZERO_FLAG;
    assert_eq!(thread.step(STUB, |code| code.cmp(dword_ptr(0).gs(), 1)), Step::Done);
    assert_eq!(thread.cpu.flags & ZERO_FLAG, 0);
}

#[test]
fn a_stubs_system_calls_are_answered_without_being_made() {
    let call = |registers: &[(usize, u64)]| {
        let mut thread = Thread::new(registers);
        let step = thread.step(STUB, |code| code.syscall());
        (step, thread.cpu.general[RAX] as i64, thread.word(STACK))
    };
    assert_eq!(call(&[(RAX, 202), (RSI, 0)]), (Step::Waited, 0, 0));
    assert_eq!(call(&[(RAX, 202), (RSI, 132), (RDI, MEMORY)]), (Step::Done, 0, 0));
    assert_eq!(call(&[(RAX, 202), (RSI, 132), (RDI, 8)]), (Step::Done, -14, 0));
    let name = u64::from_le_bytes(*b"worker\0\0");
    assert_eq!(call(&[(RAX, 157), (RSI, STACK)]), (Step::Done, 0, name));
    assert_eq!(call(&[(RAX, 60)]).0, Step::Refused);
}
