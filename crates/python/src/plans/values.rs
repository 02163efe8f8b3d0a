//! The steps that copy a Python object.
//!
//! They run between two bytecodes, in the thread that holds the GIL, so every object is whole. Only
//! the exact built-in types are read. A subclass can mean anything, and is shown as its type.

use callscope_model::{BinaryOp, Expr, Read, Step, dynamic};

use super::{
    FIRST_FREE, Planner, add, and, element, equal, field, select, shift_right, times, word,
};
use crate::raw::{MOST_ITEMS, tag};
use crate::release::offset;

/// The locals.
const OBJECT: u8 = FIRST_FREE;
const TYPE: u8 = FIRST_FREE + 1;
const CONTAINER: u8 = FIRST_FREE + 2;
const INDEX: u8 = FIRST_FREE + 3;
const ITEMS: u8 = FIRST_FREE + 4;
const HALF: u8 = FIRST_FREE + 5;

/// The bits of a string's `state`.
const KIND_SHIFT: u64 = 2;
const KIND_MASK: u64 = 7;
const COMPACT: u64 = 1 << 5;
pub(super) const ASCII: u64 = 1 << 6;
/// An `lv_tag` has a sign in its low bits, and the count of digits above these.
const SIGN_BITS: u64 = 3;
const SIGN_MASK: u64 = 3;
const NEGATIVE: u64 = 2;

/// The most bytes that are copied of one object.
#[derive(Clone, Copy)]
struct Limits {
    text: u32,
    digits: u32,
    type_name: u32,
}

const WHOLE: Limits = Limits { text: 256, digits: 64, type_name: 64 };
const IN_BRIEF: Limits = Limits { text: 32, digits: 20, type_name: 40 };

