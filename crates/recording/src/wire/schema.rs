//! The file's own names for the model's types: a tag for each variant, and an order for fields.
//!
//! The model may rename and reorder as it likes. What is here only grows, with no new version:
//!
//! | To add | Write |
//! |---|---|
//! | A shape, an expression, a read or another variant | `NEXT_TAG => Variant { its, fields },` |
//! | A field | `; NEXT_TAG => field` after the first fields. Its `Default` must mean what older files meant. |
//! | A reason | Nothing: it is stored as its word. |
//! | An item | A variant of `Definition` or `Step`, in its own file. |
//!
//! A tag is never given another meaning, and first fields are never changed.

use std::sync::Arc;

use callscope_model::{
    Architecture, Arm, BinaryOp, Capture, Cause, Crash, Exit, Expr, Field, FileAddress, Finish,
    FloatFormat, Function, FunctionId, Guard, Layout, MAX_ID, Member, Milestone, Nanos, Object,
    ObjectId, Piece, Plan, Provider, Read, Reason, Refusal, Reg, Role, Runtime, RuntimeFrame,
    Selection, Shape, Signal, Site, SiteId, Source, Space, StackFrame, Start, Symbol, TaskValue,
    TextTest, Thread, UnaryOp, Walk,
};

use super::{Decoder, Encoder, Malformed, Result, Wire, enums, structs, version_1};

structs! {
    Thread { pid, tid }
    Start { time, unix_time, host, command, selection; 1 => architecture, 2 => deferred_triggers, 3 => deferred_probes, 6 => has_scheduling }
    Finish { time, probed, probe_cost; 1 => exit, 2 => is_dump, 6 => reading_cost }
    Selection { triggered, depth, min_time }
    Object { id, symbols; 1 => path, 2 => build_id }
    Symbol { address, size, name }
    Function [version_1::function] { name, object, space, file, line, exit; 1 => provider }
    Site { id, role, space, function, trigger, capture, layout }
    Layout [version_1::layout] { return_address, runtime; 1 => jump, 2 => errno }
    RuntimeFrame { runtime, lane, key }
    Refusal { function, object, reason, message, remedy }
    Crash { thread, comm, signal, address, stack }
    StackFrame { pc, object, function, file, line }
    Capture { plan, args, value, keep_if }
    Field { name, shape, source }
    Plan { condition, reads, keeps_arguments }
    TextTest { prefix }
    Member { name, bit_offset, bit_size, shape }
    Arm { tag, name, payload }
}

