//! Runs a stopped thread's instructions for it, one at a time, in another process.
//!
//! It knows the instructions that stubs and thunks are made of, and no others. Of the program's own
//! it runs those that branch, and leaves the rest to the thread. It works on any machine.

use callscope_contract::{Owner, Step};
use callscope_model::{Address, FileAddress};

use crate::INSTRUCTION;
use crate::decode::{
    COUNTER, Direction, FLAGS, Indirect, LINK, NOP, Op, Operation, Register, SP, STRIP_LINK, Shift,
    THREAD_POINTER, Test, Transfer, Word, YIELD, ZERO,
};
use crate::stub::linux;

/// The processor ignores the top byte of an address.
const ADDRESS_MASK: u64 = u64::MAX >> 8;

/// A thread's registers, but for the vector ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cpu {
    /// `x0` to `x30`, and the stack pointer.
    pub general: [u64; 32],
    /// The address of the next instruction.
    pub pc: Address,
    /// N, Z, C and V, in bits 31 to 28.
    pub flags: u64,
    /// `TPIDR_EL0`.
    pub thread_pointer: u64,
    /// An exclusive load has been run here. One that the thread itself ran is out of date.
    pub has_reservation: bool,
}

/// The rest of its state, which is fetched only when an instruction needs it.
pub trait Process {
    /// Reads as the thread itself would. Returns false if that faults.
    fn read(&mut self, address: Address, bytes: &mut [u8]) -> bool;

    /// Writes as the thread itself would. Returns false if that faults. `before` has the registers
    /// as they are before the instruction that writes.
    fn write(&mut self, before: &Cpu, address: Address, bytes: &[u8]) -> bool;

    /// A vector register.
    fn vector(&mut self, number: u8) -> Option<[u8; 16]>;

    /// The thread's name, padded with NULs.
    fn thread_name(&mut self) -> Option<[u8; 16]>;

    /// The counter that stubs read.
    fn ticks(&mut self) -> u64;

    /// A return address without its signature.
    fn strip(&mut self, address: u64) -> u64;
}

impl Cpu {
    /// Runs the instruction at the start of `code`, which is what the process has at [`Cpu::pc`].
    pub fn step(&mut self, process: &mut impl Process, code: &[u8], owner: Owner) -> Step {
        let op = Word::of(code).map_or(Op::Invalid, |word| word.decode(FileAddress(self.pc.0)));
        let mut after = *self;
        after.pc = self.pc + INSTRUCTION;
        match (after.run(self, process, &op, owner), owner) {
            (Some(step), _) => {
                *self = after;
                step
            }
            (None, Owner::Stub { on_fault: Some(then) }) => {
                self.pc = then;
                Step::Done
            }
            (None, _) => Step::Refused,
        }
    }

    fn get(&self, register: Register) -> u64 {
        if register == ZERO { 0 } else { self.general[usize::from(register)] }
    }

    fn set(&mut self, register: Register, value: u64) {
        if register != ZERO {
            self.general[usize::from(register)] = value;
        }
    }

    /// `None` if the instruction cannot be run, or faults.
    fn run(
        &mut self,
        before: &Cpu,
        process: &mut impl Process,
        op: &Op,
        owner: Owner,
    ) -> Option<Step> {
        let in_stub = matches!(owner, Owner::Stub { .. });
        match *op {
            Op::Jump { target, links } => {
                if links {
                    self.set(LINK, self.pc.0);
                }
                self.pc = Address(target.0);
            }
            Op::Branch { test, target } if self.passes(test) => self.pc = Address(target.0),
            Op::Branch { .. } | Op::Hint(NOP) => {}
            Op::Indirect { to, kind: Indirect::Jump | Indirect::Return, is_signed: false } => {
                self.pc = Address(self.get(to));
            }
            Op::Address { to, target, .. } => self.set(to, target.0),
            // Others may share any memory but the stack, and a copy is not atomic.
            Op::Transfer(transfer)
                if owner != (Owner::Program { is_optional: true }) || transfer.base == SP =>
            {
                self.transfer(before, process, &transfer)?;
            }
            Op::Exclusive { transfer, status } if in_stub => {
                if transfer.is_load() || self.has_reservation {
                    self.transfer(before, process, &transfer)?;
                }
                if !transfer.is_load() {
                    self.set(status, u64::from(!self.has_reservation));
                }
                self.has_reservation = transfer.is_load();
            }
            Op::ReadSystem { to, which: THREAD_POINTER } => self.set(to, self.thread_pointer),
            Op::ReadSystem { to, which: FLAGS } => self.set(to, self.flags),
            Op::ReadSystem { to, which: COUNTER } if in_stub => self.set(to, process.ticks()),
            Op::Hint(STRIP_LINK) => self.set(LINK, process.strip(self.get(LINK))),
            Op::Hint(YIELD) if in_stub => return Some(Step::Waited),
            Op::SystemCall if in_stub => return self.system_call(before, process),
            _ => {
                let (to, value) = self.compute(op)?;
                self.set(to, value);
            }
        }
        Some(Step::Done)
    }

