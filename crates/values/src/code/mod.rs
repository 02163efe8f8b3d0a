//! What a function's machine code shows about its values, where types and debug info do not tell.

mod callers;
pub(crate) mod prologue;
mod usage;

use callscope_arch::x86_64;
use callscope_elf::Elf;
use callscope_model::{FileAddress, Reg};
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, Register};

pub(crate) use self::callers::Callers;
pub(crate) use self::usage::Body;

/// A register that can carry a parameter or a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Carrier {
    General(Reg),
    Vector(u8),
}

impl Carrier {
    /// The carrier that `register` is all or part of.
    fn of(register: Register) -> Option<Carrier> {
        if register.is_gpr() {
            return x86_64::GENERAL
                .get(register.full_register().number())
                .copied()
                .map(Carrier::General);
        }
        register.is_vector_register().then(|| Carrier::Vector(register.number() as u8))
    }
}

/// The instructions from `address` on, up to the first that cannot be decoded.
pub(crate) fn instructions(elf: &Elf, address: FileAddress) -> impl Iterator<Item = Instruction> {
    let bytes = elf.bytes_from(address).unwrap_or_default();
    Decoder::with_ip(64, bytes, address.0, DecoderOptions::NONE)
        .into_iter()
        .take_while(|instruction| !instruction.is_invalid())
}

#[rustfmt::skip]
fn is_move(mnemonic: Mnemonic) -> bool {
    use Mnemonic::*;
    matches!(
        mnemonic,
        Mov | Movzx | Movsx | Movsxd
            | Movd | Movq | Movss | Movsd | Movlps | Movlpd | Movaps | Movapd | Movups | Movupd | Movdqa | Movdqu
            | Vmovd | Vmovq | Vmovss | Vmovsd | Vmovlps | Vmovlpd | Vmovaps | Vmovapd | Vmovups | Vmovupd | Vmovdqa | Vmovdqu
    )
}
