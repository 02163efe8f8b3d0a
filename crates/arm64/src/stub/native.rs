//! What can be known of stubs only on an arm64 machine: its clock's rate, and what they cost.
#![allow(unsafe_code)]

use std::arch::asm;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use callscope_contract::{Block, Geometry, ProbeSlot, Recipe, Setting};
use callscope_model::{Address, Bias, Expr, Nanos, Plan, Read, SiteId};
use memmap2::MmapMut;

use super::{BLOCK_WORD, Stubs};
use crate::assembler::encode;

pub(super) fn ticks_per_second() -> u64 {
    let rate;
    // SAFETY: Linux lets every program read this register, and reading it changes nothing.
    unsafe { asm!("mrs {}, cntfrq_el0", out(reg) rate, options(nomem, nostack, preserves_flags)) };
    rate
}

/// What an entry and an exit, each with one value, add to a call on this machine.
pub fn call_cost() -> io::Result<Nanos> {
    const GEOMETRY: Geometry = Geometry { ring_bytes: 1 << 18, counters: 0 };
    const ROUNDS: u32 = 5;
    const CALLS: u32 = 200;
    let mut pool = MmapMut::map_anon(GEOMETRY.offset_of(2) as usize)?;
    // SAFETY: the mapping is aligned and writable, outlives this, and is reached only in this way.
    let words: &[AtomicU64] =
        unsafe { std::slice::from_raw_parts(pool.as_mut_ptr().cast(), pool.len() / 8) };
    let block = GEOMETRY.block(words, 1);
    block.magic.store(Block::MAGIC, Relaxed);
    block.address.store(block.magic.as_ptr() as u64, Relaxed);
    block.drops.store(1, Relaxed);

    let plans = [Expr::Argument(0), Expr::Result(0)]
        .map(|it| Plan { reads: vec![Read::Word(it)], ..Plan::default() });
    let points = plans.each_ref().map(|plan| (SiteId(1), Recipe::recording(plan)));
    let header = Address(words.as_ptr() as u64);
    let setting =
        Setting { bias: Bias(0), header, ring_bytes: GEOMETRY.ring_bytes, notes_chunks: false };
    let stubs = Stubs::generate(&points, setting).map_err(io::Error::other)?;
    let mut bytes = stubs.code.clone();
    for point in 0..points.len() {
        let slot = ProbeSlot { point, address: bytes.len() as u64, forbids_system_calls: true };
        stubs.emit_probe(slot, Address::ZERO, &mut bytes);
    }
    bytes.extend(encode::RETURN.to_le_bytes());
    let mut code = MmapMut::map_anon(bytes.len())?;
    code.copy_from_slice(&bytes);
    // The kernel makes the caches agree when a page first becomes code.
    let code = code.make_exec()?;

    let mut least = Nanos(u64::MAX);
    for _ in 0..ROUNDS {
        block.cursor.store(0, Relaxed);
        let start = Instant::now();
        for _ in 0..CALLS {
            // SAFETY: the function is nothing but probes, which keep every register. The word at
            // the thread pointer is the C library's spare one, and gets its value back.
            unsafe {
                asm!(
                    "mrs {pointer}, tpidr_el0",
                    "ldr {before}, [{pointer}, {word}]",
                    "str {block}, [{pointer}, {word}]",
                    "blr {function}",
                    "str {before}, [{pointer}, {word}]",
                    pointer = out(reg) _,
                    before = out(reg) _,
                    block = in(reg) block.magic.as_ptr(),
                    function = in(reg) code[stubs.code.len()..].as_ptr(),
                    word = const BLOCK_WORD,
                    out("x30") _,
                );
            }
        }
        least = least.min(Nanos((start.elapsed() / CALLS).as_nanos() as u64));
    }
    Ok(least)
}
