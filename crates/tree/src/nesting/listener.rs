//! What the first stage tells the next.

use std::io;
use std::rc::Rc;

use callscope_model::{Nanos, Thread};

use crate::definitions::{KnownFunction, Payload};
use crate::{Cause, RuntimeLane};

/// The index of a stack in the tables of the first stage and its listener. Slots are reused.
pub(crate) type Slot = usize;

/// A thread under one of its names.
pub(crate) struct Owner {
    pub thread: Thread,
    pub comm: Box<str>,
    /// The listener wants its calls.
    pub shown: bool,
}

/// How a call ended.
#[derive(Clone, Copy)]
pub(crate) enum Ending {
    /// At one of its own exits.
    Returned,
    /// At an exit of a function that it tail-called.
    ReturnedByCallee,
    /// It must have returned, but no record says with what, for this reason.
    Unobserved(&'static str),
    Unwound(Cause),
}

/// Is told of every frame that begins and ends. In each slot, they do so last in, first out.
pub(crate) trait Listener {
    /// Starts a lane in a slot that is the next new one, or whose calls have all ended.
    fn open_lane(&mut self, slot: Slot, id: u64, owner: &Rc<Owner>, runtime: Option<RuntimeLane>);

    /// The lane has moved to another thread, or its thread has a new name.
    fn set_owner(&mut self, slot: Slot, owner: &Rc<Owner>);

    /// From now on the lane runs inside the innermost call of `parent`.
    fn set_parent(&mut self, _slot: Slot, _parent: Option<Slot>) {}

    /// The lane is an interrupt's, which arrived while `task` ran. It is no callee of that.
    fn set_interrupted(&mut self, _slot: Slot, _task: Slot) {}

    fn enter(
        &mut self,
        slot: Slot,
        time: Nanos,
        function: &Rc<KnownFunction>,
        payload: Payload<'_>,
    ) -> io::Result<()>;

    /// Begins a frame that has no record: a trigger that a forked child was already inside.
    fn enter_inherited_trigger(&mut self, slot: Slot);

    /// The innermost frame makes a tail jump, or a jump to its own first byte.
    fn jump(&mut self, _slot: Slot, _payload: Payload<'_>) {}

    /// The innermost frame has arrived at its own first byte.
    fn end_loop(&mut self, _slot: Slot) {}

    fn hit(
        &mut self,
        _slot: Slot,
        _time: Nanos,
        _function: &Rc<KnownFunction>,
        _payload: Payload<'_>,
    ) -> io::Result<()> {
        Ok(())
    }

    /// The thread that runs these lanes has been off the CPU.
    fn off_cpu(&mut self, _slots: &[Slot], _payload: Payload<'_>) -> io::Result<()> {
        Ok(())
    }

    /// Ends the lane's innermost frame.
    fn leave(
        &mut self,
        slot: Slot,
        time: Nanos,
        ending: Ending,
        payload: Option<Payload<'_>>,
    ) -> io::Result<()>;

    /// Moves all but the outermost `kept` frames of a lane to a new one.
    fn split(&mut self, from: Slot, kept: usize, to: Slot, id: u64) -> io::Result<()>;

    fn lost(&mut self, _owner: &Owner, _time: Nanos, _count: u64) -> io::Result<()> {
        Ok(())
    }

    /// The last thread of a process has ended.
    fn end_process(&mut self, _pid: u32) {}

    /// What goes in [`Owner::shown`].
    fn shows_thread(&self, _thread: Thread, _comm: &str) -> bool {
        true
    }

    /// Whether the lane's innermost call could have returned without a record.
    fn may_return_unseen(&self, _slot: Slot) -> bool {
        false
    }
}
