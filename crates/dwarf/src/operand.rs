//! The values on a DWARF expression's stack, as plan expressions with a type.

use callscope_model::{BinaryOp, Expr, UnaryOp, interpret};

/// Why a value cannot be known, in words for the user.
pub(crate) type Reason = &'static str;

pub(crate) const TOO_COMPLEX: Reason = "its location is too complex to compute";

/// A probe runs the whole expression each time, and `DW_OP_dup` can double it at every step.
const MAX_NODES: usize = 96;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Address-sized. Division and comparison take it as signed, and the remainder as unsigned.
    Generic,
    /// An integer of this many bytes, kept extended to 64 bits.
    Signed(u8),
    Unsigned(u8),
    /// The bits of a floating-point number, which can be moved but not computed with.
    Float(u8),
}

impl Kind {
    fn extension(self) -> Option<UnaryOp> {
        match self {
            Kind::Signed(size @ ..8) => Some(UnaryOp::SignExtend(size)),
            Kind::Unsigned(size @ ..8) | Kind::Float(size @ ..8) => Some(UnaryOp::ZeroExtend(size)),
            _ => None,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Operand {
    pub expr: Expr,
    pub kind: Kind,
}

impl Operand {
    /// Takes the low bytes of `expr` as a value of this kind.
    pub fn new(expr: Expr, kind: Kind) -> Operand {
        let expr = match (kind.extension(), expr) {
            (None, expr) => expr,
            (Some(op), Expr::Const(value)) => Expr::Const(interpret::unary(op, value)),
            (Some(op), expr) => Expr::Unary(op, Box::new(expr)),
        };
        Operand { expr, kind }
    }

    pub fn generic(expr: Expr) -> Operand {
        Operand { expr, kind: Kind::Generic }
    }

    /// A constant of the same kind as this operand.
    pub fn like(&self, value: i64) -> Operand {
        Operand::new(Expr::Const(value as u64), self.kind)
    }

    pub fn integer(self) -> Result<Expr, Reason> {
        match self.kind {
            Kind::Float(_) => Err("it would take floating-point arithmetic to compute"),
            _ => Ok(self.expr),
        }
    }

    pub fn convert(self, to: Kind) -> Result<Operand, Reason> {
        if self.kind == to {
            return Ok(self);
        }
        let converted = Operand::new(self.integer()?, to);
        converted.clone().integer().map(|_| converted)
    }

    /// Applies the signed form of an operator, or the unsigned one if the operands' type says so.
    pub fn apply(self, op: BinaryOp, right: Operand) -> Result<Operand, Reason> {
        let kind = self.kind;
        let op = match (op, kind) {
            (BinaryOp::DivSigned, Kind::Unsigned(_)) => BinaryOp::DivUnsigned,
            (BinaryOp::RemSigned, Kind::Unsigned(_) | Kind::Generic) => BinaryOp::RemUnsigned,
            (BinaryOp::LtSigned, Kind::Unsigned(_)) => BinaryOp::LtUnsigned,
            (BinaryOp::LeSigned, Kind::Unsigned(_)) => BinaryOp::LeUnsigned,
            _ => op,
        };
        // A right shift brings in the bits above a narrow value, so they must suit the shift.
        let left = match (op, kind) {
            (BinaryOp::Shr, Kind::Signed(size)) => Operand::new(self.expr, Kind::Unsigned(size)),
            (BinaryOp::Sar, Kind::Unsigned(size)) => Operand::new(self.expr, Kind::Signed(size)),
            _ => self,
        };
        let expr = bounded(fold(op, left.integer()?, right.integer()?)?)?;
        use BinaryOp::{Eq, LeSigned, LeUnsigned, LtSigned, LtUnsigned, Ne};
        let is_test = matches!(op, Eq | Ne | LtSigned | LeSigned | LtUnsigned | LeUnsigned);
        Ok(Operand::new(expr, if is_test { Kind::Generic } else { kind }))
    }

    pub fn absolute(self) -> Result<Operand, Reason> {
        let is_negative = self.clone().apply(BinaryOp::LtSigned, self.like(0))?;
        let negated = self.like(0).apply(BinaryOp::Sub, self.clone())?;
        let expr = bounded(Expr::select(is_negative.expr, negated.expr, self.expr))?;
        Ok(Operand { expr, kind: self.kind })
    }
}

/// A binary operation, worked out as far as its operands are constant.
pub(crate) fn fold(op: BinaryOp, left: Expr, right: Expr) -> Result<Expr, Reason> {
    Ok(match (op, left, right) {
        (BinaryOp::Shl | BinaryOp::Shr, _, Expr::Const(64..)) => Expr::Const(0),
        (BinaryOp::Sar, left, Expr::Const(64..)) => fold(op, left, Expr::Const(63))?,
        (_, Expr::Const(left), Expr::Const(right)) => {
            Expr::Const(interpret::binary(op, left, right).ok_or("its location divides by zero")?)
        }
        (BinaryOp::Add, other, Expr::Const(by)) | (BinaryOp::Add, Expr::Const(by), other) => {
            other.offset(by as i64)
        }
        (BinaryOp::Sub, left, Expr::Const(by)) => left.offset(by.wrapping_neg() as i64),
        (_, left, right) => Expr::binary(op, left, right),
    })
}

pub(crate) fn bounded(expr: Expr) -> Result<Expr, Reason> {
    fn nodes(expr: &Expr) -> usize {
        1 + expr.operands().map(nodes).sum::<usize>()
    }
    if nodes(&expr) > MAX_NODES { Err(TOO_COMPLEX) } else { Ok(expr) }
}
