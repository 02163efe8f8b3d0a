//! Writes a record: its header, then each read, then the store that commits it.

use callscope_arch::x86_64;
use callscope_contract::{Block, Geometry, chunks};
use callscope_model::record::{self, HEADER_WORDS, STACK_LIMIT, Status};
use callscope_model::{Expr, Read};
use iced_x86::code_asm::*;

use super::body::{Body, is_return_address};
use super::pointers::{ENDED_AT_NUL, FAULTED, REACHED_LIMIT, STOP_AT_NUL};
use super::writer::{Emit, own, own_at};

const PREFETCH_AHEAD: u64 = 1024;
/// Of the records that read memory, a thread times this many of its first, and then one in this many.
const TIMED_AT_FIRST: i32 = 256;
const TIMED_ONE_IN: u32 = 64;
/// A record that took more ticks than this was interrupted, and says nothing of what reads cost.
const LONGEST_READ: u32 = 1 << 17;
const YMM: [AsmRegisterYmm; 16] = [
    ymm0, ymm1, ymm2, ymm3, ymm4, ymm5, ymm6, ymm7, ymm8, ymm9, ymm10, ymm11, ymm12, ymm13, ymm14,
    ymm15,
];
pub const XMM: [AsmRegisterXmm; 16] = [
    xmm0, xmm1, xmm2, xmm3, xmm4, xmm5, xmm6, xmm7, xmm8, xmm9, xmm10, xmm11, xmm12, xmm13, xmm14,
    xmm15,
];

// `copy` says how it ended in the codes of a record's statuses.
const _: () = assert!(
    ENDED_AT_NUL == Status::Whole as u32
        && REACHED_LIMIT == Status::Cut as u32
        && FAULTED == Status::Fault as u32
);

/// The place in the ring this many bytes past `rdi`. Reads of varying length advance `rdi`.
pub fn ring(offset: u64) -> AsmMemoryOperand {
    own_at(rdi, Block::BYTES + offset)
}

