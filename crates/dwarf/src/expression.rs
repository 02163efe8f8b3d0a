//! Compiles DWARF expressions to plan expressions, by running them on symbolic values.

use callscope_arch::Registers;
use callscope_elf::Bytes;
use callscope_model::{BinaryOp, Expr, FileAddress, Location, Reg, Storage};
use gimli::{DebugAddrIndex, Encoding, Expression, Operation, Reader, Register, UnitOffset};

use crate::operand::{Kind, Operand, Reason, TOO_COMPLEX, bounded};

pub(crate) const DAMAGED: Reason = "its location is damaged";
pub(crate) const OPTIMISED_OUT: Reason = "optimised out";
const UNSUPPORTED: Reason = "its location uses an operation that is not supported";
const UNREADABLE_REGISTER: Reason = "it is in a register that cannot be read";

/// Bounds the operations of an expression, and the steps taken over all of its branches.
const MAX_STEPS: usize = 512;

/// What a register holds, as the place of a value.
fn register_storage(registers: &Registers, register: Register) -> Result<Storage, Reason> {
    registers.storage(Reg(register.0)).ok_or(UNREADABLE_REGISTER)
}

/// The low 64 bits of a register.
pub(crate) fn register_value(registers: &Registers, register: Register) -> Result<Expr, Reason> {
    match register_storage(registers, register)? {
        Storage::Value(expr) => Ok(expr),
        Storage::Vector(number) => Ok(Expr::Vector(number)),
        _ => Err(UNREADABLE_REGISTER),
    }
}

/// What an expression can ask about the place where it is evaluated.
pub(crate) trait Context {
    fn registers(&self) -> &'static Registers;

    fn register(&self, register: Register) -> Result<Expr, Reason>;

    fn frame_base(&self) -> Result<Expr, Reason> {
        Err(UNSUPPORTED)
    }

    fn call_frame_address(&self) -> Result<Expr, Reason> {
        Err(UNSUPPORTED)
    }

    /// What a register held when the function was entered.
    fn entry_value(&self, _: Register) -> Result<Expr, Reason> {
        Err(UNSUPPORTED)
    }

    /// The address of this object's thread-local variables.
    fn thread_block(&self) -> Result<Expr, Reason> {
        Err(UNSUPPORTED)
    }

    fn indexed_address(&self, _: DebugAddrIndex) -> Result<u64, Reason> {
        Err(UNSUPPORTED)
    }

    fn base_type(&self, _: UnitOffset) -> Result<Kind, Reason> {
        Err(UNSUPPORTED)
    }
}

/// A decoded expression.
pub(crate) struct Program {
    /// Each operation with the offset of the byte after it, from which branches count.
    steps: Vec<(Operation<Bytes>, usize)>,
    encoding: Encoding,
}

impl Program {
    pub fn parse(expression: Expression<Bytes>, encoding: Encoding) -> Result<Program, Reason> {
        let length = expression.0.len();
        let mut rest = expression.0;
        let mut steps = Vec::new();
        while !rest.is_empty() {
            let operation = Operation::parse(&mut rest, encoding).map_err(|_| DAMAGED)?;
            steps.push((operation, length - rest.len()));
            if steps.len() > MAX_STEPS {
                return Err(TOO_COMPLEX);
            }
        }
        Ok(Program { steps, encoding })
    }

    pub fn operations(&self) -> impl Iterator<Item = &Operation<Bytes>> {
        self.steps.iter().map(|(operation, _)| operation)
    }

    /// The register that it names, if it does nothing else.
    pub fn as_register(&self) -> Option<Register> {
        match self.steps[..] {
            [(Operation::Register { register }, _)] => Some(register),
            _ => None,
        }
    }

    /// Evaluates it as a computation, with `initial` on the stack.
    pub fn value(&self, context: &dyn Context, initial: Option<Expr>) -> Result<Expr, Reason> {
        let stack = initial.into_iter().map(Operand::generic).collect();
        match self.machine(context, self.steps.len()).run(0, stack)? {
            Storage::Memory(expr) | Storage::Value(expr) => Ok(expr),
            _ => Err(UNSUPPORTED),
        }
    }

    /// Evaluates it as the place of a variable.
    pub fn location(&self, context: &dyn Context) -> Result<Location, Reason> {
        let mut pieces = Vec::new();
        let mut failure = OPTIMISED_OUT;
        let mut start = 0;
        for (end, operation) in self.operations().enumerate() {
            let Operation::Piece { size_in_bits, bit_offset } = *operation else { continue };
            if size_in_bits % 8 != 0 {
                return Err("it is split into pieces that are not whole bytes");
            }
            let storage = self.machine(context, end).run(start, Vec::new());
            let storage = storage.and_then(|storage| skip_bits(storage, bit_offset.unwrap_or(0)));
            let storage =
                storage.inspect_err(|reason| failure = reason).unwrap_or(Storage::Missing);
            pieces.push((storage, u32::try_from(size_in_bits / 8).map_err(|_| DAMAGED)?));
            start = end + 1;
        }
        if pieces.is_empty() {
            return self.machine(context, self.steps.len()).run(0, Vec::new()).map(Location::Whole);
        }
        if pieces.iter().all(|(storage, _)| *storage == Storage::Missing) {
            return Err(failure);
        }
        Ok(Location::Pieces(pieces))
    }

