//! Follows the addresses that code builds in registers, most often with an `adrp` and an `add`.
//!
//! It reads straight on past branches. So an address that it gives is one that the code may name.

use callscope_code::module::{Access, Use};
use callscope_model::FileAddress;

use crate::INSTRUCTION;
use crate::decode::{Op, Operands, Register, words};

/// The last register that a call may change, but for the link.
const LAST_CALLER_SAVED: usize = 18;

/// What each register is known to hold.
#[derive(Default)]
pub(crate) struct Addresses([Option<FileAddress>; 31]);

impl Addresses {
    pub fn get(&self, register: Register) -> Option<FileAddress> {
        *self.0.get(usize::from(register))?
    }

    /// Passes an instruction. Returns the address that it takes, or loads from or stores to.
    pub fn step(&mut self, op: &Op, operands: &Operands) -> Option<FileAddress> {
        let (named, kept) = match *op {
            Op::Address { to, target, is_page } => {
                ((!is_page).then_some(target), Some((to, target)))
            }
            Op::AddConstant { to, from, wide: true, value, .. } => {
                let sum = self.get(from).map(|page| page.offset(value));
                (sum, sum.map(|sum| (to, sum)))
            }
            Op::Transfer(transfer) => {
                let parts = self.get(transfer.base).zip(transfer.distance());
                (parts.map(|(page, distance)| page.offset(distance)), None)
            }
            Op::Literal { target, .. } => (Some(target), None),
            _ => (None, None),
        };
        for (register, known) in (0..).zip(&mut self.0) {
            if known.is_some() && operands.changes(register) {
                *known = None;
            }
        }
        if op.is_call() {
            self.0[..=LAST_CALLER_SAVED].fill(None);
        }
        if let Some((register, value)) = kept
            && let Some(known) = self.0.get_mut(usize::from(register))
        {
            *known = Some(value);
        }
        named
    }
}

/// Each address that some code names, with what it does there.
pub(crate) fn uses(bytes: &[u8], start: FileAddress) -> impl Iterator<Item = Use> {
    let mut known = Addresses::default();
    words(bytes, start).filter_map(move |(address, word)| {
        let op = word.decode(address);
        let named = known.step(&op, &Operands::of(word, &op));
        let (target, access) = match op {
            Op::Jump { target, links: true } => {
                (target, Access::Call { next: address + INSTRUCTION })
            }
            Op::Jump { target, .. } | Op::Branch { target, .. } => (target, Access::Jump),
            _ => (named?, Access::Other),
        };
        Some(Use { address, target, access })
    })
}
