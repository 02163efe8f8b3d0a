//! Folded stacks, as flame graph tools read them: `outer;inner NANOSECONDS`.

use std::io::{self, Write};

use callscope_model::Space;
use callscope_report::escape;
use callscope_report::stacks::{Order, Stacks};

pub fn write(stacks: &Stacks, out: &mut impl Write) -> io::Result<()> {
    let mut path = String::new();
    // Where each frame of the path starts.
    let mut starts = Vec::new();
    for stack in stacks.walk(Order::Name) {
        path.truncate(starts.get(stack.depth).copied().unwrap_or(path.len()));
        starts.truncate(stack.depth);
        starts.push(path.len());
        if stack.depth > 0 {
            path.push(';');
        }
        // The format has no way to quote its separator.
        path.push_str(&escape(&stack.frame.name).replace(';', ":"));
        if stack.frame.space == Space::Kernel {
            path.push_str("_[k]");
        }
        writeln!(out, "{path} {}", stack.own.0)?;
    }
    out.flush()
}
