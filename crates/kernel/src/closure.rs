//! What a trigger calls, as far as the kernel's machine code shows it.
//!
//! This is for kernels without multi links, where probing everything would take too long.

use std::collections::VecDeque;
use std::sync::Arc;

use callscope_code::Control;
use callscope_model::FileAddress;
use rustc_hash::FxHashSet;

use crate::Error;
use crate::image::Image;
use crate::select::Found;

/// How the names start of the routines that stand in for indirect calls.
const RETPOLINES: &str = "__x86_indirect_";

/// Up to `most` functions that `roots` reach by direct calls through functions that `accept`
/// takes, nearest first.
pub fn reached<'a>(
    images: &'a [Arc<Image>],
    roots: &[Found<'a>],
    most: usize,
    accept: impl Fn(&Found<'a>) -> bool,
) -> Result<Vec<Found<'a>>, Error> {
    let mut seen: FxHashSet<u64> = roots.iter().map(Found::address).collect();
    let mut queue: VecDeque<_> = roots.iter().copied().collect();
    let mut reached = Vec::new();
    while reached.len() < most
        && let Some(caller) = queue.pop_front()
    {
        for callee in Calls::of(images, &caller)?.direct {
            if seen.insert(callee.address()) && accept(&callee) {
                reached.push(callee);
                queue.push_back(callee);
            }
        }
    }
    reached.truncate(most);
    Ok(reached)
}

/// The direct callees of `callers` that call through a pointer, and so may lead back to them, as
/// `generic_perform_write` leads back to a file system.
pub fn bridges<'a>(
    images: &'a [Arc<Image>],
    callers: &[Found<'a>],
) -> Result<Vec<Found<'a>>, Error> {
    let mut seen: FxHashSet<u64> = callers.iter().map(Found::address).collect();
    let mut bridges = Vec::new();
    for caller in callers {
        for callee in Calls::of(images, caller)?.direct {
            if seen.insert(callee.address()) && Calls::of(images, &callee)?.any_indirect {
                bridges.push(callee);
            }
        }
    }
    Ok(bridges)
}

/// Where one function's calls and outgoing jumps lead.
#[derive(Default)]
struct Calls<'a> {
    direct: Vec<Found<'a>>,
    any_indirect: bool,
}

impl<'a> Calls<'a> {
    fn of(images: &'a [Arc<Image>], function: &Found<'_>) -> Result<Calls<'a>, Error> {
        let mut calls = Calls::default();
        let bytes = function.bytes()?;
        let processor = callscope_sites::processor(function.image.architecture());
        for instruction in processor.decode(&bytes, FileAddress(function.address())) {
            if matches!(instruction.control, Control::IndirectCall | Control::IndirectJump) {
                calls.any_indirect = true;
            } else if let Some(FileAddress(target)) = instruction.control.target()
                && !function.code.range.contains(&target)
                && let Some(callee) = Found::at(images, target)
            {
                if callee.name().starts_with(RETPOLINES) {
                    calls.any_indirect = true;
                } else if !callee.code.is_cold() {
                    calls.direct.push(callee);
                }
            }
        }
        Ok(calls)
    }
}
