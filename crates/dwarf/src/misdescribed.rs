//! Catches the ways in which compilers are known to describe a loop's variables wrongly.
//!
//! A debugger shows these wrong values. Here they are put right where the meaning is plain, and are
//! otherwise unavailable.

use std::iter::once;
use std::sync::Arc;

use callscope_model::{BinaryOp, Expr, FileAddress, Location, Storage, UnaryOp};
use gimli::constants as c;

use crate::counters::{begins_unevenly, divides, scales, stepped_register};
use crate::die::Die;
use crate::flow::Flow;
use crate::location_list::{self, LocationList};
use crate::loops::{Loop, Loops};
use crate::operand::Reason;
use crate::{Compiler, Dwarf, Subprogram, Variable};

const LOST_IN_VECTORS: Reason = "the compiler does not follow it through a vectorised loop";
const FIRST_VALUE_ONLY: Reason = "the compiler gives only its value from before a loop";
const CONTRADICTORY: Reason = "the compiler's places for it in this loop disagree";

/// LLVM unrolls no loop to more instructions than this.
const LARGEST_UNROLLED: usize = 1024;
/// A counter's list is no longer than this.
const MAX_ENTRIES: usize = 64;
/// A type is named through no more typedefs and qualifiers than this.
const MAX_ALIASES: usize = 16;

/// One variable at one instruction of optimised code.
pub(crate) struct Check<'a> {
    pub dwarf: &'a Dwarf,
    pub variable: &'a Variable,
    pub die: &'a Die<'a>,
    pub function: &'a Subprogram,
    pub address: FileAddress,
}

