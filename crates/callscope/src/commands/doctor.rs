//! `callscope doctor`: what works on this machine for this user, and how to get the rest.

#[cfg(feature = "bpf")]
mod bpf;

use std::fs;
use std::path::Path;
use std::process::ExitCode;

use callscope_sys::launch::Waiting;
use callscope_sys::procfs::Status;
use callscope_sys::ptrace::Tracee;
use serde_json::json;

use crate::output::Destination;
use crate::query::{Format, Printer};

/// Show what this machine allows, and how to get the rest
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  callscope doctor
  sudo callscope doctor --format json")]
pub struct Args {
    /// A table, or a JSON object for each check
    #[arg(long, default_value = "tree")]
    format: Format,

    #[command(flatten)]
    destination: Destination,
}

struct Check {
    name: &'static str,
    /// What works, or what does not.
    message: String,
    /// `None` if it works.
    remedy: Option<String>,
}

impl Check {
    fn works(name: &'static str, message: &str) -> Check {
        Check { name, message: message.into(), remedy: None }
    }

    fn lacks(name: &'static str, problem: &str, remedy: &str) -> Check {
        Check { name, message: problem.into(), remedy: Some(remedy.into()) }
    }
}

/// Succeeds whatever it finds: few machines have, or need, everything.
pub fn run(Args { format, destination }: Args) -> anyhow::Result<ExitCode> {
    let capabilities = Status::of(std::process::id())?.field("CapEff").to_owned();
    let capabilities = u64::from_str_radix(&capabilities, 16).unwrap_or(0);
    let yama = read("/proc/sys/kernel/yama/ptrace_scope").parse().unwrap_or(0);
    let mut checks = vec![
        ptrace(yama),
        attach(yama, capabilities),
        tsc(&read("/proc/cpuinfo")),
        privilege(capabilities),
        lockdown(&read("/sys/kernel/security/lockdown")),
        btf(),
    ];
    checks.extend(bpf::checks());
    checks.push(kernel_debug_info(&read("/proc/sys/kernel/osrelease")));

    let mut printer = Printer::new(format, &destination)?;
    for Check { name, message, remedy } in checks {
        let ok = remedy.is_none();
        if format == Format::Json {
            printer
                .json(json!({ "check": name, "ok": ok, "message": message, "remedy": remedy }))?;
            continue;
        }
        printer.text(&format!("{:4}{name:19}{message}", if ok { "ok" } else { "no" }))?;
        if let Some(remedy) = remedy {
            printer.text(&format!("{:23}fix: {remedy}", ""))?;
        }
    }
    printer.finish()?;
    Ok(ExitCode::SUCCESS)
}

/// Empty if the kernel has no such file.
fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

/// Tries it on a child that never runs anything, as seccomp and security modules can forbid it.
fn ptrace(yama: u32) -> Check {
    let child = Waiting::fork(Path::new("/"), &[], None);
    match child.and_then(|child| Tracee(child.pid()).seize()) {
        Ok(()) => Check::works("ptrace", "commands can be traced (trace -- COMMAND)"),
        Err(error) => {
            let remedy = match yama {
                2 => "sudo sysctl kernel.yama.ptrace_scope=1, or run as root",
                3 => "set kernel.yama.ptrace_scope=1 in /etc/sysctl.d, and reboot",
                _ => "run outside any debugger; start a container with --cap-add SYS_PTRACE",
            };
            Check::lacks("ptrace", &format!("ptrace is refused: {error}"), remedy)
        }
    }
}

fn attach(yama: u32, capabilities: u64) -> Check {
    const CAP_SYS_PTRACE: u64 = 1 << 19;
    let problem = format!("Yama forbids attaching (kernel.yama.ptrace_scope is {yama})");
    match (yama, capabilities & CAP_SYS_PTRACE != 0) {
        (0..3, true) => Check::works("attach", "Yama allows attaching to any process (-p PID)"),
        (0, false) => Check::works("attach", "Yama allows attaching to your processes (-p PID)"),
        (1 | 2, _) => Check::lacks(
            "attach",
            &problem,
            "sudo sysctl kernel.yama.ptrace_scope=0, or run as root",
        ),
        _ => Check::lacks("attach", &problem, "use --engine uprobe, as root"),
    }
}

fn tsc(cpuinfo: &str) -> Check {
    let has = |flag| cpuinfo.split_whitespace().any(|word| word == flag);
    if has("constant_tsc") && has("nonstop_tsc") {
        return Check::works("tsc", "the TSC is stable, so times are reliable");
    }
    let remedy =
        "in a virtual machine, pass the flag on (qemu -cpu host,+invtsc); or use --engine uprobe";
    Check::lacks("tsc", "the TSC is not known to be stable, so times may be off", remedy)
}

fn privilege(capabilities: u64) -> Check {
    const CAP_SYS_ADMIN_AND_SYSLOG: u64 = 1 << 21 | 1 << 34;
    if capabilities & CAP_SYS_ADMIN_AND_SYSLOG == CAP_SYS_ADMIN_AND_SYSLOG {
        return Check::works("capabilities", "CAP_SYS_ADMIN and CAP_SYSLOG are held");
    }
    let problem = "kernel probes and uprobes need CAP_SYS_ADMIN and CAP_SYSLOG";
    Check::lacks("capabilities", problem, "run them with sudo")
}

fn lockdown(modes: &str) -> Check {
    if modes.contains("[confidentiality]") {
        let remedy = "boot with lockdown=integrity or lockdown=none";
        return Check::lacks("lockdown", "lockdown bars reading kernel memory", remedy);
    }
    Check::works("lockdown", "no lockdown that bars tracing is reported")
}

fn btf() -> Check {
    if Path::new("/sys/kernel/btf/vmlinux").exists() {
        return Check::works("btf", "the kernel has BTF, so its arguments have names and types");
    }
    Check::lacks("btf", "the kernel has no BTF", "boot one built with CONFIG_DEBUG_INFO_BTF")
}

#[cfg(not(feature = "bpf"))]
mod bpf {
    use super::Check;

    pub fn checks() -> Vec<Check> {
        let remedy = "cargo build --release, with the default features";
        vec![Check::lacks(
            "bpf",
            "this callscope was built without kernel probes and uprobes",
            remedy,
        )]
    }
}

fn kernel_debug_info(release: &str) -> Check {
    let places = [
        format!("/usr/lib/debug/boot/vmlinux-{release}"),
        format!("/usr/lib/debug/lib/modules/{release}/vmlinux"),
        format!("/lib/modules/{release}/build/vmlinux"),
    ];
    match places.iter().find(|path| Path::new(path).exists()) {
        Some(path) => Check::works("kernel-debug-info", &format!("found at {path}")),
        None => Check::lacks(
            "kernel-debug-info",
            "not installed; only kernel lines and local variables need it",
            &format!(
                "sudo apt install linux-image-{release}-dbg (or your distribution's), or set DEBUGINFOD_URLS"
            ),
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn yama_and_the_ptrace_capability_decide_attaching() {
        let allowed =
            |capabilities| [0, 1, 2, 3].map(|yama| attach(yama, capabilities).remedy.is_none());
        assert_eq!(allowed(0), [true, false, false, false]);
        assert_eq!(allowed(u64::MAX), [true, true, true, false]);
    }

    #[test]
    fn only_the_chosen_lockdown_mode_counts() {
        assert!(lockdown("none [integrity] confidentiality").remedy.is_none());
        assert!(lockdown("none integrity [confidentiality]").remedy.is_some());
    }
}
