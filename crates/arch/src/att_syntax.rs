//! x86-64's operands in AT&T syntax, which is how the notes of markers give their arguments.

use callscope_model::{BinaryOp, Expr, Storage};

use crate::SymbolLookup;
use crate::x86_64::GENERAL;

/// The names of each general register's low 8, 4, 2 and 1 bytes, in the order of [`GENERAL`].
const NAMES: [[&str; 4]; 8] = [
    ["rax", "eax", "ax", "al"],
    ["rcx", "ecx", "cx", "cl"],
    ["rdx", "edx", "dx", "dl"],
    ["rbx", "ebx", "bx", "bl"],
    ["rsp", "esp", "sp", "spl"],
    ["rbp", "ebp", "bp", "bpl"],
    ["rsi", "esi", "si", "sil"],
    ["rdi", "edi", "di", "dil"],
];
const SECOND_BYTES: [&str; 4] = ["ah", "ch", "dh", "bh"];

/// Where an operand is. `None` if it is not understood, or names an unknown symbol.
pub(crate) fn operand(text: &str, symbol: &SymbolLookup<'_>) -> Option<Storage> {
    if let Some(constant) = text.strip_prefix('$') {
        return sum(constant, symbol).map(Storage::Value);
    }
    if let Some(number) = text.strip_prefix("%xmm") {
        return number.parse().ok().filter(|number| *number < 16).map(Storage::Vector);
    }
    if let Some(rest) = text.strip_prefix("%fs:") {
        let offset = address(rest, symbol)?;
        return Some(Storage::Memory(Expr::binary(BinaryOp::Add, Expr::ThreadPointer, offset)));
    }
    if text.starts_with('%') {
        return register(text).map(Storage::Value);
    }
    address(text, symbol).map(Storage::Memory)
}

/// A register whose low bytes are those that the name stands for.
fn register(text: &str) -> Option<Expr> {
    let name = text.strip_prefix('%')?;
    if let Some(index) = SECOND_BYTES.iter().position(|known| *known == name) {
        return Some(Expr::binary(BinaryOp::Shr, Expr::Reg(GENERAL[index]), Expr::Const(8)));
    }
    if let Some(index) = NAMES.iter().position(|names| names.contains(&name)) {
        return Some(Expr::Reg(GENERAL[index]));
    }
    let number: usize = name.strip_prefix('r')?.trim_end_matches(['d', 'w', 'b']).parse().ok()?;
    GENERAL.get(number).filter(|_| number >= NAMES.len()).map(|it| Expr::Reg(*it))
}

/// `DISPLACEMENT(BASE,INDEX,SCALE)`, of which any part may be missing.
fn address(text: &str, symbol: &SymbolLookup<'_>) -> Option<Expr> {
    let Some((displacement, rest)) = text.split_once('(') else { return sum(text, symbol) };
    let mut parts = rest.strip_suffix(')')?.split(',');
    let base = parts.next()?;
    let mut address = sum(displacement, symbol)?;
    if base == "%rip" {
        // The assembler works out the distance to a symbol. A number is relative to nothing here.
        return if matches!(address, Expr::Const(_)) { None } else { Some(address) };
    }
    if !base.is_empty() {
        address = plus(register(base)?, address);
    }
    if let Some(index) = parts.next() {
        let scale = parts.next().map_or(Some(1), |scale| scale.parse().ok())?;
        address = plus(Expr::binary(BinaryOp::Mul, register(index)?, Expr::Const(scale)), address);
    }
    Some(address)
}

fn plus(left: Expr, right: Expr) -> Expr {
    match right {
        Expr::Const(value) => left.offset(value as i64),
        _ => Expr::binary(BinaryOp::Add, left, right),
    }
}

/// Numbers and at most one symbol, joined by `+` and `-`.
pub(crate) fn sum(mut text: &str, symbol: &SymbolLookup<'_>) -> Option<Expr> {
    let mut base = None;
    let mut total = 0_i64;
    while !text.is_empty() {
        let is_negative = text.starts_with('-');
        text = text.strip_prefix(['+', '-']).unwrap_or(text);
        let (term, rest) = text.split_at(text.find(['+', '-']).unwrap_or(text.len()));
        text = rest;
        let number = match term.strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16),
            None => term.parse(),
        };
        match number {
            Ok(number) if is_negative => total = total.wrapping_sub_unsigned(number),
            Ok(number) => total = total.wrapping_add_unsigned(number),
            Err(_) if is_negative || base.is_some() => return None,
            Err(_) => base = Some(symbol(term)?),
        }
    }
    Some(base.unwrap_or(Expr::Const(0)).offset(total))
}
