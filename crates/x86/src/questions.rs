//! Leads each question about a module to the analysis that answers it.

use callscope_code::module::{self, Mention, Obstacle, Outline, SystemCall, Use};
use callscope_model::FileAddress;

use crate::module::Module;

impl module::Module for Module {
    fn prepare(&self) {
        self.crossings();
    }

    fn prepare_function(&self, address: FileAddress) {
        if let Some(part) = self.part_at(address) {
            self.listing(part);
        }
    }

    fn past_landing_pad(&self, address: FileAddress) -> FileAddress {
        self.past_endbr(address)
    }

    fn outline(&self, entry: FileAddress, others: &[FileAddress]) -> Result<Outline, Obstacle> {
        self.find_outline(entry, others)
    }

    fn replaces_a_branch(&self, entry: FileAddress) -> bool {
        self.is_retpoline(entry)
    }

    fn passes_flags(&self, entry: FileAddress) -> bool {
        self.has_live_flags(entry)
    }

    fn address_taken_functions(&self) -> Vec<FileAddress> {
        self.find_address_taken()
    }

    fn mentions_of(&self, slots: &[FileAddress]) -> Vec<Mention> {
        self.find_mentions(slots)
    }

    fn confirm(&self, mention: &Mention) -> Option<Use> {
        self.use_behind(mention)
    }

    fn system_calls(&self) -> Vec<SystemCall> {
        self.find_system_calls()
    }

    fn ways_to_system_call(&self, address: FileAddress) -> Vec<FileAddress> {
        self.ways_to_syscall(address)
    }

    fn uprobe_address(&self, address: FileAddress) -> Result<FileAddress, Obstacle> {
        self.place_for_uprobe(address)
    }
}
