//! The conventions of C and C++ on x86-64.

mod microsoft;
mod sysv;

use callscope_model::{TypeId, TypeSource};

use super::{Locations, Variant};

pub(super) fn locate(
    variant: Variant,
    types: &dyn TypeSource,
    parameters: &[TypeId],
    result: TypeId,
) -> Locations {
    match variant {
        Variant::Usual => sysv::locate(false, types, parameters, result),
        Variant::WideVectors => sysv::locate(true, types, parameters, result),
        Variant::Foreign => microsoft::locate(types, parameters, result),
    }
}
