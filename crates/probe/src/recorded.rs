//! Probes as filters over a recording, where only names and decoded values are left.

use std::cmp::Ordering;

use callscope_model::{Function, Value};

use crate::name::NameMatcher;
use crate::spec::term::{Infix, Prefix, Term};
use crate::{Pattern, Position, Provider, Spec};

/// The functions of a recording that a probe stands for.
pub struct RecordedPlace {
    spec: Spec,
    name: Option<NameMatcher>,
}

/// A probe's condition, tested on decoded values.
pub struct RecordedCondition(Term);

impl Spec {
    /// The two halves of this probe as a filter, or why it cannot be one.
    pub fn as_filter(&self) -> Result<(RecordedPlace, Option<RecordedCondition>), &'static str> {
        if !matches!(self.position, Position::Call | Position::Return) {
            return Err("a recording is filtered by function, not by line, offset or address");
        }
        if !self.items.is_empty() {
            return Err("nothing more can be captured from a recording");
        }
        if self.condition.as_ref().is_some_and(|term| term.contains(&needs_program)) {
            return Err("in a recording, a condition can use only the values that were recorded");
        }
        let name = self.function.as_ref().map(NameMatcher::new);
        Ok((
            RecordedPlace { spec: self.clone(), name },
            self.condition.clone().map(RecordedCondition),
        ))
    }
}

impl RecordedPlace {
    /// With no provider, a probe matches kernel functions too.
    pub fn matches(&self, function: &Function) -> bool {
        let Spec { provider, object, source, .. } = &self.spec;
        let is_in =
            |source: &Pattern| function.file.as_ref().is_some_and(|f| source.matches_path(f));
        [Provider::User, function.provider].contains(provider)
            && object.as_ref().is_none_or(|o| o.matches_file_name(&function.object))
            && source.as_ref().is_none_or(is_in)
            && self.name.as_ref().is_none_or(|name| name.matches_name(&function.name))
    }
}

impl RecordedCondition {
    pub fn needs_result(&self) -> bool {
        self.0.needs_result()
    }

    /// A condition that uses a value which is absent or unavailable does not hold.
    pub fn holds(&self, args: &[(&str, Value)], result: Option<&Value>, comm: &str) -> bool {
        Call { args, result, comm }.truth(&self.0).unwrap_or(false)
    }
}

fn needs_program(term: &Term) -> bool {
    use Term::{Comm, Index, Infix, Member, Name, Number, Result, Text};
    match term {
        Term::Prefix(prefix, _) => *prefix == Prefix::AddressOf,
        Number(_) | Text(_) | Name { .. } | Result | Comm | Member(..) | Index(..) | Infix(..) => {
            false
        }
        _ => true,
    }
}

#[derive(Clone, Copy)]
enum Operand<'a> {
    Integer(i128),
    Float(f64),
    Text(&'a [u8]),
    /// An enumerator, a function or flags.
    Name(&'a str),
    /// A name in the condition that is no argument's. It can only be compared with a `Name`.
    Unknown(&'a str),
}

struct Call<'a> {
    args: &'a [(&'a str, Value)],
    result: Option<&'a Value>,
    comm: &'a str,
}

impl<'a> Call<'a> {
    fn truth(&self, term: &'a Term) -> Option<bool> {
        match self.operand(term)? {
            Operand::Integer(number) => Some(number != 0),
            Operand::Float(number) => Some(number != 0.0),
            Operand::Text(_) => Some(true),
            Operand::Name(_) | Operand::Unknown(_) => None,
        }
    }

