//! The BPF Type Format, as the kernel's `Documentation/bpf/btf.rst` lays it out.
//!
//! A module's BTF is *split*: its type ids and string offsets carry on from those of vmlinux.
//! Parsing only finds where each type starts; types are decoded when they are asked for.

mod types;

use std::sync::{Arc, Mutex, OnceLock};

use callscope_model::{Type, TypeId};
use rustc_hash::FxHashMap;

const MAGIC_AND_VERSION: [u8; 3] = [0x9f, 0xeb, 1];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[rustfmt::skip]
enum Kind {
    Int, Pointer, Array, Struct, Union, Enum, Forward, Typedef, Volatile, Const, Restrict,
    Function, Prototype, Variable, Section, Float, DeclarationTag, TypeTag, Enum64,
}

impl Kind {
    fn from_code(code: u32) -> Option<Kind> {
        use Kind::*;
        #[rustfmt::skip]
        const ALL: [Kind; 19] = [
            Int, Pointer, Array, Struct, Union, Enum, Forward, Typedef, Volatile, Const, Restrict,
            Function, Prototype, Variable, Section, Float, DeclarationTag, TypeTag, Enum64,
        ];
        ALL.get((code as usize).checked_sub(1)?).copied()
    }

    /// How many words follow the common header, for a type with `count` items.
    fn trailing_words(self, count: usize) -> usize {
        match self {
            Kind::Int | Kind::Variable | Kind::DeclarationTag => 1,
            Kind::Array => 3,
            Kind::Enum | Kind::Prototype => 2 * count,
            Kind::Struct | Kind::Union | Kind::Section | Kind::Enum64 => 3 * count,
            _ => 0,
        }
    }
}

/// One type as it is stored.
struct Entry<'a> {
    kind: Kind,
    flag: bool,
    name: u32,
    /// A size or a type id, according to the kind.
    size_or_type: u32,
    trailer: &'a [[u8; 4]],
}

impl<'a> Entry<'a> {
    fn split(words: &'a [[u8; 4]]) -> Option<(Entry<'a>, &'a [[u8; 4]])> {
        let (header, rest) = words.split_first_chunk()?;
        let [name, info, size_or_type] = header.map(u32::from_le_bytes);
        let kind = Kind::from_code(info >> 24 & 0x7f)?;
        let count = (info & 0xff_ffff) as usize;
        let (trailer, rest) = rest.split_at_checked(kind.trailing_words(count))?;
        Some((Entry { kind, flag: info >> 31 != 0, name, size_or_type, trailer }, rest))
    }

    /// The members, enumerators or parameters, each of `N` words.
    fn items<const N: usize>(&self) -> impl Iterator<Item = [u32; N]> + use<'a, N> {
        self.trailer.as_chunks::<N>().0.iter().map(|item| item.map(u32::from_le_bytes))
    }
}

/// A function's parameters and result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Prototype {
    pub parameters: Vec<(Box<str>, TypeId)>,
    pub result: TypeId,
    pub variadic: bool,
}

pub struct Btf {
    base: Option<Arc<Btf>>,
    bytes: Vec<u8>,
    types: std::ops::Range<usize>,
    strings: std::ops::Range<usize>,
    /// The index in `types`, in words, at which each type starts.
    starts: Vec<u32>,
    first_id: u32,
    /// `None` for a name that several functions share.
    functions: OnceLock<FxHashMap<Box<str>, Option<u32>>>,
    named: OnceLock<FxHashMap<(Kind, Box<str>), u32>>,
    constants: OnceLock<FxHashMap<Box<str>, Option<u64>>>,
    decoded: Mutex<FxHashMap<TypeId, Arc<Type>>>,
}

impl Btf {
    /// `None` if the bytes are not BTF that this reader knows.
    pub fn parse(bytes: Vec<u8>, base: Option<Arc<Btf>>) -> Option<Btf> {
        let header: &[[u8; 4]; 6] = bytes.as_chunks().0.first_chunk()?;
        let [_, length, types_at, types_size, strings_at, strings_size] =
            header.map(|word| u32::from_le_bytes(word) as usize);
        let types = length + types_at..length + types_at + types_size;
        let strings = length + strings_at..length + strings_at + strings_size;
        bytes.get(strings.clone()).filter(|_| bytes.starts_with(&MAGIC_AND_VERSION))?;

        let words = bytes.get(types.clone())?.as_chunks().0;
        let mut starts = Vec::new();
        let mut rest = words;
        while !rest.is_empty() {
            starts.push((words.len() - rest.len()) as u32);
            rest = Entry::split(rest)?.1;
        }
        let first_id = base.as_ref().map_or(1, |base| base.ids().end);
        Some(Btf {
            base,
            bytes,
            types,
            strings,
            starts,
            first_id,
            functions: OnceLock::new(),
            named: OnceLock::new(),
            constants: OnceLock::new(),
            decoded: Mutex::default(),
        })
    }

