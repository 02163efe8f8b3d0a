//! How definitions and steps become bytes.
//!
//! Integers are LEB128, lists and text have their length in front, and an enum has a fixed tag. A
//! value that is shared in memory is stored once, in a pool, and referred to by its number there.

mod model;

use std::any::{Any, TypeId};
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

/// How deeply values may nest. Whoever uses them recurses as deeply.
const MAX_DEPTH: u32 = 200;
/// The most bytes that a shared value may come to with all its references written out. Without a
/// limit, a few bytes could describe a shape that takes for ever to walk.
const MAX_WEIGHT: usize = 1 << 24;

/// Bytes that no writer would have written.
#[derive(Debug)]
pub struct Malformed;

pub type Result<T> = std::result::Result<T, Malformed>;

pub trait Wire: Sized {
    fn put(&self, out: &mut Encoder);
    fn get(input: &mut Decoder<'_>) -> Result<Self>;
}

#[derive(Default)]
pub struct Encoder {
    pub bytes: Vec<u8>,
    /// Each shared value, with its length in front.
    pub pool: Vec<u8>,
    numbers: FxHashMap<Box<[u8]>, usize>,
}

impl Encoder {
    pub fn size(&self) -> usize {
        self.bytes.len() + self.pool.len()
    }

    fn put_bytes(&mut self, bytes: &[u8]) {
        bytes.len().put(self);
        self.bytes.extend_from_slice(bytes);
    }

    fn put_list<T: Wire>(&mut self, items: &[T]) {
        items.len().put(self);
        items.iter().for_each(|item| item.put(self));
    }

    fn put_shared(&mut self, put: impl FnOnce(&mut Encoder)) {
        let start = self.bytes.len();
        put(self);
        let value = &self.bytes[start..];
        let number = self.numbers.get(value).copied().unwrap_or_else(|| {
            put_number(&mut self.pool, value.len() as u128);
            self.pool.extend_from_slice(value);
            self.numbers.insert(value.into(), self.numbers.len());
            self.numbers.len() - 1
        });
        self.bytes.truncate(start);
        number.put(self);
    }
}

pub fn put_number(bytes: &mut Vec<u8>, mut number: u128) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

/// A shared value that has been read, and what it counts towards the limits each time it is used.
struct Shared {
    value: Box<dyn Any>,
    height: u32,
    weight: usize,
}

#[derive(Default)]
pub struct Decoder<'a> {
    rest: &'a [u8],
    pool: Vec<&'a [u8]>,
    shared: FxHashMap<(usize, TypeId), Shared>,
    depth: u32,
    /// The greatest depth, and the weight, of the shared value that is being read.
    deepest: u32,
    weight: usize,
}

impl<'a> Decoder<'a> {
    pub fn new(bytes: &'a [u8]) -> Decoder<'a> {
        Decoder { rest: bytes, ..Decoder::default() }
    }

    pub fn with_pool(bytes: &'a [u8], pool: &'a [u8]) -> Result<Decoder<'a>> {
        let mut decoder = Decoder::new(pool);
        while !decoder.is_empty() {
            let value = decoder.get_bytes()?;
            decoder.pool.push(value);
        }
        Ok(Decoder { rest: bytes, ..decoder })
    }

    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    pub fn get<T: Wire>(&mut self) -> Result<T> {
        T::get(self)
    }

