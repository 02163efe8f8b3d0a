//! Which instructions the kernel's uprobes can be trusted with.

use callscope_code::module::Obstacle;
use callscope_model::FileAddress;
use iced_x86::{EncodingKind, Instruction, InstructionInfoFactory, Mnemonic, Register};

use crate::body::Arrival;
use crate::instruction::Kind;
use crate::module::Module;
use crate::processor::summary::is_write;

impl Module {
    /// Where a uprobe sees what one at `address` would: there, or just after instructions that
    /// uprobes mishandle and that change nothing which a BPF program can read.
    pub(crate) fn place_for_uprobe(&self, address: FileAddress) -> Result<FileAddress, Obstacle> {
        let (body, first) = self.locate(address).ok_or(Obstacle::NotAnInstruction)?;
        for (index, instruction) in body.listing.instructions.iter().enumerate().skip(first) {
            if index > first && body.arrival(index) != Arrival::Fall {
                break;
            }
            // Each hit would send the thread back to the start.
            if self.is_restartable(instruction) {
                return Err(Obstacle::Restartable);
            }
            let full = self.decode(instruction.address);
            if instruction.kind != Kind::Data && is_accepted(&full) {
                return Ok(instruction.address);
            }
            if !matches!(instruction.kind, Kind::Plain | Kind::Filler) || is_visible(&full) {
                break;
            }
        }
        Err(Obstacle::NoUprobe)
    }
}

/// The kernel refuses some prefixes and opcodes. It also takes some VEX and EVEX instructions for
/// jumps, since it looks only at their opcode byte.
fn is_accepted(full: &Instruction) -> bool {
    use Register::{CS, DS, ES, SS};
    full.encoding() == EncodingKind::Legacy
        && !full.has_lock_prefix()
        && !matches!(full.segment_prefix(), CS | DS | ES | SS)
        && !full.is_privileged()
        && !matches!(full.mnemonic(), Mnemonic::Int3 | Mnemonic::Int | Mnemonic::Int1)
}

/// Whether it changes the general registers, the flags or memory.
fn is_visible(full: &Instruction) -> bool {
    let mut factory = InstructionInfoFactory::new();
    let info = factory.info(full);
    full.rflags_modified() != 0
        || info.used_registers().iter().any(|it| it.register().is_gpr() && is_write(it.access()))
        || info.used_memory().iter().any(|it| is_write(it.access()))
}
