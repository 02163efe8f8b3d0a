//! The decoder and the encoder against GNU objdump.

use callscope_model::FileAddress;
use callscope_testkit::Scratch;

use crate::assembler::encode;
use crate::decode::{Direction, Indexing, Op, Operands, Operation, SP, Shift, Word, ZERO, general};

/// The text of each instruction, with single spaces and without comments.
pub(crate) fn disassemble(code: &[u8]) -> Vec<String> {
    let scratch = Scratch::empty();
    scratch.write("code", code);
    let text = scratch.sh("aarch64-linux-gnu-objdump -Dz -b binary -m aarch64 code");
    let instructions = text.lines().filter_map(|line| line.splitn(3, '\t').nth(2));
    let tidy = |text: &str| {
        text.split("//").next().unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
    };
    let all: Vec<String> = instructions.map(tidy).collect();
    assert_eq!(all.len(), code.len() / 4);
    all
}

#[test]
fn encodings_are_those_that_objdump_reads() {
    let distant = |word, distance| encode::with_distance(word, distance).unwrap();
    let plain = |op| encode::compute(op, 1, 2, ZERO, Shift::Left(0));
    let expected = [
        (distant(encode::JUMP, (1 << 27) - 4), "b 0x7fffffc"),
        (distant(encode::CALL, -4), "bl 0x0"),
        (distant(encode::branch_on_zero(3, true), 8), "cbz x3, 0x10"),
        (distant(encode::branch_on_zero(30, false), -12), "cbnz x30, 0x0"),
        (distant(encode::branch_on_bit(4, 63, true), 32764), "tbnz x4, #63, 0x800c"),
        (distant(encode::branch_on_bit(4, 2, false), 0), "tbz w4, #2, 0x14"),
        (encode::jump_to(17), "br x17"),
        (encode::RETURN, "ret"),
        (encode::SYSTEM_CALL, "svc #0x0"),
        (encode::page_address(9, 5), "adrp x9, 0x5000"),
        (encode::move_wide(5, 0xbeef, 16, false), "mov x5, #0xbeef0000"),
        (encode::move_wide(5, 1, 48, true), "movk x5, #0x1, lsl #48"),
        (encode::add_constant(SP, SP, -4095), "sub sp, sp, #0xfff"),
        (encode::add_constant(1, 2, 0x3000), "add x1, x2, #0x3, lsl #12"),
        (encode::compute(Operation::Add, 1, 2, 3, Shift::Left(4)), "add x1, x2, x3, lsl #4"),
        (encode::compute(Operation::Subtract, 1, 2, 3, Shift::Right(7)), "sub x1, x2, x3, lsr #7"),
        (plain(Operation::And), "and x1, x2, xzr"),
        (plain(Operation::AndNot), "bic x1, x2, xzr"),
        (plain(Operation::Or), "orr x1, x2, xzr"),
        (plain(Operation::OrNot), "orn x1, x2, xzr"),
        (plain(Operation::Xor), "eor x1, x2, xzr"),
        (plain(Operation::XorNot), "eon x1, x2, xzr"),
        (plain(Operation::DivideUnsigned), "udiv x1, x2, xzr"),
        (plain(Operation::DivideSigned), "sdiv x1, x2, xzr"),
        (plain(Operation::ShiftLeft), "lsl x1, x2, xzr"),
        (plain(Operation::ShiftRight), "lsr x1, x2, xzr"),
        (plain(Operation::ShiftSigned), "asr x1, x2, xzr"),
        (encode::bitfield(1, 2, 4, 11, false), "ubfx x1, x2, #4, #8"),
        (encode::bitfield(1, 2, 0, 15, true), "sxth x1, w2"),
        (encode::multiply(1, [2, 3], 4, true), "msub x1, x2, x3, x4"),
        (encode::multiply(1, [2, 3], ZERO, false), "mul x1, x2, x3"),
        (encode::transfer(Direction::Load, 1, 1, 2, 4095), "ldrb w1, [x2, #4095]"),
        (encode::transfer(Direction::Store, 8, ZERO, SP, 32760), "str xzr, [sp, #32760]"),
        (encode::transfer(Direction::LoadSigned { wide: true }, 4, 1, 2, 4), "ldrsw x1, [x2, #4]"),
        (encode::store_vector(8, 31, 2, 8), "str d31, [x2, #8]"),
        (encode::store_vector(16, 0, 2, 16), "str q0, [x2, #16]"),
        (encode::pair(false, [17, 30], SP, -64, Indexing::Before), "stp x17, x30, [sp, #-64]!"),
        (encode::pair(true, [17, 30], SP, 64, Indexing::After), "ldp x17, x30, [sp], #64"),
        (encode::pair(true, [1, 2], 3, 504, Indexing::Offset), "ldp x1, x2, [x3, #504]"),
        (encode::load_acquire(1, 2), "ldar x1, [x2]"),
        (encode::store_release(ZERO, 2), "stlr xzr, [x2]"),
        (encode::load_exclusive(1, 2), "ldaxr x1, [x2]"),
        (encode::store_exclusive(3, 1, 2), "stxr w3, x1, [x2]"),
        (encode::read_system(1, crate::decode::COUNTER), "mrs x1, cntvct_el0"),
        (encode::read_system(1, crate::decode::THREAD_POINTER), "mrs x1, tpidr_el0"),
        (encode::read_system(1, crate::decode::FLAGS), "mrs x1, nzcv"),
        (encode::hint(crate::decode::STRIP_LINK), "xpaclri"),
    ];
    let code: Vec<u8> = expected.iter().flat_map(|(word, _)| word.to_le_bytes()).collect();
    assert_eq!(disassemble(&code), expected.map(|(_, text)| text));
    assert_eq!(encode::with_distance(encode::JUMP, 1 << 27), None);
    assert_eq!(encode::with_distance(encode::branch_on_bit(0, 0, true), 32768), None);
}

