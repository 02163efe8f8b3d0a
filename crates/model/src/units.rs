//! Numbers that must not be mixed up: the two kinds of address, and the two kinds of time.
//!
//! Adding a byte count to an address gives an address, and subtracting two addresses gives a byte
//! count. Addresses come from files and processes that cannot be trusted, so their arithmetic
//! wraps and never panics.

use std::fmt;
use std::ops::{Add, AddAssign, Range, Sub};

use serde::{Deserialize, Serialize};

macro_rules! address {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        pub struct $name(pub u64);

        impl $name {
            /// The lowest address, which tables use for "none".
            pub const ZERO: $name = $name(0);
            /// The highest address.
            pub const MAX: $name = $name(u64::MAX);

            /// How many bytes this lies beyond `start`. `None` if it lies before.
            #[inline]
            pub const fn beyond(self, start: $name) -> Option<u64> {
                self.0.checked_sub(start.0)
            }

            /// `None` if the address space ends first.
            #[inline]
            pub fn checked_add(self, bytes: u64) -> Option<$name> {
                self.0.checked_add(bytes).map($name)
            }

            /// Stops at the end of the address space.
            #[must_use]
            #[inline]
            pub const fn saturating_add(self, bytes: u64) -> $name {
                $name(self.0.saturating_add(bytes))
            }

            /// Stops at zero.
            #[must_use]
            #[inline]
            pub const fn saturating_sub(self, bytes: u64) -> $name {
                $name(self.0.saturating_sub(bytes))
            }

            /// Each address in a range.
            pub fn each_in(range: &Range<$name>) -> impl Iterator<Item = $name> + Clone + use<> {
                (range.start.0..range.end.0).map($name)
            }

            /// The address that is this many bytes further on, or back.
            #[must_use]
            #[inline]
            pub const fn offset(self, bytes: i64) -> $name {
                $name(self.0.wrapping_add_signed(bytes))
            }
        }

        impl Add<u64> for $name {
            type Output = $name;
            #[inline]
            fn add(self, bytes: u64) -> $name {
                $name(self.0.wrapping_add(bytes))
            }
        }

        impl AddAssign<u64> for $name {
            #[inline]
            fn add_assign(&mut self, bytes: u64) {
                *self = *self + bytes;
            }
        }

        impl Sub<u64> for $name {
            type Output = $name;
            #[inline]
            fn sub(self, bytes: u64) -> $name {
                $name(self.0.wrapping_sub(bytes))
            }
        }

        impl Sub for $name {
            type Output = u64;
            #[inline]
            fn sub(self, earlier: $name) -> u64 {
                self.0.wrapping_sub(earlier.0)
            }
        }

        impl fmt::LowerHex for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({:#x})", stringify!($name), self.0)
            }
        }
    };
}

address! {
    /// An address as an object's own tables give it, before the object is loaded anywhere.
    ///
    /// The running kernel is described by its own symbol table, so its bias is zero.
    FileAddress
}

address! {
    /// An address in a running process, or in the running kernel.
    Address
}

/// How far an object was moved when it was loaded: the only way between the two kinds of address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Bias(pub u64);

impl Bias {
    /// The bias of an object whose `in_file` was loaded at `loaded`.
    #[inline]
    pub const fn between(in_file: FileAddress, loaded: Address) -> Bias {
        Bias(loaded.0.wrapping_sub(in_file.0))
    }

    /// Where an address of the file is in the process.
    #[inline]
    pub const fn to_process(self, address: FileAddress) -> Address {
        Address(address.0.wrapping_add(self.0))
    }

    /// Where an address of the process is in the file.
    #[inline]
    pub const fn to_file(self, address: Address) -> FileAddress {
        FileAddress(address.0.wrapping_sub(self.0))
    }
}

macro_rules! time {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        pub struct $name(pub u64);

        impl $name {
            /// The time from `earlier` to this, or zero if `earlier` is later.
            #[must_use]
            #[inline]
            pub const fn since(self, earlier: $name) -> $name {
                $name(self.0.saturating_sub(earlier.0))
            }
        }

        impl Add for $name {
            type Output = $name;
            #[inline]
            fn add(self, more: $name) -> $name {
                $name(self.0.saturating_add(more.0))
            }
        }

        impl AddAssign for $name {
            #[inline]
            fn add_assign(&mut self, more: $name) {
                *self = *self + more;
            }
        }
    };
}

time! {
    /// A reading of the processor's own counter, whose rate only the engine knows.
    Ticks
}

time! {
    /// A point in time or a duration, in nanoseconds.
    Nanos
}
