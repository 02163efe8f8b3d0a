//! Types, converted one entry at a time.

mod aggregate;
mod array;
mod number;
mod passing;

use std::sync::Arc;

use callscope_model::{Encoding, FileAddress, Type, TypeId, TypeSource, UnaryOp, interpret};
use gimli::constants as c;
use gimli::{DwAte, DwTag};

use crate::die::{Die, Lineage};
use crate::dwarf::Dwarf;
use crate::index::is_aggregate;
use crate::producer::Language;
use crate::units::DieId;

/// No real chain of typedefs and qualifiers is this long; a cycle is.
const MAX_ALIASES: usize = 32;

impl TypeSource for Dwarf {
    fn architecture(&self) -> callscope_model::Architecture {
        self.elf.architecture()
    }

    fn get(&self, id: TypeId) -> Arc<Type> {
        let declared = self.peek(id);
        let definition = match &*declared {
            Type::Aggregate(aggregate) if aggregate.size.is_none() => {
                aggregate.name.as_deref().and_then(|name| self.definition(name, id.into()))
            }
            _ => None,
        };
        definition.map_or(declared, |definition| self.peek(definition.into()))
    }

    fn peek(&self, id: TypeId) -> Arc<Type> {
        if let Some(readable) = number::behind_opaque(id) {
            return Arc::new(number::opaque(Type::clone(&self.peek(readable))));
        }
        self.types.types.get(id, || {
            let die = self.units.die(id.into()).map(signed_type);
            Arc::new(match die.and_then(|die| convert(&die)) {
                Some(converted) => converted,
                None if id == TypeId::VOID => Type::Void,
                None => Type::Unknown { name: "?".into(), size: None },
            })
        })
    }

    fn find(&self, name: &str) -> Option<TypeId> {
        self.find_type(name, None)
    }
}

impl Dwarf {
    /// As [`TypeSource::find`], but the unit with the code at `address` is asked first.
    pub fn find_near(&self, name: &str, address: FileAddress) -> Option<TypeId> {
        self.find_type(name, self.units.containing(address).map(|unit| unit.index))
    }

    fn find_type(&self, name: &str, near: Option<u32>) -> Option<TypeId> {
        let (tags, name): (&[DwTag], _) = match name.split_once(' ') {
            Some(("struct" | "class", rest)) => {
                (&[c::DW_TAG_structure_type, c::DW_TAG_class_type], rest)
            }
            Some(("union", rest)) => (&[c::DW_TAG_union_type], rest),
            Some(("enum", rest)) => (&[c::DW_TAG_enumeration_type], rest),
            _ if name == "void" => return Some(TypeId::VOID),
            _ => (&[], name),
        };
        let accept = |entry: &Lineage| match entry.own().tag() {
            tag if tags.is_empty() => tag != c::DW_TAG_variable,
            tag => tags.contains(&tag),
        };
        self.units.find_named(name.trim(), near, accept).map(TypeId::from)
    }

    fn definition(&self, name: &str, declaration: DieId) -> Option<DieId> {
        // Each unit has an anonymous namespace of its own.
        if name.contains("(anonymous namespace)") {
            return None;
        }
        let is_defined = |entry: &Lineage| {
            entry.own().has(c::DW_AT_byte_size) && is_aggregate(entry.own().tag())
        };
        let search = || self.units.find_named(name, Some(declaration.unit), is_defined);
        self.types.definitions.get(name.into(), search)
    }
}

/// The real entry, if this one only points to a type unit.
fn signed_type(die: Die) -> Die {
    die.follow(c::DW_AT_signature).unwrap_or(die)
}

fn qualifier(tag: DwTag) -> Option<&'static str> {
    match tag {
        c::DW_TAG_const_type => Some("const"),
        c::DW_TAG_volatile_type => Some("volatile"),
        c::DW_TAG_restrict_type => Some("restrict"),
        c::DW_TAG_atomic_type => Some("_Atomic"),
        _ => None,
    }
}

/// A type, and then what each typedef or qualifier stands for.
pub(crate) fn aliases<'a>(die: Die<'a>) -> impl Iterator<Item = Die<'a>> {
    let next = |die: &Die<'a>| {
        let is_alias = die.tag() == c::DW_TAG_typedef || qualifier(die.tag()).is_some();
        if is_alias { die.follow(c::DW_AT_type).map(signed_type) } else { None }
    };
    std::iter::successors(Some(signed_type(die)), next).take(MAX_ALIASES)
}

/// The type of an entry, without typedefs and qualifiers.
fn stripped_type<'a>(die: &Die<'a>) -> Option<Die<'a>> {
    aliases(die.follow(c::DW_AT_type)?).last()
}

fn type_name(die: &Die) -> Option<Box<str>> {
    die.clone().lineage().qualified_name().map(String::into_boxed_str)
}

