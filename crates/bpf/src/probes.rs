//! A set of probes in force, and how one set is replaced by another while the trace runs.

use std::sync::Arc;
use std::{io, mem};

use callscope_model::{Role, Site, SiteId};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Error;
use crate::abi::Slot;
use crate::attach::{Attacher, Attachment, Spot, detach};
use crate::compile::{Setting, Unfit};
use crate::load::Loaded;
use crate::tables::{self, Chain, Tables};

/// The sites that are to fire at one spot, in order.
pub struct Probe {
    pub spot: Spot,
    /// For a uprobe: its file address.
    pub address: u64,
    pub sites: Vec<Placed>,
}

/// A site, as one instruction runs it.
#[derive(Clone)]
pub struct Placed {
    pub site: Arc<Site>,
    /// The instruction is a call, but the stack pointer is taken as at the callee's entry.
    pub as_callee: bool,
}

/// Why a probe is not in force.
#[derive(Debug)]
pub enum Failure {
    Plan(Unfit),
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
    missed_by_detached: u64,
}

impl ProbeSet {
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
            match state.add(probe, tables) {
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
            attachment.start_counting(attacher.loaded);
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
    ) {
        if !mem::take(&mut self.has_idle) {
            return;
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
            self.missed_by_detached += attachment.missed(loaded);
        }
        detach(idle);
    }

    /// The records that the kernel says it lost.
    pub fn missed(&self, loaded: &Loaded) -> u64 {
        self.missed_by_detached + self.attachments.iter().map(|it| it.missed(loaded)).sum::<u64>()
    }

    pub fn links(&self) -> usize {
        self.attachments.iter().map(|attachment| attachment.links.len()).sum()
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
    fn add(&mut self, probe: &Probe, tables: &mut Tables) -> Result<Vec<u32>, Unfit> {
        let has_return_probe = matches!(probe.spot, Spot::Function(_) | Spot::Syscall(_));
        let (mut slots, mut returns): (Vec<Slot>, Vec<Slot>) = Default::default();
        let setting = match probe.spot {
            Spot::User(..) => Setting::User,
            Spot::Syscall(_) => Setting::Syscall,
            _ => Setting::Kernel,
        };
        for Placed { site, as_callee } in &probe.sites {
            let stack_offset = if *as_callee { -8 } else { 0 };
            let slot = Slot { address: probe.address, stack_offset, ..tables.slot(site, setting)? };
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
