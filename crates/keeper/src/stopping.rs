//! Stopping all the threads of a space, and letting them go again.
//!
//! From being asked to stop until it runs again, a thread passes even an ignored signal on to
//! another, whose `EINTR` may go unseen. So the threads that signals are aimed at, which are parents
//! and the main one, stop last and run first.

use callscope_sys::procfs::{self, Status};

use crate::error::{Error, Result, unless_gone};
use crate::space::Space;
use crate::stops::Waking;
use crate::task::State;

/// A space's tasks in two groups.
pub struct Order {
    pub signalled: Vec<u32>,
    pub others: Vec<u32>,
}

impl Order {
    pub fn of(space: &Space) -> Order {
        let mut order = Order { signalled: Vec::new(), others: Vec::new() };
        for task in space.tasks.values() {
            if task.is_main() || procfs::has_children(task.tid) {
                order.signalled.push(task.tid);
            } else {
                order.others.push(task.tid);
            }
        }
        order
    }
}

/// Asks each running thread to stop. The main loop holds them as they do.
pub fn ask_all_to_stop(space: &mut Space) -> Result {
    let Order { signalled, others } = Order::of(space);
    for tid in others.into_iter().chain(signalled) {
        if space.tasks[&tid].state == State::Running && space.wants_stopped(tid) {
            unless_gone(space.task(tid)?.interrupt().map_err(Error::from))?;
        }
    }
    Ok(())
}

pub fn are_all_stopped(space: &Space) -> bool {
    space.tasks.values().all(|task| task.state != State::Running)
}

/// A main thread that was already exiting when it was seized leaves no word of that.
pub fn note_silent_exits(space: &mut Space) {
    for task in space.tasks.values_mut() {
        if task.is_main()
            && task.state == State::Running
            && Status::of(task.tid).is_ok_and(|status| status.is_zombie())
        {
            task.state = State::Zombie;
        }
    }
}

pub fn let_all_go(space: &mut Space) -> Result {
    let Order { signalled, others } = Order::of(space);
    let mut watched = Vec::new();
    if !others.is_empty() {
        let will_run = |tid: &&u32| space.tasks[*tid].state == State::Held { listen: false };
        watched.extend(signalled.iter().filter(will_run));
    }
    let waking = Waking::note(watched);
    for tid in signalled {
        unless_gone(space.let_go(tid))?;
    }
    waking.wait();
    for tid in others {
        unless_gone(space.let_go(tid))?;
    }
    Ok(())
}