    fn passes(&self, test: Test) -> bool {
        match test {
            Test::Flags(table) => table >> (self.flags >> 28 & 0xf) & 1 == 1,
            Test::Bits { register, mask, if_clear } => (self.get(register) & mask == 0) == if_clear,
        }
    }

    /// The destination and the result of an instruction that only computes.
    fn compute(&self, op: &Op) -> Option<(Register, u64)> {
        Some(match *op {
            Op::Constant { to, value } => (to, value),
            Op::Insert { to, wide: true, value, shift } => {
                (to, self.get(to) & !(0xffff << shift) | value << shift)
            }
            Op::AddConstant { to, from, wide: true, value, sets_flags: false } => {
                (to, self.get(from).wrapping_add_signed(value))
            }
            Op::Compute { op, to, left, right, shift, wide: true, sets_flags: false } => {
                let right = match shift {
                    Shift::Left(amount) => self.get(right) << amount,
                    Shift::Right(amount) => self.get(right) >> amount,
                    _ => return None,
                };
                (to, apply(op, self.get(left), right))
            }
            Op::Bitfield { to, from, wide: true, signed, rotation, top } => {
                let raised = self.get(from) << (63 - top);
                let fall = (63 - top + rotation) % 64;
                (
                    to,
                    if signed {
                        (raised.cast_signed() >> fall).cast_unsigned()
                    } else {
                        raised >> fall
                    },
                )
            }
            Op::Multiply { to, factors: [left, right], addend, wide: true, subtracts } => {
                let op = if subtracts { Operation::Subtract } else { Operation::Add };
                (to, apply(op, self.get(addend), self.get(left).wrapping_mul(self.get(right))))
            }
            _ => return None,
        })
    }

    fn transfer(
        &mut self,
        before: &Cpu,
        process: &mut impl Process,
        transfer: &Transfer,
    ) -> Option<()> {
        let base = self.get(transfer.base);
        let address = Address(base.wrapping_add_signed(transfer.distance()?) & ADDRESS_MASK);
        let size = usize::from(transfer.size);
        let mut buffer = [0; 32];
        let bytes = &mut buffer[..size * transfer.registers().count()];
        if transfer.direction == Direction::Store {
            for (register, room) in transfer.registers().zip(bytes.chunks_mut(size)) {
                let value = if transfer.is_vector {
                    process.vector(register)?
                } else {
                    u128::from(self.get(register)).to_le_bytes()
                };
                room.copy_from_slice(&value[..size]);
            }
            process.write(before, address, bytes).then_some(())?;
        } else {
            (transfer.is_load() && !transfer.is_vector && process.read(address, bytes))
                .then_some(())?;
            for (register, loaded) in transfer.registers().zip(bytes.chunks(size)) {
                let is_negative = transfer.direction != Direction::Load && loaded[size - 1] >= 0x80;
                let mut value = [if is_negative { 0xff } else { 0 }; 8];
                value[..size].copy_from_slice(loaded);
                if transfer.direction == (Direction::LoadSigned { wide: false }) {
                    value[4..].fill(0);
                }
                self.set(register, u64::from_le_bytes(value));
            }
        }
        if let Some(step) = transfer.step() {
            self.set(transfer.base, base.wrapping_add_signed(step));
        }
        Some(())
    }

    /// Stands in for the calls that stubs make. A wait ends at once.
    fn system_call(&mut self, before: &Cpu, process: &mut impl Process) -> Option<Step> {
        let [first, second, number] = [0, 1, 8].map(|register| self.get(register));
        let is_wait = number == linux::RESTART_SYSCALL
            || (number, second) == (linux::FUTEX, linux::FUTEX_WAIT);
        let has_succeeded = match number {
            _ if is_wait => true,
            linux::FUTEX => process.read(Address(first), &mut [0]),
            linux::PRCTL => {
                let name = process.thread_name()?;
                process.write(before, Address(second), &name)
            }
            // The stub then assumes the worst, or gives no value.
            linux::RT_SIGPROCMASK | linux::GETCPU => false,
            _ => return None,
        };
        self.set(0, if has_succeeded { 0 } else { linux::EFAULT.wrapping_neg() });
        Some(if is_wait { Step::Waited } else { Step::Done })
    }
}

fn apply(op: Operation, left: u64, right: u64) -> u64 {
    match op {
        Operation::Add => left.wrapping_add(right),
        Operation::Subtract => left.wrapping_sub(right),
        Operation::And => left & right,
        Operation::AndNot => left & !right,
        Operation::Or => left | right,
        Operation::OrNot => left | !right,
        Operation::Xor => left ^ right,
        Operation::XorNot => left ^ !right,
        Operation::DivideUnsigned | Operation::DivideSigned if right == 0 => 0,
        Operation::DivideUnsigned => left / right,
        Operation::DivideSigned => {
            left.cast_signed().wrapping_div(right.cast_signed()).cast_unsigned()
        }
        Operation::ShiftLeft => left.wrapping_shl(right as u32),
        Operation::ShiftRight => left.wrapping_shr(right as u32),
        Operation::ShiftSigned => left.cast_signed().wrapping_shr(right as u32).cast_unsigned(),
    }
}
