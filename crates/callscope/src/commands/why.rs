//! `callscope why`: where each failure of a recording began.

use std::io::BufWriter;
use std::process::ExitCode;

use anyhow::Result;
use callscope_model::Exit;
use callscope_report::{Why, count_text};

use crate::output::{Destination, TextOrJson};
use crate::reading::{Input, warn_of_loss};
use crate::say;

/// Show where each failure began, and the calls that carried it up
#[derive(clap::Args)]
#[command(mut_arg("probes", |probes| probes.help("Explain these functions' failures, handled or not")))]
#[command(mut_arg("errors", |unused| unused.hide(true)))]
#[command(after_help = "\
Examples:
  callscope why
  callscope why trace.callscope load_config
  callscope why mount.callscope syscall:mount")]
pub struct Args {
    #[command(flatten)]
    input: Input,

    /// Text, or a JSON object for each failure
    #[arg(long, default_value = "text")]
    format: TextOrJson,

    #[command(flatten)]
    destination: Destination,

    /// Do not start a pager at a terminal
    #[arg(long)]
    no_pager: bool,
}

pub fn run(Args { mut input, format, destination, no_pager }: Args) -> Result<ExitCode> {
    // Here they say whose failures to explain, which takes every other call too.
    let probes = std::mem::take(&mut input.probes);
    let mut reading = input.open(&input.file)?;
    let chosen =
        probes.iter().map(|spec| reading.function_test(spec, "why")).collect::<Result<_>>()?;
    let (writer, style) = destination.open_paged(&input.file, !no_pager)?;
    let text_style = (format == TextOrJson::Text).then_some(style);
    let mut why = Why::new(Box::new(BufWriter::new(writer)), text_style, chosen);
    let summary = reading.read(&mut why, !style.watched)?;
    let Why { printed, failed_calls, has_printed_doubtful, .. } = why;
    // This waits for any pager.
    drop(why);
    warn_of_loss(&input.file, &summary, "a chain may stop short of its origin");
    if failed_calls == 0 {
        say("no call failed");
    } else if printed == 0 {
        let whose = if probes.is_empty() {
            "each was handled by a caller"
        } else {
            "none of them is named"
        };
        let calls = count_text(failed_calls, "call");
        say(format_args!(
            "{calls} failed, but {whose}; `replay --errors` lists them, and `why FILE FUNCTION` explains one"
        ));
    } else if has_printed_doubtful {
        say("a call with no result may have handled the failure beneath it, which is only its \
             latest; `replay --errors` lists them all");
    }
    if printed == 0 && probes.is_empty() && summary.exit.is_some_and(|exit| exit != Exit::Code(0)) {
        say(
            "the command itself failed; to see inside the system's libraries too, list its failed \
             system calls: callscope trace --errors 'syscall:*' --engine patch -- COMMAND",
        );
    }
    Ok(ExitCode::SUCCESS)
}
