//! A fast path for the commonest values: an integer or a pointer that is one word of a record.
//!
//! It gives what [`callscope_model::decode`] would. Where each value is and how wide it is are
//! worked out once for a site, and values are made where they are to stay: moving one that has just
//! been made stalls the processor.

use std::mem::ManuallyDrop;

use callscope_model::{Field, Piece, Plan, Read, Shape, Source, Value, record};

/// The most values that a site can have, and take this path.
const MOST: usize = 6;

#[derive(Clone, Copy)]
enum Kind {
    Signed,
    Unsigned,
    Hex,
    Pointer,
}

/// How to decode one value.
#[derive(Clone, Copy)]
struct Number {
    /// Its index in a payload.
    word: u16,
    /// How many high bits of that word are no part of it.
    spare_bits: u8,
    kind: Kind,
}

impl Number {
    /// `field` is made for the plan `wanted`, and is to be found in the records of `written`.
    fn of(field: &Field, wanted: &Plan, written: &Plan) -> Option<Number> {
        let Source::Pieces(pieces) = &field.source else { return None };
        let [Piece::Read { read, offset: 0, size: available }] = pieces[..] else { return None };
        let (kind, size) = match field.shape {
            Shape::Int { size, signed: true } => (Kind::Signed, size),
            Shape::Int { size, signed: false } => (Kind::Unsigned, size),
            Shape::Hex { size } => (Kind::Hex, size),
            Shape::Pointer => (Kind::Pointer, 8),
            _ => return None,
        };
        let read = wanted.reads.get(read)?;
        let is_sure = matches!(read, Read::Word(expr) if !expr.can_fault());
        if !is_sure || !(1..=available.min(8)).contains(&size.into()) {
            return None;
        }
        let before = written.reads.iter().position(|other| other == read)?;
        let word = fixed_length(&written.reads[..before])?.try_into().ok()?;
        Some(Number { word, spare_bits: 64 - 8 * size, kind })
    }

    /// Hands the value to `put`, in a separate copy of it for each kind.
    #[inline(always)]
    fn decode(self, payload: &[u64], mut put: impl FnMut(Value)) {
        let word = payload.get(usize::from(self.word)).copied().unwrap_or(0);
        let high = word << self.spare_bits;
        match self.kind {
            Kind::Signed => put(Value::Signed((high.cast_signed() >> self.spare_bits).into())),
            Kind::Unsigned => put(Value::Unsigned((high >> self.spare_bits).into())),
            Kind::Hex => put(Value::Hex(high >> self.spare_bits)),
            Kind::Pointer if word == 0 => put(Value::Null),
            Kind::Pointer => put(Value::Pointer(word)),
        }
    }
}

/// The words that these reads take, unless that varies.
pub(crate) fn fixed_length(reads: &[Read]) -> Option<usize> {
    reads.iter().map(record::words_of).map(|(fixed, more)| (more == 0).then_some(fixed)).sum()
}

/// Room for the named values of one event. Numbers own no memory, so it needs no dropping.
pub(crate) struct Room<'a>(ManuallyDrop<[(&'a str, Value); MOST]>);

impl Room<'_> {
    #[inline(always)]
    pub fn new() -> Self {
        Room(ManuallyDrop::new([const { ("", Value::Null) }; MOST]))
    }
}

/// How to decode all the values of one site.
pub(crate) struct Numbers {
    /// A shorter payload is malformed, and lacks some of them.
    least_words: usize,
    args: [Option<Number>; MOST],
    result: Option<Number>,
}

impl Numbers {
    /// `None` unless every field is a number. They are made for the plan `wanted`.
    pub fn of(
        args: &[Field],
        result: Option<&Field>,
        wanted: &Plan,
        written: &Plan,
    ) -> Option<Numbers> {
        let mut numbers = Numbers { least_words: 0, args: [None; MOST], result: None };
        for (index, field) in args.iter().enumerate() {
            *numbers.args.get_mut(index)? = Some(Number::of(field, wanted, written)?);
        }
        if let Some(field) = result {
            numbers.result = Some(Number::of(field, wanted, written)?);
        }
        numbers.least_words = written.reads.iter().map(|read| record::words_of(read).0).sum();
        Some(numbers)
    }

    #[inline(always)]
    pub fn are_in(&self, payload: &[u64]) -> bool {
        payload.len() >= self.least_words
    }

    /// `fields` are those that it was made of.
    #[inline(always)]
    pub fn decode_args<'a, 'b>(
        &self,
        fields: &'a [Field],
        payload: &[u64],
        room: &'b mut Room<'a>,
    ) -> &'b [(&'a str, Value)] {
        let args = &mut room.0[..fields.len().min(MOST)];
        for ((field, number), (name, place)) in fields.iter().zip(&self.args).zip(&mut *args) {
            *name = &field.name;
            if let Some(number) = number {
                number.decode(payload, |value| std::mem::forget(std::mem::replace(place, value)));
            }
        }
        args
    }

    /// `place` must be empty.
    #[inline(always)]
    pub fn decode_result(&self, payload: &[u64], place: &mut Option<Value>) {
        if let Some(number) = self.result {
            number.decode(payload, |value| std::mem::forget(place.replace(value)));
        }
    }
}

#[cfg(test)]
mod tests {
    use callscope_model::{Expr, Readings, decode};

    use super::*;

    fn field(shape: Shape, read: usize) -> Field {
        let source = Source::Pieces([Piece::Read { read, offset: 0, size: 8 }].into());
        Field { name: "n".into(), shape, source }
    }

    fn plan(reads: impl Into<Vec<Read>>) -> Plan {
        Plan { reads: reads.into(), ..Plan::default() }
    }

    #[test]
    fn every_kind_and_size_is_decoded_as_by_the_general_path() {
        let plan = plan([Read::Word(Expr::ReturnAddress), Read::Word(Expr::Argument(0))]);
        for size in [1, 2, 4, 8] {
            let int = |signed| Shape::Int { size, signed };
            let shapes = [int(true), int(false), Shape::Hex { size }, Shape::Pointer];
            let fields = shapes.map(|shape| field(shape, 1));
            let numbers = Numbers::of(&fields, Some(&fields[0]), &plan, &plan).unwrap();
            for word in [0, 1, 0x7f, 0x80, 0xffff_8000, 0x8123_4567_89ab_cdef, u64::MAX] {
                let payload = [0, 0x5555, word];
                let general = |field| decode(field, &Readings::new(&plan, &payload), &mut |_| None);
                let expected = fields.each_ref().map(|field| ("n", general(field)));
                assert_eq!(numbers.decode_args(&fields, &payload, &mut Room::new()), expected);
                let mut result = None;
                numbers.decode_result(&payload, &mut result);
                assert_eq!(result.as_ref(), Some(&expected[0].1));
            }
            assert!(numbers.are_in(&[0; 3]) && !numbers.are_in(&[0; 2]));
        }
    }

    #[test]
    fn a_value_that_may_fault_or_has_no_fixed_place_takes_the_general_path() {
        let text = Read::Text { address: Expr::Argument(0), limit: 64 };
        let plan = plan([Read::Word(Expr::ReturnAddress), text, Read::Word(Expr::Argument(1))]);
        for read in [0, 2] {
            assert!(Numbers::of(&[field(Shape::Pointer, read)], None, &plan, &plan).is_none());
        }
    }
}
