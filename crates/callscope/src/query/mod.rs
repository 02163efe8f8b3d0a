//! What `list`, `explain`, `lines` and `vars` share: where they look, and how they print.

mod print;
mod user;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{anyhow, bail};
use callscope_elf::{DebugSearch, Elf};
use callscope_model::Refusal;
use callscope_probe::{Inspection, LineRow, Provider, Row, Spec, VarRow, objects_of};
use callscope_report::escape;

pub use self::print::{Format, Printer, place};
use crate::output::Destination;

#[derive(clap::Args)]
pub struct Query {
    /// Look in this executable or library, and in the libraries that it needs
    #[arg(short = 'x', long = "exec", value_name = "FILE", conflicts_with = "pid")]
    file: Option<PathBuf>,

    /// Look in everything that this process has loaded
    #[arg(short, long)]
    pid: Option<u32>,

    /// Look for debug files and sources in this folder too. Repeatable
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,

    /// Text, or a JSON object a line
    #[arg(long, default_value = "tree")]
    format: Format,

    #[command(flatten)]
    destination: Destination,
}

/// The files that WHERE names, the program first. None for the kernel.
pub struct Subject {
    files: Vec<Arc<Elf>>,
}

impl Query {
    pub fn open(&self) -> anyhow::Result<(Subject, Printer)> {
        let search = DebugSearch { dirs: self.debug_dir.clone(), root: None };
        let files = match (&self.file, self.pid) {
            (Some(file), _) => objects_of(&user::locate(file), &search)?,
            (None, Some(pid)) => user::loaded_by(pid, search)?,
            (None, None) => Vec::new(),
        };
        Ok((Subject { files }, Printer::new(self.format, &self.destination)?))
    }
}

impl Subject {
    /// A row for each place that `spec` matches, or one with the reason why there is none.
    pub fn rows(&self, spec: &Spec, with_notes: bool) -> anyhow::Result<Vec<Row>> {
        Ok(user::rows(&self.inspect(spec)?, with_notes))
    }

    pub fn lines(&self, spec: &Spec) -> anyhow::Result<Vec<LineRow>> {
        user::lines(&self.inspect(&spec.every_line())?).map_err(refused)
    }

    pub fn variables(&self, spec: &Spec) -> anyhow::Result<Vec<(Row, Vec<VarRow>)>> {
        let place = spec.at(spec.position.clone());
        self.inspect(&place)?.variables(spec).map_err(refused)
    }

    fn inspect(&self, spec: &Spec) -> anyhow::Result<Inspection> {
        if spec.provider != Provider::User || self.files.is_empty() {
            bail!("say where to look for `{spec}`: -x FILE or -p PID");
        }
        Ok(Inspection::new(spec, &self.files))
    }
}

fn refused(Refusal { reason, message, remedy, .. }: Refusal) -> anyhow::Error {
    anyhow!("{} ({}); {}", escape(&message), reason.word(), escape(&remedy))
}
