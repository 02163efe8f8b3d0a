//! What a hook does in place of writing a record.

use callscope_arch::x86_64::ARGUMENTS;
use callscope_contract::{Demand, Geometry, Header, Hook};
use iced_x86::code_asm::*;

use super::body::Body;
use super::writer::{Emit, own_at};
use crate::linux::CLONE_UNTRACED;

impl Body<'_> {
    pub fn run_hook(&mut self, hook: Hook) -> Emit {
        match hook {
            Hook::Count => self.count(),
            Hook::Ask(demand) => self.ask(demand),
            Hook::Sandbox => {
                self.ask(Demand::Memory)?;
                self.w.comment("no stub makes a system call from here on");
                self.w.load_header(rax)?;
                self.w.code.mov(header!(rax, sandboxed), 1)
            }
            // GS stays as it is.
            Hook::CarryBlock(_) => Ok(()),
            Hook::Unmap => self.void_all_pages(),
            Hook::UnmapRange => self.void_range(),
            Hook::FollowChild(argument) => {
                self.w.comment("clear CLONE_UNTRACED in the saved argument");
                let register = ARGUMENTS.get(usize::from(argument));
                let saved = register.and_then(|register| self.slot(*register));
                self.w.code.and(saved.expect("a hook saves every argument"), !CLONE_UNTRACED)
            }
        }
    }

    fn count(&mut self) -> Emit {
        let [mut has_counter, mut done] = self.w.labels();
        self.w.comment("count, if the thread has a counter for this site");
        self.w.code.mov(edi, self.site_id())?;
        self.w.code.cmp(rdi, field!(counters))?;
        self.w.code.jb(has_counter)?;
        self.w.code.lock().inc(field!(lost))?;
        self.w.code.jmp(done)?;
        self.w.place(&mut has_counter)?;
        let counters = Geometry::counters_at(self.w.setting.ring_bytes);
        self.w.code.inc(qword_ptr(own_at(rdi * 8, counters)))?;
        self.w.place(&mut done)
    }

    fn ask(&mut self, demand: Demand) -> Emit {
        self.w.comment("make a demand");
        self.w.code.mov(field!(demand), demand as i32)?;
        self.w.code.call(self.runtime.ask)
    }

    fn void_all_pages(&mut self) -> Emit {
        self.w.comment("void all that is known of readable pages");
        self.w.load_header(rax)?;
        self.w.code.inc(header!(rax, unmaps))
    }

    fn void_range(&mut self) -> Emit {
        let [mut long, mut done] = self.w.labels();
        self.w.comment("a short range lies in the regions of its start and its end");
        let length = self.register(ARGUMENTS[1])?;
        self.w.code.mov(rcx, length)?;
        self.w.code.cmp(rcx, 1 << Header::REGION_BITS)?;
        self.w.code.ja(long)?;
        let start = self.register(ARGUMENTS[0])?;
        self.w.code.mov(rdx, start)?;
        self.w.code.add(rcx, rdx)?;
        self.w.load_header(rax)?;
        for (end, low_half, low_byte) in [(rdx, edx, dl), (rcx, ecx, cl)] {
            self.w.code.shr(end, Header::REGION_BITS)?;
            self.w.code.movzx(low_half, low_byte)?;
            self.w.code.inc(header!(rax + end * 8, region_unmaps))?;
        }
        self.w.code.jmp(done)?;
        self.w.place(&mut long)?;
        self.void_all_pages()?;
        self.w.place(&mut done)
    }
}
