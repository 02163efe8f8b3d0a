//! Random types, and values of them, spelled in C, Rust or Go.

use std::fmt::Write;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Language {
    C,
    Rust,
    Go,
}
use Language::{C, Go, Rust};

#[derive(Clone)]
pub enum Ty {
    Int {
        bits: u32,
        signed: bool,
    },
    Bitfield {
        bits: u32,
        signed: bool,
    },
    Float {
        bits: u32,
    },
    Bool,
    Text,
    Array(Box<Ty>, u32),
    Struct(String, Vec<Ty>),
    /// A Rust enum, whose cases may each hold one value.
    Choice(String, Vec<Option<Ty>>),
}

/// A value, and how a program prints it as JSON.
#[derive(Default)]
pub struct Instance {
    pub literal: String,
    /// For the language's `printf`.
    pub format: String,
    /// An expression for each scalar in the value.
    pub leaves: Vec<String>,
}

pub struct Generator {
    pub language: Language,
    /// The definitions of the types made so far.
    pub definitions: String,
    state: u64,
}

impl Generator {
    pub fn new(language: Language, seed: u64) -> Generator {
        Generator { language, definitions: String::new(), state: seed }
    }

    /// SplitMix64.
    pub fn below(&mut self, limit: u32) -> u32 {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ self.state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed >> 32) % u64::from(limit)) as u32
    }

    /// `depth` is 0 for a parameter or a result.
    pub fn ty(&mut self, depth: u32) -> Ty {
        let signed = self.below(2) == 0;
        match (self.below(if depth < 2 { 16 } else { 10 }), self.language) {
            (0..=3, _) => Ty::Int { bits: 8 << self.below(4), signed },
            (4..=6, _) => Ty::Float { bits: 32 << self.below(2) },
            (7, _) => Ty::Bool,
            (8, _) => Ty::Text,
            (9, C) if signed => Ty::Float { bits: 80 },
            (9, Rust) => Ty::Int { bits: 128, signed },
            (10, _) if depth != 0 || self.language != C => {
                Ty::Array(self.ty(2).into(), 1 + self.below(3))
            }
            (11 | 12, Rust) => self.choice(depth),
            _ => self.structure(depth),
        }
    }

    fn structure(&mut self, depth: u32) -> Ty {
        let mut member = |_| match self.below(8) {
            0 if self.language == C => {
                Ty::Bitfield { bits: 2 + self.below(20), signed: self.below(2) == 0 }
            }
            _ => self.ty(depth + 1),
        };
        let members: Vec<Ty> = (0..3).map(&mut member).collect();
        let members = members[..=self.below(3) as usize].to_vec();
        let name = format!("S{}", self.definitions.len());
        let declare = |(index, member)| self.declare(&format!("m{index}"), member);
        let declared: Vec<String> = members.iter().enumerate().map(declare).collect();
        let is_foreign = self.below(4) == 0;
        self.definitions += &match self.language {
            C => format!("typedef struct {{ {}; }} {name};\n", declared.join("; ")),
            Rust if is_foreign => format!(
                "#[derive(Clone, Copy)] #[repr(C)] struct {name} {{ {} }}\n",
                declared.join(", ")
            ),
            Rust => format!("#[derive(Clone, Copy)] struct {name} {{ {} }}\n", declared.join(", ")),
            Go => format!("type {name} struct {{ {} }}\n", declared.join("; ")),
        };
        Ty::Struct(name, members)
    }

    fn choice(&mut self, depth: u32) -> Ty {
        let count = 2 + self.below(2);
        let cases: Vec<Option<Ty>> =
            (0..count).map(|_| (self.below(2) == 0).then(|| self.ty(depth + 1))).collect();
        let name = format!("E{}", self.definitions.len());
        let declare = |(index, case): (usize, &Option<Ty>)| match case {
            Some(payload) => format!("V{index}({})", self.spell(payload)),
            None => format!("V{index}"),
        };
        let declared: Vec<String> = cases.iter().enumerate().map(declare).collect();
        writeln!(
            self.definitions,
            "#[derive(Clone, Copy)] enum {name} {{ {} }}",
            declared.join(", ")
        )
        .unwrap();
        Ty::Choice(name, cases)
    }

    pub fn declare(&self, name: &str, ty: &Ty) -> String {
        match (self.language, ty) {
            (C, Ty::Array(element, count)) => self.declare(&format!("{name}[{count}]"), element),
            (C, Ty::Bitfield { bits, .. }) => format!("{} {name} : {bits}", self.spell(ty)),
            (C, _) => format!("{} {name}", self.spell(ty)),
            (Rust, _) => format!("{name}: {}", self.spell(ty)),
            (Go, _) => format!("{name} {}", self.spell(ty)),
        }
    }

    pub fn spell(&self, ty: &Ty) -> String {
        let prefix = |signed: &bool| if *signed { "" } else { "u" };
        match (ty, self.language) {
            (Ty::Int { bits, signed }, C) => format!("{}int{bits}_t", prefix(signed)),
            (Ty::Int { bits, signed }, Rust) => {
                format!("{}{bits}", if *signed { 'i' } else { 'u' })
            }
            (Ty::Int { bits, signed }, Go) => format!("{}int{bits}", prefix(signed)),
            (Ty::Bitfield { signed, .. }, _) => format!("{}int32_t", prefix(signed)),
            (Ty::Float { bits: 32 }, C) => "float".into(),
            (Ty::Float { bits: 64 }, C) => "double".into(),
            (Ty::Float { .. }, C) => "long double".into(),
            (Ty::Float { bits }, Rust) => format!("f{bits}"),
            (Ty::Float { bits }, Go) => format!("float{bits}"),
            (Ty::Bool, _) => "bool".into(),
            (Ty::Text, _) => self.pick(["const char *", "&'static str", "string"]).into(),
            (Ty::Array(element, count), Rust) => format!("[{}; {count}]", self.spell(element)),
            (Ty::Array(element, count), _) => format!("[{count}]{}", self.spell(element)),
            (Ty::Struct(name, _) | Ty::Choice(name, _), _) => name.clone(),
        }
    }

    /// The one of C's, Rust's and Go's that applies.
    pub fn pick<'a>(&self, spellings: [&'a str; 3]) -> &'a str {
        spellings[self.language as usize]
    }

    /// A value of `ty`, which the program holds in `path`.
    pub fn instance(&mut self, ty: &Ty, path: &str) -> Instance {
        let any = self.pick(["", "{}", "%v"]);
        let is_c = self.language == C;
        let leaf = |literal: String, c_format: &str, c_leaf: String| Instance {
            literal,
            format: if is_c { c_format } else { any }.into(),
            leaves: vec![if is_c { c_leaf } else { path.into() }],
        };
        match ty {
            Ty::Int { bits, signed } | Ty::Bitfield { bits, signed } => {
                let random = (0..4).fold(0, |all, _| all << 32 | u128::from(self.below(u32::MAX)));
                match signed {
                    true => leaf(
                        (random as i128 >> (128 - bits)).to_string(),
                        "%ld",
                        format!("(long){path}"),
                    ),
                    false => leaf(
                        format!("{:#x}", random >> (128 - bits)),
                        "%lu",
                        format!("(unsigned long){path}"),
                    ),
                }
            }
            Ty::Float { .. } => leaf(
                format!("{}.25", self.below(2000) as i32 - 1000),
                "%g",
                format!("(double){path}"),
            ),
            Ty::Bool => leaf(
                (self.below(2) == 0).to_string(),
                "%s",
                format!("{path} ? \"true\" : \"false\""),
            ),
            Ty::Text => {
                let text = leaf(format!("\"text {}\"", self.below(1000)), "%s", path.into());
                Instance { format: format!("\\\"{}\\\"", text.format), ..text }
            }
            Ty::Array(element, count) => {
                let all = join(
                    (0..*count).map(|index| self.instance(element, &format!("{path}[{index}]"))),
                );
                let literal = match self.language {
                    C => format!("{{{}}}", all.literal),
                    Rust => format!("[{}]", all.literal),
                    Go => format!("{}{{{}}}", self.spell(ty), all.literal),
                };
                Instance { literal, format: format!("[{}]", all.format), ..all }
            }
            Ty::Struct(name, members) => {
                let all = join(members.iter().enumerate().map(|(index, member)| {
                    let one = self.instance(member, &format!("{path}.m{index}"));
                    let label = if is_c { String::new() } else { format!("m{index}: ") };
                    Instance {
                        literal: label + &one.literal,
                        format: format!("\\\"m{index}\\\":{}", one.format),
                        ..one
                    }
                }));
                let literal = format!("{}{{{}}}", if is_c { "" } else { name }, all.literal);
                Instance { literal, format: self.braced(&all.format), ..all }
            }
            Ty::Choice(name, cases) => {
                let index = self.below(cases.len() as u32) as usize;
                let case = format!("{name}::V{index}");
                let label = format!("\\\"V{index}\\\"");
                let Some(payload) = &cases[index] else {
                    return Instance { literal: case, format: label, leaves: Vec::new() };
                };
                let one = self.instance(
                    payload,
                    &format!("(match {path} {{ {case}(it) => it, _ => abort() }})"),
                );
                let format = self.braced(&format!("{label}:{}", one.format));
                Instance { literal: format!("{case}({})", one.literal), format, ..one }
            }
        }
    }

    pub fn braced(&self, format: &str) -> String {
        format!("{}{format}{}", self.pick(["{", "{{", "{"]), self.pick(["}", "}}", "}"]))
    }
}

/// Several values, with commas between them.
pub fn join(instances: impl Iterator<Item = Instance>) -> Instance {
    let append = |all: Instance, next: Instance| Instance {
        literal: format!("{}, {}", all.literal, next.literal),
        format: format!("{},{}", all.format, next.format),
        leaves: [all.leaves, next.leaves].concat(),
    };
    instances.reduce(append).unwrap_or_default()
}
