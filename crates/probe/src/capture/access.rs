//! Members, elements, slices and casts.

use callscope_model::{Aggregate, BinaryOp, Expr, Shape, Type, TypeId, TypeMember, TypeSource};
use callscope_values::{find_member, shape_of, strip};

use super::CaptureError;
use super::evaluate::{Evaluated, Evaluator};
use super::operand::{Integer, Operand, TEXT_RUN, Ty, Word, bit_field, fold, run_of};

/// How many pointers `.` and `->` pass through, as in Rust's `&&T`.
const MAX_HOPS: usize = 4;
const SMART_POINTERS: [&str; 2] = ["unique_ptr", "shared_ptr"];

impl Evaluator<'_> {
    /// The type and address of what a pointer, an array or a container points to.
    pub fn pointee(&self, operand: &Operand) -> Option<(Ty, Word)> {
        if let Some((element, _)) = self.array(&operand.ty) {
            return Some((element, operand.address()));
        }
        let (target, offset) = match &operand.ty {
            Ty::Pointer(target) => (*target.clone(), 0),
            Ty::Untyped | Ty::Shown(Shape::Pointer) => (Ty::Declared(TypeId::VOID), 0),
            Ty::Shown(Shape::CString) => (character(), 0),
            Ty::Shown(Shape::Wide { unit, .. }) => {
                (Ty::Shown(Shape::Char { size: *unit, signed: false }), 0)
            }
            Ty::Declared(id) => match &*strip(self.types, *id) {
                Type::Pointer { target, .. } => (Ty::Declared(*target), 0),
                Type::Aggregate(aggregate) => self.contents(*id, aggregate)?,
                _ => return None,
            },
            _ => return None,
        };
        Some((target, operand.bytes(offset.into(), 8)))
    }

    /// What a string, a vector, a slice or a smart pointer holds, and where its pointer is.
    fn contents(&self, id: TypeId, aggregate: &Aggregate) -> Option<(Ty, u32)> {
        let argument = || aggregate.type_arguments.first().copied().map(Ty::Declared);
        let name = crate::name::plain(aggregate.name.as_deref()?);
        if name.strip_prefix("std::").is_some_and(|name| SMART_POINTERS.contains(&name)) {
            // A deleter with state could come before the pointer.
            let starts_with_pointer = name.ends_with("shared_ptr") || aggregate.size == Some(8);
            return if starts_with_pointer { Some((argument()?, 0)) } else { None };
        }
        match shape_of(self.types, id) {
            Shape::Str { pointer, .. } => Some((character(), pointer)),
            Shape::Deref { .. } if name == "std::span" => Some((argument()?, 0)),
            Shape::Slice { pointer, .. } => {
                let at_pointer = |member: &&TypeMember| member.bit_offset == 8 * u64::from(pointer);
                let member = aggregate.members.iter().find(at_pointer);
                match member.map(|member| strip(self.types, member.ty)).as_deref() {
                    Some(Type::Pointer { target, .. }) => Some((Ty::Declared(*target), pointer)),
                    _ => Some((argument()?, pointer)),
                }
            }
            _ => None,
        }
    }

    /// As [`Evaluator::pointee`], with the size of one element.
    pub fn elements(&self, operand: &Operand) -> Evaluated<(Ty, u64, Word)> {
        let described = || self.describe(&operand.ty);
        let (ty, address) = self.pointee(operand).ok_or_else(|| {
            let message = format!("{} is not a pointer or an array", described());
            CaptureError::new(message, "capture it as it is, or cast it: ((TYPE *)x)")
        })?;
        let size = self.size(&ty).ok_or_else(|| {
            let message = format!("the type that {} points to is not known", described());
            CaptureError::new(message, "cast the pointer, as in *(int *)p")
        })?;
        Ok((ty, size, address))
    }

    pub fn member(&self, mut operand: Operand, name: &str) -> Evaluated {
        // Rust names the members of a tuple `__0`, `__1` and so on.
        let own_name = name.parse::<u8>().map_or_else(|_| name.to_owned(), |n| format!("__{n}"));
        for _ in 0..MAX_HOPS {
            if let Ty::Declared(id) = operand.ty
                && let Some(member) = find_member(self.types, id, &own_name)
            {
                return Ok(self.select(&operand, &member));
            }
            match self.pointee(&operand) {
                Some((ty, address)) if !self.is_container(&operand.ty) => {
                    operand = Operand::in_memory(ty, address);
                }
                _ => break,
            }
        }
        Err(self.no_member(&operand.ty, name))
    }

    fn is_container(&self, ty: &Ty) -> bool {
        matches!(self.shape(ty), Shape::Str { .. } | Shape::Slice { .. })
    }

    fn no_member(&self, ty: &Ty, name: &str) -> CaptureError {
        let message = format!("{} has no member `{name}`", self.describe(ty));
        match ty {
            Ty::Declared(id) if let Type::Aggregate(aggregate) = &*strip(self.types, *id) => {
                if aggregate.size.is_none() {
                    let message = format!("the debug info only declares {}", self.describe(ty));
                    let remedy = "with clang, build with -fstandalone-debug; or read +OFFSET(p)";
                    return CaptureError::new(message, remedy);
                }
                CaptureError::missing(
                    message,
                    name,
                    "members",
                    &member_names(self.types, aggregate),
                )
            }
            _ => {
                CaptureError::new(message, format!("cast it first, as in ((struct S *)p)->{name}"))
            }
        }
    }

    fn select(&self, whole: &Operand, member: &TypeMember) -> Operand {
        let ty = Ty::Declared(member.ty);
        let size = self.size(&ty);
        let Some(width) = member.bit_size.map(u64::from) else {
            return whole.part(ty, member.bit_offset / 8, size.unwrap_or(u64::MAX));
        };
        let signed = self.scalar(&ty).as_ref().and_then(Integer::of).is_some_and(|it| it.signed);
        Operand::value(ty, bits(whole, member.bit_offset, width, signed))
    }

    pub fn element(&self, base: &Operand, index: &Operand) -> Evaluated {
        let (ty, stride, address) = self.elements(base)?;
        let offset =
            self.integer(index)?.1.map(|index| fold(BinaryOp::Mul, index, Expr::Const(stride)));
        // A small array may be spread over registers.
        if let (Some(_), Ok(Expr::Const(offset))) = (self.array(&base.ty), &offset) {
            return Ok(base.part(ty, *offset, stride));
        }
        Ok(Operand::in_memory(ty, address.and_then(|base| Ok(fold(BinaryOp::Add, base, offset?)))))
    }

    /// A pointer and a count, shown as text if the elements are bytes.
    pub fn slice(&self, base: &Operand, start: &Operand, end: &Operand) -> Evaluated {
        let (element, stride, address) = match self.pointee(base) {
            Some((ty, address)) if self.size(&ty).is_none() => (character(), 1, address),
            _ => self.elements(base)?,
        };
        let shape = match u32::try_from(stride) {
            _ if self.is_character(&element) => TEXT_RUN,
            Ok(stride) => run_of(self.shape(&element), stride),
            Err(_) => Shape::Unavailable("too large to capture".into()),
        };
        let start = self.integer(start)?.1;
        let end = self.integer(end)?.1;
        let skipped = start.clone().map(|start| fold(BinaryOp::Mul, start, Expr::Const(stride)));
        let address = address.and_then(|address| Ok(fold(BinaryOp::Add, address, skipped?)));
        // `buf[:$retval]` is empty when a read fails.
        let count = end.and_then(|end| Ok(at_least_zero(fold(BinaryOp::Sub, end, start?))));
        Ok(Operand::run(shape, address, count))
    }

    pub fn cast(&self, operand: Operand, name: &str, pointers: usize) -> Evaluated {
        let named = match Integer::named(name) {
            _ if name == "void" => Ty::Declared(TypeId::VOID),
            _ if name == "char" => character(),
            Some(integer) => integer.ty(),
            None => {
                Ty::Declared(self.types.find(name).ok_or_else(|| match self.scope.types() {
                    None => CaptureError::no_debug_info(&format!("the type `{name}` is not known")),
                    Some(_) => CaptureError::new(
                        format!("the debug info has no type `{name}`"),
                        "write it as the source does, such as (struct NAME *) or (ns::Name *)",
                    ),
                })?)
            }
        };
        let ty = (0..pointers.min(8)).fold(named, |target, _| Ty::Pointer(target.into()));
        let is_integer = self.scalar(&ty).as_ref().and_then(Integer::of).is_some();
        if is_integer && !matches!(operand.ty, Ty::Untyped) {
            return Ok(Operand::value(ty, self.integer(&operand)?.1));
        }
        if self.scalar(&ty).is_some() && !matches!(operand.ty, Ty::Untyped) {
            let message = format!("a value cannot be converted to `{name}`");
            return Err(CaptureError::new(message, "capture it as it is"));
        }
        Ok(Operand { ty, ..operand })
    }
}

