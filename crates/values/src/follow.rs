//! The reads that fetch what a value points to. The decoder finds them again by their addresses.

use callscope_model::{Arm, BinaryOp, Expr, Location, Plan, Read, Shape, Storage, UnaryOp};

use crate::Options;
use crate::field::{add_read, needs_vector_registers, word_at};

/// Each read costs time at every call, so one value gets no more than this many.
const MAX_READS: usize = 12;
/// The most elements shown of a slice.
pub(crate) const MAX_ELEMENTS: u32 = 64;
/// The most elements whose own pointers are followed.
const MAX_FOLLOWED_ELEMENTS: u32 = 8;
pub(crate) const MAX_SLICE_BYTES: u32 = 1024;

/// Adds reads for the pointers that `shape` follows in the value at `location`.
pub(crate) fn pointers(plan: &mut Plan, shape: &Shape, location: &Location, options: &Options) {
    let part = Part { location, offset: 0, guard: None };
    Follower { plan, options, reads: 0 }.follow(shape, &part);
}

/// A part of a value.
#[derive(Clone)]
struct Part<'a> {
    location: &'a Location,
    offset: u64,
    /// The part exists only if this is not zero: it is in one case of a variant, or in an element
    /// that a slice may not have.
    guard: Option<Expr>,
}

impl Part<'_> {
    fn skip(&self, offset: u32) -> Self {
        Part { offset: self.offset + u64::from(offset), ..self.clone() }
    }

    fn word(&self, offset: u32) -> Option<Expr> {
        word_at(self.location, self.offset + u64::from(offset), 8)
    }

    /// `expr` if the part exists, and otherwise zero.
    fn guarded(&self, expr: Expr) -> Expr {
        match &self.guard {
            Some(guard) => Expr::select(guard.clone(), expr, Expr::Const(0)),
            None => expr,
        }
    }
}

struct Follower<'a> {
    plan: &'a mut Plan,
    options: &'a Options,
    reads: usize,
}

impl Follower<'_> {
    /// `None` if a pointer could not be followed, which the decoder shows as its address.
    fn follow(&mut self, shape: &Shape, part: &Part<'_>) -> Option<()> {
        if !has_pointers(shape) || self.reads == MAX_READS {
            return None;
        }
        let limit = self.options.string_limit;
        match shape {
            Shape::CString => {
                self.add(Read::Text { address: part.guarded(part.word(0)?), limit })?
            }
            Shape::Str { pointer, length } => {
                self.bytes(part, part.word(*pointer)?, part.word(*length)?, limit)?;
            }
            Shape::Wide { unit, text } => {
                let (address, size) = match **text {
                    Shape::Str { pointer, length } => {
                        let unit = Expr::Const((*unit).into());
                        (part.word(pointer)?, Expr::binary(BinaryOp::Mul, part.word(length)?, unit))
                    }
                    // No engine looks for a wide NUL, so the decoder does.
                    _ => (part.word(0)?, Expr::Const(limit.into())),
                };
                self.bytes(part, address, size, limit)?;
            }
            Shape::Slice { pointer, length, length_is_end, stride, element } => {
                let start = part.word(*pointer)?;
                let length = part.word(*length)?;
                let size = match (*length_is_end, *stride) {
                    (true, _) => Expr::binary(BinaryOp::Sub, length, start.clone()),
                    (false, 1) => length,
                    (false, _) => {
                        Expr::binary(BinaryOp::Mul, length, Expr::Const((*stride).into()))
                    }
                };
                self.slice(part, element, *stride, start, size)?;
            }
            Shape::Deref { size, target } => {
                let address = part.word(0)?;
                self.bytes(part, address.clone(), Expr::Const((*size).into()), *size)?;
                let location = &Location::Whole(Storage::Memory(address));
                self.follow(target, &Part { location, offset: 0, guard: part.guard.clone() });
            }
            Shape::OrErrno { otherwise, .. } => self.follow(otherwise, part)?,
            Shape::At { offset, shape } => self.follow(shape, &part.skip(*offset))?,
            Shape::Struct(members) | Shape::Tuple(members) => {
                for member in members.iter() {
                    self.follow(&member.shape, &part.skip(member.bit_offset / 8));
                }
            }
            Shape::Array { count, stride, element } => {
                for index in 0..(*count)?.min(MAX_FOLLOWED_ELEMENTS) {
                    self.follow(element, &part.skip(index.checked_mul(*stride)?));
                }
            }
            Shape::Variant { tag_offset, tag_size, arms } => {
                for arm in arms.iter() {
                    let Some(payload) = arm.payload.as_ref().filter(|shape| has_pointers(shape))
                    else {
                        continue;
                    };
                    let chosen = match tag_size {
                        0 => part.guard.clone(),
                        _ => Some(part.guarded(is_chosen(
                            arm,
                            arms,
                            tag(part, *tag_offset, *tag_size)?,
                        ))),
                    };
                    self.follow(payload, &Part { guard: chosen, ..part.clone() });
                }
            }
            _ => {}
        }
        Some(())
    }

    /// `size` bytes of elements from `start` on.
    fn slice(
        &mut self,
        part: &Part<'_>,
        element: &Shape,
        stride: u32,
        start: Expr,
        size: Expr,
    ) -> Option<()> {
        let most = if has_pointers(element) { MAX_FOLLOWED_ELEMENTS } else { MAX_ELEMENTS };
        let count = MAX_SLICE_BYTES.checked_div(stride)?.min(most);
        if count != 0 {
            self.bytes(part, start.clone(), size.clone(), count * stride)?;
        }
        let location = &Location::Whole(Storage::Memory(start));
        for offset in (0..count).map(|index| u64::from(index * stride)) {
            let exists = Expr::binary(BinaryOp::LtUnsigned, Expr::Const(offset), size.clone());
            self.follow(element, &Part { location, offset, guard: Some(part.guarded(exists)) })?;
        }
        Some(())
    }

    fn bytes(&mut self, part: &Part<'_>, address: Expr, length: Expr, limit: u32) -> Option<()> {
        self.add(Read::Bytes {
            address: part.guarded(address),
            length: part.guarded(length),
            limit,
        })
    }

    fn add(&mut self, read: Read) -> Option<()> {
        self.reads += 1;
        if !self.options.vector_registers && needs_vector_registers(&read) {
            return None;
        }
        add_read(self.plan, read)?;
        Some(())
    }
}

