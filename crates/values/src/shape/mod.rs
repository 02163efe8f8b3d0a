//! Shapes from types. Each language's library types are known by their names and members.

pub(crate) mod cpp;
pub(crate) mod go;
mod number;
mod rust;

use std::sync::Arc;

use callscope_arch::Registers;
use callscope_model::{Aggregate, Arm, Member, Shape, Type, TypeId, TypeMember, TypeSource};

pub(crate) use self::number::float_format;
use crate::types::{MAX_DEPTH, find_nested, is_named, peek, size_of, strip, wide_character_size};

/// The most members and elements that one shape describes. It bounds the size of recordings.
const MAX_PARTS: usize = 512;
/// The most pointers followed one after another, not counting one to text.
const MAX_HOPS: u32 = 2;
/// A reference to anything larger shows as an address.
const MAX_REFERENT: u64 = 128;

/// How a value of type `ty` is shown.
pub fn shape_of(types: &dyn TypeSource, ty: TypeId) -> Shape {
    Shaper { types, parts: 0, depth: 0, hops: 0, in_union: false }.shape(ty)
}

struct Shaper<'a> {
    types: &'a dyn TypeSource,
    parts: usize,
    depth: usize,
    /// How many pointers lead to the part being described.
    hops: u32,
    /// Which member of a union is in use is not known, so its pointers are not followed.
    in_union: bool,
}

