//! The seam between the analyses and a kind of processor.

use std::ops::Range;

use callscope_arch::Registers;
use callscope_elf::Elf;
use callscope_model::{Expr, FileAddress, Reg};

use crate::instruction::{Control, Instruction};
use crate::module::Use;
use crate::prologue::Prologue;

/// What an architecture's crate provides for analysing a file. The file decides which is used, so
/// any machine can analyse any architecture's files.
///
/// In each method, `bytes` is the code or the data that begins at the address given. It comes from
/// a file that cannot be trusted, and no input may cause a panic.
pub trait Processor: Sync {
    /// Its registers and their roles.
    fn registers(&self) -> &'static Registers;

    /// All the instructions of `bytes`, one after the other. Bytes that are no instruction come as
    /// [`Control::Invalid`], and decoding goes on after them.
    fn decode<'a>(
        &self,
        bytes: &'a [u8],
        start: FileAddress,
    ) -> Box<dyn Iterator<Item = Instruction> + 'a>;

    /// Gives `found` the target of each direct call and long jump in `bytes`. This runs over whole
    /// programs, so it may skip decoding and report a few bytes that only look like one.
    fn find_callers(
        &self,
        bytes: &[u8],
        start: FileAddress,
        found: &mut dyn FnMut(FileAddress, Caller),
    );

    /// What `bytes` name outside themselves.
    fn uses(&self, bytes: &[u8], start: FileAddress) -> Vec<Use>;

    /// The addresses that `bytes` call, or take relative to their own.
    fn called_or_taken(&self, bytes: &[u8], start: FileAddress) -> Vec<FileAddress>;

    /// The addresses that `bytes` hold if they are a jump table that `jump` uses. `before` is the
    /// code that leads up to the jump. If that does not show the table's end, this goes on as long
    /// as there are bytes.
    fn jump_table<'a>(
        &self,
        bytes: &'a [u8],
        table: FileAddress,
        before: &[u8],
        jump: &Instruction,
    ) -> Box<dyn Iterator<Item = FileAddress> + 'a>;

    /// Follows the start of a function, whose debug info says that its body begins at `body`.
    fn prologue(&self, bytes: &[u8], entry: FileAddress, body: FileAddress) -> Prologue;

    /// What these instructions store, if they run one after the other. Each is at the start of its
    /// bytes. Stores to an address that cannot be told are left out, which by default is all.
    fn stores(&self, _path: &[(FileAddress, &[u8])]) -> Vec<Store> {
        Vec::new()
    }

    /// The instructions that change the thread pointer, each with the register that has its new
    /// value. They matter only where stubs find their block through it.
    fn thread_pointer_changes(
        &self,
        _bytes: &[u8],
        _start: FileAddress,
    ) -> Vec<(FileAddress, Reg)> {
        Vec::new()
    }

    /// The code just before the jump with which LLVM's libunwind goes on in an outer frame. Only a
    /// virtual call leads there, and a stripped library has no name for it.
    fn libunwind_resume(&self) -> &'static [u8];

    /// The instruction after the check with which a Go function grows its stack. `None` if the
    /// function begins with no such check.
    fn after_go_stack_check(&self, bytes: &[u8], entry: FileAddress) -> Option<FileAddress>;

    /// Whether the kernel's kprobes can step over, or emulate, the first instruction of `bytes`.
    fn kprobe_can_step(&self, bytes: &[u8]) -> bool;
}

/// A write to memory, in terms of the registers and the memory before some instructions ran.
#[derive(Clone, Debug)]
pub struct Store {
    /// Where it writes.
    pub address: Expr,
    /// How many bytes.
    pub size: u8,
    /// What it writes, if that can be told.
    pub value: Option<Expr>,
}

/// An instruction that leads to a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    /// A call that returns to this address.
    Call(FileAddress),
    /// A tail call.
    Jump,
}

/// The machine code of one file.
#[derive(Clone, Copy)]
pub struct Code<'a> {
    /// The file.
    pub elf: &'a Elf,
    /// What it was built for.
    pub processor: &'static dyn Processor,
}

impl<'a> Code<'a> {
    /// The registers of its processor.
    pub fn registers(&self) -> &'static Registers {
        self.processor.registers()
    }

    /// The file's contents from an address to the end of its segment. Empty if it has none there.
    pub fn bytes_from(&self, address: FileAddress) -> &'a [u8] {
        self.elf.bytes_from(address).unwrap_or_default()
    }

    /// What the instructions at these addresses store, if they run in this order.
    pub fn stores(&self, path: &[FileAddress]) -> Vec<Store> {
        self.processor.stores(&Vec::from_iter(path.iter().map(|at| (*at, self.bytes_from(*at)))))
    }

    /// The instructions from an address on, up to the first that cannot be decoded.
    pub fn instructions_from(
        &self,
        start: FileAddress,
    ) -> impl Iterator<Item = Instruction> + use<'a> {
        let all = self.processor.decode(self.bytes_from(start), start);
        all.take_while(|instruction| instruction.control != Control::Invalid)
    }

    /// The instructions that start in a range, up to the first that cannot be decoded.
    pub fn instructions_in(
        &self,
        range: &Range<FileAddress>,
    ) -> impl Iterator<Item = Instruction> + use<'a> {
        let end = range.end;
        self.instructions_from(range.start).take_while(move |it| it.address < end)
    }
}
