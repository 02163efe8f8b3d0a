//! Turns a term into an operand, and answers questions about operands' types.

use callscope_arch::Named;
use callscope_model::{
    Capture, Expr, Location, Names, Shape, Storage, TaskValue, Type, TypeId, TypeSource,
};
use callscope_values::{is_go_interface, shape_of, size_of, strip, type_name};

use super::call::seen_from_return;
use super::operand::{Integer, Operand, Ty, Word, bit_field, reverse_bytes};
use super::{CaptureError, Scope, Variable, logic};
use crate::spec::term::{Prefix, Term};

/// Engines turn each node of an expression into code.
const MAX_NODES: usize = 512;

pub(super) type Evaluated<T = Operand> = Result<T, CaptureError>;

pub(super) struct Evaluator<'a> {
    pub scope: &'a dyn Scope,
    pub types: &'a dyn TypeSource,
    /// What the place shows anyway. Its fields stand in for variables where there are no types.
    pub known: &'a Capture,
    /// Set at a return: what it shows anyway.
    pub exit: Option<&'a Capture>,
    /// The enumerators of the values met so far.
    pub enumerators: Vec<Names>,
}

/// Stands in for missing type information.
struct NoTypes;

impl TypeSource for NoTypes {
    fn get(&self, _: TypeId) -> std::sync::Arc<Type> {
        Type::Void.into()
    }

    fn find(&self, _: &str) -> Option<TypeId> {
        None
    }
}

impl<'a> Evaluator<'a> {
    pub fn new(scope: &'a dyn Scope, known: &'a Capture, exit: Option<&'a Capture>) -> Self {
        let types = scope.types().unwrap_or(&NoTypes);
        Evaluator { scope, types, known, exit, enumerators: Vec::new() }
    }

