//! Where a variable is at one instruction.

use std::ops::Range;

use callscope_elf::Bytes;
use callscope_model::{Encoding, Expr, Location, Reg, Storage};
use gimli::constants as c;
use gimli::{
    AttributeValue, DebugAddrIndex, Expression, Operation, RawLocListEntry, Register, UnitOffset,
    X86_64,
};

use crate::cfi::Registers;
use crate::die::{Die, Lineage};
use crate::expression::{Context, DAMAGED, OPTIMISED_OUT, Program, register_value};
use crate::operand::{Kind, Reason};
use crate::{Dwarf, Subprogram, Variable, types};

const NO_FRAME: Reason = "the function's frame is not set up here";

impl Dwarf {
    /// Where a variable is just before the instruction at `address` runs. `function` is the one
    /// that holds the instruction.
    pub fn location(&self, variable: &Variable, function: &Subprogram, address: u64) -> Location {
        let located = self.units.die(variable.die).ok_or(DAMAGED).and_then(|die| {
            self.locate(&die.lineage(), Some(Site { function, address, unset: variable.unset }))
        });
        located.unwrap_or_else(|reason| Location::Unavailable(reason.into()))
    }

    /// Without a site, only a place that is the same everywhere can be found.
    pub(crate) fn locate(
        &self,
        variable: &Lineage,
        site: Option<Site>,
    ) -> Result<Location, Reason> {
        let describes = |die: &&Die| die.has(c::DW_AT_location) || die.has(c::DW_AT_const_value);
        let die = variable.iter().find(describes).ok_or(OPTIMISED_OUT)?;
        let parse = |expression| Program::parse(expression, die.unit.part.raw.encoding());
        let program = match die.value(c::DW_AT_location) {
            None => return constant(die).map(|bytes| Location::Whole(Storage::Const(bytes))),
            Some(AttributeValue::Exprloc(expression)) => {
                let program = parse(expression)?;
                site.map_or(Ok(()), |site| self.check_slot(&program, site))?;
                program
            }
            Some(list) => parse(listed(die, list, site.ok_or(OPTIMISED_OUT)?)?)?,
        };
        program.location(&Frame { dwarf: self, die, site })
    }

    /// A stack slot is given for the whole function, though it holds nothing at first.
    fn check_slot(&self, program: &Program, site: Site) -> Result<(), Reason> {
        let Site { function, address, unset } = site;
        let in_frame = program.operations().any(|operation| match *operation {
            // The caller fills what lies above the frame address: the arguments on the stack.
            Operation::FrameOffset { offset } => offset < 0 || function.compiler.is_llvm(),
            Operation::RegisterOffset { register, .. } => {
                register == X86_64::RSP || register == X86_64::RBP
            }
            _ => false,
        });
        let in_prologue = || self.prologue_end(function).is_some_and(|end| address < end);
        match in_frame {
            true if address == function.entry || (address > function.entry && in_prologue()) => {
                Err("the function has not stored it yet")
            }
            true if unset => Err("it has not been given a value yet"),
            _ => Ok(()),
        }
    }
}

/// An instruction at which a variable is wanted.
#[derive(Clone, Copy)]
pub(crate) struct Site<'a> {
    function: &'a Subprogram,
    address: u64,
    /// The variable's declaration has not run yet.
    unset: bool,
}

fn constant(die: &Die) -> Result<Box<[u8]>, Reason> {
    if let Some(value) = die.constant(c::DW_AT_const_value) {
        return Ok(value.to_le_bytes().into());
    }
    match die.raw_value(c::DW_AT_const_value) {
        Some(AttributeValue::Block(bytes)) => Ok(bytes.bytes().into()),
        _ => Err("it is a constant that has no address"),
    }
}

/// The expression that a location list gives at a site.
fn listed(die: &Die, list: AttributeValue<Bytes>, site: Site) -> Result<Expression<Bytes>, Reason> {
    let Site { function, address, .. } = site;
    let entries = list_entries(die, list).map_err(|_| DAMAGED)?;
    // GCC gives a parameter's first place an empty range if no instruction runs while it is there.
    let at_entry = |range: &Range<u64>| address == function.entry && *range == (address..address);
    let found = entries.into_iter().find(|(range, _)| range.contains(&address) || at_entry(range));
    Ok(found.ok_or(OPTIMISED_OUT)?.1)
}

