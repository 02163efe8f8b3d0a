//! Taking hold of a running process.

use std::fs;
use std::io;

use callscope_contract::Block;
use callscope_model::Address;
use callscope_sys::procfs::{self, Status};
use callscope_sys::ptrace::Tracee;

use crate::error::{Error, Result};
use crate::protocol::{Event, Origin};
use crate::space::Space;
use crate::task::{State, Task};
use crate::tools::Tools;
use crate::{arch, blocks};

/// Seizes every thread of a process that runs user code, and adds it to the space.
///
/// It repeats until no new thread turns up. Those made by one already seized are seized at birth.
pub fn seize_all(space: &mut Space, pid: u32) -> io::Result<()> {
    loop {
        let known = space.tasks.len();
        for tid in procfs::threads(pid)? {
            if space.tasks.contains_key(&tid) || procfs::is_kernel_worker(tid) {
                continue;
            }
            match Tracee(tid).seize() {
                Ok(()) => {
                    let task = Task::new(pid, tid, State::Running);
                    space.tasks.insert(tid, Task { wake_ups: arch::WakeUps::UNKNOWN, ..task });
                }
                Err(_) if is_dead_or_ours(tid) => {}
                Err(error) => return Err(error),
            }
        }
        if space.tasks.is_empty() {
            return Err(io::Error::from_raw_os_error(libc::ESRCH));
        }
        if space.tasks.len() == known {
            return Ok(());
        }
    }
}

fn is_dead_or_ours(tid: u32) -> bool {
    let Ok(status) = Status::of(tid) else { return true };
    status.is_zombie() || status.number("TracerPid") == std::process::id()
}

/// With every thread held: gives each a block.
pub fn finish(space: &mut Space, tools: &mut Tools) -> Result {
    let members = space.members();
    for tid in &members {
        let pointer = arch::block_pointer(*tid, &space.memory)?;
        // A block of ours is what an earlier trace left when it could not take everything out.
        let is_ours = space.memory.word(pointer).is_ok_and(|word| word == Block::MAGIC);
        if pointer != Address::ZERO && !is_ours {
            return Err(Error::failed(format!(
                "it uses {} itself, which the patch engine needs",
                arch::BLOCK_POINTER
            )));
        }
        if Status::of(*tid)?.number("Seccomp") == libc::SECCOMP_MODE_STRICT {
            return Err(Error::failed("it is in seccomp's strict mode"));
        }
    }
    let header = blocks::add_pool(space, tools, space.injector()?, members.len() as u64)?;
    tools.link.tell(&Event::Space { id: space.id, origin: Origin::Attach, header });
    for tid in members {
        space.task(tid)?.set_options()?;
        blocks::give(space, tools, tid, None)?;
    }
    Ok(())
}

/// Works out why the kernel would not let a process be traced.
pub fn explain(pid: u32, error: &io::Error) -> String {
    let Some(status) = Status::of(pid).ok().filter(|status| !status.is_zombie()) else {
        return "there is no such process".to_owned();
    };
    let tracer = status.number("TracerPid");
    let yama = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let user = rustix::process::geteuid();
    let ids: Vec<_> = status.field("Uid").split_whitespace().collect();
    if tracer != 0 {
        format!(
            "it is already being traced by process {tracer} ({})",
            procfs::comm(tracer).unwrap_or_default()
        )
    } else if error.raw_os_error() != Some(libc::EPERM) {
        error.to_string()
    } else if !user.is_root() && ids.iter().any(|id| *id != user.as_raw().to_string()) {
        "it belongs to another user, or is setuid; run callscope as root".to_owned()
    } else if !matches!(yama.trim(), "" | "0") {
        format!(
            "Yama forbids it (kernel.yama.ptrace_scope is {}); run callscope as root, or `sysctl kernel.yama.ptrace_scope=0`",
            yama.trim()
        )
    } else {
        "ptrace is not permitted on it; it may be undumpable, or a container may withhold CAP_SYS_PTRACE".to_owned()
    }
}

/// A clone that was under way as its thread was seized gives a thread that is not traced. Call this
/// once the others have stopped. Returns whether there was one.
pub fn seize_latecomers(space: &mut Space) -> bool {
    let pid = space.pid();
    let known = space.tasks.len();
    if let Err(error) = seize_all(space, pid) {
        log::info!("process {pid}: cannot look for new threads: {error}");
    }
    let has_more = space.tasks.len() > known;
    if has_more {
        log::info!("process {pid} has made a thread while it was being seized");
    }
    has_more
}
