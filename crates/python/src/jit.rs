//! How to notice that an interpreter's JIT is on. The code that it compiles passes no handler.

use callscope_code::{Code, Control};
use callscope_model::{BinaryOp, Expr, FileAddress, UnaryOp};

use crate::dispatch::Table;
use crate::release::Release;

/// An instruction that a thread passes before it first runs compiled code.
pub(crate) struct Sign {
    pub address: FileAddress,
    /// It means nothing unless this holds.
    pub condition: Option<Expr>,
}

/// Empty for a build that has no JIT. `None` if it has one that could go unnoticed.
pub(crate) fn signs(code: Code<'_>, table: &Table, release: &Release) -> Option<Vec<Sign>> {
    let constants = code.elf.section(".rodata").map_or(&[][..], |section| section.data);
    if memchr::memmem::find(constants, b"PYTHON_JIT\0").is_none() {
        return Some(Vec::new());
    }
    let handlers = table.handlers(release.opcodes.jit).into_iter();
    let mut signs: Vec<Sign> = handlers.map(|address| Sign { address, condition: None }).collect();
    let Some(jump) = release.opcodes.optimising_jump else { return Some(signs) };

    // This is called with the JIT off too. It returns 1 if it has compiled something.
    let optimise = code.elf.symbols_named("_PyOptimizer_Optimize").next()?.address;
    let result = Expr::Unary(UnaryOp::SignExtend(4), Expr::Result(0).into());
    let has_compiled = Expr::binary(BinaryOp::LtSigned, Expr::Const(0), result);
    let mut calls = table.reached_from(code, jump);
    calls.retain(|instruction| instruction.control == Control::Call(optimise));
    for call in &calls {
        signs.push(Sign { address: call.end(), condition: Some(has_compiled.clone()) });
    }
    (!calls.is_empty()).then_some(signs)
}
