//! Signals: the program's handlers see its own program counter, and none of our faults.

use std::io;

use callscope_sys::ptrace::{Registers, Tracee};
use callscope_sys::wait;

use crate::sleepers::hide_wake_up;
use crate::state::{Keeper, Proceed, State};
use crate::step::{Goal, Outcome};

impl Keeper {
    pub fn on_interrupt(&mut self, tid: u32) -> io::Result<()> {
        // A job that has given way may still be answered by the threads that it asked to stop.
        if self.wants_stopped(tid) || self.space_of(tid).is_some_and(|space| space.job.is_some()) {
            hide_wake_up(tid, Tracee(tid).registers()?)?;
        }
        self.proceed(tid, Proceed::Plain { listen: false })
    }

    pub fn on_signal(&mut self, tid: u32, signal: i32) -> io::Result<()> {
        let registers = Tracee(tid).registers()?;
        if self.space_of(tid).and_then(|space| space.arena_holding(registers.rip)).is_none() {
            // Untraced, an ignored signal would have been discarded without waking the thread.
            hide_wake_up(tid, registers)?;
            return self.proceed(tid, Proceed::Finish { signal });
        }
        let info = Tracee(tid).signal_info()?;
        let (outcome, signal) = match info.is_fault() {
            true => self.on_fault(tid, registers, info)?,
            false => (self.step_out(tid, registers, Goal::Program)?, signal),
        };
        match outcome {
            Outcome::Blocked => {
                wait::take_stop(tid);
                self.task(tid)?.state = State::Parked(signal);
                return Ok(());
            }
            Outcome::Stuck => self.pin(tid)?,
            Outcome::Out => {}
        }
        self.proceed(tid, Proceed::Finish { signal })
    }

    /// Delivers the signals that had to wait. Returns whether some still do.
    pub fn retry_parked(&mut self) -> bool {
        let signal_of = |(tid, task): (&u32, &crate::state::Task)| match task.state {
            State::Parked(signal) => Some((*tid, signal)),
            _ => None,
        };
        let parked: Vec<_> = self.tasks.iter().filter_map(signal_of).collect();
        for (tid, signal) in &parked {
            if !self.wants_stopped(*tid) && self.on_signal(*tid, *signal).is_err() {
                let _ = self.proceed(*tid, Proceed::Finish { signal: *signal });
            }
        }
        !parked.is_empty()
    }

    /// Returns the signal that the program is to get, or 0 if the fault was a stub's own.
    fn on_fault(
        &mut self,
        tid: u32,
        mut registers: Registers,
        mut info: callscope_sys::ptrace::SignalInfo,
    ) -> io::Result<(Outcome, i32)> {
        let pc = registers.rip;
        let arena = self.space_of(tid).and_then(|space| space.arena_holding(pc));
        if let Some(then) = arena.and_then(|arena| arena.fixup(pc)) {
            registers.rip = then;
            return Tracee(tid).set_registers(&registers).map(|()| (Outcome::Out, 0));
        }
        if let Some(at) =
            arena.and_then(|arena| arena.displaced(pc)).filter(|at| at.instruction == pc).cloned()
        {
            if !at.first {
                return Ok((Outcome::Stuck, info.signal()));
            }
            if *info.address() == pc {
                *info.address() = at.original;
                Tracee(tid).set_signal_info(&info)?;
            }
            return self.send_back(tid, registers, &at).map(|()| (Outcome::Out, info.signal()));
        }
        // The program may have forbidden rdtsc, or moved GS: the keeper can run those for it. What
        // it cannot run is a push on a stack that has overflowed, and that is the program's fault.
        Ok(match self.step_out(tid, registers, Goal::Thunk)? {
            Outcome::Stuck => (Outcome::Stuck, info.signal()),
            Outcome::Out | Outcome::Blocked => (Outcome::Out, 0),
        })
    }

    fn pin(&mut self, tid: u32) -> io::Result<()> {
        if let Some(space) = self.task(tid)?.space {
            self.space(space)?.pinned = true;
        }
        Ok(())
    }
}
