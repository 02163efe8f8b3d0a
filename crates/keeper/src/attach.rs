//! Taking hold of a running process.

use std::fs;
use std::io;

use callscope_sys::procfs::{self, Status};
use callscope_sys::ptrace::Tracee;

use crate::jobs::Work;
use crate::layout::block;
use crate::protocol::{Event, Origin, SpaceId};
use crate::state::{Keeper, Space, State, Task, gone};

impl Keeper {
    pub fn attach(&mut self, pid: u32) {
        let live = procfs::live_thread(pid).unwrap_or(pid);
        let space = self.add_space(Space::new(live));
        match self.seize_all(pid, space) {
            Ok(()) => self.start_job(space, Work::Attach),
            Err(error) => {
                self.tell(&Event::Refused(explain(live, &error)));
                self.leave_all();
            }
        }
    }

    /// Repeats until no new thread turns up. Threads made by one already seized are seized at birth.
    fn seize_all(&mut self, pid: u32, space: SpaceId) -> io::Result<()> {
        let mut found = true;
        while std::mem::take(&mut found) {
            for tid in procfs::threads(pid)? {
                if self.tasks.contains_key(&tid) {
                    continue;
                }
                let is_ours_or_dead = |status: Status| {
                    status.is_zombie() || status.number("TracerPid") == std::process::id()
                };
                match Tracee(tid).seize() {
                    Ok(()) => {
                        self.tasks.insert(tid, Task::new(pid, Some(space), State::Running));
                        found = true;
                    }
                    Err(_) if Status::of(tid).map_or(true, is_ours_or_dead) => {}
                    Err(error) => return Err(error),
                }
            }
        }
        if self.tasks.is_empty() { Err(gone()) } else { Ok(()) }
    }

    /// With every thread held: gives each a block.
    pub fn finish_attach(&mut self, id: SpaceId, members: &[u32]) -> io::Result<()> {
        for tid in members {
            let registers = Tracee(*tid).registers()?;
            // A block of ours is what an earlier trace left when it could not take everything out.
            let is_ours = self
                .space(id)?
                .memory
                .word(registers.gs_base)
                .is_ok_and(|word| word == block::MAGIC_WORD);
            if registers.gs_base != 0 && !is_ours {
                return Err(io::Error::other(
                    "it uses the GS register itself, which the patch engine needs",
                ));
            }
            if Status::of(*tid)?.number("Seccomp") == libc::SECCOMP_MODE_STRICT {
                return Err(io::Error::other("it is in seccomp's strict mode"));
            }
        }
        let header = self.add_pool(id, members[0])?;
        self.tell(&Event::Space { id, origin: Origin::Attach, header });
        members.iter().try_for_each(|tid| self.give_block(*tid, None))
    }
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
