//! Which instructions are safe to run on this processor, for another thread.

use iced_x86::{CpuidFeature, Instruction, Mnemonic, OpKind};

/// Which registers an instruction needs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    General,
    Vector,
}

/// `None` for an instruction that could trap, or reach state that is not copied.
pub fn classify(instruction: &Instruction, in_stub: bool) -> Option<Class> {
    use CpuidFeature as F;
    use Mnemonic as M;
    #[rustfmt::skip]
    let barred = matches!(
        instruction.mnemonic(),
        M::Std | M::Cld | M::Xlatb | M::Sgdt | M::Sidt | M::Sldt | M::Str | M::Smsw
            | M::Lfs | M::Lgs | M::Lss | M::Ldmxcsr | M::Vldmxcsr | M::Fldcw | M::Fldenv | M::Frstor
            | M::Fxrstor | M::Fxrstor64 | M::Vmaskmovps | M::Vmaskmovpd | M::Vpmaskmovd | M::Vpmaskmovq
    );
    // A stub checks its operands before it divides.
    let may_trap = !in_stub && matches!(instruction.mnemonic(), M::Div | M::Idiv);
    let is_bit_string = matches!(instruction.mnemonic(), M::Bt | M::Btc | M::Btr | M::Bts)
        && (instruction.op0_kind(), instruction.op1_kind()) == (OpKind::Memory, OpKind::Register);
    let names_segment = (0..instruction.op_count()).any(|index| {
        instruction.op_kind(index) == OpKind::Register
            && instruction.op_register(index).is_segment_register()
    });
    if barred
        || may_trap
        || is_bit_string
        || names_segment
        || instruction.is_privileged()
        || instruction.is_string_instruction()
    {
        return None;
    }
    #[rustfmt::skip]
    let class_of = |feature: &F| match feature {
        F::INTEL8086 | F::INTEL186 | F::INTEL386 | F::INTEL486 | F::X64 | F::CMOV | F::TSC => Some(Class::General),
        F::BMI1 | F::BMI2 | F::LZCNT | F::POPCNT | F::MOVBE | F::ADX if is_supported(*feature) => Some(Class::General),
        F::FPU | F::FPU387 | F::FXSR | F::SSE | F::SSE2 => Some(Class::Vector),
        F::SSE3 | F::SSSE3 | F::SSE4_1 | F::SSE4_2 | F::AVX | F::AVX2 | F::FMA if is_supported(*feature) => Some(Class::Vector),
        _ => None,
    };
    instruction
        .cpuid_features()
        .iter()
        .try_fold(Class::General, |class, feature| Some(class.max(class_of(feature)?)))
}

/// The processors that have AVX2 have all of the others asked about, except that ADX came later.
fn is_supported(feature: CpuidFeature) -> bool {
    is_x86_feature_detected!("avx2")
        && (feature != CpuidFeature::ADX || is_x86_feature_detected!("adx"))
}
