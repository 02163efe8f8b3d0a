//! Code that makes a failed system call again, for when the keeper is killed as it wakes a thread.
//!
//! It is in place only while sleepers are being stopped, and normally never acts. It is reached
//! from the `cmp rax, -4096` that follows glibc's `syscall`. That instruction can become a jump
//! while threads run through it: its operand changes to another that tells errors as well, and then
//! one byte turns the two into an opcode and an offset.

use std::io;

use callscope_sys::memory::Memory;
use callscope_sys::procfs::{BlockedCall, Mapping};

const SYSCALL: [u8; 2] = [0x0f, 0x05];
const CMP_RAX: [u8; 2] = [0x48, 0x3d];
const JMP: u8 = 0xe9;
const JMP_BYTES: u64 = 5;
/// The ticket holds a stack pointer in this many bits, and the call's number above them.
const STACK_BITS: u32 = 48;

/// Follows `mov rcx, TICKET`. A system call leaves nothing in `rcx` or `r11`.
#[rustfmt::skip]
const DECIDE: [u8; 32] = [
    0x4c, 0x8b, 0x19,                           // mov r11, [rcx]
    0x49, 0x31, 0xe3,                           // xor r11, rsp
    0x49, 0xc1, 0xc3, 0x10,                     // rol r11, 16
    0x49, 0x81, 0xfb, 0xff, 0xff, 0x00, 0x00,   // cmp r11, 0xffff
    0x77, 0x12,                                 // ja onward: the ticket is not this thread's
    0x48, 0x83, 0x21, 0x00,                     // and qword [rcx], 0
    0x48, 0x83, 0xf8, 0xfc,                     // cmp rax, -EINTR
    0x75, 0x08,                                 // jne onward
    0x44, 0x89, 0xd8,                           // mov eax, r11d
];
/// Where the jump back to the `syscall` is. Onward are the `cmp`, and a jump past the original.
const AGAIN_AT: u64 = 10 + DECIDE.len() as u64;
const CODE_BYTES: usize = 58;
/// Zeros that are left alone, as they may end the last instruction or table.
const MARGIN: usize = 16;
/// How much of a mapping's end is searched for padding.
const PADDING_SEARCHED: usize = 1024;

struct Detour {
    /// The address and the bytes of the `cmp`.
    site: u64,
    original: [u8; 6],
    code: u64,
}

/// Bytes to write, in order. A child that was forked meanwhile needs them too.
#[derive(Default)]
pub struct Undo(Vec<(u64, Vec<u8>)>);

impl Undo {
    pub fn apply(&self, memory: &Memory) -> io::Result<()> {
        self.0.iter().try_for_each(|(address, bytes)| memory.write(*address, bytes))
    }
}

pub struct Retries<'a> {
    memory: &'a Memory,
    mappings: Vec<Mapping>,
    /// The address of the word that names the one call to be made again. It is the last of the main
    /// stack, which the kernel leaves zero and nothing uses.
    ticket: u64,
    detours: Vec<Detour>,
}

