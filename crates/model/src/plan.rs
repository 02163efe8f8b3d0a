//! Capture plans: what a site reads, in terms that every engine can run.
//!
//! [`crate::interpret`] is the reference for what a plan means.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{FileAddress, Walk};

/// A register, by the number that DWARF gives it on the traced code's processor. The `arch` crate
/// has their names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Reg(pub u16);

/// Arithmetic wraps. A shift uses the low six bits of its count. Comparisons give 0 or 1.
/// Division by zero faults.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[rustfmt::skip]
#[expect(missing_docs, reason = "the names say it, and `interpret::binary` defines them")]
pub enum BinaryOp {
    Add, Sub, Mul, DivSigned, DivUnsigned, RemSigned, RemUnsigned,
    And, Or, Xor, Shl, Shr, Sar,
    Eq, Ne, LtSigned, LeSigned, LtUnsigned, LeUnsigned,
}

/// An operator with one operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum UnaryOp {
    /// Keeps the low 1, 2 or 4 bytes.
    ZeroExtend(u8),
    /// Extends the sign of the low 1, 2 or 4 bytes.
    SignExtend(u8),
    /// Only in the kernel: turns the address of a `struct path` into that of its whole name, as a
    /// C string. The text lasts until the next such operator runs.
    NamePath,
    /// As `NamePath`, for a `struct dentry`. The name starts at the root of its file system.
    NameDentry,
}

/// A comparison with constant text. It reads no further than the first byte that differs.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TextTest {
    /// The bytes that must be there. A test for a whole C string includes its NUL.
    pub prefix: Vec<u8>,
}

/// What the kernel knows about the task that reaches a site. Ids are those that callscope sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum TaskValue {
    /// The id of its process.
    Pid,
    /// Its own id.
    Tid,
    /// Its real user id.
    Uid,
    /// The number of the CPU that it runs on.
    Cpu,
    /// The id of its cgroup of version 2.
    Cgroup,
    /// The address of its `task_struct`.
    Task,
}

/// A 64-bit computation at a site. It either gives a value or faults.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Expr {
    /// A constant.
    Const(u64),
    /// A general register or the condition flags, just before the site's instruction runs. Only
    /// code that knows the processor names one: the rest uses the roles below.
    Reg(Reg),
    /// The low 64 bits of a vector register.
    Vector(u8),
    /// An integer argument, counting from 0: a function's at its entry, or a syscall's at its entry
    /// and its return.
    Argument(u8),
    /// At a return: a word of the integer result, counting from 0.
    Result(u8),
    /// At a function's entry or exit: where the call returns to. Faults if that cannot be read.
    ReturnAddress,
    /// The stack pointer.
    StackPointer,
    /// At a tracepoint: the address of the event's fields.
    Context,
    /// A file address of the site's object, plus that object's load bias.
    Address(FileAddress),
    /// The base of thread-local storage. In the kernel, that of the CPU's per-CPU variables.
    ThreadPointer,
    /// Something about the current task. User code has only its ids and its CPU.
    Task(TaskValue),
    /// Only in the kernel: where the anchor of a [`crate::ModuleSection`] is now. It is zero unless
    /// that build of the module is loaded.
    Section {
        /// The build's id.
        build: u32,
        /// The index of the section.
        index: u8,
    },
    /// At a return: what [`Expr::Argument`] gave on entry. The entry's plan must set
    /// [`Plan::keeps_arguments`]. Faults if the engine no longer has the value.
    Entry(u8),
    /// In a [`Walk`]: what it last set this local to.
    Local(u8),
    /// Loads 1, 2, 4 or 8 bytes, zero-extended.
    Load(Box<Expr>, u8),
    /// An operator with one operand.
    Unary(UnaryOp, Box<Expr>),
    /// An operator with a left and a right operand.
    Binary(BinaryOp, Box<Expr>, Box<Expr>),
    /// The second if the first is not zero, else the third. The other is not evaluated.
    Select(Box<[Expr; 3]>),
    /// 1 if the memory at this address passes the test, else 0.
    TextIs(Box<Expr>, TextTest),
    /// The C library's `errno`. In a function's exit it asks for that: each site that can end the
    /// call reads it in its own way, and says where in [`crate::Layout::errno`]. It always faults.
    Errno,
    /// Of the integer arguments that the `printf` format at this address takes, a bit for each that
    /// is a string. See [`crate::interpret::string_conversions`].
    StringConversions(Box<Expr>),
    /// 1 if the thread's name, padded with NULs to 16 bytes, passes the test, else 0.
    CommIs(TextTest),
}

