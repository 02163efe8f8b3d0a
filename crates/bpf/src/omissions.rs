//! What a trace lacks for reasons other than a full buffer, as its summary admits it.

use callscope_model::{Reason, Refusal};

use crate::Error;
use crate::load::Loaded;
use crate::probes::ProbeSet;

/// How often the kernel has run no program at a probe. It counts for the whole machine.
#[derive(Clone, Copy, Debug, Default)]
pub struct Skipped {
    /// Entries, returns and hits that arrived while another probe was running on their CPU.
    pub during_probes: u64,
    /// Calls for whose return there was no hook left.
    pub calls_without_hook: u64,
    /// Syscalls, forks and exits that arrived while another task was preempted in their program.
    pub preempted: u64,
}

impl Skipped {
    pub fn so_far(loaded: &Loaded, probes: &ProbeSet) -> Result<Skipped, Error> {
        let cannot_count = || Error::system("count the programs that the kernel skipped");
        let missed = probes.missed(loaded)?;
        Ok(Skipped {
            during_probes: missed.records + loaded.missed_in_interrupts().map_err(cannot_count())?,
            calls_without_hook: missed.calls_without_hook,
            preempted: loaded.missed_by_preemption().map_err(cannot_count())?,
        })
    }

    pub fn since(self, earlier: Skipped) -> Skipped {
        Skipped {
            during_probes: self.during_probes.saturating_sub(earlier.during_probes),
            calls_without_hook: self.calls_without_hook.saturating_sub(earlier.calls_without_hook),
            preempted: self.preempted.saturating_sub(earlier.preempted),
        }
    }
}

pub struct Omissions {
    /// Calls and hits that ran in an interrupt, on a traced task's time.
    pub in_interrupts: u64,
    /// Calls that found their task's shadow stack full.
    pub too_deep: u64,
    /// Syscalls, forks and exits of any task for which the kernel skipped a program.
    pub preempted: u64,
    /// Events of any task that arrived during another probe, in a trace of only some tasks.
    pub during_probes: u64,
}

impl Omissions {
    pub fn refusals(&self) -> Vec<Refusal> {
        let mut refusals = Vec::new();
        let mut admit = |count: u64, reason, what: &str, remedy: &str| {
            if count > 0 {
                refusals.push(Refusal {
                    function: "*".to_owned(),
                    object: "vmlinux".to_owned(),
                    reason,
                    message: format!("{what}: {count}"),
                    remedy: remedy.to_owned(),
                });
            }
        };
        admit(
            self.in_interrupts,
            Reason::InInterrupt,
            "calls and hits left out because they ran in an interrupt or a softirq (see --interrupts)",
            "add --interrupts to see them",
        );
        admit(
            self.too_deep,
            Reason::TooDeep,
            "calls lost beneath the kernel's depth limit of about 70 probed calls",
            "probe fewer functions, or use a deeper one as the trigger",
        );
        admit(
            self.preempted,
            Reason::CallsMayBeMissed,
            "syscalls, forks and exits, of any task, that the kernel hid while a probe was preempted",
            "boot with preempt=voluntary, or keep busy tasks off the target's CPUs",
        );
        admit(
            self.during_probes,
            Reason::CallsMayBeMissed,
            "events, on any task's time, that the kernel hid because they came during another probe",
            "probe fewer functions, so that fewer interrupts arrive while a probe runs",
        );
        refusals
    }
}
