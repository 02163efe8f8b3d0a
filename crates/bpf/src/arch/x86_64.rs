//! x86-64.

use callscope_arch::x86_64::{ARGUMENTS, RAX, RBP, RDX, RSP};
pub use callscope_arch::x86_64::{FLAGS_MASK, REGISTERS};
use callscope_model::Reg;

/// The kernel function in which the `mmap` syscall starts. Its argument points to the caller's
/// registers.
pub const MMAP_HANDLER: &str = "__x64_sys_mmap";

/// Where a kernel function's own code starts, after its ftrace site: without and with a landing pad
/// for indirect branches. A kprobe there is a breakpoint.
pub const FIRST_INSTRUCTIONS: [u64; 2] = [5, 9];

/// Whether ftrace saves a register at a function's entry, when it is not asked for all of them.
pub fn is_saved_at_entry(register: Reg) -> bool {
    ARGUMENTS.contains(&register) || [RAX, RBP, RSP].contains(&register)
}

/// Whether the return hook of the function graph tracer saves a register.
pub fn is_saved_at_return(register: Reg) -> bool {
    [RAX, RDX, RBP, RSP].contains(&register)
}
