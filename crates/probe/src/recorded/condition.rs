//! A probe's condition, tested on decoded values.
//!
//! Integers go through the very functions that compile a live condition, so that one condition picks
//! the same calls in a trace and in its replay. What a live condition cannot do is added here:
//! floats, integers of 128 bits and any glob.

use std::cmp::Ordering;

use callscope_model::{Expr, Nanos, Shape, Value};

use crate::Pattern;
use crate::capture::{Integer, arithmetic};
use crate::spec::term::{Infix, Prefix, Term};

/// A probe's condition, tested on decoded values.
pub struct RecordedCondition(pub(super) Term);

/// What is known about a call or a hit of a recording.
pub struct RecordedCall<'a> {
    /// Parameters and captures.
    pub args: &'a [(&'a str, Value)],
    /// The shape of each of those, which gives an integer its width.
    pub shapes: &'a [&'a Shape],
    /// Once the call has returned.
    pub result: Option<(&'a Value, &'a Shape)>,
    /// Once the call has ended.
    pub duration: Option<Nanos>,
    /// The thread's name.
    pub comm: &'a str,
}

impl RecordedCondition {
    /// Whether it can be tested only once the call has ended.
    pub fn needs_result(&self) -> bool {
        self.0.needs_end()
    }

    /// Whether each name in it is one of these, or one of Python's constants.
    pub fn uses_only(&self, names: &[&str]) -> bool {
        let is_known =
            |name: &str| names.contains(&name) || ["None", "True", "False"].contains(&name);
        !self.0.contains(&|term| matches!(term, Term::Name { name, .. } if !is_known(name)))
    }

    /// A condition that uses a value which is absent or unavailable does not hold.
    pub fn holds(&self, call: &RecordedCall<'_>) -> bool {
        call.truth(&self.0).unwrap_or(false)
    }
}

#[derive(Clone, Copy)]
enum Operand<'a> {
    /// Its type, and its bits extended to 64.
    Integer(Integer, u64),
    /// An integer that does not fit in 64 bits. It can only be compared.
    Wide(i128),
    Float(f64),
    Text(&'a [u8]),
    /// An enumerator, a function or flags, and its number if the shape has that.
    Name(&'a str, Option<(Integer, u64)>),
    /// A name in the condition that is no argument's. It can only be compared with a `Name`.
    Unknown(&'a str),
}

impl Operand<'_> {
    fn truth(truth: bool) -> Operand<'static> {
        Operand::Integer(Integer::INT, truth.into())
    }

    /// The result of an operator whose operands were constants. `None` after a division by zero.
    fn computed(ty: Integer, result: Expr) -> Option<Operand<'static>> {
        let Expr::Const(bits) = ty.extend(result) else { return None };
        Some(Operand::Integer(ty, bits))
    }

    fn integer(self) -> Option<(Integer, Expr)> {
        match self {
            Operand::Integer(ty, bits) | Operand::Name(_, Some((ty, bits))) => {
                Some((ty, Expr::Const(bits)))
            }
            _ => None,
        }
    }

    fn exact(self) -> Option<i128> {
        match self {
            Operand::Integer(Integer { signed: true, .. }, bits) => Some(bits.cast_signed().into()),
            Operand::Integer(_, bits) => Some(bits.into()),
            Operand::Wide(number) => Some(number),
            _ => None,
        }
    }
}

impl<'a> RecordedCall<'a> {
    fn truth(&self, term: &'a Term) -> Option<bool> {
        match self.operand(term)? {
            Operand::Integer(_, bits) | Operand::Name(_, Some((_, bits))) => Some(bits != 0),
            Operand::Float(number) => Some(number != 0.0),
            Operand::Text(_) | Operand::Wide(_) => Some(true),
            Operand::Name(..) | Operand::Unknown(_) => None,
        }
    }

