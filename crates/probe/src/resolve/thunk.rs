//! C++ thunks, through which a virtual method is called for a second or a virtual base.
//!
//! A thunk moves `this` and goes on to the method. When GCC optimises, it may put a copy of a small
//! method in the thunk instead, with no debug info. A call of that thunk is a call of the method.

use callscope_elf::{Elf, Symbol};
use callscope_model::{BinaryOp, Expr, FileAddress};
use callscope_names::source_name;

use super::object::Object;

pub(super) struct Thunk<'a> {
    entry: FileAddress,
    /// The method that it stands for.
    pub method: &'a Symbol,
    /// What it adds to `this` first.
    offset: i64,
    /// Where in the virtual table it then finds more to add.
    in_table: Option<i64>,
}

impl<'a> Thunk<'a> {
    /// Reads a name of the form `_ZTh OFFSET _ METHOD` or `_ZTv OFFSET _ OFFSET _ METHOD`, as the
    /// Itanium C++ ABI mangles a thunk.
    pub fn of(elf: &'a Elf, symbol: &Symbol) -> Option<Thunk<'a>> {
        let (kind, rest) = symbol.name.strip_prefix("_ZT")?.split_at_checked(1)?;
        let (offset, in_table, method) = match kind {
            "h" => split_number(rest).map(|(offset, method)| (offset, None, method))?,
            "v" => {
                let (offset, rest) = split_number(rest)?;
                split_number(rest).map(|(in_table, method)| (offset, Some(in_table), method))?
            }
            _ => return None,
        };
        let method = elf.symbols_named(&format!("_Z{method}")).next()?;
        Some(Thunk { entry: symbol.address, method, offset, in_table })
    }

    /// Whether it does the method's work itself, and no debug info says so.
    pub fn holds_copy(&self, object: &Object) -> bool {
        let elf = &object.elf;
        let Some(own) = elf.function_at(self.entry) else { return false };
        let name = source_name(&self.method.name);
        let is_method = |to| elf.symbols_at(to).iter().any(|it| source_name(&it.name) == name);
        let is_stub = |to| elf.sections().iter().any(|it| it.is_plt() && it.range().contains(&to));
        let mut targets =
            object.code().instructions_in(&own.range).filter_map(|it| it.control.target());
        // In a library, a thunk that does nothing but jump to a PLT stub leads to the method.
        let may_lead_on = |to| is_method(to) || self.method.exported && is_stub(to);
        !targets.any(may_lead_on) && object.subprogram(self.entry).is_none()
    }

    /// The method's `this`, given the thunk's.
    pub fn adjust(&self, this: Expr) -> Expr {
        let this = this.offset(self.offset);
        match self.in_table {
            Some(at) => Expr::binary(BinaryOp::Add, this.clone(), this.load(8).offset(at).load(8)),
            None => this,
        }
    }
}

/// A number that ends in `_` and has `n` for its minus sign, and what follows it.
fn split_number(text: &str) -> Option<(i64, &str)> {
    let (number, rest) = text.split_once('_')?;
    Some((number.replace('n', "-").parse().ok()?, rest))
}