    fn operand(&self, term: &'a Term) -> Option<Operand<'a>> {
        if let Some(value) = self.value(term) {
            return operand_of(value);
        }
        let boolean = |truth: bool| Operand::Integer(truth.into());
        Some(match term {
            Term::Number(number) => Operand::Integer((*number).into()),
            Term::Text(text) => Operand::Text(text),
            Term::Comm => Operand::Text(self.comm.as_bytes()),
            Term::Name { name, .. } if name == "nil" => boolean(false),
            Term::Name { name, .. } => Operand::Unknown(name),
            Term::Prefix(Prefix::Not, inner) => boolean(!self.truth(inner)?),
            Term::Prefix(prefix, inner) => match (prefix, self.operand(inner)?) {
                (Prefix::Negate, Operand::Integer(number)) => {
                    Operand::Integer(number.checked_neg()?)
                }
                (Prefix::Negate, Operand::Float(number)) => Operand::Float(-number),
                (Prefix::Complement, Operand::Integer(number)) => Operand::Integer(!number),
                _ => return None,
            },
            Term::Infix(Infix::And, left, right) => {
                boolean(self.truth(left)? && self.truth(right)?)
            }
            Term::Infix(Infix::Or, left, right) => {
                boolean(self.truth(left) == Some(true) || self.truth(right)?)
            }
            Term::Infix(infix, left, right) => {
                combine(*infix, self.operand(left)?, self.operand(right)?)?
            }
            _ => return None,
        })
    }

    /// A recorded value or a part of one. A capture is found by the expression that names it.
    fn value(&self, term: &'a Term) -> Option<&'a Value> {
        if let Some((_, value)) = self.args.iter().find(|(name, _)| spells(name, term)) {
            return Some(value);
        }
        match term {
            Term::Result => self.result,
            Term::Member(base, wanted) => match self.value(base)? {
                Value::Struct(members) => {
                    members.iter().find(|(name, _)| **name == **wanted).map(|(_, value)| value)
                }
                _ => None,
            },
            Term::Index(base, index) => match (self.value(base)?, self.operand(index)?) {
                (Value::List { items, .. }, Operand::Integer(at)) => {
                    items.get(usize::try_from(at).ok()?)
                }
                _ => None,
            },
            _ => None,
        }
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

fn operand_of(value: &Value) -> Option<Operand<'_>> {
    Some(match value {
        Value::Signed(number) => Operand::Integer(*number),
        Value::Unsigned(number) => {
            i128::try_from(*number).map_or(Operand::Float(*number as f64), Operand::Integer)
        }
        Value::Hex(word) | Value::Octal(word) | Value::Pointer(word) => {
            Operand::Integer((*word).into())
        }
        Value::Char(code) => Operand::Integer((*code).into()),
        Value::Errno(result) => Operand::Integer((*result).into()),
        Value::Bool(truth) => Operand::Integer((*truth).into()),
        Value::Null => Operand::Integer(0),
        Value::Single(number) => Operand::Float((*number).into()),
        Value::Double(number) => Operand::Float(*number),
        Value::WideFloat(digits) => Operand::Float(digits.parse().ok()?),
        Value::Name(name) => Operand::Name(name),
        Value::Text { bytes, .. } => Operand::Text(bytes),
        Value::Struct(_) | Value::List { .. } | Value::Unavailable(_) => return None,
    })
}

fn combine<'a>(infix: Infix, left: Operand<'a>, right: Operand<'a>) -> Option<Operand<'a>> {
    use Operand::{Float, Integer, Name, Text, Unknown};
    let text = |operand| match operand {
        Text(bytes) => Some(bytes),
        Name(name) => Some(name.as_bytes()),
        _ => None,
    };
    let order = match (left, right) {
        (Integer(a), Integer(b)) => {
            if let Some(result) = arithmetic(infix, a, b) {
                return Some(Integer(result));
            }
            a.cmp(&b)
        }
        (Name(a), Unknown(b)) | (Unknown(a), Name(b)) => a.cmp(b),
        (Float(a), Float(b)) => a.partial_cmp(&b)?,
        (Float(a), Integer(b)) => a.partial_cmp(&(b as f64))?,
        (Integer(a), Float(b)) => (a as f64).partial_cmp(&b)?,
        (Integer(code), Text([letter])) => code.cmp(&(*letter).into()),
        // A string that could be read is not a null pointer.
        (Text(_), Integer(0)) => Ordering::Greater,
        (Integer(0), Text(_)) => Ordering::Less,
        (_, Text(pattern)) if infix == Infix::Like => {
            let pattern = Pattern::new(&String::from_utf8_lossy(pattern));
            return Some(Integer(pattern.matches(&String::from_utf8_lossy(text(left)?)).into()));
        }
        _ => text(left)?.cmp(text(right)?),
    };
    let holds = match infix {
        Infix::Eq => order.is_eq(),
        Infix::Ne => order.is_ne(),
        Infix::Lt => order.is_lt(),
        Infix::Le => order.is_le(),
        Infix::Gt => order.is_gt(),
        Infix::Ge => order.is_ge(),
        _ => return None,
    };
    Some(Integer(holds.into()))
}

fn arithmetic(infix: Infix, a: i128, b: i128) -> Option<i128> {
    match infix {
        Infix::Add => a.checked_add(b),
        Infix::Sub => a.checked_sub(b),
        Infix::Mul => a.checked_mul(b),
        Infix::Div => a.checked_div(b),
        Infix::Rem => a.checked_rem(b),
        Infix::BitAnd => Some(a & b),
        Infix::BitOr => Some(a | b),
        Infix::BitXor => Some(a ^ b),
        Infix::Shl => a.checked_shl(b.try_into().ok()?),
        Infix::Shr => a.checked_shr(b.try_into().ok()?),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
        test.unwrap().holds(&args, Some(&Value::Errno(-2)), "worker")
    }

    #[test]
    fn conditions_see_recorded_values() {
        for condition in [
            "n == -3 && n * n > 8",
            r#"path ~ "/etc/*" && path != 0"#,
            "point.x > 2",
            "req->size >> 12 == 2",
            "colour == RED",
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
