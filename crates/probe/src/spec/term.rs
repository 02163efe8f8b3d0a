//! The syntax tree of captures and conditions.

/// One capture of a probe.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Item {
    /// `$params`
    Parameters,
    /// `$vars`
    Variables,
    Value {
        name: String,
        term: Term,
        format: Option<Format>,
    },
}

/// The `:TYPE` of a capture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    /// `u32`, `s`, `x8[4]`. Without a size, the value keeps its own.
    Integer {
        style: Style,
        size: Option<u8>,
        count: Option<u32>,
    },
    /// `bWIDTH@OFFSET/CONTAINER`: `size` is the container's, in bytes.
    Bits {
        width: u8,
        offset: u8,
        size: u8,
    },
    String,
    Char,
    Symbol,
    /// `string[N]`: so many pointers to strings.
    Strings(u32),
    /// `char[N]`
    Chars(u32),
    /// `be16` and `be32`: `size` is in bytes.
    BigEndian {
        size: u8,
    },
    Errno,
    Device,
    Ipv4,
    Ipv6,
    Path,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Style {
    Unsigned,
    Signed,
    Hex,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Prefix {
    Deref,
    AddressOf,
    Negate,
    Not,
    Complement,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[rustfmt::skip]
pub(crate) enum Infix {
    Or, And,
    BitOr, BitXor, BitAnd, Shl, Shr,
    Eq, Ne, Lt, Le, Gt, Ge,
    /// `~`: text against a pattern.
    Like,
    Add, Sub, Mul, Div, Rem,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Term {
    Number(u64),
    Text(Vec<u8>),
    /// A variable or an enumerator. `NAME@SOURCE` picks among statics.
    Name {
        name: String,
        source: Option<String>,
    },
    /// `%NAME`, in lower case.
    Register(String),
    /// What perf's `$stack` stands for in a fetch.
    StackPointer,
    /// `$arg1` and so on: what the register held at the entry.
    Argument(u8),
    /// An earlier capture, by its name, with its `:TYPE`.
    Formatted(Box<Term>, Format),
    /// The address of a symbol. `@SYMBOL` is a [`Term::Fetch`] of it.
    Symbol(String),
    /// perf's `+OFFSET(BASE)`: untyped memory.
    Fetch {
        base: Box<Term>,
        offset: i64,
    },
    Result,
    /// How long the call took. No engine knows it.
    Duration,
    Errno,
    Comm,
    /// `$pid`, `$uid` and the like.
    Task(callscope_model::TaskValue),
    Caller,
    Stack,
    /// `.` and `->`, which are interchangeable.
    Member(Box<Term>, String),
    Index(Box<Term>, Box<Term>),
    Slice {
        base: Box<Term>,
        start: Option<Box<Term>>,
        end: Box<Term>,
    },
    Cast {
        type_name: String,
        pointers: usize,
        operand: Box<Term>,
    },
    Prefix(Prefix, Box<Term>),
    Infix(Infix, Box<Term>, Box<Term>),
}

impl Term {
    /// Whether a probe of calls reads this only once the function returns.
    pub fn needs_result(&self) -> bool {
        self.contains(&|term| matches!(term, Term::Result | Term::Errno))
    }

    /// Whether this can be known only once the call has ended.
    pub fn needs_end(&self) -> bool {
        self.contains(&|term| matches!(term, Term::Result | Term::Duration))
    }

    /// Whether this or any part of it passes a test.
    pub fn contains(&self, test: &dyn Fn(&Term) -> bool) -> bool {
        test(self)
            || match self {
                Term::Fetch { base: a, .. }
                | Term::Member(a, _)
                | Term::Cast { operand: a, .. }
                | Term::Formatted(a, _)
                | Term::Prefix(_, a) => a.contains(test),
                Term::Index(a, b) | Term::Infix(_, a, b) => a.contains(test) || b.contains(test),
                Term::Slice { base, start, end } => {
                    start.iter().chain([base, end]).any(|term| term.contains(test))
                }
                _ => false,
            }
    }

    /// What members and elements are sought in: a `:TYPE` would hide them.
    pub fn unformatted(&self) -> &Term {
        if let Term::Formatted(term, _) = self { term } else { self }
    }

    /// The operands of the outermost run of `&&`.
    pub fn conjuncts(&self) -> Vec<&Term> {
        match self {
            Term::Infix(Infix::And, left, right) => [left.conjuncts(), right.conjuncts()].concat(),
            _ => vec![self],
        }
    }
}

impl Infix {
    pub fn gives_truth(self) -> bool {
        use Infix::{And, Eq, Ge, Gt, Le, Like, Lt, Ne, Or};
        matches!(self, Or | And | Eq | Ne | Lt | Le | Gt | Ge | Like)
    }
}
