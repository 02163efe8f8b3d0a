//! Where an object's thread-local variables are, for the thread that runs a probe.

use callscope_model::{BinaryOp, Expr, FileAddress};
use object::read::elf::{ProgramHeader, Sym};
use object::{LittleEndian as LE, elf};

use crate::arch::Relocation;
use crate::{Elf, SymbolKind};

/// The size of an entry of glibc's table of a thread's blocks, which has one for each object. The one
/// before the first has the table's length.
const ENTRY_SIZE: u64 = 16;

/// A GOT slot through which code reaches the object's own thread-local variables.
enum Slot {
    /// It holds the distance from the thread pointer to the variable at this offset in the block.
    Distance(FileAddress, u64),
    /// It holds the object's index in the table.
    Index(FileAddress),
}

impl Elf {
    /// The address of its thread-local block. `at` gives the run-time address of a file address.
    ///
    /// Where a thread has no block yet, reading through the address faults. `None` for a library
    /// that uses TLS descriptors, or that is not linked with glibc.
    pub fn thread_block(&self, at: impl Fn(FileAddress) -> Expr) -> Option<Expr> {
        if self.is_program() {
            return Some(Expr::ThreadPointer.offset(self.program_block_offset()?));
        }
        match self.thread_local_slot()? {
            Slot::Distance(slot, offset) => {
                let variable = Expr::binary(BinaryOp::Add, Expr::ThreadPointer, at(slot).load(8));
                Some(variable.offset(offset.wrapping_neg() as i64))
            }
            Slot::Index(slot) if self.needed().any(|name| name.starts_with("ld-linux")) => {
                Some(block_in_table(self.abi().table_pointer, at(slot).load(8)))
            }
            Slot::Index(_) => None,
        }
    }

    /// The address of the thread's `errno`, if it defines that. `at` is as for [`Elf::thread_block`].
    pub fn errno(&self, at: impl Fn(FileAddress) -> Expr) -> Option<Expr> {
        let errno = self.symbols_named("errno").find(|symbol| symbol.kind == SymbolKind::Tls)?;
        Some(self.thread_block(at)?.offset(errno.address.0 as i64))
    }

    /// A program's block ends at the thread pointer, or follows a header there.
    fn program_block_offset(&self) -> Option<i64> {
        let tls = self.headers.program_header(elf::PT_TLS)?;
        if let Some(header) = self.abi().thread_header {
            let misalignment = tls.p_vaddr(LE).wrapping_sub(header) % tls.p_align(LE).max(1);
            return Some(header.wrapping_add(misalignment) as i64);
        }
        let end = tls.p_vaddr(LE).checked_add(tls.p_memsz(LE))?;
        let aligned_end = end.checked_next_multiple_of(tls.p_align(LE).max(1))?;
        Some(tls.p_vaddr(LE).wrapping_sub(aligned_end) as i64)
    }

    /// The loader may bind a slot that names a symbol to another object, so those come last.
    fn thread_local_slot(&self) -> Option<Slot> {
        let mut slots = Vec::new();
        self.each_relocation(|relocation, symbol| {
            let place = FileAddress(relocation.r_offset.get(LE));
            let is_named = relocation.r_sym(LE, false) != 0;
            let value = match symbol {
                _ if !is_named => 0,
                Some(symbol) if !symbol.is_undefined(LE) => symbol.st_value(LE),
                _ => return,
            };
            let offset = value.wrapping_add_signed(relocation.r_addend.get(LE));
            match self.kind_of(relocation) {
                Relocation::ThreadOffset => slots.push((is_named, Slot::Distance(place, offset))),
                Relocation::ThreadBlock => slots.push((is_named, Slot::Index(place))),
                _ => {}
            }
        });
        slots.into_iter().min_by_key(|(is_named, _)| *is_named).map(|(_, slot)| slot)
    }
}

fn block_in_table(table_pointer: i64, index: Expr) -> Expr {
    let table = Expr::ThreadPointer.offset(table_pointer).load(8);
    let length = table.clone().offset(-(ENTRY_SIZE as i64)).load(8);
    let is_in_table = Expr::binary(BinaryOp::LeUnsigned, index.clone(), length);
    let distance = Expr::binary(BinaryOp::Mul, index, Expr::Const(ENTRY_SIZE));
    let block = Expr::binary(BinaryOp::Add, table, distance).load(8);
    Expr::select(is_in_table, block, Expr::Const(0))
}
