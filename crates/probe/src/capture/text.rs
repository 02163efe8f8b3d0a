//! Comparisons with constant text.

use callscope_model::{BinaryOp, Expr, Shape, TextTest};

use super::CaptureError;
use super::evaluate::{Evaluated, Evaluator};
use super::logic::{self, FALSE, TRUE};
use super::operand::{Integer, Operand, Ty, Word, fold};
use crate::spec::term::{Infix, Term};

/// The kernel cuts a thread's name to this many bytes.
const COMM_LENGTH: usize = 15;
/// Engines compare byte by byte, in straight-line code.
const MAX_TEXT: usize = 256;

/// What the text must be, or start with.
#[derive(Clone, Copy)]
struct Wanted<'a> {
    bytes: &'a [u8],
    whole: bool,
    /// The bytes in a code unit.
    unit: u8,
}

impl Wanted<'_> {
    /// The test for text that ends with a NUL.
    fn terminated(self) -> TextTest {
        let mut prefix = self.bytes.to_vec();
        if self.whole {
            prefix.resize(prefix.len() + usize::from(self.unit), 0);
        }
        TextTest { prefix }
    }
}

impl Evaluator<'_> {
    /// `None` if neither side is constant text.
    pub fn text_comparison(
        &mut self,
        infix: Infix,
        left: &Term,
        right: &Term,
    ) -> Evaluated<Option<Word>> {
        let letter;
        let (subject, text) = match (left, right) {
            (subject, Term::Text(text)) | (Term::Text(text), subject) => (subject, &text[..]),
            (Term::Comm, Term::Number(code @ 1..=255)) => {
                letter = [*code as u8];
                (left, &letter[..])
            }
            _ if infix == Infix::Like || [left, right].contains(&&Term::Comm) => {
                let message = "text can only be compared with a string in quotes";
                return Err(CaptureError::new(message, "write it as in $comm == \"name\""));
            }
            _ => return Ok(None),
        };
        let wanted = wanted(infix, text)?;
        let test = if *subject == Term::Comm {
            let bytes = &wanted.bytes[..wanted.bytes.len().min(COMM_LENGTH)];
            Ok(Expr::CommIs(Wanted { bytes, ..wanted }.terminated()))
        } else {
            let operand = self.evaluate(subject)?;
            self.holds_text(&operand, &self.shape(&operand.ty), wanted).ok_or_else(|| {
                let message = format!("{} is not text", self.describe(&operand.ty));
                CaptureError::new(message, "compare it with a number, or cast it to (char *)")
            })?
        };
        Ok(Some(if infix == Infix::Ne { test.map(logic::not) } else { test }))
    }

    fn holds_text(&self, operand: &Operand, shape: &Shape, wanted: Wanted<'_>) -> Option<Word> {
        let length = wanted.bytes.len() as u64;
        Some(match *shape {
            // A null pointer equals no text.
            Shape::CString | Shape::Pointer | Shape::Hex { size: 8 } => {
                operand.bytes(0, 8).map(|pointer| {
                    Expr::select(pointer.clone(), text_at(pointer, wanted.terminated()), FALSE)
                })
            }
            Shape::CharArray { .. } | Shape::Array { stride: 1, .. } => {
                let is_full = length != 0
                    && matches!(*shape, Shape::CharArray { size } | Shape::Array { count: Some(size), .. }
                        if u64::from(size) == length);
                let test = Wanted { whole: wanted.whole && !is_full, ..wanted }.terminated();
                operand.address().map(|address| text_at(address, test))
            }
            Shape::Str { pointer, length: at } => {
                operand.bytes(pointer.into(), 8).and_then(|pointer| {
                    let op = if wanted.whole { BinaryOp::Eq } else { BinaryOp::LeUnsigned };
                    let fits = fold(
                        op,
                        Expr::Const(length / u64::from(wanted.unit)),
                        operand.bytes(at.into(), 8)?,
                    );
                    Ok(logic::and(
                        fits,
                        text_at(pointer, Wanted { whole: false, ..wanted }.terminated()),
                    ))
                })
            }
            Shape::Wide { unit, ref text } => {
                let bytes = &widen(wanted.bytes, unit);
                if bytes.len() > MAX_TEXT {
                    return Some(Err(
                        format!("wide text may be at most {MAX_TEXT} bytes long").into()
                    ));
                }
                self.holds_text(operand, text, Wanted { bytes, unit, ..wanted })?
            }
            Shape::Deref { ref target, .. } => {
                let referent = Operand::in_memory(Ty::Untyped, operand.bytes(0, 8));
                self.holds_text(&referent, target, wanted)?
            }
            Shape::At { offset, ref shape } => self.holds_text(
                &operand.part(Integer::LONG.ty(), offset.into(), u64::MAX),
                shape,
                wanted,
            )?,
            Shape::OrErrno { ref otherwise, .. } => self.holds_text(operand, otherwise, wanted)?,
            _ => return None,
        })
    }
}

fn wanted(infix: Infix, text: &[u8]) -> Evaluated<Wanted<'_>> {
    let wanted = match (infix, text.strip_suffix(b"*")) {
        (Infix::Like, Some(bytes)) => Wanted { bytes, whole: false, unit: 1 },
        (Infix::Like | Infix::Eq | Infix::Ne, _) => Wanted { bytes: text, whole: true, unit: 1 },
        _ => {
            return Err(CaptureError::new(
                "text has no order or sum",
                "compare it with ==, != or ~",
            ));
        }
    };
    if infix == Infix::Like && wanted.bytes.contains(&b'*') {
        let message = "`~` takes one `*`, at the end of the text";
        return Err(CaptureError::new(message, "match the start of the text, as in ~ \"/etc/*\""));
    }
    if wanted.bytes.len() > MAX_TEXT {
        let message = format!("text in a condition may be at most {MAX_TEXT} bytes long");
        return Err(CaptureError::new(message, "match its start with ~ \"START*\""));
    }
    Ok(wanted)
}

/// Text in UTF-16 or UTF-32, for code units of `unit` bytes.
fn widen(text: &[u8], unit: u8) -> Vec<u8> {
    let text = String::from_utf8_lossy(text);
    if unit == 2 {
        text.encode_utf16().flat_map(u16::to_le_bytes).collect()
    } else {
        text.chars().flat_map(|c| u32::from(c).to_le_bytes()).collect()
    }
}

fn text_at(address: Expr, test: TextTest) -> Expr {
    if test.prefix.is_empty() { TRUE } else { Expr::TextIs(address.into(), test) }
}
