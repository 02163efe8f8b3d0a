//! A task that has started another program.

use std::fs;
use std::path::Path;
use std::time::Instant;

use callscope_sys::privilege;
use callscope_sys::procfs::{self, Status};
use callscope_sys::ptrace::Tracee;

use crate::error::{Error, Result};
use crate::job::Hold;
use crate::protocol::{Event, Origin, Parting};
use crate::space::{Additions, Space};
use crate::spaces::Spaces;
use crate::stops::stop_before_user_code;
use crate::task::{State, Task};
use crate::tools::Tools;
use crate::{blocks, inject};

/// Gives the process a new space, and holds it for its patches or leaves it to run untraced.
pub fn on_exec(spaces: &mut Spaces, tools: &mut Tools, pid: u32) -> Result {
    // The caller has taken over the main thread's id, and every other thread is gone.
    let mut former = Vec::new();
    for space in spaces.all() {
        former.extend(space.tasks.values().filter(|task| task.pid == pid).map(|task| task.tid));
    }
    for tid in former {
        spaces.forget(tid, None, Parting::Execed(procfs::arguments(pid)), tools);
    }
    let are_leaving = spaces.are_leaving;
    let space = spaces.insert_for(Task::new(pid, pid, State::Running), Additions::default(), tools);
    let listen = stop_before_user_code(pid, &tools.signals)?;
    space.task(pid)?.state = State::Held { listen };

    if !are_leaving {
        let program = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
        let program = program.display().to_string();
        log::info!("process {pid} now runs {program}");
        match enter(space, tools, pid).map_err(|error| error.unless_killed(pid)) {
            Err(Error::Failed(why)) => tools.link.tell(&Event::Untraced { program, why }),
            other => return other,
        }
    }
    spaces.forget(pid, None, Parting::Left, tools);
    Ok(Tracee(pid).detach(0)?)
}

fn enter(space: &mut Space, tools: &mut Tools, pid: u32) -> Result {
    if !Tracee(pid).registers()?.is_64_bit() {
        return Err(Error::failed("it is not a 64-bit program"));
    }
    if privilege::is_lacking(&Status::of(pid)?, Path::new(&format!("/proc/{pid}/exe"))) {
        inject::exec_again(space, pid)?;
        return Err(Error::failed(
            "it is setuid, setgid or has capabilities, and would lose its privilege",
        ));
    }
    space.task(pid)?.set_options()?;
    let header = blocks::add_pool(space, tools, pid, 1)?;
    space.hold = Some(Hold::ForPatches(Instant::now()));
    tools.link.tell(&Event::Space { id: space.id, origin: Origin::Exec, header });
    blocks::give(space, tools, pid, None)
}
