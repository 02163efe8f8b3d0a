//! Where a variable is at one instruction.

use std::sync::Arc;

use callscope_arch::x86_64;
use callscope_elf::Bytes;
use callscope_model::{Encoding, Expr, FileAddress, Location, Storage};
use gimli::constants as c;
use gimli::{AttributeValue, DebugAddrIndex, Expression, Operation, Register, UnitOffset, X86_64};

use crate::cfi::{self, Registers};
use crate::die::{Die, Lineage};
use crate::expression::{Context, DAMAGED, OPTIMISED_OUT, Program, register_value};
use crate::location_list::{LocationList, View};
use crate::misdescribed::Check;
use crate::operand::{self, Kind, Reason, bounded};
use crate::{Dwarf, Subprogram, Variable, types};

/// How many frames up an argument is followed, when each caller only passes on its own.
const MAX_CALLERS: usize = 2;

const NO_FRAME: Reason = "the function's frame is not set up here";

impl Dwarf {
    /// Where a variable is just before the instruction at `address` runs. `function` is the one
    /// that holds the instruction.
    pub fn location(
        &self,
        variable: &Variable,
        function: &Subprogram,
        address: FileAddress,
    ) -> Location {
        let location = self.described_location(variable, function, address);
        let is_checked = function.optimised
            && address != function.entry
            && !matches!(location, Location::Unavailable(_) | Location::Whole(Storage::Memory(_)));
        let Some(die) = &self.units.die(variable.die).filter(|_| is_checked) else {
            return location;
        };
        let checked = Check { dwarf: self, variable, die, function, address }.apply(location);
        checked.unwrap_or_else(|reason| Location::Unavailable(reason.into()))
    }

    /// As [`Dwarf::location`], but taking the compiler's word for it.
    pub fn described_location(
        &self,
        variable: &Variable,
        function: &Subprogram,
        address: FileAddress,
    ) -> Location {
        let view = variable.view.filter(|(at, _)| *at == address).map(|(_, view)| view);
        let site = Site { function, address, unset: variable.unset, view };
        let die = self.units.die(variable.die).ok_or(DAMAGED);
        let located = die.and_then(|die| self.locate(&die.lineage(), Some(site)));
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
        program.location(&Frame { dwarf: self, die, site, callee: None })
    }

    /// A stack slot is given for the whole function, though it holds nothing at first.
    fn check_slot(&self, program: &Program, site: Site) -> Result<(), Reason> {
        let Site { function, address, unset, .. } = site;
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
    address: FileAddress,
    /// The variable's declaration has not run yet.
    unset: bool,
    view: Option<View>,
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
    let list = LocationList::read(die, list)?;
    match site.view {
        None if site.address == site.function.entry => list.on_entry(site.address),
        view => list.at(site.address, view),
    }
}

/// What the expressions of `die` can refer to.
pub(crate) struct Frame<'a> {
    dwarf: &'a Dwarf,
    die: &'a Die<'a>,
    site: Option<Site<'a>>,
    /// Set if this is not the frame that the probe is in, but that of a function that called it.
    callee: Option<&'a Frame<'a>>,
}

impl Frame<'_> {
    fn site(&self) -> Result<Site<'_>, Reason> {
        self.site.ok_or(OPTIMISED_OUT)
    }

    fn rules(&self) -> Result<Arc<cfi::Frame>, Reason> {
        self.dwarf.cfi.frame(self.site()?.address).ok_or("there is no unwind table to find it by")
    }

    /// Restates an expression over this frame's registers in terms of those that the probe sees.
    fn for_probe(&self, expr: &Expr) -> Result<Expr, Reason> {
        let Some(callee) = self.callee else { return Ok(expr.clone()) };
        bounded(match expr {
            Expr::Reg(register) => {
                let rules = callee.rules()?;
                callee.for_probe(rules.callers(*register).ok_or(OPTIMISED_OUT)?)?
            }
            Expr::Load(address, size) => self.for_probe(address)?.load(*size),
            Expr::Binary(op, a, b) => operand::fold(*op, self.for_probe(a)?, self.for_probe(b)?)?,
            Expr::Const(_) | Expr::Address(_) => expr.clone(),
            _ => return Err(OPTIMISED_OUT),
        })
    }

    pub fn return_address(&self) -> Option<Expr> {
        self.for_probe(self.rules().ok()?.return_address.as_ref()?).ok()
    }

    /// Evaluates an expression of `die` in the caller, supposing that it is stopped at `address`.
    pub fn in_caller(&self, die: &Die, program: &Program, address: FileAddress) -> Option<Expr> {
        let function = self.dwarf.callers.get(self.dwarf.function_die(address)?.id(), || {
            self.dwarf.function_at(address).map(Arc::new)
        })?;
        let site = Some(Site { function: &function, address, unset: false, view: None });
        program.value(&Frame { dwarf: self.dwarf, die, site, callee: Some(self) }, None).ok()
    }

    /// LLVM names a register as the frame base, which holds only in the body of the function.
    fn settled_register(&self, register: Register) -> Result<Expr, Reason> {
        let (value, rules) = (register_value(register)?, self.rules()?);
        let from_rsp = rules.address.contains(&|part| *part == Expr::Reg(x86_64::RSP));
        let at_depth = |depth| rules.address == value.clone().offset(depth);
        if from_rsp && !self.dwarf.cfi.settled_depth(self.site()?.address).is_some_and(at_depth) {
            return Err(NO_FRAME);
        }
        self.for_probe(&value)
    }
}

impl Context for Frame<'_> {
    fn register(&self, register: Register) -> Result<Expr, Reason> {
        self.for_probe(&Registers { address: self.site()?.address }.register(register)?)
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
            return Ok(Expr::Reg(x86_64::RSP).offset(8));
        }
        self.for_probe(&self.rules()?.address)
    }

    fn entry_value(&self, register: Register) -> Result<Expr, Reason> {
        let Site { function, address, .. } = self.site()?;
        if address == function.entry {
            return register_value(register);
        }
        let depth = std::iter::successors(self.callee, |frame| frame.callee).count();
        let passed =
            (depth < MAX_CALLERS).then(|| self.dwarf.passed_value(self, function, register));
        passed.flatten().ok_or(OPTIMISED_OUT)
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
