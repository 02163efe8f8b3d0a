//! The counters by which a program knows that one of its markers is being traced.
//!
//! Other tracers count in them too, so each is raised and lowered by one, and never set.

use callscope_model::Address;
use callscope_sys::memory::Memory;

/// Raises the counters, and returns those that are to be lowered again.
pub fn raise(memory: &Memory, semaphores: &[Address]) -> Vec<Address> {
    let mut raised = semaphores.to_vec();
    raised.retain(|address| add(memory, *address, 1));
    raised
}

pub fn lower(memory: &Memory, semaphores: &[Address]) {
    for address in semaphores {
        add(memory, *address, -1);
    }
}

/// Returns whether the counter was changed. All threads are stopped, so nothing else changes it.
fn add(memory: &Memory, address: Address, change: i16) -> bool {
    let mut bytes = [0; 2];
    let is_read = memory.read(address, &mut bytes).is_ok();
    let is_changed = match u16::from_le_bytes(bytes).checked_add_signed(change) {
        Some(count) if is_read => memory.write(address, &count.to_le_bytes()).is_ok(),
        _ => false,
    };
    if !is_changed {
        log::info!("the semaphore at {address:#x} cannot be changed");
    }
    is_changed
}
