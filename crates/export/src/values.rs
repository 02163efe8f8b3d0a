//! Values, in the few types that other formats have. They read as in callscope's own JSON.

use std::borrow::Cow;

use callscope_model::Value;
use callscope_report::{json_value, whole_characters};

/// The name under which a result is shown among arguments. No parameter can have it.
pub const RESULT: &str = "return";

pub enum Scalar<'a> {
    Signed(i64),
    Unsigned(u64),
    Pointer(u64),
    Float(f64),
    Bool(bool),
    /// Text, or a number that fits none of the others.
    Text(Cow<'a, str>),
}

impl Scalar<'_> {
    /// A struct, a list or an unavailable value becomes its JSON.
    pub fn of(value: &Value) -> Scalar<'_> {
        let digits = |number: &dyn ToString| Scalar::Text(number.to_string().into());
        match *value {
            Value::Signed(number) => {
                number.try_into().map_or_else(|_| digits(&number), Scalar::Signed)
            }
            Value::Unsigned(number) => {
                number.try_into().map_or_else(|_| digits(&number), Scalar::Unsigned)
            }
            Value::Hex(number) | Value::Octal(number) => Scalar::Unsigned(number),
            Value::Char(code) => Scalar::Signed(code),
            Value::Errno(number) => Scalar::Signed(number.into()),
            Value::Bool(truth) => Scalar::Bool(truth),
            // By way of its shortest digits, so that 0.1 does not turn into 0.10000000149.
            Value::Single(number) => Scalar::Float(number.to_string().parse().unwrap_or(f64::NAN)),
            Value::Double(number) => Scalar::Float(number),
            Value::Described { ref data, .. } => Scalar::of(data),
            Value::Null => Scalar::Pointer(0),
            Value::Pointer(address) => Scalar::Pointer(address),
            Value::Name(ref text) | Value::WideFloat(ref text) => Scalar::Text(text.into()),
            Value::Text { ref bytes, cut } => Scalar::Text(
                String::from_utf8_lossy(whole_characters(bytes, cut))
                    + if cut { "…" } else { "" },
            ),
            Value::Struct(_) | Value::List { .. } | Value::Unavailable(_) => {
                let mut json = Vec::new();
                json_value(&mut json, value);
                Scalar::Text(String::from_utf8_lossy(&json).into_owned().into())
            }
        }
    }
}
