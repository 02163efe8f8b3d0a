//! What tracing needs to know of Go's runtime.
//!
//! A goroutine's stack moves when it grows, and the goroutine moves between threads. So a record
//! holds the goroutine's id and the depth of its stack, both found through `r14`.

pub(crate) mod interface;

use callscope_arch::x86_64;
use callscope_dwarf::Dwarf;
use callscope_elf::{Elf, GoTable};
use callscope_model::{
    BinaryOp, Capture, Expr, FileAddress, Function, Layout, Place, Plan, Provider, Read,
    RuntimeFrame, Space, Target, TypeSource,
};
use iced_x86::{FlowControl, Mnemonic, Register};

use crate::code::instructions;
use crate::find_member;

const GOROUTINE: Expr = Expr::Reg(x86_64::R14);
/// The offset of `stack.hi` in a goroutine, which compiled code relies on too.
const STACK_TOP: i64 = 8;

pub(crate) struct Runtime<'a> {
    elf: &'a Elf,
    /// `None` before Go 1.18.
    functions: Option<GoTable>,
    /// The offset of `goid` in a goroutine.
    id_offset: Option<u64>,
}

impl<'a> Runtime<'a> {
    /// `None` if the file has no Go code.
    pub(crate) fn find(elf: &'a Elf, dwarf: Option<&Dwarf>) -> Option<Runtime<'a>> {
        if !elf.is_go() {
            return None;
        }
        let described = || find_member(dwarf?, dwarf?.find("runtime.g")?, "goid");
        let id_offset = match release(elf) {
            Some(18..=22 | 25..=26) => Some(152),
            Some(23..=24) => Some(160),
            _ => described().map(|member| member.bit_offset / 8),
        };
        Some(Runtime { elf, functions: elf.go_table(), id_offset })
    }

    pub(crate) fn is_supported(&self) -> bool {
        self.functions.is_some() && self.id_offset.is_some()
    }

    /// Whether the code at `address` is Go's, or may be.
    pub(crate) fn holds(&self, address: FileAddress) -> bool {
        self.functions.as_ref().is_none_or(|table| table.holds(address))
    }

    pub(crate) fn is_assembly(&self, entry: FileAddress) -> bool {
        self.functions.as_ref().is_some_and(|table| table.is_assembly(entry))
    }

    pub(crate) fn arguments_size(&self, entry: FileAddress) -> Option<u64> {
        self.functions.as_ref()?.arguments_size(entry).map(u64::from)
    }

    /// The first instruction that runs only once a call: a function whose stack is too small, or
    /// that is asked to yield, starts again from its first byte. `None` if it makes no such check.
    pub(crate) fn after_stack_check(&self, entry: FileAddress) -> Option<FileAddress> {
        let mut has_compared = false;
        for at in instructions(self.elf, entry).take(12) {
            match at.mnemonic() {
                Mnemonic::Cmp => has_compared = at.memory_base() == Register::R14,
                Mnemonic::Jbe if has_compared => return Some(FileAddress(at.next_ip())),
                Mnemonic::Jb => {}
                _ if at.flow_control() != FlowControl::Next => break,
                _ => {}
            }
        }
        None
    }

    /// Adds the reads that place a record in its goroutine.
    pub(crate) fn layout(&self, plan: &mut Plan) -> Layout {
        self.layout_at(plan, depth(Expr::Reg(x86_64::RSP)))
    }

    /// A function that recovers from a panic goes on by calling `deferreturn`, and a goroutine that
    /// ends, also through `runtime.Goexit`, calls `goexit1`.
    pub(crate) fn landings(&self) -> Vec<Target> {
        let above_all = Expr::Const(-8i64 as u64);
        let landings = [
            ("runtime.deferreturn", depth(Expr::Reg(x86_64::RSP).offset(8))),
            ("runtime.goexit1", above_all),
        ];
        let landing = |(name, frame): (&str, Expr)| {
            let entry = self.symbol(name)?;
            let mut capture = Capture::default();
            let layout = self.layout_at(&mut capture.plan, frame);
            let function = Function {
                name: name.into(),
                object: self.elf.name().clone(),
                provider: Provider::User,
                space: Space::User,
                file: None,
                line: None,
                exit: Capture::default(),
            };
            let place = Place::Landing { address: self.after_stack_check(entry)? };
            Some(Target { function, place, trigger: false, capture, layout })
        };
        landings.into_iter().filter(|_| self.is_supported()).filter_map(landing).collect()
    }

    fn symbol(&self, name: &str) -> Option<FileAddress> {
        Some(self.elf.symbols_named(name).next()?.address)
    }

    fn layout_at(&self, plan: &mut Plan, frame: Expr) -> Layout {
        let Some(id_offset) = self.id_offset else { return Layout::default() };
        let frame = RuntimeFrame {
            runtime: callscope_model::Runtime::Go,
            lane: plan.add(Read::Word(GOROUTINE.offset(id_offset as i64).load(8))),
            key: plan.add(Read::Word(frame)),
        };
        Layout { runtime: Some(frame), ..Layout::default() }
    }
}

/// An address on the goroutine's stack, relative to its top, so that it survives a move.
fn depth(address: Expr) -> Expr {
    Expr::binary(BinaryOp::Sub, address, GOROUTINE.offset(STACK_TOP).load(8))
}

/// The 19 of `go1.19.8`, which follows a header and a length in the build information.
fn release(elf: &Elf) -> Option<u32> {
    let minor = elf.section(".go.buildinfo")?.data.get(33..)?.strip_prefix(b"go1.")?;
    str::from_utf8(minor.get(..2)?).ok()?.parse().ok()
}