    fn machine<'a>(&'a self, context: &'a dyn Context, end: usize) -> Machine<'a> {
        Machine { program: self, context, end, fuel: MAX_STEPS }
    }

    /// The index of the step that a branch at `index` goes to.
    fn target(&self, index: usize, distance: i16) -> Result<usize, Reason> {
        let offset = self.steps[index].1.checked_add_signed(distance.into()).ok_or(DAMAGED)?;
        let before = self.steps.binary_search_by_key(&offset, |(_, end)| *end);
        before.map(|index| index + 1).or(if offset == 0 { Ok(0) } else { Err(DAMAGED) })
    }
}

fn skip_bits(storage: Storage, bits: u64) -> Result<Storage, Reason> {
    match storage {
        _ if bits == 0 => Ok(storage),
        Storage::Value(expr) if bits < 64 => {
            Ok(Storage::Value(Expr::binary(BinaryOp::Shr, expr, Expr::Const(bits))))
        }
        Storage::Memory(expr) if bits.is_multiple_of(8) => {
            Ok(Storage::Memory(expr.offset((bits / 8) as i64)))
        }
        _ => Err(UNSUPPORTED),
    }
}

/// Runs the steps of one piece.
struct Machine<'a> {
    program: &'a Program,
    context: &'a dyn Context,
    end: usize,
    fuel: usize,
}

fn pop(stack: &mut Vec<Operand>) -> Result<Operand, Reason> {
    stack.pop().ok_or(DAMAGED)
}