impl Expr {
    /// Makes an [`Expr::Binary`].
    pub fn binary(op: BinaryOp, left: Expr, right: Expr) -> Expr {
        Expr::Binary(op, Box::new(left), Box::new(right))
    }

    /// Makes an [`Expr::Select`].
    pub fn select(test: Expr, then: Expr, otherwise: Expr) -> Expr {
        Expr::Select(Box::new([test, then, otherwise]))
    }

    /// An expression that always faults, so that what depends on it is unavailable.
    pub fn fault() -> Expr {
        Expr::binary(BinaryOp::DivUnsigned, Expr::Const(0), Expr::Const(0))
    }

    /// Adds a constant, folding it into one that is already there.
    #[must_use]
    pub fn offset(self, by: i64) -> Expr {
        match self {
            _ if by == 0 => self,
            Expr::Const(value) => Expr::Const(value.wrapping_add_signed(by)),
            Expr::Address(address) => Expr::Address(address.offset(by)),
            Expr::Binary(BinaryOp::Add, base, addend) if matches!(*addend, Expr::Const(_)) => {
                Expr::binary(BinaryOp::Add, *base, addend.offset(by))
            }
            _ => Expr::binary(BinaryOp::Add, self, Expr::Const(by as u64)),
        }
    }

    /// Loads `size` bytes from the address that this gives.
    #[must_use]
    pub fn load(self, size: u8) -> Expr {
        Expr::Load(Box::new(self), size)
    }

    /// The expressions that this one is made from.
    pub fn operands(&self) -> impl Iterator<Item = &Expr> {
        let operands = match self {
            Expr::Load(a, _)
            | Expr::Unary(_, a)
            | Expr::TextIs(a, _)
            | Expr::StringConversions(a) => [Some(&**a), None, None],
            Expr::Binary(_, a, b) => [Some(&**a), Some(&**b), None],
            Expr::Select(all) => all.each_ref().map(Some),
            _ => [None; 3],
        };
        operands.into_iter().flatten()
    }

    /// Replaces each part for which `replacement` gives something, from the outside in.
    pub fn replace(&mut self, replacement: &impl Fn(&Expr) -> Option<Expr>) {
        if let Some(new) = replacement(self) {
            *self = new;
            return;
        }
        match self {
            Expr::Load(a, _)
            | Expr::Unary(_, a)
            | Expr::TextIs(a, _)
            | Expr::StringConversions(a) => a.replace(replacement),
            Expr::Binary(_, a, b) => {
                a.replace(replacement);
                b.replace(replacement);
            }
            Expr::Select(all) => all.iter_mut().for_each(|part| part.replace(replacement)),
            _ => {}
        }
    }

    /// Whether `test` holds for this expression or for any part of it.
    pub fn contains(&self, test: &impl Fn(&Expr) -> bool) -> bool {
        test(self) || self.operands().any(|operand| operand.contains(test))
    }

