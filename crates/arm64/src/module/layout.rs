//! What one pass over a part shows: its constants, and the jumps within it.

use std::ops::Range;

use callscope_model::FileAddress;

use crate::decode::{Indirect, Op, Word};

#[derive(Debug, Default)]
pub(super) struct Layout {
    /// The constants among its code that it loads. Sorted.
    data: Vec<Range<FileAddress>>,
    /// Each target of a jump within it, with that jump. Sorted.
    jumps: Vec<(FileAddress, FileAddress)>,
    /// Some jump's target is computed, and so could be any of its instructions.
    pub has_computed_jump: bool,
}

impl Layout {
    pub fn of(
        words: impl Iterator<Item = (FileAddress, Word)>,
        range: &Range<FileAddress>,
    ) -> Layout {
        let mut layout = Layout::default();
        for (address, word) in words {
            // Constants follow the code that loads them, and must not be read as code.
            if layout.is_data(address) {
                continue;
            }
            match word.decode(address) {
                Op::Literal { load, target } if load.is_load() && range.contains(&target) => {
                    let index = layout.data.partition_point(|data| data.start < target);
                    layout.data.insert(index, target..target + u64::from(load.size));
                }
                Op::Indirect { kind: Indirect::Jump, .. } => layout.has_computed_jump = true,
                op => {
                    let target = op.jump_target().filter(|target| range.contains(target));
                    layout.jumps.extend(target.map(|target| (target, address)));
                }
            }
        }
        layout.jumps.sort_unstable();
        layout
    }

    pub fn is_data(&self, address: FileAddress) -> bool {
        let after = self.data.partition_point(|data| data.start <= address);
        after > 0 && self.data[after - 1].contains(&address)
    }

    /// The direct jumps to an instruction.
    pub fn jumps_to(&self, address: FileAddress) -> impl Iterator<Item = FileAddress> {
        let first = self.jumps.partition_point(|(target, _)| *target < address);
        let own = self.jumps[first..].iter().take_while(move |(target, _)| *target == address);
        own.map(|(_, source)| *source)
    }
}