fn convert(die: &Die) -> Option<Type> {
    let target = die.type_id();
    let size = die.number(c::DW_AT_byte_size);
    let plain_name = || die.text(c::DW_AT_name).map(String::into_boxed_str);
    let unknown = |size| Type::Unknown { name: plain_name().unwrap_or_else(|| "?".into()), size };
    if let Some(qualifier) = qualifier(die.tag()) {
        return Some(Type::Qualified { qualifier: qualifier.into(), target });
    }
    Some(match die.tag() {
        c::DW_TAG_base_type => match number::full_encoding(die, size?) {
            Some(encoding) => Type::Base { name: plain_name()?, size: size?, encoding },
            None => unknown(size),
        },
        c::DW_TAG_pointer_type => Type::Pointer { name: plain_name(), target },
        c::DW_TAG_reference_type | c::DW_TAG_rvalue_reference_type => Type::Reference(target),
        c::DW_TAG_typedef | c::DW_TAG_template_alias => {
            Type::Typedef { name: type_name(die)?, target }
        }
        c::DW_TAG_enumeration_type => match enumeration(die)? {
            Type::Enum { name, size, signed, .. } if number::is_big_endian(die) => {
                let name = name.unwrap_or_else(|| "enum".into());
                Type::Base { name, size, encoding: Encoding::BigEndianInteger { signed } }
            }
            ordinary => ordinary,
        },
        c::DW_TAG_array_type => array::convert(die).unwrap_or_else(|| unknown(None)),
        // A Go function value is a pointer to a closure.
        c::DW_TAG_subroutine_type if die.unit.language == Language::Go => {
            Type::Pointer { name: plain_name(), target: TypeId::VOID }
        }
        c::DW_TAG_subroutine_type => function(die),
        c::DW_TAG_ptr_to_member_type => match stripped_type(die)?.tag() {
            c::DW_TAG_subroutine_type => {
                Type::Unknown { name: "pointer to member function".into(), size: Some(16) }
            }
            _ => {
                Type::Base { name: "pointer to member".into(), size: 8, encoding: Encoding::Signed }
            }
        },
        c::DW_TAG_unspecified_type => match plain_name() {
            Some(name) if name.contains("nullptr") => {
                Type::Pointer { name: Some(name), target: TypeId::VOID }
            }
            Some(name) if &*name == "void" => Type::Void,
            _ => unknown(size),
        },
        tag if is_aggregate(tag) => Type::Aggregate(aggregate::convert(die)),
        _ => unknown(size),
    })
}

pub(crate) fn encoding(die: &Die) -> Option<Encoding> {
    Some(match DwAte(die.number(c::DW_AT_encoding)?.try_into().ok()?) {
        c::DW_ATE_signed => Encoding::Signed,
        c::DW_ATE_unsigned | c::DW_ATE_address => Encoding::Unsigned,
        c::DW_ATE_signed_char => Encoding::SignedChar,
        c::DW_ATE_unsigned_char => Encoding::UnsignedChar,
        c::DW_ATE_UTF => Encoding::Unicode,
        c::DW_ATE_boolean => Encoding::Bool,
        c::DW_ATE_float => Encoding::Float,
        c::DW_ATE_complex_float => Encoding::Complex,
        _ => return None,
    })
}

fn enumeration(die: &Die) -> Option<Type> {
    let underlying = stripped_type(die);
    let size_of = |die: &Die| die.number(c::DW_AT_byte_size);
    let size = size_of(die).or_else(|| size_of(underlying.as_ref()?))?;
    let enumerators = die.children().filter(|child| child.tag() == c::DW_TAG_enumerator);
    let values: Vec<(i128, String)> = enumerators
        .filter_map(|child| {
            Some((child.constant(c::DW_AT_const_value)?, child.text(c::DW_AT_name)?))
        })
        .collect();
    let signed = match underlying.as_ref().and_then(encoding).or_else(|| encoding(die)) {
        Some(encoding) => matches!(encoding, Encoding::Signed | Encoding::SignedChar),
        None => values.iter().any(|(value, _)| *value < 0),
    };
    let bytes = size.min(8) as u8;
    let extend = if signed { UnaryOp::SignExtend(bytes) } else { UnaryOp::ZeroExtend(bytes) };
    let values =
        values.into_iter().map(|(v, name)| (interpret::unary(extend, v as u64), name.into()));
    Some(Type::Enum { name: type_name(die), size, signed, values: values.collect() })
}

fn function(die: &Die) -> Type {
    let parameters = die.children().filter(|child| child.tag() == c::DW_TAG_formal_parameter);
    Type::Function {
        result: die.type_id(),
        parameters: parameters.map(|parameter| parameter.type_id()).collect(),
        variadic: die.children().any(|child| child.tag() == c::DW_TAG_unspecified_parameters),
    }
}
