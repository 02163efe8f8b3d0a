//! What the running kernel allows. Features are tried, not inferred, since vendors backport.

use std::fs;
use std::os::fd::AsFd;
use std::path::Path;

use libbpf_rs::libbpf_sys as bpf;

use crate::sys;

/// Something without which the engine, or one kind of probe, cannot work. Displays as one line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {}", self.problem(), self.remedy())]
pub enum Missing {
    Privilege,
    Lockdown,
    Bpf,
    Btf,
    Kprobes,
    Uprobes,
}

impl Missing {
    pub fn problem(self) -> &'static str {
        match self {
            Missing::Privilege => "no permission to load BPF tracing programs",
            Missing::Lockdown => "the kernel is in lockdown (confidentiality), which bars tracing",
            Missing::Bpf => "this kernel cannot run BPF tracing programs",
            Missing::Btf => "this kernel has no BTF (/sys/kernel/btf/vmlinux)",
            Missing::Kprobes => "this kernel has no kprobes",
            Missing::Uprobes => "this kernel has no uprobes",
        }
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Missing::Privilege => {
                "run as root (sudo), or with CAP_SYS_ADMIN and CAP_SYSLOG; \
                 a container must be privileged"
            }
            Missing::Lockdown => "boot with lockdown=integrity or lockdown=none",
            Missing::Bpf => "boot one built with CONFIG_BPF_SYSCALL and CONFIG_BPF_EVENTS",
            Missing::Btf => "mount sysfs, or boot one built with CONFIG_DEBUG_INFO_BTF",
            Missing::Kprobes => {
                "boot one built with CONFIG_KPROBE_EVENTS, or use syscall: and tracepoint: probes"
            }
            Missing::Uprobes => "boot one built with CONFIG_UPROBE_EVENTS, or use --engine patch",
        }
    }
}

/// How the entries and returns of kernel functions are reached, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Functions {
    /// One link for all, and a call that is not recorded gets no return hook.
    Session,
    /// One link for all entries, and one for all returns.
    Multi,
    /// Two kprobes for each function.
    Single,
}

/// Proof that the engine can start, and the means that it will use.
#[derive(Clone, Copy, Debug)]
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
        // Without securityfs, lockdown shows only in that this helper is withheld.
        let reads_kernel =
            libbpf_rs::ProgramType::Kprobe.is_helper_supported(bpf::BPF_FUNC_probe_read_kernel);
        if reads_kernel.is_ok_and(|supported| !supported) {
            return Err(Missing::Lockdown);
        }
        if !Path::new("/sys/kernel/btf/vmlinux").exists() {
            return Err(Missing::Btf);
        }
        let functions = if sys::has_kprobe_multi(bpf::BPF_TRACE_KPROBE_SESSION) {
            Functions::Session
        } else if sys::has_kprobe_multi(bpf::BPF_TRACE_KPROBE_MULTI) {
            Functions::Multi
        } else {
            Functions::Single
        };
        Ok(Support {
            functions,
            uprobe_multi: has_uprobe_multi(),
            kprobe_pmu: pmu("kprobe"),
            uprobe_pmu: pmu("uprobe"),
        })
    }

    /// Whether thousands of kernel functions can be attached in one step.
    pub fn has_multi_kprobes(&self) -> bool {
        self.functions != Functions::Single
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

fn pmu(name: &str) -> Option<u32> {
    let path = format!("/sys/bus/event_source/devices/{name}/type");
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// The first kernels with these links matched one thread of a process only, and are of no use.
/// The fix also made a negative pid an error that comes before that of a path that is no file.
fn has_uprobe_multi() -> bool {
    let Ok(program) = sys::empty_program(bpf::BPF_TRACE_UPROBE_MULTI) else { return false };
    let error_for = |pid| {
        sys::uprobe_multi(program.as_fd(), c"/", [(0, 0)].into_iter(), pid).err()?.raw_os_error()
    };
    error_for(0) == Some(libc::EBADF) && error_for(u32::MAX) == Some(libc::EINVAL)
}
