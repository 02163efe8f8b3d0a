//! Whether the flags carry anything into or out of a function.
//!
//! By the calling convention they do not, so a probe there need not keep them. But a compiler is
//! free to break the convention between functions that it sees together, as LLVM's outliner does,
//! and so is inline assembly. Such functions are only ever called directly.

use callscope_model::FileAddress;
use iced_x86::{FlowControl, RflagsBits};

use crate::module::Module;

/// The flags that arithmetic sets.
const STATUS: u32 = RflagsBits::OF
    | RflagsBits::SF
    | RflagsBits::ZF
    | RflagsBits::AF
    | RflagsBits::CF
    | RflagsBits::PF;
/// Flags that are neither read nor set within this many instructions are taken to be needed.
const SEARCHED: usize = 256;

impl Module {
    /// Whether the function at `entry` reads flags that it has not set, or a direct caller reads
    /// flags just after the call.
    pub(crate) fn has_live_flags(&self, entry: FileAddress) -> bool {
        self.reads_flags_first(entry)
            || self.returns_from(entry).any(|it| self.reads_flags_first(it))
    }

    /// Whether the code from `start` on needs the flags, before it calls or returns.
    fn reads_flags_first(&self, start: FileAddress) -> bool {
        let mut decoder = self.decoder(start);
        let mut inherited = STATUS;
        for _ in 0..SEARCHED {
            let instruction = decoder.decode();
            // `sbb eax, eax` and its like read the carry, so they count too.
            if instruction.rflags_read() & inherited != 0 {
                return true;
            }
            inherited &= !instruction.rflags_modified();
            match instruction.flow_control() {
                _ if inherited == 0 => return false,
                FlowControl::Next => {}
                FlowControl::UnconditionalBranch => {
                    decoder = self.decoder(FileAddress(instruction.near_branch_target()));
                }
                _ => return false,
            }
        }
        true
    }
}
