//! What stands for the BPF side in a build that has none.

use anyhow::{Result, bail};
use callscope_contract::Inbox;
use callscope_model::{Consumer, Ids};
use callscope_probe::Request;

use super::Setup;

pub enum BpfSide {}

impl BpfSide {
    pub fn is_available() -> bool {
        false
    }

    pub fn start(_: &Setup<'_>, _: &mut Ids, _: &mut dyn Consumer) -> Result<BpfSide> {
        bail!(
            "this callscope was built without the BPF engine, which kernel probes, uprobes and -a \
             need: build it with its default features"
        )
    }

    pub fn poll(&mut self, _: &mut Inbox, _: &mut Ids, _: &mut dyn Consumer) -> Result<bool> {
        match *self {}
    }

    pub fn switch(&mut self, _: &Request, _: &mut Ids, _: &mut dyn Consumer) -> Result<()> {
        match *self {}
    }

    pub fn finish(self, _: &mut Inbox, _: &mut dyn Consumer) -> Result<u64> {
        match self {}
    }
}
