//! How rustc represents a value when it passes one. None of this is specified, so it is only a
//! prediction, to be confirmed from a function's code.

use callscope_model::{Aggregate, Encoding, Type, TypeId, TypeMember, TypeSource, VariantPart};

use crate::types::{MAX_DEPTH, size_of, strip};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Scalar {
    pub offset: u32,
    pub size: u32,
    pub is_float: bool,
    /// Only its lowest bit is passed.
    pub is_bit: bool,
}

/// The one or two scalars that a value is passed as. `None` if it is passed as a block of memory.
pub(crate) fn scalars(types: &dyn TypeSource, ty: TypeId) -> Option<Vec<Scalar>> {
    Flattener { types, visits: 0 }.flatten(ty, 0)
}

struct Flattener<'a> {
    types: &'a dyn TypeSource,
    visits: usize,
}

impl Flattener<'_> {
    fn flatten(&mut self, ty: TypeId, offset: u32) -> Option<Vec<Scalar>> {
        self.visits += 1;
        let size = u32::try_from(size_of(self.types, ty)?).ok()?;
        let scalar = |is_float, is_bit| Some(vec![Scalar { offset, size, is_float, is_bit }]);
        match &*strip(self.types, ty) {
            _ if size == 0 => Some(Vec::new()),
            _ if size > 32 || self.visits > 8 * MAX_DEPTH => None,
            Type::Base { encoding, .. } => {
                scalar(*encoding == Encoding::Float, *encoding == Encoding::Bool)
            }
            Type::Enum { values, .. } => {
                scalar(false, size == 1 && values.iter().all(|(value, _)| *value <= 1))
            }
            Type::Pointer { .. } => scalar(false, false),
            Type::Aggregate(Aggregate { variants: Some(variants), .. }) => {
                self.enumeration(variants, offset, size)
            }
            Type::Aggregate(aggregate) if aggregate.is_union => {
                let mut all = self.each(&aggregate.members, offset)?;
                all.dedup();
                if all.len() == 1 { all.pop() } else { None }
            }
            Type::Aggregate(aggregate) => self.structure(aggregate, offset, size),
            _ => None,
        }
    }

    /// The scalars of each member that has a size.
    fn each(&mut self, members: &[TypeMember], offset: u32) -> Option<Vec<Vec<Scalar>>> {
        let flatten = |member: &TypeMember| {
            self.flatten(member.ty, offset.checked_add(u32::try_from(member.bit_offset / 8).ok()?)?)
        };
        let mut all: Vec<Vec<Scalar>> = members.iter().map(flatten).collect::<Option<_>>()?;
        all.retain(|scalars| !scalars.is_empty());
        Some(all)
    }

    fn structure(&mut self, aggregate: &Aggregate, offset: u32, size: u32) -> Option<Vec<Scalar>> {
        let mut scalars = self.each(&aggregate.members, offset)?.concat();
        scalars.sort_by_key(|scalar| scalar.offset);
        fills(&scalars, offset, size).then_some(scalars)
    }

    fn enumeration(
        &mut self,
        variants: &VariantPart,
        offset: u32,
        size: u32,
    ) -> Option<Vec<Scalar>> {
        let mut payloads = Vec::new();
        for (_, case) in &variants.cases {
            let Type::Aggregate(body) = &*strip(self.types, case.ty) else { return None };
            let mut scalars = self.each(&body.members, offset)?.concat();
            scalars.sort_by_key(|scalar| scalar.offset);
            if !scalars.is_empty() {
                payloads.push(scalars);
            }
        }
        let is_bit = payloads.iter().flatten().all(|scalar| scalar.is_bit);
        payloads.iter_mut().flatten().for_each(|scalar| scalar.is_bit = false);
        payloads.dedup();
        let mut scalars = payloads.pop().unwrap_or_default();
        // Without a default case the tag has its own place. Otherwise it is in the payload's niche.
        if let Some(tag) = &variants.tag
            && variants.cases.iter().all(|(tag, _)| tag.is_some())
        {
            let [mut tag] = self.each(std::slice::from_ref(tag), offset)?.concat()[..] else {
                return None;
            };
            tag.is_bit = tag.size == 1 && variants.cases.iter().all(|(value, _)| *value <= Some(1));
            scalars.iter_mut().for_each(|scalar| scalar.is_bit = is_bit);
            scalars.insert(0, tag);
        }
        (payloads.is_empty() && fills(&scalars, offset, size)).then_some(scalars)
    }
}

/// Whether the scalars lie as one or two would on their own, with nothing else in the value.
fn fills(scalars: &[Scalar], offset: u32, size: u32) -> bool {
    match scalars {
        [only] => only.offset == offset && only.size == size,
        [first, second] => {
            let start = first.size.next_multiple_of(second.size);
            first.offset == offset
                && second.offset.checked_sub(offset) == Some(start)
                && (start + second.size).next_multiple_of(first.size) == size
        }
        _ => false,
    }
}
