//! What `...` stands for: the arguments of `printf`, and the mode of `open`.

use std::sync::Arc;

use callscope_model::{
    Arm, BinaryOp, Expr, Field, FloatFormat, Location, Piece, Plan, Read, Shape, Source, TypeId,
};

use super::Classes;
use crate::forms::constant;
use crate::forms::fields::words;
use crate::{Options, locate, shaped_field, word_at};

/// How many words of the arguments on the stack are captured.
const STACK_WORDS: usize = 4;
/// No string is at an address below this.
const LOWEST_STRING: u64 = 0x1000;

/// The arguments after `named` others, of which the last is the format. No C parameter can have
/// their name, by which JSON sets them apart.
pub(super) fn printf(plan: &mut Plan, named: usize, options: &Options) -> Option<Field> {
    let registers = options.registers();
    let integers = registers.arguments.len().checked_sub(named)?;
    let floats = registers.vector_arguments;
    let word = Classes::of(&Shape::Pointer);
    let mut classes = vec![word; named + integers];
    classes.extend(vec![Classes::of(&Shape::Float(FloatFormat::Double)); floats.into()]);
    classes.extend([word; STACK_WORDS]);
    let all = locate(options.architecture, &Classes, &classes, TypeId::VOID).parameters;
    let locations = all.get(named.checked_sub(1)?..)?;

    let mut pieces = Vec::new();
    for location in locations {
        match shaped_field(plan, "", Shape::Pointer, 8, location, options).source {
            Source::Pieces(own) => pieces.extend(own),
            _ => pieces.push(Piece::Missing { size: 8 }),
        }
    }
    let strings = Expr::StringConversions(Box::new(word_at(&locations[0], 0, 8)?));
    let on_stack = &locations[locations.len() - STACK_WORDS..];
    for (index, location) in locations[1..=integers].iter().chain(on_stack).enumerate() {
        let address = if_string(location, &strings, index)?;
        plan.add(Read::Text { address, limit: options.string_limit });
    }
    let shape = Shape::Optional(Arc::new(Shape::Formatted { integers: integers as u8, floats }));
    Some(Field { name: "...".into(), shape, source: Source::Pieces(pieces) })
}

/// The argument if the format says that it is a string, and otherwise zero.
fn if_string(location: &Location, strings: &Expr, index: usize) -> Option<Expr> {
    let value = word_at(location, 0, 8)?;
    let is_string = Expr::binary(BinaryOp::And, strings.clone(), Expr::Const(1 << index));
    // This spares most numbers a pass over the format.
    let may_be = Expr::binary(BinaryOp::LeUnsigned, Expr::Const(LOWEST_STRING), value.clone());
    Some(Expr::select(Expr::select(may_be, is_string, Expr::Const(0)), value, Expr::Const(0)))
}

/// The mode after `named` other arguments, of which the last is the flags that say if there is one.
pub(super) fn mode(plan: &mut Plan, named: usize) -> Option<Field> {
    let index = u8::try_from(named).ok()?;
    // `O_TMPFILE` includes the bit of `O_DIRECTORY`.
    let creating = constant("O_CREAT")? | constant("O_TMPFILE")? & !constant("O_DIRECTORY")?;
    let flags = Expr::Argument(index.checked_sub(1)?);
    let creates = Expr::binary(BinaryOp::And, flags, Expr::Const(creating));
    let arms = [
        Arm { tag: Some(0), name: "".into(), payload: None },
        Arm { tag: None, name: "".into(), payload: Some(Shape::Octal { size: 4 }) },
    ];
    let shape = Shape::Variant { tag_offset: 8, tag_size: 4, arms: arms.into() };
    Some(words(plan, "mode", Shape::Optional(Arc::new(shape)), [Expr::Argument(index), creates]))
}
