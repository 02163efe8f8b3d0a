//! System calls, seen from the program's side: just before and just after each instruction that
//! makes one.
//!
//! To the tree, such a call is a leaf whose frame is one word below the stack pointer, as if the
//! instruction had been a call.

use callscope_arch::Registers;
use callscope_code::module::SystemCall;
use callscope_contract::Case;
use callscope_model::{
    Architecture, BinaryOp, Expr, FileAddress, Place, Plan, Reason, Refusal, Role, Target,
    TaskValue,
};

use crate::analysis::Analysis;
use crate::claim::{Claim, Draft, Side};

const MUNMAP: u32 = libc::SYS_munmap as u32;
const RT_SIGRETURN: u32 = libc::SYS_rt_sigreturn as u32;
const EXIT: u32 = libc::SYS_exit as u32;
const SET_TID_ADDRESS: u32 = libc::SYS_set_tid_address as u32;
const EXIT_GROUP: u32 = libc::SYS_exit_group as u32;
/// A thread that unmaps its own stack exits within this many bytes of code.
const STACKLESS_BYTES: u64 = 24;

/// Rewrites the target of a system call for the patch engine, whose probes find its arguments in
/// the program's registers. Fails if it asks for something that only the kernel could give.
pub fn syscall_target(mut target: Target, architecture: Architecture) -> Result<Target, Refusal> {
    let refusal = |reason, message: &str| Refusal {
        function: target.function.name.to_string(),
        object: target.function.object.to_string(),
        reason,
        message: message.to_owned(),
        remedy: "trace it as root, without --engine patch".to_owned(),
    };
    if target.place == (Place::Syscall { number: RT_SIGRETURN }) {
        let message = "its code cannot be patched, since unwinders know it by its bytes";
        return Err(refusal(Reason::UnsafeToProbe, message));
    }
    let is_the_kernels = |part: &Expr| match part {
        Expr::Task(TaskValue::Pid | TaskValue::Tid | TaskValue::Cpu) => false,
        Expr::Task(_) | Expr::Address(_) => true,
        _ => false,
    };
    let mut all = target.capture.plan.expressions().chain(target.function.exit.plan.expressions());
    if all.any(|expr| expr.contains(&is_the_kernels)) {
        let message = "its probe reads the kernel's variables, which the patch engine cannot";
        return Err(refusal(Reason::BadCapture, message));
    }
    drop(all);

    let registers = Registers::of(architecture);
    let in_register = |part: &Expr| match part {
        Expr::Argument(index) | Expr::Entry(index) => {
            registers.syscall_arguments.get(usize::from(*index)).copied()
        }
        _ => None,
    };
    target.capture.plan.replace(&|part| in_register(part).map(Expr::Reg));
    target.function.exit.plan.replace(&|part| match in_register(part)? {
        register if register == registers.results[0] => registers.on_entry(register),
        register => Some(Expr::Reg(register)),
    });
    target.capture.plan.keeps_arguments = target.function.exit.plan.reads_entry();
    Ok(target)
}

/// The claims of the system calls among an object's targets, and word of those that it will miss.
pub(crate) fn claims<'a>(
    analysis: &Analysis,
    targets: &'a [Target],
) -> (Vec<Claim<'a>>, Vec<Refusal>) {
    let mut wanted = Vec::new();
    for target in targets {
        if let Place::Syscall { number } = target.place {
            wanted.push((number, target));
        }
    }
    if wanted.is_empty() {
        return (Vec::new(), Vec::new());
    }
    // A switch takes its cases in order.
    wanted.sort_by_key(|(number, _)| *number);

    let all = analysis.module().system_calls();
    let mut refusals = Vec::new();
    let mut usable = Vec::new();
    for call in &all {
        let is_wanted = |own| wanted.iter().any(|(number, _)| *number == own);
        match obstacle(analysis, call, &all) {
            None => usable.push(call),
            Some(why) if call.number.is_none_or(is_wanted) => refusals.push(unseen(analysis, why)),
            Some(_) => {}
        }
    }

    let mut claims = vec![Claim::hidden(early_loader_hook(analysis, &usable))];
    for (number, target) in wanted {
        let entry = Draft::of(target, FileAddress::ZERO, Role::Entry);
        let exit = Draft::new(FileAddress::ZERO, Role::Return, target.function.exit.plan.clone());
        let mut drafts = Vec::new();
        for call in usable.iter().filter(|call| call.number.is_none_or(|own| own == number)) {
            drafts.push(beside(call, Side::Before, number, entry.clone()));
            if !matches!(number, EXIT | EXIT_GROUP) && !unmaps_own_stack(call, &all) {
                drafts.push(after(analysis, call, number, exit.clone()));
            }
        }
        claims.push(Claim { function: Some(&target.function), drafts: Ok(drafts) });
    }
    (claims, refusals)
}

