//! Source-level types, from DWARF or BTF. They are looked up on demand, one at a time.

use std::sync::Arc;

/// Has meaning only to the [`TypeSource`] that gave it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TypeId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Signed,
    Unsigned,
    SignedChar,
    UnsignedChar,
    /// `char16_t`, `char32_t`, Rust's `char`.
    Unicode,
    Bool,
    Float,
    Complex,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TypeMember {
    /// `None` for an anonymous struct or union, and for a base class.
    pub name: Option<Box<str>>,
    pub ty: TypeId,
    pub bit_offset: u64,
    pub bit_size: Option<u32>,
    pub is_base: bool,
}

/// The cases of a Rust enum.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VariantPart {
    /// `None` if there is only one case.
    pub tag: Option<TypeMember>,
    /// Each case with its tag value, or `None` for the one that takes every other.
    pub cases: Vec<(Option<u128>, TypeMember)>,
}

/// A struct, class or union.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Aggregate {
    /// Qualified, with any template arguments.
    pub name: Option<Box<str>>,
    pub is_union: bool,
    /// `None` if the type is declared but not defined anywhere.
    pub size: Option<u64>,
    /// Set if it was given explicitly.
    pub alignment: Option<u64>,
    pub members: Vec<TypeMember>,
    pub variants: Option<VariantPart>,
    /// Template or generic type arguments, in order.
    pub type_arguments: Vec<TypeId>,
    /// C++: this class's own declarations make it pass by hidden reference. `None` if the compiler
    /// did not say and they do not: members and bases then decide.
    pub by_reference: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Type {
    Void,
    Base {
        name: Box<str>,
        size: u64,
        encoding: Encoding,
    },
    /// Rust and Go name their pointer types.
    Pointer {
        name: Option<Box<str>>,
        target: TypeId,
    },
    /// A C++ reference.
    Reference(TypeId),
    Typedef {
        name: Box<str>,
        target: TypeId,
    },
    /// `const`, `volatile`, `restrict`, `_Atomic`, or a BTF type tag such as `user`.
    Qualified {
        qualifier: Box<str>,
        target: TypeId,
    },
    /// Values are extended to 64 bits by their sign.
    Enum {
        name: Option<Box<str>>,
        size: u64,
        signed: bool,
        values: crate::Names,
    },
    Aggregate(Aggregate),
    /// One count for each dimension, outermost first. `vector` marks a SIMD type.
    Array {
        element: TypeId,
        counts: Vec<Option<u64>>,
        vector: bool,
    },
    Function {
        result: TypeId,
        parameters: Vec<TypeId>,
        variadic: bool,
    },
    /// Damaged, or of a kind not modelled. The size is given if it is known.
    Unknown {
        name: Box<str>,
        size: Option<u64>,
    },
}

/// The types of one object.
pub trait TypeSource {
    /// A declared-only aggregate comes back as its definition, if the object has one.
    fn get(&self, id: TypeId) -> Arc<Type>;

    /// As `get`, but a declared-only aggregate stays so. Seeking a definition can mean reading all
    /// of the debug info, which naming a type or printing a pointer to it does not need.
    fn peek(&self, id: TypeId) -> Arc<Type> {
        self.get(id)
    }

    /// Finds a type as a user would write it in a cast: `struct dentry`, `size_t`, `ns::Parser`.
    fn find(&self, name: &str) -> Option<TypeId>;
}

impl TypeId {
    /// Every source gives [`Type::Void`] for this id.
    pub const VOID: TypeId = TypeId(u64::MAX);
}
