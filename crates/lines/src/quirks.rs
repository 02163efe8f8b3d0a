//! The ways in which compilers are known to describe a loop's variables wrongly.
//!
//! A debugger shows these wrong values. A quirk only ever withholds one: it never makes a value of
//! its own. Each has a reproducer under its name in `tests/fixtures/quirks`. The list is closed,
//! unless a new entry comes with a reproducer and its compiler's versions.

use std::iter::once;
use std::ops::RangeFrom;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use callscope_code::{Code, Graph, Loop, Loops, epilogue};
use callscope_dwarf::{Compiler, DieId, Dwarf, Subprogram, Variable};
use callscope_model::{BinaryOp, Expr, FileAddress, Location, Storage, UnaryOp};
use rustc_hash::FxHashMap;

use crate::counters::{begins_unevenly, divides, scales, stepped_register};
use crate::slots::reads_own_frame;

/// LLVM unrolls no loop to more instructions than this.
const LARGEST_UNROLLED: usize = 1024;
/// A counter's list of locations is no longer than this.
const MAX_ENTRIES: usize = 64;

/// One fault of one family of compilers.
struct Quirk {
    name: &'static str,
    is_of: fn(Compiler) -> bool,
    /// The major versions that may have it: from the one that brought the optimisation on, as none
    /// is known to have mended it. A compiler that does not state its version counts as one of them.
    versions: RangeFrom<u32>,
    judge: fn(&Case<'_>, &Location) -> Verdict,
}

/// What a quirk makes of the location that the compiler gives.
enum Verdict {
    Unaffected,
    /// It is unavailable, for this reason.
    Withheld(&'static str),
    /// It is unavailable at the hits where this is zero.
    WithheldUnless(Expr),
}

const QUIRKS: [Quirk; 5] = [
    Quirk { name: "gcc-removed-counter", is_of: is_gcc, versions: 4.., judge: removed_counter },
    Quirk { name: "gcc-unsigned-distance", is_of: is_gcc, versions: 4.., judge: unsigned_distance },
    Quirk {
        name: "llvm-vectorised",
        is_of: Compiler::is_llvm,
        versions: 3..,
        judge: left_by_vectoriser,
    },
    Quirk {
        name: "llvm-stale-counter",
        is_of: Compiler::is_llvm,
        versions: 13..,
        judge: stale_counter,
    },
    Quirk {
        name: "llvm-masked-dividend",
        is_of: Compiler::is_llvm,
        versions: 13..,
        judge: masked_dividend,
    },
];

fn is_gcc(compiler: Compiler) -> bool {
    compiler == Compiler::Gcc
}

/// When GCC has removed a counter, it may call the first value a constant.
fn removed_counter(case: &Case<'_>, location: &Location) -> Verdict {
    if matches!(location, Location::Whole(Storage::Const(_)))
        && !case.variable.is_parameter
        && case.begun_loops().any(|it| case.may_change_in(it))
    {
        return Verdict::Withheld("the compiler gives only its value from before a loop");
    }
    Verdict::Unaffected
}

/// GCC divides the distance that a register has gone by its step, as if that were never negative.
fn unsigned_distance(case: &Case<'_>, location: &Location) -> Verdict {
    let steps_down = |by: u64| {
        let mut decrements = case.begun_loops().flat_map(|it| &it.decrements);
        by > 1 && decrements.any(|amount| amount.is_multiple_of(by))
    };
    case.unless_sign_matters(location, &|op, distance, by| {
        let is_difference = matches!(distance, Expr::Binary(BinaryOp::Add | BinaryOp::Sub, ..));
        if op == BinaryOp::DivUnsigned && is_difference && steps_down(by) {
            (BinaryOp::DivSigned, distance)
        } else {
            (op, distance)
        }
    })
}

/// LLVM's vectoriser drops all that was known of a loop's variables, so each keeps the location
/// that it had before the loop, and a constant keeps it afterwards too.
fn left_by_vectoriser(case: &Case<'_>, location: &Location) -> Verdict {
    let is_left_by = |vectorised: &Loop| {
        let is_inside = vectorised.contains(case.address);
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
            && case.may_change_in(vectorised)
            && (is_inside || case.described(vectorised.head) == *location)
            && !case.describes_changes_in(vectorised)
    };
    if case.begun_loops().any(|it| it.is_vectorised && is_left_by(it)) {
        return Verdict::Withheld("the compiler does not follow it through a vectorised loop");
    }
    Verdict::Unaffected
}

/// When LLVM replaces a counter by a cheaper one, it corrects the counter's location at the loop's
/// head at most. Later locations then add their steps to the wrong register.
fn stale_counter(case: &Case<'_>, location: &Location) -> Verdict {
    let Location::Whole(Storage::Value(value)) = location else { return Verdict::Unaffected };
    let Some(looped) = case.facts.loops.innermost(case.address) else { return Verdict::Unaffected };
    if looped.instructions > LARGEST_UNROLLED {
        return Verdict::Unaffected;
    }
    let changes = case.dwarf.location_changes(case.variable);
    let value_at = |address| match case.described(address) {
        Location::Whole(Storage::Value(value)) => Some(value),
        _ => None,
    };
    let in_loop = changes.iter().copied().filter(|at| looped.contains(*at));
    let values: Vec<Expr> = once(looped.head).chain(in_loop).filter_map(value_at).collect();
    let is_uncorrected = |register| match value_at(looped.head) {
        Some(first) => scales(&first) && first.contains(&|part| part == register),
        // Another copy of the loop shows that the counter was replaced.
        None => {
            changes.iter().copied().take(MAX_ENTRIES).filter_map(value_at).any(|it| divides(&it))
        }
    };
    let is_stale = stepped_register(value).is_some_and(is_uncorrected)
        || !divides(value) && begins_unevenly(&values);
    if is_stale && !changes.is_empty() {
        return Verdict::Withheld("the compiler's places for it in this loop disagree");
    }
    Verdict::Unaffected
}

/// LLVM masks a 32-bit register and then divides it, as if that were never negative.
fn masked_dividend(case: &Case<'_>, location: &Location) -> Verdict {
    case.unless_sign_matters(location, &|op, dividend, _| {
        if op == BinaryOp::DivSigned && is_masked_register(&dividend) {
            (op, Expr::Unary(UnaryOp::SignExtend(4), Box::new(dividend)))
        } else {
            (op, dividend)
        }
    })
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

/// Given the operator, the dividend and the divisor of a division, another operator and dividend.
type Rewrite<'a> = dyn Fn(BinaryOp, Expr, u64) -> (BinaryOp, Expr) + 'a;

/// Rewrites each division by a constant.
fn with_divisions(value: Expr, rewrite: &Rewrite<'_>) -> Expr {
    match value {
        Expr::Unary(op, operand) => Expr::Unary(op, Box::new(with_divisions(*operand, rewrite))),
        Expr::Binary(op, left, right) => {
            let left = with_divisions(*left, rewrite);
            let right = with_divisions(*right, rewrite);
            let (op, left) = match (op, &right) {
                (BinaryOp::DivSigned | BinaryOp::DivUnsigned, Expr::Const(by)) => {
                    rewrite(op, left, *by)
                }
                _ => (op, left),
            };
            Expr::binary(op, left, right)
        }
        other => other,
    }
}

/// What the quirks need to know of one function.
struct Facts {
    loops: Loops,
    /// The instructions at which the frame has been given up, sorted.
    released: Vec<FileAddress>,
    /// Every address at which some variable gets a new location.
    changes: OnceLock<Vec<FileAddress>>,
}

/// One variable at one instruction of optimised code.
struct Case<'a> {
    dwarf: &'a Dwarf,
    facts: &'a Facts,
    variable: &'a Variable,
    function: &'a Subprogram,
    address: FileAddress,
}

impl Case<'_> {
    fn begun_loops(&self) -> impl Iterator<Item = &Loop> {
        self.facts.loops.begun(self.address)
    }