    /// Whether all of `terms` hold. `None` if there are none.
    pub fn test<'t>(&mut self, terms: impl Iterator<Item = &'t Term>) -> Evaluated<Option<Expr>> {
        let mut tests = Vec::new();
        for term in terms {
            let operand = self.evaluate(term)?;
            let test = self.integer(&operand)?.1.and_then(|test| match self.scope.pending() {
                Some(effects) if effects.reach(&test) => Err(super::scope::PENDING.into()),
                _ => Ok(test),
            });
            tests.push(test.map_err(|why| {
                let message =
                    format!("the condition needs a value that cannot be read here: {why}");
                CaptureError::new(message, "`callscope vars` shows what can be read at this place")
            })?);
        }
        Ok(tests.into_iter().reduce(logic::and))
    }

    pub fn evaluate(&mut self, term: &Term) -> Evaluated {
        let operand = self.evaluate_unchecked(term)?;
        let operand = self.referent(operand);
        if let Some(Shape::Enum { names, .. } | Shape::Flags { names, .. }) =
            self.scalar(&operand.ty)
        {
            self.enumerators.push(names);
        }
        if weight(&operand.location) > MAX_NODES {
            return Err(CaptureError::new("the expression is too complex", "simplify it"));
        }
        Ok(operand)
    }

    fn evaluate_unchecked(&mut self, term: &Term) -> Evaluated {
        let code_address = |address: Option<Expr>| {
            Operand::value(Ty::Shown(Shape::CodeAddress), address.ok_or("not known here".into()))
        };
        Ok(match term {
            Term::Number(value) => number(*value),
            Term::Name { name, source } => self.name(name, source.as_deref())?,
            Term::Register(name) => {
                let registers = self.scope.options().registers();
                match (registers.named)(name) {
                    Some(named) if named.register == registers.program_counter => {
                        let address = if self.exit.is_none() { self.scope.address() } else { None };
                        Operand { ty: Ty::Untyped, ..code_address(address) }
                    }
                    Some(Named { register, size: 8 }) => word(Expr::Reg(register)),
                    Some(Named { register, size }) => {
                        Operand::value(Integer { size, signed: true }.ty(), Ok(Expr::Reg(register)))
                    }
                    None => Operand::value(
                        Ty::Untyped,
                        Err("this processor has no such register".into()),
                    ),
                }
            }
            Term::StackPointer => word(Expr::StackPointer),
            Term::Argument(index) => self.as_passed(word(Expr::Argument(*index))),
            Term::Formatted(term, format) => {
                let operand = self.evaluate(term)?;
                self.formatted(operand, *format)?
            }
            Term::Symbol(name) => self.symbol(name).ok_or_else(|| {
                let message = format!("this object has no symbol `{name}`");
                CaptureError::new(message, "correct the name: `nm` lists the symbols")
            })?,
            Term::Fetch { base, offset } => {
                let base = self.evaluate(base)?;
                let address = self.integer(&base)?.1.map(|address| address.offset(*offset));
                Operand::in_memory(Ty::Untyped, address)
            }
            Term::Caller => code_address(self.scope.caller()),
            Term::Result => self.result()?,
            Term::Duration => {
                let remedy = "use it in the condition of a function, on the command line";
                return Err(CaptureError::new("`$duration` cannot be used here", remedy));
            }
            Term::Errno => self.errno()?,
            Term::Index(base, index)
                if **base == Term::Result
                    && self.has_several_results()
                    && let Term::Number(index) = **index =>
            {
                self.one_result(index)?
            }
            Term::Task(which) => self.task(*which)?,
            Term::Text(_) | Term::Comm | Term::Stack => {
                let message = "text and `$stack` cannot be used in arithmetic";
                return Err(CaptureError::new(message, "compare text with ==, != or ~"));
            }
            Term::Member(base, name) => {
                self.evaluate(base.unformatted()).and_then(|it| self.member(it, name))?
            }
            Term::Index(base, index) => {
                let base = self.evaluate(base.unformatted())?;
                let index = self.evaluate(index)?;
                self.element(&base, &index)?
            }
            Term::Slice { base, start, end } => {
                let start = self.evaluate(start.as_deref().unwrap_or(&Term::Number(0)))?;
                let base = self.evaluate(base.unformatted())?;
                let end = self.evaluate(end)?;
                self.slice(&base, &start, &end)?
            }
            Term::Cast { type_name, pointers, operand } => {
                let operand = self.evaluate(operand)?;
                self.cast(operand, type_name, *pointers)?
            }
            Term::Prefix(Prefix::AddressOf, operand) => self.address_of(operand.unformatted())?,
            Term::Prefix(prefix, operand) => {
                let operand =
                    if *prefix == Prefix::Deref { operand.unformatted() } else { operand };
                let operand = self.evaluate(operand)?;
                self.prefix(*prefix, &operand)?
            }
            Term::Infix(infix, left, right) => self.infix(*infix, left, right)?,
        })
    }

    pub fn variable(&self, variable: &Variable) -> Operand {
        self.as_passed(Operand {
            ty: Ty::Declared(variable.ty),
            location: variable.location.clone(),
        })
    }

    /// At a return, a parameter is read from what was kept at the entry.
    pub fn as_passed(&self, operand: Operand) -> Operand {
        match self.exit {
            Some(_) => {
                Operand { location: seen_from_return(&operand.location, self.scope), ..operand }
            }
            None => operand,
        }
    }

    fn symbol(&self, name: &str) -> Option<Operand> {
        Some(Operand::value(Ty::Shown(Shape::Pointer), Ok(self.scope.symbol(name)?)))
    }

    /// A function's name, or a variable's without debug info, has only its symbol.
    fn address_of(&mut self, term: &Term) -> Evaluated {
        match (self.evaluate(term), term) {
            (Ok(it), _) => Ok(Operand::value(Ty::Pointer(it.ty.clone().into()), it.address())),
            (Err(error), Term::Name { name, .. }) => self.symbol(name).ok_or(error),
            (Err(error), _) => Err(error),
        }
    }

    fn task(&self, which: TaskValue) -> Evaluated {
        let is_known_anywhere = matches!(which, TaskValue::Pid | TaskValue::Tid | TaskValue::Cpu);
        if !is_known_anywhere && !self.scope.options().kernel {
            let message = "only kernel, syscall and tracepoint probes know the current task";
            return Err(CaptureError::new(message, "a user probe has $pid, $tid and $cpu"));
        }
        let ty = match which {
            TaskValue::Pid | TaskValue::Tid | TaskValue::Cpu => Integer::INT.ty(),
            TaskValue::Uid => Integer { size: 4, signed: false }.ty(),
            TaskValue::Cgroup => Integer::ADDRESS.ty(),
            TaskValue::Task => match self.types.find("struct task_struct") {
                Some(task) => Ty::Pointer(Box::new(Ty::Declared(task))),
                None => Ty::Shown(Shape::Pointer),
            },
        };
        Ok(Operand::value(ty, Ok(Expr::Task(which))))
    }

    /// A C++ reference stands for what it refers to.
    pub fn referent(&self, operand: Operand) -> Operand {
        match operand.ty {
            Ty::Declared(ty) if let Type::Reference(target) = *strip(self.types, ty) => {
                Operand::in_memory(Ty::Declared(target), operand.bytes(0, 8))
            }
            _ => operand,
        }
    }

    /// The value as a 64-bit word. An array gives its address.
    pub fn integer(&self, operand: &Operand) -> Evaluated<(Integer, Word)> {
        if self.array(&operand.ty).is_some() {
            return Ok((Integer::ADDRESS, operand.address()));
        }
        let shape = self.scalar(&operand.ty);
        let integer = match &operand.ty {
            Ty::Untyped => Some(Integer::LONG),
            ty if self.is_go_interface(ty) => Some(Integer::ADDRESS),
            _ => shape.as_ref().and_then(Integer::of),
        };
        let integer = integer.ok_or_else(|| {
            CaptureError::new(
                format!(
                    "{} is not an integer of up to 64 bits or a pointer",
                    self.describe(&operand.ty)
                ),
                "capture it whole, or use a member that is one",
            )
        })?;
        let value = |word| match shape {
            Some(Shape::BitInt { bits, signed }) => bit_field(word, 0, bits.into(), signed),
            Some(Shape::BigEndian { size, .. }) => integer.extend(reverse_bytes(word, size)),
            _ => integer.extend(word),
        };
        Ok((integer, operand.bytes(0, integer.size).map(value)))
    }

    /// As a number, an interface is its first word, which is zero for `nil`.
    fn is_go_interface(&self, ty: &Ty) -> bool {
        let Ty::Declared(id) = ty else { return false };
        matches!(&*strip(self.types, *id), Type::Aggregate(it) if is_go_interface(it))
    }

    /// The shape of a type that has no parts.
    pub fn scalar(&self, ty: &Ty) -> Option<Shape> {
        match ty {
            Ty::Declared(id) => match *strip(self.types, *id) {
                Type::Base { .. } | Type::Enum { .. } => Some(shape_of(self.types, *id)),
                Type::Pointer { .. } => Some(Shape::Pointer),
                _ => None,
            },
            Ty::Array(..) => None,
            Ty::Pointer(_) | Ty::Shown(_) | Ty::Untyped => Some(self.shape(ty)),
        }
    }

    pub fn shape(&self, ty: &Ty) -> Shape {
        match ty {
            Ty::Declared(id) => shape_of(self.types, *id),
            Ty::Pointer(target) if self.is_character(target) => Shape::CString,
            Ty::Pointer(_) => Shape::Pointer,
            Ty::Array(element, count) => {
                let narrow = |number: Option<u64>| u32::try_from(number.unwrap_or(0)).unwrap_or(0);
                if count.is_none() {
                    return Shape::Unavailable("its length is not a constant".into());
                }
                let count = narrow(*count);
                let stride = narrow(self.size(element));
                if self.is_character(element) {
                    return Shape::CharArray { size: count };
                }
                Shape::Array { count: Some(count), stride, element: self.shape(element).into() }
            }
            Ty::Shown(shape) => shape.clone(),
            Ty::Untyped => Shape::Hex { size: 8 },
        }
    }

    pub fn is_character(&self, ty: &Ty) -> bool {
        matches!(self.scalar(ty), Some(Shape::Char { size: 1, .. }))
    }

    pub fn size(&self, ty: &Ty) -> Option<u64> {
        match ty {
            Ty::Declared(id) => size_of(self.types, *id),
            Ty::Array(element, count) => self.size(element)?.checked_mul((*count)?),
            Ty::Shown(Shape::Str { .. } | Shape::Slice { .. } | Shape::Ipv6) => Some(16),
            Ty::Shown(Shape::Array { count, stride, .. }) => {
                Some(u64::from((*count)?) * u64::from(*stride))
            }
            Ty::Shown(Shape::Float(callscope_model::FloatFormat::Single)) => Some(4),
            Ty::Shown(shape) => Some(Integer::of(shape).map_or(8, |integer| integer.size.into())),
            Ty::Pointer(_) | Ty::Untyped => Some(8),
        }
    }

    /// An array's element type and count. The elements of a matrix are its rows.
    pub fn array(&self, ty: &Ty) -> Option<(Ty, Option<u64>)> {
        match ty {
            Ty::Array(element, count) => Some((*element.clone(), *count)),
            Ty::Declared(id)
                if let Type::Array { element, counts, .. } = &*strip(self.types, *id) =>
            {
                let (count, inner) = counts.split_first()?;
                let row = |ty, count: &Option<u64>| Ty::Array(Box::new(ty), *count);
                Some((inner.iter().take(32).rfold(Ty::Declared(*element), row), *count))
            }
            _ => None,
        }
    }

    pub fn describe(&self, ty: &Ty) -> String {
        match ty {
            Ty::Declared(id) => format!("`{}`", type_name(self.types, *id)),
            Ty::Pointer(target) => format!("a pointer to {}", self.describe(target)),
            Ty::Array(element, _) => format!("an array of {}", self.describe(element)),
            Ty::Shown(_) | Ty::Untyped => "a value with no declared type".to_owned(),
        }
    }
}

fn number(value: u64) -> Operand {
    let size = if i32::try_from(value).is_ok() { 4 } else { 8 };
    Operand::value(
        Integer { size, signed: i64::try_from(value).is_ok() }.ty(),
        Ok(Expr::Const(value)),
    )
}

fn word(value: Expr) -> Operand {
    Operand::value(Ty::Untyped, Ok(value))
}

/// The nodes in a location's expressions.
fn weight(location: &Location) -> usize {
    fn nodes(expr: &Expr) -> usize {
        1 + expr.operands().map(nodes).sum::<usize>()
    }
    let of_storage = |storage: &Storage| match storage {
        Storage::Memory(expr) | Storage::Value(expr) => nodes(expr),
        _ => 0,
    };
    match location {
        Location::Whole(storage) => of_storage(storage),
        Location::Pieces(pieces) => {
            pieces.iter().map(|(storage, _)| of_storage(storage)).max().unwrap_or(0)
        }
        Location::Unavailable(_) => 0,
    }
}
