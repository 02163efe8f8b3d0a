//! C's operators on integers and pointers.

use callscope_model::{BinaryOp, Expr, Shape};

use super::evaluate::{Evaluated, Evaluator};
use super::logic::{self, FALSE};
use super::operand::{Integer, Operand, Ty, Word, fold};
use crate::spec::term::{Infix, Prefix, Term};

impl Evaluator<'_> {
    pub fn prefix(&self, prefix: Prefix, operand: &Operand) -> Evaluated {
        if prefix == Prefix::Deref {
            let (ty, _, address) = self.elements(operand)?;
            return Ok(Operand::in_memory(ty, address));
        }
        let (integer, word) = self.integer(operand)?;
        if prefix == Prefix::Not {
            return Ok(truth(word.map(logic::not)));
        }
        Ok(Operand::value(promoted(integer).ty(), word.map(|word| negated(prefix, word))))
    }

    pub fn infix(&mut self, infix: Infix, left: &Term, right: &Term) -> Evaluated {
        if let Some(test) = self.text_comparison(infix, left, right)? {
            return Ok(truth(test));
        }
        let first = self.evaluate(left);
        let right = self.evaluate(right);
        // The right side may have brought the enumerator that the left side names.
        let first = first.or_else(|error| match left {
            Term::Name { .. } => self.evaluate(left),
            _ => Err(error),
        });
        let mut left = first?;
        let mut right = right?;
        if infix == Infix::Add && self.elements(&right).is_ok() {
            std::mem::swap(&mut left, &mut right);
        }
        let (left_type, a) = self.integer(&left)?;
        let (right_type, b) = self.integer(&right)?;
        let words = a.and_then(|a| Ok((a, b?)));
        if let (Infix::Add | Infix::Sub, Ok((target, stride, _))) = (infix, self.elements(&left)) {
            let stride = Expr::Const(stride);
            return Ok(if infix == Infix::Sub && self.elements(&right).is_ok() {
                let distance = words.map(|(a, b)| fold(BinaryOp::Sub, a, b));
                Operand::value(
                    Integer::LONG.ty(),
                    distance.map(|d| fold(BinaryOp::DivSigned, d, stride)),
                )
            } else {
                let op = if infix == Infix::Add { BinaryOp::Add } else { BinaryOp::Sub };
                let moved = words.map(|(a, b)| fold(op, a, fold(BinaryOp::Mul, b, stride)));
                Operand::value(Ty::Pointer(target.into()), moved)
            });
        }
        let word = words.map(|(a, b)| applied(infix, (left_type, a), (right_type, b)));
        if infix.gives_truth() {
            return Ok(truth(word));
        }
        Ok(Operand::value(operand_type(infix, left_type, right_type).ty(), word))
    }
}

/// The type that an integer has once an operator has been applied to it.
pub(crate) fn promoted(integer: Integer) -> Integer {
    common_type(integer, Integer::INT)
}

/// `-word` or `~word`.
pub(crate) fn negated(prefix: Prefix, word: Expr) -> Expr {
    if prefix == Prefix::Negate {
        fold(BinaryOp::Sub, Expr::Const(0), word)
    } else {
        fold(BinaryOp::Xor, Expr::Const(u64::MAX), word)
    }
}

/// The type that an operator works in, which is also its result's unless it gives a truth value.
pub(crate) fn operand_type(infix: Infix, left: Integer, right: Integer) -> Integer {
    if matches!(infix, Infix::Shl | Infix::Shr) { promoted(left) } else { common_type(left, right) }
}

/// An operator on two integers, each extended to 64 bits. It is computed now if both are constants.
pub(crate) fn applied(infix: Infix, left: (Integer, Expr), right: (Integer, Expr)) -> Expr {
    let common = operand_type(infix, left.0, right.0);
    let convert = |(from, word): (Integer, Expr)| {
        if from.signed && !common.signed { common.extend(word) } else { word }
    };
    operate(infix, common.signed, convert(left), convert(right))
}

/// C's usual arithmetic conversions.
fn common_type(left: Integer, right: Integer) -> Integer {
    let size = left.size.max(right.size).max(Integer::INT.size);
    Integer { size, signed: [left, right].iter().all(|side| side.signed || side.size < size) }
}

fn operate(infix: Infix, signed: bool, left: Expr, right: Expr) -> Expr {
    let by_sign = |if_signed, otherwise| if signed { if_signed } else { otherwise };
    let less = by_sign(BinaryOp::LtSigned, BinaryOp::LtUnsigned);
    let at_most = by_sign(BinaryOp::LeSigned, BinaryOp::LeUnsigned);
    let is_true = |word| fold(BinaryOp::Ne, word, FALSE);
    let op = match infix {
        Infix::Or => return logic::or(left, is_true(right)),
        Infix::And => return Expr::select(left, is_true(right), FALSE),
        Infix::Gt => return fold(less, right, left),
        Infix::Ge => return fold(at_most, right, left),
        Infix::Lt => less,
        Infix::Le => at_most,
        Infix::Eq | Infix::Like => BinaryOp::Eq,
        Infix::Ne => BinaryOp::Ne,
        Infix::BitOr => BinaryOp::Or,
        Infix::BitXor => BinaryOp::Xor,
        Infix::BitAnd => BinaryOp::And,
        Infix::Shl => BinaryOp::Shl,
        Infix::Shr => by_sign(BinaryOp::Sar, BinaryOp::Shr),
        Infix::Add => BinaryOp::Add,
        Infix::Sub => BinaryOp::Sub,
        Infix::Mul => BinaryOp::Mul,
        Infix::Div => by_sign(BinaryOp::DivSigned, BinaryOp::DivUnsigned),
        Infix::Rem => by_sign(BinaryOp::RemSigned, BinaryOp::RemUnsigned),
    };
    fold(op, left, right)
}

/// `test` must give 0 or 1.
fn truth(test: Word) -> Operand {
    Operand::value(Ty::Shown(Shape::Bool { size: 1 }), test)
}
