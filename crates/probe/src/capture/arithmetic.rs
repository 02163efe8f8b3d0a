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
        let result = common_type(integer, Integer::INT);
        let (op, constant) = match prefix {
            Prefix::Not => return Ok(truth(word.map(logic::not))),
            Prefix::Negate => (BinaryOp::Sub, 0),
            _ => (BinaryOp::Xor, u64::MAX),
        };
        Ok(Operand::value(result.ty(), word.map(|word| fold(op, Expr::Const(constant), word))))
    }

    pub fn infix(&mut self, infix: Infix, left: &Term, right: &Term) -> Evaluated {
        if let Some(test) = self.text_comparison(infix, left, right)? {
            return Ok(truth(test));
        }
        let (first, right) = (self.evaluate(left), self.evaluate(right));
        // The right side may have brought the enumerator that the left side names.
        let first = first.or_else(|error| match left {
            Term::Name { .. } => self.evaluate(left),
            _ => Err(error),
        });
        let (mut left, mut right) = (first?, right?);
        if infix == Infix::Add && self.elements(&right).is_ok() {
            std::mem::swap(&mut left, &mut right);
        }
        let ((left_type, a), (right_type, b)) = (self.integer(&left)?, self.integer(&right)?);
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
        let is_shift = matches!(infix, Infix::Shl | Infix::Shr);
        let common = common_type(left_type, if is_shift { Integer::INT } else { right_type });
        let convert = |word, from: Integer| {
            if from.signed && !common.signed { common.extend(word) } else { word }
        };
        let words = words.map(|(a, b)| (convert(a, left_type), convert(b, right_type)));
        let word = words.map(|(a, b)| operate(infix, common.signed, a, b));
        Ok(if infix.gives_truth() { truth(word) } else { Operand::value(common.ty(), word) })
    }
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
