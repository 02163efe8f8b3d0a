//! Code that makes a failed system call again, for when the keeper is killed as it wakes a thread.
//!
//! It is in place only while sleepers are being stopped, and normally never acts. It is reached
//! from the instruction with which the C library tells an error from a result.

mod code;
mod path;
#[cfg(test)]
mod tests;

use std::io;
use std::ops::Range;
use std::rc::Rc;

use callscope_sys::memory::Memory;
use callscope_sys::procfs::{BlockedCall, Mapping};
use callscope_sys::ptrace::Registers;

use crate::arena::Arena;
use crate::padding;
use code::{Body, Gate};
use path::{Check, Program};

/// Bytes to write, in order. A child that was forked meanwhile needs them too.
#[derive(Default)]
pub struct Undo {
    writes: Vec<(u64, Vec<u8>)>,
    /// A thread may be in code that stays, and that leads into an arena or lies in one.
    pub needs_arenas: bool,
}

impl Undo {
    pub fn apply(&self, memory: &Memory) -> io::Result<()> {
        self.writes.iter().try_for_each(|(address, bytes)| memory.write(*address, bytes))
    }
}

pub struct Retries<'a> {
    program: Program<'a>,
    /// The address of the word that lets one call be made again. It is the last of the main stack,
    /// which the kernel leaves zero and nothing uses.
    ticket: u64,
    /// The ends of the mappings that may have room, each with what is left if it has been looked at.
    rooms: Vec<(u64, Option<Range<u64>>)>,
    gates: Vec<Gate>,
    /// Where the body is. It is written anew for each call.
    start: u64,
    body: Option<Body>,
}

impl<'a> Retries<'a> {
    pub fn new(memory: &'a Memory, arenas: &'a [Rc<Arena>], mappings: &[Mapping]) -> Option<Self> {
        let stack = mappings.iter().find(|mapping| mapping.path.as_os_str() == "[stack]")?;
        let ticket =
            Some(stack.range.end - 8).filter(|at| memory.word(*at).is_ok_and(|it| it == 0))?;
        let arena_ends = arenas.iter().map(|arena| arena.range().end);
        let ends = padding::code_ends(mappings).into_iter().chain(arena_ends);
        let mut retries = Retries {
            program: Program { memory, arenas },
            ticket,
            rooms: ends.map(|end| (end, None)).collect(),
            gates: Vec::new(),
            start: 0,
            body: None,
        };
        retries.start = retries.take_room(Body::BYTES, |_| true, Some)?;
        Some(retries)
    }

    /// Has this call, and no other, made once more if it fails with `EINTR`. Returns false if the
    /// code is not of a known form, or has no room near it.
    pub fn cover(&mut self, call: &BlockedCall) -> io::Result<bool> {
        let Some(check) = self.program.check_of(call, &self.gates) else { return Ok(false) };
        let Some(index) = self.gate_for(&check)? else { return Ok(false) };
        let (memory, gate) = (self.program.memory, &self.gates[index]);
        self.body = Body::new(self.start, self.ticket, call, &check, gate);
        let Some(body) = &self.body else { return Ok(false) };
        memory.write(self.start, &body.bytes)?;
        memory.write(gate.key(), &check.stack_pointer.to_le_bytes())?;
        memory.write(self.ticket, &[1]).map(|()| true)
    }

    pub fn uncover(&self) -> io::Result<()> {
        let mut words = [self.ticket].into_iter().chain(self.gates.iter().map(Gate::key));
        words.try_for_each(|address| self.program.memory.write(address, &[0; 8]))
    }

    pub fn holds(&self, pc: u64) -> bool {
        self.added().any(|range| range.contains(&pc))
    }

    /// Puts a stopped thread that is in the added code where it belongs in the program.
    pub fn leave(&self, registers: &mut Registers) -> io::Result<()> {
        if let Some(gate) = self.gates.iter().find(|gate| gate.range().contains(&registers.rip)) {
            registers.rip = gate.site;
        }
        let body = self.body.as_ref().filter(|_| self.holds(registers.rip));
        body.map_or(Ok(()), |body| body.leave(registers, self.program.memory))
    }

    /// What takes it all out again. The added code stays if a thread may be inside it.
    pub fn undo(self, is_vacant: bool) -> Undo {
        let mut writes = vec![(self.ticket, vec![0; 8])];
        writes.extend(self.gates.iter().flat_map(Gate::switch_out));
        if is_vacant {
            writes.extend(self.added().map(|range| (range.start, vec![0; range.count()])));
        }
        let mut places = self.added().map(|it| it.start).chain(self.gates.iter().map(|it| it.site));
        let is_in_arena = |at: u64| self.program.arenas.iter().any(|it| it.range().contains(&at));
        Undo { writes, needs_arenas: !is_vacant && places.any(is_in_arena) }
    }

    fn added(&self) -> impl Iterator<Item = Range<u64>> {
        self.gates
            .iter()
            .map(Gate::range)
            .chain(std::iter::once(self.start..self.start + Body::BYTES))
    }

    fn gate_for(&mut self, check: &Check) -> io::Result<Option<usize>> {
        if let Some(index) = self.gates.iter().position(|gate| gate.site == check.site) {
            return Ok(Some(index));
        }
        let (memory, mut present) = (self.program.memory, check.bytes.clone());
        memory.read(check.site, &mut present)?;
        let is_near = |end: u64| present == check.bytes && end.abs_diff(check.site) < 1 << 31;
        let Some(gate) = self.take_room(Gate::BYTES, is_near, |start| Gate::at(start, check))
        else {
            return Ok(None);
        };
        memory.write(gate.start, &gate.bytes(self.start))?;
        let writes = gate.switch_in();
        self.gates.push(gate);
        Undo { writes: writes.into(), needs_arenas: false }.apply(memory)?;
        Ok(Some(self.gates.len() - 1))
    }

    /// Takes the last place that `fit` accepts, in the first mapping that has one.
    fn take_room<T>(
        &mut self,
        bytes: u64,
        is_wanted: impl Fn(u64) -> bool,
        fit: impl Fn(u64) -> Option<T>,
    ) -> Option<T> {
        self.rooms.iter_mut().filter(|(end, _)| is_wanted(*end)).find_map(|(end, room)| {
            let room = room.get_or_insert_with(|| padding::before(*end, self.program.memory));
            let mut starts = (room.start..=room.end - bytes).rev();
            let (start, made) = starts.find_map(|start| Some((start, fit(start)?)))?;
            room.end = start;
            Some(made)
        })
    }
}