    fn operand(&self, term: &'a Term) -> Option<Operand<'a>> {
        if let Some((value, shape)) = self.value(term) {
            return operand_of(value, shape.map(shown_as));
        }
        Some(match term {
            Term::Number(number) => Operand::Integer(Integer::of_literal(*number), *number),
            Term::Text(text) => Operand::Text(text),
            Term::Duration => Operand::Integer(Integer::LONG, self.duration?.0),
            Term::Comm => Operand::Text(self.comm.as_bytes()),
            Term::Name { name, .. } if name == "nil" => Operand::truth(false),
            // Python's `None` equals only itself, and any value can be compared with it.
            Term::Infix(infix @ (Infix::Eq | Infix::Ne), left, right)
                if matches!(&**right, Term::Name { name, .. } if name == "None")
                    && let Some((value, Some(Shape::Dynamic) | None)) = self.value(left)
                    && !matches!(value, Value::Unavailable(_)) =>
            {
                Operand::truth((*value == Value::Null) == (*infix == Infix::Eq))
            }
            Term::Name { name, .. } => Operand::Unknown(name),
            Term::Prefix(Prefix::Not, inner) => Operand::truth(!self.truth(inner)?),
            Term::Prefix(prefix @ (Prefix::Negate | Prefix::Complement), inner) => {
                match self.operand(inner)? {
                    Operand::Float(number) if *prefix == Prefix::Negate => Operand::Float(-number),
                    other => {
                        let (ty, word) = other.integer()?;
                        Operand::computed(
                            arithmetic::promoted(ty),
                            arithmetic::negated(*prefix, word),
                        )?
                    }
                }
            }
            Term::Infix(Infix::And, left, right) => {
                Operand::truth(self.truth(left)? && self.truth(right)?)
            }
            Term::Infix(Infix::Or, left, right) => {
                Operand::truth(self.truth(left) == Some(true) || self.truth(right)?)
            }
            Term::Infix(infix, left, right) => {
                combine(*infix, self.operand(left)?, self.operand(right)?)?
            }
            _ => return None,
        })
    }

    /// A recorded value or a part of one, with its shape where that can be followed. A capture is
    /// found by the expression that names it.
    fn value(&self, term: &'a Term) -> Option<(&'a Value, Option<&'a Shape>)> {
        if let Some(index) = self.args.iter().position(|(name, _)| spells(name, term)) {
            return Some((&self.args[index].1, self.shapes.get(index).copied()));
        }
        match term {
            Term::Result => self.result.map(|(value, shape)| (value, Some(shape))),
            Term::Member(base, wanted) => {
                let (Value::Struct(members), shape) = self.value(base)? else { return None };
                let index = members.iter().position(|(name, _)| **name == **wanted)?;
                Some((&members[index].1, shape.and_then(|shape| part_of(shape, index))))
            }
            Term::Index(base, index) => {
                let (Value::List { items, .. }, shape) = self.value(base)? else { return None };
                let index = usize::try_from(self.operand(index)?.exact()?).ok()?;
                Some((items.get(index)?, shape.and_then(|shape| part_of(shape, index))))
            }
            _ => None,
        }
    }
}

/// The shape that gives the value, without those that only lead to it.
fn shown_as(shape: &Shape) -> &Shape {
    match shape {
        Shape::Deref { target: inner, .. } | Shape::At { shape: inner, .. } => shown_as(inner),
        _ => shape,
    }
}

/// The shape of a member or an element.
fn part_of(shape: &Shape, index: usize) -> Option<&Shape> {
    match shown_as(shape) {
        Shape::Struct(members) | Shape::Tuple(members) => Some(&members.get(index)?.shape),
        Shape::Array { element, .. } | Shape::Slice { element, .. } => Some(element),
        _ => None,
    }
}

/// Whether `text` is a way to write `term`.
fn spells(text: &str, term: &Term) -> bool {
    match term {
        Term::Name { name, .. } => text == name,
        Term::Result => text == "$retval",
        Term::Member(base, member) => text
            .strip_suffix(member.as_str())
            .and_then(|rest| rest.strip_suffix("->").or(rest.strip_suffix('.')))
            .is_some_and(|rest| spells(rest, base)),
        Term::Prefix(Prefix::Deref, base) => {
            text.strip_prefix('*').is_some_and(|rest| spells(rest, base))
        }
        _ => false,
    }
}

fn operand_of<'a>(value: &'a Value, shape: Option<&Shape>) -> Option<Operand<'a>> {
    if let Value::Described { data, .. } = value {
        let Some(Shape::Described { data: shape, .. }) = shape else {
            return operand_of(data, None);
        };
        return operand_of(data, Some(shape));
    }
    let ty = shape.and_then(Integer::of);
    let signed =
        |number: i64| Operand::Integer(ty.unwrap_or(Integer::LONG), number.cast_unsigned());
    let unsigned = |number: u64| Operand::Integer(ty.unwrap_or(Integer::ADDRESS), number);
    Some(match value {
        Value::Signed(number) => i64::try_from(*number).map_or(Operand::Wide(*number), signed),
        Value::Unsigned(number) => match u64::try_from(*number) {
            Ok(number) => unsigned(number),
            Err(_) => i128::try_from(*number).map_or(Operand::Float(*number as f64), Operand::Wide),
        },
        Value::Hex(word) | Value::Octal(word) | Value::Pointer(word) => unsigned(*word),
        Value::Char(code) => signed(*code),
        Value::Errno(result) => signed((*result).into()),
        Value::Bool(truth) => Operand::truth(*truth),
        Value::Null => unsigned(0),
        Value::Single(number) => Operand::Float((*number).into()),
        Value::Double(number) => Operand::Float(*number),
        Value::WideFloat(digits) => Operand::Float(digits.parse().ok()?),
        Value::Name(name) => Operand::Name(name, ty.zip(shape.and_then(|it| number_of(name, it)))),
        Value::Text { bytes, .. } => Operand::Text(bytes),
        _ => return None,
    })
}

