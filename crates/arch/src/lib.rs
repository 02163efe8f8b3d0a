//! Each processor's registers, and the roles that its calling convention gives them.
//!
//! This is data only. Code that serves every processor asks a [`Registers`] table. Code that is
//! written for one processor uses the names in its module, such as [`x86_64::RAX`].
//!
//! Internal to callscope: no stable API.

#![deny(missing_docs)]

/// Declares constants for registers, from their names and their DWARF numbers.
macro_rules! registers {
    ($($name:ident = $number:literal,)*) => {$(
        #[doc = concat!("DWARF register ", $number, ".")]
        pub const $name: Reg = Reg($number);
    )*};
}

pub mod arm64;
mod arm_syntax;
mod att_syntax;
mod linux;
pub mod x86_64;

use std::ops::Range;

use callscope_model::{Architecture, BinaryOp, Expr, FileAddress, FloatFormat, Read, Reg, Storage};

pub use linux::Linux;

/// How many bytes [`Registers::direct_callee`] needs.
pub const LONGEST_DIRECT_CALL: usize = 5;

/// The registers of one processor. All numbers are DWARF's.
#[derive(Debug)]
pub struct Registers {
    /// The numbers of the general registers.
    pub general: Range<u16>,
    /// The numbers of the vector registers that a plan can read.
    pub vectors: Range<u16>,
    /// The numbers of the floating-point stack, from its top. Empty if there is none.
    pub float_stack: Range<u16>,
    /// The condition flags.
    pub flags: Reg,
    /// The stack pointer.
    pub stack_pointer: Reg,
    /// The register that holds the frame's base, in a function that keeps one.
    pub frame_pointer: Reg,
    /// The number by which unwind rules refer to the address of the instruction.
    pub program_counter: Reg,
    /// The general registers that carry a C function's arguments, in order.
    pub arguments: &'static [Reg],
    /// The registers that an entry can keep for its return, in the order of [`Expr::Entry`].
    pub kept: &'static [Reg],
    /// The general registers that carry a system call's arguments, in order. They outlast the call,
    /// but for one that takes its result.
    pub syscall_arguments: &'static [Reg],
    /// Where a system call instruction leaves the address of the instruction after it, if anywhere.
    pub after_syscall: Option<Reg>,
    /// How many vector registers carry arguments.
    pub vector_arguments: u8,
    /// The general registers that carry a C function's result, in order.
    pub results: &'static [Reg],
    /// Where a caller passes the address at which it wants a large result.
    pub result_address: Reg,
    /// The registers that a call leaves as they were.
    pub callee_saved: &'static [Reg],
    /// The general registers and flags that a call may change.
    pub caller_saved: &'static [Reg],
    /// How many bytes a call instruction pushes. The arguments on the stack lie just above them.
    pub pushed_by_call: i64,
    /// Where a call leaves its return address, if it does not push it.
    pub link: Option<Reg>,
    /// The upper bits of a return address that may hold a signature.
    pub signature_bits: u64,
    /// Whether LLVM makes an argument of each register that a struct is passed in, and so can leave
    /// out those that are not used.
    pub splits_arguments: bool,
    /// Whether LLVM may put a landing pad before the point at which parameters' locations begin.
    pub pads_before_locations: bool,
    /// What C's `long double` is.
    pub long_double: FloatFormat,
    /// Given the bytes before a return address: the function that the call there names, if it is
    /// a direct one.
    pub direct_callee: fn(&[u8; LONGEST_DIRECT_CALL], FileAddress) -> Option<FileAddress>,
    /// The registers of Go's own convention.
    pub go: GoRegisters,
    /// What `%NAME` means in a probe, given the name in lower case.
    pub named: fn(&str) -> Option<Named>,
    /// Where an operand is, given as the assembler writes it. `None` if that is not known.
    pub operand: fn(&str, &SymbolLookup<'_>) -> Option<Storage>,
}

/// Gives the address of a symbol.
pub type SymbolLookup<'a> = dyn Fn(&str) -> Option<Expr> + 'a;

/// The registers that Go's compiler uses for calls.
#[derive(Debug)]
pub struct GoRegisters {
    /// Points to the running goroutine.
    pub goroutine: Reg,
    /// The general registers that carry arguments, and then results.
    pub integers: &'static [Reg],
    /// How many vector registers do.
    pub floats: u8,
}

/// A register as a probe names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Named {
    /// The register that the name stands for, whole or in part.
    pub register: Reg,
    /// How many of its low bytes are meant.
    pub size: u8,
}

