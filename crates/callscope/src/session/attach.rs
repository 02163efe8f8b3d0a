//! Attaching the patch engine to running processes, and to their descendants.

use std::collections::HashSet;

use anyhow::{Context, Result, bail};
use callscope_model::{Consumer, Reason, Refusal};
use callscope_sys::procfs::{self, Status, descendants};

use super::target::is_go;
use super::user::UserSide;
use crate::say;

/// Attaches to all the `named` processes or to none. Returns those attached to.
pub fn attach(
    user: &mut UserSide,
    named: &[u32],
    with_descendants: bool,
    out: &mut dyn Consumer,
) -> Result<Vec<u32>> {
    // A probe need only match in one of them.
    let mut examined = named.to_vec();
    if with_descendants {
        examined.extend(descendants(named)?);
    }
    let mut unfit = user.examine(&examined, out)?;
    for pid in named {
        if let Some(why) = unfit.get(pid) {
            bail!("cannot attach to process {pid}: {why}");
        }
    }
    for pid in named {
        user.engine.attach(*pid, out).with_context(|| format!("cannot attach to process {pid}"))?;
    }

    let mut attached = named.to_vec();
    let mut seen: HashSet<u32> = named.iter().copied().collect();
    // What a process starts once it is attached to is traced from birth. But one that was not yet
    // attached to may have started another since the list was made.
    loop {
        let keeper = user.engine.keeper_pid();
        let is_untraced =
            |pid: u32| Status::of(pid).is_ok_and(|it| it.number("TracerPid") != keeper);
        let mut new = descendants(&attached)?;
        new.retain(|pid| seen.insert(*pid) && is_untraced(*pid));
        if !with_descendants {
            warn_of(&new);
            return Ok(attached);
        }
        let before = attached.len();
        for pid in new {
            match attach_descendant(user, pid, unfit.remove(&pid), out) {
                Ok(()) => attached.push(pid),
                Err(_) if procfs::live_thread(pid).is_none() => {}
                Err(why) => user.engine.refuse(refusal(pid, &why), out)?,
            }
        }
        if attached.len() == before {
            return Ok(attached);
        }
    }
}

/// Gives the reason if the process is left untraced.
fn attach_descendant(
    user: &mut UserSide,
    pid: u32,
    unfit: Option<String>,
    out: &mut dyn Consumer,
) -> Result<(), String> {
    if is_go(pid) {
        return Err("a running Go program cannot be patched safely".to_owned());
    }
    match unfit {
        Some(why) => Err(why),
        None => user.engine.attach(pid, out).map_err(|error| error.to_string()),
    }
}

fn warn_of(untraced: &[u32]) {
    match untraced {
        [] => {}
        [pid] => say(format_args!(
            "warning: child process {pid} is running already, and is not traced without --children"
        )),
        all => say(format_args!(
            "warning: {} child processes are running already, and are not traced without --children",
            all.len()
        )),
    }
}

fn refusal(pid: u32, why: &str) -> Refusal {
    Refusal {
        function: "*".to_owned(),
        object: procfs::comm(pid).unwrap_or_default(),
        reason: Reason::Unsupported,
        message: format!("process {pid} is not traced: {why}"),
        remedy: String::new(),
    }
}
