//! Go's interface values, shown by their dynamic types.
//!
//! Which type that is becomes known only when the probe runs, so the plan reads it from the
//! runtime's type descriptor and makes it the tag of a variant.

use callscope_model::{
    BinaryOp, Expr, Field, FloatFormat, Location, Member, Piece, Plan, Read, Shape, Source, Type,
    TypeId, TypeSource,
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
const LAST_NUMBER: u64 = 14;
const STRING: u32 = 24;
const MESSAGE: u32 = 32;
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
    let symbol = |name| runtime.elf.symbols_named(name).next().map(|symbol| symbol.address);
    let (first, data) = (word_at(location, 0, 8)?, word_at(location, 8, 8)?);
    let has_methods = layout.name.as_deref() == Some("runtime.iface");
    let descriptor =
        if has_methods { first.clone().offset(TABLE_TYPE).load(8) } else { first.clone() };
    let unless_nil = |expr| Expr::select(first.clone(), expr, Expr::Const(0));

    let kind = with(BinaryOp::And, descriptor.clone().offset(TYPE_KIND).load(1), 31);
    let is_message = MESSAGE_METHODS
        .into_iter()
        .filter(|_| type_name(types, ty) == "error")
        .filter_map(symbol)
        .map(|method| {
            Expr::binary(
                BinaryOp::Eq,
                first.clone().offset(TABLE_FIRST_METHOD).load(8),
                Expr::Address(method),
            )
        })
        .reduce(|left, right| Expr::binary(BinaryOp::Or, left, right));
    let is_string = with(BinaryOp::Eq, kind.clone(), STRING.into());
    let (tag, is_text) = match is_message {
        Some(test) => (
            Expr::select(test.clone(), Expr::Const(MESSAGE.into()), kind.clone()),
            Expr::binary(BinaryOp::Or, test, is_string),
        ),
        None => (kind.clone(), is_string),
    };
    let is_shown =
        Expr::binary(BinaryOp::Or, is_text.clone(), with(BinaryOp::LeUnsigned, kind, LAST_NUMBER));
    let when = |test: &Expr, expr| unless_nil(Expr::select(test.clone(), expr, Expr::Const(0)));

    // A name is a byte of flags, a length and the text, which may have a `*` too many.
    let record = Expr::binary(
        BinaryOp::Add,
        descriptor.clone().offset(TYPE_NAME).load(4),
        Expr::Address(symbol("runtime.types")?),
    );
    let star =
        with(BinaryOp::And, with(BinaryOp::Shr, descriptor.offset(TYPE_FLAGS).load(1), 1), 1);
    let dynamic_name = Read::Bytes {
        address: unless_nil(Expr::binary(BinaryOp::Add, record.clone().offset(2), star.clone())),
        length: unless_nil(Expr::binary(
            BinaryOp::Sub,
            with(BinaryOp::And, record.offset(1).load(1), 127),
            star,
        )),
        limit: NAME_LIMIT,
    };

    let mut piece = |read, size| Some(Piece::Read { read: add_read(plan, read)?, offset: 0, size });
    let pieces = vec![
        piece(Read::Word(unless_nil(tag)), 8)?,
        piece(Read::Word(data.clone()), 8)?,
        piece(dynamic_name, NAME_LIMIT)?,
    ];
    add_read(
        plan,
        Read::Bytes { address: data.clone(), length: when(&is_shown, Expr::Const(16)), limit: 16 },
    );
    let (address, length) =
        (when(&is_text, data.clone().load(8)), when(&is_text, data.offset(8).load(8)));
    add_read(plan, Read::Bytes { address, length, limit: options.string_limit });
    Some(Field { name: name.into(), shape: variant(), source: Source::Pieces(pieces) })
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

fn with(op: BinaryOp, left: Expr, right: u64) -> Expr {
    Expr::binary(op, left, Expr::Const(right))
}
