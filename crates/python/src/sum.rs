//! An address as a sum of terms, so that it is recognised however the compiler has computed it.

use callscope_model::{BinaryOp, Expr};

/// Changes of width are ignored, as indexes and counts are small.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Sum {
    /// Each with its factor.
    terms: Vec<(Expr, u64)>,
    pub constant: i64,
}

impl Sum {
    pub fn of(expr: &Expr) -> Sum {
        let mut sum = Sum::default();
        sum.add(expr, 1);
        sum
    }

    fn add(&mut self, expr: &Expr, factor: u64) {
        match expr {
            Expr::Const(value) => {
                self.constant = self.constant.wrapping_add_unsigned(value.wrapping_mul(factor));
            }
            Expr::Unary(_, operand) => self.add(operand, factor),
            Expr::Binary(BinaryOp::Add, left, right) => {
                self.add(left, factor);
                self.add(right, factor);
            }
            Expr::Binary(BinaryOp::Mul, left, right) if let Expr::Const(by) = **right => {
                self.add(left, factor.wrapping_mul(by));
            }
            _ => self.terms.push((expr.clone(), factor)),
        }
    }

    /// The `BASE` of `BASE + constant`.
    pub fn base(&self) -> Option<&Expr> {
        match &self.terms[..] {
            [(base, 1)] => Some(base),
            _ => None,
        }
    }

    /// The `BASE` and the `INDEX` of `BASE + 8 * INDEX + constant`.
    pub fn base_and_index(&self) -> Option<(&Expr, &Expr)> {
        match &self.terms[..] {
            [(base, 1), (index, 8)] | [(index, 8), (base, 1)] => Some((base, index)),
            _ => None,
        }
    }
}
