//! Points in the loader and the unwinder, which every trace needs.

use callscope_elf::Elf;
use callscope_model::{BinaryOp, Cause, Expr, FileAddress, Layout, Plan, Role};

use crate::analysis::Analysis;
use crate::callees::callees;
use crate::claim::Draft;

/// Where `r_state` is in `struct r_debug`. It is zero when the list of objects is consistent.
const R_STATE: u64 = 24;

/// Functions that end, themselves or in a callee, by going on in an outer frame.
const UNWINDERS: [&str; 4] = [
    "_Unwind_RaiseException",
    "_Unwind_Resume",
    "_Unwind_ForcedUnwind",
    "_Unwind_Resume_or_Rethrow",
];
/// The same, for `longjmp`.
const LONGJMPS: [&str; 6] =
    ["longjmp", "_longjmp", "siglongjmp", "__longjmp_chk", "__libc_siglongjmp", "__libc_longjmp"];
/// How many calls deep in those the jump is looked for.
const RESUME_DEPTH: usize = 2;

/// The function that the loader calls whenever it changes the set of objects.
pub(crate) fn loader(analysis: &Analysis) -> Vec<Draft> {
    let elf = &analysis.elf;
    let state = elf.symbols_named("_r_debug").next().map(|it| it.address + R_STATE);
    let is_consistent = state.map(|state| equals(Expr::Address(state).load(4), 0));
    let functions = elf.symbols_named("_dl_debug_state").filter(|it| it.is_code());
    functions.map(|it| hook(analysis, it.address, Role::Loader, is_consistent.clone())).collect()
}

/// The jumps with which an exception or a `longjmp` lands.
pub(crate) fn landings(analysis: &Analysis) -> Vec<Draft> {
    let elf = &analysis.elf;
    let named = |names: &'static [&str]| {
        let symbols = names.iter().flat_map(|name| elf.symbols_named(name));
        symbols.filter(|symbol| symbol.is_code()).map(|symbol| symbol.address)
    };
    let mut jumps = Vec::new();
    for root in named(&UNWINDERS).chain(libunwind_resume(elf)) {
        jumps
            .extend(resumes(analysis, root, RESUME_DEPTH).iter().map(|at| (*at, Cause::Exception)));
    }
    for root in named(&LONGJMPS) {
        jumps.extend(resumes(analysis, root, RESUME_DEPTH).iter().map(|at| (*at, Cause::Longjmp)));
    }
    jumps.sort_by_key(|(address, _)| *address);
    jumps.dedup_by_key(|(address, _)| *address);
    let landing = |(address, cause)| Draft {
        layout: Layout { jump: Some(cause), ..Layout::default() },
        ..Draft::new(address, Role::Landing, Plan::default())
    };
    jumps.into_iter().map(landing).collect()
}

fn libunwind_resume(elf: &Elf) -> Option<FileAddress> {
    // The code follows the rest of the library, which in a static program is not far to search.
    let start =
        elf.symbols_named("unw_resume").chain(elf.symbols_named("__unw_resume")).next()?.address;
    let code = crate::processor(elf.architecture()).libunwind_resume();
    let offset = elf.bytes_from(start)?.windows(code.len()).position(|it| it == code)?;
    Some(start + offset as u64)
}

fn resumes(analysis: &Analysis, function: FileAddress, depth: usize) -> Vec<FileAddress> {
    let own = analysis.outline_at(function).map(|it| it.resumes.clone()).unwrap_or_default();
    if !own.is_empty() || depth == 0 {
        return own;
    }
    callees(&analysis.elf, function)
        .flat_map(|callee| resumes(analysis, callee, depth - 1))
        .collect()
}

pub(crate) fn hook(
    analysis: &Analysis,
    function: FileAddress,
    role: Role,
    condition: Option<Expr>,
) -> Draft {
    Draft::new(
        analysis.module().past_landing_pad(function),
        role,
        Plan { condition, ..Plan::default() },
    )
}

pub(crate) fn equals(value: Expr, constant: u64) -> Expr {
    Expr::binary(BinaryOp::Eq, value, Expr::Const(constant))
}
