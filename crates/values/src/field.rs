//! Fields: the reads that fetch a value from its location.

use callscope_model::record::{self, MAX_WORDS};
use callscope_model::{
    BinaryOp, Expr, Field, Location, Piece, Plan, Read, Shape, Source, Storage, Type, TypeId,
    TypeSource,
};

use crate::shape::shape_of;
use crate::types::{size_of, strip};
use crate::{Options, follow};

/// The most bytes of a value that are copied from where it lies.
const VALUE_LIMIT: u64 = 1024;
/// The part of a record that values leave free, for the reads that are added after them.
const RESERVED_WORDS: usize = 64;

/// Adds to `plan` what is needed to show the value at `location`, with the text and the elements
/// that it points to.
pub fn field(
    plan: &mut Plan,
    types: &dyn TypeSource,
    name: &str,
    ty: TypeId,
    location: &Location,
    options: &Options,
) -> Field {
    let size = size_of(types, ty).unwrap_or(VALUE_LIMIT);
    shaped_field(plan, name, shape_of(types, ty), size, location, options)
}

/// As [`field`], for a function's result. `None` if it returns nothing.
pub fn result_field(
    plan: &mut Plan,
    types: &dyn TypeSource,
    ty: TypeId,
    location: &Location,
    options: &Options,
) -> Option<Field> {
    if matches!(*strip(types, ty), Type::Void | Type::Base { size: 0, .. }) {
        return None;
    }
    let mut field = field(plan, types, "", ty, location, options);
    let error_size = match field.shape {
        Shape::Int { size: size @ (4 | 8), signed: true } => Some(size),
        Shape::Pointer | Shape::CString => Some(8),
        _ => None,
    };
    if options.kernel
        && let Some(size) = error_size
    {
        field.shape = Shape::OrErrno { size, otherwise: field.shape.into() };
    }
    Some(field)
}

/// As [`field`], for a value of `size` bytes whose shape is already chosen.
pub fn shaped_field(
    plan: &mut Plan,
    name: &str,
    shape: Shape,
    size: u64,
    location: &Location,
    options: &Options,
) -> Field {
    let source = match &shape {
        Shape::Unavailable(why) => Err(why.clone()),
        _ => pieces(plan, location, size, options),
    };
    if source.is_ok() {
        follow::pointers(plan, &shape, location, options);
    }
    Field {
        name: name.into(),
        shape,
        source: source.map_or_else(Source::Unavailable, Source::Pieces),
    }
}

/// `size` bytes of a value, from `offset` on. Any bytes above them are not cleared.
pub fn word_at(location: &Location, offset: u64, size: u8) -> Option<Expr> {
    let (storage, offset) = match location {
        Location::Whole(storage) => (storage, offset),
        Location::Pieces(pieces) => {
            let mut end = 0;
            pieces.iter().find_map(|(storage, length)| {
                let within = offset.checked_sub(end)?;
                end += u64::from(*length);
                (offset.saturating_add(size.into()) <= end).then_some((storage, within))
            })?
        }
        Location::Unavailable(_) => return None,
    };
    let shifted = |word: Expr| match offset {
        _ if offset.saturating_add(size.into()) > 8 => None,
        0 => Some(word),
        _ => Some(Expr::binary(BinaryOp::Shr, word, Expr::Const(8 * offset))),
    };
    match storage {
        Storage::Memory(address) => Some(address.clone().offset(offset as i64).load(size)),
        Storage::Value(word) => shifted(word.clone()),
        Storage::Vector(register) => shifted(Expr::Vector(*register)),
        Storage::Const(bytes) => {
            let bytes = bytes.get(usize::try_from(offset).ok()?..)?.get(..size.into())?;
            Some(Expr::Const(bytes.iter().rfold(0, |word, byte| word << 8 | u64::from(*byte))))
        }
        Storage::FloatStack(_) | Storage::Missing => None,
    }
}

/// Adds a read if the record has room for it.
pub fn add_read(plan: &mut Plan, read: Read) -> Option<usize> {
    let (fixed, more) = record::words_of(&read);
    let fits = record::max_words(plan) + fixed + more <= MAX_WORDS - RESERVED_WORDS;
    if !fits && !plan.reads.contains(&read) {
        return None;
    }
    Some(plan.add(read))
}

