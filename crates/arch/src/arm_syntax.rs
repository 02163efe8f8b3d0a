//! arm64's operands as its assembler writes them, which is how the notes of markers give their
//! arguments.

use callscope_model::{BinaryOp, Expr, Storage, UnaryOp};

use crate::SymbolLookup;
use crate::arm64::named;
use crate::att_syntax::sum;

/// Where an operand is. `None` if it is not understood, or names an unknown symbol.
pub(crate) fn operand(text: &str, symbol: &SymbolLookup<'_>) -> Option<Storage> {
    if let Some(inside) = text.strip_prefix('[') {
        return address(inside.strip_suffix(']')?, symbol).map(Storage::Memory);
    }
    if let Some(number) = text.strip_prefix(['v', 'q', 'd', 's', 'h'])
        && let Ok(number @ 0..32) = number.parse()
    {
        return Some(Storage::Vector(number));
    }
    register(text).or_else(|| sum(text.trim_start_matches('#'), symbol)).map(Storage::Value)
}

fn register(name: &str) -> Option<Expr> {
    match name {
        "xzr" | "wzr" => Some(Expr::Const(0)),
        _ => named(name).map(|named| Expr::Reg(named.register)),
    }
}

/// `BASE`, `BASE,OFFSET`, `BASE,:lo12:SYMBOL` or `BASE,INDEX,EXTENSION SHIFT`.
fn address(text: &str, symbol: &SymbolLookup<'_>) -> Option<Expr> {
    let mut parts = text.split(',').map(|part| part.trim().trim_start_matches('#'));
    let base = register(parts.next()?)?;
    let Some(second) = parts.next() else { return Some(base) };
    if let Some(name) = second.strip_prefix(":lo12:") {
        // The base holds the rest of that same address.
        return sum(name, symbol);
    }
    let Some(index) = register(second) else {
        let Expr::Const(offset) = sum(second, symbol)? else { return None };
        return Some(base.offset(offset as i64));
    };
    let modifier = parts.next().unwrap_or("lsl");
    let (extension, shift) = modifier.split_once(' ').unwrap_or((modifier, "0"));
    let index = match extension {
        "lsl" | "sxtx" => index,
        "sxtw" => Expr::Unary(UnaryOp::SignExtend(4), index.into()),
        "uxtw" => Expr::Unary(UnaryOp::ZeroExtend(4), index.into()),
        _ => return None,
    };
    let shift = Expr::Const(shift.trim_start_matches('#').parse().ok()?);
    Some(Expr::binary(BinaryOp::Add, base, Expr::binary(BinaryOp::Shl, index, shift)))
}