enums! {
    Architecture { 0 => X86_64, 1 => Arm64, }
    Space { 0 => User, 1 => Kernel, }
    Provider { 0 => User, 1 => Kernel, 2 => Syscall, 3 => Tracepoint, 4 => Usdt, 5 => Python, }
    Runtime { 0 => Go, 1 => Python, }
    Role {
        0 => Entry,
        1 => LibraryCall,
        2 => LibraryEntry,
        3 => Return,
        4 => Tail,
        5 => Loop,
        6 => Landing,
        7 => Hit { file, line, inlined },
        8 => Loader,
        11 => Guard(guard),
        20 => OffCpu,
    }
    Guard {
        0 => Sandbox,
        1 => Undumpable,
        2 => Unmap,
        3 => UnmapRange,
        4 => UntracedClone(argument),
        5 => TracesSelf,
        6 => TracesOthers,
        7 => MovesThreadPointer(register),
    }
    Cause {
        0 => Unknown, 1 => Exception, 2 => Longjmp, 3 => Jump, 4 => Exit, 5 => Exec, 6 => Signal,
        7 => Detach, 8 => Dump,
    }
    Exit { 0 => Code(code), 1 => Killed(signal), }
    Milestone {
        0 => Fork { child },
        1 => Spawn { child },
        2 => Exec { argv },
        3 => Signal(signal),
        4 => Exit { exit, is_command },
    }
    Source { 0 => Pieces(pieces), 1 => Whole(read), 2 => Unavailable(why), }
    Piece { 0 => Read { read, offset, size }, 1 => Const(bytes), 2 => Missing { size }, }
    Read {
        0 => Word(expr),
        1 => Vector { register, size },
        2 => FloatStack(register),
        3 => Bytes { address, length, limit },
        4 => Text { address, limit },
        5 => Comm,
        6 => Stack,
        20 => Walk(walk),
    }
    Expr [version_1::expr] {
        0 => Const(value),
        1 => Reg(register),
        2 => Vector(register),
        3 => Address(address),
        4 => ThreadPointer,
        5 => Entry(index),
        6 => Load(address, size),
        7 => Unary(op, operand),
        8 => Binary(op, left, right),
        9 => Select(operands),
        10 => TextIs(address, test),
        11 => CommIs(test),
        12 => Argument(index),
        13 => Result(index),
        14 => ReturnAddress,
        15 => StackPointer,
        16 => Context,
        30 => Errno,
        31 => StringConversions(address),
        25 => Local(index),
        17 => Task(which),
        18 => Section { build, index },
    }
    TaskValue { 0 => Pid, 1 => Tid, 2 => Uid, 3 => Cpu, 4 => Cgroup, 5 => Task, }
    UnaryOp { 0 => ZeroExtend(size), 1 => SignExtend(size), 2 => NamePath, 3 => NameDentry, }
    BinaryOp {
        0 => Add, 1 => Sub, 2 => Mul,
        3 => DivSigned, 4 => DivUnsigned, 5 => RemSigned, 6 => RemUnsigned,
        7 => And, 8 => Or, 9 => Xor, 10 => Shl, 11 => Shr, 12 => Sar,
        13 => Eq, 14 => Ne, 15 => LtSigned, 16 => LeSigned, 17 => LtUnsigned, 18 => LeUnsigned,
    }
    FloatFormat { 0 => Half, 1 => Single, 2 => Double, 3 => X87, 4 => Quad, 5 => Brain, }
    Shape {
        0 => Int { size, signed },
        1 => Hex { size },
        2 => Octal { size },
        3 => Char { size, signed },
        4 => Bool { size },
        5 => Float(format),
        6 => Enum { size, signed, names },
        7 => Flags { size, choice_mask, names },
        8 => OrErrno { size, otherwise },
        9 => Pointer,
        10 => FunctionPointer,
        11 => CodeAddress,
        12 => Stack,
        13 => CString,
        14 => CharArray { size },
        15 => Buffer,
        16 => Str { pointer, length },
        17 => Slice { pointer, length, length_is_end, stride, element },
        18 => Deref { size, target },
        19 => At { offset, shape },
        20 => Struct(members),
        21 => Tuple(members),
        22 => Array { count, stride, element },
        23 => Variant { tag_offset, tag_size, arms },
        24 => Unavailable(why),
        25 => BitInt { bits, signed },
        26 => NotNegative { size },
        27 => BigEndian { size, shape },
        28 => Wide { unit, text },
        29 => Error(shape),
        40 => Optional(shape),
        41 => Formatted { integers, floats },
        50 => Dynamic,
        30 => Device,
        31 => Ipv4,
        32 => Ipv6,
        33 => Described { data, shown },
    }
}

/// A site that has a walk is replaced by others before its stream is stored.
impl Wire for Arc<Walk> {
    fn put(&self, _: &mut Encoder) {}

    fn get(_: &mut Decoder<'_>) -> Result<Self> {
        Err(Malformed)
    }
}

impl Wire for Reason {
    fn put(&self, out: &mut Encoder) {
        out.put_bytes(self.word().as_bytes());
    }

    /// A later release may add a reason without changing the format.
    fn get(input: &mut Decoder<'_>) -> Result<Self> {
        Ok(Reason::from_word(&input.get::<String>()?).unwrap_or(Reason::Unsupported))
    }
}

macro_rules! ids {
    ($($name:ident),*) => {$(
        impl Wire for $name {
            fn put(&self, out: &mut Encoder) {
                self.0.put(out);
            }

            fn get(input: &mut Decoder<'_>) -> Result<Self> {
                let id = input.get()?;
                if id < MAX_ID { Ok($name(id)) } else { Err(Malformed) }
            }
        }
    )*};
}
ids!(ObjectId, FunctionId, SiteId);

macro_rules! pooled {
    ($($name:ident),*) => {$(
        impl Wire for Arc<$name> {
            fn put(&self, out: &mut Encoder) {
                out.put_shared(|out| $name::put(self, out));
            }

            fn get(input: &mut Decoder<'_>) -> Result<Self> {
                input.get_shared(|input| {
                    input.pay_for_allocation(size_of::<$name>())?;
                    input.get().map(Arc::new)
                })
            }
        }
    )*};
}
pooled!(Shape, Capture);

macro_rules! in_place {
    ($($name:ident),*) => {$(
        impl Wire for Arc<$name> {
            fn put(&self, out: &mut Encoder) {
                $name::put(self, out);
            }

            fn get(input: &mut Decoder<'_>) -> Result<Self> {
                input.pay_for_allocation(size_of::<$name>())?;
                input.get().map(Arc::new)
            }
        }
    )*};
}
in_place!(Start, Object, Function, Site, Refusal, Crash);

/// Stores each as the number that it wraps.
macro_rules! wrappers {
    ($($name:ident),*) => {$(
        impl Wire for $name {
            fn put(&self, out: &mut Encoder) {
                self.0.put(out);
            }

            fn get(input: &mut Decoder<'_>) -> Result<Self> {
                input.get().map($name)
            }
        }
    )*};
}
wrappers!(FileAddress, Nanos, Reg, Signal);
