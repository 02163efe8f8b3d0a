//! Finds the ways in which control leaves a function.

use callscope_code::module::{Destination, Exit, Loop, Obstacle, Outline};
use callscope_model::{Expr, FileAddress};
use iced_x86::{Mnemonic, Register};

use crate::body::{Arrival, Body};
use crate::depth::depths;
use crate::instruction::{Instruction, Kind};
use crate::jump_table::Tables;
use crate::module::{Module, Part};
use crate::operand;

/// How many instructions may lie between the load of a new stack pointer and the jump that uses it.
const RESUME_DISTANCE: usize = 6;

impl Module {
    /// Outlines the code that is entered at `entry`. `others` are addresses in further parts of it.
    pub(crate) fn find_outline(
        &self,
        entry: FileAddress,
        others: &[FileAddress],
    ) -> Result<Outline, Obstacle> {
        let home = self.part_at(entry).ok_or(Obstacle::NotAnInstruction)?;
        let mut tracer =
            Tracer { module: self, entry, parts: vec![home], outline: Outline::default() };
        let others = others.iter().filter_map(|address| self.part_at(*address));
        self.relatives(home).chain(others).for_each(|part| tracer.include(part));
        while let Some(part) = tracer.parts.get(tracer.outline.ranges.len()).copied() {
            tracer.outline.ranges.push(part.range.clone());
            tracer.trace(self.body(part))?;
        }
        let Tracer { mut outline, .. } = tracer;
        outline.drop_inner_exits();
        Ok(outline)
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
        if part.is_function && !self.parts.iter().any(|known| std::ptr::eq(*known, part)) {
            self.parts.push(part);
        }
    }

    fn trace(&mut self, body: Body<'a>) -> Result<(), Obstacle> {
        let part = body.part;
        let instructions = &body.listing.instructions;
        if body.listing.undecodable {
            return Err(Obstacle::Undecodable);
        }
        let start = if part.range.contains(&self.entry) { self.entry } else { part.range.start };
        let root = body.listing.index_at(start).ok_or(Obstacle::NotAnInstruction)?;
        let all_depths = std::cell::LazyCell::new(|| depths(&body, root));
        let is_in_frame = |index: usize| all_depths[index].is_some_and(|depth| depth > 0);
        // Outside known functions, only what flow reaches can be trusted to be code.
        let is_live = |index: &usize| part.is_function || all_depths[*index].is_some();

        for index in (0..instructions.len()).filter(is_live) {
            let instruction = &instructions[index];
            match instruction.kind {
                Kind::Return if self.module.ends_retpoline(instruction.address) => {}
                _ if let Some(register) = self.module.retpoline_jump(instruction) => {
                    // One that no flow reaches is called, and so stands in for an indirect call.
                    let tables = &body.listing.tables;
                    if all_depths[index] == Some(0)
                        && !tables.staying_retpolines.contains(&instruction.address)
                        && let Some(to) = operand::general(register)
                    {
                        self.computed_exit(instruction, to, tables);
                    }
                }
                Kind::Return => self.exit(instruction, Destination::Caller, true),
                Kind::Jump | Kind::Branch if self.is_entry(instruction.target) => {
                    let condition = operand::goes(&self.module.decode(instruction.address), true);
                    self.outline.loops.push(Loop { address: instruction.address, condition });
                }
                Kind::Jump | Kind::Branch if part.range.contains(&instruction.target) => {}
                // With a frame on the stack this is no call, but a cold part without a name.
                Kind::Jump | Kind::Branch if is_in_frame(index) => {
                    if let Some(part) = self.module.part_at(instruction.target) {
                        self.include(part);
                    }
                }
                Kind::Jump | Kind::Branch => {
                    self.exit(instruction, Destination::Code(instruction.target), true);
                }
                Kind::SlotJump if !is_in_frame(index) => {
                    self.exit(instruction, Destination::Slot(instruction.target), true);
                }
                Kind::IndirectJump if self.loads_stack_pointer(&instructions[..index]) => {
                    self.outline.resumes.push(instruction.address);
                }
                Kind::IndirectJump if !is_in_frame(index) => {
                    let jump = self.module.decode(instruction.address);
                    if let Some(to) = operand::destination(&jump) {
                        self.computed_exit(instruction, to, &body.listing.tables);
                    }
                }
                _ => {}
            }
        }

        let last = instructions.iter().rposition(|it| it.kind != Kind::Filler);
        let runs_off = |index: &usize| {
            let last = &instructions[*index];
            matches!(last.kind, Kind::Plain | Kind::Branch | Kind::Endbr)
                && last.growth == 0
                && body.arrival(*index) != Arrival::Never
                && self.module.decode(last.address).mnemonic() != Mnemonic::Syscall
                && !is_in_frame(*index)
        };
        if let Some(last) = last.filter(is_live).filter(runs_off) {
            let next = self.past_fillers(part.range.end);
            self.exit(&instructions[last], Destination::Code(next), false);
        }
        Ok(())
    }

    /// Adds the exit that is `taken` by jumping, or else by going on to the next instruction.
    fn exit(&mut self, at: &Instruction, destination: Destination, taken: bool) {
        let branch = (at.kind == Kind::Branch).then(|| self.module.decode(at.address));
        let condition = branch.and_then(|branch| operand::goes(&branch, taken));
        let is_certain = matches!(at.kind, Kind::Return | Kind::Jump | Kind::SlotJump);
        self.outline.exits.push(Exit { address: at.address, destination, condition, is_certain });
    }

    /// Adds a jump that leaves the function if `to` is outside it.
    fn computed_exit(&mut self, at: &Instruction, to: Expr, tables: &Tables) {
        let destination = Destination::Computed(to);
        self.outline.exits.push(Exit {
            address: at.address,
            destination,
            condition: None,
            is_certain: false,
        });
        self.outline.jumps_through_pointer |= !tables.label_sums.contains(&at.address);
    }

    fn is_entry(&self, target: FileAddress) -> bool {
        target == self.entry
            || target == self.entry + 4 && target == self.module.past_endbr(self.entry)
    }

    fn loads_stack_pointer(&self, before: &[Instruction]) -> bool {
        let block = before.iter().rev().take(RESUME_DISTANCE).take_while(|it| it.falls_through());
        block.filter(|it| it.growth == i16::MIN).any(|it| {
            let load = self.module.decode(it.address);
            load.mnemonic() == Mnemonic::Mov && load.op1_register() != Register::RBP
        })
    }

    fn past_fillers(&self, mut address: FileAddress) -> FileAddress {
        while !self.module.is_function_start(address)
            && let Some(filler) = self.module.instruction_holding(address)
            && filler.kind == Kind::Filler
        {
            address = filler.end();
        }
        address
    }
}
