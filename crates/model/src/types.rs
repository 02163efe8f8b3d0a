//! Source-level types, from DWARF or BTF. They are looked up on demand, one at a time.

use std::sync::Arc;

/// Has meaning only to the [`TypeSource`] that gave it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TypeId(pub u64);

/// What the bits of a base type mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// A signed integer.
    Signed,
    /// An unsigned integer.
    Unsigned,
    /// A character whose code has a sign.
    SignedChar,
    /// A character whose code has none.
    UnsignedChar,
    /// `char16_t`, `char32_t`, Rust's `char`.
    Unicode,
    /// A truth value.
    Bool,
    /// A floating-point number.
    Float,
    /// A real and an imaginary part.
    Complex,
    /// The same, of integers.
    ComplexInteger,
    /// C's `_BitInt`: an integer in the low bits of its bytes.
    BitPrecise {
        /// How many bits hold the value.
        bits: u8,
        /// Whether it has a sign.
        signed: bool,
    },
    /// An integer whose most significant byte comes first.
    BigEndianInteger {
        /// Whether it has a sign.
        signed: bool,
    },
    /// A floating-point number whose most significant byte comes first.
    BigEndianFloat,
    /// It is passed as an integer is, but the debug info does not say enough to read it.
    Opaque,
}

/// A member of an [`Aggregate`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TypeMember {
    /// `None` for an anonymous struct or union, and for a base class.
    pub name: Option<Box<str>>,
    /// Its type.
    pub ty: TypeId,
    /// Where it starts.
    pub bit_offset: u64,
    /// Set for a bitfield.
    pub bit_size: Option<u32>,
    /// It is a base class.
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
    /// Its members overlap.
    pub is_union: bool,
    /// `None` if the type is declared but not defined anywhere.
    pub size: Option<u64>,
    /// Set if it was given explicitly.
    pub alignment: Option<u64>,
    /// In the order of their declarations.
    pub members: Vec<TypeMember>,
    /// Set for a Rust enum.
    pub variants: Option<VariantPart>,
    /// Template or generic type arguments, in order.
    pub type_arguments: Vec<TypeId>,
    /// C++: this class's own declarations make it pass by hidden reference. `None` if the compiler
    /// did not say and they do not: members and bases then decide.
    pub by_reference: Option<bool>,
    /// C++: it has a constructor or a destructor that may or may not make it pass by hidden
    /// reference. The debug info leaves out default arguments and constraints, which decide that.
    pub may_pass_by_reference: bool,
}

/// One type. Those that it is made of are given by their ids.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Type {
    /// No value.
    Void,
    /// A number, a character or a truth value.
    Base {
        /// As the source spells it.
        name: Box<str>,
        /// Its width in bytes.
        size: u64,
        /// What its bits mean.
        encoding: Encoding,
    },
    /// Rust and Go name their pointer types.
    Pointer {
        /// As the source spells it.
        name: Option<Box<str>>,
        /// What it points to.
        target: TypeId,
    },
    /// A C++ reference.
    Reference(TypeId),
    /// Another name for a type.
    Typedef {
        /// The new name.
        name: Box<str>,
        /// The type.
        target: TypeId,
    },
    /// `const`, `volatile`, `restrict`, `_Atomic`, or a BTF type tag such as `user`.
    Qualified {
        /// The word.
        qualifier: Box<str>,
        /// The type that it qualifies.
        target: TypeId,
    },
    /// Values are extended to 64 bits by their sign.
    Enum {
        /// `None` if it is anonymous.
        name: Option<Box<str>>,
        /// Its width in bytes.
        size: u64,
        /// Whether it has a sign.
        signed: bool,
        /// The enumerators.
        values: crate::Names,
    },
    /// A struct, class or union.
    Aggregate(Aggregate),
    /// One count for each dimension, outermost first. `vector` marks a SIMD type.
    Array {
        /// The type of the innermost elements.
        element: TypeId,
        /// `None` where a count is not known.
        counts: Vec<Option<u64>>,
        /// It is passed in a vector register.
        vector: bool,
    },
    /// What a function pointer points to.
    Function {
        /// [`TypeId::VOID`] if it has none.
        result: TypeId,
        /// In order.
        parameters: Vec<TypeId>,
        /// It takes more arguments after those.
        variadic: bool,
    },
    /// Damaged, or of a kind not modelled. The size is given if it is known.
    Unknown {
        /// What to call it in a message.
        name: Box<str>,
        /// Its width in bytes.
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

    /// The processor that the types are for. It decides what a `long double` is.
    fn architecture(&self) -> crate::Architecture {
        crate::Architecture::HOST
    }
}

impl TypeId {
    /// Every source gives [`Type::Void`] for this id.
    pub const VOID: TypeId = TypeId(u64::MAX);
}
