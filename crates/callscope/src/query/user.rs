//! Answers for user programs: the resolver's places, with the patch planner's verdict on each.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow};
use callscope_elf::{DebugSearch, Elf};
use callscope_model::{Reason, Refusal};
use callscope_probe::source::line_rows;
use callscope_probe::{Inspected, Inspection, LineRow, Row};
use callscope_sites::{Assessment, Mode, assess};
use callscope_sys::procfs;

use crate::session::search_path;

/// A bare name that is not in the current folder is sought on the path, as `trace` would.
pub fn locate(file: &Path) -> PathBuf {
    let on_path = (!file.exists()).then(|| search_path(file.as_os_str()).ok()).flatten();
    let found = on_path.unwrap_or_else(|| file.to_owned());
    // A trace knows a program by the file that its links lead to.
    found.canonicalize().ok().filter(|_| found.is_symlink()).unwrap_or(found)
}

/// The program of a process, then its libraries.
pub fn loaded_by(pid: u32, search: DebugSearch) -> anyhow::Result<Vec<Arc<Elf>>> {
    let explain = |error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => anyhow!("there is no process {pid}"),
        io::ErrorKind::PermissionDenied => {
            anyhow!(
                "no permission to look into process {pid}: run as its owner or as root, or use -x"
            )
        }
        _ => anyhow::Error::new(error).context(format!("cannot look into process {pid}")),
    };
    let thread = procfs::live_thread(pid).unwrap_or(pid);
    let folder = PathBuf::from(format!("/proc/{thread}"));
    let mut mappings = procfs::mappings(thread).map_err(explain)?;
    let root = folder.join("root");
    let search = DebugSearch { root: Some(root.clone()), ..search };
    let program =
        folder.join("exe").read_link().with_context(|| format!("process {pid} runs no program"))?;
    let program = PathBuf::from(program.to_string_lossy().trim_end_matches(" (deleted)"));
    let file = File::open(folder.join("exe")).map_err(explain)?;
    let mut objects = vec![Elf::from_file(file, &program, &search)?];
    mappings.retain(|mapping| mapping.executable && mapping.path != program);
    mappings.dedup_by(|a, b| a.path == b.path);
    objects.extend(mappings.iter().filter_map(|mapping| {
        let path = root.join(mapping.path.strip_prefix("/").ok()?);
        Elf::from_file(File::open(&path).ok().filter(|_| path.is_file())?, &mapping.path, &search)
            .ok()
    }));
    Ok(objects.into_iter().map(Arc::new).collect())
}

fn assessments(object: &Inspected) -> Vec<Assessment> {
    assess(object.elf(), &object.targets, Mode::Patch)
}

pub fn rows(inspection: &Inspection, with_notes: bool) -> Vec<Row> {
    let is_listed = |refusal| inspection.objects.iter().any(|it| it.refusals.contains(refusal));
    if let Some(refusal) = inspection.unmatched.as_ref().filter(|refusal| !is_listed(refusal)) {
        return vec![refusal.clone().into()];
    }
    let note = |warning: &Refusal| format!("Warning: {}; {}.", warning.message, warning.remedy);
    let is_warning =
        |refusal: &&Refusal| matches!(refusal.reason, Reason::CallsMayBeMissed | Reason::Merged);
    let mut all = Vec::new();
    for object in &inspection.objects {
        let (warnings, refusals): (Vec<_>, Vec<_>) = object.refusals.iter().partition(is_warning);
        for (mut row, assessment) in object.rows(with_notes).into_iter().zip(assessments(object)) {
            row.notes.extend(warnings.iter().copied().chain(&assessment.warnings).map(note));
            row.notes.extend(assessment.steps.iter().map(|step| format!("The {step}.")));
            all.push(Row { refusal: assessment.refusal, ..row });
        }
        all.extend(refusals.into_iter().cloned().map(Row::from));
    }
    all
}

pub fn lines(inspection: &Inspection) -> Result<Vec<LineRow>, Refusal> {
    if let Some(refusal) = &inspection.unmatched {
        return Err(refusal.clone());
    }
    let of_object = |object: &Inspected| {
        let placeable = assessments(object).into_iter().map(|it| it.refusal.is_none());
        line_rows(object.targets.iter().zip(placeable), |file| object.source_text(file))
    };
    Ok(inspection.objects.iter().flat_map(of_object).collect())
}