    pub fn get_bytes(&mut self) -> Result<&'a [u8]> {
        let length: usize = self.get()?;
        self.rest.split_off(..length).ok_or(Malformed)
    }

    fn get_number(&mut self) -> Result<u128> {
        let mut number = 0;
        for shift in (0..u128::BITS).step_by(7) {
            let byte = self.rest.split_off_first().ok_or(Malformed)?;
            number |= u128::from(byte & 0x7f) << shift;
            if byte & 0x80 == 0 {
                return Ok(number);
            }
        }
        Err(Malformed)
    }

    /// Every cycle among the types passes through here.
    fn nested<T>(&mut self, get: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.depth += 1;
        self.reach(self.depth)?;
        let value = get(self);
        self.depth -= 1;
        value
    }

    fn reach(&mut self, depth: u32) -> Result<()> {
        self.deepest = self.deepest.max(depth);
        if depth > MAX_DEPTH { Err(Malformed) } else { Ok(()) }
    }

    fn get_shared<T: Clone + 'static>(&mut self, get: fn(&mut Self) -> Result<T>) -> Result<T> {
        let number: usize = self.get()?;
        let key = (number, TypeId::of::<T>());
        if !self.shared.contains_key(&key) {
            let bytes = *self.pool.get(number).ok_or(Malformed)?;
            let outer = (self.rest, self.deepest, self.weight);
            (self.rest, self.deepest, self.weight) = (bytes, self.depth, bytes.len());
            let value = Box::new(self.nested(get)?);
            if self.weight > MAX_WEIGHT {
                return Err(Malformed);
            }
            let height = self.deepest - self.depth;
            self.shared.insert(key, Shared { value, height, weight: self.weight });
            (self.rest, self.deepest, self.weight) = outer;
        }
        let Shared { ref value, height, weight } = self.shared[&key];
        let value = value.downcast_ref().cloned().ok_or(Malformed);
        self.weight = self.weight.saturating_add(weight);
        self.reach(self.depth + height)?;
        value
    }
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Wire for $type {
            fn put(&self, out: &mut Encoder) {
                put_number(&mut out.bytes, *self as u128);
            }

            fn get(input: &mut Decoder<'_>) -> Result<Self> {
                input.get_number()?.try_into().map_err(|_| Malformed)
            }
        }
    )*};
}
numbers!(u8, u32, u64, u128, usize);

impl Wire for bool {
    fn put(&self, out: &mut Encoder) {
        u8::from(*self).put(out);
    }

    fn get(input: &mut Decoder<'_>) -> Result<Self> {
        input.get::<u8>()?.try_into().map_err(|_| Malformed)
    }
}

macro_rules! texts {
    ($($type:ty),*) => {$(
        impl Wire for $type {
            fn put(&self, out: &mut Encoder) {
                out.put_bytes(self.as_bytes());
            }

            fn get(input: &mut Decoder<'_>) -> Result<Self> {
                str::from_utf8(input.get_bytes()?).map(Self::from).map_err(|_| Malformed)
            }
        }
    )*};
}
texts!(String, Box<str>);

impl<T: Wire> Wire for Option<T> {
    fn put(&self, out: &mut Encoder) {
        out.put_list(self.as_slice());
    }

    fn get(input: &mut Decoder<'_>) -> Result<Self> {
        input.get::<bool>()?.then(|| input.get()).transpose()
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, out: &mut Encoder) {
        out.put_list(self);
    }

    fn get(input: &mut Decoder<'_>) -> Result<Self> {
        // Nothing is reserved on the word of the count: every item takes at least a byte.
        (0..input.get::<usize>()?).map(|_| input.get()).collect()
    }
}

impl<T: Wire> Wire for Box<[T]> {
    fn put(&self, out: &mut Encoder) {
        out.put_list(self);
    }

    fn get(input: &mut Decoder<'_>) -> Result<Self> {
        input.get().map(Vec::into_boxed_slice)
    }
}

impl<T: Wire> Wire for [T; 3] {
    fn put(&self, out: &mut Encoder) {
        self.iter().for_each(|item| item.put(out));
    }

    fn get(input: &mut Decoder<'_>) -> Result<Self> {
        Ok([input.get()?, input.get()?, input.get()?])
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn put(&self, out: &mut Encoder) {
        self.0.put(out);
        self.1.put(out);
    }

    fn get(input: &mut Decoder<'_>) -> Result<Self> {
        Ok((input.get()?, input.get()?))
    }
}

impl Wire for Range<u64> {
    fn put(&self, out: &mut Encoder) {
        (self.start, self.end).put(out);
    }

    fn get(input: &mut Decoder<'_>) -> Result<Self> {
        Ok(input.get()?..input.get()?)
    }
}

impl<T: Wire> Wire for Box<T> {
    fn put(&self, out: &mut Encoder) {
        T::put(self, out);
    }

    fn get(input: &mut Decoder<'_>) -> Result<Self> {
        input.nested(T::get).map(Box::new)
    }
}

impl Wire for Arc<str> {
    fn put(&self, out: &mut Encoder) {
        out.put_shared(|out| out.put_bytes(self.as_bytes()));
    }

