//! Retpolines, which stand in for indirect jumps and calls in hardened code.
//!
//! ```text
//!         call  set_up
//! trap:   pause            ; only speculation gets here
//!         lfence
//!         jmp   trap
//! set_up: mov   [rsp], rax
//!         ret              ; goes to rax, and is no return
//! ```

use callscope_model::FileAddress;
use iced_x86::{Mnemonic, OpKind, Register};

use crate::emit::CALL;
use crate::instruction::{Instruction, Kind};
use crate::module::Module;

/// No compiler leaves more bytes than this for the trap.
const LONGEST_TRAP: u8 = 32;
/// The length of `mov [rsp], REGISTER`.
const STORE: u64 = 4;

impl Module {
    /// Whether a retpoline starts at an address.
    pub(crate) fn is_retpoline(&self, address: FileAddress) -> bool {
        self.retpoline_at(address).is_some()
    }

    /// The register that holds the destination, if an instruction is in effect an indirect jump: it
    /// begins a retpoline, or jumps to one.
    pub(crate) fn retpoline_jump(&self, instruction: &Instruction) -> Option<Register> {
        match instruction.kind {
            Kind::Call => self.retpoline_at(instruction.address),
            Kind::Jump => self.retpoline_at(instruction.target),
            _ => None,
        }
    }

    /// Whether the `ret` at an address is the end of a retpoline.
    pub(crate) fn ends_retpoline(&self, ret: FileAddress) -> bool {
        self.set_up_at(ret - STORE).is_some()
    }

    fn retpoline_at(&self, address: FileAddress) -> Option<Register> {
        let &[CALL, trap @ 1..=LONGEST_TRAP, 0, 0, 0, ..] = self.bytes_from(address) else {
            return None;
        };
        self.set_up_at(address + 5 + u64::from(trap))
    }

    fn set_up_at(&self, address: FileAddress) -> Option<Register> {
        let [_, 0x89, _, 0x24, 0xc3, ..] = self.bytes_from(address) else { return None };
        let store = self.decode(address);
        let replaces_return_address = store.mnemonic() == Mnemonic::Mov
            && store.len() as u64 == STORE
            && store.op0_kind() == OpKind::Memory
            && store.memory_base() == Register::RSP
            && store.op1_register().is_gpr64();
        replaces_return_address.then(|| store.op1_register())
    }
}
