//! One function, and what its debug info and its code say about where its parameters are.

use std::cell::OnceCell;
use std::sync::OnceLock;

use callscope_arch::Registers;
use callscope_code::{
    Callers, Carrier, CarrierSet, Code, Control, Instruction, MemoryOperand, Prologue, RegisterUse,
};
use callscope_dwarf::{Compiler, Dwarf, Subprogram, Variable};
use callscope_model::{BinaryOp, Expr, FileAddress, Location, Reg, Storage, UnaryOp};

use crate::abi::{Locations, UNCERTAIN, retain, storages, unavailable};
use crate::types::{is_const, size_of};

pub(super) struct Subject<'a> {
    pub dwarf: &'a Dwarf,
    pub function: &'a Subprogram,
    pub body: RegisterUse<'a>,
    pub registers: &'static Registers,
    /// LLVM adds a landing pad late, and begins to describe parameters only after it.
    described_entry: FileAddress,
    prologue: OnceCell<Prologue>,
}

/// What is known of one parameter, apart from any calling convention.
pub(super) struct Sighting {
    /// Where it is on entry, if that is certain.
    pub location: Option<Location>,
    /// The registers that it is said to come from.
    pub sources: Vec<Carrier>,
}

impl<'a> Subject<'a> {
    pub(super) fn new(
        code: Code<'a>,
        dwarf: &'a Dwarf,
        function: &'a Subprogram,
        callers: &'a OnceLock<Callers>,
    ) -> Subject<'a> {
        let body = RegisterUse { code, entry: function.entry, ranges: &function.ranges, callers };
        let is_pad = |it: &Instruction| {
            (it.control, it.writes, it.writes_memory)
                == (Control::Next, CarrierSet::default(), false)
        };
        let may_have_pad = code.registers().pads_before_locations
            && function.optimised
            && function.compiler != Compiler::Gcc;
        let first = may_have_pad.then(|| code.instructions_from(function.entry).next()).flatten();
        let described_entry = first.filter(is_pad).map_or(function.entry, |pad| pad.end());
        let (registers, prologue) = (code.registers(), OnceCell::new());
        Subject { dwarf, function, body, registers, described_entry, prologue }
    }

    /// As the source of a value, the stack pointer stands for the arguments on the stack.
    pub(super) fn stack(&self) -> Carrier {
        Carrier::General(self.registers.stack_pointer)
    }

    /// How far above the stack pointer an address is.
    pub(super) fn stack_offset(&self, address: &Expr) -> Option<i64> {
        offset_from(self.registers.stack_pointer, address)
    }

    fn is_in_frame(&self, location: &Location) -> bool {
        let bases = [self.stack(), Carrier::General(self.registers.frame_pointer)];
        sources(location).iter().any(|source| bases.contains(source))
    }

    /// Whether a storage is one that a caller fills: an argument register, or its own part of the stack.
    fn is_filled_on_entry(&self, storage: &Storage) -> bool {
        match storage {
            Storage::Memory(expr) | Storage::Value(expr) => self.is_from_caller(expr),
            Storage::Vector(number) => *number < self.registers.vector_arguments,
            Storage::FloatStack(_) => false,
            Storage::Const(_) | Storage::Missing => true,
        }
    }

    /// LLVM describes the slot that a function's first instruction makes and fills as if the stack
    /// pointer had moved already. Where a call pushes nothing, that looks like an argument's.
    fn may_be_own_slot(&self, storage: &Storage, parameter: &Variable) -> bool {
        let size = size_of(self.dwarf, parameter.ty).unwrap_or(0);
        self.registers.pushed_by_call == 0
            && matches!(storage, Storage::Memory(slot)
                if self.stack_offset(slot) == Some(0) && !self.uses_stack_argument(slot, size))
    }

    fn is_from_caller(&self, expr: &Expr) -> bool {
        match expr {
            _ if let Some(offset) = self.stack_offset(expr) => {
                offset >= self.registers.pushed_by_call
            }
            Expr::Reg(general) => self.registers.arguments.contains(general),
            _ => expr.operands().all(|operand| self.is_from_caller(operand)),
        }
    }

    /// One for each parameter.
    pub(super) fn sightings(&self) -> Vec<Sighting> {
        let mut sightings: Vec<Sighting> =
            self.function.parameters.iter().map(|parameter| self.sighting(parameter)).collect();
        // An optimiser describes a parameter that is at once assigned another by that other's place.
        let claimed: Vec<Vec<Carrier>> =
            sightings.iter().map(|seen| seen.sources.clone()).collect();
        let is_shared = |source: &Carrier| {
            *source != self.stack()
                && claimed.iter().filter(|sources| sources.contains(source)).count() > 1
        };
        for seen in &mut sightings {
            seen.location.take_if(|_| seen.sources.iter().any(is_shared));
        }
        sightings
    }

    /// For a language whose calling convention is not known.
    pub(super) fn locate_by_debug_info(&self) -> Locations {
        let locate = |seen: Sighting| seen.location.unwrap_or(unavailable(UNCERTAIN));
        let parameters = self.sightings().into_iter().map(locate).collect();
        Locations { parameters, result: unavailable(UNCERTAIN) }
    }

    fn sighting(&self, parameter: &Variable) -> Sighting {
        let at_entry = self.dwarf.location(parameter, self.function, self.described_entry);
        let at_entry = retain(&at_entry, |storage| {
            self.is_filled_on_entry(storage) && !self.may_be_own_slot(storage, parameter)
        });
        let location = if self.function.optimised {
            at_entry.or_else(|| self.through_prologue(parameter))
        } else {
            self.through_prologue(parameter).or(at_entry.filter(|at| !self.is_in_frame(at)))
        };
        Sighting {
            sources: location.as_ref().map(sources).unwrap_or_default(),
            location: location.and_then(|location| self.as_passed(parameter, &location)),
        }
    }

    /// Leaves out what describes the parameter after an assignment that took no instruction, such
    /// as the `n - 1` of a loop. Only a rewritten function has parameters that are constant,
    /// and without views such a constant may be one that the function assigned.
    fn as_passed(&self, parameter: &Variable, location: &Location) -> Option<Location> {
        let whole_size = match location {
            Location::Whole(_) => size_of(self.dwarf, parameter.ty),
            _ => None,
        };
        retain(location, |storage| match storage {
            Storage::Const(_) | Storage::Value(Expr::Const(_) | Expr::Address(_)) => {
                self.function.is_clone_or_rewritten
                    && (self.function.has_views || is_const(self.dwarf, parameter.ty))
            }
            Storage::Value(expr) => picks_bits(expr, whole_size),
            _ => true,
        })
    }

    /// Traces the first location that the parameter has back to the entry.
    fn through_prologue(&self, parameter: &Variable) -> Option<Location> {
        let size = u32::try_from(size_of(self.dwarf, parameter.ty)?).ok()?;
        let prologue = self.prologue.get_or_init(|| {
            let RegisterUse { code, entry, .. } = self.body;
            let end = self.dwarf.prologue_end(self.function).unwrap_or(entry);
            code.processor.prologue(code.bytes_from(entry), entry, end)
        });
        let addresses = prologue.body_addresses();
        let (address, location) = addresses
            .iter()
            .copied()
            .map(|address| (address, self.dwarf.location(parameter, self.function, address)))
            .find(|(_, location)| storages(location).next().is_some())?;
        let on_entry = prologue.on_entry(address, &location, size)?;
        // In optimised code, a register that a parameter enters only in the body may hold what was
        // assigned to it, and its memory may be that of the result which it is moved to.
        let is_first = addresses[0] == address;
        let is_memory = matches!(location, Location::Whole(Storage::Memory(_)));
        let may_be_result = size_of(self.dwarf, self.function.result) > Some(8)
            && sources(&on_entry) == [Carrier::General(self.registers.result_address)];
        let is_own =
            self.is_in_frame(&location) || if is_memory { !may_be_result } else { is_first };
        if is_own || !self.function.optimised { Some(on_entry) } else { None }
    }

    /// Whether any instruction refers to the argument of `size` bytes at this address on the stack.
    pub(super) fn uses_stack_argument(&self, address: &Expr, size: u64) -> bool {
        let Some(start) = self.stack_offset(address) else { return false };
        self.body.instructions().any(|at| {
            let Some(MemoryOperand { base, offset }) = at.memory else { return false };
            if base != self.registers.stack_pointer && base != self.registers.frame_pointer {
                return false;
            }
            let frame = self.dwarf.cfi().frame_address(at.address);
            let Some(frame) = frame.and_then(|frame| offset_from(base, &frame)) else {
                return false;
            };
            let argument = frame.wrapping_sub(self.registers.pushed_by_call).wrapping_add(start);
            (offset.wrapping_sub(argument) as u64) < size
        })
    }

    /// Whether the compiler records that it has dropped a parameter or a result. LLVM does since 15.
    pub(super) fn marks_rewrites(&self) -> bool {
        self.function.compiler != Compiler::Clang || self.function.compiler_version >= Some(15)
    }

    /// Whether the function leaves a result at `location`, although the optimiser may have dropped it.
    pub(super) fn returns_in(&self, location: &Location) -> bool {
        let registers = sources(location);
        !registers.is_empty() && registers.iter().all(|carrier| self.body.returns(*carrier))
    }

    /// Where a result in memory is, in a function whose callers the optimiser knows. LLVM then
    /// saves itself returning the result's address, so it has to be kept from the entry.
    pub(super) fn result_in_memory(&self, sightings: &[Sighting]) -> Option<Location> {
        let is_claimed =
            |it| sightings.iter().any(|seen| seen.sources.contains(&Carrier::General(it)));
        let receives = |it| self.body.receives(Carrier::General(it));
        let (mut register, first) = (self.registers.result_address, self.registers.arguments[0]);
        // Where the address has a register of its own, LLVM may make it the first argument.
        let may_be_first = register != first && self.function.optimised;
        if may_be_first && !is_claimed(first) && !receives(register) {
            let mut parameters = self.function.parameters.iter().zip(sightings);
            let are_elsewhere = parameters.all(|(variable, seen)| {
                !seen.sources.is_empty() || size_of(self.dwarf, variable.ty) == Some(0)
            });
            register = (are_elsewhere && receives(first)).then_some(first)?;
        }
        let is_passed = !self.function.is_clone_or_rewritten || receives(register);
        let kept = self.registers.on_entry(register)?;
        (is_passed && !is_claimed(register)).then_some(Location::Whole(Storage::Memory(kept)))
    }
}

