//! Turns the bytes of a record into values.
//!
//! Shapes and records may both come from a damaged recording, so nothing here panics, and the work
//! spent on one value is bounded.

mod bytes;
mod float;
mod printf;
mod readings;
mod scalar;
#[cfg(test)]
mod tests;
mod wide;

use self::bytes::{Assembled, Bytes, NOT_RECORDED, UNREADABLE, Why, shortfall};
pub use self::readings::{ReadMap, Readings};
use crate::record::{Reading, Status};
use crate::{Arm, Field, FloatFormat, Member, Piece, Shape, Source, Value};

/// Gives the source name of the function that holds a run-time address, and the offset into it.
pub type NameCode<'a> = dyn FnMut(u64) -> Option<(String, u64)> + 'a;

const MAX_DEPTH: u32 = 32;
/// One unit is about the work of decoding one integer.
const FUEL: usize = 1 << 16;
const TOO_COMPLEX: Why = "too complex to show";

/// The value of `field` in one record.
#[inline(always)]
pub fn decode(field: &Field, readings: &Readings<'_>, name_code: &mut NameCode<'_>) -> Value {
    // Most values are one number in one register.
    if let Source::Pieces(pieces) = &field.source
        && let [Piece::Read { read, offset: 0, size }] = pieces[..]
        && let Some(word) = readings.word(read)
        && scalar::size(&field.shape).is_some_and(|needed| u32::from(needed) <= size.min(8))
        && let Some(value) = scalar::decode(&field.shape, word.into())
    {
        return value;
    }
    decode_any(field, readings, name_code)
}

#[inline(never)]
fn decode_any(field: &Field, readings: &Readings<'_>, name_code: &mut NameCode<'_>) -> Value {
    Decoder { readings, name_code, fuel: FUEL, depth: 0 }.field(field)
}

struct Decoder<'a, 'b> {
    readings: &'a Readings<'a>,
    name_code: &'a mut NameCode<'b>,
    fuel: usize,
    depth: u32,
}