/// The C library's code, and then seeded random words.
fn samples() -> Vec<u8> {
    let scratch = Scratch::empty();
    let library = "$(aarch64-linux-gnu-gcc -print-file-name=libc.so.6)";
    scratch.sh(&format!("aarch64-linux-gnu-objcopy -O binary -j .text {library} text"));
    let mut code = std::fs::read(scratch.join("text")).unwrap();
    let random = |index: u64| (index.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32;
    code.extend((0..200_000).map(random).flat_map(u32::to_le_bytes));
    code
}

/// What moving an instruction relies on, and what a value's safety does.
fn agrees(word: Word, address: u64, text: &str) -> bool {
    let op = word.decode(FileAddress(address));
    let (name, rest) = text.split_once(' ').unwrap_or((text, ""));
    let target = match op {
        Op::Address { target, .. }
        | Op::Literal { target, .. }
        | Op::Jump { target, .. }
        | Op::Branch { target, .. } => Some(target.0),
        _ => None,
    };
    let shown_target = rest.rsplit(' ').next().and_then(|last| last.strip_prefix("0x"));
    let is_exclusive = ["ldx", "ldax", "stx", "stlx"].iter().any(|it| name.starts_with(it));
    let is_indirect =
        ["br", "blr", "ret"].iter().any(|it| name.starts_with(it)) && !name.starts_with("brk");

    let operands = Operands::of(word, &op);
    let reads_only =
        ["st", "cm", "ccm", "tst", "tb", "cb", "br", "bl", "ret", "prf", "cas", "rmif"];
    let first = rest.split(',').next().and_then(|it| it.strip_prefix(['x', 'w'])?.parse().ok());
    let is_atomic = name.starts_with("swp") || name.starts_with("ld") && word.bits(24, 6) == 0x38;
    let sets_first = !is_atomic && !reads_only.iter().any(|it| name.starts_with(it));
    let is_noted = |it| operands.written.contains(it) || operands.unclear.contains(it);

    target == shown_target.map(|hex| u64::from_str_radix(hex, 16).unwrap())
        && is_exclusive == matches!(op, Op::Exclusive { .. })
        && is_indirect == matches!(op, Op::Indirect { .. })
        && (!name.starts_with("st") || operands.writes_memory)
        && first.filter(|_| sets_first).is_none_or(|register| is_noted(general(register)))
}

#[test]
fn the_decoder_agrees_with_objdump() {
    let code = samples();
    let instructions = code.chunks(4).zip((0..).step_by(4)).zip(disassemble(&code));
    let mut wrong: Vec<String> = instructions
        // These are no instructions, or none that a program can run.
        .filter(|(_, text)| ![".inst", "sysl", " s0_"].iter().any(|it| text.contains(it)))
        .filter(|((bytes, address), text)| !agrees(Word::of(bytes).unwrap(), *address, text))
        .map(|(_, text)| text)
        .collect();
    wrong.sort();
    wrong.dedup_by_key(|text| text.split(' ').next().map(str::to_owned));
    assert_eq!(wrong, [""; 0]);
}
