//! The System V ABI for x86-64, with the Itanium C++ ABI's rule for classes.

use callscope_arch::x86_64;
use callscope_model::{
    Aggregate, Encoding, Expr, FloatFormat, Location, Reg, Storage, Type, TypeId, TypeSource,
};

use crate::abi::itanium::passes_by_reference;
use crate::abi::{Locations, UNCERTAIN, in_memory, register, unavailable};
use crate::shape::float_format;
use crate::types::{MAX_DEPTH, MAX_VISITS, align_of, element_count, size_of, strip};

/// Vectors of 32 bytes go in registers in code that is built for AVX. If that is not known to be so,
/// neither is their place.
pub(super) fn locate(
    avx: bool,
    types: &dyn TypeSource,
    parameters: &[TypeId],
    result: TypeId,
) -> Locations {
    let mut arguments = Registers::new(&x86_64::ARGUMENTS, x86_64::REGISTERS.vector_arguments);
    let mut stack = 0u64;
    let returned = passing(avx, types, result);
    let mut certain = returned != Passing::Unknown;
    let result = match returned {
        Passing::Unknown => unavailable(UNCERTAIN),
        Passing::X87(count) => {
            Location::from_pieces((0..count).map(|at| (Storage::FloatStack(at), 16)).collect())
        }
        Passing::Registers(words) => Registers::new(&[x86_64::RAX, x86_64::RDX], 2)
            .take(&words)
            .unwrap_or(unavailable(UNCERTAIN)),
        // The caller passes the result's address first, and gets it back.
        Passing::Memory | Passing::Reference => {
            arguments.integer();
            in_memory(Expr::Reg(x86_64::RAX))
        }
    };
    let mut on_stack = |size: u64, alignment: u64| {
        let start = stack.next_multiple_of(alignment.max(8));
        stack = start + size.min(u32::MAX.into());
        x86_64::REGISTERS.stack_argument(start)
    };
    let locate = |&ty: &TypeId| {
        let passed = passing(avx, types, ty);
        certain &= passed != Passing::Unknown;
        let in_registers = match passed {
            _ if !certain => return unavailable(UNCERTAIN),
            Passing::Reference => {
                let pointer = arguments.integer().map(Expr::Reg);
                return in_memory(pointer.unwrap_or_else(|| on_stack(8, 8).load(8)));
            }
            Passing::Registers(words) => arguments.take(&words),
            _ => None,
        };
        in_registers.unwrap_or_else(|| {
            in_memory(on_stack(size_of(types, ty).unwrap_or(0), align_of(types, ty)))
        })
    };
    Locations { parameters: parameters.iter().map(locate).collect(), result }
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Passing {
    /// The class of each eight bytes.
    Registers(Vec<Class>),
    /// On the stack as a parameter, and in this many x87 registers as a result.
    X87(u8),
    Memory,
    /// By the address of a temporary.
    Reference,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Class {
    Padding,
    Integer,
    Sse,
    /// Further up in the vector register of the eight bytes before.
    SseUp,
    X87,
    X87Up,
    Memory,
}

impl Class {
    fn merge(self, other: Class) -> Class {
        match (self, other) {
            _ if self == other => self,
            (Class::Padding, only) | (only, Class::Padding) => only,
            (Class::Memory, _) | (_, Class::Memory) => Class::Memory,
            (Class::Integer, _) | (_, Class::Integer) => Class::Integer,
            (Class::X87 | Class::X87Up, _) | (_, Class::X87 | Class::X87Up) => Class::Memory,
            _ => Class::Sse,
        }
    }
}

fn passing(avx: bool, types: &dyn TypeSource, ty: TypeId) -> Passing {
    use Class::{Memory, Sse, SseUp, X87, X87Up};
    let stripped = strip(types, ty);
    if *stripped == Type::Void {
        return Passing::Registers(Vec::new());
    }
    let size = match (passes_by_reference(types, ty), size_of(types, ty)) {
        (Some(true), _) => return Passing::Reference,
        (None, _) | (_, None) => return Passing::Unknown,
        (_, Some(65..)) => return Passing::Memory,
        (_, Some(size)) => size,
    };
    let words = vec![Class::Padding; size.div_ceil(8) as usize];
    let mut classifier = Classifier { types, words, doubtful: Vec::new(), visits: 0 };
    if classifier.add(ty, 0, 0).is_none() {
        return Passing::Unknown;
    }
    let is_doubtful = classifier.is_doubtful();
    let mut words = classifier.words;
    match words[..] {
        [X87, X87Up] => Passing::X87(1),
        [X87, X87Up, X87, X87Up] if matches!(*stripped, Type::Base { .. }) => Passing::X87(2),
        [Sse, SseUp, SseUp, SseUp] if avx => Passing::Registers(words),
        [Sse, SseUp, SseUp, ..] => Passing::Unknown,
        [_, _, _, ..] | [Memory | X87, ..] | [_, Memory | X87Up] => Passing::Memory,
        _ if is_doubtful => Passing::Unknown,
        [first, SseUp] if first != Sse => {
            words[1] = Sse;
            Passing::Registers(words)
        }
        _ => Passing::Registers(words),
    }
}

struct Classifier<'a> {
    types: &'a dyn TypeSource,
    words: Vec<Class>,
    /// The words with a gap that alignment does not explain. An unnamed bitfield may lie there,
    /// which debug info leaves out and which gcc counts as an integer.
    doubtful: Vec<usize>,
    visits: usize,
}

impl Classifier<'_> {
    /// Merges in a value at a byte offset. `None` if its class is not known.
    fn add(&mut self, ty: TypeId, offset: u64, depth: usize) -> Option<()> {
        use Class::{Integer, Sse, SseUp, X87, X87Up};
        self.visits += 1;
        let size = size_of(self.types, ty);
        let (first, rest) = match &*strip(self.types, ty) {
            _ if depth > MAX_DEPTH || self.visits > MAX_VISITS => return None,
            Type::Aggregate(aggregate) => return self.add_members(ty, aggregate, offset, depth),
            Type::Array { element, counts, vector: false } => {
                let stride = size_of(self.types, *element)?;
                let count = if stride == 0 { 0 } else { element_count(counts).unwrap_or(0) };
                return (0..count)
                    .try_for_each(|at| self.add(*element, offset + at * stride, depth + 1));
            }
            Type::Array { element, counts, .. } => {
                let of_floats = matches!(
                    *strip(self.types, *element),
                    Type::Base { encoding: Encoding::Float, .. }
                );
                let is_single = element_count(counts) == Some(1);
                match size? {
                    // Compilers disagree about a vector of one float, and about the smallest ones.
                    _ if is_single && (of_floats || size? > 8) => return None,
                    ..8 if of_floats => return None,
                    ..8 => (Integer, Integer),
                    _ => (Sse, SseUp),
                }
            }
            Type::Base {
                name,
                size,
                encoding:
                    encoding @ (Encoding::Float | Encoding::BigEndianFloat | Encoding::Complex),
            } => {
                let part = if *encoding == Encoding::Complex { size / 2 } else { *size };
                match float_format(name, part, x86_64::REGISTERS.long_double)? {
                    FloatFormat::X87 => (X87, X87Up),
                    FloatFormat::Quad if part == *size => (Sse, SseUp),
                    _ => (Sse, Sse),
                }
            }
            Type::Unknown { name, .. } if !name.contains("member") => return None,
            _ => (Integer, Integer),
        };
        let end = offset.checked_add(size?)?;
        let is_aligned = offset.is_multiple_of(align_of(self.types, ty));
        for (index, word) in (offset / 8..end.div_ceil(8)).enumerate() {
            let starts_part = index == 0 || first == X87 && index % 2 == 0;
            let class = if starts_part { first } else { rest };
            self.merge(word, if is_aligned { class } else { Class::Memory })?;
        }
        Some(())
    }

    fn add_members(
        &mut self,
        ty: TypeId,
        aggregate: &Aggregate,
        offset: u64,
        depth: usize,
    ) -> Option<()> {
        if aggregate.variants.is_some() {
            return None;
        }
        let mut end = 0;
        for member in &aggregate.members {
            let bit =
                offset.checked_mul(8)?.checked_add(member.bit_offset).filter(|bit| *bit <= 512)?;
            if let Some(width) = member.bit_size.map(u64::from) {
                (bit / 64..(bit + width).div_ceil(64))
                    .try_for_each(|word| self.merge(word, Class::Integer))?;
                end = end.max((member.bit_offset + width).div_ceil(8));
                continue;
            }
            let start = member.bit_offset / 8;
            self.doubt(
                offset + end,
                offset + start,
                end.next_multiple_of(align_of(self.types, member.ty)) < start,
            );
            self.add(member.ty, bit / 8, depth + 1)?;
            end = end.max(start + size_of(self.types, member.ty).unwrap_or(0));
        }
        // An empty C++ class has one byte.
        let size = aggregate.size?;
        let padded = end.max(1).next_multiple_of(align_of(self.types, ty));
        self.doubt(offset + end, offset.checked_add(size)?, padded < size);
        Some(())
    }

    fn doubt(&mut self, start: u64, end: u64, is_unexplained: bool) {
        if is_unexplained {
            self.doubtful.extend((start / 8..end.div_ceil(8).min(8)).map(|word| word as usize));
        }
    }

    fn is_doubtful(&self) -> bool {
        self.doubtful.iter().any(|word| self.words.get(*word) != Some(&Class::Integer))
    }

    fn merge(&mut self, word: u64, class: Class) -> Option<()> {
        let known = self.words.get_mut(usize::try_from(word).ok()?)?;
        *known = known.merge(class);
        Some(())
    }
}

