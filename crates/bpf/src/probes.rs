//! A set of probes in force, and how one set is replaced by another while the trace runs.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::{io, mem};

use callscope_model::{FileAddress, Role, Site, SiteId};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::abi::{SITE_TRIAL, Slot};
use crate::attach::{Attacher, Attachment, Missed, Spot, detach};
use crate::compile::{Setting, Unfit};
use crate::load::Loaded;
use crate::tables::{self, Chain, Tables};
use crate::{Error, Support};

const COUNT_MISSES: &str = "count the probes that the kernel skipped";

/// The sites that are to fire at one spot, in order.
pub struct Probe {
    pub spot: Spot,
    /// For a uprobe: its file address.
    pub address: FileAddress,
    pub sites: Vec<Placed>,
}

impl Probe {
    /// A probe whose plans need no load bias.
    pub fn new(spot: Spot, sites: Vec<Placed>) -> Probe {
        Probe { spot, address: FileAddress::ZERO, sites }
    }
}

/// A site, as one instruction runs it.
#[derive(Clone)]
pub struct Placed {
    /// What is recorded.
    pub site: Arc<Site>,
    /// The instruction is a call, but the stack pointer is taken as at the callee's entry.
    pub as_callee: bool,
}

impl Placed {
    /// A site that sees the stack pointer as it is.
    pub(crate) fn at(site: Arc<Site>) -> Placed {
        Placed { site, as_callee: false }
    }
}

/// Why a probe is not in force.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Plan(Unfit),
    #[error("the kernel refused the probe: {0}")]
    Attach(io::Error),
}

#[derive(Default)]
struct SpotState {
    sites: Chain,
    /// The returns of a kernel function or a syscall. They stay enabled, so that calls can end.
    returns: Chain,
    return_ids: Vec<SiteId>,
    enabled: Vec<u32>,
    attached: bool,
}

#[derive(Default)]
pub struct ProbeSet {
    spots: FxHashMap<Spot, SpotState>,
    attachments: Vec<Attachment>,
    /// Some attachment may have no enabled site left.
    has_idle: bool,
    missed_by_detached: Missed,
    /// Its sites fire only for the thread that is on trial.
    is_trial: bool,
}

impl ProbeSet {
    pub fn for_trial() -> ProbeSet {
        let mut set = ProbeSet::default();
        set.is_trial = true;
        set
    }

    /// Makes `probes` the only ones in force. New sites start together, once all are attached.
    pub fn replace(
        &mut self,
        probes: &[Probe],
        tables: &mut Tables,
        attacher: &Attacher<'_>,
    ) -> Result<Vec<(Spot, Failure)>, Error> {
        let mut failures = Vec::new();
        let mut wanted = FxHashMap::default();
        let mut unattached = Vec::new();
        for probe in probes {
            let state = self.spots.entry(probe.spot.clone()).or_default();
            match state.add(probe, tables, self.is_trial) {
                Ok(indexes) => {
                    wanted.insert(&probe.spot, indexes);
                    if !state.attached {
                        unattached.push((probe.spot.clone(), state.cookie()));
                    }
                }
                Err(unfit) => failures.push((probe.spot.clone(), Failure::Plan(unfit))),
            }
        }
        tables.write(attacher.loaded)?;

        let syscall = |(spot, cookie): &(Spot, u64)| match spot {
            Spot::Syscall(number) => Some((*number, *cookie)),
            _ => None,
        };
        let (numbers, cookies): (Vec<u32>, Vec<u64>) =
            unattached.iter().filter_map(syscall).unzip();
        tables::update(attacher.loaded, "syscalls", &numbers, &cookies)?;
        let attached = attacher.attach(unattached);
        for mut attachment in attached.attachments {
            if !self.is_trial {
                attachment.start_counting(attacher.loaded).map_err(Error::system(COUNT_MISSES))?;
            }
            self.mark(&attachment, true);
            self.attachments.push(attachment);
        }
        for (spot, error) in attached.failures {
            wanted.remove(&spot);
            failures.push((spot, Failure::Attach(error)));
        }

        for (spot, state) in &mut self.spots {
            let indexes = wanted.remove(spot).unwrap_or_default();
            if indexes != state.enabled {
                self.has_idle |= indexes.is_empty();
                tables.set_enabled(&state.enabled, false);
                tables.set_enabled(&indexes, true);
                state.enabled = indexes;
            }
        }
        tables.write(attacher.loaded)?;
        Ok(failures)
    }

