//! The definitions that give records their meaning.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Capture, Cause};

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

/// Where code runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Space {
    /// In a process.
    User,
    /// In the kernel.
    Kernel,
}

/// The kind of thing that a probe names: the word before its first colon.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Provider {
    /// The code of a program or a library.
    #[default]
    User,
    /// The code of the kernel or a module.
    Kernel,
    /// A system call.
    Syscall,
    /// One of the kernel's tracepoints.
    Tracepoint,
    /// A marker that a program was built with.
    Usdt,
    /// A function that CPython interprets.
    Python,
}

impl Provider {
    /// Whether what it names lies in a program, and not in the kernel.
    pub fn is_user(self) -> bool {
        matches!(self, Provider::User | Provider::Usdt | Provider::Python)
    }
}

impl Space {
    /// Its name in the output.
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
    /// How many bytes of code it has.
    pub size: u32,
    /// As in the symbol table, so not demangled.
    pub name: Box<str>,
}

/// An executable, a library, the kernel or a module.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Object {
    /// What mappings refer to it by.
    pub id: ObjectId,
    /// Where its file was found. Empty for the running kernel, and if it was not recorded.
    pub path: Box<str>,
    /// What tells this build of it from others. Empty if it is not known.
    pub build_id: Box<[u8]>,
    /// Sorted by address. May be empty if no value of the trace can name code.
    pub symbols: Vec<Symbol>,
}

/// One compiled copy of a source function, a syscall or a tracepoint.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Function {
    /// Demangled and qualified, without parameter types, hash or clone suffix.
    pub name: Box<str>,
    /// A file name without its folder, `vmlinux`, a module name, `syscall` or `tracepoint`.
    pub object: Arc<str>,
    /// The kind of probe that names it.
    pub provider: Provider,
    /// Where it runs.
    pub space: Space,
    /// The source file that defines it.
    pub file: Option<Arc<str>>,
    /// The line at which it is defined.
    pub line: Option<u32>,
    /// How to read its result. Whichever site ends the call, these reads are found among that
    /// site's by equality. `args` and `keep_if` hold only at the function's own returns.
    pub exit: Capture,
}

/// What a record says about the call tree.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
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
    Hit {
        /// The source file of the instruction.
        file: Option<Arc<str>>,
        /// Its line.
        line: Option<u32>,
        /// It is where an inlined call starts.
        inlined: bool,
    },
    /// The thread has been off the CPU: see [`crate::Span`].
    OffCpu,
    /// The dynamic loader has changed the set of objects. The engine acts on it; no record leaves.
    Loader,
    /// The process is about to do something that the patch engine must act on. No record leaves.
    Guard(Guard),
}

/// What a process is about to do at a [`Role::Guard`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Guard {
    /// Install a seccomp filter.
    Sandbox,
    /// Forbid its own user to look into it.
    Undumpable,
    /// Make some memory unreadable.
    Unmap,
    /// The same, for the range whose start and length are the first two arguments.
    UnmapRange,
    /// Make a child, with flags in this argument that may forbid following it.
    UntracedClone(u8),
    /// Have itself traced, for which it must have no tracer.
    TracesSelf,
    /// Trace another process, which must have no tracer.
    TracesOthers,
    /// Give its thread the thread pointer that is in this register.
    MovesThreadPointer(crate::Reg),
}

/// A language's runtime whose frames are not known by their thread and their stack pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Runtime {
    /// Its lanes are goroutines.
    Go,
    /// Its lanes are the runs of the interpreter's loop.
    Python,
}

impl Runtime {
    /// Whether each of its lanes lies within one native frame, at the stack pointer of its records.
    /// Such a lane stays on its thread, and nests with native frames both ways.
    #[inline]
    pub fn is_interpreter(self) -> bool {
        self == Runtime::Python
    }
}

/// How a record finds its frame in a runtime, where the thread and the stack pointer do not say.
///
/// Unless the runtime is an interpreter, a lane belongs to the process, and may run on one thread
/// after another. Native code that a lane calls nests under its innermost frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RuntimeFrame {
    /// Whose lanes these are.
    pub runtime: Runtime,
    /// The read that gives the lane's id, which is unique in the process.
    pub lane: usize,
    /// The read that stands for the stack pointer. It falls as the stack grows, and stays the same
    /// if the stack is moved.
    pub key: usize,
}

/// Indexes of the `Word` reads that the tree builder itself uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Layout {
    /// At an entry: where the call will return to.
    pub return_address: Option<usize>,
    /// `None` for a native frame, which is known by its thread and its stack pointer.
    pub runtime: Option<RuntimeFrame>,
    /// At a return: the C library's `errno`, or zero if the result does not look like a failure.
    pub errno: Option<usize>,
    /// At a landing: the kind of jump that ends there, if it is always the same. At an
    /// interpreter's return: the frame is left by this, and the site's `args` describe it.
    pub jump: Option<Cause>,
}

/// One instruction at which records are written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Site {
    /// What its records carry in their header.
    pub id: SiteId,
    /// What its records say about the call tree.
    pub role: Role,
    /// Where it runs.
    pub space: Space,
    /// The function that it belongs to. A hidden exit or a landing may have none.
    pub function: Option<FunctionId>,
    /// At an entry: while this call is open, its thread is recorded.
    pub trigger: bool,
    /// A return site uses only the plan: its values are in [`Function::exit`].
    pub capture: Arc<Capture>,
    /// Which of its reads say what frame a record belongs to.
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
    /// The next id for an object.
    pub fn object(&mut self) -> ObjectId {
        self.objects += 1;
        ObjectId(self.objects - 1)
    }

    /// The next id for a function.
    pub fn function(&mut self) -> FunctionId {
        self.functions += 1;
        FunctionId(self.functions - 1)
    }

    /// The next id for a site. Never 0, so that a zeroed word is not a record.
    pub fn site(&mut self) -> SiteId {
        self.sites += 1;
        SiteId(self.sites)
    }
}
