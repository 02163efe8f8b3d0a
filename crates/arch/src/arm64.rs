//! The registers of arm64, numbered as in Arm's "DWARF for the Arm 64-bit Architecture".

use callscope_model::{FileAddress, FloatFormat, Reg};

use crate::{GoRegisters, Linux, Named, Registers};

// The flags have no number in DWARF. This is the one that gdb gives them.
registers! {
    X0 = 0, X1 = 1, X8 = 8, X28 = 28, X29 = 29, X30 = 30, SP = 31, PC = 32, FLAGS = 33,
}

/// `N` general registers in a row.
const fn from<const N: usize>(first: u16) -> [Reg; N] {
    let mut all = [X0; N];
    let mut index = 0;
    while index < N {
        all[index] = Reg(first + index as u16);
        index += 1;
    }
    all
}

/// The integer argument registers of AAPCS64, in order.
pub const ARGUMENTS: [Reg; 8] = from(0);

/// The bits of [`FLAGS`] that a plan sees: N, Z, C and V.
pub const FLAGS_MASK: u64 = 0xf000_0000;

const CALLER_SAVED: [Reg; 21] = {
    let mut all = from(0);
    all[19] = X30;
    all[20] = FLAGS;
    all
};

/// The roles that AAPCS64 gives the registers.
pub const REGISTERS: Registers = Registers {
    general: 0..32,
    vectors: 64..96,
    float_stack: 0..0,
    flags: FLAGS,
    stack_pointer: SP,
    frame_pointer: X29,
    program_counter: PC,
    arguments: &ARGUMENTS,
    kept: &[X0, X1, Reg(2), Reg(3), Reg(4), Reg(5), X8],
    syscall_arguments: &from::<6>(0),
    after_syscall: None,
    vector_arguments: 8,
    results: &[X0, X1],
    result_address: X8,
    callee_saved: &from::<11>(19),
    caller_saved: &CALLER_SAVED,
    pushed_by_call: 0,
    link: Some(X30),
    signature_bits: 0xffff << 48,
    splits_arguments: false,
    pads_before_locations: true,
    long_double: FloatFormat::Quad,
    direct_callee,
    go: GoRegisters { goroutine: X28, integers: &from::<16>(0), floats: 16 },
    named,
    operand: crate::arm_syntax::operand,
};

/// Linux on arm64.
pub const LINUX: Linux = Linux {
    name: "aarch64",
    handler_prefix: "__arm64_sys_",
    stat_mode_offset: 16,
    constants: &[
        ("O_DIRECTORY", 0x4000),
        ("O_NOFOLLOW", 0x8000),
        ("O_DIRECT", 0x10000),
        ("O_LARGEFILE", 0x20000),
        ("O_TMPFILE", 0x40_4000),
    ],
    rseq_signature: 0xd428_bc00,
    ftrace_section: "__patchable_function_entries",
    // Two `nop`s.
    ftrace_padding: &[0x1f, 0x20, 0x03, 0xd5, 0x1f, 0x20, 0x03, 0xd5],
};

/// A `bl` has its distance, in instructions, in its low 26 bits.
fn direct_callee(&[_, a, b, c, d]: &[u8; 5], return_address: FileAddress) -> Option<FileAddress> {
    let word = u32::from_le_bytes([a, b, c, d]);
    let distance = i64::from((word << 6).cast_signed() >> 4);
    (word >> 26 == 0b10_0101).then(|| return_address.offset(distance - 4))
}

/// `%w0` is the low half of `%x0`.
pub(crate) fn named(word: &str) -> Option<Named> {
    let whole = |register| Some(Named { register, size: 8 });
    let (number, size) = match word {
        "sp" => return whole(SP),
        "fp" => return whole(X29),
        "lr" => return whole(X30),
        "pc" | "ip" => return whole(PC),
        "flags" | "pstate" | "nzcv" => return whole(FLAGS),
        word if let Some(number) = word.strip_prefix('w') => (number, 4),
        word => (word.strip_prefix('x')?, 8),
    };
    let register = Reg(number.parse().ok()?);
    (register < SP).then_some(Named { register, size })
}