/// The registers that a location is made from.
pub(super) fn sources(location: &Location) -> Vec<Carrier> {
    storages(location).flat_map(sources_of).collect()
}

pub(super) fn sources_of(storage: &Storage) -> Vec<Carrier> {
    fn walk(expr: &Expr, found: &mut Vec<Carrier>) {
        match expr {
            Expr::Reg(general) => found.push(Carrier::General(*general)),
            Expr::Vector(vector) => found.push(Carrier::Vector(*vector)),
            _ => expr.operands().for_each(|operand| walk(operand, found)),
        }
    }
    let mut found = Vec::new();
    match storage {
        Storage::Memory(expr) | Storage::Value(expr) => walk(expr, &mut found),
        Storage::Vector(vector) => found.push(Carrier::Vector(*vector)),
        Storage::FloatStack(_) | Storage::Const(_) | Storage::Missing => {}
    }
    found
}

/// Whether `expr` only picks bits out of a register or of memory. For a value that is not in pieces,
/// of `whole_size` bytes, they must be the lowest bits and all of the value's.
fn picks_bits(expr: &Expr, whole_size: Option<u64>) -> bool {
    use BinaryOp::{And, Sar, Shl, Shr};
    let keeps = |bits: u32| {
        whole_size.is_none_or(|size| u64::from(bits / 8) >= size || (size, bits) == (1, 1))
    };
    match expr {
        Expr::Binary(op @ (And | Sar | Shl | Shr), word, by) if let Expr::Const(by) = **by => {
            keeps(if *op == And { by.trailing_ones() } else { 0 }) && picks_bits(word, whole_size)
        }
        Expr::Unary(UnaryOp::ZeroExtend(size) | UnaryOp::SignExtend(size), word) => {
            keeps(8 * u32::from(*size)) && picks_bits(word, whole_size)
        }
        _ => matches!(expr, Expr::Reg(_) | Expr::Vector(_) | Expr::Load(..)),
    }
}

/// How far above where a register points an address is.
fn offset_from(register: Reg, address: &Expr) -> Option<i64> {
    match address {
        Expr::Reg(base) if *base == register => Some(0),
        Expr::Binary(BinaryOp::Add, base, offset) if **base == Expr::Reg(register) => {
            match **offset {
                Expr::Const(offset) => Some(offset as i64),
                _ => None,
            }
        }
        _ => None,
    }
}