impl<'a> Retries<'a> {
    pub fn new(memory: &'a Memory, mappings: Vec<Mapping>) -> Option<Retries<'a>> {
        let stack = mappings.iter().find(|mapping| mapping.path.as_os_str() == "[stack]")?;
        let ticket = stack.range.end - 8;
        let is_free = memory.word(ticket).ok()? == 0;
        is_free.then_some(Retries { memory, mappings, ticket, detours: Vec::new() })
    }

    /// Has this call, and no other, made once more if it fails with `EINTR`. Does nothing where the
    /// code is not of the known form.
    pub fn cover(&mut self, call: &BlockedCall) -> io::Result<()> {
        let is_led =
            self.detours.iter().any(|detour| detour.site == call.pc) || self.add(call.pc)?;
        let fits = is_led && call.stack_pointer >> STACK_BITS == 0;
        let ticket = call.stack_pointer | (call.number as u64) << STACK_BITS;
        if fits { self.memory.write(self.ticket, &ticket.to_le_bytes()) } else { Ok(()) }
    }

    pub fn uncover(&self) -> io::Result<()> {
        self.memory.write(self.ticket, &[0; 8])
    }

    /// Where in the program a thread belongs that is stopped at `pc`.
    pub fn way_out(&self, pc: u64) -> u64 {
        let holds = |it: &&Detour| (it.code..it.code + CODE_BYTES as u64).contains(&pc);
        match self.detours.iter().find(holds) {
            Some(detour) if pc == detour.code + AGAIN_AT => detour.site - SYSCALL.len() as u64,
            Some(detour) => detour.site,
            None => pc,
        }
    }

    /// What takes it all out again. The added code stays if a thread may be inside it.
    pub fn undo(self, is_vacant: bool) -> Undo {
        let mut writes = vec![(self.ticket, vec![0; 8])];
        for Detour { site, original, code } in self.detours {
            let parts = [0..1, 2..4, 4..5];
            writes.extend(parts.map(|part| (site + part.start as u64, original[part].to_vec())));
            writes.extend(is_vacant.then(|| (code, vec![0; CODE_BYTES])));
        }
        Undo(writes)
    }

    fn add(&mut self, site: u64) -> io::Result<bool> {
        let mut around = [0; 8];
        self.memory.read(site.wrapping_sub(2), &mut around)?;
        let [before @ .., a, b, c, d, e, f] = around;
        let original = [a, b, c, d, e, f];
        let is_known = before == SYSCALL && [a, b] == CMP_RAX && [d, e, f] == [0xf0, 0xff, 0xff];
        let Some(code) = is_known.then(|| self.padding_for(site)).flatten() else {
            return Ok(false);
        };
        let bytes = [
            &[0x48, 0xb9][..],
            &self.ticket.to_le_bytes(),
            &DECIDE,
            &jump(code + AGAIN_AT, site - SYSCALL.len() as u64),
            &original,
            &jump(code + CODE_BYTES as u64 - JMP_BYTES, site + original.len() as u64),
        ];
        self.memory.write(code, &bytes.concat())?;
        self.detours.push(Detour { site, original, code });
        // The top byte goes first: with it, the operand is below every error whatever the rest is.
        for part in [4..5, 2..4, 0..1] {
            self.memory.write(site + part.start as u64, &jump(site, code)[part])?;
        }
        Ok(true)
    }

    /// A place among the zeros that end the site's mapping, at a distance whose low byte is the
    /// `cmp`'s second.
    fn padding_for(&self, site: u64) -> Option<u64> {
        let holds = |mapping: &&Mapping| mapping.private && mapping.range.contains(&site);
        let start = self.mappings.iter().find(holds)?.range.end - PADDING_SEARCHED as u64;
        let mut tail = [0; PADDING_SEARCHED];
        self.memory.read(start, &mut tail).ok()?;
        // Detours that are in place count as padding, though not as room.
        let is_taken =
            |at: u64| self.detours.iter().any(|it| it.code.abs_diff(at) < CODE_BYTES as u64);
        let is_ours =
            |at: u64| self.detours.iter().any(|it| at.wrapping_sub(it.code) < CODE_BYTES as u64);
        let used = (0..PADDING_SEARCHED).rfind(|at| tail[*at] != 0 && !is_ours(start + *at as u64));
        let room = used.map_or(0, |last| last + 1 + MARGIN)..=PADDING_SEARCHED - CODE_BYTES;
        room.map(|at| start + at as u64).rfind(|code| {
            let distance = i32::try_from(code.wrapping_sub(site + JMP_BYTES));
            distance.is_ok_and(|distance| distance as u8 == CMP_RAX[1]) && !is_taken(*code)
        })
    }
}

fn jump(from: u64, to: u64) -> [u8; JMP_BYTES as usize] {
    let [a, b, c, d] = (to.wrapping_sub(from + JMP_BYTES) as u32).to_le_bytes();
    [JMP, a, b, c, d]
}

#[cfg(test)]
mod tests {
    use callscope_sys::procfs;
    use callscope_testkit::{Background, Scratch, wait_until};

    use super::*;

    /// Job control wakes a thread as ptrace does, with nobody to hide it.
    #[test]
    fn a_covered_call_is_made_again_once_and_the_code_is_then_restored() {
        let scratch = Scratch::with_fixtures("attach");
        scratch.sh("gcc -O2 waits.c -o waits");
        let target = Background::start(&mut scratch.command("./waits"));
        let pid = target.pid();
        let asleep = || {
            let call = || procfs::blocked_call(pid).filter(|it| it.number == libc::SYS_epoll_wait);
            let is_sleeping = || procfs::Status::of(pid).unwrap().field("State").starts_with('S');
            wait_until("the call", || is_sleeping() && call().is_some());
            call().unwrap()
        };
        let wake = || {
            target.signal("STOP");
            wait_until("the stop", || {
                procfs::Status::of(pid).unwrap().field("State").starts_with('T')
            });
            target.signal("CONT");
            asleep();
            target.stdout()
        };
        let (call, memory) = (asleep(), Memory::open(pid));
        let mappings = procfs::mappings(pid).unwrap();
        let text = mappings.iter().find(|it| it.range.contains(&call.pc)).unwrap().range.clone();
        let code = || {
            let mut bytes = vec![0; (text.end - text.start) as usize];
            memory.read(text.start, &mut bytes).map(|()| bytes).unwrap()
        };
        let before = code();

        let mut retries = Retries::new(&memory, mappings).unwrap();
        retries.cover(&call).unwrap();
        assert_eq!(wake(), "");
        assert_eq!(wake(), "EINTR\n");
        retries.cover(&BlockedCall { stack_pointer: call.stack_pointer + 8, ..call }).unwrap();
        assert_eq!(wake(), "EINTR\nEINTR\n");
        retries.undo(true).apply(&memory).unwrap();
        assert!(code() == before);
    }
}
