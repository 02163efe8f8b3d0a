//! The notation of [`super::schema`]. Leaving out a field or a variant does not compile.

/// `Name { first, fields; TAG => added, ... }` stores a struct's first fields in the order given,
/// and then its added ones. `Name [reader] { ... }` names a function that reads it in version 1.
macro_rules! structs {
    ($($name:ident $([$version_1:path])? {
        $($field:ident),* $(; $($tag:literal => $added:ident),*)?
    })*) => {$(
        impl $crate::wire::Wire for $name {
            fn put(&self, out: &mut $crate::wire::Encoder) {
                let $name { $($field,)* $($($added,)*)? } = self;
                $($crate::wire::Wire::put($field, out);)*
                $crate::wire::put_added!(out $($(, $tag => $added)*)?);
            }

            fn get(input: &mut $crate::wire::Decoder<'_>) -> $crate::wire::Result<Self> {
                $(if input.version() == $crate::wire::Version::One {
                    return $version_1(input);
                })?
                $(let $field = input.get()?;)*
                $crate::wire::get_added!(input $($(, $tag => $added)*)?);
                Ok($name { $($field,)* $($($added,)*)? })
            }
        }
    )*};
}

/// `Name { TAG => Variant, ... }` stores each variant as its tag, and then as a struct is stored.
macro_rules! enums {
    ($($name:ident $([$version_1:path])? {$(
        $tag:literal => $variant:ident
            $(($($item:ident),*))?
            $({ $($field:ident),* $(; $($added_tag:literal => $added:ident),*)? })?,
    )*})*) => {$(
        impl $crate::wire::Tagged for $name {
            const TAGS: &[u8] = &[$($tag),*];
        }

        impl $crate::wire::Wire for $name {
            fn put(&self, out: &mut $crate::wire::Encoder) {
                match self {$(
                    $name::$variant $(($($item),*))? $({ $($field,)* $($($added,)*)? })? => {
                        <u8 as $crate::wire::Wire>::put(&$tag, out);
                        $($($crate::wire::Wire::put($item, out);)*)?
                        $($($crate::wire::Wire::put($field, out);)*)?
                        $crate::wire::put_added!(out $($($(, $added_tag => $added)*)?)?);
                    }
                )*}
            }

            fn get(input: &mut $crate::wire::Decoder<'_>) -> $crate::wire::Result<Self> {
                $(if input.version() == $crate::wire::Version::One {
                    return $version_1(input);
                })?
                match input.get::<u8>()? {
                    $($tag => {
                        $($(let $item = input.get()?;)*)?
                        $($(let $field = input.get()?;)*)?
                        $crate::wire::get_added!(input $($($(, $added_tag => $added)*)?)?);
                        Ok($name::$variant $(($($item),*))? $({ $($field,)* $($($added,)*)? })?)
                    })*
                    _ => Err(input.unknown_tag()),
                }
            }
        }
    )*};
}

/// Writes the added fields that are in these variables.
macro_rules! put_added {
    ($out:ident $(, $tag:literal => $added:ident)*) => {
        $($out.put_added_field($tag, $added);)*
        $out.end_fields();
    };
}

/// Reads added fields into new variables. An unknown one could change what the rest means.
macro_rules! get_added {
    ($input:ident) => {
        if $input.next_added_field()?.is_some() {
            return Err($input.unknown_tag());
        }
    };
    ($input:ident $(, $tag:literal => $added:ident)+) => {
        $(let mut $added = Default::default();)+
        while let Some(tag) = $input.next_added_field()? {
            match tag {
                $($tag => $added = $input.get_sized()?,)+
                _ => return Err($input.unknown_tag()),
            }
        }
    };
}

pub(crate) use {enums, get_added, put_added, structs};