impl Check<'_> {
    pub fn apply(&self, location: Location) -> Result<Location, Reason> {
        let loops = self.dwarf.loops.get(self.function.die, || {
            let flow = Flow::read(&self.dwarf.elf, self.function);
            Arc::new(flow.as_ref().map(Loops::of).unwrap_or_default())
        });
        match self.function.compiler {
            Compiler::Gcc => self.for_gcc(location, &loops),
            compiler if compiler.is_llvm() => self.for_llvm(location, &loops),
            _ => Ok(location),
        }
    }

    fn for_gcc(&self, location: Location, loops: &Loops) -> Result<Location, Reason> {
        let mut begun = loops.begun(self.address);
        match location {
            // When GCC has removed a counter, it may call the first value a constant.
            Location::Whole(Storage::Const(_))
                if !self.variable.is_parameter && begun.any(|it| self.may_change_in(it)) =>
            {
                Err(FIRST_VALUE_ONLY)
            }
            // It divides the distance that a register has gone by its step, as if that were never
            // negative.
            Location::Whole(Storage::Value(value)) => {
                let steps_down = |by: u64| {
                    let mut decrements = loops.begun(self.address).flat_map(|it| &it.decrements);
                    by > 1 && decrements.any(|amount| amount.is_multiple_of(by))
                };
                let signed = with_divisions(value, &|op, distance, by| match (op, &distance) {
                    (BinaryOp::DivUnsigned, Expr::Binary(BinaryOp::Add | BinaryOp::Sub, ..))
                        if steps_down(by) =>
                    {
                        (BinaryOp::DivSigned, distance)
                    }
                    _ => (op, distance),
                });
                Ok(Location::Whole(Storage::Value(signed)))
            }
            other => Ok(other),
        }
    }

    fn for_llvm(&self, location: Location, loops: &Loops) -> Result<Location, Reason> {
        if loops.begun(self.address).any(|it| it.is_vectorised && self.is_left(&location, it)) {
            return Err(LOST_IN_VECTORS);
        }
        let Location::Whole(Storage::Value(value)) = location else { return Ok(location) };
        let unrollable =
            loops.innermost(self.address).filter(|it| it.instructions <= LARGEST_UNROLLED);
        if unrollable.is_some_and(|it| self.is_stale(&value, it)) {
            return Err(CONTRADICTORY);
        }
        // LLVM masks a 32-bit register and then divides it, as if that were never negative.
        let signed = with_divisions(value, &|op, dividend, _| match op == BinaryOp::DivSigned
            && is_masked_register(&dividend)
        {
            true => (op, Expr::Unary(UnaryOp::SignExtend(4), Box::new(dividend))),
            false => (op, dividend),
        });
        Ok(Location::Whole(Storage::Value(signed)))
    }

    /// LLVM's vectoriser drops all that was known of a loop's variables, so each keeps the location
    /// that it had before the loop, and a constant keeps it afterwards too.
    fn is_left(&self, location: &Location, vectorised: &Loop) -> bool {
        let is_inside = vectorised.contains(self.address);
        let is_unmoved = |storage: &Storage| match storage {
            Storage::Const(_) | Storage::Value(Expr::Const(_) | Expr::Address(_)) => true,
            Storage::Value(value) => is_inside && !vectorised.effects.reach(value),
            _ => false,
        };
        let is_unmoved = match location {
            Location::Whole(storage) => is_unmoved(storage),
            Location::Pieces(pieces) => pieces.iter().any(|(storage, _)| is_unmoved(storage)),
            Location::Unavailable(_) => false,
        };
        is_unmoved
            && self.may_change_in(vectorised)
            && (is_inside || self.described(vectorised.head) == *location)
            && !self.describes_changes_in(vectorised)
    }

    /// A loop in which some variable moves has not been through the vectoriser: it may copy structs.
    fn describes_changes_in(&self, looped: &Loop) -> bool {
        self.dwarf.described_loops.get(looped.head, || {
            let function = self.die.at(self.function.die);
            let mut lists = function.iter().flat_map(location_list::of_variables);
            lists.any(|(_, list)| list.starts().any(|at| at != looped.head && looped.contains(at)))
        })
    }

    /// When LLVM replaces a counter by a cheaper one, it corrects the counter's location at the
    /// loop's head at most. Later locations then add their steps to the wrong register.
    fn is_stale(&self, value: &Expr, looped: &Loop) -> bool {
        let list = self.die.value(c::DW_AT_location);
        let Some(list) = list.and_then(|it| LocationList::read(self.die, it).ok()) else {
            return false;
        };
        let value_at = |address| match self.described(address) {
            Location::Whole(Storage::Value(value)) => Some(value),
            _ => None,
        };
        let changes = list.starts().filter(|at| looped.contains(*at));
        let turns: Vec<Expr> = once(looped.head).chain(changes).filter_map(value_at).collect();
        let is_uncorrected = stepped_register(value).is_some_and(|register| {
            match value_at(looped.head) {
                Some(first) => scales(&first) && first.contains(&|part| part == register),
                // Another copy of the loop shows that the counter was replaced.
                None => list.starts().take(MAX_ENTRIES).filter_map(value_at).any(|it| divides(&it)),
            }
        });
        is_uncorrected || !divides(value) && begins_unevenly(&turns)
    }

    fn may_change_in(&self, looped: &Loop) -> bool {
        let scope = self.variable.scope.and_then(|scope| self.die.at(scope));
        let is_in_scope = |it: Die| it.ranges().iter().any(|code| code.contains(&looped.latch));
        scope.is_none_or(is_in_scope) && !self.is_declared_const()
    }

    fn is_declared_const(&self) -> bool {
        let lineage = self.die.clone().lineage();
        let declared = lineage.holder(c::DW_AT_type).and_then(|it| it.follow(c::DW_AT_type));
        let aliases = std::iter::successors(declared, |ty| {
            let is_alias = matches!(ty.tag(), c::DW_TAG_typedef | c::DW_TAG_restrict_type);
            is_alias.then(|| ty.follow(c::DW_AT_type)).flatten()
        });
        aliases.take(MAX_ALIASES).any(|ty| ty.tag() == c::DW_TAG_const_type)
    }

    fn described(&self, address: FileAddress) -> Location {
        self.dwarf.described_location(self.variable, self.function, address)
    }
}

/// The low half of a register, perhaps plus a constant.
fn is_masked_register(value: &Expr) -> bool {
    match value {
        Expr::Binary(BinaryOp::Add, base, by) if matches!(**by, Expr::Const(_)) => {
            is_masked_register(base)
        }
        Expr::Binary(BinaryOp::And, _, mask) => **mask == Expr::Const(u32::MAX.into()),
        _ => false,
    }
}

/// Lets `change` alter the operator and the dividend of each division by a constant.
fn with_divisions(value: Expr, change: &dyn Fn(BinaryOp, Expr, u64) -> (BinaryOp, Expr)) -> Expr {
    match value {
        Expr::Unary(op, operand) => Expr::Unary(op, Box::new(with_divisions(*operand, change))),
        Expr::Binary(op, left, right) => {
            let (left, right) = (with_divisions(*left, change), with_divisions(*right, change));
            let (op, left) = match (op, &right) {
                (BinaryOp::DivSigned | BinaryOp::DivUnsigned, Expr::Const(by)) => {
                    change(op, left, *by)
                }
                _ => (op, left),
            };
            Expr::binary(op, left, right)
        }
        other => other,
    }
}
