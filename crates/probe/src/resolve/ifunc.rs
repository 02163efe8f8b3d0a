//! The functions that an IFUNC's resolver can choose.

use callscope_elf::Elf;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind};

/// Unoptimised resolvers leave the choice to a helper.
const HELPER_DEPTH: u32 = 1;

/// Every function whose address the resolver takes. Which one it returns depends on the processor.
pub(super) fn implementations(elf: &Elf, resolver: u64) -> Vec<u64> {
    let mut found = Vec::new();
    collect(elf, resolver, HELPER_DEPTH, &mut found);
    found.retain(|address| *address != resolver && starts_function(elf, *address));
    found.sort_unstable();
    found.dedup();
    found
}

pub(super) fn starts_function(elf: &Elf, address: u64) -> bool {
    elf.function_at(address)
        .is_some_and(|code| code.range.start == address && code.cold_of.is_none())
}

fn collect(elf: &Elf, function: u64, depth: u32, found: &mut Vec<u64>) {
    let Some(range) = elf.function_at(function).map(|code| &code.range) else { return };
    let bytes = elf.bytes_at(range.start, range.end - range.start).unwrap_or_default();
    for instruction in Decoder::with_ip(64, bytes, range.start, DecoderOptions::NONE) {
        let target = instruction.near_branch_target();
        match instruction.flow_control() {
            FlowControl::Call | FlowControl::UnconditionalBranch => {
                if depth > 0 && !range.contains(&target) {
                    collect(elf, target, depth - 1, found);
                }
            }
            _ => found.extend(address_taken(elf, &instruction)),
        }
    }
}

fn address_taken(elf: &Elf, instruction: &Instruction) -> Option<u64> {
    if instruction.is_ip_rel_memory_operand() {
        let address = instruction.ip_rel_memory_address();
        return if instruction.mnemonic() == Mnemonic::Lea {
            Some(address)
        } else {
            slot(elf, address)
        };
    }
    let is_constant =
        matches!(instruction.op1_kind(), OpKind::Immediate32 | OpKind::Immediate32to64);
    let is_address = instruction.mnemonic() == Mnemonic::Mov && !elf.is_position_independent();
    (is_constant && is_address).then(|| instruction.immediate32().into())
}

/// What the loader puts in a GOT slot, if that is an address in this object.
fn slot(elf: &Elf, slot: u64) -> Option<u64> {
    let relative = elf.pointers().iter().find(|(at, _)| *at == slot).map(|(_, target)| *target);
    relative.or_else(|| {
        let import = elf.imports().iter().find(|import| import.slot == slot && import.defined)?;
        elf.symbols_named(&import.name).next().map(|symbol| symbol.address)
    })
}