impl Body<'_> {
    /// On entry `rdi` is the ring's cursor.
    pub fn write_record(&mut self) -> Emit {
        let reads = &self.recipe.plan.reads;
        let varies = reads.iter().any(|read| record::words_of(read).1 > 0);
        let loads = reads.iter().any(
            |read| matches!(read, Read::Word(expr) if expr.can_fault() && !is_return_address(expr)),
        );
        self.w.comment("rdi becomes the record's offset in the ring");
        self.w.code.and(edi, (self.w.setting.ring_bytes - 8) as u32)?;
        // The reader has had these lines last, and fetching them back takes several records' time.
        self.w.code.prefetchw(byte_ptr(ring(PREFETCH_AHEAD)))?;
        self.w.comment("the time");
        self.w.code.rdtsc()?;
        self.w.code.mov(dword_ptr(ring(8)), eax)?;
        self.w.code.mov(dword_ptr(ring(12)), edx)?;
        if varies || loads {
            self.set_epoch()?;
        }
        self.w.comment("the site and the stack pointer");
        self.w.code.mov(eax, self.site_id())?;
        self.w.code.mov(dword_ptr(ring(0)), eax)?;
        self.w.code.lea(rax, self.stack_top())?;
        self.w.code.mov(qword_ptr(ring(16)), rax)?;
        if varies {
            self.w.code.mov(r9d, edi)?;
        }

        let mut offset = 8 * HEADER_WORDS as u64;
        for read in reads {
            self.w.comment(describe(read));
            self.write_read(read, offset)?;
            offset += 8 * record::words_of(read).0 as u64;
        }

        if varies {
            self.time_reads(r9)?;
        } else if loads {
            self.time_reads(rdi)?;
        }

        if varies {
            self.w.comment("the record's length, which has varied");
            self.w.code.sub(edi, r9d)?;
            self.w.code.add(edi, offset as u32)?;
            self.w.code.mov(eax, edi)?;
            self.w.code.shr(eax, 3)?;
            self.w.code.mov(dword_ptr(own_at(r9, Block::BYTES + 4)), eax)?;
        } else {
            self.w.comment("the record's length");
            self.w.code.mov(dword_ptr(ring(4)), offset as u32 / 8)?;
            self.w.code.mov(edi, offset as u32)?;
        }
        if self.w.setting.notes_chunks { self.commit_and_note() } else { self.w.commit_rdi_bytes() }
    }

    /// Begins to fetch what the record is to copy, so that a cache miss overlaps the work before
    /// that. A prefetch never faults.
    pub fn prefetch_pointees(&mut self) -> Emit {
        if self.recipe.plan.condition.is_some() {
            return Ok(());
        }
        for read in &self.recipe.plan.reads {
            if let Read::Bytes { address, .. } | Read::Text { address, .. } = read
                && let Some(register) = x86_64::REGISTERS.register_of(address)
            {
                self.w.comment("begin to fetch what will be copied");
                let pointer = self.unclaimed_register(register)?;
                self.w.code.prefetcht0(byte_ptr(pointer))?;
            }
        }
        Ok(())
    }

    fn commit_and_note(&mut self) -> Emit {
        let ring_bytes = self.w.setting.ring_bytes;
        let note = |word: u64| qword_ptr(own_at(rdx, Geometry::counters_at(ring_bytes) + 8 * word));
        self.w.comment("rdx becomes the offset of the chunk's notes");
        self.w.code.mov(rdx, field!(cursor))?;
        self.w.code.and(edx, (ring_bytes - chunks::BYTES) as u32)?;
        self.w.code.shr(edx, (chunks::BYTES / (8 * chunks::WORDS)).ilog2())?;
        self.w.comment("note its highest stack pointer");
        self.w.code.lea(rax, self.stack_top())?;
        self.w.code.cmp(rax, note(0))?;
        self.w.code.cmovb(rax, note(0))?;
        self.w.code.mov(note(0), rax)?;
        self.w.commit_rdi_bytes()?;
        self.w.comment("note where its records end");
        self.w.code.mov(note(1), rdi)
    }

    /// What reading memory costs depends on the program's caches and pages, so it is measured.
    /// `start` has the record's offset in the ring.
    fn time_reads(&mut self, start: AsmRegister64) -> Emit {
        let [mut timed, mut done] = self.w.labels();
        let time = Block::BYTES + 8;
        self.w.comment("time the reads of some records: ecx is how many this one stands for");
        self.w.code.mov(ecx, 1)?;
        self.w.code.cmp(field!(reads_timed), TIMED_AT_FIRST)?;
        self.w.code.jb(timed)?;
        self.w.code.test(byte_ptr(own_at(start, time + 1)), TIMED_ONE_IN - 1)?;
        self.w.code.jnz(done)?;
        self.w.code.mov(ecx, TIMED_ONE_IN)?;
        self.w.place(&mut timed)?;
        self.w.code.lfence()?;
        self.w.code.rdtsc()?;
        self.w.code.sub(eax, dword_ptr(own_at(start, time)))?;
        self.w.code.cmp(eax, LONGEST_READ)?;
        self.w.code.jae(done)?;
        self.w.code.imul_2(rax, rcx)?;
        self.w.code.add(field!(read_ticks), rax)?;
        self.w.code.add(field!(reads_timed), rcx)?;
        self.w.place(&mut done)
    }

    fn write_read(&mut self, read: &Read, at: u64) -> Emit {
        match read {
            Read::Word(expr) if let Some(register) = x86_64::REGISTERS.register_of(expr) => {
                let value = self.register(register)?;
                self.w.code.mov(qword_ptr(ring(at)), value)
            }
            Read::Word(expr) => self.write_word(expr, at),
            Read::Vector { register, size } => {
                let index = usize::from(*register) % XMM.len();
                match size {
                    ..=8 => self.w.code.movq(qword_ptr(ring(at)), XMM[index]),
                    9..=16 => self.w.code.movdqu(xmmword_ptr(ring(at)), XMM[index]),
                    _ => self.w.code.vmovdqu(ymmword_ptr(ring(at)), YMM[index]),
                }
            }
            // Loading an empty x87 register would raise an exception flag, which `fxsave` never does.
            Read::FloatStack(register) => {
                self.w.code.fxsave64(own(offset!(scratch)))?;
                self.copy_pair(offset!(scratch) + 32 + 16 * u64::from(register % 8), at)
            }
            Read::Comm => {
                self.w.code.call(self.runtime.refresh_comm)?;
                self.copy_pair(offset!(comm), at)
            }
            Read::Bytes { address, length, limit } => {
                self.write_memory(address, Some(length), *limit, at)
            }
            Read::Text { address, limit } => self.write_memory(address, None, *limit, at),
            Read::Walk(walk) => self.write_walk(walk, at),
            Read::Stack => self.write_stack(at),
        }
    }

    fn copy_pair(&mut self, from: u64, at: u64) -> Emit {
        for half in [0, 8] {
            self.w.code.mov(rax, qword_ptr(own(from + half)))?;
            self.w.code.mov(qword_ptr(ring(at + half)), rax)?;
        }
        Ok(())
    }

    fn write_word(&mut self, expr: &Expr, at: u64) -> Emit {
        let [mut fault, mut done] = self.w.labels();
        self.evaluate(expr, fault)?;
        if !expr.can_fault() {
            return self.w.code.mov(qword_ptr(ring(at)), rax);
        }
        self.w.code.mov(qword_ptr(ring(at)), Status::Whole as i32)?;
        if !is_return_address(expr) {
            self.w.code.jmp(done)?;
            self.w.place(&mut fault)?;
            self.w.code.mov(qword_ptr(ring(at)), Status::Fault as i32)?;
            self.w.code.xor(eax, eax)?;
            self.w.place(&mut done)?;
        }
        self.w.code.mov(qword_ptr(ring(at + 8)), rax)
    }

    /// With no length, the memory is text.
    pub fn write_memory(
        &mut self,
        address: &Expr,
        length: Option<&Expr>,
        limit: u32,
        at: u64,
    ) -> Emit {
        let [mut fault, mut copied, mut done] = self.w.labels();
        self.evaluate(address, fault)?;
        self.w.code.mov(qword_ptr(ring(at)), rax)?;
        if let Some(length) = length {
            self.evaluate(length, fault)?;
            let length = self.keep_rax()?;
            self.w.code.mov(ecx, limit)?;
            self.w.code.cmp(rax, rcx)?;
            self.w.code.cmovb(rcx, rax)?;
            self.w.code.mov(rsi, qword_ptr(ring(at)))?;
            self.copy_to_ring(at + 16, 0)?;
            self.take_back(rcx, length)?;
            self.w.code.cmp(rax, rcx)?;
            self.w.code.jne(copied)?;
            self.w.code.mov(edx, Status::Whole as u32)?;
        } else {
            self.w.code.mov(ecx, limit)?;
            self.w.code.mov(rsi, rax)?;
            self.copy_to_ring(at + 16, STOP_AT_NUL)?;
        }
        self.w.place(&mut copied)?;
        self.finish_memory(at)?;
        self.w.code.jmp(done)?;

        self.w.place(&mut fault)?;
        self.w.code.mov(qword_ptr(ring(at)), 0)?;
        self.w.code.mov(rax, (Status::NoAddress as u64) << 32)?;
        self.w.code.mov(qword_ptr(ring(at + 8)), rax)?;
        self.w.place(&mut done)
    }

    fn write_stack(&mut self, at: u64) -> Emit {
        const REGISTERS: u32 = 16;
        self.w.load_address(rax, self.recipe.address.unwrap_or_default())?;
        self.w.code.mov(qword_ptr(ring(at + 16)), rax)?;
        let frame_pointer = self.register(x86_64::RBP)?;
        self.w.code.mov(qword_ptr(ring(at + 24)), frame_pointer)?;
        // Before a call instruction, the stack is unwound from the caller, whatever the plan sees.
        self.w.code.lea(rsi, self.stack_top() + if self.recipe.as_callee { 8 } else { 0 })?;
        self.w.code.mov(qword_ptr(ring(at)), rsi)?;
        self.w.code.mov(ecx, STACK_LIMIT - REGISTERS)?;
        self.copy_to_ring(at + 16 + u64::from(REGISTERS), 0)?;
        self.w.code.add(eax, REGISTERS)?;
        self.w.code.mov(edx, Status::RawStack as u32)?;
        self.finish_memory(at)
    }

    fn copy_to_ring(&mut self, at: u64, mode: u64) -> Emit {
        self.w.code.lea(r10, qword_ptr(rdi + Block::BYTES + at))?;
        self.w.code.mov(r8, mode)?;
        self.w.code.call(self.runtime.copy)
    }

    /// Stores the count in `eax` and the status in `edx`, and moves past the bytes.
    fn finish_memory(&mut self, at: u64) -> Emit {
        self.w.code.mov(dword_ptr(ring(at + 8)), eax)?;
        self.w.code.mov(dword_ptr(ring(at + 12)), edx)?;
        self.w.code.add(eax, 7)?;
        self.w.code.and(eax, -8)?;
        self.w.code.add(edi, eax)
    }
}

fn describe(read: &Read) -> &'static str {
    match read {
        Read::Word(expr) if expr.can_fault() => "a read: a status and a word",
        Read::Word(_) => "a read: a word",
        Read::Vector { .. } | Read::FloatStack(_) => "a read: a vector or x87 register",
        Read::Comm => "a read: the thread's name",
        Read::Bytes { .. } | Read::Text { .. } => "a read: an address, a count, a status and bytes",
        Read::Walk(_) => "a read: an interpreter's frame, a count, a status and what a walk writes",
        Read::Stack => "a read: the stack, to be unwound later",
    }
}
