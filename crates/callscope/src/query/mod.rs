//! What `list`, `explain`, `lines` and `vars` share: where they look, and how they print.

mod print;
mod user;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::anyhow;
use callscope_elf::{DebugSearch, Elf};
use callscope_kernel::Kernel;
use callscope_model::{Reason, Refusal};
use callscope_probe::{Inspection, LineRow, Provider, Row, Spec, VarRow, objects_of};
use callscope_report::escape;

pub use self::print::{Format, Printer, place};
pub use self::user::loaded_by;
use crate::output::Destination;

#[derive(clap::Args)]
pub struct Query {
    /// Look in this executable or library, and in the libraries that it needs
    #[arg(short = 'x', long = "exec", value_name = "FILE", conflicts_with = "pid")]
    file: Option<PathBuf>,

    /// Look in everything that this process has loaded
    #[arg(short, long, value_parser = crate::units::pid)]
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

/// What WHERE names.
pub struct Subject {
    /// The program first. Empty for a kernel.
    files: Vec<Arc<Elf>>,
    /// The running one, unless WHERE is a kernel's or a module's file.
    kernel: Kernel,
}

impl Query {
    /// The subject is never freed, which for a kernel would take a tenth of the command's time.
    pub fn open(&self) -> anyhow::Result<(&'static Subject, Printer)> {
        let search = DebugSearch { dirs: self.debug_dir.clone(), root: None };
        let mut files = match (&self.file, self.pid) {
            (Some(file), _) => objects_of(&user::locate(file), &search)?,
            (None, Some(pid)) => user::loaded_by(pid, search.clone())?,
            (None, None) => Vec::new(),
        };
        let in_file = files.first().and_then(|file| Kernel::in_file(file, &search));
        if in_file.is_some() {
            files.clear();
        }
        let kernel = in_file.unwrap_or_else(|| Kernel::running(&search));
        let subject = Box::leak(Box::new(Subject { files, kernel }));
        Ok((subject, Printer::new(self.format, &self.destination)?))
    }
}

impl Subject {
    /// A row for each place that `spec` matches, or one with the reason why there is none.
    pub fn rows(&self, spec: &Spec, with_notes: bool) -> Vec<Row> {
        if spec.provider == Provider::Python {
            return vec![callscope_python::row(spec, &self.files)];
        }
        match self.inspect(spec) {
            Some(inspection) => user::rows(&inspection, with_notes),
            None => {
                let hint =
                    |row: Row| Row { refusal: row.refusal.map(|it| with_hint(spec, it)), ..row };
                self.kernel.rows(spec).into_iter().map(hint).collect()
            }
        }
    }

    pub fn lines(&self, spec: &Spec) -> anyhow::Result<Vec<LineRow>> {
        refuse_python(spec)?;
        match self.inspect(&spec.every_line()) {
            Some(inspection) => user::lines(&inspection),
            None => self.kernel.lines(spec).map_err(|refusal| with_hint(spec, refusal)),
        }
        .map_err(refused)
    }

    pub fn variables(&self, spec: &Spec) -> anyhow::Result<Vec<(Row, Vec<VarRow>)>> {
        refuse_python(spec)?;
        match self.inspect(&spec.at(spec.position.clone())) {
            Some(inspection) => inspection.variables(spec),
            None => self.kernel.variables(spec).map_err(|refusal| with_hint(spec, refusal)),
        }
        .map_err(refused)
    }

    /// `None` if `spec` is for the kernel, as any is where there is no program to look in.
    fn inspect(&self, spec: &Spec) -> Option<Inspection> {
        let is_user = match spec.provider {
            Provider::User => !self.files.is_empty(),
            provider => provider.is_user(),
        };
        is_user.then(|| Inspection::new(spec, &self.files))
    }
}

fn refuse_python(spec: &Spec) -> anyhow::Result<()> {
    let why = "a Python function is known only once it is called, and only its calls can be probed";
    anyhow::ensure!(spec.provider != Provider::Python, "`{spec}`: {why}");
    Ok(())
}

/// A probe with no provider that the kernel cannot answer for may have been meant for a program.
fn with_hint(spec: &Spec, mut refusal: Refusal) -> Refusal {
    let is_unanswered = matches!(refusal.reason, Reason::NotFound | Reason::Permission);
    if spec.provider == Provider::User && is_unanswered {
        refusal
            .remedy
            .insert_str(0, "add -x FILE or -p PID to look in a program; for the kernel, ");
    }
    refusal
}

fn refused(Refusal { reason, message, remedy, .. }: Refusal) -> anyhow::Error {
    anyhow!("{} ({}); {}", escape(&message), reason.word(), escape(&remedy))
}