/// The entries of a location list, with the empty ones that gimli would leave out.
fn list_entries(
    die: &Die,
    list: AttributeValue<Bytes>,
) -> gimli::Result<Vec<(Range<u64>, Expression<Bytes>)>> {
    let unit = die.unit.part.reader();
    let Some(offset) = unit.attr_locations_offset(list)? else { return Ok(Vec::new()) };
    let mut base = unit.low_pc;
    let mut entries = Vec::new();
    let mut raw = unit.raw_locations(offset)?;
    while let Some(entry) = raw.next()? {
        let sized = |start: u64, length| start..start.wrapping_add(length);
        entries.push(match entry {
            RawLocListEntry::BaseAddress { addr } => {
                base = addr;
                continue;
            }
            RawLocListEntry::BaseAddressx { addr } => {
                base = unit.address(addr)?;
                continue;
            }
            RawLocListEntry::AddressOrOffsetPair { begin, end, data }
            | RawLocListEntry::OffsetPair { begin, end, data } => {
                (base.wrapping_add(begin)..base.wrapping_add(end), data)
            }
            RawLocListEntry::StartEnd { begin, end, data } => (begin..end, data),
            RawLocListEntry::StartxEndx { begin, end, data } => {
                (unit.address(begin)?..unit.address(end)?, data)
            }
            RawLocListEntry::StartLength { begin, length, data } => (sized(begin, length), data),
            RawLocListEntry::StartxLength { begin, length, data } => {
                (sized(unit.address(begin)?, length), data)
            }
            RawLocListEntry::DefaultLocation { data } => (0..u64::MAX, data),
        });
    }
    Ok(entries)
}

/// What the expressions of `die` can refer to.
struct Frame<'a> {
    dwarf: &'a Dwarf,
    die: &'a Die<'a>,
    site: Option<Site<'a>>,
}

impl Frame<'_> {
    fn site(&self) -> Result<Site<'_>, Reason> {
        self.site.ok_or(OPTIMISED_OUT)
    }

    /// LLVM names a register as the frame base, which holds only in the body of the function.
    fn settled_register(&self, register: Register) -> Result<Expr, Reason> {
        let address = self.site()?.address;
        let (value, frame_address) = (register_value(register)?, self.call_frame_address()?);
        let from_rsp = frame_address.contains(&|part| *part == Expr::Reg(Reg::Rsp));
        let at_depth = |depth| frame_address == value.clone().offset(depth);
        let is_settled = !from_rsp || self.dwarf.cfi.settled_depth(address).is_some_and(at_depth);
        if is_settled { Ok(value) } else { Err(NO_FRAME) }
    }
}

impl Context for Frame<'_> {
    fn register(&self, register: Register) -> Result<Expr, Reason> {
        Registers { address: self.site()?.address }.register(register)
    }

    fn frame_base(&self) -> Result<Expr, Reason> {
        let function = self.die.at(self.site()?.function.die).ok_or(DAMAGED)?;
        let expression = match function.value(c::DW_AT_frame_base).ok_or(NO_FRAME)? {
            AttributeValue::Exprloc(expression) => expression,
            list => listed(&function, list, self.site()?)?,
        };
        let program = Program::parse(expression, function.unit.part.raw.encoding())?;
        if program.operations().any(|operation| matches!(operation, Operation::FrameOffset { .. }))
        {
            return Err(DAMAGED);
        }
        match program.as_register() {
            Some(register) => self.settled_register(register),
            None => program.value(self, None),
        }
    }

    fn call_frame_address(&self) -> Result<Expr, Reason> {
        let Site { function, address, .. } = self.site()?;
        if address == function.entry {
            return Ok(Expr::Reg(Reg::Rsp).offset(8));
        }
        let frame =
            self.dwarf.cfi.frame(address).ok_or("there is no unwind table to find it by")?;
        Ok(frame.address.clone())
    }

    fn entry_value(&self, register: Register) -> Result<Expr, Reason> {
        let Site { function, address, .. } = self.site()?;
        if address == function.entry { register_value(register) } else { Err(OPTIMISED_OUT) }
    }

    fn thread_block(&self) -> Result<Expr, Reason> {
        let offset = self.dwarf.elf.tls_offset();
        Ok(Expr::ThreadPointer.offset(offset.ok_or("it is a thread-local variable of a library")?))
    }

    fn indexed_address(&self, index: DebugAddrIndex) -> Result<u64, Reason> {
        self.die.unit.part.reader().address(index).map_err(|_| DAMAGED)
    }

    fn base_type(&self, offset: UnitOffset) -> Result<Kind, Reason> {
        let die = Die::read(self.die.units, self.die.unit, offset).ok_or(DAMAGED)?;
        let size = match die.number(c::DW_AT_byte_size) {
            Some(size @ (1 | 2 | 4 | 8)) => size as u8,
            _ => return Err("it would take arithmetic of an unusual width to compute"),
        };
        Ok(match types::encoding(&die).ok_or(DAMAGED)? {
            Encoding::Signed | Encoding::SignedChar => Kind::Signed(size),
            Encoding::Float | Encoding::Complex => Kind::Float(size),
            _ => Kind::Unsigned(size),
        })
    }
}
