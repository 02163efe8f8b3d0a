//! What a trace lacks for reasons other than a full buffer, as its summary admits it.

use callscope_model::{Reason, Refusal};

pub struct Omissions {
    /// Calls and hits that ran in an interrupt, on a traced task's time.
    pub in_interrupts: u64,
    /// Calls that found their task's shadow stack full.
    pub too_deep: u64,
    /// Syscalls, forks and exits of any task for which the kernel skipped a program.
    pub preempted: u64,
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
        refusals
    }
}