/// The pieces of a value, or if none of them can be read, why.
fn pieces(
    plan: &mut Plan,
    location: &Location,
    size: u64,
    options: &Options,
) -> Result<Vec<Piece>, Box<str>> {
    let whole;
    let runs = match location {
        Location::Unavailable(why) => return Err(why.clone()),
        Location::Pieces(runs) => &runs[..],
        Location::Whole(storage) => {
            whole = [(storage.clone(), size.min(VALUE_LIMIT) as u32)];
            &whole
        }
    };
    let mut pieces = Vec::new();
    let mut failure = None;
    for (storage, size) in runs.iter().filter(|(_, size)| *size != 0) {
        let held = match piece(plan, storage, *size, options) {
            Ok((piece, held)) => {
                pieces.push(piece);
                held
            }
            Err(why) => {
                failure.get_or_insert(why);
                0
            }
        };
        if held < *size {
            pieces.push(Piece::Missing { size: size - held });
        }
    }
    // Debug info leaves out the pieces at the end that it knows nothing of.
    let described: u64 = runs.iter().map(|(_, size)| u64::from(*size)).sum();
    if let missing @ 1.. = size.min(VALUE_LIMIT).saturating_sub(described) {
        pieces.push(Piece::Missing { size: missing as u32 });
    }
    match failure {
        Some(why) if pieces.iter().all(|piece| matches!(piece, Piece::Missing { .. })) => {
            Err(why.into())
        }
        _ => Ok(pieces),
    }
}

/// The first of `size` bytes in `storage`, and how many of them that is.
fn piece(
    plan: &mut Plan,
    storage: &Storage,
    size: u32,
    options: &Options,
) -> Result<(Piece, u32), &'static str> {
    let constant = |bytes: &[u8]| {
        let bytes = &bytes[..bytes.len().min(size as usize)];
        Ok((Piece::Const(bytes.into()), bytes.len() as u32))
    };
    let (read, held) = match *storage {
        Storage::Missing => return Err("optimised out"),
        Storage::Const(ref bytes) => return constant(bytes),
        Storage::Value(Expr::Const(word)) => return constant(&word.to_le_bytes()),
        Storage::Value(ref word) => (Read::Word(word.clone()), 8),
        Storage::Memory(ref address) if matches!(size, 1 | 2 | 4 | 8) => {
            (Read::Word(address.clone().load(size as u8)), 8)
        }
        Storage::Memory(ref address) => {
            let limit = size.min(VALUE_LIMIT as u32);
            let length = Expr::Const(limit.into());
            (Read::Bytes { address: address.clone(), length, limit }, limit)
        }
        Storage::Vector(16..) | Storage::FloatStack(8..) => {
            return Err("in a register that is not read");
        }
        Storage::Vector(register) if size <= 8 => (Read::Word(Expr::Vector(register)), 8),
        Storage::Vector(register) if size <= 16 => (Read::Vector { register, size: 16 }, 16),
        Storage::Vector(register) => (Read::Vector { register, size: 32 }, 32),
        Storage::FloatStack(register) => (Read::FloatStack(register), 16),
    };
    if !options.vector_registers && needs_vector_registers(&read) {
        return Err("this engine cannot read floating-point registers");
    }
    let read = add_read(plan, read).ok_or("too large to capture")?;
    let size = size.min(held);
    Ok((Piece::Read { read, offset: 0, size }, size))
}

pub(crate) fn needs_vector_registers(read: &Read) -> bool {
    let uses_one = |expr: &Expr| expr.contains(&|part| matches!(part, Expr::Vector(_)));
    match read {
        Read::Word(expr) | Read::Text { address: expr, .. } => uses_one(expr),
        Read::Bytes { address, length, .. } => uses_one(address) || uses_one(length),
        Read::Vector { .. } | Read::FloatStack(_) => true,
        Read::Comm | Read::Stack | Read::Walk(_) => false,
    }
}
