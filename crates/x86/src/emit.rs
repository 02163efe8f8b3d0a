//! Turns a plan into thunks and the patches that lead to them.
//!
//! A thunk holds, for each instruction of its window, that instruction's probes and then its copy.
//! At the start of each of those, registers and stack are as they would be at the original.

use std::ops::Range;

use callscope_contract::{Displaced, Emitted, Patch, PatchBytes, ProbeSlot};
use callscope_model::{Address, Bias, FileAddress};
use serde::{Deserialize, Serialize};

use crate::plan::{JUMP, SHORT_JUMP};
use crate::relocate::Copy;

pub(crate) const JMP: u8 = 0xe9;
pub(crate) const JMP_SHORT: u8 = 0xeb;
pub(crate) const CALL: u8 = 0xe8;
/// `cs`, which lengthens a call without changing it.
const IDLE_PREFIX: u8 = 0x2e;
/// `lea rsp, [rsp + 8]`
const DROP_RETURN_ADDRESS: [u8; 5] = [0x48, 0x8d, 0x64, 0x24, 0x08];
/// `push qword [rip + ...]`
const PUSH_CONSTANT: [u8; 2] = [0xff, 0x35];
/// `pop qword [rsp - 16]`, which is just below where the return address goes.
const STASH_CALLEE: [u8; 4] = [0x8f, 0x44, 0x24, 0xf0];
/// `jmp qword [rsp - 8]`
const JUMP_TO_STASHED: [u8; 4] = [0xff, 0x64, 0x24, 0xf8];
/// The most that a thunk adds to the length of its instructions' copies.
const THUNK_OVERHEAD: usize = 32;
/// The longest copy of an instruction: a short branch of 15 bytes, and two jumps.
const COPY_BOUND: usize = 22;

/// Where jumps go in one module, and what they displace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PatchPlan {
    /// Sorted by the address of their windows.
    pub(crate) thunks: Vec<Thunk>,
    /// The instructions of all the thunks, in order.
    pub(crate) moved: Vec<Moved>,
    pub(crate) edits: Vec<Edit>,
    /// The instructions of all the edits, each after its address.
    pub(crate) links: Vec<(FileAddress, Link)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Thunk {
    pub approach: Approach,
    /// Indexes into [`PatchPlan::moved`].
    pub moved: Range<usize>,
    /// Where control goes if it runs off the end.
    pub then: Option<Goto>,
}

/// How control gets to a thunk, and so what must be undone first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Approach {
    Jump,
    Call,
    /// Its one instruction has already run. This opcode undoes it.
    AfterPush {
        pop: u8,
    },
    /// Only from other thunks.
    Thunks,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Moved {
    pub address: FileAddress,
    pub next: FileAddress,
    pub probes: Range<usize>,
    /// How many of the probes [`Goto::PastEntry`] skips.
    pub entry_probes: usize,
    pub action: Action,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Action {
    Copy(Copy),
    Jump(Goto),
    /// With the low four bits of its opcode.
    Branch(u8, Goto),
    /// A conditional jump that has no long form. Its copy leads to a long jump.
    ShortBranch(Copy, Goto),
    /// Calls push the original return address, and jump.
    Call(Goto),
    CallByJump(Copy),
    /// The operand may fault, or depend on `rsp`, so it is read before anything else changes.
    CallByPush(Copy),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Goto {
    Module(FileAddress),
    /// The probes of the instruction that was at this address.
    Thunk(FileAddress),
    PastEntry(FileAddress),
}

/// Bytes of the module that change together.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Edit {
    pub bytes: Range<FileAddress>,
    pub original: PatchBytes,
    /// Indexes into [`PatchPlan::links`].
    pub links: Range<usize>,
    pub group: usize,
}

/// An instruction that is written into the module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Link {
    Jump {
        prefix: Option<u8>,
        thunk: usize,
    },
    /// It fills its edit.
    Call {
        thunk: usize,
    },
    Slot {
        thunk: usize,
    },
    Relay {
        slot: FileAddress,
        thunk: usize,
    },
    Short {
        prefix: Option<u8>,
        route: Route,
    },
    Pun {
        route: Route,
    },
}

/// The way from a short jump to a thunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Route {
    /// A second short jump, if the slot is out of the first one's reach.
    pub relay: Option<FileAddress>,
    /// Holds the jump to the thunk.
    pub slot: FileAddress,
}