    /// Detaches what has no site enabled, unless a call still waits for one of its returns.
    pub fn detach_idle(
        &mut self,
        loaded: &Loaded,
        awaited_returns: impl FnOnce() -> FxHashSet<SiteId>,
    ) -> Result<(), Error> {
        if !mem::take(&mut self.has_idle) {
            return Ok(());
        }
        let awaited = awaited_returns();
        let idle = self.attachments.extract_if(.., |attachment| {
            let mut states = attachment.spots.iter().map(|spot| &self.spots[spot]);
            if states.clone().any(|state| !state.enabled.is_empty()) {
                return false;
            }
            let waits = states.any(|state| state.return_ids.iter().any(|id| awaited.contains(id)));
            self.has_idle |= waits;
            !waits
        });
        let idle: Vec<Attachment> = idle.collect();
        for attachment in &idle {
            self.mark(attachment, false);
            self.missed_by_detached +=
                attachment.missed(loaded).map_err(Error::system(COUNT_MISSES))?;
        }
        detach(idle);
        Ok(())
    }

    /// What the kernel says it lost.
    pub fn missed(&self, loaded: &Loaded) -> Result<Missed, Error> {
        let mut missed = self.missed_by_detached;
        for attachment in &self.attachments {
            missed += attachment.missed(loaded).map_err(Error::system(COUNT_MISSES))?;
        }
        Ok(missed)
    }

    pub fn links(&self) -> usize {
        self.attachments.iter().map(|attachment| attachment.links.len()).sum()
    }

    /// Turns every site off, and gives up the links of the single kprobes.
    pub fn take_single_kprobes(&mut self, tables: &mut Tables, support: &Support) -> Vec<OwnedFd> {
        for state in self.spots.values_mut() {
            tables.set_enabled(&mem::take(&mut state.enabled), false);
        }
        let singles = self.attachments.extract_if(.., |each| each.is_single_kprobe(support));
        singles.flat_map(|each| each.links).collect()
    }

    fn mark(&mut self, attachment: &Attachment, attached: bool) {
        for spot in &attachment.spots {
            self.spots.entry(spot.clone()).or_default().attached = attached;
        }
    }
}

impl Drop for ProbeSet {
    fn drop(&mut self) {
        detach(mem::take(&mut self.attachments));
    }
}

impl SpotState {
    /// Enters the probe's sites in the tables. Returns the slots to enable.
    fn add(
        &mut self,
        probe: &Probe,
        tables: &mut Tables,
        is_trial: bool,
    ) -> Result<Vec<u32>, Unfit> {
        let has_return_probe =
            matches!(probe.spot, Spot::Function(_) | Spot::NamedFunction(_) | Spot::Syscall(_));
        let mut slots: Vec<Slot> = Vec::new();
        let mut returns: Vec<Slot> = Vec::new();
        let setting = match probe.spot {
            Spot::User(..) => Setting::User,
            Spot::Syscall(_) => Setting::Syscall,
            _ => Setting::Kernel,
        };
        for Placed { site, as_callee } in &probe.sites {
            let mut slot = Slot { address: probe.address.0, ..tables.slot(site, setting)? };
            if *as_callee {
                slot.stack_offset = -8;
            } else if site.role == Role::Landing {
                slot.stack_offset = crate::arch::REGISTERS.landing_offset() as i32;
            }
            if is_trial {
                slot.flags |= SITE_TRIAL;
            }
            if !has_return_probe || site.role != Role::Return {
                slots.push(slot);
            } else if !self.return_ids.contains(&site.id) {
                returns.push(slot);
            }
        }
        self.return_ids.extend(returns.iter().map(|slot| SiteId(slot.id)));
        let indexes = tables.extend(&mut self.returns, &returns);
        tables.set_enabled(&indexes, true);
        Ok(tables.extend(&mut self.sites, &slots))
    }

    fn cookie(&self) -> u64 {
        u64::from(self.sites.head()) | u64::from(self.returns.head()) << 32
    }
}