/// The registers that are still free.
struct Registers<'a> {
    integers: &'a [Reg],
    vectors: std::ops::Range<u8>,
}

impl<'a> Registers<'a> {
    fn new(integers: &'a [Reg], vectors: u8) -> Registers<'a> {
        Registers { integers, vectors: 0..vectors }
    }

    fn integer(&mut self) -> Option<Reg> {
        self.integers.split_off_first().copied()
    }

    /// Takes registers for all of the words, or else none.
    fn take(&mut self, words: &[Class]) -> Option<Location> {
        let count = |class| words.iter().filter(|word| **word == class).count();
        if count(Class::Integer) > self.integers.len() || count(Class::Sse) > self.vectors.len() {
            return None;
        }
        let mut pieces: Vec<(Storage, u32)> = Vec::new();
        for word in words {
            match word {
                Class::Integer => pieces.push((register(self.integer()?), 8)),
                Class::Sse => pieces.push((Storage::Vector(self.vectors.next()?), 8)),
                Class::SseUp => pieces.last_mut()?.1 += 8,
                _ => pieces.push((Storage::Missing, 8)),
            }
        }
        if pieces.iter().all(|(storage, _)| *storage == Storage::Missing) {
            pieces.clear();
        }
        Some(Location::from_pieces(pieces))
    }
}
