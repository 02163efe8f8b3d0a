//! Shapes from types. Each language's library types are known by their names and members.

pub(crate) mod cpp;
pub(crate) mod go;
mod rust;

use std::sync::Arc;

use callscope_model::{
    Aggregate, Arm, Encoding, FloatFormat, Member, Shape, Type, TypeId, TypeMember, TypeSource,
};

use crate::types::{MAX_DEPTH, find_nested, is_named, peek, size_of, strip};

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
            Type::Base { name, size, encoding } => base(name, *size, *encoding),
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
            pointee if is_character(pointee) && !self.in_union => Shape::CString,
            _ => Shape::Pointer,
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
        match size.filter(|_| follows).and_then(|size| Some((size, self.behind(target)?))) {
            Some((size, target)) => Shape::Deref { size: size as u32, target },
            None => Shape::Pointer,
        }
    }

    /// The shape of something behind a pointer, if the pointer is to be followed.
    fn behind(&mut self, ty: TypeId) -> Option<Arc<Shape>> {
        if self.in_union || self.hops == MAX_HOPS {
            return None;
        }
        self.hops += 1;
        let shape = self.shape(ty);
        self.hops -= 1;
        (!matches!(shape, Shape::Unavailable(_))).then(|| shape.into())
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
        if self.in_union { at(pointer, Shape::Pointer) } else { Shape::Str { pointer, length } }
    }

    fn array(&mut self, element: TypeId, counts: &[Option<u64>], vector: bool) -> Shape {
        let narrow = |number: u64| u32::try_from(number).ok();
        let mut stride = size_of(self.types, element).and_then(narrow);
        let mut is_text = !vector && is_character(&strip(self.types, element));
        let mut shape = self.shape(element);
        for count in counts.iter().rev().take(MAX_DEPTH) {
            // A flexible array member has no elements within its struct.
            let (Some(size), Some(count)) = (stride, narrow(count.unwrap_or(0))) else {
                return unavailable("too large to capture");
            };
            shape = if is_text && count != 0 {
                Shape::CharArray { size: count }
            } else {
                Shape::Array { count: Some(count), stride: size, element: shape.into() }
            };
            (stride, is_text) = (size.checked_mul(count), false);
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
        Some(Member {
            name,
            bit_offset: member.bit_offset.try_into().ok()?,
            bit_size: member.bit_size.map(|size| size.min(128) as u8),
            shape: self.shape(member.ty),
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

fn base(name: &str, size: u64, encoding: Encoding) -> Shape {
    let integer = |signed| Shape::Int { size: size as u8, signed };
    match (encoding, size) {
        (_, 0) => Shape::Tuple([].into()),
        (Encoding::Float, _) => float(name, size),
        (Encoding::Complex, ..=32) => {
            let part = |name: &str, index| (name.into(), index * size as u32 / 2);
            let parts = [part("re", 0), part("im", 1)];
            let member =
                |(part, offset)| Member { name: part, ..field(offset, float(name, size / 2)) };
            Shape::Struct(parts.map(member).into())
        }
        // The debug info does not say how many of the bits are in use.
        _ if name.contains("_BitInt") || size > 16 => unavailable("an integer of unknown width"),
        (Encoding::Bool, _) => Shape::Bool { size: size as u8 },
        (Encoding::Unicode, _) => Shape::Char { size: size as u8, signed: false },
        _ if name == "char" || name == "wchar_t" => Shape::Char {
            size: size as u8,
            signed: matches!(encoding, Encoding::Signed | Encoding::SignedChar),
        },
        (Encoding::Signed | Encoding::SignedChar, _) => integer(true),
        _ => integer(false),
    }
}

fn float(name: &str, size: u64) -> Shape {
    float_format(name, size).map_or_else(|| unavailable("an unknown float format"), Shape::Float)
}

/// Formats of one size differ only in their names.
pub(crate) fn float_format(name: &str, size: u64) -> Option<FloatFormat> {
    Some(match size {
        2 if name.contains("bf16") => FloatFormat::Brain,
        2 => FloatFormat::Half,
        4 => FloatFormat::Single,
        8 => FloatFormat::Double,
        16 if name.contains("128") => FloatFormat::Quad,
        16 => FloatFormat::X87,
        _ => return None,
    })
}

/// `signed char` and `unsigned char` are bytes, and need not end in a NUL.
fn is_character(ty: &Type) -> bool {
    matches!(ty, Type::Base { name, size: 1, .. } if matches!(&**name, "char" | "char8_t"))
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
