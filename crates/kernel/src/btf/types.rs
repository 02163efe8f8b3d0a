//! BTF types in the terms that every type source shares.

use std::sync::{Arc, PoisonError};

use callscope_model::{Aggregate, Encoding, Names, Type, TypeId, TypeMember, TypeSource};

use super::{Btf, Entry, Kind, type_id};

const INT_SIGNED: u32 = 1 << 24;
const INT_BOOL: u32 = 4 << 24;
/// More than any real array has, and a bound on damaged data that refers to itself.
const MAX_DIMENSIONS: usize = 16;

impl TypeSource for Btf {
    fn get(&self, id: TypeId) -> Arc<Type> {
        let mut decoded = self.decoded.lock().unwrap_or_else(PoisonError::into_inner);
        let decode = || match u32::try_from(id.0).ok().and_then(|id| self.entry(id)) {
            Some(entry) => self.decode(&entry),
            None if id == TypeId::VOID => Type::Void,
            None => Type::Unknown { name: "?".into(), size: None },
        };
        decoded.entry(id).or_insert_with(|| Arc::new(decode())).clone()
    }

    fn find(&self, name: &str) -> Option<TypeId> {
        let (kinds, name): (&[Kind], _) = match name.split_once(' ') {
            Some(("struct", tag)) => (&[Kind::Struct], tag),
            Some(("union", tag)) => (&[Kind::Union], tag),
            Some(("enum", tag)) => (&[Kind::Enum, Kind::Enum64], tag),
            _ => (&[Kind::Typedef, Kind::Int, Kind::Float], name),
        };
        kinds.iter().find_map(|kind| self.search(*kind, name.trim())).map(type_id)
    }
}

impl Btf {
    fn decode(&self, entry: &Entry<'_>) -> Type {
        let name = self.string(entry.name);
        let size = u64::from(entry.size_or_type);
        let target = type_id(entry.size_or_type);
        let qualified = |qualifier: &str| Type::Qualified { qualifier: qualifier.into(), target };
        match entry.kind {
            Kind::Int => Type::Base { name: name.into(), size, encoding: encoding(entry, name) },
            Kind::Float => Type::Base { name: name.into(), size, encoding: Encoding::Float },
            Kind::Pointer => Type::Pointer { name: None, target },
            Kind::Array => self.array(entry),
            Kind::Struct | Kind::Union => Type::Aggregate(self.aggregate(entry)),
            Kind::Forward => Type::Aggregate(Aggregate {
                name: Some(name.into()),
                is_union: entry.flag,
                ..self.definition(name, entry.flag).unwrap_or_default()
            }),
            Kind::Enum | Kind::Enum64 => Type::Enum {
                name: non_empty(name),
                size,
                signed: is_signed_enum(entry),
                values: self.enumerators(entry),
            },
            Kind::Typedef => Type::Typedef { name: name.into(), target },
            Kind::Const => qualified("const"),
            Kind::Volatile => qualified("volatile"),
            Kind::Restrict => qualified("restrict"),
            Kind::TypeTag => qualified(name),
            Kind::Prototype => Type::Function {
                result: target,
                parameters: entry
                    .items()
                    .map(|[_, ty]| type_id(ty))
                    .filter(|ty| *ty != TypeId::VOID)
                    .collect(),
                variadic: entry.items().any(|[_, ty]| ty == 0),
            },
            Kind::Function | Kind::Variable | Kind::Section | Kind::DeclarationTag => {
                Type::Unknown { name: name.into(), size: None }
            }
        }
    }

    fn definition(&self, name: &str, is_union: bool) -> Option<Aggregate> {
        let wanted = if is_union { Kind::Union } else { Kind::Struct };
        Some(self.aggregate(&self.entry(self.search(wanted, name)?)?))
    }

    /// BTF nests one array for each dimension.
    fn array(&self, outermost: &Entry<'_>) -> Type {
        let inner = |[element, _, _]: &[u32; 3]| {
            self.entry(*element).filter(|entry| entry.kind == Kind::Array)?.items().next()
        };
        let levels: Vec<[u32; 3]> =
            std::iter::successors(outermost.items().next(), inner).take(MAX_DIMENSIONS).collect();
        Type::Array {
            element: type_id(levels.last().map_or(0, |[element, _, _]| *element)),
            counts: levels.iter().map(|[_, _, n]| (*n != 0).then_some(u64::from(*n))).collect(),
            vector: false,
        }
    }

    fn aggregate(&self, entry: &Entry<'_>) -> Aggregate {
        let member = |[name, ty, place]: [u32; 3]| {
            let (offset, bits) =
                if entry.flag { (place & 0xff_ffff, place >> 24) } else { (place, 0) };
            TypeMember {
                name: non_empty(self.string(name)),
                ty: type_id(ty),
                bit_offset: offset.into(),
                bit_size: (bits != 0).then_some(bits),
                is_base: false,
            }
        };
        Aggregate {
            name: non_empty(self.string(entry.name)),
            is_union: entry.kind == Kind::Union,
            size: Some(entry.size_or_type.into()),
            members: entry.items().map(member).collect(),
            ..Aggregate::default()
        }
    }

    pub(super) fn enumerators(&self, entry: &Entry<'_>) -> Names {
        let named = |name, value| (value, self.string(name).into());
        if entry.kind == Kind::Enum64 {
            let wide =
                |[name, low, high]: [u32; 3]| named(name, u64::from(high) << 32 | u64::from(low));
            return entry.items().map(wide).collect();
        }
        let signed = is_signed_enum(entry);
        let extend = |value: u32| if signed { value as i32 as u64 } else { value.into() };
        entry.items().map(|[name, value]| named(name, extend(value))).collect()
    }
}

/// Before Linux 6.0 the flag did not exist, and a negative enumerator was the only sign.
fn is_signed_enum(entry: &Entry<'_>) -> bool {
    let looks_negative = |[_, value]: [u32; 2]| (-4096..0).contains(&(value as i32));
    entry.flag || (entry.kind == Kind::Enum && entry.items().any(looks_negative))
}

/// pahole never sets BTF's own bit for characters, so the name has to say.
fn encoding(entry: &Entry<'_>, name: &str) -> Encoding {
    let [bits] = entry.items().next().unwrap_or_default();
    match (bits & INT_SIGNED != 0, name.ends_with("char")) {
        _ if bits & INT_BOOL != 0 => Encoding::Bool,
        (true, true) => Encoding::SignedChar,
        (false, true) => Encoding::UnsignedChar,
        (true, false) => Encoding::Signed,
        (false, false) => Encoding::Unsigned,
    }
}

fn non_empty(name: &str) -> Option<Box<str>> {
    (!name.is_empty()).then(|| name.into())
}