impl Planner<'_> {
    /// An argument or a result.
    pub(super) fn value(&self, address: Expr) -> Vec<Step> {
        let objects = &self.interpreter.objects;
        let object = Expr::Local(OBJECT);
        let mut unwrap = vec![word(tag::CELL)];
        unwrap.extend(look_at(field(&object, offset::CELL_CONTENT)));

        let tuple_items = object.clone().offset(self.interpreter.release.tuple_items);
        let is_list = is(&objects.list);
        let items = select(is_list.clone(), field(&object, offset::LIST_ITEMS), tuple_items);
        let is_sequence = select(is_list, Expr::Const(1), is(&objects.tuple));
        // The dictionary of an instance keeps its values apart from its keys.
        let is_combined = equal(field(&object, offset::MA_VALUES), Expr::Const(0));
        let containers = vec![
            (is_sequence, self.sequence(items)),
            (select(is(&objects.dict), is_combined, Expr::Const(0)), self.dict()),
        ];

        let mut steps = look_at(address);
        steps.push(Step::If(is(&objects.cell), unwrap, Vec::new()));
        steps.extend(self.by_type(WHOLE, containers));
        steps
    }

    /// An object that is expected to be a string.
    pub(super) fn name(&self, address: Expr, limit: u32) -> Vec<Step> {
        let mut steps = look_at(address);
        steps.push(Step::If(self.is_string(), self.string(limit), vec![word(tag::ABSENT)]));
        steps
    }

    /// Writes the object that was looked at, by the first of the cases whose test it passes.
    fn by_type(&self, limits: Limits, more_cases: Vec<(Expr, Vec<Step>)>) -> Vec<Step> {
        let objects = &self.interpreter.objects;
        let object = Expr::Local(OBJECT);
        let is_true = equal(object.clone(), objects.true_.clone());
        let truth = select(is_true, Expr::Const(dynamic::TRUE), Expr::Const(dynamic::FALSE));
        let bytes = Read::Bytes {
            address: object.clone().offset(offset::BYTES_TEXT),
            length: field(&object, offset::OB_SIZE),
            limit: limits.text,
        };
        let float = Step::Word(field(&object, offset::FLOAT_VALUE));
        let mut cases = vec![
            (is(&objects.int), self.integer(limits.digits)),
            (equal(object.clone(), objects.none.clone()), vec![word(dynamic::NULL)]),
            (self.is_string(), self.string(limits.text)),
            (is(&objects.bool), vec![Step::Word(truth)]),
            (is(&objects.float), vec![word(tag::FLOAT), float]),
            (is(&objects.bytes), vec![word(tag::BYTES), Step::Copy(bytes)]),
            (equal(object, Expr::Const(0)), vec![word(tag::ABSENT)]),
        ];
        cases.extend(more_cases);
        let other = vec![word(tag::OBJECT), type_name(&Expr::Local(TYPE), limits.type_name)];
        cases.into_iter().rfold(other, |rest, (test, steps)| vec![Step::If(test, steps, rest)])
    }

    fn integer(&self, limit: u32) -> Vec<Step> {
        let object = Expr::Local(OBJECT);
        let size = field(&object, offset::OB_SIZE);
        let minus = |left, right| Expr::binary(BinaryOp::Sub, Expr::Const(left), right);
        let below = |value, bound| Expr::binary(BinaryOp::LtUnsigned, value, Expr::Const(bound));
        // `sign` is -1, 0 or 1 for a number that has at most one digit.
        let (is_small, sign, is_negative, count);
        if self.interpreter.release.has_tagged_ints {
            is_small = below(size.clone(), 2 << SIGN_BITS);
            sign = minus(1, and(size.clone(), SIGN_MASK));
            is_negative = equal(and(size.clone(), SIGN_MASK), Expr::Const(NEGATIVE));
            count = shift_right(size, SIGN_BITS);
        } else {
            is_small = below(size.clone().offset(1), 3);
            sign = size.clone();
            is_negative = Expr::binary(BinaryOp::LtSigned, size.clone(), Expr::Const(0));
            count = select(is_negative.clone(), minus(0, size.clone()), size);
        }
        let digits = object.offset(offset::INT_DIGITS);
        let value = Expr::binary(BinaryOp::Mul, sign, digits.clone().load(4));
        let large = vec![
            word(tag::INT),
            Step::Word(is_negative),
            Step::Copy(Read::Bytes { address: digits, length: times(count, 4), limit }),
        ];
        vec![Step::If(is_small, vec![Step::Word(dynamic::integer_expr(value))], large)]
    }

    fn is_string(&self) -> Expr {
        let is_compact = and(state(&Expr::Local(OBJECT)), COMPACT);
        select(is(&self.interpreter.objects.str), is_compact, Expr::Const(0))
    }

    fn string(&self, limit: u32) -> Vec<Step> {
        let release = self.interpreter.release;
        let object = Expr::Local(OBJECT);
        let width = and(shift_right(state(&object), KIND_SHIFT), KIND_MASK);
        let address = select(
            and(state(&object), ASCII),
            object.clone().offset(release.ascii_text),
            object.clone().offset(release.other_text),
        );
        let length = Expr::binary(BinaryOp::Mul, field(&object, offset::STR_LENGTH), width.clone());
        vec![word(tag::STR), Step::Word(width), Step::Copy(Read::Bytes { address, length, limit })]
    }

    fn item(&self, address: Expr) -> Vec<Step> {
        let mut steps = look_at(address);
        steps.extend(self.by_type(IN_BRIEF, Vec::new()));
        steps
    }

    fn sequence(&self, items: Expr) -> Vec<Step> {
        let count = field(&Expr::Local(CONTAINER), offset::OB_SIZE);
        let steps = self.item(element(Expr::Local(ITEMS), Expr::Local(INDEX)));
        vec![
            Step::Let(CONTAINER, Expr::Local(OBJECT)),
            Step::Let(ITEMS, items),
            word(tag::SEQUENCE),
            Step::Word(count.clone()),
            Step::Repeat { counter: INDEX, count, limit: MOST_ITEMS, steps },
        ]
    }

    fn dict(&self) -> Vec<Step> {
        let dict = Expr::Local(CONTAINER);
        let count = field(&field(&dict, offset::MA_KEYS), offset::DK_NENTRIES);
        let half = self.item(element(Expr::Local(ITEMS), Expr::Local(HALF)));
        let key_and_value = vec![
            Step::Let(ITEMS, dict_key(&dict, Expr::Local(INDEX))),
            Step::Repeat { counter: HALF, count: Expr::Const(2), limit: 2, steps: half },
        ];
        vec![
            Step::Let(CONTAINER, Expr::Local(OBJECT)),
            word(tag::DICT),
            Step::Word(field(&dict, offset::MA_USED)),
            Step::Word(count.clone()),
            Step::Repeat { counter: INDEX, count, limit: MOST_ITEMS, steps: key_and_value },
        ]
    }
}

/// Notes an object and its type. A null pointer has none.
fn look_at(address: Expr) -> Vec<Step> {
    let object = Expr::Local(OBJECT);
    let its_type = select(object.clone(), field(&object, offset::OB_TYPE), Expr::Const(0));
    vec![Step::Let(OBJECT, address), Step::Let(TYPE, its_type)]
}

/// Whether the object that was looked at has this type.
fn is(wanted: &Expr) -> Expr {
    equal(Expr::Local(TYPE), wanted.clone())
}

pub(super) fn state(string: &Expr) -> Expr {
    string.clone().offset(offset::STR_STATE).load(1)
}

pub(super) fn type_name(of: &Expr, limit: u32) -> Step {
    Step::Copy(Read::Text { address: field(of, offset::TP_NAME), limit })
}

/// The address of an entry's key, which its value follows. The entries come after the hash table.
/// They begin with a hash, unless all the keys are strings.
pub(super) fn dict_key(dict: &Expr, index: Expr) -> Expr {
    let keys = field(dict, offset::MA_KEYS);
    let byte = |offset| keys.clone().offset(offset).load(1);
    let table_size = Expr::binary(BinaryOp::Shl, Expr::Const(1), byte(offset::DK_LOG2_INDEX_BYTES));
    let within =
        select(byte(offset::DK_KIND), times(index.clone(), 16), times(index, 24).offset(8));
    add(add(keys.clone().offset(offset::DK_INDICES), table_size), within)
}