    fn get(input: &mut Decoder<'_>) -> Result<Self> {
        input.get_shared(|input| input.get::<String>().map(Arc::from))
    }
}

impl<T: Wire + 'static> Wire for Arc<[T]> {
    fn put(&self, out: &mut Encoder) {
        out.put_shared(|out| out.put_list(self));
    }

    fn get(input: &mut Decoder<'_>) -> Result<Self> {
        input.get_shared(|input| input.get::<Vec<T>>().map(Arc::from))
    }
}

/// Stores the fields of each struct in the order given. Leaving one out does not compile.
macro_rules! structs {
    ($($name:ident { $($field:ident),* })*) => {$(
        impl $crate::wire::Wire for $name {
            fn put(&self, out: &mut $crate::wire::Encoder) {
                let $name { $($field),* } = self;
                $($crate::wire::Wire::put($field, out);)*
            }

            fn get(input: &mut $crate::wire::Decoder<'_>) -> $crate::wire::Result<Self> {
                Ok($name { $($field: input.get()?),* })
            }
        }
    )*};
}

/// Stores each variant as its tag and then its fields. Leaving one out does not compile.
macro_rules! enums {
    ($($name:ident {
        $($tag:literal => $variant:ident $(($($item:ident),*))? $({ $($field:ident),* })?,)*
    })*) => {$(
        impl $crate::wire::Wire for $name {
            fn put(&self, out: &mut $crate::wire::Encoder) {
                match self {$(
                    $name::$variant $(($($item),*))? $({ $($field),* })? => {
                        <u8 as $crate::wire::Wire>::put(&$tag, out);
                        $($($crate::wire::Wire::put($item, out);)*)?
                        $($($crate::wire::Wire::put($field, out);)*)?
                    }
                )*}
            }

            fn get(input: &mut $crate::wire::Decoder<'_>) -> $crate::wire::Result<Self> {
                match input.get::<u8>()? {
                    $($tag => {
                        $($(let $item = input.get()?;)*)?
                        $($(let $field = input.get()?;)*)?
                        Ok($name::$variant $(($($item),*))? $({ $($field),* })?)
                    })*
                    _ => Err($crate::wire::Malformed),
                }
            }
        }
    )*};
}
pub(crate) use {enums, structs};

#[cfg(test)]
mod tests {
    use callscope_model::{Expr, Member, Shape};

    use super::*;

    fn read_back<T: Wire>(out: &Encoder) -> Result<T> {
        Decoder::with_pool(&out.bytes, &out.pool)?.get()
    }

    fn round_trip<T: Wire>(value: &T) -> Result<T> {
        let mut out = Encoder::default();
        value.put(&mut out);
        read_back(&out)
    }

    #[test]
    fn nesting_is_limited() {
        let loads = |depth| (0..depth).fold(Expr::Const(0), |expr, _| expr.load(8));
        assert_eq!(round_trip(&loads(MAX_DEPTH)).ok(), Some(loads(MAX_DEPTH)));
        assert!(round_trip(&loads(MAX_DEPTH + 1)).is_err());
    }

    #[test]
    fn nesting_is_limited_when_built_from_values_already_read() {
        let wrap = |shape: &Shape| Some(Shape::At { offset: 0, shape: Arc::new(shape.clone()) });
        let ladder =
            |steps| std::iter::successors(Some(Shape::Pointer), wrap).take(steps).collect();
        assert!(round_trip::<Vec<Shape>>(&ladder(MAX_DEPTH as usize + 1)).is_ok());
        assert!(round_trip::<Vec<Shape>>(&ladder(MAX_DEPTH as usize + 2)).is_err());
    }

    #[test]
    fn a_shape_that_doubles_at_each_level_is_refused() {
        let doubled = |levels: usize| {
            let mut out = Encoder::default();
            let member =
                Member { name: "".into(), bit_offset: 0, bit_size: None, shape: Shape::Pointer };
            Shape::Struct([member].into()).put(&mut out);
            for _ in 0..levels {
                // The last two bytes are the tag of a struct and the number of its members.
                let member = [&[0, 0, 0], &out.bytes[..]].concat();
                out.bytes.truncate(1);
                out.put_shared(|out| out.bytes.extend([&[2], &member[..], &member[..]].concat()));
            }
            read_back::<Shape>(&out).is_ok()
        };
        assert!(doubled(8));
        assert!(!doubled(60));
    }
}
