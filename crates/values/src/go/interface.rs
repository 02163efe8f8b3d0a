//! Go's interface values, shown by their dynamic types.
//!
//! Which type that is becomes known only when the probe runs, so the plan reads it from the
//! runtime's type descriptor and makes it the tag of a variant.

use callscope_model::{
    BinaryOp, Expr, Field, FileAddress, FloatFormat, Location, Member, Piece, Plan, Read, Shape,
    Source, Type, TypeId, TypeSource,
};

use super::Runtime;
use crate::shape::go::is_interface;
use crate::shape::{self, at, bare};
use crate::types::strip;
use crate::{Options, add_read, type_name, word_at};

/// Offsets in a type descriptor, and in the table that an interface with methods points to.
const TYPE_FLAGS: i64 = 20;
const TYPE_KIND: i64 = 23;
const TYPE_NAME: i64 = 40;
const TABLE_TYPE: i64 = 8;
const TABLE_FIRST_METHOD: i64 = 24;

/// Tags: a `reflect.Kind`, 0 for nil, or `MESSAGE`.
const STRING: u32 = 24;
const MESSAGE: u32 = 32;
/// Sets of tags, a bit for each. The kinds from `bool` to `float64` are 1 to 14.
const NUMBER_TAGS: u64 = 0x7ffe;
const TEXT_TAGS: u64 = 1 << STRING | 1 << MESSAGE;

const NAME_LIMIT: u32 = 128;

/// The `Error` methods of the errors that start with their message.
const MESSAGE_METHODS: [&str; 3] =
    ["errors.(*errorString).Error", "fmt.(*wrapError).Error", "fmt.(*wrapErrors).Error"];

/// `None` if the value is not an interface, or if its type cannot be read.
pub(crate) fn field(
    plan: &mut Plan,
    runtime: &Runtime<'_>,
    types: &dyn TypeSource,
    name: &str,
    ty: TypeId,
    location: &Location,
    options: &Options,
) -> Option<Field> {
    let Type::Aggregate(layout) = &*strip(types, ty) else { return None };
    if !is_interface(layout) {
        return None;
    }
    let first = word_at(location, 0, 8)?;
    let has_methods = layout.name.as_deref() == Some("runtime.iface");
    let is_error = type_name(types, ty) == "error";
    let interface = Interface {
        descriptor: if has_methods {
            first.clone().offset(TABLE_TYPE).load(8)
        } else {
            first.clone()
        },
        first,
        data: word_at(location, 8, 8)?,
        messages: if is_error {
            MESSAGE_METHODS.iter().filter_map(|method| runtime.symbol(method)).collect()
        } else {
            Vec::new()
        },
    };
    let mut piece = |read, size| Some(Piece::Read { read: add_read(plan, read)?, offset: 0, size });
    let pieces = vec![
        piece(Read::Word(interface.tag()), 8)?,
        piece(Read::Word(interface.data.clone()), 8)?,
        piece(interface.type_name(runtime.symbol("runtime.types")?), NAME_LIMIT)?,
    ];
    for read in interface.contents(options.string_limit) {
        add_read(plan, read);
    }
    let shape = if is_error { Shape::Error(variant().into()) } else { variant() };
    Some(Field { name: name.into(), shape, source: Source::Pieces(pieces) })
}

/// The expressions for the parts of one interface value.
struct Interface {
    /// Zero if the value is nil.
    first: Expr,
    descriptor: Expr,
    data: Expr,
    /// The addresses of the [`MESSAGE_METHODS`], if the value is an `error`.
    messages: Vec<FileAddress>,
}

impl Interface {
    fn tag(&self) -> Expr {
        let kind = with(BinaryOp::And, self.descriptor.clone().offset(TYPE_KIND).load(1), 31);
        let method = self.first.clone().offset(TABLE_FIRST_METHOD).load(8);
        let or_message = |otherwise, known: &FileAddress| {
            let is_known = Expr::binary(BinaryOp::Eq, method.clone(), Expr::Address(*known));
            Expr::select(is_known, Expr::Const(MESSAGE.into()), otherwise)
        };
        when(&self.first, self.messages.iter().fold(kind, or_message))
    }

    /// A name is a byte of flags, a length and the text, which may start with a `*` too many.
    /// Its offset counts from `types`.
    fn type_name(&self, types: FileAddress) -> Read {
        let part = |offset, size| self.descriptor.clone().offset(offset).load(size);
        let name = Expr::binary(BinaryOp::Add, part(TYPE_NAME, 4), Expr::Address(types));
        let star = with(BinaryOp::And, with(BinaryOp::Shr, part(TYPE_FLAGS, 1), 1), 1);
        let address = Expr::binary(BinaryOp::Add, name.clone().offset(2), star.clone());
        // A length of 128 or more takes two bytes, and such a name is not read.
        let length = name.offset(1).load(1);
        let is_short = with(BinaryOp::LtUnsigned, length.clone(), NAME_LIMIT.into());
        let length = when(&is_short, Expr::binary(BinaryOp::Sub, length, star));
        Read::Bytes {
            address: when(&self.first, address),
            length: when(&self.first, length),
            limit: NAME_LIMIT,
        }
    }

    /// What the data word points to, if that is a number or a string, and the text of a string.
    fn contents(&self, string_limit: u32) -> [Read; 2] {
        let has_tag_in = |tags: u64| {
            with(BinaryOp::And, Expr::binary(BinaryOp::Shr, Expr::Const(tags), self.tag()), 1)
        };
        let is_shown = has_tag_in(NUMBER_TAGS | TEXT_TAGS);
        let is_text = has_tag_in(TEXT_TAGS);
        let word = |offset| when(&is_text, self.data.clone().offset(offset).load(8));
        [
            Read::Bytes {
                address: self.data.clone(),
                length: when(&is_shown, Expr::Const(16)),
                limit: 16,
            },
            Read::Bytes { address: word(0), length: word(8), limit: string_limit },
        ]
    }
}

/// The shape of a tag, the data word and the name of the type.
fn variant() -> Shape {
    let boxed = |target: Shape| at(8, Shape::Deref { size: 16, target: target.into() });
    let typed = |value: Shape| {
        let member =
            |name: &str, offset, shape| Member { name: name.into(), ..shape::field(offset, shape) };
        Some(Shape::Struct([member("type", 16, Shape::Buffer), member("value", 0, value)].into()))
    };
    let text = Shape::Str { pointer: 0, length: 8 };
    let integers =
        |signed, sizes: &'static [u8]| sizes.iter().map(move |&size| Shape::Int { size, signed });
    let numbers = std::iter::once(Shape::Bool { size: 1 })
        .chain(integers(true, &[8, 1, 2, 4, 8]))
        .chain(integers(false, &[8, 1, 2, 4, 8, 8]))
        .chain([FloatFormat::Single, FloatFormat::Double].map(Shape::Float));
    let arms =
        (1..).zip(numbers).map(|(kind, number)| bare(Some(kind), typed(boxed(number)))).chain([
            bare(Some(0), None),
            bare(Some(STRING), typed(boxed(text.clone()))),
            bare(Some(MESSAGE), Some(boxed(text))),
            bare(None, typed(at(8, Shape::Pointer))),
        ]);
    Shape::Variant { tag_offset: 0, tag_size: 1, arms: arms.collect() }
}

/// `value` if `test` is not zero, and otherwise zero.
fn when(test: &Expr, value: Expr) -> Expr {
    Expr::select(test.clone(), value, Expr::Const(0))
}

fn with(op: BinaryOp, left: Expr, right: u64) -> Expr {
    Expr::binary(op, left, Expr::Const(right))
}
