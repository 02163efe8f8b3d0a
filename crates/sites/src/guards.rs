//! Points in the C library and in sanitizers, at which a program is about to do something that the
//! patch engine must know of first.

use callscope_elf::Elf;
use callscope_model::{BinaryOp, Expr, Guard, Role, UnaryOp};

use crate::analysis::Analysis;
use crate::claim::Draft;
use crate::hooks::{equals, hook};

const SYS_CLONE: u64 = libc::SYS_clone as u64;
const SYS_PTRACE: u64 = libc::SYS_ptrace as u64;
const SYS_PRCTL: u64 = libc::SYS_prctl as u64;
const SYS_SECCOMP: u64 = libc::SYS_seccomp as u64;
const SYS_CLONE3: u64 = libc::SYS_clone3 as u64;

const PR_SET_DUMPABLE: u64 = 4;
const PR_SET_SECCOMP: u64 = 22;
const PROT_READ: u64 = 1;
const MAP_FIXED: u64 = 0x10;
const MADV_GUARD_INSTALL: u64 = 102;
const CLONE_UNTRACED: u64 = 0x0080_0000;
const PTRACE_TRACEME: u64 = 0;
const PTRACE_ATTACH: u64 = 16;
const PTRACE_SEIZE: u64 = 0x4206;

/// `__sanitizer::StopTheWorld`, in which LeakSanitizer attaches to each thread of its own process.
const STOP_THE_WORLD: &str = "_ZN11__sanitizer12StopTheWorldEPFvRKNS_20SuspendedThreadsListEPvES3_";
/// The ways there that a stripped LeakSanitizer still has names for.
const LEAK_CHECKS: [&str; 3] = ["exit", "__lsan_do_leak_check", "__lsan_do_recoverable_leak_check"];

/// Which guards a process needs, going by all its objects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Needs {
    /// It has probes, whose stubs make system calls and read memory.
    has_stubs: bool,
    calls_ptrace: bool,
    has_stripped_leak_checker: bool,
}

impl Needs {
    pub fn of<'a>(objects: impl Iterator<Item = &'a Elf>, has_targets: bool) -> Needs {
        let mut needs = Needs { has_stubs: has_targets, ..Needs::default() };
        for elf in objects {
            let defines = |name| elf.symbols_named(name).any(|symbol| symbol.is_code());
            needs.calls_ptrace |= elf.imports().iter().any(|it| it.name.as_str() == "ptrace")
                || (elf.is_program() && elf.soname().is_none() && defines("ptrace"));
            needs.has_stripped_leak_checker |= defines(LEAK_CHECKS[1]) && !defines(STOP_THE_WORLD);
        }
        needs
    }
}

/// A function, what its call means, and for which arguments.
type Rule = (&'static str, Guard, Option<Expr>);

/// The guards of one object.
pub(crate) fn guards(analysis: &Analysis, needs: Needs) -> Vec<Draft> {
    let mut rules = Vec::new();
    if needs.has_stubs {
        rules.extend(unmappings(&analysis.elf));
        rules.extend(restrictions());
        rules.extend(untraced_children());
        rules.extend(ptrace_calls("syscall", 1, is(0, SYS_PTRACE)));
    }
    if needs.calls_ptrace {
        rules.extend(ptrace_calls("ptrace", 0, Expr::Const(1)));
    }
    if needs.has_stripped_leak_checker {
        rules.extend(LEAK_CHECKS.map(|name| (name, Guard::TracesSelf, None)));
    }
    let mut drafts = Vec::new();
    for (name, guard, condition) in rules {
        for address in analysis.global_functions(name) {
            drafts.push(hook(analysis, address, Role::Guard(guard), condition.clone()));
        }
    }
    for symbol in analysis.elf.symbols_named(STOP_THE_WORLD).filter(|it| it.is_code()) {
        drafts.push(hook(analysis, symbol.address, Role::Guard(Guard::TracesSelf), None));
    }
    for (address, register) in analysis.thread_pointer_changes() {
        drafts.push(hook(
            analysis,
            address,
            Role::Guard(Guard::MovesThreadPointer(register)),
            None,
        ));
    }
    drafts
}

/// Whether the object is one that every trace will patch, as the C library is.
pub(crate) fn is_always_guarded(analysis: &Analysis) -> bool {
    analysis.global_functions("munmap").next().is_some()
}

fn unmappings(elf: &Elf) -> [Rule; 9] {
    // glibc keeps the end of the heap here. Most calls move that up.
    let heap_end = elf.symbols_named("__curbrk").next().map(|it| Expr::Address(it.address).load(8));
    let shrinks = heap_end.map(|end| Expr::binary(BinaryOp::LtUnsigned, Expr::Argument(0), end));
    [
        ("munmap", Guard::UnmapRange, None),
        ("mremap", Guard::UnmapRange, None),
        ("mmap", Guard::UnmapRange, Some(has_bit(Expr::Argument(3), MAP_FIXED))),
        ("mprotect", Guard::UnmapRange, Some(equals(has_bit(Expr::Argument(2), PROT_READ), 0))),
        ("pkey_mprotect", Guard::UnmapRange, None),
        ("madvise", Guard::UnmapRange, Some(is(2, MADV_GUARD_INSTALL))),
        ("brk", Guard::Unmap, shrinks),
        ("shmdt", Guard::Unmap, None),
        // The loader unmaps a library with a copy of `munmap` of its own.
        ("_dl_debug_state", Guard::Unmap, None),
    ]
}

fn restrictions() -> [Rule; 3] {
    let by_prctl = both(is(0, SYS_PRCTL), is(1, PR_SET_SECCOMP));
    [
        ("prctl", Guard::Sandbox, Some(is(0, PR_SET_SECCOMP))),
        ("syscall", Guard::Sandbox, Some(either(is(0, SYS_SECCOMP), by_prctl))),
        ("prctl", Guard::Undumpable, Some(both(is(0, PR_SET_DUMPABLE), is(1, 0)))),
    ]
}

fn untraced_children() -> [Rule; 3] {
    // `clone3` has its flags in the program's memory, which is not to be changed.
    let in_memory = has_bit(Expr::Argument(1).load(8), CLONE_UNTRACED);
    [
        ("clone", Guard::UntracedClone(2), Some(has_bit(Expr::Argument(2), CLONE_UNTRACED))),
        ("syscall", Guard::UntracedClone(1), Some(is(0, SYS_CLONE))),
        ("syscall", Guard::TracesSelf, Some(both(is(0, SYS_CLONE3), in_memory))),
    ]
}

/// `request` is the argument that says what ptrace is to do.
fn ptrace_calls(function: &'static str, request: u8, is_ptrace: Expr) -> [Rule; 2] {
    let attaches = either(is(request, PTRACE_ATTACH), is(request, PTRACE_SEIZE));
    [
        (function, Guard::TracesSelf, Some(both(is_ptrace.clone(), is(request, PTRACE_TRACEME)))),
        (function, Guard::TracesOthers, Some(both(is_ptrace, attaches))),
    ]
}

/// Whether an `int` argument has this value.
fn is(argument: u8, value: u64) -> Expr {
    equals(Expr::Unary(UnaryOp::ZeroExtend(4), Box::new(Expr::Argument(argument))), value)
}

fn has_bit(value: Expr, bit: u64) -> Expr {
    Expr::binary(BinaryOp::And, value, Expr::Const(bit))
}

fn both(first: Expr, second: Expr) -> Expr {
    Expr::select(first, second, Expr::Const(0))
}

fn either(first: Expr, second: Expr) -> Expr {
    Expr::select(first, Expr::Const(1), second)
}
