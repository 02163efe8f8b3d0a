//! The registers of x86-64, numbered as in the System V ABI's "DWARF Register Number Mapping".

use callscope_model::{FileAddress, FloatFormat, Reg};

use crate::{GoRegisters, Linux, Named, Registers};

registers! {
    RAX = 0, RDX = 1, RCX = 2, RBX = 3, RSI = 4, RDI = 5, RBP = 6, RSP = 7,
    R8 = 8, R9 = 9, R10 = 10, R11 = 11, R12 = 12, R13 = 13, R14 = 14, R15 = 15,
    RIP = 16, FLAGS = 49,
}

/// The general registers, in the order in which machine code numbers them.
pub const GENERAL: [Reg; 16] =
    [RAX, RCX, RDX, RBX, RSP, RBP, RSI, RDI, R8, R9, R10, R11, R12, R13, R14, R15];

/// The integer argument registers of the System V ABI, in order.
pub const ARGUMENTS: [Reg; 6] = [RDI, RSI, RDX, RCX, R8, R9];

/// The bits of [`FLAGS`] that a plan sees: CF, PF, AF, ZF, SF and OF.
pub const FLAGS_MASK: u64 = 0x8d5;

/// The roles that the System V ABI gives the registers.
pub const REGISTERS: Registers = Registers {
    general: 0..16,
    vectors: 17..33,
    float_stack: 33..41,
    flags: FLAGS,
    stack_pointer: RSP,
    frame_pointer: RBP,
    program_counter: RIP,
    arguments: &ARGUMENTS,
    kept: &ARGUMENTS,
    syscall_arguments: &[RDI, RSI, RDX, R10, R8, R9],
    after_syscall: Some(RCX),
    vector_arguments: 8,
    results: &[RAX, RDX],
    result_address: RDI,
    callee_saved: &[RBX, RBP, R12, R13, R14, R15],
    caller_saved: &[RDI, RSI, RDX, RCX, R8, R9, RAX, R10, R11, FLAGS],
    pushed_by_call: 8,
    link: None,
    signature_bits: 0,
    splits_arguments: true,
    pads_before_locations: false,
    long_double: FloatFormat::X87,
    direct_callee,
    go: GoRegisters {
        goroutine: R14,
        integers: &[RAX, RBX, RCX, RDI, RSI, R8, R9, R10, R11],
        floats: 15,
    },
    named,
    operand: crate::att_syntax::operand,
};

/// Linux on x86-64.
pub const LINUX: Linux = Linux {
    name: "x86_64",
    handler_prefix: "__x64_sys_",
    stat_mode_offset: 24,
    constants: &[],
    rseq_signature: 0x5305_3053,
    ftrace_section: "__mcount_loc",
    ftrace_padding: &[],
};

/// The opcode of `call`, and a distance from the return address.
fn direct_callee(before: &[u8; 5], return_address: FileAddress) -> Option<FileAddress> {
    let &[0xe8, a, b, c, d] = before else { return None };
    Some(return_address.offset(i32::from_le_bytes([a, b, c, d]).into()))
}

/// perf's short names stand for whole registers. `%eax` and `%r8d` are the low halves.
fn named(word: &str) -> Option<Named> {
    const NAMES: [&str; 16] = [
        "ax", "cx", "dx", "bx", "sp", "bp", "si", "di", "8", "9", "10", "11", "12", "13", "14",
        "15",
    ];
    let (name, size) = match word {
        "flags" | "eflags" | "rflags" => return Some(Named { register: FLAGS, size: 8 }),
        "ip" | "rip" | "pc" => return Some(Named { register: RIP, size: 8 }),
        word if let Some(name) = word.strip_prefix('e') => (name, 4),
        word if let Some(name) = word.strip_prefix('r') => {
            name.strip_suffix('d').map_or((name, 8), |name| (name, 4))
        }
        word => (word, 8),
    };
    let index = NAMES.iter().position(|known| *known == name)?;
    Some(Named { register: GENERAL[index], size })
}