    /// The value of one of this object's enumerators, unless enums that have the name disagree.
    pub fn enumerator(&self, name: &str) -> Option<u64> {
        *self.constants.get_or_init(|| self.index_enumerators()).get(name)?
    }

    fn index_enumerators(&self) -> FxHashMap<Box<str>, Option<u64>> {
        let mut index = FxHashMap::default();
        let entries = self.ids().filter_map(|id| self.entry(id));
        for entry in entries.filter(|entry| matches!(entry.kind, Kind::Enum | Kind::Enum64)) {
            for (value, name) in self.enumerators(&entry).iter() {
                let known = index.entry(name.clone()).or_insert(Some(*value));
                if *known != Some(*value) {
                    *known = None;
                }
            }
        }
        index
    }

    /// The prototype of this object's function of that name, if BTF has exactly one.
    pub fn prototype(&self, name: &str) -> Option<Prototype> {
        let id = (*self.functions.get_or_init(|| self.index_functions()).get(name)?)?;
        let entry = self.entry(id).filter(|entry| entry.kind == Kind::Prototype)?;
        let named = |[name, ty]: [u32; 2]| (self.string(name).into(), type_id(ty));
        Some(Prototype {
            parameters: entry.items().filter(|[_, ty]| *ty != 0).map(named).collect(),
            result: type_id(entry.size_or_type),
            variadic: entry.items().any(|[_, ty]| ty == 0),
        })
    }

    fn index_functions(&self) -> FxHashMap<Box<str>, Option<u32>> {
        let mut index = FxHashMap::with_capacity_and_hasher(self.starts.len() / 2, <_>::default());
        for entry in self.ids().filter_map(|id| self.entry(id)) {
            if entry.kind == Kind::Function {
                index
                    .entry(self.string(entry.name).into())
                    .and_modify(|shared| *shared = None)
                    .or_insert(Some(entry.size_or_type));
            }
        }
        index
    }

    fn index_types(&self) -> FxHashMap<(Kind, Box<str>), u32> {
        let entries = self.ids().rev().filter_map(|id| Some((id, self.entry(id)?)));
        let named = entries.filter(|(_, entry)| entry.name != 0 && entry.kind != Kind::Function);
        named.map(|(id, entry)| ((entry.kind, self.string(entry.name).into()), id)).collect()
    }

    /// The first type of this kind and name, here or else in the base.
    fn search(&self, kind: Kind, name: &str) -> Option<u32> {
        let own = self.named.get_or_init(|| self.index_types()).get(&(kind, name.into()));
        own.copied().or_else(|| self.base.as_ref()?.search(kind, name))
    }

    fn ids(&self) -> std::ops::Range<u32> {
        self.first_id..self.first_id + self.starts.len() as u32
    }

    fn entry(&self, id: u32) -> Option<Entry<'_>> {
        let Some(index) = id.checked_sub(self.first_id) else {
            return self.base.as_ref()?.entry(id);
        };
        let words = self.bytes[self.types.clone()].as_chunks().0;
        Some(Entry::split(&words[*self.starts.get(index as usize)? as usize..])?.0)
    }

    /// Empty if the offset is out of range or the text is not UTF-8.
    fn string(&self, offset: u32) -> &str {
        let mut offset = offset as usize;
        if let Some(base) = &self.base {
            match offset.checked_sub(base.strings.len()) {
                Some(own) => offset = own,
                None => return base.string(offset as u32),
            }
        }
        let tail = self.bytes[self.strings.clone()].get(offset..).unwrap_or_default();
        let text = std::ffi::CStr::from_bytes_until_nul(tail).unwrap_or_default();
        text.to_str().unwrap_or_default()
    }
}

fn type_id(id: u32) -> TypeId {
    if id == 0 { TypeId::VOID } else { TypeId(id.into()) }
}

#[cfg(test)]
mod tests;