impl Shaper<'_> {
    fn shape(&mut self, ty: TypeId) -> Shape {
        self.parts += 1;
        if self.parts > MAX_PARTS || self.depth > MAX_DEPTH / 2 {
            return unavailable("too complex to show");
        }
        self.depth += 1;
        let shape = match &*strip(self.types, ty) {
            Type::Base { name, size, encoding } => {
                let long_double = Registers::of(self.types.architecture()).long_double;
                number::shape(name, *size, *encoding, long_double)
            }
            Type::Enum { size: size @ 1..=8, signed, values, .. } => {
                Shape::Enum { size: *size as u8, signed: *signed, names: values.clone() }
            }
            Type::Pointer { name, target } => self.pointer(name.as_deref(), *target),
            Type::Reference(target) => self.reference(*target),
            Type::Array { element, counts, vector } => self.array(*element, counts, *vector),
            Type::Aggregate(aggregate) => self.aggregate(aggregate),
            // A virtual one holds an offset instead, which shows as a small address.
            Type::Unknown { name, .. } if name.contains("member function") => {
                Shape::FunctionPointer
            }
            Type::Enum { size: 0, .. } => Shape::Tuple([].into()),
            _ => unavailable("a type that cannot be shown"),
        };
        self.depth -= 1;
        shape
    }

    fn pointer(&mut self, name: Option<&str>, target: TypeId) -> Shape {
        match &*peek(self.types, target) {
            _ if name.is_some_and(go::is_function) && !self.in_union => go::closure(),
            _ if name.is_some_and(rust::is_reference) => self.reference(target),
            _ if name.is_some_and(|name| name.starts_with('*')) => Shape::Pointer,
            Type::Function { .. } => Shape::FunctionPointer,
            _ if self.in_union => Shape::Pointer,
            pointee if is_character(pointee) => Shape::CString,
            _ => match wide_character_size(self.types, target) {
                Some(unit) => text_in(unit, Shape::CString),
                None => Shape::Pointer,
            },
        }
    }

    /// A reference stands for what it refers to.
    fn reference(&mut self, target: TypeId) -> Shape {
        match &*peek(self.types, target) {
            Type::Function { .. } => return Shape::FunctionPointer,
            Type::Aggregate(class) if class.size.is_none() && !cpp::is_string(class) => {
                return Shape::Pointer;
            }
            _ => {}
        }
        // References among the members of a referent would lead through much of the heap.
        let follows = self.hops == 0 || self.depth <= self.hops as usize + 1;
        let size = size_of(self.types, target).filter(|size| (1..=MAX_REFERENT).contains(size));
        if follows
            && let Some(size) = size
            && let Some(target) = self.behind(target)
        {
            return Shape::Deref { size: size as u32, target };
        }
        Shape::Pointer
    }

    /// The shape of something behind a pointer, if the pointer is to be followed.
    fn behind(&mut self, ty: TypeId) -> Option<Arc<Shape>> {
        if self.in_union || self.hops == MAX_HOPS {
            return None;
        }
        self.hops += 1;
        let shape = self.shape(ty);
        self.hops -= 1;
        if matches!(shape, Shape::Unavailable(_)) { None } else { Some(shape.into()) }
    }

    /// Elements behind a pointer. Where they are not to be read, only the pointer is shown.
    fn slice(&mut self, element: TypeId, pointer: u32, length: u32, length_is_end: bool) -> Shape {
        let stride = size_of(self.types, element).and_then(|size| u32::try_from(size).ok());
        match stride.and_then(|stride| Some((stride, self.behind(element)?))) {
            Some((stride, element)) => {
                Shape::Slice { pointer, length, length_is_end, stride, element }
            }
            None => at(pointer, Shape::Pointer),
        }
    }

    fn text(&self, pointer: u32, length: u32) -> Shape {
        self.text_of(1, pointer, length)
    }

    /// Text whose length counts code units of `unit` bytes.
    fn text_of(&self, unit: u8, pointer: u32, length: u32) -> Shape {
        if self.in_union {
            return at(pointer, Shape::Pointer);
        }
        text_in(unit, Shape::Str { pointer, length })
    }

    fn array(&mut self, element: TypeId, counts: &[Option<u64>], vector: bool) -> Shape {
        let narrow = |number: u64| u32::try_from(number).ok();
        let mut stride = size_of(self.types, element).and_then(narrow);
        let mut text_unit = match &*strip(self.types, element) {
            _ if vector => None,
            stripped if is_character(stripped) => Some(1),
            _ => wide_character_size(self.types, element),
        };
        let mut shape = self.shape(element);
        for count in counts.iter().rev().take(MAX_DEPTH) {
            let Some(count) = *count else { return unavailable("its length is not a constant") };
            let (Some(size), Some(count)) = (stride, narrow(count)) else {
                return unavailable("too large to capture");
            };
            // Only the innermost dimension is text.
            shape = match text_unit.take() {
                Some(unit) if count != 0 => {
                    text_in(unit, Shape::CharArray { size: count.saturating_mul(unit.into()) })
                }
                _ => Shape::Array { count: Some(count), stride: size, element: shape.into() },
            };
            stride = size.checked_mul(count);
        }
        shape
    }

    fn aggregate(&mut self, aggregate: &Aggregate) -> Shape {
        let known = cpp::library_type(self, aggregate)
            .or_else(|| rust::special_type(self, aggregate))
            .or_else(|| go::built_in_type(self, aggregate));
        match known {
            Some(shape) => shape,
            None if aggregate.size.is_none() => unavailable("the debug info lacks this type"),
            // GCC leaves out the members of a transparent union, such as `connect`'s address.
            None if aggregate.is_union
                && aggregate.members.is_empty()
                && aggregate.size == Some(8) =>
            {
                Shape::Pointer
            }
            None => Shape::Struct(self.members(aggregate).into()),
        }
    }

    /// The members, with those of base classes and anonymous members among them.
    fn members(&mut self, aggregate: &Aggregate) -> Vec<Member> {
        let in_union = self.in_union;
        self.in_union |= aggregate.is_union;
        let mut members: Vec<Member> = Vec::new();
        for member in aggregate.members.iter().take(MAX_PARTS) {
            if member.name.as_deref().is_some_and(|name| name.starts_with("_vptr")) {
                continue;
            }
            let Some(shown) = self.member(member) else { continue };
            match &shown.shape {
                _ if member.name.is_some() => members.push(shown),
                Shape::Struct(inner) => {
                    for Member { name, bit_offset, bit_size, shape } in inner.iter().cloned() {
                        let is_hidden = members.iter().any(|earlier| earlier.name == name)
                            || aggregate.members.iter().any(|own| is_named(own, &[&name]));
                        members.push(Member {
                            name: if is_hidden {
                                format!("{}::{name}", shown.name).into()
                            } else {
                                name
                            },
                            bit_offset: shown.bit_offset.saturating_add(bit_offset),
                            bit_size,
                            shape,
                        });
                    }
                }
                _ if member.is_base => members.push(shown),
                // An unnamed bitfield is padding.
                _ => {}
            }
        }
        self.in_union = in_union;
        members
    }

    fn member(&mut self, member: &TypeMember) -> Option<Member> {
        let name = match (&member.name, &*strip(self.types, member.ty)) {
            (Some(name), _) | (_, Type::Aggregate(Aggregate { name: Some(name), .. })) => {
                Arc::from(&**name)
            }
            _ => Arc::default(),
        };
        // A flexible array member has no elements within its struct.
        let is_flexible = matches!(
            &*strip(self.types, member.ty),
            Type::Array { counts, .. } if counts.first() == Some(&None)
        );
        Some(Member {
            name,
            bit_offset: member.bit_offset.try_into().ok()?,
            bit_size: member.bit_size.map(|size| size.min(128) as u8),
            shape: if is_flexible { Shape::Tuple([].into()) } else { self.shape(member.ty) },
        })
    }

    /// The offset and type of the least deeply nested member with one of these names.
    fn nested(&self, aggregate: &Aggregate, names: &[&str]) -> Option<(u32, TypeId)> {
        let member = find_nested(self.types, aggregate, |member| is_named(member, names))?;
        Some((byte_offset(&member)?, member.ty))
    }

    /// Shows an aggregate as just one of its members.
    fn only(&mut self, aggregate: &Aggregate, names: &[&str]) -> Option<Shape> {
        let (offset, ty) = self.nested(aggregate, names)?;
        Some(at(offset, self.shape(ty)))
    }

    fn pointee(&self, pointer: TypeId) -> Option<TypeId> {
        match *strip(self.types, pointer) {
            Type::Pointer { target, .. } => Some(target),
            _ => None,
        }
    }
}

/// `signed char` and `unsigned char` are bytes, and need not end in a NUL.
fn is_character(ty: &Type) -> bool {
    matches!(ty, Type::Base { name, size: 1, .. } if matches!(&**name, "char" | "char8_t"))
}

/// A shape of text, for code units of `unit` bytes.
pub(crate) fn text_in(unit: u8, text: Shape) -> Shape {
    if unit == 1 { text } else { Shape::Wide { unit, text: text.into() } }
}

fn byte_offset(member: &TypeMember) -> Option<u32> {
    u32::try_from(member.bit_offset).ok().map(|bits| bits / 8)
}

/// An unnamed member at a byte offset.
pub(crate) fn field(offset: u32, shape: Shape) -> Member {
    Member { name: Arc::default(), bit_offset: offset.saturating_mul(8), bit_size: None, shape }
}

pub(crate) fn at(offset: u32, shape: Shape) -> Shape {
    if offset == 0 { shape } else { Shape::At { offset, shape: shape.into() } }
}

fn unavailable(why: &str) -> Shape {
    Shape::Unavailable(why.into())
}

/// An arm that shows as its payload alone, or as null.
pub(crate) fn bare(tag: Option<u32>, payload: Option<Shape>) -> Arm {
    Arm { tag: tag.map(u128::from), name: Arc::default(), payload }
}
