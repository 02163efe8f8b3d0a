//! Writes a record: its header, then each read, then the store that commits it.

use callscope_arch::arm64::{self, REGISTERS};
use callscope_contract::{Geometry, chunks};
use callscope_model::record::{self, HEADER_WORDS, STACK_LIMIT, Status};
use callscope_model::{Expr, Read};

use super::body::{Body, FRAME_BYTES};
use super::expr::is_readable;
use super::pointers::STOP_AT_NUL;
use super::writer::{BLOCK, COUNT, DESTINATION, MODE, OTHER, RECORD, SITE, SOURCE, START, VALUE};
use crate::assembler::TEMP;
use crate::decode::{Operation, SP, ZERO};

/// A record that took longer than a step over two to this power was interrupted, and says nothing of
/// what reads cost.
const LONGEST_READ_BITS: u32 = 6;

impl Body<'_> {
    /// On entry `RECORD` is the ring's cursor.
    pub fn write_record(&mut self) {
        let plan = self.recipe.plan;
        let reads_memory =
            plan.reads_memory() || plan.expressions().any(|it| it.contains(&reads_text));
        self.w.comment("the time, the stack pointer and the site");
        self.w.locate_record();
        self.w.read_clock(VALUE);
        self.stack_pointer(OTHER);
        self.w.store_pair([VALUE, OTHER], RECORD, 8);
        self.w.store_part(4, SITE, RECORD, 0);
        if reads_memory {
            self.w.copy(START, RECORD);
            self.w.call(self.runtime.set_epoch);
        }

        let mut offset = 8 * HEADER_WORDS as u64;
        for read in &plan.reads {
            self.w.comment("a read");
            self.write_read(read, offset);
            offset += 8 * record::words_of(read).0 as u64;
        }

        if reads_memory {
            self.time_reads();
            self.w.comment("the record's length, which may have varied");
            self.w.compute(Operation::Subtract, VALUE, RECORD, START);
            self.w.add_constant(VALUE, VALUE, offset.cast_signed());
            self.w.shift_right(VALUE, VALUE, 3);
            self.w.store_part(4, VALUE, START, 4);
        } else {
            self.w.comment("the record's length");
            self.w.constant(VALUE, offset / 8);
            self.w.store_part(4, VALUE, RECORD, 4);
        }
        self.w.load(OTHER, BLOCK, field!(cursor));
        self.w.add_scaled(RECORD, OTHER, VALUE, 3);
        if self.w.setting.notes_chunks { self.commit_and_note() } else { self.w.commit(RECORD) }
    }

    /// Takes the record's position in `OTHER`, and that of its end in `RECORD`.
    fn commit_and_note(&mut self) {
        let [noted] = self.w.labels();
        let ring_bytes = self.w.setting.ring_bytes;
        self.w.comment("find the chunk's notes");
        self.w.extract(OTHER, OTHER, 0, ring_bytes.ilog2());
        self.w.shift_right(OTHER, OTHER, chunks::BYTES.ilog2());
        self.w.add_scaled(OTHER, BLOCK, OTHER, (8 * chunks::WORDS).ilog2());
        self.w.add_constant(OTHER, OTHER, Geometry::counters_at(ring_bytes).cast_signed());
        self.w.comment("note its highest stack pointer");
        self.stack_pointer(VALUE);
        self.w.load(TEMP, OTHER, 0);
        self.w.compute(Operation::Subtract, TEMP, VALUE, TEMP);
        self.w.if_set(TEMP, 63, noted);
        self.w.store(VALUE, OTHER, 0);
        self.w.place(noted);
        self.w.commit(RECORD);
        self.w.comment("note where its records end");
        self.w.store_release(RECORD, OTHER, 8);
    }

    /// What reading memory costs depends on the program's caches and pages, so it is measured.
    fn time_reads(&mut self) {
        let [done] = self.w.labels();
        self.w.comment("time the reads");
        self.w.read_clock(VALUE);
        self.w.load(OTHER, START, 8);
        self.w.compute(Operation::Subtract, VALUE, VALUE, OTHER);
        let longest = self.w.step_bits - LONGEST_READ_BITS;
        self.w.shift_right(OTHER, VALUE, longest);
        self.w.if_not_zero(OTHER, done);
        self.w.load(OTHER, BLOCK, field!(read_ticks));
        self.w.compute(Operation::Add, OTHER, OTHER, VALUE);
        self.w.store(OTHER, BLOCK, field!(read_ticks));
        self.w.increment(BLOCK, field!(reads_timed), OTHER);
        self.w.place(done);
    }

    fn write_read(&mut self, read: &Read, at: u64) {
        match read {
            Read::Word(expr)
                if let Some(register) = REGISTERS.register_of(expr).filter(is_readable) =>
            {
                let value = self.register(register);
                self.w.store(value, RECORD, at);
            }
            Read::Word(expr) => self.write_word(expr, at),
            Read::Vector { register, size } => {
                self.w.store_vector(if *size <= 8 { 8 } else { 16 }, *register, RECORD, at);
            }
            Read::Comm => {
                self.w.call(self.runtime.refresh_comm);
                for half in [0, 8] {
                    self.w.load(VALUE, BLOCK, field!(comm) + half);
                    self.w.store(VALUE, RECORD, at + half);
                }
            }
            Read::Bytes { address, length, limit } => {
                self.write_memory(address, Some(length), *limit, at)
            }
            Read::Text { address, limit } => self.write_memory(address, None, *limit, at),
            Read::Stack => self.write_stack(at),
            // No arm64 file has these: it has no such registers, and its interpreters are refused.
            Read::FloatStack(_) | Read::Walk(_) => self.write_no_address(at),
        }
    }

    fn write_word(&mut self, expr: &Expr, at: u64) {
        let [fault, done] = self.w.labels();
        self.evaluate(expr, fault);
        if !expr.can_fault() {
            self.w.place(fault);
            return self.w.store(VALUE, RECORD, at);
        }
        self.w.store(ZERO, RECORD, at);
        if *expr != Expr::ReturnAddress {
            self.w.jump(done);
            self.w.place(fault);
            self.w.constant(VALUE, Status::Fault as u64);
            self.w.store(VALUE, RECORD, at);
            self.w.constant(VALUE, 0);
            self.w.place(done);
        }
        self.w.store(VALUE, RECORD, at + 8);
    }

    /// With no length, the memory is text.
    fn write_memory(&mut self, address: &Expr, length: Option<&Expr>, limit: u32, at: u64) {
        let [fault, limited, copied, done] = self.w.labels();
        self.evaluate(address, fault);
        self.w.store(VALUE, RECORD, at);
        if let Some(length) = length {
            self.evaluate(length, fault);
            self.keep_value();
            self.w.constant(COUNT, limit.into());
            self.w.is_below(OTHER, VALUE, COUNT);
            self.w.if_zero(OTHER, limited);
            self.w.copy(COUNT, VALUE);
            self.w.place(limited);
            self.w.load(SOURCE, RECORD, at);
            self.copy_to_ring(at + 16, 0);
            self.take_back(COUNT);
            self.w.if_different(VALUE, COUNT, copied);
            self.w.constant(OTHER, Status::Whole as u64);
        } else {
            self.w.constant(COUNT, limit.into());
            self.w.copy(SOURCE, VALUE);
            self.copy_to_ring(at + 16, STOP_AT_NUL);
        }
        self.w.place(copied);
        self.finish_memory(at);
        self.w.jump(done);
        self.w.place(fault);
        self.write_no_address(at);
        self.w.place(done);
    }

    fn write_no_address(&mut self, at: u64) {
        self.w.store(ZERO, RECORD, at);
        self.w.constant(VALUE, (Status::NoAddress as u64) << 32);
        self.w.store(VALUE, RECORD, at + 8);
    }

    fn write_stack(&mut self, at: u64) {
        const REGISTER_BYTES: u64 = 24;
        let pc = self.w.setting.bias.to_process(self.recipe.address.unwrap_or_default());
        self.w.constant(VALUE, pc.0);
        self.w.store(VALUE, RECORD, at + 16);
        for (register, offset) in [(arm64::X29, 24), (arm64::X30, 32)] {
            let value = self.register(register);
            self.w.store(value, RECORD, at + offset);
        }
        // The stack is unwound from where it really is, whatever the plan sees.
        self.w.add_constant(SOURCE, SP, FRAME_BYTES);
        self.w.store(SOURCE, RECORD, at);
        self.w.constant(COUNT, u64::from(STACK_LIMIT) - REGISTER_BYTES);
        self.copy_to_ring(at + 16 + REGISTER_BYTES, 0);
        self.w.add_constant(VALUE, VALUE, REGISTER_BYTES.cast_signed());
        self.w.constant(OTHER, Status::RawStack as u64);
        self.finish_memory(at);
    }

    fn copy_to_ring(&mut self, at: u64, mode: u64) {
        self.w.add_constant(DESTINATION, RECORD, at.cast_signed());
        self.w.constant(MODE, mode);
        self.w.call(self.runtime.copy);
    }

    /// Stores the count in `VALUE` and the status in `OTHER`, and moves past the bytes.
    fn finish_memory(&mut self, at: u64) {
        self.w.add_scaled(OTHER, VALUE, OTHER, 32);
        self.w.store(OTHER, RECORD, at + 8);
        self.w.add_constant(VALUE, VALUE, 7);
        self.w.shift_right(VALUE, VALUE, 3);
        self.w.add_scaled(RECORD, RECORD, VALUE, 3);
    }
}

/// A format is read though that cannot fault.
fn reads_text(part: &Expr) -> bool {
    matches!(part, Expr::StringConversions(_))
}
