//! The handlers of the bytecodes, and where they keep the interpreter's state.
//!
//! Each handler ends with a jump through one table, so any can follow any other. The compiler must
//! therefore keep each variable in the same place at the start of all of them. That place is read
//! off the code of two handlers whose work is known, which needs neither symbols nor debug info.

use std::collections::BTreeMap;
use std::ops::Range;

use callscope_code::{Code, Control, Instruction, Store};
use callscope_model::{BinaryOp, Expr, FileAddress, UnaryOp};
use callscope_sites::pointer_at;

use crate::release::Release;
use crate::sum::Sum;

const OPCODES: u64 = 256;
/// The handlers that are followed are a few dozen instructions long, and branch two or three times.
const LONGEST_PATH: usize = 64;
const MOST_PATHS: usize = 32;
/// In usual builds a handler reaches less than a thousand instructions.
const MOST_REACHED: usize = 20_000;

/// The address of each opcode's handler.
pub(crate) struct Table(Vec<FileAddress>);

impl Table {
    /// The table is the one that `evaluate` refers to, and that leads back into it. Not all of it
    /// does, as rare handlers are moved to a cold part.
    pub fn find(code: Code<'_>, evaluate: &Range<FileAddress>) -> Option<Table> {
        let ranges = code.elf.code_ranges();
        let is_code = |address: &FileAddress| ranges.iter().any(|range| range.contains(address));
        let table_at = |start: FileAddress| {
            let handler = |opcode| pointer_at(code.elf, start + 8 * opcode).filter(is_code);
            let handlers: Vec<FileAddress> = (0..OPCODES).map(handler).collect::<Option<_>>()?;
            let inside = handlers.iter().filter(|handler| evaluate.contains(handler)).count();
            (inside > handlers.len() / 4).then_some(Table(handlers))
        };
        code.instructions_in(evaluate).filter_map(|it| it.mentions).find_map(table_at)
    }

    pub fn handler(&self, opcode: u8) -> FileAddress {
        self.0[usize::from(opcode)]
    }

    /// The handlers of these opcodes, each once.
    pub fn handlers(&self, opcodes: &[u8]) -> Vec<FileAddress> {
        let mut handlers: Vec<FileAddress> = opcodes.iter().map(|it| self.handler(*it)).collect();
        handlers.sort_unstable();
        handlers.dedup();
        handlers
    }

    /// The instructions that a handler can run before the next begins, in order of address.
    pub fn reached_from(&self, code: Code<'_>, opcode: u8) -> Vec<Instruction> {
        let start = self.handler(opcode);
        let mut reached = BTreeMap::new();
        let mut waiting = vec![start];
        while let Some(from) = waiting.pop() {
            for instruction in code.instructions_from(from) {
                let address = instruction.address;
                let is_other_handler = address != start && self.0.contains(&address);
                if is_other_handler
                    || reached.len() == MOST_REACHED
                    || reached.insert(address, instruction).is_some()
                {
                    break;
                }
                if let Control::Branch(to) | Control::Jump(to) = instruction.control {
                    waiting.push(to);
                }
                if !instruction.control.falls_through() {
                    break;
                }
            }
        }
        reached.into_values().collect()
    }
}

/// The interpreter's variables at the start of any handler.
#[derive(Debug)]
pub(crate) struct State {
    pub frame: Expr,
    /// Points just past the top of the frame's stack of values.
    pub stack_pointer: Expr,
    /// The bytecode's argument.
    pub oparg: Expr,
}

impl State {
    /// `LOAD_FAST` pushes `frame->localsplus[oparg]`. `LOAD_CONST` pushes item `oparg` of a tuple,
    /// and must agree.
    pub fn find(code: Code<'_>, table: &Table, release: &Release) -> Option<State> {
        let pushes = |opcode, offset| {
            let stores = stores_from(code, table.handler(opcode));
            Vec::from_iter(stores.iter().filter_map(|store| Push::of(store, offset)))
        };
        let constants = pushes(release.opcodes.load_const, release.tuple_items);
        let is_confirmed = |local: &Push| {
            let agrees = |it: &Push| it.index == local.index && it.to == local.to;
            [&local.base, &local.index, &local.to].into_iter().all(is_variable)
                && constants.iter().any(agrees)
        };
        // GCC works from the frame's address. Clang keeps that of its locals.
        let (local, offset) = [release.frame.locals, 0].into_iter().find_map(|offset| {
            Some((
                pushes(release.opcodes.load_fast, offset).into_iter().find(is_confirmed)?,
                offset,
            ))
        })?;
        Some(State {
            frame: local.base.offset(offset - release.frame.locals),
            stack_pointer: local.to,
            oparg: Expr::Unary(UnaryOp::ZeroExtend(4), local.index.into()),
        })
    }
}

/// A store of the form `*to = base->items[index]`.
struct Push {
    to: Expr,
    base: Expr,
    index: Expr,
}

impl Push {
    /// `offset` is that of the items.
    fn of(store: &Store, offset: i64) -> Option<Push> {
        let mut value = store.value.as_ref()?;
        // A reference may be given a tag on the way.
        while let Expr::Binary(BinaryOp::Or | BinaryOp::And, untagged, _) = value {
            value = untagged;
        }
        let Expr::Load(source, 8) = value else { return None };
        let source = Sum::of(source);
        let destination = Sum::of(&store.address);
        if store.size != 8 || source.constant != offset || destination.constant != 0 {
            return None;
        }
        let (base, index) = source.base_and_index()?;
        Some(Push { to: destination.base()?.clone(), base: base.clone(), index: index.clone() })
    }
}

/// Whether it is a register, or a slot in the frame of the C function.
pub(crate) fn is_variable(expr: &Expr) -> bool {
    match expr {
        Expr::Reg(_) => true,
        Expr::Load(address, _) => matches!(Sum::of(address).base(), Some(Expr::Reg(_))),
        _ => false,
    }
}

/// What a handler stores on each of its ways, up to the next handler or the first call.
fn stores_from(code: Code<'_>, handler: FileAddress) -> Vec<Store> {
    let mut stores = Vec::new();
    let mut waiting = vec![(Vec::new(), handler)];
    for _ in 0..MOST_PATHS {
        let Some((mut path, mut next)) = waiting.pop() else { break };
        while path.len() < LONGEST_PATH
            && let Some(instruction) = code.instructions_from(next).next()
        {
            next = instruction.end();
            match instruction.control {
                Control::Next => path.push(instruction.address),
                Control::Jump(to) => next = to,
                Control::Branch(to) => waiting.insert(0, (path.clone(), to)),
                _ => break,
            }
        }
        stores.extend(code.stores(&path));
    }
    stores
}
