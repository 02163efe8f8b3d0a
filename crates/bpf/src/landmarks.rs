//! What the engine must be told about the running kernel, since it reads no symbols itself.

use callscope_model::Address;

use crate::arch::MMAP_HANDLER;

/// The most kernel memory that the return hooks of a trace may take.
const HOOK_BUDGET: usize = 512 << 20;
/// About the size of one hook in a pool.
const HOOK_BYTES: usize = 72;

/// Where a multi link keeps the return hooks of open calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum ReturnHooks {
    /// In a pool for the link, with two for each function and each CPU. Before Linux 6.7.
    Pool,
    /// As `Pool`, but each CPU also has a ring with room for all of them. Linux 6.7 to 6.13.
    PoolWithRings,
    /// On a shadow stack for each task. Probes then get only some of the registers.
    #[default]
    ShadowStack,
}

/// The places at which probes are tried, and the facts that only symbols give away.
#[derive(Clone, Copy, Debug, Default)]
pub struct Landmarks {
    pub(crate) mmap_handler: Option<Address>,
    /// What the handler calls with the syscall's six arguments.
    pub(crate) mmap_core: Option<Address>,
    pub(crate) return_hooks: ReturnHooks,
    /// The id of the tracepoint `raw_syscalls:sys_enter`.
    pub(crate) sys_enter: Option<u32>,
}

impl Landmarks {
    /// Finds what probes on functions and instructions need, given a way to look up a symbol.
    pub fn find_functions<E>(
        &mut self,
        address_of: impl Fn(&str) -> Result<Option<Address>, E>,
    ) -> Result<(), E> {
        self.mmap_handler = address_of(MMAP_HANDLER)?;
        self.mmap_core = address_of("ksys_mmap_pgoff")?;
        // This function went away with the pool.
        self.return_hooks = if address_of("fprobe_exit_handler")?.is_none() {
            ReturnHooks::ShadowStack
        } else if address_of("objpool_init")?.is_some() {
            ReturnHooks::PoolWithRings
        } else {
            ReturnHooks::Pool
        };
        Ok(())
    }

    /// Finds what tracepoint probes need, given a way to get an id from a category and a name.
    pub fn find_tracepoints<E>(
        &mut self,
        id_of: impl Fn(&str, &str) -> Result<Option<u32>, E>,
    ) -> Result<(), E> {
        self.sys_enter = id_of("raw_syscalls", "sys_enter")?;
        Ok(())
    }

    /// The most functions that multi links may take on this machine, if there is a limit.
    ///
    /// The rings grow with the square of the CPUs, however the functions are shared among links.
    pub fn most_functions(&self) -> Option<usize> {
        if self.return_hooks != ReturnHooks::PoolWithRings {
            return None;
        }
        Some(most_within_budget(crate::sys::cpus()))
    }
}

fn pool_bytes(functions: usize, cpus: usize) -> usize {
    let hooks = 2 * functions * cpus;
    hooks * HOOK_BYTES + cpus * hooks.next_power_of_two() * size_of::<usize>()
}

fn most_within_budget(cpus: usize) -> usize {
    let mut fits = 1;
    let mut too_many = HOOK_BUDGET;
    while too_many - fits > 1 {
        let middle = fits.midpoint(too_many);
        if pool_bytes(middle, cpus) <= HOOK_BUDGET {
            fits = middle;
        } else {
            too_many = middle;
        }
    }
    fits
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_whole_kernel_fits_up_to_sixteen_cpus() {
        assert_eq!([16, 32, 64, 128].map(most_within_budget), [65536, 16384, 4096, 1024]);
    }
}