/// The tables of all the processors that callscope knows.
pub const ALL: [&Registers; 2] = [&x86_64::REGISTERS, &arm64::REGISTERS];

impl Registers {
    /// The table of one processor.
    pub const fn of(architecture: Architecture) -> &'static Registers {
        match architecture {
            Architecture::Arm64 => &arm64::REGISTERS,
            Architecture::X86_64 => &x86_64::REGISTERS,
        }
    }

    /// Whether a read at a function's return gives the same at the return of a function that it
    /// tail-called. That is so if it depends only on the result and on the thread.
    pub fn survives_tail_call(&self, read: &Read) -> bool {
        let is_callers_own = |part: &Expr| match part {
            Expr::Reg(register) => !self.results.contains(register),
            Expr::Argument(_) | Expr::Entry(_) | Expr::Address(_) => true,
            Expr::StackPointer | Expr::ReturnAddress => true,
            _ => false,
        };
        match read {
            Read::Word(expr) | Read::Text { address: expr, .. } => !expr.contains(&is_callers_own),
            Read::Bytes { address, length, .. } => {
                !address.contains(&is_callers_own) && !length.contains(&is_callers_own)
            }
            Read::Vector { .. } | Read::FloatStack(_) | Read::Comm => true,
            Read::Stack | Read::Walk(_) => false,
        }
    }

    /// The register that `expr` reads, if it does nothing else. A role has its register in a
    /// function call.
    pub fn register_of(&self, expr: &Expr) -> Option<Reg> {
        match *expr {
            Expr::Reg(register) => Some(register),
            Expr::StackPointer => Some(self.stack_pointer),
            Expr::Argument(index) => self.arguments.get(usize::from(index)).copied(),
            Expr::Result(index) => self.results.get(usize::from(index)).copied(),
            _ => None,
        }
    }

    /// Which argument a register carries, counting from 0.
    pub fn argument_index(&self, register: Reg) -> Option<u8> {
        let index = self.arguments.iter().position(|argument| *argument == register)?;
        u8::try_from(index).ok()
    }

    /// What a register held on entry, as a return sees it. `None` if it is not kept.
    pub fn on_entry(&self, register: Reg) -> Option<Expr> {
        let index = self.kept.iter().position(|kept| *kept == register)?;
        Some(Expr::Entry(index as u8))
    }

    /// A return address without its signature. Bit 55 tells the kernel's addresses from a program's.
    pub fn unsigned(&self, address: Expr) -> Expr {
        if self.signature_bits == 0 {
            return address;
        }
        let with = |op, bits| Expr::binary(op, address.clone(), Expr::Const(bits));
        Expr::select(
            with(BinaryOp::And, 1 << 55),
            with(BinaryOp::Or, self.signature_bits),
            with(BinaryOp::And, !self.signature_bits),
        )
    }

    /// How much higher than it is a landing's stack pointer must be seen. A call that pushes nothing
    /// has its caller's stack pointer, and has ended all the same.
    pub fn landing_offset(&self) -> i64 {
        8 - self.pushed_by_call
    }

    /// What a register holds, as the place of a value. `None` if no plan can read it.
    pub fn storage(&self, register: Reg) -> Option<Storage> {
        let Reg(number) = register;
        if self.general.contains(&number) {
            Some(Storage::Value(Expr::Reg(register)))
        } else if self.vectors.contains(&number) {
            Some(Storage::Vector((number - self.vectors.start) as u8))
        } else if self.float_stack.contains(&number) {
            Some(Storage::FloatStack((number - self.float_stack.start) as u8))
        } else {
            None
        }
    }

    /// The address of a byte of the arguments on the stack, at a function's first instruction.
    pub fn stack_argument(&self, offset: u64) -> Expr {
        Expr::Reg(self.stack_pointer).offset(self.pushed_by_call.wrapping_add_unsigned(offset))
    }
}
