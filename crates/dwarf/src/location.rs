//! Where a variable is at one instruction.

use std::sync::Arc;

use callscope_arch::Registers;
use callscope_elf::Bytes;
use callscope_model::{BinaryOp, Encoding, Expr, FileAddress, Location, Reg, Storage};
use gimli::constants as c;
use gimli::{AttributeValue, DebugAddrIndex, Expression, Operation, Register, UnitOffset};

use crate::call_sites::Passed;
use crate::cfi::{self, AtInstruction};
use crate::die::{Die, Lineage};
use crate::dwarf::Dwarf;
use crate::expression::{Context, DAMAGED, OPTIMISED_OUT, Program, register_value};
use crate::function::{Subprogram, Variable, View};
use crate::location_list::{self, LocationList};
use crate::operand::{self, Kind, Reason, bounded};
use crate::types;

/// How many frames up an argument is followed, when each caller only passes on its own.
const MAX_CALLERS: usize = 2;

const NO_FRAME: Reason = "the function's frame is not set up here";

impl Dwarf {
    /// Where the compiler says that a variable is, just before the instruction at `address` runs.
    /// `function` is the one that holds the instruction.
    pub fn location(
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
                [self.registers.stack_pointer, self.registers.frame_pointer]
                    .contains(&Reg(register.0))
            }
            _ => false,
        });
        let in_prologue = || self.prologue_end(function).is_some_and(|end| address < end);
        if !in_frame {
            Ok(())
        } else if address == function.entry || (address > function.entry && in_prologue()) {
            Err("the function has not stored it yet")
        } else if unset {
            Err("it has not been given a value yet")
        } else {
            Ok(())
        }
    }

    /// The addresses at which a variable gets a new location. Empty if it has only one.
    pub fn location_changes(&self, variable: &Variable) -> Vec<FileAddress> {
        let list = self.units.die(variable.die).and_then(|die| LocationList::of(&die));
        list.iter().flat_map(LocationList::starts).collect()
    }

    /// The variables of a function, and of the calls inlined in it, that have several locations.
    /// Each comes with its [`Dwarf::location_changes`].
    pub fn moving_variables(&self, function: &Subprogram) -> Vec<(Variable, Vec<FileAddress>)> {
        let Some(function) = self.units.die(function.die) else { return Vec::new() };
        let lists = location_list::of_variables(&function);
        lists.map(|(die, list)| (Variable::new(&die.lineage()), list.starts().collect())).collect()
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
struct Frame<'a> {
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

    /// The value that `function` was passed in a register. The return address tells which call was
    /// made, and the expression faults if that is one which does not say.
    fn passed_value(&self, function: &Subprogram, register: Register) -> Option<Expr> {
        if !self.dwarf.is_entered_by_its_caller(function) {
            return None;
        }
        let returns_to = self.for_probe(self.rules().ok()?.return_address.as_ref()?).ok()?;
        let mut known = None;
        for Passed { return_address, parameter, value } in self.dwarf.passed(function, register) {
            let Some(value) = self.in_caller(&parameter, &value, return_address - 1) else {
                continue;
            };
            let test =
                Expr::binary(BinaryOp::Eq, returns_to.clone(), Expr::Address(return_address));
            match bounded(Expr::select(test, value, known.clone().unwrap_or_else(Expr::fault))) {
                Ok(longer) => known = Some(longer),
                Err(_) => break,
            }
        }
        known
    }

    /// Evaluates an expression of `die` in the caller, supposing that it is stopped at `address`.
    fn in_caller(&self, die: &Die, program: &Program, address: FileAddress) -> Option<Expr> {
        let function = self.dwarf.callers.get(self.dwarf.function_die(address)?.id(), || {
            self.dwarf.function_at(address).map(Arc::new)
        })?;
        let site = Some(Site { function: &function, address, unset: false, view: None });
        program.value(&Frame { dwarf: self.dwarf, die, site, callee: Some(self) }, None).ok()
    }

    /// LLVM names a register as the frame base, which holds only in the body of the function.
    fn settled_register(&self, register: Register) -> Result<Expr, Reason> {
        let value = register_value(self.registers(), register)?;
        let rules = self.rules()?;
        let stack_pointer = Expr::Reg(self.registers().stack_pointer);
        let moves = rules.address.contains(&|part| *part == stack_pointer);
        let at_depth = |depth| rules.address == value.clone().offset(depth);
        if moves && !self.dwarf.cfi.settled_depth(self.site()?.address).is_some_and(at_depth) {
            return Err(NO_FRAME);
        }
        self.for_probe(&value)
    }
}

impl Context for Frame<'_> {
    fn registers(&self) -> &'static Registers {
        self.dwarf.registers
    }

    fn register(&self, register: Register) -> Result<Expr, Reason> {
        let here = AtInstruction { registers: self.registers(), address: self.site()?.address };
        self.for_probe(&here.register(register)?)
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
            return Ok(self.registers().stack_argument(0));
        }
        self.for_probe(&self.rules()?.address)
    }

    fn entry_value(&self, register: Register) -> Result<Expr, Reason> {
        let Site { function, address, .. } = self.site()?;
        if address == function.entry {
            return register_value(self.registers(), register);
        }
        let depth = std::iter::successors(self.callee, |frame| frame.callee).count();
        if depth >= MAX_CALLERS {
            return Err(OPTIMISED_OUT);
        }
        self.passed_value(function, register).ok_or(OPTIMISED_OUT)
    }

    fn thread_block(&self) -> Result<Expr, Reason> {
        let block = self.dwarf.elf.thread_block(Expr::Address);
        block.ok_or("only the loader knows where this library's thread-local variables are")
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
