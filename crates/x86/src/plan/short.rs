//! Windows of one to four bytes, which have no room for a jump.

use std::collections::BTreeMap;

use callscope_model::FileAddress;

use super::{Door, JUMP, Planner, SHORT_JUMP, Window};
use crate::body::{Arrival, Run};
use crate::emit::{JMP, JMP_SHORT, Route};
use crate::relocate;

/// Prefixes that change nothing about a direct jump.
#[rustfmt::skip]
const IDLE_PREFIXES: [u8; 24] = [
    0x26, 0x2e, 0x36, 0x3e, 0x40, 0x41, 0x42, 0x43, 0x44, 0x45, 0x46, 0x47,
    0x48, 0x49, 0x4a, 0x4b, 0x4c, 0x4d, 0x4e, 0x4f, 0x64, 0x65, 0x67, 0xf2,
];

impl<'a> Planner<'a> {
    pub(super) fn hop(&mut self, run: Run<'a>) -> bool {
        let start = run.start();
        let end = run.start() + SHORT_JUMP;
        if run.limit < end || self.frozen.contains(&start) {
            return false;
        }
        // The door may reach into padding, where its own route must not go.
        self.slots.insert(start, end);
        // One byte less than a short jump reaches, in case the door gets a prefix.
        let route = self.claim_route(end.saturating_sub(127)..end + 128);
        self.slots.remove(&start);
        self.windows.extend(route.map(|route| (start, Window::of(run, Door::Hop(route)))));
        route.is_some()
    }

    /// Puns at those of the sorted `addresses` that are one-byte entries, before hops take the few
    /// places that a pun can go to.
    pub(super) fn pun_entries(&mut self, addresses: &[FileAddress]) {
        let is_one_byte = |address: &FileAddress| {
            self.starts_function(*address)
                && self.run_at(*address).is_some_and(|run| run.limit == run.start() + 1)
        };
        let entries: Vec<FileAddress> = addresses.iter().copied().filter(is_one_byte).collect();
        // A pun just before another has only one place to go, which is kept for it.
        let mut kept = BTreeMap::new();
        for &[entry, _] in entries.array_windows().filter(|[entry, next]| *entry + 1 == *next) {
            kept.extend(landing(entry + 1, JMP_SHORT).map(|start| (entry, start)));
        }
        self.slots.extend(kept.values().map(|start| (*start, *start + SHORT_JUMP)));

        for &entry in entries.iter().rev() {
            if addresses.binary_search(&(entry + 1)).is_ok() {
                self.attempt(entry + 1, |planner, run| planner.hop(run) || planner.pun(run));
            }
            if let Some(start) = kept.get(&entry) {
                self.slots.remove(start);
            }
            self.attempt(entry, Planner::pun);
        }
    }

    pub(super) fn pun(&mut self, run: Run<'a>) -> bool {
        let next = run.start() + 1;
        if run.limit != next || self.frozen.contains(&run.start()) {
            return false;
        }
        let route = self.pun_as_it_is(next).or_else(|| self.pun_with_prefix(next));
        if let Some(route) = route {
            self.frozen.insert(next);
            self.windows.insert(run.start(), Window::of(run, Door::Pun(route)));
        }
        route.is_some()
    }

    /// Lets a one-byte `push` share the door of the instruction after it.
    pub(super) fn rewind(&mut self, run: Run<'a>) -> bool {
        let next = run.start() + 1;
        let is_possible = run.end() == next
            && relocate::pop_that_undoes(self.module, run.start()).is_some()
            && self.module.locate(next).is_some_and(|(body, at)| body.arrival(at) == Arrival::Fall)
            && !self.cuts.contains(&next)
            && self.attempt(next, |it, run| it.jump(run, next, JUMP) || it.hop(run))
            && self
                .windows
                .get(&next)
                .is_some_and(|it| matches!(it.door, Door::Jump | Door::Hop(_)));
        if is_possible {
            self.frozen.insert(next);
            self.windows.insert(run.start(), Window::of(run, Door::Rewind));
        }
        is_possible
    }

    /// Claims a route from where the byte at `next` points.
    fn pun_as_it_is(&mut self, next: FileAddress) -> Option<Route> {
        let offset = match self.windows.get(&next).map(|window| window.door) {
            Some(Door::Jump) => JMP,
            Some(Door::Hop(_) | Door::Pun(_)) => JMP_SHORT,
            _ if self.slots.contains_key(&next) => return None,
            _ if !self.module.is_as_in_file(&(next..next + 1)) => return None,
            _ => *self.module.bytes_from(next).first()?,
        };
        // Making room for the route must leave that byte alone.
        self.frozen.insert(next);
        let route = self.claim_punned_route(next, offset);
        self.frozen.remove(&next);
        route
    }

    /// Gives `next` a door with a prefix, chosen so that it points to bytes that can be claimed.
    fn pun_with_prefix(&mut self, next: FileAddress) -> Option<Route> {
        let run = self.run_at(next)?;
        let has_door = self.jump(run, next, JUMP + 1)
            || (SHORT_JUMP + 1..JUMP).contains(&(run.limit - next))
                && self.attempt(next, Planner::hop);
        if !has_door {
            return None;
        }
        let window = self.windows.get(&next)?;
        let door_end = next + window.door_length();
        if !matches!(window.door, Door::Jump | Door::Hop(_)) || self.slots.contains_key(&door_end) {
            return None;
        }
        let route = IDLE_PREFIXES.into_iter().find_map(|prefix| {
            self.windows.get_mut(&next)?.prefix = Some(prefix);
            self.claim_punned_route(next, prefix)
        });
        if route.is_none() {
            self.windows.get_mut(&next)?.prefix = None;
        }
        route
    }

    fn claim_punned_route(&mut self, next: FileAddress, offset: u8) -> Option<Route> {
        let start = landing(next, offset)?;
        self.claim_route(start..start + 1)
    }
}

/// Where a short jump goes whose offset is the byte at `at`.
fn landing(at: FileAddress, offset: u8) -> Option<FileAddress> {
    (at.0 + 1).checked_add_signed((offset as i8).into()).map(FileAddress)
}
