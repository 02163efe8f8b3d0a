//! Finds the ways in which control leaves a function.

use callscope_arch::arm64;
use callscope_code::module::{Destination, Exit, Loop, Module as _, Obstacle, Outline};
use callscope_model::{BinaryOp, Expr, FileAddress, Reg};
use rustc_hash::FxHashMap;

use super::slots::Source;
use super::{Module, Part};
use crate::INSTRUCTION;
use crate::decode::{FRAME, Indirect, NOP, Op, Operands, Operation, Register, SP, Test, ZERO};

/// How many instructions may lie between the load of a new stack pointer and the jump that uses it.
const RESUME_DISTANCE: u64 = 8;
/// GCC's unwinder has the distance to the handler's frame in one of these.
const UNWINDERS_ADJUSTMENT: [Register; 2] = [4, 5];

impl Module {
    pub(super) fn find_outline(
        &self,
        entry: FileAddress,
        others: &[FileAddress],
    ) -> Result<Outline, Obstacle> {
        let home = self.parts.at(entry).filter(|_| self.word(entry).is_some());
        let home = home.ok_or(Obstacle::NotAnInstruction)?;
        let mut tracer =
            Tracer { module: self, entry, parts: vec![home], outline: Outline::default() };
        let others = others.iter().filter_map(|address| self.parts.at(*address));
        self.parts.relatives(home).chain(others).for_each(|part| tracer.include(part));
        while let Some(part) = tracer.parts.get(tracer.outline.ranges.len()).copied() {
            tracer.outline.ranges.push(part.range.clone());
            tracer.trace(part);
        }
        tracer.outline.drop_inner_exits();
        Ok(tracer.outline)
    }

    /// For each instruction that direct flow reaches from `root`, the least that it has on the stack.
    fn depths(&self, part: &Part, root: FileAddress) -> FxHashMap<FileAddress, i64> {
        let mut depths = FxHashMap::default();
        let mut pending = vec![(root, 0)];
        while let Some((address, depth)) = pending.pop() {
            let is_new = depths.get(&address).is_none_or(|known| depth < *known);
            if !is_new || !part.range.contains(&address) || self.layout(part).is_data(address) {
                continue;
            }
            // A loop that takes from the stack would otherwise be followed once for each turn.
            let depth = if depths.contains_key(&address) { 0 } else { depth };
            depths.insert(address, depth);
            let op = self.op(address);
            let after = self.growth(address).map_or(0, |growth| (depth + growth).max(0));
            pending.extend(op.jump_target().map(|target| (target, after)));
            if op.falls_through() || self.is_detour(address) {
                pending.push((address + INSTRUCTION, after));
            }
        }
        depths
    }

    /// At least how many bytes an instruction adds to the stack. `None` if it may drop the frame.
    fn growth(&self, address: FileAddress) -> Option<i64> {
        let word = self.word(address)?;
        match word.decode(address) {
            Op::AddConstant { to: SP, from: SP, value, .. } => Some(-value),
            Op::Transfer(transfer) if transfer.base == SP => Some(-transfer.step().unwrap_or(0)),
            Op::Compute { op: Operation::Subtract, to: SP, left: SP, .. } | Op::Scalable => Some(0),
            op => (!Operands::of(word, &op).changes(SP)).then_some(0),
        }
    }

    /// Whether a jump only leads to one load or store and straight back. Linkers move those to
    /// avoid a fault of the Cortex-A53.
    fn is_detour(&self, address: FileAddress) -> bool {
        let Op::Jump { target, links: false } = self.op(address) else { return false };
        matches!(self.op(target), Op::Transfer(_))
            && self.op(target + INSTRUCTION)
                == Op::Jump { target: address + INSTRUCTION, links: false }
    }

    /// Whether a jump or a return goes on with another stack.
    fn is_resume(&self, jump: FileAddress, part: &Part) -> bool {
        let before = (1..=RESUME_DISTANCE).map(|count| jump - count * INSTRUCTION);
        for address in before.take_while(|address| part.range.contains(address)) {
            match self.op(address) {
                Op::AddConstant { to: SP, from, value: 0, .. } => return from != FRAME,
                Op::Compute { op: Operation::Add, to: SP, right, .. } => {
                    return UNWINDERS_ADJUSTMENT.contains(&right);
                }
                op if !op.falls_through() || op.is_call() || self.growth(address) != Some(0) => {
                    break;
                }
                _ => {}
            }
        }
        false
    }
}

struct Tracer<'a> {
    module: &'a Module,
    entry: FileAddress,
    parts: Vec<&'a Part>,
    outline: Outline,
}

impl<'a> Tracer<'a> {
    fn include(&mut self, part: &'a Part) {
        if part.is_function && self.parts.iter().all(|known| known.range != part.range) {
            self.parts.push(part);
        }
    }

