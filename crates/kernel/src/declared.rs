//! Types from C declarations, which is all that syscalls and tracepoints have.

use std::sync::Arc;

use callscope_model::{Encoding, Type, TypeId, TypeSource};

use crate::btf::Btf;

/// BTF's ids have 32 bits, so these cannot clash with them.
const FIRST_ID: u64 = 1 << 32;

/// Splits `const char *name` into the type and the name.
pub fn split_declaration(declaration: &str) -> (&str, &str) {
    let start = declaration.rfind([' ', '*']).map_or(0, |at| at + 1);
    (declaration[..start].trim(), &declaration[start..])
}

/// The size and the sign of a C integer type, or of one of the kernel's short names for them.
pub fn integer(name: &str) -> Option<(u8, bool)> {
    Some(match name.trim_start_matches("const ").trim_start_matches('_') {
        "char" | "s8" => (1, true),
        "unsigned char" | "u8" | "uint8_t" => (1, false),
        "short" | "s16" => (2, true),
        "unsigned short" | "u16" | "uint16_t" => (2, false),
        "int" | "s32" => (4, true),
        "unsigned int" | "unsigned" | "u32" | "uint32_t" => (4, false),
        "long" | "long long" | "s64" => (8, true),
        "unsigned long" | "unsigned long long" | "size_t" | "u64" | "uint64_t" => (8, false),
        _ => return None,
    })
}

/// Types made from declarations, on top of those in BTF.
pub struct Declared {
    btf: Option<Arc<Btf>>,
    own: Vec<Arc<Type>>,
}

impl Declared {
    pub fn new(btf: Option<Arc<Btf>>) -> Declared {
        Declared { btf, own: Vec::new() }
    }

    /// A type without array bounds. What it names is `void` if nothing defines it.
    pub fn declare(&mut self, text: &str) -> TypeId {
        let text = text.trim();
        if let Some(pointee) = text.strip_suffix('*') {
            let target = self.declare(pointee);
            return self.add(Type::Pointer { name: None, target });
        }
        if let Some(bare) = text.strip_prefix("const ").or_else(|| text.strip_suffix("const")) {
            let target = self.declare(bare);
            return self.add(Type::Qualified { qualifier: "const".into(), target });
        }
        match integer(text) {
            Some((size, signed)) => self.integer(text, size, signed),
            None => self.find(text).unwrap_or(TypeId::VOID),
        }
    }

    pub fn integer(&mut self, name: &str, size: u8, signed: bool) -> TypeId {
        let encoding = match (name, signed) {
            ("char", _) => Encoding::SignedChar,
            ("bool", _) => Encoding::Bool,
            (_, true) => Encoding::Signed,
            (_, false) => Encoding::Unsigned,
        };
        self.add(Type::Base { name: name.into(), size: size.into(), encoding })
    }

    pub fn add(&mut self, ty: Type) -> TypeId {
        self.own.push(Arc::new(ty));
        TypeId(FIRST_ID + self.own.len() as u64 - 1)
    }
}

impl TypeSource for Declared {
    fn get(&self, id: TypeId) -> Arc<Type> {
        let own = id.0.checked_sub(FIRST_ID).and_then(|index| self.own.get(index as usize));
        let in_btf = || Some(self.btf.as_ref()?.get(id));
        own.cloned().or_else(in_btf).unwrap_or_else(|| Arc::new(Type::Void))
    }

    fn find(&self, name: &str) -> Option<TypeId> {
        self.btf.as_ref()?.find(name)
    }
}
