//! Turns a capture into a field, as its type or its `:TYPE` says.

use callscope_model::{Expr, Field, Piece, Plan, Read, Shape, Source, Type, UnaryOp};
use callscope_values::{Options, add_read, field, shaped_field, strip};

use super::evaluate::{Evaluated, Evaluator};
use super::operand::{Integer, Operand, TEXT_RUN, Ty, bit_field, reverse_bytes, run_of};
use crate::spec::term::{Format, Prefix, Style, Term};

/// A user who asks for `buf[:len]` wants more of it than of a string that is shown unasked.
const BUFFER_LIMIT: u32 = 1024;
const COMM_SIZE: u32 = 16;
/// The kernel's `PATH_MAX`.
const PATH_LIMIT: u32 = 4096;

impl Evaluator<'_> {
    pub fn field(
        &mut self,
        plan: &mut Plan,
        name: &str,
        term: &Term,
        format: Option<Format>,
    ) -> Evaluated<Field> {
        let (shape, source) = match term {
            Term::Comm => {
                let whole = |read| vec![Piece::Read { read, offset: 0, size: COMM_SIZE }];
                let source = add_read(plan, Read::Comm).map(whole).map(Source::Pieces);
                (Shape::CharArray { size: COMM_SIZE }, source)
            }
            Term::Stack => (Shape::Stack, add_read(plan, Read::Stack).map(Source::Whole)),
            Term::Result
                if format.is_none()
                    && self.has_several_results()
                    && let Some(results) = self.exit.and_then(|exit| exit.value.clone()) =>
            {
                return Ok(Field { name: name.into(), ..results });
            }
            Term::Text(text) => {
                let piece = Piece::Const(text.as_slice().into());
                (Shape::CharArray { size: text.len() as u32 }, Some(Source::Pieces(vec![piece])))
            }
            _ => {
                let operand = self.evaluate(term)?;
                let operand = match (format, term) {
                    (Some(format), _) => self.formatted(operand, format)?,
                    (None, Term::Prefix(Prefix::AddressOf, _)) => shown(Shape::Pointer, operand),
                    (None, _) if self.is_flexible_text(&operand.ty) => self.string(operand)?,
                    (None, _) => operand,
                };
                return Ok(self.show(plan, name, &operand));
            }
        };
        let source = source.unwrap_or_else(|| Source::Unavailable("too large to capture".into()));
        Ok(Field { name: name.into(), shape, source })
    }

    pub fn show(&self, plan: &mut Plan, name: &str, operand: &Operand) -> Field {
        let Operand { ty, location } = operand;
        let mut options = self.scope.options();
        match ty {
            Ty::Declared(id) => {
                let mut field = field(plan, self.types, name, *id, location, &options);
                self.scope.apply_notation(*id, &mut field);
                return field;
            }
            Ty::Shown(Shape::Str { .. }) => {
                options =
                    Options { string_limit: options.string_limit.max(BUFFER_LIMIT), ..options };
            }
            Ty::Shown(Shape::CString) if is_path(operand) => options.string_limit = PATH_LIMIT,
            _ => {}
        }
        shaped_field(plan, name, self.shape(ty), self.size(ty).unwrap_or(0), location, &options)
    }

    /// `char name[]` at the end of a struct.
    fn is_flexible_text(&self, ty: &Ty) -> bool {
        matches!(self.array(ty), Some((element, None | Some(0))) if self.is_character(&element))
    }

    pub fn formatted(&self, operand: Operand, format: Format) -> Evaluated {
        match format {
            Format::String => self.string(operand),
            Format::Char => self.resized(operand, Shape::Char { size: 1, signed: false }),
            Format::Strings(count) => Ok(self.array_of(operand, Shape::CString, 8, count)),
            Format::Chars(count) => {
                Ok(self.array_of(operand, Shape::Char { size: 1, signed: false }, 1, count))
            }
            Format::Symbol => self.resized(operand, Shape::FunctionPointer),
            Format::Path => self.path(operand),
            Format::Errno => self.resized(operand, errno_shape()),
            Format::Device => self.resized(operand, Shape::Device),
            Format::Ipv4 => self.network_address(operand, Shape::Ipv4),
            Format::Ipv6 => self.network_address(operand, Shape::Ipv6),
            Format::BigEndian { size } => {
                let word = self.resized(operand, Shape::Hex { size })?.bytes(0, size);
                let swapped = word.map(|word| reverse_bytes(word, size));
                Ok(Operand::value(Integer { size, signed: false }.ty(), swapped))
            }
            Format::Bits { width, offset, size } => {
                let container = self.resized(operand, Shape::Hex { size })?.bytes(0, size);
                let bits =
                    container.map(|word| bit_field(word, offset.into(), width.into(), false));
                Ok(Operand::value(Integer { size, signed: false }.ty(), bits))
            }
            Format::Integer { style, size, count } => self.integers(operand, style, size, count),
        }
    }

    fn integers(
        &self,
        operand: Operand,
        style: Style,
        size: Option<u8>,
        count: Option<u32>,
    ) -> Evaluated {
        let shape = |size| match style {
            Style::Hex => Shape::Hex { size },
            _ => Shape::Int { size, signed: style == Style::Signed },
        };
        // Without a size the value keeps its own, if that is an integer's.
        let own = |bytes: Option<u64>| {
            size.unwrap_or(bytes.filter(|b| matches!(b, 1 | 2 | 4)).map_or(8, |b| b as u8))
        };
        let stride = match operand.ty {
            Ty::Shown(Shape::Str { .. }) => Some(1),
            Ty::Shown(Shape::Slice { stride, .. }) => Some(stride),
            _ => None,
        };
        if let Some(stride) = stride {
            let size = own(Some(stride.into())).min(1 << stride.clamp(1, 8).ilog2());
            return Ok(shown(run_of(shape(size), stride), operand));
        }
        let size = own(self.size(&operand.ty));
        match count {
            Some(count) => Ok(self.array_of(operand, shape(size), size, count)),
            None => self.resized(operand, shape(size)),
        }
    }

    /// The elements that a pointer leads to, or else those that lie in the operand's own place.
    fn array_of(&self, operand: Operand, element: Shape, stride: u8, count: u32) -> Operand {
        let array =
            Shape::Array { count: Some(count), stride: stride.into(), element: element.into() };
        match self.pointee(&operand) {
            Some((_, address)) if !is_raw_memory(&operand) => {
                Operand::in_memory(Ty::Shown(array), address)
            }
            _ => shown(array, operand),
        }
    }

    /// The name of a `struct file`, `struct path` or `struct dentry`, or of a pointer to one.
    fn path(&self, operand: Operand) -> Evaluated {
        let described = self.describe(&operand.ty);
        let mut named = match self.pointee(&operand) {
            Some((ty, address)) => Operand::in_memory(ty, address),
            None => operand,
        };
        let aggregate = match named.ty {
            Ty::Declared(id) if self.scope.options().kernel => Some(strip(self.types, id)),
            _ => None,
        };
        let name = match aggregate.as_deref() {
            Some(Type::Aggregate(aggregate)) => aggregate.name.as_deref(),
            _ => None,
        };
        let op = match name {
            Some("file") => {
                named = self.member(named, "f_path")?;
                UnaryOp::NamePath
            }
            Some("path") => UnaryOp::NamePath,
            Some("dentry") => UnaryOp::NameDentry,
            _ => {
                let message = format!("{described} has no path");
                let remedy = "`:path` takes the kernel's struct file, struct path or struct dentry";
                return Err(super::CaptureError::new(message, remedy));
            }
        };
        let text = named.address().map(|address| Expr::Unary(op, Box::new(address)));
        Ok(Operand::value(Ty::Shown(Shape::CString), text))
    }

    /// The address is the value itself, or what it points to.
    fn network_address(&self, operand: Operand, shape: Shape) -> Evaluated {
        match self.pointee(&operand) {
            Some((_, address)) if !matches!(operand.ty, Ty::Untyped) => {
                Ok(Operand::in_memory(Ty::Shown(shape), address))
            }
            _ => Ok(shown(shape, operand)),
        }
    }

    /// An integer keeps its value, as far as it fits. Of anything else the first bytes are shown.
    fn resized(&self, operand: Operand, shape: Shape) -> Evaluated {
        let is_integer = self.scalar(&operand.ty).as_ref().and_then(Integer::of).is_some();
        if is_integer && !is_raw_memory(&operand) {
            return Ok(Operand::value(Ty::Shown(shape), self.integer(&operand)?.1));
        }
        Ok(shown(shape, operand))
    }

    fn string(&self, operand: Operand) -> Evaluated {
        let in_place = is_raw_memory(&operand) || self.is_character(&operand.ty);
        let address = match self.shape(&operand.ty) {
            Shape::Str { .. }
            | Shape::Deref { .. }
            | Shape::Wide { .. }
            | Shape::Variant { .. } => {
                return Ok(operand);
            }
            Shape::Slice { pointer, length, length_is_end: false, stride: 1, .. } => {
                let [address, length] = [pointer, length].map(|at| operand.bytes(at.into(), 8));
                return Ok(Operand::run(TEXT_RUN, address, length));
            }
            // An array of one element at the end of a struct is often longer than it says.
            Shape::CharArray { size: 2.. } => return Ok(operand),
            _ if in_place => operand.address(),
            _ => match self.integer(&operand) {
                Ok((Integer { size: 8, .. }, pointer)) => pointer,
                _ => {
                    let message = format!("{} is not a string", self.describe(&operand.ty));
                    return Err(super::CaptureError::new(message, "leave out `:string`"));
                }
            },
        };
        Ok(Operand::value(Ty::Shown(Shape::CString), address))
    }
}

/// An error's name for its number, negative as the kernel returns it or positive as in `errno`.
fn errno_shape() -> Shape {
    let both = |(number, name): (i32, &str)| [number, -number].map(|it| (it as u64, name.into()));
    Shape::Enum { size: 4, signed: true, names: callscope_names::errnos().flat_map(both).collect() }
}

fn is_path(operand: &Operand) -> bool {
    matches!(operand.bytes(0, 8), Ok(Expr::Unary(UnaryOp::NamePath | UnaryOp::NameDentry, _)))
}

fn shown(shape: Shape, operand: Operand) -> Operand {
    Operand { ty: Ty::Shown(shape), ..operand }
}

/// As in a kprobe, `+8(%di):string` is the text at that address, and not behind a pointer there.
fn is_raw_memory(operand: &Operand) -> bool {
    matches!(operand.ty, Ty::Untyped) && operand.address().is_ok()
}
