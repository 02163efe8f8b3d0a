//! Room for a few instructions: the zeros that pad code to a whole page.

use std::ops::Range;

use callscope_sys::memory::Memory;
use callscope_sys::procfs::Mapping;

/// Zeros that are left alone, as they may end the last instruction or table.
const MARGIN: usize = 16;
/// How much of a mapping's end is searched.
const SEARCHED: usize = 1024;

/// The ends of the mappings that hold files' code, the vDSO's first.
pub fn code_ends(mappings: &[Mapping]) -> Vec<u64> {
    let is_code = |it: &&Mapping| it.executable && it.private && !it.path.as_os_str().is_empty();
    let mut code: Vec<_> = mappings.iter().filter(is_code).collect();
    code.sort_by_key(|mapping| mapping.path.as_os_str() != "[vdso]");
    code.iter().map(|mapping| mapping.range.end).collect()
}

/// The unused bytes before the end of a mapping. There are none if they cannot be written.
pub fn before(end: u64, memory: &Memory) -> Range<u64> {
    let mut tail = [0; SEARCHED];
    let is_read = memory.read(end - SEARCHED as u64, &mut tail).is_ok();
    let zeros = tail.iter().rev().take_while(|byte| **byte == 0).count();
    let is_usable = is_read && zeros > MARGIN && memory.write(end - 1, &[0]).is_ok();
    end - if is_usable { (zeros - MARGIN) as u64 } else { 0 }..end
}