fn tag(part: &Part<'_>, offset: u32, size: u8) -> Option<Expr> {
    // The tags of a 16-byte enum differ in their low half.
    let size = size.next_power_of_two().min(8);
    match word_at(part.location, part.offset + u64::from(offset), size)? {
        word if size == 8 || matches!(word, Expr::Load(..)) => Some(word),
        word => Some(Expr::Unary(UnaryOp::ZeroExtend(size), word.into())),
    }
}

/// Not zero if `arm` is the one for this tag. For the default arm it may also be so for others,
/// whose reads are then not used.
fn is_chosen(arm: &Arm, arms: &[Arm], tag: Expr) -> Expr {
    if let Some(own) = arm.tag {
        return Expr::binary(BinaryOp::Eq, tag, Expr::Const(own as u64));
    }
    let others = || arms.iter().filter_map(|arm| arm.tag).map(|tag| tag as u64);
    let first = others().min().unwrap_or(0);
    let count = others().count() as u64;
    if others().all(|other| other - first < count) {
        let past_first = tag.offset(first.wrapping_neg() as i64);
        return Expr::binary(BinaryOp::LeUnsigned, Expr::Const(count), past_first);
    }
    // The other tags are scattered. Any bit that none of them has tells the default arm.
    let unused = !others().fold(0, |bits, other| bits | other);
    if unused & 1 == 1 {
        Expr::binary(BinaryOp::And, tag, Expr::Const(unused))
    } else {
        Expr::Const(1)
    }
}

/// Whether showing a value of this shape means reading memory that it points to.
pub fn has_pointers(shape: &Shape) -> bool {
    match shape {
        Shape::CString | Shape::Str { .. } | Shape::Slice { .. } | Shape::Deref { .. } => true,
        Shape::OrErrno { otherwise: inner, .. }
        | Shape::At { shape: inner, .. }
        | Shape::Wide { text: inner, .. }
        | Shape::Array { element: inner, .. } => has_pointers(inner),
        Shape::Struct(members) | Shape::Tuple(members) => {
            members.iter().any(|member| has_pointers(&member.shape))
        }
        Shape::Variant { arms, .. } => {
            arms.iter().filter_map(|arm| arm.payload.as_ref()).any(has_pointers)
        }
        _ => false,
    }
}
