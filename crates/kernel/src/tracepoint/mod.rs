//! Tracepoints, as their `format` files in tracefs describe them.

mod expression;
mod labels;
mod print_format;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use callscope_model::{
    BinaryOp, Capture, Expr, Field, Location, Place, Plan, Read, Shape, Storage, Type, TypeId,
};
use callscope_probe::VarKind;
use callscope_probe::capture::Variable;

use crate::declared::{Declared, integer, split_declaration};
use crate::event::Event;
use crate::notation;
use callscope_values::forms::fields::{BUFFER_LIMIT, bytes, whole, words};
use labels::{Enumerator, Labels};
use print_format::Hint;

pub const OBJECT: &str = "tracepoint";
const STRING_LIMIT: u32 = 1024;

pub struct Tracepoint {
    category: Box<str>,
    name: Box<str>,
    pub id: u32,
    members: Vec<Member>,
}

/// One field of the event's record.
struct Member {
    name: Box<str>,
    /// Of the elements, if there are several.
    type_name: Box<str>,
    offset: u32,
    size: u32,
    signed: bool,
    layout: Layout,
    hint: Option<Hint>,
    labels: Option<Labels>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Layout {
    Scalar,
    Array {
        stride: u8,
    },
    /// The field holds the data's offset in its low 16 bits and its length in the high ones. The
    /// offset counts from this place in the record.
    Dynamic {
        origin: u32,
    },
}

impl Tracepoint {
    /// `None` if the text is not that of a format file.
    pub fn parse(
        category: &str,
        name: &str,
        format: &str,
        enumerator: Enumerator<'_>,
    ) -> Option<Tracepoint> {
        let value = |key| format.lines().find_map(|line| line.strip_prefix(key));
        let mut members: Vec<_> = format.lines().filter_map(Member::parse).collect();
        members.retain(|m| !m.name.starts_with("common_") && &*m.name != "__syscall_nr");
        // Recent kernels add the strings behind a syscall's pointers, but not for BPF programs.
        if category == "syscalls" {
            members.retain(|member| member.layout == Layout::Scalar);
        }
        let printing = format.split_once("\nprint fmt: ").map_or("", |(_, rest)| rest);
        for (conversion, argument) in print_format::arguments(printing) {
            let hint = print_format::hint(conversion, argument);
            // To a hint, the conversion of a network address is only that of a pointer.
            if (hint.is_none() || conversion.starts_with("pI"))
                && let Some((field, labels)) = Labels::parse(conversion, argument, enumerator)
                && let Some(member) = members.iter_mut().find(|member| &*member.name == field)
            {
                match &mut member.labels {
                    Some(earlier) => earlier.extend(labels),
                    None => member.labels = Some(labels),
                }
            } else if let Some((field, hint)) = hint
                && let Some(member) = members.iter_mut().find(|member| &*member.name == field)
            {
                member.hint.get_or_insert(hint);
            }
        }
        let id = value("ID: ")?.parse().ok()?;
        Some(Tracepoint { category: category.into(), name: name.into(), id, members })
    }

    /// How ftrace shows one of the fields, as a shape for a number of `size` bytes.
    pub fn labels_of(&self, field: &str, size: u8) -> Option<Shape> {
        let member = self.members.iter().find(|member| &*member.name == field)?;
        member.labels.as_ref()?.shape(size.into(), member.signed)
    }
}

impl Event for Tracepoint {
    fn name(&self) -> String {
        format!("{}:{}", self.category, self.name)
    }

    fn object(&self) -> &'static str {
        OBJECT
    }

    fn place(&self) -> Place {
        Place::Tracepoint { category: self.category.clone(), name: self.name.clone(), id: self.id }
    }

    fn signature(&self) -> String {
        let members: Vec<_> = self.members.iter().map(Member::declaration).collect();
        format!("{}({})", self.name(), members.join(", "))
    }

    fn captures(&self) -> (Capture, Capture) {
        let mut capture = Capture::default();
        capture.args = self.members.iter().map(|member| member.field(&mut capture.plan)).collect();
        (capture, Capture::default())
    }

    fn variables(&self, types: &mut Declared) -> Vec<Variable> {
        self.members.iter().map(|member| member.variable(types)).collect()
    }

    fn constants(&self) -> Vec<(u64, Box<str>)> {
        let mut constants = Vec::new();
        for member in &self.members {
            if let Some(Hint::Choice(names) | Hint::Flags(names)) = &member.hint {
                constants.extend_from_slice(names);
            }
            if let Some(Labels::Choice(names) | Labels::Flags(names)) = &member.labels {
                constants.extend_from_slice(names);
            }
        }
        constants
    }
}

impl Member {
    /// Reads `field:char comm[16]; offset:8; size:16; signed:0;`.
    fn parse(line: &str) -> Option<Member> {
        let mut parts = line.split(';').map(str::trim);
        let mut part = |key| parts.next()?.strip_prefix(key);
        let declaration = part("field:")?;
        let offset: u32 = part("offset:")?.parse::<u16>().ok()?.into();
        let size: u32 = part("size:")?.parse::<u16>().ok()?.into();
        let signed = part("signed:")? == "1";

        let (declaration, layout) = match declaration.split_once(' ')? {
            ("__data_loc", rest) => (rest, Layout::Dynamic { origin: 0 }),
            ("__rel_loc", rest) => (rest, Layout::Dynamic { origin: offset + size }),
            _ => match declaration.split_once('[') {
                Some((element, bound)) => {
                    let count = bound.trim_end_matches(']').parse().ok();
                    let known = || Some(integer(split_declaration(element).0)?.0.into());
                    let stride = count.and_then(|count| size.checked_div(count)).or_else(known);
                    let stride = stride.filter(|stride| is_word_size(*stride)).unwrap_or(1);
                    (element, Layout::Array { stride: stride as u8 })
                }
                None if is_word_size(size) => (declaration, Layout::Scalar),
                None => (declaration, Layout::Array { stride: 1 }),
            },
        };
        let (type_name, name) = split_declaration(declaration);
        let type_name = type_name.trim_end_matches("[]").into();
        Some(Member {
            name: name.into(),
            type_name,
            offset,
            size,
            signed,
            layout,
            hint: None,
            labels: None,
        })
    }