    fn trace(&mut self, part: &'a Part) {
        let module = self.module;
        let root = if part.range.contains(&self.entry) { self.entry } else { part.range.start };
        let depths = module.depths(part, root);
        // Outside known functions, only what flow reaches can be trusted to be code.
        let mut addresses: Vec<FileAddress> = if part.is_function {
            let all = module.words_of(part).map(|(address, _)| address);
            all.filter(|address| !module.layout(part).is_data(*address)).collect()
        } else {
            depths.keys().copied().collect()
        };
        addresses.sort_unstable();

        for &address in &addresses {
            let depth = depths.get(&address).copied();
            match module.op(address) {
                Op::Indirect { kind: Indirect::Call, .. } => {}
                Op::Indirect { .. } if module.is_resume(address, part) => {
                    self.outline.resumes.push(address)
                }
                Op::Indirect { kind: Indirect::Return, .. } => {
                    self.exit(address, Destination::Caller, None)
                }
                Op::Indirect { to, .. } if depth.unwrap_or(0) == 0 => {
                    self.computed_jump(address, to)
                }
                Op::Jump { target, links: false } if !module.is_detour(address) => {
                    self.jump(part, address, target, None, depth);
                }
                Op::Branch { test, target } => {
                    self.jump(part, address, target, Some(holds(test)), depth)
                }
                _ => {}
            }
        }

        let last = addresses.iter().rfind(|address| module.op(**address) != Op::Hint(NOP));
        if let Some(&last) = last.filter(|last| depths.get(last) == Some(&0)) {
            self.run_off_end(part, last);
        }
    }

    /// `depth` is `None` where no direct flow leads.
    fn jump(
        &mut self,
        part: &Part,
        address: FileAddress,
        target: FileAddress,
        condition: Option<Expr>,
        depth: Option<i64>,
    ) {
        if (self.entry..=self.module.past_landing_pad(self.entry)).contains(&target) {
            return self.outline.loops.push(Loop { address, condition });
        }
        let other = self.module.parts.at(target).filter(|other| other.range != part.range);
        match (other, depth) {
            (None, _) => {}
            // With a frame on the stack this is no call, but a cold part without a name.
            (Some(other), Some(1..)) => self.include(other),
            // It may be a constant that only looks like a jump.
            (Some(_), None) if !self.module.is_entry(target) => {}
            (Some(_), _) => self.exit(address, Destination::Code(target), condition),
        }
    }

    fn computed_jump(&mut self, address: FileAddress, to: Register) {
        let destination = match self.module.source_of(address) {
            Some(Source::Address(target)) => Destination::Code(target),
            Some(Source::Slot { slot, .. }) => Destination::Slot(slot),
            None => {
                // A `switch` adds an entry of its table to a label.
                let before = self.module.op(address - INSTRUCTION);
                let is_switch =
                    matches!(before, Op::Compute { op: Operation::Add, to: sum, .. } if sum == to);
                self.outline.jumps_through_pointer |= !is_switch;
                Destination::Computed(value_of(to))
            }
        };
        self.exit(address, destination, None);
    }

    fn run_off_end(&mut self, part: &Part, last: FileAddress) {
        let op = self.module.op(last);
        let condition = match op {
            Op::Branch { test, .. } => {
                Some(Expr::binary(BinaryOp::Eq, holds(test), Expr::Const(0)))
            }
            Op::SystemCall | Op::Breakpoint(_) => return,
            _ if op.is_call() || !op.falls_through() || self.module.growth(last) != Some(0) => {
                return;
            }
            _ => None,
        };
        let mut next = part.range.end;
        while !self.module.parts.is_function_start(next) && self.module.op(next) == Op::Hint(NOP) {
            next += INSTRUCTION;
        }
        let destination = Destination::Code(next);
        self.outline.exits.push(Exit { address: last, destination, condition, is_certain: false });
    }

    fn exit(&mut self, address: FileAddress, destination: Destination, condition: Option<Expr>) {
        let is_certain = condition.is_none() && !matches!(destination, Destination::Computed(_));
        self.outline.exits.push(Exit { address, destination, condition, is_certain });
    }
}

fn value_of(register: Register) -> Expr {
    if register == ZERO { Expr::Const(0) } else { Expr::Reg(Reg(register.into())) }
}

/// Not zero if a branch with this test is taken.
fn holds(test: Test) -> Expr {
    match test {
        Test::Flags(table) => {
            let flags = Expr::binary(BinaryOp::Shr, Expr::Reg(arm64::FLAGS), Expr::Const(28));
            let row = Expr::binary(BinaryOp::Shr, Expr::Const(table.into()), flags);
            Expr::binary(BinaryOp::And, row, Expr::Const(1))
        }
        Test::Bits { register, mask, if_clear } => {
            let bits = Expr::binary(BinaryOp::And, value_of(register), Expr::Const(mask));
            Expr::binary(if if_clear { BinaryOp::Eq } else { BinaryOp::Ne }, bits, Expr::Const(0))
        }
    }
}
