//! Reads values of any version, within limits on their depth and their size.

use std::any::{Any, TypeId};

use rustc_hash::FxHashMap;

use super::{Flaw, Malformed, Result, Tagged, Version, Wire};
use crate::allowance::Allowance;

/// How deeply values may nest. Whoever uses them recurses as deeply.
pub(super) const MAX_DEPTH: u32 = 200;
/// The most bytes that a shared value may come to with all its references written out. Without a
/// limit, a few bytes could describe a shape that takes for ever to walk.
const MAX_WEIGHT: usize = 1 << 24;
/// About what the allocator adds to each allocation.
const ALLOCATION_OVERHEAD: usize = 16;

/// What a shared value counts towards the limits each time it is used.
#[derive(Clone, Copy, Default)]
struct Extent {
    depth: u32,
    weight: usize,
}

pub struct Decoder<'a> {
    version: Version,
    pub allowance: Allowance,
    rest: &'a [u8],
    pool: Vec<&'a [u8]>,
    /// The shared values that have been read, by their number and their type.
    shared: FxHashMap<(usize, TypeId), (Box<dyn Any>, Extent)>,
    depth: u32,
    /// Of the shared value that is being read, with its depth counted from the outermost value.
    extent: Extent,
}

impl<'a> Decoder<'a> {
    pub fn new(bytes: &'a [u8], version: Version, allowance: Allowance) -> Decoder<'a> {
        Decoder {
            version,
            allowance,
            rest: bytes,
            pool: Vec::new(),
            shared: FxHashMap::default(),
            depth: 0,
            extent: Extent::default(),
        }
    }

    /// Gives it the shared values that its bytes refer to.
    pub fn set_pool(&mut self, pool: &'a [u8]) -> Result<()> {
        self.within(pool, |input| {
            while !input.is_empty() {
                let value = input.get_bytes()?;
                input.pay_for_item::<&[u8]>()?;
                input.pool.push(value);
            }
            Ok(())
        })
    }

    pub fn version(&self) -> Version {
        self.version
    }

    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    pub fn get<T: Wire>(&mut self) -> Result<T> {
        T::get(self)
    }

    /// Reads a definition or a step. `None` if it is of a kind that a later release added.
    pub fn get_item<T: Tagged>(&mut self) -> Result<Option<T>> {
        self.pay_for_item::<T>()?;
        if self.version == Version::One {
            return self.get().map(Some);
        }
        let bytes = self.get_bytes()?;
        let tag = bytes.first().ok_or(Malformed)?;
        if !T::TAGS.contains(tag) {
            return Ok(None);
        }
        self.within(bytes, T::get).map(Some)
    }

    /// Reads a value that has its length in front.
    pub fn get_sized<T: Wire>(&mut self) -> Result<T> {
        let bytes = self.get_bytes()?;
        self.within(bytes, T::get)
    }

    /// The tag of the next added field of a struct or a variant, if it has one more.
    pub fn next_added_field(&mut self) -> Result<Option<u8>> {
        if self.version == Version::One {
            return Ok(None);
        }
        let tag = self.get()?;
        Ok((tag != 0).then_some(tag))
    }

    /// What to make of a tag that this release does not know.
    pub fn unknown_tag(&self) -> Flaw {
        if self.version == Version::One { Malformed } else { Flaw::Unknown }
    }

    pub fn get_bytes(&mut self) -> Result<&'a [u8]> {
        let length: usize = self.get()?;
        self.rest.split_off(..length).ok_or(Malformed)
    }

    pub(super) fn get_number(&mut self) -> Result<u128> {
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

    pub(super) fn pay_for_allocation(&mut self, bytes: usize) -> Result<()> {
        self.allowance.spend(bytes + ALLOCATION_OVERHEAD)
    }

    /// Pays for one more item of a vector, which doubles as it grows.
    pub(super) fn pay_for_item<T>(&mut self) -> Result<()> {
        self.allowance.spend(2 * size_of::<T>())
    }

    /// Reads a value that goes in a box. Every cycle among the types passes through here.
    pub(super) fn nested<T>(&mut self, get: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.pay_for_allocation(size_of::<T>())?;
        self.depth += 1;
        self.reach(self.depth)?;
        let value = get(self);
        self.depth -= 1;
        value
    }

    /// Reads the number of a shared value, and the value itself if this is its first use.
    pub(super) fn get_shared<T: Clone + 'static>(
        &mut self,
        get: fn(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let number: usize = self.get()?;
        let key = (number, TypeId::of::<T>());
        if !self.shared.contains_key(&key) {
            let bytes = *self.pool.get(number).ok_or(Malformed)?;
            let outer = self.extent;
            self.extent = Extent { depth: self.depth, weight: bytes.len() };
            let value = self.within(bytes, |input| input.nested(get))?;
            let Extent { depth, weight } = std::mem::replace(&mut self.extent, outer);
            if weight > MAX_WEIGHT {
                return Err(Malformed);
            }
            let entry = (Box::new(value) as _, Extent { depth: depth - self.depth, weight });
            self.allowance.spend(2 * (size_of_val(&key) + size_of_val(&entry)))?;
            self.shared.insert(key, entry);
        }
        let (ref value, extent) = self.shared[&key];
        let value = value.downcast_ref().cloned().ok_or(Malformed);
        self.extent.weight = self.extent.weight.saturating_add(extent.weight);
        self.reach(self.depth + extent.depth)?;
        value
    }

    fn reach(&mut self, depth: u32) -> Result<()> {
        self.extent.depth = self.extent.depth.max(depth);
        if depth > MAX_DEPTH { Err(Malformed) } else { Ok(()) }
    }

    /// Reads from other bytes, and then goes on where it was.
    fn within<T>(
        &mut self,
        bytes: &'a [u8],
        get: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let rest = std::mem::replace(&mut self.rest, bytes);
        let value = get(self);
        self.rest = rest;
        value
    }
}