    fn declaration(&self) -> String {
        let bound = match self.layout {
            Layout::Scalar => String::new(),
            Layout::Array { stride } => format!("[{}]", self.size / u32::from(stride)),
            Layout::Dynamic { .. } => "[]".to_owned(),
        };
        let gap = if self.is_pointer() { "" } else { " " };
        format!("{}{gap}{}{bound}", self.type_name, self.name)
    }

    fn is_pointer(&self) -> bool {
        self.type_name.ends_with('*')
    }

    fn is_text(&self) -> bool {
        matches!(&*self.type_name, "char" | "const char")
    }

    fn address(&self) -> Expr {
        Expr::Context.offset(self.offset.into())
    }

    fn dynamic_data(&self, origin: u32) -> Expr {
        let start = Expr::Context.offset(origin.into());
        Expr::binary(BinaryOp::Add, start, self.address().load(2))
    }

    /// The size and the sign of one element. Syscall events widen every parameter to a word.
    fn element(&self) -> (u8, bool) {
        let declared = integer(&self.type_name);
        match self.layout {
            Layout::Scalar => declared
                .filter(|(size, _)| u32::from(*size) < self.size)
                .unwrap_or((self.size as u8, self.signed)),
            Layout::Array { stride } => (stride, self.signed),
            Layout::Dynamic { .. } => declared.unwrap_or((1, false)),
        }
    }

    /// The field, with the words that ftrace or its type have for it.
    fn field(&self, plan: &mut Plan) -> Field {
        let mut field = self.plain_field(plan);
        let is_number = matches!(field.shape, Shape::Int { .. } | Shape::Hex { .. });
        let shown = match &self.labels {
            Some(labels)
                if is_number || matches!(field.shape, Shape::Array { count: Some(_), .. }) =>
            {
                let size = if is_number { self.element().0.into() } else { self.size };
                labels.shape(size, self.signed)
            }
            None if is_number => notation::of_type_name(&self.type_name, self.size),
            _ => None,
        };
        if let Some(shown) = shown {
            field.shape = field.shape.shown_as(shown);
        }
        field
    }

    fn plain_field(&self, plan: &mut Plan) -> Field {
        let (size, signed) = self.element();
        let element = match self.is_pointer() {
            true => Shape::Pointer,
            false if &*self.type_name == "bool" => Shape::Bool { size },
            false => Shape::Int { size, signed },
        };
        let list =
            |count| Shape::Array { count, stride: size.into(), element: Arc::new(element.clone()) };
        let (shape, read) = match self.layout {
            Layout::Scalar => {
                let value = self.address().load(size);
                let shape = self.hint.as_ref().and_then(|hint| hint.shape(size, signed));
                if shape == Some(Shape::CString) {
                    plan.add(Read::Text { address: value.clone(), limit: STRING_LIMIT });
                }
                return words(plan, &self.name, shape.unwrap_or(element), [value]);
            }
            Layout::Array { .. } if self.is_text() && self.size == 0 => {
                (Shape::Buffer, Read::Text { address: self.address(), limit: STRING_LIMIT })
            }
            Layout::Array { .. } => {
                let read = bytes(self.address(), self.size.min(STRING_LIMIT));
                let text = self.is_text().then_some(Shape::CharArray { size: self.size });
                (text.unwrap_or_else(|| list(Some(self.size / u32::from(size)))), read)
            }
            Layout::Dynamic { origin } if self.is_text() => (
                Shape::Buffer,
                Read::Text { address: self.dynamic_data(origin), limit: STRING_LIMIT },
            ),
            Layout::Dynamic { origin } => {
                let address = self.dynamic_data(origin);
                let length = self.address().offset(2).load(2);
                (list(None), Read::Bytes { address, length, limit: BUFFER_LIMIT })
            }
        };
        whole(plan, &self.name, shape, read)
    }

    fn variable(&self, types: &mut Declared) -> Variable {
        let (size, signed) = self.element();
        let element = match self.hint {
            Some(Hint::Function) if size == 8 => {
                let result = TypeId::VOID;
                let parameters = Vec::new();
                let target = types.add(Type::Function { result, parameters, variadic: false });
                types.add(Type::Pointer { name: None, target })
            }
            _ if self.is_pointer() => types.declare(&self.type_name),
            _ => types.integer(&self.type_name, size, signed),
        };
        let (ty, storage) = match self.layout {
            Layout::Scalar => (element, Storage::Memory(self.address())),
            Layout::Array { stride } => {
                let counts = vec![Some((self.size / u32::from(stride)).into())];
                (
                    types.add(Type::Array { element, counts, vector: false }),
                    Storage::Memory(self.address()),
                )
            }
            Layout::Dynamic { origin } => {
                let pointer = types.add(Type::Pointer { name: None, target: element });
                (pointer, Storage::Value(self.dynamic_data(origin)))
            }
        };
        let location = Location::Whole(storage);
        Variable { name: self.name.clone(), ty, location, kind: VarKind::Parameter }
    }
}

fn is_word_size(size: u32) -> bool {
    matches!(size, 1 | 2 | 4 | 8)
}
