//! The assembler, and what is noted beside the code.

use std::fmt;

use callscope_contract::{Absolutes, Block, Header, Setting};
use callscope_model::FileAddress;
use iced_x86::code_asm::*;
use rustc_hash::FxHashSet;

/// The offset of a field of the thread's block.
macro_rules! offset {
    ($field:ident) => {
        std::mem::offset_of!(callscope_contract::Block, $field) as u64
    };
}

/// A word of the thread's block, as an operand.
macro_rules! field {
    ($field:ident) => {
        iced_x86::code_asm::qword_ptr($crate::stub::writer::own(offset!($field)))
    };
}

/// A word of the pool's header, whose address is in a register.
macro_rules! header {
    ($base:expr, $field:ident) => {
        iced_x86::code_asm::qword_ptr(
            $base + std::mem::offset_of!(callscope_contract::Header, $field) as u64,
        )
    };
}

/// A place in the thread's block. This is the one way to the block: GS points to it.
pub fn own(offset: u64) -> AsmMemoryOperand {
    ptr(offset).gs()
}

/// A place in the thread's block, at an offset that is partly in registers.
pub fn own_at(index: impl Into<AsmMemoryOperand>, offset: u64) -> AsmMemoryOperand {
    (index.into() + offset).gs()
}

pub type Emit<T = ()> = Result<T, IcedError>;

pub struct Writer {
    pub code: CodeAssembler,
    pub setting: Setting,
    /// A copy of a label that was made before it was placed does not know where that was.
    placed: FxHashSet<CodeLabel>,
    /// The loads that may fault, each with the way on if it does.
    pub fixups: Vec<(CodeLabel, CodeLabel)>,
    /// What the code does, each from the instruction with this index on.
    pub comments: Vec<(usize, &'static str)>,
    /// By their indexes, the instructions that load an address of the process.
    pub absolutes: Absolutes,
    /// How many words of [`Block::spilled`] have been given to routines.
    spilled: usize,
}

/// Where a routine keeps the registers that it must not change.
#[derive(Clone, Copy)]
pub enum Saves<'a> {
    /// Any stub may call it.
    OnStack(&'a [AsmRegister64]),
    /// Only a stub that has claimed the block may call it.
    InBlock(&'a [AsmRegister64]),
}

impl Writer {
    pub fn new(setting: Setting) -> Emit<Writer> {
        Ok(Writer {
            code: CodeAssembler::new(64)?,
            setting,
            placed: FxHashSet::default(),
            fixups: Vec::new(),
            comments: Vec::new(),
            absolutes: Absolutes::default(),
            spilled: 0,
        })
    }

    pub fn labels<const N: usize>(&mut self) -> [CodeLabel; N] {
        [(); N].map(|()| self.code.create_label())
    }

    /// Places a label. Unlike the assembler's own way, this allows several in one place.
    pub fn place(&mut self, label: &mut CodeLabel) -> Emit {
        self.code.set_label(label)?;
        self.placed.insert(*label);
        self.code.zero_bytes()
    }

    /// The copy of a label that knows where it is.
    pub fn placed<'a>(&'a self, label: &'a CodeLabel) -> &'a CodeLabel {
        self.placed.get(label).unwrap_or(label)
    }

    /// Says what the next instructions do, for a listing.
    pub fn comment(&mut self, text: &'static str) {
        self.comments.push((self.code.instructions().len(), text));
    }

    /// Marks the next instruction as a load that the keeper skips to `then` if it faults.
    pub fn risky(&mut self, then: CodeLabel) -> Emit {
        let [mut load] = self.labels();
        self.place(&mut load)?;
        self.fixups.push((load, then));
        Ok(())
    }

    /// Emits a routine. Its code ends by running off its end, and its flags are its result.
    pub fn routine(
        &mut self,
        name: &'static str,
        saves: Saves<'_>,
        code: impl FnOnce(&mut Writer) -> Emit,
    ) -> Emit<CodeLabel> {
        let [mut entry] = self.labels();
        self.place(&mut entry)?;
        self.comment(name);
        match saves {
            Saves::OnStack(registers) => {
                for register in registers {
                    self.code.push(*register)?;
                }
                code(self)?;
                for register in registers.iter().rev() {
                    self.code.pop(*register)?;
                }
            }
            Saves::InBlock(registers) => {
                let words = self.spilled..self.spilled + registers.len();
                assert!(words.end <= Block::SPILLED, "the routines spill too much");
                self.spilled = words.end;
                let word = |index: usize| qword_ptr(own(offset!(spilled) + 8 * index as u64));
                for (index, register) in words.clone().zip(registers) {
                    self.code.mov(word(index), *register)?;
                }
                code(self)?;
                for (index, register) in words.zip(registers) {
                    self.code.mov(*register, word(index))?;
                }
            }
        }
        self.code.ret()?;
        Ok(entry)
    }

    /// Moves the cursor past a record, and commits it. On x86 every store is a release.
    pub fn commit_rdi_bytes(&mut self) -> Emit {
        self.comment("commit");
        self.code.add(rdi, field!(cursor))?;
        self.code.mov(field!(cursor), rdi)?;
        self.code.mov(field!(committed), rdi)
    }

    pub fn load_header(&mut self, register: AsmRegister64) -> Emit {
        self.absolutes.header.push(self.code.instructions().len());
        self.code.mov(register, self.setting.header.0)
    }

    /// Loads the address that the process has for a place in the object.
    pub fn load_address(&mut self, register: AsmRegister64, address: FileAddress) -> Emit {
        self.absolutes.in_object.push(self.code.instructions().len());
        self.code.mov(register, self.setting.bias.to_process(address).0)
    }

    /// Changes `rax`.
    pub fn jump_if_keeper_is_dead(&mut self, to: CodeLabel) -> Emit {
        self.load_header(rax)?;
        self.code.test(dword_ptr(header!(rax, dead_man)), Header::DIED)?;
        self.code.jnz(to)
    }

    /// Changes `rax`.
    pub fn jump_if_sandboxed(&mut self, to: CodeLabel) -> Emit {
        self.load_header(rax)?;
        self.code.cmp(header!(rax, sandboxed), 0)?;
        self.code.jne(to)
    }

    /// Makes the call, marked so that kernel probes do not take it for the program's.
    pub fn system_call(&mut self, number: u32) -> Emit {
        self.code.mov(eax, number)?;
        self.code.mov(field!(in_stub), 1)?;
        self.code.syscall()?;
        self.code.mov(field!(in_stub), 0)
    }
}

/// Why stubs cannot be generated.
#[derive(Debug)]
pub enum Error {
    /// An expression needs more than [`Block::TEMPORARIES`].
    TooDeep,
    /// The assembler has refused an instruction.
    Assembler(IcedError),
}

impl From<IcedError> for Error {
    fn from(error: IcedError) -> Error {
        Error::Assembler(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Error::TooDeep => {
                write!(f, "an expression is nested more than {} deep", Block::TEMPORARIES)
            }
            Error::Assembler(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Error {}