impl PatchPlan {
    /// The most bytes that the thunks take, without their probes.
    pub fn code_size_bound(&self) -> usize {
        self.thunks.len() * THUNK_OVERHEAD + self.moved.len() * COPY_BOUND
    }

    /// Lays the thunks out at `base`, for the module loaded with `bias`. `probe` appends code that
    /// changes nothing that the program can see, and falls through.
    ///
    /// # Panics
    /// If the thunks are not all within 2 GiB of the whole module.
    pub fn emit(
        &self,
        bias: Bias,
        base: u64,
        probe: &mut dyn FnMut(ProbeSlot, &mut Vec<u8>),
    ) -> Emitted {
        let mut writer = Writer { bias, base, ..Writer::default() };
        writer.displaced.reserve_exact(self.moved.len());
        let mut starts = Vec::with_capacity(self.thunks.len());
        for thunk in &self.thunks {
            starts.push(writer.thunk(thunk, &self.moved[thunk.moved.clone()], probe));
        }
        writer.resolve_gotos();
        let Writer { code, displaced, absolutes, .. } = writer;
        let patch = |edit: &Edit| edit.patch(&self.links[edit.links.clone()], bias, &starts);
        let patches = self.edits.iter().map(patch).collect();
        let links = self.links.iter();
        let hops = links.filter(|(_, link)| matches!(link, Link::Slot { .. } | Link::Relay { .. }));
        let hops = hops.map(|(address, _)| bias.to_process(*address).0);
        Emitted { code, patches, displaced, hops: hops.collect(), absolutes }
    }
}

impl Edit {
    fn patch(&self, links: &[(FileAddress, Link)], bias: Bias, thunks: &[u64]) -> Patch {
        let mut replacement = self.original.clone();
        for &(address, link) in links {
            let room = &mut replacement[(address - self.bytes.start) as usize..];
            // Each writes an instruction, after so many prefixes.
            let far = |room: &mut [u8], prefixes: usize, opcode: u8, thunk: usize| {
                let end = bias.to_process(address).0 + prefixes as u64 + JUMP;
                room[prefixes] = opcode;
                room[prefixes + 1..][..4].copy_from_slice(&distance(end, thunks[thunk]));
            };
            let near = |room: &mut [u8], prefixes: usize, to: FileAddress| {
                let end = address + prefixes as u64 + SHORT_JUMP;
                room[prefixes] = JMP_SHORT;
                room[prefixes + 1] = (to - end) as u8;
            };
            let mut prefixes = 0;
            if let Link::Jump { prefix: Some(prefix), .. }
            | Link::Short { prefix: Some(prefix), .. } = link
            {
                room[0] = prefix;
                prefixes = 1;
            }
            match link {
                Link::Jump { thunk, .. } | Link::Slot { thunk } => far(room, prefixes, JMP, thunk),
                Link::Call { thunk } => {
                    prefixes = self.original.len() - JUMP as usize;
                    room[..prefixes].fill(IDLE_PREFIX);
                    far(room, prefixes, CALL, thunk);
                }
                Link::Relay { slot, .. } => near(room, prefixes, slot),
                Link::Short { route, .. } => {
                    near(room, prefixes, route.relay.unwrap_or(route.slot))
                }
                Link::Pun { .. } => room[0] = JMP_SHORT,
            }
        }
        let address = bias.to_process(self.bytes.start);
        let original = self.original.clone();
        Patch { address, original, replacement, window: self.group }
    }
}

#[derive(Default)]
struct Writer {
    bias: Bias,
    base: u64,
    code: Vec<u8>,
    displaced: Vec<Displaced>,
    /// For each of `displaced`, where the probes after its entry probes start.
    past_entry: Vec<u64>,
    /// Jump offsets that are still to be filled in, by where they end in the code.
    gotos: Vec<(usize, Goto)>,
    absolutes: Vec<usize>,
}

impl Writer {
    fn loaded(&self, address: FileAddress) -> u64 {
        self.bias.to_process(address).0
    }

    fn here(&self) -> u64 {
        self.base + self.code.len() as u64
    }

