//! The command line: one variant for each module of `commands`.

use std::process::ExitCode;

use clap::error::ErrorKind;

use crate::commands;

const HELP: &str = "\
{about}

Which command answers your question?
  What does it call, and with what?   callscope trace -- ./app
  Why does it fail?                   callscope record -- ./app; callscope why
  Why does it work there, not here?   callscope diff good.callscope bad.callscope
  Why does it hang?                   callscope stacks -p PID
  Where does the time go?             callscope top -p PID
  Why is one request slow?            callscope trace -t 'handle if $duration > 10ms' -p PID
  What can I probe?                   callscope list '*' -x ./app
  Why can I not probe that?           callscope explain PROBE -x ./app; callscope doctor

{usage-heading} {usage}

{all-args}";

/// The commands that run a program or attach to one.
const TRACERS: [&str; 3] = ["trace", "record", "top"];
const TARGETS: [&str; 5] = ["--", "-p", "--pid", "-a", "--all"];

/// The headings of the options of `trace`, `record` and `top`, each with its options' long names.
#[rustfmt::skip]
const HEADINGS: [(&str, &[&str]); 5] = [
    ("Whom to trace", &["pid", "children", "no-aslr", "all", "comm", "uid", "cgroup", "duration"]),
    ("What to trace", &[
        "trigger", "exclude", "no-libcalls", "inlined", "interrupts", "sched", "debug-dir",
        "probes", "only", "name",
    ]),
    ("What to keep", &["depth", "min-time", "errors", "hide", "last"]),
    ("Cost", &["budget", "count", "engine", "on-full", "buffer"]),
    ("Output", &[
        "format", "no-fold", "lifecycle", "output", "color", "by", "hist", "sort", "top", "interval",
    ]),
];

fn group_options(command: clap::Command) -> clap::Command {
    if !TRACERS.contains(&command.get_name()) {
        return command;
    }
    command.mut_args(|option| {
        let name = option.get_long().unwrap_or_default();
        match HEADINGS.iter().find(|(_, names)| names.contains(&name)) {
            Some((heading, _)) => option.help_heading(heading),
            None => option,
        }
    })
}

/// What to add to a mistake in the command line. strace's users leave out the `--`.
pub fn hint_for(mistake: &clap::Error) -> Option<String> {
    let words = Vec::from_iter(std::env::args_os().skip(1));
    let tracer = TRACERS.iter().find(|name| words.first().is_some_and(|word| word == **name))?;
    let has_target = words.iter().any(|word| TARGETS.iter().any(|target| word == target));
    let kinds = [ErrorKind::MissingRequiredArgument, ErrorKind::UnknownArgument];
    (kinds.contains(&mistake.kind()) && !has_target)
        .then(|| format!("a command to run goes after `--`, as in: callscope {tracer} -- ls -l"))
}

/// Shows what a program ran, with which values, and how long it took
#[derive(clap::Parser)]
#[command(name = "callscope", version, max_term_width = 100)]
#[command(help_template = HELP, mut_subcommands = group_options)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Say what callscope is doing and why, on standard error
    #[arg(short, long, global = true, display_order = 900)]
    pub verbose: bool,
}

macro_rules! commands {
    ($($variant:ident => $module:ident,)*) => {
        #[derive(clap::Subcommand)]
        pub enum Command {
            $($variant(Box<commands::$module::Args>),)*
        }

        impl Command {
            pub fn run(self) -> anyhow::Result<ExitCode> {
                match self {
                    $(Command::$variant(args) => commands::$module::run(*args),)*
                }
            }
        }
    };
}

commands! {
    Trace => trace,
    Record => record,
    Top => top,
    Replay => replay,
    Report => report,
    Why => why,
    Diff => diff,
    Stacks => stacks,
    View => view,
    Doctor => doctor,
    Export => export,
    List => list,
    Lines => lines,
    Vars => vars,
    Explain => explain,
    Enable => enable,
    Disable => disable,
    Sets => sets,
    Completions => completions,
    Man => man,
}
