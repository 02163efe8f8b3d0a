//! Call frame information: where a function's frame and its caller's registers are.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use callscope_arch::Registers;
use callscope_elf::{Bytes, Elf};
use callscope_model::{Expr, FileAddress, Reg};
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, FrameDescriptionEntry, Register,
    RegisterRule, UnwindContext, UnwindExpression, UnwindSection, UnwindTableRow,
};

use crate::expression::{Context, Program, register_value};
use crate::memo::Memo;
use crate::operand::Reason;
use crate::ranges::{find_range, live, sorted};
use crate::sections::section;

/// The unwind tables of one object, which are indexed when first used.
pub struct Cfi {
    elf: Arc<Elf>,
    eh_frame: OnceLock<Option<Table<EhFrame<Bytes>>>>,
    debug_frame: OnceLock<Option<Table<DebugFrame<Bytes>>>>,
    frames: Memo<FileAddress, Option<Arc<Frame>>>,
}

/// The frame at one instruction, in terms of the registers there.
pub(crate) struct Frame {
    /// The canonical frame address: the stack pointer as it was before the call.
    pub address: Expr,
    /// `None` in the outermost frame.
    pub return_address: Option<Expr>,
    /// The caller's values of the registers that a call leaves as they were, as far as known.
    saved: Vec<(Reg, Expr)>,
    /// The frame is a signal's, so the caller was interrupted and made no call.
    pub is_signal: bool,
}

impl Frame {
    /// What the caller will find in a register when the call returns.
    pub fn callers(&self, register: Reg) -> Option<&Expr> {
        self.saved.iter().find(|(saved, _)| *saved == register).map(|(_, value)| value)
    }
}

impl Cfi {
    /// Reads nothing yet.
    pub fn new(elf: &Arc<Elf>) -> Cfi {
        Cfi {
            elf: Arc::clone(elf),
            eh_frame: OnceLock::new(),
            debug_frame: OnceLock::new(),
            frames: Memo::default(),
        }
    }

    /// The return address of the function that is about to run the instruction at `address`.
    pub fn return_address(&self, address: FileAddress) -> Option<Expr> {
        self.frame(address)?.return_address.clone()
    }

    /// What the stack pointer was before the call of that function.
    pub fn frame_address(&self, address: FileAddress) -> Option<Expr> {
        Some(self.frame(address)?.address.clone())
    }

    pub(crate) fn registers(&self) -> &'static Registers {
        Registers::of(self.elf.architecture())
    }

    pub(crate) fn frame(&self, address: FileAddress) -> Option<Arc<Frame>> {
        self.frames.get(address, || {
            let frame = self.eh_frame().and_then(|table| table.frame(self.registers(), address));
            frame.or_else(|| self.debug_frame()?.frame(self.registers(), address)).map(Arc::new)
        })
    }

    /// How far the frame address is above the stack pointer in the body of the function at
    /// `address`, as opposed to its prologue, its epilogues and its pushes of arguments.
    pub(crate) fn settled_depth(&self, address: FileAddress) -> Option<i64> {
        let depth =
            self.eh_frame().and_then(|table| table.settled_depth(self.registers(), address));
        depth.or_else(|| self.debug_frame()?.settled_depth(self.registers(), address))
    }

    fn eh_frame(&self) -> Option<&Table<EhFrame<Bytes>>> {
        let read = || {
            let (address, data) = self.elf.eh_frame()?;
            let mut section = EhFrame::from(data);
            section.set_vendor(self.elf.unwind_vendor());
            Some(Table::new(section, BaseAddresses::default().set_eh_frame(address.0)))
        };
        self.eh_frame.get_or_init(read).as_ref()
    }

    fn debug_frame(&self) -> Option<&Table<DebugFrame<Bytes>>> {
        let read = || {
            let file = self.elf.local_debug_file().unwrap_or(&self.elf);
            let data = section(file, Some(".debug_frame")).ok()?;
            let mut section = DebugFrame::from(data);
            section.set_vendor(self.elf.unwind_vendor());
            Some(Table::new(section, BaseAddresses::default()))
        };
        self.debug_frame.get_or_init(read).as_ref()
    }
}

struct Table<S> {
    section: S,
    bases: BaseAddresses,
    /// The code that each entry describes, and the entry's offset.
    entries: Vec<(Range<FileAddress>, usize)>,
}

