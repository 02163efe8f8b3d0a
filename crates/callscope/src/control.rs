//! The socket through which `enable`, `disable` and `sets` reach a running trace.
//!
//! It is in the abstract namespace, so nothing is left behind however the trace ends. Such a socket
//! has no permissions, so the trace checks each caller's user id.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use rustix::net::sockopt::socket_peercred;

const MAX_MESSAGE: u64 = 64 * 1024;
/// How long a caller has to send its request.
const PATIENCE: Duration = Duration::from_secs(5);
const DONE: &str = "done\n";

/// A request to switch sets on or off, or with no sets to list them. The caller waits until it is
/// answered.
pub struct Switch {
    pub on: bool,
    pub sets: Vec<String>,
    caller: UnixStream,
}

impl Switch {
    /// Success may carry warnings, a line each.
    pub fn answer(mut self, result: Result<String>) {
        let text = result
            .map_or_else(|error| format!("{error:#}"), |warnings| format!("{DONE}{warnings}"));
        // A caller that has gone needs no answer.
        let _ = self.caller.write_all(text.as_bytes());
    }

    fn receive(caller: UnixStream) -> Option<Switch> {
        let user = socket_peercred(&caller).ok()?.uid;
        let mut switch = Switch { on: false, sets: Vec::new(), caller };
        if !user.is_root() && user != rustix::process::geteuid() {
            switch.answer(Err(anyhow!(
                "permission denied: only the trace's owner and root may switch it"
            )));
            return None;
        }
        switch.caller.set_read_timeout(Some(PATIENCE)).ok()?;
        (switch.on, switch.sets) =
            serde_json::from_reader((&switch.caller).take(MAX_MESSAGE)).ok()?;
        Some(switch)
    }
}

/// Takes the name, and passes on each request that comes from someone entitled to make it.
pub fn listen(name: &str) -> Result<Receiver<Switch>> {
    let listener =
        UnixListener::bind_addr(&address(name)?).map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => anyhow!("another trace is already named {name:?}"),
            _ => anyhow!("cannot name this trace {name:?}: {error}"),
        })?;
    let (sender, receiver) = mpsc::channel();
    let serve = move || {
        let mut switches = listener.incoming().flatten().filter_map(Switch::receive);
        switches.try_for_each(|switch| sender.send(switch).ok())
    };
    let spawned = std::thread::Builder::new().spawn(serve);
    spawned.map_err(|error| crate::workers::explain("a thread", error))?;
    Ok(receiver)
}

/// Returns, with any warnings, once the change is in force.
pub fn switch(name: &str, on: bool, sets: &[String]) -> Result<String> {
    let mut trace = UnixStream::connect_addr(&address(name)?)
        .ok()
        .with_context(|| format!("no running trace is named {name:?}"))?;
    // A trace that refuses does so without reading, so only its answer matters.
    let _ = trace
        .write_all(&serde_json::to_vec(&(on, sets))?)
        .and_then(|()| trace.shutdown(Shutdown::Write));
    let mut answer = Vec::new();
    let _ = trace.take(MAX_MESSAGE).read_to_end(&mut answer);
    let lines = String::from_utf8_lossy(&answer);
    let answer: String =
        lines.lines().map(|line| format!("{}\n", callscope_report::escape(line))).collect();
    match answer.strip_prefix(DONE) {
        Some(warnings) => Ok(warnings.to_owned()),
        None if answer.is_empty() => {
            bail!("the trace {name:?} ended before the change was in force")
        }
        None => bail!("{}", answer.trim_end()),
    }
}

/// A line for each set of the trace.
pub fn list(name: &str) -> Result<String> {
    switch(name, false, &[])
}

fn address(name: &str) -> Result<SocketAddr> {
    let address = SocketAddr::from_abstract_name(format!("callscope/{name}"))
        .ok()
        .filter(|_| !name.is_empty());
    address.context("a trace's name must be from 1 to 97 bytes long")
}
