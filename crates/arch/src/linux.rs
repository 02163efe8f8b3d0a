//! What Linux and its C libraries do differently on each processor.

use callscope_model::Architecture;

use crate::{arm64, x86_64};

/// Linux on one processor.
#[derive(Debug)]
pub struct Linux {
    /// The processor's name in paths, as in `/usr/lib/NAME-linux-gnu`.
    pub name: &'static str,
    /// How the names start of the kernel functions that system calls begin in.
    pub handler_prefix: &'static str,
    /// Where `st_mode` is in `struct stat`.
    pub stat_mode_offset: u32,
    /// The constants whose values are not those of x86-64.
    pub constants: &'static [(&'static str, u64)],
    /// What the C library has the kernel look for just before the abort handler of a restartable
    /// sequence.
    pub rseq_signature: u32,
    /// The section in which a kernel module lists its ftrace sites.
    pub ftrace_section: &'static str,
    /// The code of an ftrace site, if it is left out of its function's debug info. It may begin
    /// before the function, or follow a landing pad.
    pub ftrace_padding: &'static [u8],
}

impl Linux {
    /// That of the machine that this build traces.
    pub const HOST: &Linux = Linux::of(Architecture::HOST);

    /// That of one processor.
    pub const fn of(architecture: Architecture) -> &'static Linux {
        match architecture {
            Architecture::Arm64 => &arm64::LINUX,
            Architecture::X86_64 => &x86_64::LINUX,
        }
    }
}
