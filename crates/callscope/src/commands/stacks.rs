//! `callscope stacks`: where each thread of a running process is.

mod json;
mod text;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use callscope_elf::DebugSearch;
use callscope_report::{count_text, duration_text};
use callscope_sys::procfs::{self, Status};

use crate::output::{Destination, TextOrJson};
use crate::say;

/// Show where each thread of a running process is, with its arguments, and find deadlocks
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  callscope stacks -p 4242
  callscope stacks -p 4242 --children
  callscope stacks -p 4242 --format json")]
pub struct Args {
    /// The process, which is stopped for a moment and left as it was. May be repeated
    #[arg(short, long, required = true)]
    #[arg(value_parser = crate::units::pid)]
    pid: Vec<u32>,

    /// Also show its descendants, such as a server's workers
    #[arg(long)]
    children: bool,

    /// Text, or a JSON object for each thread
    #[arg(long, default_value = "text")]
    format: TextOrJson,

    /// Look for separate debug info here first
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,

    #[command(flatten)]
    destination: Destination,
}

pub fn run(Args { pid, children, format, debug_dir, destination }: Args) -> Result<ExitCode> {
    for dir in &debug_dir {
        ensure!(dir.is_dir(), "--debug-dir {}: no such folder", dir.display());
    }
    ensure!(
        procfs::is_of_own_namespace(),
        "/proc is missing or is another pid namespace's, so its ids name other processes"
    );
    let (mut writer, _) = destination.open()?;
    // An id may be that of any of a process's threads.
    let process_of = |id: &u32| Status::of(*id).map_or(*id, |status| status.number("Tgid"));
    let named: Vec<u32> = pid.iter().map(process_of).collect();
    let descendants = if children { procfs::descendants(&named)? } else { Vec::new() };
    let mut separator = "";
    for &pid in named.iter().chain(&descendants) {
        let search = DebugSearch { dirs: debug_dir.clone(), root: None };
        let taken = callscope_snapshot::take(pid, search);
        let snapshot = match taken.with_context(|| format!("cannot look at process {pid}")) {
            Ok(snapshot) => snapshot,
            Err(error) if named.contains(&pid) => return Err(error),
            Err(error) => {
                say(format_args!("warning: {error:#}"));
                continue;
            }
        };
        writer.write_all(&match format {
            TextOrJson::Text => format!("{separator}{}", text::threads(&snapshot.threads)).into(),
            TextOrJson::Json => json::threads(&snapshot.threads),
        })?;
        separator = "\n";
        say(format_args!(
            "process {pid} has {}, and was stopped for {}",
            count_text(snapshot.threads.len() as u64, "thread"),
            duration_text(snapshot.paused.as_nanos() as u64)
        ));
    }
    Ok(ExitCode::SUCCESS)
}
