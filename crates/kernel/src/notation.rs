//! The kernel's types whose names say how their numbers are to be read.

use std::sync::Arc;

use callscope_model::{Field, Shape, Type, TypeId, TypeSource};

use crate::Kernel;

/// How the tree shows a value of the type with this name. JSON keeps the number.
pub fn of_type_name(name: &str, size: u32) -> Option<Shape> {
    let big_endian = |size| {
        let shape = Arc::new(Shape::Int { size, signed: false });
        Shape::BigEndian { size, shape }
    };
    match (name, size) {
        ("dev_t", 4) => Some(Shape::Device),
        ("umode_t", 2) => Some(Shape::Octal { size: 2 }),
        ("__be16", 2) => Some(big_endian(2)),
        ("__be32", 4) => Some(big_endian(4)),
        _ => None,
    }
}

/// Has a plain integer shown as its type says, if the type says anything.
pub fn apply(kernel: &Kernel, types: &dyn TypeSource, mut ty: TypeId, field: &mut Field) {
    /// Bounds the walk through a damaged chain of names.
    const MAX_ALIASES: usize = 16;
    let Shape::Int { size, .. } = field.shape else { return };
    for _ in 0..MAX_ALIASES {
        match &*types.get(ty) {
            Type::Typedef { name, target } => {
                let shown = match &**name {
                    "gfp_t" => kernel.allocation_flags().cloned(),
                    // Most are addresses, and their names say which.
                    "__be32" if field.name.ends_with("addr") => Some(Shape::Ipv4),
                    name => of_type_name(name, size.into()),
                };
                if let Some(shown) = shown {
                    field.shape = field.shape.clone().shown_as(shown);
                    return;
                }
                ty = *target;
            }
            Type::Qualified { target, .. } => ty = *target,
            _ => return,
        }
    }
}
