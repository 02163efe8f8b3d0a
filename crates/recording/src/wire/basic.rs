//! The stored form of numbers, text and containers.

use std::ops::Range;
use std::sync::Arc;

use super::{Decoder, Encoder, Malformed, Result, Wire, put_number};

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
numbers!(u8, u16, u32, u64, u128, usize);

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
                let bytes = input.get_bytes()?;
                input.pay_for_allocation(bytes.len())?;
                str::from_utf8(bytes).map(Self::from).map_err(|_| Malformed)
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
        let count: usize = input.get()?;
        let mut items = Vec::new();
        for _ in 0..count {
            input.pay_for_item::<T>()?;
            items.push(input.get()?);
        }
        // What was paid leaves no room for a vector's least capacity of four.
        items.shrink_to_fit();
        Ok(items)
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