/// Moves a draft to one side of an instruction.
fn beside(call: &SystemCall, side: Side, number: u32, mut draft: Draft) -> Draft {
    let is_return = side == Side::After;
    draft.want.address = if is_return { call.next } else { call.address };
    draft.as_callee = true;
    draft.side = Some(side);
    if call.number.is_none() {
        draft.case = Some(Case { instruction: call.address, number, is_return });
    }
    draft
}

fn after(analysis: &Analysis, call: &SystemCall, number: u32, mut draft: Draft) -> Draft {
    if call.shares_next
        && let Some(register) = Registers::of(analysis.elf.architecture()).after_syscall
    {
        let has_called = Expr::binary(BinaryOp::Eq, Expr::Reg(register), Expr::Address(call.next));
        std::sync::Arc::make_mut(&mut draft.capture).plan.condition = Some(has_called);
    }
    beside(call, Side::After, number, draft)
}

/// Why an instruction is to have no probes.
fn obstacle(analysis: &Analysis, call: &SystemCall, all: &[SystemCall]) -> Option<&'static str> {
    let elf = &analysis.elf;
    if call.is_doubtful {
        return Some("some are made by code that cannot be told from data");
    }
    if elf.is_go() {
        let symbol = elf.function_at(call.address).and_then(|it| elf.symbols().get(it.symbol?));
        if symbol.is_none_or(|symbol| symbol.name.starts_with("runtime.")) {
            return Some("Go's runtime makes its own where there may be no stack for a probe");
        }
    }
    if all.iter().any(|before| unmaps_own_stack(before, std::slice::from_ref(call))) {
        return Some("a thread that has unmapped its stack has no room for a probe as it exits");
    }
    None
}

/// Whether this is a `munmap` that one of the `others` follows at once with `exit`, as in musl.
fn unmaps_own_stack(call: &SystemCall, others: &[SystemCall]) -> bool {
    let just_after = call.next..call.next + STACKLESS_BYTES;
    call.number == Some(MUNMAP)
        && others.iter().any(|it| it.number == Some(EXIT) && just_after.contains(&it.address))
}

fn unseen(analysis: &Analysis, why: &str) -> Refusal {
    Refusal {
        function: "syscall:*".to_owned(),
        object: analysis.elf.name().to_string(),
        reason: Reason::CallsMayBeMissed,
        message: format!("not all system calls of {} are seen: {why}", analysis.elf.name()),
        remedy: "trace them as root, without --engine patch".to_owned(),
    }
}

/// glibc makes a system call before its loader says that the libraries are there. They all are by
/// the time that the loader sets up the first thread, so that is when they are patched.
fn early_loader_hook(analysis: &Analysis, calls: &[&SystemCall]) -> Vec<Draft> {
    if !analysis.elf.soname().is_some_and(|name| name.starts_with("ld-linux")) {
        return Vec::new();
    }
    let hook = |call: &&SystemCall| Draft {
        side: Some(Side::Before),
        ..Draft::new(call.address, Role::Loader, Plan::default())
    };
    calls.iter().filter(|call| call.number == Some(SET_TID_ADDRESS)).map(hook).collect()
}
