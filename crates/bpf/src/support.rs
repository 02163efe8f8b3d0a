//! What the running kernel allows. Features are tried, not inferred, since vendors backport.

use std::fs;
use std::os::fd::AsFd;
use std::path::Path;

use libbpf_sys as bpf;

use crate::sys;

/// Something without which the engine, or one kind of probe, cannot work. Displays as one line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {}", self.problem(), self.remedy())]
pub enum Missing {
    /// The right to load tracing programs.
    Privilege,
    /// The right to read kernel memory.
    Lockdown,
    /// BPF tracing programs at all.
    Bpf,
    /// The BPF helpers of a recent enough kernel.
    RecentKernel,
    /// The description of the kernel's types.
    Btf,
    /// Probes on kernel code.
    Kprobes,
    /// Probes on user code.
    Uprobes,
    /// A meaning for the value of `CALLSCOPE_KERNEL_LINKS`.
    KnownLinks,
}

impl Missing {
    /// What is wrong.
    pub fn problem(self) -> &'static str {
        match self {
            Missing::Privilege => "no permission to load BPF tracing programs",
            Missing::Lockdown => "the kernel is in lockdown (confidentiality), which bars tracing",
            Missing::Bpf => "this kernel cannot run BPF tracing programs",
            Missing::RecentKernel => "this kernel is too old for kernel probes and uprobes",
            Missing::KnownLinks => "CALLSCOPE_KERNEL_LINKS names no kind of link",
            Missing::Btf => "this kernel has no BTF (/sys/kernel/btf/vmlinux)",
            Missing::Kprobes => "this kernel has no kprobes",
            Missing::Uprobes => "this kernel has no uprobes",
        }
    }

    /// What the user can do about it.
    pub fn remedy(self) -> &'static str {
        match self {
            Missing::Privilege => {
                "run as root (sudo), or with CAP_SYS_ADMIN and CAP_SYSLOG; \
                 a container must be privileged"
            }
            Missing::Lockdown => "boot with lockdown=integrity or lockdown=none",
            Missing::Bpf => "boot one built with CONFIG_BPF_SYSCALL and CONFIG_BPF_EVENTS",
            Missing::RecentKernel => "they need Linux 6.1 or later",
            Missing::KnownLinks => "set it to session, multi or single",
            Missing::Btf => "mount sysfs, or boot one built with CONFIG_DEBUG_INFO_BTF",
            Missing::Kprobes => {
                "boot one built with CONFIG_KPROBE_EVENTS, or use syscall: and tracepoint: probes"
            }
            Missing::Uprobes => "boot one built with CONFIG_UPROBE_EVENTS, or use --engine patch",
        }
    }
}

/// How the entries and returns of kernel functions are reached, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Functions {
    /// One link for all, and a call that is not recorded gets no return hook.
    Session,
    /// One link for all entries, and one for all returns.
    Multi,
    /// Two kprobes for each function.
    Single,
}

impl Functions {
    /// The best that the kernel has and that `CALLSCOPE_KERNEL_LINKS` allows.
    fn detect() -> Result<Functions, Missing> {
        let allowed = match std::env::var_os("CALLSCOPE_KERNEL_LINKS") {
            None => Functions::Session,
            Some(name) if name == "session" => Functions::Session,
            Some(name) if name == "multi" => Functions::Multi,
            Some(name) if name == "single" => Functions::Single,
            Some(_) => return Err(Missing::KnownLinks),
        };
        let best = if sys::has_kprobe_multi(bpf::BPF_TRACE_KPROBE_SESSION) {
            Functions::Session
        } else if sys::has_kprobe_multi(bpf::BPF_TRACE_KPROBE_MULTI) {
            Functions::Multi
        } else {
            Functions::Single
        };
        Ok(best.max(allowed))
    }

    /// What is tried if this fails its trial.
    pub(crate) fn next_best(self) -> Option<Functions> {
        match self {
            Functions::Session => Some(Functions::Multi),
            Functions::Multi => Some(Functions::Single),
            Functions::Single => None,
        }
    }

    pub(crate) fn description(self) -> &'static str {
        match self {
            Functions::Session => "session links",
            Functions::Multi => "multi links",
            Functions::Single => "single kprobes",
        }
    }
}

/// Proof that the engine can start, and the means that it will use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Support {
    pub(crate) functions: Functions,
    pub(crate) uprobe_multi: bool,
    kprobe_pmu: Option<u32>,
    uprobe_pmu: Option<u32>,
}

impl Support {
    /// Checks what every kind of probe needs. Attaches nothing.
    pub fn detect() -> Result<Support, Missing> {
        let lockdown = fs::read_to_string("/sys/kernel/security/lockdown").unwrap_or_default();
        if lockdown.contains("[confidentiality]") {
            return Err(Missing::Lockdown);
        }
        sys::empty_program(0).map_err(|error| match error.raw_os_error() {
            Some(libc::EPERM | libc::EACCES) => Missing::Privilege,
            _ => Missing::Bpf,
        })?;
        // The newest helper that the programs call. Lockdown does not withhold it.
        if lacks_helper(bpf::BPF_FUNC_map_lookup_percpu_elem) {
            return Err(Missing::RecentKernel);
        }
        // Without securityfs, lockdown shows only in that this helper is withheld.
        if lacks_helper(bpf::BPF_FUNC_probe_read_kernel) {
            return Err(Missing::Lockdown);
        }
        if !Path::new("/sys/kernel/btf/vmlinux").exists() {
            return Err(Missing::Btf);
        }
        Ok(Support {
            functions: Functions::detect()?,
            uprobe_multi: has_uprobe_multi(),
            kprobe_pmu: pmu("kprobe"),
            uprobe_pmu: pmu("uprobe"),
        })
    }

    /// Whether thousands of kernel functions can be attached in one step.
    pub fn has_multi_kprobes(&self) -> bool {
        self.functions != Functions::Single
    }

    /// The means by which kernel functions are probed, in words.
    pub fn function_links(&self) -> &'static str {
        self.functions.description()
    }

    /// Whether thousands of uprobes can be attached in one step.
    pub fn has_multi_uprobes(&self) -> bool {
        self.uprobe_multi
    }

    /// The number of the kprobe event source, which `kernel:` probes need.
    pub fn kprobes(&self) -> Result<u32, Missing> {
        self.kprobe_pmu.ok_or(Missing::Kprobes)
    }

    /// The number of the uprobe event source, which the uprobe engine needs.
    pub fn uprobes(&self) -> Result<u32, Missing> {
        self.uprobe_pmu.ok_or(Missing::Uprobes)
    }
}

fn lacks_helper(helper: bpf::bpf_func_id) -> bool {
    libbpf_rs::ProgramType::Kprobe.is_helper_supported(helper).is_ok_and(|supported| !supported)
}

fn pmu(name: &str) -> Option<u32> {
    let path = format!("/sys/bus/event_source/devices/{name}/type");
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The first kernels with these links matched one thread of a process only, and are of no use.
/// The fix also made a negative pid an error that comes before that of a path that is no file.
fn has_uprobe_multi() -> bool {
    let Ok(program) = sys::empty_program(bpf::BPF_TRACE_UPROBE_MULTI) else { return false };
    let error_for = |pid| {
        sys::uprobe_multi(program.as_fd(), c"/", [(0, 0, 0)].into_iter(), pid).err()?.raw_os_error()
    };
    error_for(0) == Some(libc::EBADF) && error_for(u32::MAX) == Some(libc::EINVAL)
}