/// The number that was shown as an enumerator, or as flags.
fn number_of(text: &str, shape: &Shape) -> Option<u64> {
    let (Shape::Enum { names, .. } | Shape::Flags { names, .. }) = shape else { return None };
    text.split('|').try_fold(0, |bits, part| {
        let named = names.iter().find(|(_, name)| **name == *part).map(|(number, _)| *number);
        Some(bits | named.or_else(|| u64::from_str_radix(part.strip_prefix("0x")?, 16).ok())?)
    })
}

fn combine<'a>(infix: Infix, left: Operand<'a>, right: Operand<'a>) -> Option<Operand<'a>> {
    use Operand::{Float, Integer, Name, Text, Unknown};
    if let Some((left, right)) = left.integer().zip(right.integer()) {
        let ty = arithmetic::operand_type(infix, left.0, right.0);
        let result = arithmetic::applied(infix, left, right);
        return Operand::computed(
            if infix.gives_truth() { self::Integer::INT } else { ty },
            result,
        );
    }
    // Python's `True` and `False`.
    if let (Integer(..), Unknown(name @ ("True" | "False"))) = (left, right) {
        return combine(infix, left, Operand::truth(name == "True"));
    }
    let text = |operand| match operand {
        Text(bytes) => Some(bytes),
        Name(name, _) => Some(name.as_bytes()),
        _ => None,
    };
    let order = match (left, right) {
        _ if let Some((a, b)) = left.exact().zip(right.exact()) => a.cmp(&b),
        (Name(a, _), Unknown(b)) | (Unknown(a), Name(b, _)) => a.cmp(b),
        (Float(a), Float(b)) => a.partial_cmp(&b)?,
        (Float(a), b) => a.partial_cmp(&(b.exact()? as f64))?,
        (a, Float(b)) => (a.exact()? as f64).partial_cmp(&b)?,
        (Integer(_, code), Text([letter])) => code.cmp(&(*letter).into()),
        // A string that could be read is not a null pointer.
        (Text(_), Integer(_, 0)) => Ordering::Greater,
        (Integer(_, 0), Text(_)) if infix != Infix::Like => Ordering::Less,
        (Integer(_, 0), Text(_)) => return Some(Operand::truth(false)),
        (_, Text(pattern)) if infix == Infix::Like => {
            let pattern = Pattern::new(&String::from_utf8_lossy(pattern));
            return Some(Operand::truth(pattern.matches(&String::from_utf8_lossy(text(left)?))));
        }
        _ => text(left)?.cmp(text(right)?),
    };
    Some(Operand::truth(match infix {
        Infix::Eq => order.is_eq(),
        Infix::Ne => order.is_ne(),
        Infix::Lt => order.is_lt(),
        Infix::Le => order.is_le(),
        Infix::Gt => order.is_gt(),
        Infix::Ge => order.is_ge(),
        _ => return None,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Spec;

    fn holds(condition: &str) -> bool {
        let args = [
            ("n", Value::Signed(-3)),
            ("path", Value::Text { bytes: b"/etc/passwd".to_vec(), cut: false }),
            ("point", Value::Struct(vec![("x".into(), Value::Double(2.5))])),
            ("req->size", Value::Unsigned(8192)),
            ("colour", Value::Name("RED".into())),
            ("gone", Value::Unavailable("optimised out".into())),
        ];
        let (_, test) = Spec::parse(&format!("f if {condition}")).unwrap().as_filter().unwrap();
        let result = Some((&Value::Errno(-2), &Shape::Int { size: 8, signed: true }));
        test.unwrap().holds(&RecordedCall {
            args: &args,
            shapes: &[],
            result,
            duration: Some(Nanos(2000)),
            comm: "worker",
        })
    }

    #[test]
    fn conditions_see_recorded_values() {
        for condition in [
            "n == -3 && n * n > 8",
            r#"path ~ "/etc/*" && path != 0"#,
            "point.x > 2",
            "req->size >> 12 == 2",
            "colour == RED",
            "$duration > 1us && $duration < 5s",
            r#"$retval < 0 && $comm == "worker""#,
            "gone > 0 || n < 0",
        ] {
            assert!(holds(condition), "{condition}");
            assert!(!holds(&format!("!({condition})")), "not {condition}");
        }
    }

    #[test]
    fn a_condition_on_an_unknown_value_never_holds() {
        for condition in ["gone == 0", "gone != 0", "absent > 1", "!absent", "n / 0 == 0"] {
            assert!(!holds(condition), "{condition}");
        }
    }

    #[test]
    fn what_needs_the_program_is_refused() {
        for probe in ["f:3", "f x", "f if %rax == 0"] {
            assert!(Spec::parse(probe).unwrap().as_filter().is_err(), "{probe}");
        }
    }
}