impl<S: UnwindSection<Bytes>> Table<S> {
    fn new(section: S, bases: BaseAddresses) -> Table<S> {
        let mut entries = Vec::new();
        let mut all = section.entries(&bases);
        while let Ok(Some(entry)) = all.next() {
            if let CieOrFde::Fde(partial) = entry
                && let Ok(entry) = partial.parse(S::cie_from_offset)
            {
                let code =
                    gimli::Range { begin: entry.initial_address(), end: entry.end_address() };
                entries.extend(live(code).map(|code| (code, entry.offset())));
            }
        }
        Table { entries: sorted(entries), section, bases }
    }

    fn entry(&self, address: FileAddress) -> Option<FrameDescriptionEntry<Bytes>> {
        let offset = *find_range(&self.entries, address)?;
        self.section.fde_from_offset(&self.bases, offset.into(), S::cie_from_offset).ok()
    }

    fn frame(&self, registers: &'static Registers, address: FileAddress) -> Option<Frame> {
        let entry = self.entry(address)?;
        let mut context = UnwindContext::new();
        let row =
            entry.unwind_info_for_address(&self.section, &self.bases, &mut context, address.0);
        let row: &UnwindTableRow<usize> = row.ok()?;
        let compute = |expression: &UnwindExpression<usize>, initial| {
            let program =
                Program::parse(expression.get(&self.section).ok()?, entry.cie().encoding());
            program.ok()?.value(&AtInstruction { registers, address }, initial).ok()
        };
        let frame_address = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                register_value(registers, *register).ok()?.offset(*offset)
            }
            CfaRule::Expression(expression) => compute(expression, None)?,
        };
        let recover = |register: Register| {
            let base = frame_address.clone();
            match row.register(register).unwrap_or(RegisterRule::SameValue) {
                RegisterRule::SameValue => register_value(registers, register).ok(),
                RegisterRule::Register(other) => register_value(registers, other).ok(),
                RegisterRule::Offset(offset) => Some(base.offset(offset).load(8)),
                RegisterRule::ValOffset(offset) => Some(base.offset(offset)),
                RegisterRule::Expression(place) => Some(compute(&place, Some(base))?.load(8)),
                RegisterRule::ValExpression(value) => compute(&value, Some(base)),
                _ => None,
            }
        };
        let saved = |register: &Reg| Some((*register, recover(Register(register.0))?));
        let mut saved: Vec<_> = registers.callee_saved.iter().filter_map(saved).collect();
        saved.push((registers.stack_pointer, frame_address.clone()));
        let return_address = recover(entry.cie().return_address_register());
        Some(Frame {
            return_address: return_address.map(|address| registers.unsigned(address)),
            saved,
            address: frame_address,
            is_signal: entry.is_signal_trampoline(),
        })
    }

    /// The depth that the most code runs at. Code before the frame is built does not count.
    fn settled_depth(&self, registers: &Registers, address: FileAddress) -> Option<i64> {
        let mut context = UnwindContext::new();
        let mut rows = self.entry(address)?.rows(&self.section, &self.bases, &mut context).ok()?;
        let mut sizes = std::collections::BTreeMap::<i64, u64>::new();
        while let Some(row) = rows.next_row().ok()? {
            if let CfaRule::RegisterAndOffset { register, offset } = *row.cfa()
                && Reg(register.0) == registers.stack_pointer
            {
                let size = sizes.entry(offset).or_default();
                *size = size.saturating_add(row.end_address().saturating_sub(row.start_address()));
            }
        }
        sizes
            .into_iter()
            .max_by_key(|&(depth, size)| (depth != registers.pushed_by_call, size))
            .map(|(d, _)| d)
    }
}

/// The registers at an instruction, which are all that an unwind rule can use.
pub(crate) struct AtInstruction {
    pub registers: &'static Registers,
    pub address: FileAddress,
}

impl Context for AtInstruction {
    fn registers(&self) -> &'static Registers {
        self.registers
    }

    fn register(&self, register: Register) -> Result<Expr, Reason> {
        if Reg(register.0) == self.registers.program_counter {
            Ok(Expr::Address(self.address))
        } else {
            register_value(self.registers, register)
        }
    }
}
