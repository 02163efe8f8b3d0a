//! What tracing needs to know of Go's runtime.
//!
//! A goroutine's stack moves when it grows, and the goroutine moves between threads. So a record
//! holds the goroutine's id and the depth of its stack, both found through the register
//! that points to the goroutine.

pub(crate) mod interface;

use callscope_code::Code;
use callscope_dwarf::Dwarf;
use callscope_elf::GoTable;
use callscope_model::{
    BinaryOp, Capture, Expr, FileAddress, Function, Layout, Place, Plan, Provider, Read,
    RuntimeFrame, Space, Target, TypeSource,
};

use crate::find_member;

/// The offset of `stack.hi` in a goroutine, which compiled code relies on too.
const STACK_TOP: i64 = 8;

pub(crate) struct Runtime<'a> {
    code: Code<'a>,
    /// `None` before Go 1.18.
    functions: Option<GoTable>,
    /// The offset of `goid` in a goroutine.
    id_offset: Option<u64>,
}

impl<'a> Runtime<'a> {
    /// `None` if the file has no Go code.
    pub(crate) fn find(code: Code<'a>, dwarf: Option<&Dwarf>) -> Option<Runtime<'a>> {
        let elf = code.elf;
        if !elf.is_go() {
            return None;
        }
        let described = || find_member(dwarf?, dwarf?.find("runtime.g")?, "goid");
        let id_offset = elf.goroutine_id_offset().or_else(|| Some(described()?.bit_offset / 8));
        Some(Runtime { code, functions: elf.go_table(), id_offset })
    }

    /// The 19 of `go1.19.8`, which follows a header and a length in the build information.
    pub(crate) fn release(&self) -> Option<u32> {
        let version = self.code.elf.section(".go.buildinfo")?.data.get(33..)?;
        str::from_utf8(version.strip_prefix(b"go1.")?.get(..2)?).ok()?.parse().ok()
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
        self.code.processor.after_go_stack_check(self.code.bytes_from(entry), entry)
    }

    /// Adds the reads that place a record in its goroutine.
    pub(crate) fn layout(&self, plan: &mut Plan) -> Layout {
        self.layout_at(plan, self.depth(Expr::StackPointer))
    }

    /// A function that recovers from a panic goes on by calling `deferreturn`, and a goroutine that
    /// ends, also through `runtime.Goexit`, calls `goexit1`.
    pub(crate) fn landings(&self) -> Vec<Target> {
        let above_all = Expr::Const(-8i64 as u64);
        let landings = [
            // The engines add to a landing's stack pointer what a call does not push.
            (
                "runtime.deferreturn",
                self.depth(Expr::StackPointer.offset(self.code.registers().pushed_by_call)),
            ),
            ("runtime.goexit1", above_all),
        ];
        let landing = |(name, frame): (&str, Expr)| {
            let entry = self.symbol(name)?;
            let mut capture = Capture::default();
            let layout = self.layout_at(&mut capture.plan, frame);
            let function = Function {
                name: name.into(),
                object: self.code.elf.name().clone(),
                provider: Provider::User,
                space: Space::User,
                file: None,
                line: None,
                exit: Capture::default(),
            };
            let place = Place::Landing { address: self.after_stack_check(entry)? };
            Some(Target { function, place, trigger: false, capture, layout })
        };
        if !self.is_supported() {
            return Vec::new();
        }
        landings.into_iter().filter_map(landing).collect()
    }

    fn goroutine(&self) -> Expr {
        Expr::Reg(self.code.registers().go.goroutine)
    }

    /// An address on the goroutine's stack, relative to its top, so that it survives a move.
    fn depth(&self, address: Expr) -> Expr {
        Expr::binary(BinaryOp::Sub, address, self.goroutine().offset(STACK_TOP).load(8))
    }

    fn symbol(&self, name: &str) -> Option<FileAddress> {
        Some(self.code.elf.symbols_named(name).next()?.address)
    }

    fn layout_at(&self, plan: &mut Plan, frame: Expr) -> Layout {
        let Some(id_offset) = self.id_offset else { return Layout::default() };
        let frame = RuntimeFrame {
            runtime: callscope_model::Runtime::Go,
            lane: plan.add(Read::Word(self.goroutine().offset(id_offset as i64).load(8))),
            key: plan.add(Read::Word(frame)),
        };
        Layout { runtime: Some(frame), ..Layout::default() }
    }
}