    /// Decides the record layout of [`Read::Word`], so it is part of the recording format.
    pub fn can_fault(&self) -> bool {
        use BinaryOp::{DivSigned, DivUnsigned, RemSigned, RemUnsigned};
        self.contains(&|expr| {
            matches!(
                expr,
                Expr::Load(..)
                    | Expr::ReturnAddress
                    | Expr::Entry(_)
                    | Expr::TextIs(..)
                    | Expr::Errno
                    | Expr::Task(TaskValue::Cpu)
                    | Expr::Unary(UnaryOp::NamePath | UnaryOp::NameDentry, _)
                    | Expr::Binary(DivSigned | DivUnsigned | RemSigned | RemUnsigned, ..)
            )
        })
    }
}

/// One thing that a site copies into its record. [`crate::record`] gives each one's layout.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Read {
    /// The value of an expression.
    Word(Expr),
    /// The low 8, 16 or 32 bytes of a vector register.
    Vector {
        /// Which, counting from 0.
        register: u8,
        /// How many bytes.
        size: u8,
    },
    /// A register of the floating-point stack, counting from its top, padded to 16 bytes.
    FloatStack(u8),
    /// `length` bytes, but no more than `limit`.
    Bytes {
        /// Where they start.
        address: Expr,
        /// How many there are.
        length: Expr,
        /// The most that are copied.
        limit: u32,
    },
    /// Bytes up to a NUL, but no more than `limit`.
    Text {
        /// Where they start.
        address: Expr,
        /// The most that are copied.
        limit: u32,
    },
    /// What an interpreter knows of one of its frames. It is the only read of its plan.
    Walk(Arc<Walk>),
    /// The thread's name, padded with NULs to 16 bytes.
    Comm,
    /// The return addresses of the current stack, innermost first.
    Stack,
}

/// What a site does each time it is reached.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Plan {
    /// No record is written if this gives zero or faults.
    pub condition: Option<Expr>,
    /// What goes in the record, in order.
    pub reads: Vec<Read>,
    /// Keep the argument registers for [`Expr::Entry`] at this call's return.
    pub keeps_arguments: bool,
}

impl Plan {
    /// Adds a read unless it is already there, and returns its index.
    pub fn add(&mut self, read: Read) -> usize {
        self.reads.iter().position(|known| *known == read).unwrap_or_else(|| {
            self.reads.push(read);
            self.reads.len() - 1
        })
    }

    /// Its walk, if it is an interpreter's.
    pub fn walk(&self) -> Option<&Walk> {
        if let [Read::Walk(walk)] = &self.reads[..] { Some(walk) } else { None }
    }

    /// Every top-level expression of the plan.
    pub fn expressions(&self) -> impl Iterator<Item = &Expr> {
        let of_reads = self.reads.iter().flat_map(|read| match read {
            Read::Word(address) | Read::Text { address, .. } => [Some(address), None],
            Read::Bytes { address, length, .. } => [Some(address), Some(length)],
            _ => [None, None],
        });
        self.condition.iter().chain(of_reads.flatten())
    }

    /// As [`Expr::replace`], in every expression of the plan.
    pub fn replace(&mut self, replacement: &impl Fn(&Expr) -> Option<Expr>) {
        if let Some(condition) = &mut self.condition {
            condition.replace(replacement);
        }
        for read in &mut self.reads {
            match read {
                Read::Word(expr) | Read::Text { address: expr, .. } => expr.replace(replacement),
                Read::Bytes { address, length, .. } => {
                    address.replace(replacement);
                    length.replace(replacement);
                }
                _ => {}
            }
        }
    }

    /// Whether its record takes more than registers and the return address.
    pub fn reads_memory(&self) -> bool {
        self.reads.iter().any(|read| match read {
            Read::Word(expr) => expr.can_fault() && *expr != Expr::ReturnAddress,
            Read::Bytes { .. } | Read::Text { .. } | Read::Stack => true,
            _ => false,
        })
    }

    /// Whether it needs the arguments that were kept at the entry.
    pub fn reads_entry(&self) -> bool {
        self.expressions().any(|expr| expr.contains(&|part| matches!(part, Expr::Entry(_))))
    }
}