impl<'a> Decoder<'a, '_> {
    fn field(&mut self, field: &Field) -> Value {
        match &field.source {
            Source::Unavailable(why) => unavailable(why),
            Source::Pieces(pieces) => {
                self.value(&field.shape, Assembled::new(pieces, self.readings).bytes())
            }
            Source::Whole(read) => match self.readings.get(*read) {
                Some(reading) => self.whole(&field.shape, reading),
                None => unavailable(NOT_RECORDED),
            },
        }
    }

    /// A value that is all of one read, whose status says whether it was cut short.
    fn whole(&mut self, shape: &Shape, reading: Reading<'_>) -> Value {
        let bytes = Bytes::new(reading.bytes, shortfall(reading.status));
        match (shape, reading.status, reading.address) {
            (Shape::Stack, Status::RawStack, _) => unavailable("the stack was not unwound"),
            (_, Status::NoAddress, _) | (_, Status::Fault, None) => unavailable(UNREADABLE),
            (Shape::Buffer | Shape::CharArray { .. }, _, Some(0)) => Value::Null,
            (_, Status::Fault, Some(address)) if reading.bytes.is_empty() => unreadable(address),
            (Shape::CharArray { .. }, _, _) if !reading.bytes.contains(&0) => {
                self.whole(&Shape::Buffer, reading)
            }
            (_, status, _) => {
                let mut value = self.value(shape, bytes);
                if let Shape::Buffer | Shape::Stack | Shape::Array { count: None, .. } = shape
                    && let Value::Text { cut, .. } | Value::List { cut, .. } = &mut value
                {
                    *cut |= status != Status::Whole;
                }
                value
            }
        }
    }

    fn value(&mut self, shape: &Shape, bytes: Bytes<'_>) -> Value {
        self.depth += 1;
        let value = self.try_value(shape, bytes).unwrap_or_else(unavailable);
        self.depth -= 1;
        value
    }

    fn try_value(&mut self, shape: &Shape, bytes: Bytes<'_>) -> Result<Value, Why> {
        self.spend(match shape {
            _ if self.depth > MAX_DEPTH => return Err(TOO_COMPLEX),
            Shape::Float(FloatFormat::X87 | FloatFormat::Quad) => 256,
            Shape::Enum { names, .. } | Shape::Flags { names, .. } => 1 + names.len() / 64,
            Shape::Variant { arms, .. } => 1 + arms.len() / 64,
            _ => 1,
        })?;
        Ok(match shape {
            Shape::Unavailable(why) => unavailable(why),
            Shape::OrErrno { size, otherwise } => {
                match scalar::extend(bytes.unsigned(*size)?, 8 * u32::from(*size), true) as i128 {
                    error @ -4095..0 => Value::Errno(error as i32),
                    _ => self.value(otherwise, bytes),
                }
            }
            Shape::FunctionPointer => {
                let address = bytes.word(0)?;
                match (address != 0).then(|| (self.name_code)(address)).flatten() {
                    Some((name, 0)) => Value::Name(name),
                    _ => scalar::pointer(address),
                }
            }
            Shape::CodeAddress => {
                let address = bytes.word(0)?;
                // A call that does not return may be the last instruction of its function.
                match address.checked_sub(1).and_then(|call| (self.name_code)(call)) {
                    Some((name, at)) => Value::Name(format!("{name}+{:#x}", at.wrapping_add(1))),
                    None => scalar::pointer(address),
                }
            }
            Shape::Stack => self.list(&Shape::CodeAddress, 8, None, bytes),
            Shape::CString => self.c_string(bytes.word(0)?)?,
            Shape::CharArray { size } => {
                let (known, why) = bytes.known();
                let known = &known[..known.len().min(*size as usize)];
                match known.iter().position(|byte| *byte == 0) {
                    Some(end) => self.text(&known[..end], false)?,
                    None if known.is_empty() && *size != 0 => return Err(why),
                    None => self.text(known, known.len() < *size as usize)?,
                }
            }
            Shape::Buffer => match bytes.known() {
                ([], UNREADABLE) => return Err(UNREADABLE),
                (known, _) => self.text(known, false)?,
            },
            Shape::Str { pointer, length } => {
                self.str(bytes.word(*pointer)?, bytes.word(*length)?)?
            }
            Shape::Slice { pointer, length, length_is_end, stride, element } => {
                let address = bytes.word(*pointer)?;
                let mut count = bytes.word(*length)?;
                if *length_is_end {
                    count = count.wrapping_sub(address) / u64::from(*stride).max(1);
                }
                self.slice(element, *stride, address, count)?
            }
            Shape::Wide { unit: unit @ (2 | 4), text } => self.wide_text(*unit, text, bytes)?,
            Shape::Device => {
                let number = bytes.unsigned(4)?;
                Value::Name(format!("{},{}", number >> 20, number & 0xf_ffff))
            }
            Shape::Ipv4 => {
                let octets = (bytes.unsigned(4)? as u32).to_le_bytes();
                Value::Name(std::net::Ipv4Addr::from(octets).to_string())
            }
            Shape::Ipv6 => {
                let octets = bytes.unsigned(16)?.to_le_bytes();
                Value::Name(std::net::Ipv6Addr::from(octets).to_string())
            }
            Shape::Described { data, shown } => {
                match (self.value(data, bytes), self.value(shown, bytes)) {
                    (data, Value::Unavailable(_)) => data,
                    (data, shown) => Value::Described { data: data.into(), shown: shown.into() },
                }
            }
            Shape::BigEndian { size, shape } => {
                let reversed = bytes.unsigned(*size)?.to_be_bytes();
                let own = &reversed[reversed.len().saturating_sub(usize::from(*size))..];
                self.value(shape, Bytes::new(own, NOT_RECORDED))
            }
            Shape::Deref { size, target } => self.deref(target, *size, bytes.word(0)?)?,
            Shape::Error(shape) | Shape::Optional(shape) => self.value(shape, bytes),
            Shape::Formatted { integers, floats } => self.formatted(*integers, *floats, bytes)?,
            Shape::Dynamic => {
                let heap = self.readings.bytes_at(0).map_or(&[][..], |heap| heap.bytes);
                crate::dynamic::decode(bytes.word(0)?, heap).ok_or(NOT_RECORDED)?
            }
            Shape::At { offset, shape } => self.value(shape, bytes.skip(*offset as usize)),
            Shape::Struct(members) => {
                self.spend(members.len())?;
                let named = |member: &Member| (member.name.clone(), self.member(member, bytes));
                Value::Struct(members.iter().map(named).collect())
            }
            Shape::Tuple(members) => {
                self.spend(members.len())?;
                let items = members.iter().map(|member| self.member(member, bytes)).collect();
                Value::List { items, cut: false }
            }
            Shape::Array { count, stride, element } => {
                self.list(element, *stride, count.map(u64::from), bytes)
            }
            Shape::Variant { tag_offset, tag_size, arms } => {
                self.variant(arms, bytes.skip(*tag_offset as usize).unsigned(*tag_size)?, bytes)?
            }
            _ => {
                let bits = bytes.unsigned(scalar::size(shape).unwrap_or(0))?;
                scalar::decode(shape, bits).ok_or(TOO_COMPLEX)?
            }
        })
    }

    fn member(&mut self, member: &Member, bytes: Bytes<'_>) -> Value {
        let bytes = bytes.skip(member.bit_offset as usize / 8);
        let Some(width) = member.bit_size.map(u32::from) else {
            return self.value(&member.shape, bytes);
        };
        let shift = member.bit_offset % 8;
        let bits = match bytes.unsigned((shift + width).div_ceil(8) as u8) {
            Ok(_) if shift + width > 128 => return unavailable(TOO_COMPLEX),
            Ok(bits) => scalar::extend(bits >> shift, width, scalar::is_signed(&member.shape)),
            Err(why) => return unavailable(why),
        };
        self.value(&member.shape, Bytes::new(&bits.to_le_bytes(), NOT_RECORDED))
    }

    fn variant(&mut self, arms: &[Arm], tag: u128, bytes: Bytes<'_>) -> Result<Value, Why> {
        let with_tag = |tag| arms.iter().find(|arm| arm.tag == tag);
        let arm = with_tag(Some(tag)).or_else(|| with_tag(None)).ok_or("not a valid variant")?;
        let payload = arm.payload.as_ref().map(|shape| self.value(shape, bytes));
        Ok(match payload {
            _ if arm.name.is_empty() => payload.unwrap_or(Value::Null),
            Some(payload) => Value::Struct(vec![(arm.name.clone(), payload)]),
            None => Value::Name(arm.name.to_string()),
        })
    }

    /// As many of `count` elements as were captured.
    fn list(&mut self, element: &Shape, stride: u32, count: Option<u64>, bytes: Bytes) -> Value {
        let stride = stride as usize;
        let held = bytes.len().checked_div(stride).unwrap_or(0) as u64;
        let count = count.unwrap_or(held);
        let mut items = Vec::new();
        while (items.len() as u64) < count.min(held) && self.fuel != 0 {
            items.push(self.value(element, bytes.skip(items.len() * stride)));
        }
        Value::List { cut: (items.len() as u64) < count, items }
    }

    fn c_string(&mut self, address: u64) -> Result<Value, Why> {
        self.spend(self.readings.count())?;
        match self.readings.text_at(address) {
            _ if address == 0 => Ok(Value::Null),
            None => Ok(scalar::pointer(address)),
            Some(text) if is_unreadable(text) => Ok(unreadable(address)),
            Some(text) => self.text(text.bytes, text.status != Status::Whole),
        }
    }

    fn str(&mut self, address: u64, length: u64) -> Result<Value, Why> {
        if length == 0 {
            return self.text(&[], false);
        }
        self.behind(address, |decoder, text| {
            let held = length.min(text.bytes.len() as u64);
            decoder.text(&text.bytes[..held as usize], held < length)
        })
    }

    fn wide_text(&mut self, unit: u8, held_as: &Shape, bytes: Bytes<'_>) -> Result<Value, Why> {
        let show = |decoder: &mut Self, units: &[u8], cut| {
            decoder.spend(units.len() / 4)?;
            Ok(Value::Text { bytes: wide::to_utf8(units, unit), cut })
        };
        match *held_as {
            Shape::CString => self.behind(bytes.word(0)?, |decoder, memory| {
                let whole = wide::before_nul(memory.bytes, unit);
                show(decoder, whole.unwrap_or(memory.bytes), whole.is_none())
            }),
            Shape::CharArray { size } => {
                let (known, why) = bytes.known();
                let known = &known[..known.len().min(size as usize)];
                match wide::before_nul(known, unit) {
                    Some(whole) => show(self, whole, false),
                    None if known.is_empty() && size != 0 => Err(why),
                    None => show(self, known, known.len() < size as usize),
                }
            }
            Shape::Str { pointer, length } => {
                let size = bytes.word(length)?.saturating_mul(unit.into());
                if size == 0 {
                    return show(self, &[], false);
                }
                self.behind(bytes.word(pointer)?, |decoder, memory| {
                    let held = size.min(memory.bytes.len() as u64);
                    show(decoder, &memory.bytes[..held as usize], held < size)
                })
            }
            _ => Err(TOO_COMPLEX),
        }
    }

    fn slice(&mut self, element: &Shape, stride: u32, at: u64, count: u64) -> Result<Value, Why> {
        if count == 0 || stride == 0 {
            return Ok(Value::List { items: Vec::new(), cut: count != 0 });
        }
        self.behind(at, |decoder, memory| {
            Ok(decoder.list(element, stride, Some(count), Bytes::new(memory.bytes, NOT_RECORDED)))
        })
    }

    fn deref(&mut self, target: &Shape, size: u32, address: u64) -> Result<Value, Why> {
        self.behind(address, |decoder, memory| {
            let held = &memory.bytes[..memory.bytes.len().min(size as usize)];
            Ok(decoder.value(target, Bytes::new(held, shortfall(memory.status))))
        })
    }

    /// Shows the memory at `address` if the record has it, and else the pointer.
    fn behind(
        &mut self,
        address: u64,
        show: impl FnOnce(&mut Self, Reading<'a>) -> Result<Value, Why>,
    ) -> Result<Value, Why> {
        self.spend(self.readings.count())?;
        match self.readings.bytes_at(address) {
            _ if address == 0 => Ok(Value::Null),
            Some(memory) if is_unreadable(memory) => Ok(unreadable(address)),
            Some(memory) if !memory.bytes.is_empty() => show(self, memory),
            _ => Ok(scalar::pointer(address)),
        }
    }

    fn text(&mut self, bytes: &[u8], cut: bool) -> Result<Value, Why> {
        self.spend(bytes.len() / 16)?;
        Ok(Value::Text { bytes: bytes.to_vec(), cut })
    }

    fn spend(&mut self, work: usize) -> Result<(), Why> {
        let left = self.fuel.checked_sub(work);
        self.fuel = left.unwrap_or(0);
        left.map(drop).ok_or(TOO_COMPLEX)
    }
}

fn is_unreadable(reading: Reading<'_>) -> bool {
    reading.status == Status::Fault && reading.bytes.is_empty()
}

fn unreadable(address: u64) -> Value {
    Value::Unavailable(format!("{UNREADABLE} at {address:#x}"))
}

fn unavailable(why: &str) -> Value {
    Value::Unavailable(why.to_owned())
}
