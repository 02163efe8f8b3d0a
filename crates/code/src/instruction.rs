//! What the analyses know of one instruction, on any processor.

use callscope_model::{FileAddress, Reg};

/// A summary of one instruction.
#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    /// Where it starts.
    pub address: FileAddress,
    /// Its size in bytes.
    pub length: u8,
    /// Where control goes from it.
    pub control: Control,
    /// What kind of work it does.
    pub class: Class,
    /// Equal for instructions that do the same operation. It means nothing else.
    pub operation: u16,
    /// Equal for instructions that do the same operation on the same kinds of operand.
    pub form: u16,
    /// The registers that it may change, in any way. The flags are one of them.
    pub writes: CarrierSet,
    /// What it proves about the values in registers.
    pub uses: Uses,
    /// It may store to memory.
    pub writes_memory: bool,
    /// It may change the floating-point stack, or some other state that [`Self::writes`] lacks.
    pub writes_other_state: bool,
    /// Its result or its branch depends on the flags.
    pub reads_flags: bool,
    /// The memory that it names relative to a register.
    pub memory: Option<MemoryOperand>,
    /// An address in the file that it takes or indexes, such as that of a jump table.
    pub mentions: Option<FileAddress>,
    /// It computes on several values at once. Scalar floating-point code also copies, clears and
    /// masks whole vector registers, and that does not count.
    pub works_on_vectors: bool,
    /// It names a vector register that is wider than the calling convention's usual ones.
    pub has_wide_vector: bool,
    /// It copies the stack pointer, or an address in the frame, into a register.
    pub takes_stack_address: bool,
}

impl Instruction {
    /// The address of the next instruction.
    pub fn end(&self) -> FileAddress {
        self.address + u64::from(self.length)
    }
}

/// Where control goes from an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    /// To the next instruction.
    Next,
    /// To this address, or else to the next instruction.
    Branch(FileAddress),
    /// To this address.
    Jump(FileAddress),
    /// To an address that is computed or loaded.
    IndirectJump,
    /// To this function, and then to the next instruction.
    Call(FileAddress),
    /// To a function whose address is computed or loaded, and then to the next instruction.
    IndirectCall,
    /// To the next instruction, by way of the kernel or the like.
    System,
    /// To a debugger or a signal handler, which may resume at the next instruction.
    Breakpoint,
    /// Back to the caller.
    Return,
    /// Nowhere: it always faults.
    Trap,
    /// The bytes are not an instruction.
    Invalid,
}

impl Control {
    /// The address that the instruction itself says it goes to.
    pub fn target(self) -> Option<FileAddress> {
        match self {
            Control::Branch(to) | Control::Jump(to) | Control::Call(to) => Some(to),
            _ => None,
        }
    }

    /// Whether the next instruction can run after this one.
    pub fn falls_through(self) -> bool {
        use Control::{IndirectJump, Invalid, Jump, Return, Trap};
        !matches!(self, Jump(_) | IndirectJump | Return | Trap | Invalid)
    }
}

/// The kinds of work that the analyses tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// The plainest instruction that does nothing. Unoptimised code has one for an empty statement.
    Nop,
    /// It does nothing, and is there only to align what follows.
    Padding,
    /// It only copies memory to a register.
    Load {
        /// It is of the kind that prepares a call's argument.
        is_setup: bool,
    },
    /// It only puts a constant, an address or a copy in a register, as before a call.
    Setup,
    /// It adds to a general register, or subtracts from one.
    Count {
        /// The constant that it subtracts, if it does.
        decrement: Option<u64>,
    },
    /// Anything else.
    Other,
}

impl Class {
    /// Whether it only puts a value in a register.
    pub fn is_setup(self) -> bool {
        matches!(self, Class::Setup | Class::Load { is_setup: true })
    }
}

/// Memory at a constant distance from where a register points, perhaps plus an index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryOperand {
    /// The register.
    pub base: Reg,
    /// The distance, in bytes.
    pub offset: i64,
}

/// A register that can carry a parameter or a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Carrier {
    /// A general register, or the flags.
    General(Reg),
    /// A vector register, counting from 0.
    Vector(u8),
}

/// A set of registers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CarrierSet {
    /// A bit for each DWARF number.
    general: u64,
    vectors: u64,
}

impl CarrierSet {
    /// Adds a register.
    pub fn insert(&mut self, carrier: Carrier) {
        *self = self.union(CarrierSet::only(carrier));
    }

    /// Whether a register is in it.
    pub fn contains(self, carrier: Carrier) -> bool {
        let only = CarrierSet::only(carrier);
        self.general & only.general != 0 || self.vectors & only.vectors != 0
    }

    /// Whether any vector register is in it.
    pub fn has_vectors(self) -> bool {
        self.vectors != 0
    }

    /// The registers that are in either.
    #[must_use]
    pub fn union(self, other: CarrierSet) -> CarrierSet {
        CarrierSet { general: self.general | other.general, vectors: self.vectors | other.vectors }
    }

    /// The registers that are not in the other.
    #[must_use]
    pub fn without(self, other: CarrierSet) -> CarrierSet {
        CarrierSet {
            general: self.general & !other.general,
            vectors: self.vectors & !other.vectors,
        }
    }

    fn only(carrier: Carrier) -> CarrierSet {
        let bit = |number: u32| 1u64.checked_shl(number).unwrap_or(0);
        match carrier {
            Carrier::General(Reg(number)) => CarrierSet { general: bit(number.into()), vectors: 0 },
            Carrier::Vector(number) => CarrierSet { general: 0, vectors: bit(number.into()) },
        }
    }
}

/// What an instruction proves about the values in registers. No register is in two of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Uses {
    /// It needs their values, and leaves them.
    pub reads: CarrierSet,
    /// It computes their new values from the old ones.
    pub updates: CarrierSet,
    /// It gives them values that do not depend on the old ones.
    pub defines: CarrierSet,
    /// It touches them in a way that proves nothing, as a push that only aligns the stack does.
    pub unclear: CarrierSet,
}

impl Uses {
    /// Whether the instruction needs the value that the register has.
    pub fn needs(&self, carrier: Carrier) -> bool {
        self.reads.union(self.updates).contains(carrier)
    }

    /// Whether the instruction is there to give the register a value.
    pub fn sets(&self, carrier: Carrier) -> bool {
        self.defines.union(self.updates).contains(carrier)
    }

    /// Whether the register may no longer hold what it held, or may have been saved.
    pub fn disturbs(&self, carrier: Carrier) -> bool {
        self.sets(carrier) || self.unclear.contains(carrier)
    }
}
