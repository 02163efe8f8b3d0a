//! A flame graph, as SVG. It has no script, so it is safe to open and shows wherever images do.

use std::io::{self, Write};

use callscope_model::Space;
use callscope_report::stacks::{Frame, Order, Stack, Stacks};
use callscope_report::{count_text, duration_text, escape};

const WIDTH: f64 = 1200.0;
const MARGIN: f64 = 10.0;
const HEADING_HEIGHT: usize = 52;
const ROW_HEIGHT: usize = 18;
/// Narrower frames could not be seen, and there may be a million.
const MIN_FRAME_WIDTH: f64 = 0.1;
/// Of the 12-pixel monospace font.
const CHARACTER_WIDTH: f64 = 7.25;
const TEXT_INSET: f64 = 3.0;

pub fn write(all: &Stacks, title: &str, out: &mut impl Write) -> io::Result<()> {
    let outermost = all.walk(Order::Name).filter(|stack| stack.depth == 0);
    let whole_ns = outermost.fold(0, |sum, stack| stack.total.0.saturating_add(sum));
    let scale = (WIDTH - 2.0 * MARGIN) / whole_ns.max(1) as f64;
    let is_visible = |stack: &Stack<'_>| stack.total.0 as f64 * scale >= MIN_FRAME_WIDTH;
    let stacks: Vec<_> = all.walk(Order::Name).filter(is_visible).collect();
    let rows = stacks.iter().map(|stack| stack.depth + 1).max().unwrap_or(0);
    let floor = HEADING_HEIGHT + rows * ROW_HEIGHT;
    let height = floor + MARGIN as usize;
    let title = xml(title);
    let whole = duration_text(whole_ns);
    write!(
        out,
        r##"<?xml version="1.0" encoding="UTF-8"?>
<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}" height="{height}" font-family="monospace" font-size="12">
<style>g:hover rect {{ stroke: #000; stroke-width: 0.7 }} g text {{ pointer-events: none }}</style>
<rect width="100%" height="100%" fill="#fdfcf8"/>
<text x="{MARGIN}" y="22" font-size="16" font-weight="bold">{title}</text>
<text x="{MARGIN}" y="40" fill="#555">{whole} in traced calls. Width is time, summed over threads. Callees sit on their callers, in order of name.</text>
"##
    )?;
    for stack in &stacks {
        let x = MARGIN + stack.offset.0 as f64 * scale;
        let width = stack.total.0 as f64 * scale;
        let y = floor - (stack.depth + 1) * ROW_HEIGHT;
        let name = xml(&stack.frame.name);
        let calls = count_text(stack.calls, if stack.frame.is_process { "run" } else { "call" });
        let [total, own] = [stack.total.0, stack.own.0].map(duration_text);
        let percent = 100.0 * stack.total.0 as f64 / whole_ns as f64;
        let fill = colour(stack.frame);
        let height = ROW_HEIGHT - 1;
        write!(out, "<g><title>{name} ({calls}, {total}, {percent:.2}%, self {own})</title>")?;
        write!(
            out,
            r#"<rect x="{x:.2}" y="{y}" width="{width:.2}" height="{height}" rx="1.5" fill="{fill}"/>"#
        )?;
        if let Some(label) = label(&stack.frame.name, width) {
            let x = x + TEXT_INSET;
            let y = y + 13;
            write!(out, r#"<text x="{x:.2}" y="{y}">{}</text>"#, xml(&label))?;
        }
        writeln!(out, "</g>")?;
    }
    writeln!(out, "</svg>")?;
    out.flush()
}

/// As much of the name as fits, if that is enough to be of use.
fn label(name: &str, width: f64) -> Option<String> {
    let name = escape(name);
    let room = ((width - 2.0 * TEXT_INSET) / CHARACTER_WIDTH) as usize;
    if name.chars().count() <= room {
        return Some(name.into_owned());
    }
    (room >= 4).then(|| name.chars().take(room - 1).chain(['…']).collect())
}

/// Warm in user space and cool in the kernel. A function has the same colour wherever it appears.
fn colour(frame: &Frame) -> String {
    let [a, b, c, _] = crc32fast::hash(frame.name.as_bytes()).to_le_bytes();
    let (red, green, blue) = match frame.space {
        _ if frame.is_process => (205, 205, 195),
        Space::User => (232 + a % 24, 130 + b % 96, 60 + c % 48),
        Space::Kernel => (110 + a % 48, 165 + b % 56, 225 + c % 31),
    };
    format!("#{red:02x}{green:02x}{blue:02x}")
}

/// Text that XML takes as text. It has no way at all to write most controls, or the last two here.
fn xml(text: &str) -> String {
    let text = escape(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    text.replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}