    /// Returns where the thunk starts.
    fn thunk(
        &mut self,
        thunk: &Thunk,
        moved: &[Moved],
        probe: &mut dyn FnMut(ProbeSlot, &mut Vec<u8>),
    ) -> u64 {
        let start = self.here();
        match thunk.approach {
            Approach::Call => self.code.extend(DROP_RETURN_ADDRESS),
            Approach::AfterPush { pop } => self.code.push(pop),
            Approach::Jump | Approach::Thunks => {}
        }
        for (index, moved) in moved.iter().enumerate() {
            let probes = self.here();
            let mut past_entry = probes;
            for (done, point) in moved.probes.clone().enumerate() {
                let slot = ProbeSlot { point, address: self.here(), forbids_system_calls: false };
                probe(slot, &mut self.code);
                if done < moved.entry_probes {
                    past_entry = self.here();
                }
            }
            let original = self.loaded(moved.address);
            let instruction = self.here();
            let first = index == 0;
            let points = moved.probes.clone();
            let reenters = first && thunk.approach != Approach::Thunks;
            self.displaced.push(Displaced {
                original: Address(original),
                probes: Address(probes),
                instruction: Address(instruction),
                first,
                reenters,
                points,
            });
            self.past_entry.push(past_entry);
            self.action(moved);
        }
        if let Some(then) = thunk.then {
            self.jump(&[JMP], then);
        }
        start
    }

    fn action(&mut self, moved: &Moved) {
        match moved.action {
            Action::Copy(copy) => self.copy(&copy),
            Action::Jump(to) => self.jump(&[JMP], to),
            Action::Branch(condition, to) => self.jump(&[0x0f, 0x80 | condition], to),
            Action::ShortBranch(branch, to) => {
                // If it is taken, it skips the short jump that skips the long one.
                let without_offset = &branch.bytes()[..branch.bytes().len() - 1];
                self.code.extend(without_offset);
                self.code.extend([SHORT_JUMP as u8, JMP_SHORT, JUMP as u8]);
                self.jump(&[JMP], to);
            }
            Action::Call(to) => self.call(moved.next, |writer| writer.jump(&[JMP], to)),
            Action::CallByJump(jump) => self.call(moved.next, |writer| writer.copy(&jump)),
            Action::CallByPush(push) => {
                self.copy(&push);
                self.code.extend(STASH_CALLEE);
                self.call(moved.next, |writer| writer.code.extend(JUMP_TO_STASHED));
            }
        }
    }

    fn copy(&mut self, copy: &Copy) {
        let start = self.code.len();
        self.code.extend(copy.bytes());
        if let Some((offset, target)) = copy.relative {
            self.fill(start + usize::from(offset), self.here(), self.loaded(target));
        }
    }

    fn jump(&mut self, opcode: &[u8], to: Goto) {
        self.code.extend(opcode);
        self.code.extend([0; 4]);
        self.gotos.push((self.code.len(), to));
    }

    /// Pushes `return_address`, which is stored after the jump that `jump` writes.
    fn call(&mut self, return_address: FileAddress, jump: impl FnOnce(&mut Writer)) {
        self.code.extend(PUSH_CONSTANT);
        let offset = self.code.len();
        self.code.extend([0; 4]);
        let end_of_push = self.here();
        jump(self);
        self.fill(offset, end_of_push, self.here());
        self.absolutes.push(self.code.len());
        self.code.extend(self.loaded(return_address).to_le_bytes());
    }

    fn fill(&mut self, offset: usize, from: u64, to: u64) {
        self.code[offset..offset + 4].copy_from_slice(&distance(from, to));
    }

    fn resolve_gotos(&mut self) {
        for (end, goto) in std::mem::take(&mut self.gotos) {
            let index = |address: FileAddress| {
                self.displaced.partition_point(|it| it.original.0 < self.loaded(address))
            };
            let to = match goto {
                Goto::Module(address) => self.loaded(address),
                Goto::Thunk(address) => self.displaced[index(address)].probes.0,
                Goto::PastEntry(address) => self.past_entry[index(address)],
            };
            self.fill(end - 4, self.base + end as u64, to);
        }
    }
}

fn distance(from: u64, to: u64) -> [u8; 4] {
    let distance = i32::try_from(to.wrapping_sub(from) as i64);
    distance.expect("thunks lie within 2 GiB of their module").to_le_bytes()
}
