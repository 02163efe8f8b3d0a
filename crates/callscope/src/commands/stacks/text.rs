//! Threads as text, with those that stand alike in one group.

use callscope_model::{StackFrame, Value};
use callscope_report::{escape, text_value};
use callscope_snapshot::{Frame, Mutex, ThreadStack, cycles};

/// How many threads of a group are named in its heading.
const NAMED: usize = 8;

pub fn threads(threads: &[ThreadStack]) -> String {
    let mut groups: Vec<Vec<&ThreadStack>> = Vec::new();
    for stack in threads {
        match groups.iter_mut().find(|group| stand_alike(group[0], stack)) {
            Some(group) => group.push(stack),
            None => groups.push(vec![stack]),
        }
    }
    let mut paragraphs: Vec<String> =
        groups.iter().map(|group| group_text(group, threads)).collect();
    for cycle in cycles(threads) {
        let mut text = "Deadlock:\n".to_owned();
        for stack in cycle {
            text += &format!("  {}{}\n", label(stack), wait_text(stack, threads));
        }
        paragraphs.push(text);
    }
    paragraphs.join("\n")
}

/// Whether they are at the same place, by the same calls, and wait for the same mutex if any.
fn stand_alike(one: &ThreadStack, other: &ThreadStack) -> bool {
    let mutex = |stack: &ThreadStack| stack.wants.as_ref().map(|mutex| mutex.address);
    let pc = |frame: &Frame| frame.place.pc;
    mutex(one) == mutex(other) && one.frames.iter().map(pc).eq(other.frames.iter().map(pc))
}

fn label(stack: &ThreadStack) -> String {
    format!("{}/{}", escape(&stack.comm), stack.thread.tid)
}

fn wait_text(waiter: &ThreadStack, all: &[ThreadStack]) -> String {
    let Some(Mutex { address, name, holder }) = &waiter.wants else { return String::new() };
    let mutex = match name {
        Some(name) => format!("{} ({address:#x})", escape(name)),
        None => format!("{address:#x}"),
    };
    match all.iter().find(|stack| Some(stack.thread.tid) == *holder) {
        Some(holder) => format!(" waiting for mutex {mutex}, held by {}", label(holder)),
        None => format!(" waiting for mutex {mutex}, whose holder is not known"),
    }
}

fn group_text(group: &[&ThreadStack], all: &[ThreadStack]) -> String {
    let names: Vec<String> = group.iter().take(NAMED).map(|stack| label(stack)).collect();
    let mut text = match group.len() {
        1 => names.join(""),
        count @ ..=NAMED => format!("{count} threads ({})", names.join(", ")),
        count => format!("{count} threads ({}, …)", names.join(", ")),
    };
    text += &wait_text(group[0], all);
    text += "\n";
    for index in 0..group[0].frames.len() {
        let frames: Vec<&Frame> = group.iter().map(|stack| &stack.frames[index]).collect();
        text += &format!("  {}\n", frame_text(&frames));
    }
    if group[0].frames.is_empty() {
        text += "  (it runs in the kernel, and could not be stopped)\n";
    }
    text
}

/// The same frame of several threads. An argument that differs among them is not shown.
fn frame_text(frames: &[&Frame]) -> String {
    let Frame { place: StackFrame { pc, object, function, file, line }, inlined, args } = frames[0];
    let mut text = match function {
        Some(function) => escape(function).into_owned(),
        None => format!("{pc:#x}"),
    };
    if let Some(args) = args {
        let is_shared = |argument| {
            frames.iter().all(|frame| frame.args.iter().flatten().any(|other| other == argument))
        };
        let mut shown = Vec::new();
        for argument @ (name, value) in args {
            let is_shown = frames.len() == 1 || is_shared(argument);
            let value = if is_shown { value_text(value) } else { "<differs>".to_owned() };
            shown.push(format!("{}={value}", escape(name)));
        }
        text += &format!("({})", shown.join(", "));
    }
    if *inlined {
        text += " inlined";
    }
    match (file, line, object) {
        (Some(file), Some(line), _) => {
            format!("{text} at {}:{line}", escape(file.rsplit('/').next().unwrap_or(file)))
        }
        (_, _, Some(object)) => format!("{text} in {}", escape(object)),
        _ => text,
    }
}

fn value_text(value: &Value) -> String {
    let mut text = Vec::new();
    text_value(&mut text, value);
    String::from_utf8_lossy(&text).into_owned()
}
