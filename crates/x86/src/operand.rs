//! What a jump is about to do, as expressions that a probe can evaluate just before it.

use callscope_arch::x86_64;
use callscope_model::{BinaryOp, Expr, UnaryOp};
use iced_x86::{Code, ConditionCode, Instruction, OpKind, Register};

use crate::instruction::tests_counter;

const CARRY: u64 = 1 << 0;
const PARITY: u64 = 1 << 2;
const ZERO: u64 = 1 << 6;
const SIGN: u64 = 1 << 7;
const OVERFLOW: u64 = 1 << 11;

/// Not zero if the conditional jump goes the way that `taken` says. `None` for any other
/// instruction.
pub(crate) fn goes(branch: &Instruction, taken: bool) -> Option<Expr> {
    if !tests_counter(branch) {
        return if branch.is_jcc_short_or_near() { flags_say(branch, taken) } else { None };
    }
    let mut counter = Expr::Reg(x86_64::RCX);
    if matches!(
        branch.code(),
        Code::Jecxz_rel8_64
            | Code::Loop_rel8_64_ECX
            | Code::Loope_rel8_64_ECX
            | Code::Loopne_rel8_64_ECX
    ) {
        counter = Expr::Unary(UnaryOp::ZeroExtend(4), Box::new(counter));
    }
    let is_taken = if branch.is_jcx_short() {
        Expr::binary(BinaryOp::Eq, counter, Expr::Const(0))
    } else {
        // `loop` counts down first.
        let goes_on = Expr::binary(BinaryOp::Ne, counter, Expr::Const(1));
        Expr::select(goes_on, flags_say(branch, true).unwrap_or(Expr::Const(1)), Expr::Const(0))
    };
    Some(if taken { is_taken } else { Expr::binary(BinaryOp::Eq, is_taken, Expr::Const(0)) })
}

/// Not zero if the instruction's condition on the flags is as `taken` says. `None` if it has none.
fn flags_say(branch: &Instruction, taken: bool) -> Option<Expr> {
    use ConditionCode::{a, ae, b, be, e, g, ge, l, le, ne, no, np, ns, o, p, s};
    let any = |mask| Expr::binary(BinaryOp::And, Expr::Reg(x86_64::FLAGS), Expr::Const(mask));
    let less = || {
        let shift = Expr::Const((OVERFLOW.ilog2() - SIGN.ilog2()).into());
        Expr::binary(BinaryOp::Xor, any(SIGN), Expr::binary(BinaryOp::Shr, any(OVERFLOW), shift))
    };
    let code = branch.condition_code();
    let test = match code {
        o | no => any(OVERFLOW),
        b | ae => any(CARRY),
        e | ne => any(ZERO),
        be | a => any(CARRY | ZERO),
        s | ns => any(SIGN),
        p | np => any(PARITY),
        l | ge => less(),
        le | g => Expr::binary(BinaryOp::Or, less(), any(ZERO)),
        ConditionCode::None => return None,
    };
    let jumps_if_set = matches!(code, o | b | e | be | s | p | l | le);
    Some(if jumps_if_set == taken {
        test
    } else {
        Expr::binary(BinaryOp::Eq, test, Expr::Const(0))
    })
}

/// Where an indirect jump that is not relative to `rip` goes.
pub(crate) fn destination(jump: &Instruction) -> Option<Expr> {
    if jump.op0_kind() == OpKind::Register {
        return general(jump.op0_register());
    }
    let mut terms = Vec::new();
    match jump.segment_prefix() {
        Register::FS => terms.push(Expr::ThreadPointer),
        Register::GS => return None,
        _ => {}
    }
    if jump.memory_base() != Register::None {
        terms.push(general(jump.memory_base())?);
    }
    if jump.memory_index() != Register::None {
        let shift = Expr::Const(jump.memory_index_scale().ilog2().into());
        terms.push(Expr::binary(BinaryOp::Shl, general(jump.memory_index())?, shift));
    }
    let sum = terms.into_iter().reduce(|left, right| Expr::binary(BinaryOp::Add, left, right));
    Some(sum.unwrap_or(Expr::Const(0)).offset(jump.memory_displacement64() as i64).load(8))
}

pub(crate) fn general(register: Register) -> Option<Expr> {
    register.is_gpr64().then(|| Expr::Reg(x86_64::GENERAL[register.number()]))
}