impl Machine<'_> {
    fn run(&mut self, mut index: usize, mut stack: Vec<Operand>) -> Result<Storage, Reason> {
        while index < self.end {
            self.fuel = self.fuel.checked_sub(1).ok_or(TOO_COMPLEX)?;
            let mut next = index + 1;
            match &self.program.steps[index].0 {
                Operation::Register { .. } | Operation::StackValue if next < self.end => {
                    // All that may follow is GCC's mark for a variable with no value yet.
                    return Err("it has not been given a value yet");
                }
                Operation::Register { register } => {
                    return register_storage(self.context.registers(), *register);
                }
                Operation::StackValue => return Ok(Storage::Value(pop(&mut stack)?.expr)),
                Operation::ImplicitValue { data } => {
                    return Ok(Storage::Const(data.bytes().into()));
                }
                Operation::Skip { target } => next = self.program.target(index, *target)?,
                Operation::Bra { target } => {
                    let taken = self.program.target(index, *target)?;
                    match pop(&mut stack)?.integer()? {
                        Expr::Const(0) => {}
                        Expr::Const(_) => next = taken,
                        test => return self.fork(test, taken, next, stack),
                    }
                }
                operation => self.step(operation, &mut stack)?,
            }
            index = next;
        }
        Ok(Storage::Memory(stack.pop().ok_or(OPTIMISED_OUT)?.integer()?))
    }

    fn fork(
        &mut self,
        test: Expr,
        taken: usize,
        not_taken: usize,
        stack: Vec<Operand>,
    ) -> Result<Storage, Reason> {
        let select = |then, otherwise| bounded(Expr::select(test, then, otherwise));
        match (self.run(taken, stack.clone())?, self.run(not_taken, stack)?) {
            (Storage::Value(a), Storage::Value(b)) => select(a, b).map(Storage::Value),
            (Storage::Memory(a), Storage::Memory(b)) => select(a, b).map(Storage::Memory),
            _ => Err(UNSUPPORTED),
        }
    }

    fn step(&self, operation: &Operation<Bytes>, stack: &mut Vec<Operand>) -> Result<(), Reason> {
        let length = stack.len();
        let below_top = |count: usize| length.checked_sub(count).ok_or(DAMAGED);
        match *operation {
            Operation::Nop => {}
            Operation::Drop => stack.truncate(below_top(1)?),
            Operation::Pick { index } => {
                stack.push(stack[below_top(usize::from(index) + 1)?].clone())
            }
            Operation::Swap => stack[below_top(2)?..].rotate_right(1),
            Operation::Rot => stack[below_top(3)?..].rotate_right(1),
            _ => {
                let result = match binary_operator(operation) {
                    Some((op, swapped)) => {
                        let right = pop(stack)?;
                        let left = pop(stack)?;
                        if swapped { right.apply(op, left) } else { left.apply(op, right) }
                    }
                    None => self.produce(operation, stack),
                };
                let Operand { expr, kind } = result?;
                stack.push(Operand { expr: bounded(expr)?, kind });
            }
        }
        Ok(())
    }

    /// The result of an operation that takes one operand or none.
    fn produce(
        &self,
        operation: &Operation<Bytes>,
        stack: &mut Vec<Operand>,
    ) -> Result<Operand, Reason> {
        let context = self.context;
        let generic = |expr| Ok(Operand::generic(expr));
        let address = |address| match address {
            0 => Err(OPTIMISED_OUT),
            _ => generic(Expr::Address(FileAddress(address))),
        };
        let mut with_constant = |op, constant| {
            let operand = pop(stack)?;
            let constant = operand.like(constant);
            operand.apply(op, constant)
        };
        match *operation {
            Operation::UnsignedConstant { value } => generic(Expr::Const(value)),
            Operation::SignedConstant { value } => generic(Expr::Const(value as u64)),
            Operation::ConstantIndex { index } => {
                generic(Expr::Const(context.indexed_address(index)?))
            }
            Operation::Address { address: value } => address(value),
            Operation::AddressIndex { index } => address(context.indexed_address(index)?),
            Operation::FrameOffset { offset } => generic(context.frame_base()?.offset(offset)),
            Operation::CallFrameCFA => generic(context.call_frame_address()?),
            Operation::RegisterOffset { register, offset, base_type } => {
                Ok(Operand::new(context.register(register)?.offset(offset), self.kind(base_type)?))
            }
            Operation::TypedLiteral { base_type, ref value } => {
                let bits = value.iter().take(8).rfold(0, |bits, byte| bits << 8 | u64::from(*byte));
                Ok(Operand::new(Expr::Const(bits), self.kind(base_type)?))
            }
            Operation::EntryValue { ref expression } => self.entry_value(expression),
            Operation::PlusConstant { value } => with_constant(BinaryOp::Add, value as i64),
            Operation::Neg => with_constant(BinaryOp::Mul, -1),
            Operation::Not => with_constant(BinaryOp::Xor, -1),
            Operation::Abs => pop(stack)?.absolute(),
            Operation::Deref { base_type, size: size @ (1 | 2 | 4 | 8), space: false } => {
                Ok(Operand::new(pop(stack)?.integer()?.load(size), self.kind(base_type)?))
            }
            Operation::TLS => {
                Operand::generic(context.thread_block()?).apply(BinaryOp::Add, pop(stack)?)
            }
            Operation::Convert { base_type } => pop(stack)?.convert(self.kind(base_type)?),
            Operation::Reinterpret { base_type } => {
                Ok(Operand::new(pop(stack)?.expr, self.kind(base_type)?))
            }
            Operation::ImplicitPointer { .. } => Err("it points to a value that has no address"),
            Operation::ParameterRef { .. } => Err(OPTIMISED_OUT),
            _ => Err(UNSUPPORTED),
        }
    }

    fn kind(&self, base_type: UnitOffset) -> Result<Kind, Reason> {
        if base_type.0 == 0 { Ok(Kind::Generic) } else { self.context.base_type(base_type) }
    }

    fn entry_value(&self, expression: &Bytes) -> Result<Operand, Reason> {
        let inner = Program::parse(Expression(expression.clone()), self.program.encoding)?;
        match inner.steps[..] {
            [(Operation::Register { register }, _)] => {
                Ok(Operand::generic(self.context.entry_value(register)?))
            }
            [(Operation::RegisterOffset { register, offset, base_type }, _)] => {
                let value = self.context.entry_value(register)?.offset(offset);
                Ok(Operand::new(value, self.kind(base_type)?))
            }
            _ => Err(OPTIMISED_OUT),
        }
    }
}

/// The signed form of a binary operation, and whether its operands change places.
fn binary_operator(operation: &Operation<Bytes>) -> Option<(BinaryOp, bool)> {
    let op = match operation {
        Operation::Plus => BinaryOp::Add,
        Operation::Minus => BinaryOp::Sub,
        Operation::Mul => BinaryOp::Mul,
        Operation::Div => BinaryOp::DivSigned,
        Operation::Mod => BinaryOp::RemSigned,
        Operation::And => BinaryOp::And,
        Operation::Or => BinaryOp::Or,
        Operation::Xor => BinaryOp::Xor,
        Operation::Shl => BinaryOp::Shl,
        Operation::Shr => BinaryOp::Shr,
        Operation::Shra => BinaryOp::Sar,
        Operation::Eq => BinaryOp::Eq,
        Operation::Ne => BinaryOp::Ne,
        Operation::Lt | Operation::Gt => BinaryOp::LtSigned,
        Operation::Le | Operation::Ge => BinaryOp::LeSigned,
        _ => return None,
    };
    Some((op, matches!(operation, Operation::Gt | Operation::Ge)))
}

#[cfg(test)]
mod tests;
