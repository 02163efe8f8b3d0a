//! What one function leads to: its direct callees, and for an IFUNC resolver its choices.

use callscope_code::module::{Access, Use};
use callscope_elf::Elf;
use callscope_model::FileAddress;

/// The functions of this object whose address the resolver takes, or a helper that it calls does.
/// Which one it returns depends on the processor. Sorted.
pub fn ifunc_implementations(elf: &Elf, resolver: FileAddress) -> Vec<FileAddress> {
    let mut uses = uses_in(elf, resolver);
    let helpers: Vec<FileAddress> = callees(elf, resolver).collect();
    uses.extend(helpers.into_iter().flat_map(|helper| uses_in(elf, helper)));
    let taken = |it: &Use| match it.access {
        Access::Other if starts_function(elf, it.target) => Some(it.target),
        Access::Other => pointer_at(elf, it.target),
        Access::Constant if !elf.is_position_independent() => Some(it.target),
        _ => None,
    };
    let mut found: Vec<FileAddress> = uses.iter().filter_map(taken).collect();
    found.retain(|address| *address != resolver && starts_function(elf, *address));
    found.sort_unstable();
    found.dedup();
    found
}

/// The functions that the one at `function` calls or jumps to directly.
pub(crate) fn callees(elf: &Elf, function: FileAddress) -> impl Iterator<Item = FileAddress> {
    let transfers = uses_in(elf, function).into_iter().filter(|it| it.access.is_transfer());
    transfers.map(|it| it.target).filter(|target| starts_function(elf, *target))
}

/// What a word of the object's data points to at the start, if that is in the object.
pub fn pointer_at(elf: &Elf, slot: FileAddress) -> Option<FileAddress> {
    if let Ok(index) = elf.imports().binary_search_by_key(&slot, |import| import.slot) {
        return elf.symbols_named(&elf.imports()[index].name).next().map(|symbol| symbol.address);
    }
    if elf.is_position_independent() {
        let index = elf.pointers().binary_search_by_key(&slot, |(at, _)| *at).ok()?;
        return Some(elf.pointers()[index].1);
    }
    Some(FileAddress(u64::from_le_bytes(*elf.bytes_from(slot)?.first_chunk()?)))
}

fn starts_function(elf: &Elf, address: FileAddress) -> bool {
    elf.function_at(address).is_some_and(|it| it.range.start == address && it.cold_of.is_none())
}

fn uses_in(elf: &Elf, function: FileAddress) -> Vec<Use> {
    let Some(range) = elf.function_at(function).map(|code| &code.range) else { return Vec::new() };
    let code = elf.bytes_at(range.start, range.end - range.start).unwrap_or_default();
    crate::processor(elf.architecture()).uses(code, range.start)
}
