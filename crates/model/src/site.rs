//! The definitions that give records their meaning.

use std::sync::Arc;

use crate::Capture;

macro_rules! ids {
    ($($name:ident),*) => {$(
        /// Unique within one trace, and small enough to index a table.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(pub u32);
    )*};
}
ids!(ObjectId, FunctionId, SiteId);

/// Ids index tables, so one that is this large is taken to be damaged.
pub const MAX_ID: u32 = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Space {
    User,
    Kernel,
}

impl Space {
    pub fn word(self) -> &'static str {
        match self {
            Space::User => "user",
            Space::Kernel => "kernel",
        }
    }
}

/// A function symbol, kept so that code addresses can be named without the file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Symbol {
    /// A file address, or for the kernel a run-time one.
    pub address: u64,
    pub size: u32,
    /// As in the symbol table: see [`crate::source_name`].
    pub name: Box<str>,
}

/// An executable, a library, the kernel or a module.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Object {
    pub id: ObjectId,
    /// Sorted by address. May be empty if no value of the trace can name code.
    pub symbols: Vec<Symbol>,
}

/// One compiled copy of a source function, a syscall or a tracepoint.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Function {
    /// Demangled and qualified, without parameter types, hash or clone suffix.
    pub name: Box<str>,
    /// A file name without its folder, `vmlinux`, a module name, `syscall` or `tracepoint`.
    pub object: Arc<str>,
    pub space: Space,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
    /// How to read its result. Whichever site ends the call, these reads are found among that
    /// site's by equality. `args` and `keep_if` hold only at the function's own returns.
    pub exit: Capture,
}

/// What a record says about the call tree.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// A call begins.
    Entry,
    /// A library call begins, seen where it is made. It is shown as a leaf.
    LibraryCall,
    /// A library call begins, seen in the callee. It is shown only if the innermost open frame is
    /// a user frame that is not a library call.
    LibraryEntry,
    /// The frame at this stack pointer returns, and with it those that tail-called it. Ignored if
    /// there is none. A site with no function is a hidden exit of an unprobed function.
    Return,
    /// The frame at this stack pointer jumps to another function, and stays open.
    Tail,
    /// The next entry at this stack pointer is not a new call but a jump to the first byte.
    Loop,
    /// An exception or `longjmp` lands with this stack pointer: frames below it are gone.
    Landing,
    /// A line, an offset, an inlined call or a tracepoint.
    Hit { file: Option<Arc<str>>, line: Option<u32>, inlined: bool },
    /// The dynamic loader has changed the set of objects. The engine acts on it; no record leaves.
    Loader,
    /// The process is about to install a seccomp filter. The engine acts on it; no record leaves.
    Sandbox,
    /// Memory is about to become unreadable. The engine acts on it; no record leaves.
    Unmap,
}

/// Indexes of the `Word` reads that the tree builder itself uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Layout {
    pub return_address: Option<usize>,
    /// Go: the goroutine's id.
    pub goroutine: Option<usize>,
    /// Go: what stands for the stack pointer, as stacks move. It falls as the stack grows.
    pub frame: Option<usize>,
}

/// One instruction at which records are written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Site {
    pub id: SiteId,
    pub role: Role,
    pub space: Space,
    pub function: Option<FunctionId>,
    /// At an entry: while this call is open, its thread is recorded.
    pub trigger: bool,
    /// A return site uses only the plan: its values are in [`Function::exit`].
    pub capture: Arc<Capture>,
    pub layout: Layout,
}

/// Hands out the ids of one trace, which its engines share.
#[derive(Debug, Default)]
pub struct Ids {
    objects: u32,
    functions: u32,
    sites: u32,
}

impl Ids {
    pub fn object(&mut self) -> ObjectId {
        self.objects += 1;
        ObjectId(self.objects - 1)
    }

    pub fn function(&mut self) -> FunctionId {
        self.functions += 1;
        FunctionId(self.functions - 1)
    }

    /// Never 0, so that a zeroed word is not a record.
    pub fn site(&mut self) -> SiteId {
        self.sites += 1;
        SiteId(self.sites)
    }
}