fn character() -> Ty {
    Ty::Shown(Shape::Char { size: 1, signed: true })
}

fn at_least_zero(count: Expr) -> Expr {
    match fold(BinaryOp::LtSigned, count.clone(), Expr::Const(0)) {
        Expr::Const(0) => count,
        negative => Expr::select(negative, Expr::Const(0), count),
    }
}

/// Reads only the bytes that hold the field, since a packed struct may end with them.
fn bits(whole: &Operand, offset: u64, width: u64, signed: bool) -> Word {
    let first = offset / 8;
    let shift = offset % 8;
    if width == 0 || shift + width > 64 {
        return Err("a bitfield too wide to read".into());
    }
    let word = match (shift + width).div_ceil(8) {
        size @ (1 | 2 | 4 | 8) => whole.bytes(first, size as u8)?,
        size => (0..size).try_fold(Expr::Const(0), |word, index| {
            let byte = Integer { size: 1, signed: false }.extend(whole.bytes(first + index, 1)?);
            Word::Ok(fold(BinaryOp::Add, fold(BinaryOp::Shl, byte, Expr::Const(8 * index)), word))
        })?,
    };
    Ok(bit_field(word, shift, width, signed))
}

/// The members that can be named, with those of base classes and anonymous members.
fn member_names(types: &dyn TypeSource, aggregate: &Aggregate) -> Vec<Box<str>> {
    const MOST: usize = 1024;
    let mut pending: Vec<TypeMember> = aggregate.members.iter().rev().cloned().collect();
    let mut names = Vec::new();
    for _ in 0..MOST {
        let Some(member) = pending.pop() else { break };
        match (member.name, &*strip(types, member.ty)) {
            (Some(name), _) => names.push(name),
            (None, Type::Aggregate(inner)) => pending.extend(inner.members.iter().rev().cloned()),
            (None, _) => {}
        }
    }
    names
}