    fn described(&self, address: FileAddress) -> Location {
        self.dwarf.location(self.variable, self.function, address)
    }

    fn may_change_in(&self, looped: &Loop) -> bool {
        self.dwarf.is_in_scope(self.variable, looped.latch)
            && !self.dwarf.is_declared_const(self.variable)
    }

    /// A loop in which some variable moves has not been through the vectoriser: it may copy structs.
    fn describes_changes_in(&self, looped: &Loop) -> bool {
        let changes = self.facts.changes.get_or_init(|| {
            let variables = self.dwarf.moving_variables(self.function);
            variables.into_iter().flat_map(|(_, changes)| changes).collect()
        });
        changes.iter().any(|at| *at != looped.head && looped.contains(*at))
    }

    /// Withholds the compiler's value whenever it would be another one if its divisions minded the
    /// sign, as `signed` makes them do.
    fn unless_sign_matters(&self, location: &Location, signed: &Rewrite<'_>) -> Verdict {
        let Location::Whole(Storage::Value(value)) = location else { return Verdict::Unaffected };
        let other = with_divisions(value.clone(), signed);
        if other == *value {
            return Verdict::Unaffected;
        }
        let mut difference = Expr::binary(BinaryOp::Xor, value.clone(), other);
        if let Some(size @ (1 | 2 | 4)) = self.dwarf.declared_size(self.variable) {
            difference = Expr::Unary(UnaryOp::ZeroExtend(size as u8), Box::new(difference));
        }
        Verdict::WithheldUnless(Expr::binary(BinaryOp::Eq, difference, Expr::Const(0)))
    }
}

/// Applies the quirks to the variables of one object.
#[derive(Default)]
pub(crate) struct Quirks {
    by_function: Mutex<FxHashMap<DieId, Arc<Facts>>>,
}

impl Quirks {
    /// What [`Dwarf::location`] gives, or less.
    pub fn location(
        &self,
        dwarf: &Dwarf,
        code: Code<'_>,
        variable: &Variable,
        function: &Subprogram,
        address: FileAddress,
    ) -> Location {
        let mut location = dwarf.location(variable, function, address);
        // Compilers still name a slot there, but a probe or an interrupt may have written over it.
        if reads_own_frame(&location, code.registers())
            && self.facts(code, function).released.binary_search(&address).is_ok()
        {
            return Location::Unavailable("the function has given up its frame".into());
        }
        let is_safe =
            matches!(location, Location::Unavailable(_) | Location::Whole(Storage::Memory(_)));
        if is_safe || !function.optimised || address == function.entry {
            return location;
        }
        let case = Case { dwarf, facts: &self.facts(code, function), variable, function, address };
        for quirk in &QUIRKS {
            let version = function.compiler_version;
            if !(quirk.is_of)(function.compiler)
                || version.is_some_and(|it| !quirk.versions.contains(&it))
            {
                continue;
            }
            location = match ((quirk.judge)(&case, &location), &location) {
                (Verdict::Withheld(reason), _) => Location::Unavailable(reason.into()),
                (Verdict::WithheldUnless(test), Location::Whole(Storage::Value(value))) => {
                    Location::Whole(Storage::Value(Expr::select(
                        test,
                        value.clone(),
                        Expr::fault(),
                    )))
                }
                _ => continue,
            };
            log::debug!("{} at {address:#x} is subject to the quirk {}", variable.name, quirk.name);
        }
        location
    }

    fn facts(&self, code: Code<'_>, function: &Subprogram) -> Arc<Facts> {
        let mut known = self.by_function.lock().unwrap_or_else(PoisonError::into_inner);
        let find = || {
            let graph = Graph::read(code, function.entry, &function.ranges, function.optimised);
            let registers = code.registers();
            let read = |graph: Graph| {
                let released =
                    epilogue::after_release(&graph, registers.stack_pointer, function.optimised);
                (Loops::of(&graph, registers), released)
            };
            let (loops, released) = graph.map(read).unwrap_or_default();
            Arc::new(Facts { loops, released, changes: OnceLock::new() })
        };
        Arc::clone(known.entry(function.die).or_insert_with(find))
    }
}
