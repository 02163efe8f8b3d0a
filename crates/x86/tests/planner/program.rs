//! Random programs, made of the shapes that are hard to patch.
//!
//! `eax` is a running checksum, `rsi` points to scratch memory, `r8d` bounds the loops, `r9` sums
//! return addresses and `r11` points to the end of the log. Jumps and calls go only forward, but
//! for those back to a function's first byte.

use std::ops::Range;

use iced_x86::code_asm::{
    CodeAssembler, CodeLabel, dword_ptr, eax, ebx, ecx, edi, esp, ptr, qword_ptr, r8d, r9, r10,
    r11, rax, rbx, rcx, rdx, rsi, rsp,
};
use iced_x86::{BlockEncoderOptions, Code, IcedError, Instruction, MemoryOperand, Register};
use proptest::prelude::*;
use proptest::sample::Index;

pub const CODE: u64 = 0x1000;
pub const DATA: u64 = 0x8000;
pub const END: u64 = 0xa000;
const CASES: usize = 4;

#[derive(Clone, Debug)]
pub enum Step {
    Compute(u8),
    Load,
    Store,
    LoadConstant,
    AddReturnAddress,
    Branch(Index),
    Jump(Index),
    Switch([Index; CASES]),
    Loop,
    Call(Index),
    CallRegister(Index),
    CallMemory(Index),
    TailCall(Index),
    Return { padding: usize },
}

#[derive(Clone, Debug)]
pub struct Function {
    has_endbr: bool,
    has_frame: bool,
    steps: Vec<Step>,
    padding: usize,
}

pub fn functions() -> impl Strategy<Value = Vec<Function>> {
    let index = any::<Index>;
    let padding = || prop_oneof![3 => Just(0), 1 => 0..12usize];
    let step = prop_oneof![
        10 => (0..6u8).prop_map(Step::Compute),
        2 => Just(Step::Load),
        1 => Just(Step::Store),
        1 => Just(Step::LoadConstant),
        1 => Just(Step::AddReturnAddress),
        4 => index().prop_map(Step::Branch),
        1 => index().prop_map(Step::Jump),
        1 => any::<[Index; CASES]>().prop_map(Step::Switch),
        1 => Just(Step::Loop),
        2 => index().prop_map(Step::Call),
        1 => index().prop_map(Step::CallRegister),
        1 => index().prop_map(Step::CallMemory),
        1 => index().prop_map(Step::TailCall),
        2 => padding().prop_map(|padding| Step::Return { padding }),
    ];
    let steps = |count| prop::collection::vec(step.clone(), count);
    let steps = prop_oneof![steps(0..3), steps(0..16)];
    let function = (prop::bool::weighted(0.2), prop::bool::weighted(0.3), steps, padding());
    let function = function.prop_map(|(has_endbr, has_frame, steps, padding)| Function {
        has_endbr,
        has_frame,
        steps,
        padding,
    });
    prop::collection::vec(function, 1..16)
}

/// A program, loaded at address zero.
#[derive(Default)]
pub struct Image {
    pub bytes: Vec<u8>,
    pub code: Range<u64>,
    /// The first is `extern "C" fn(seed, scratch, log) -> end of log`, which calls all the others.
    pub functions: Vec<Range<u64>>,
    /// The address of every instruction that may be probed.
    pub spots: Vec<u64>,
    /// Which of the spots are the entries of functions.
    pub entries: Vec<usize>,
    /// Every address that a jump or a call goes to.
    pub targets: Vec<u64>,
}

/// The code that logs a spot and the stack pointer. It leaves the flags alone.
pub fn log(code: &mut CodeAssembler, spot: usize) -> Result<(), IcedError> {
    code.mov(dword_ptr(r11), spot as u32)?;
    code.mov(dword_ptr(r11 + 4), esp)?;
    code.lea(r11, ptr(r11 + 8))
}

/// Assembles the program, with logging built in before each spot that `is_logged`.
pub fn assemble(
    functions: &[Function],
    is_logged: &dyn Fn(usize) -> bool,
) -> Result<Image, IcedError> {
    let mut code = CodeAssembler::new(64)?;
    let starts = functions.iter().map(|_| code.create_label()).collect();
    let mut writer = Writer {
        code,
        is_logged,
        starts,
        spots: Vec::new(),
        targets: Vec::new(),
        tables: Vec::new(),
    };
    let mut bounds = vec![writer.driver()?];
    let mut entries = Vec::new();
    for (number, function) in functions.iter().enumerate() {
        entries.push(writer.spots.len());
        bounds.push(writer.function(number, function)?);
    }

    let Writer { mut code, spots, targets, tables, .. } = writer;
    let done = code.assemble_options(CODE, BlockEncoderOptions::RETURN_NEW_INSTRUCTION_OFFSETS)?;
    let address = |label: &CodeLabel| done.label_ip(label).expect("every label is set");
    let mut bytes = vec![0; CODE as usize];
    bytes.extend(&done.inner.code_buffer);
    let code = CODE..bytes.len() as u64;
    bytes.resize(DATA as usize, 0);
    for (table, cases) in tables.iter().enumerate() {
        let offsets = cases.iter().map(|case| address(case).wrapping_sub(table_address(table)));
        bytes.extend(offsets.flat_map(|offset| (offset as u32).to_le_bytes()));
    }
    bytes.resize(END as usize, 0x35);
    Ok(Image {
        bytes,
        code,
        functions: bounds.iter().map(|(start, end)| address(start)..address(end)).collect(),
        spots: spots.iter().map(address).collect(),
        entries,
        targets: targets.iter().map(address).collect(),
    })
}

fn table_address(table: usize) -> u64 {
    DATA + (table * CASES * 4) as u64
}

struct Writer<'a> {
    code: CodeAssembler,
    is_logged: &'a dyn Fn(usize) -> bool,
    starts: Vec<CodeLabel>,
    spots: Vec<CodeLabel>,
    targets: Vec<CodeLabel>,
    tables: Vec<[CodeLabel; CASES]>,
}

/// What the steps of one function need to know about it.
struct Scope<'a> {
    number: usize,
    has_frame: bool,
    /// The first instruction, after the log of the entry.
    top: CodeLabel,
    /// The steps that are still to come, and the final return.
    ahead: &'a [CodeLabel],
}

impl Writer<'_> {
    fn place(&mut self, mut label: CodeLabel) -> Result<CodeLabel, IcedError> {
        self.code.set_label(&mut label)?;
        self.code.zero_bytes()?;
        Ok(label)
    }

    fn here(&mut self) -> Result<CodeLabel, IcedError> {
        let label = self.code.create_label();
        self.place(label)
    }

    /// The assembler, for an instruction that may be probed.
    fn spot(&mut self) -> Result<&mut CodeAssembler, IcedError> {
        let label = self.here()?;
        if (self.is_logged)(self.spots.len()) {
            log(&mut self.code, self.spots.len())?;
        }
        self.spots.push(label);
        Ok(&mut self.code)
    }

    fn driver(&mut self) -> Result<(CodeLabel, CodeLabel), IcedError> {
        let start = self.here()?;
        let code = &mut self.code;
        code.push(rbx)?;
        code.mov(eax, edi)?;
        code.mov(r11, rdx)?;
        code.mov(r9, 0u64)?;
        code.mov(ebx, eax)?;
        for function in &self.starts {
            code.mov(r8d, 3)?;
            code.imul_3(eax, eax, 0x0100_0193)?;
            code.rol(eax, 7)?;
            code.add(eax, edi)?;
            code.call(*function)?;
        }
        code.mov(dword_ptr(rsi + 4), eax)?;
        code.mov(qword_ptr(rsi + 8), r9)?;
        code.mov(qword_ptr(rsi + 16), rsp)?;
        code.mov(rax, r11)?;
        code.pop(rbx)?;
        code.ret()?;
        Ok((start, self.here()?))
    }

    fn function(
        &mut self,
        number: usize,
        function: &Function,
    ) -> Result<(CodeLabel, CodeLabel), IcedError> {
        let start = self.place(self.starts[number])?;
        if function.has_endbr {
            self.code.endbr64()?;
        }
        self.spot()?;
        let top = self.here()?;
        if function.has_frame {
            self.spot()?.push(rbx)?;
        }
        let labels: Vec<CodeLabel> =
            (0..=function.steps.len()).map(|_| self.code.create_label()).collect();
        let last = Step::Return { padding: 0 };
        let mut placed = Vec::new();
        let first_target = self.targets.len();
        let first_table = self.tables.len();
        for (index, step) in function.steps.iter().chain([&last]).enumerate() {
            placed.push(self.place(labels[index])?);
            let scope =
                Scope { number, has_frame: function.has_frame, top, ahead: &labels[index + 1..] };
            self.step(step, &scope)?;
        }
        // Only the copy of a label that was set knows its address.
        let cases = self.tables[first_table..].iter_mut().flatten();
        for label in self.targets[first_target..].iter_mut().chain(cases) {
            *label = *placed.iter().find(|it| *it == label).expect("a step's label");
        }
        self.targets.push(start);
        let end = self.here()?;
        self.code.db(&vec![0xcc; function.padding])?;
        Ok((start, end))
    }

    fn step(&mut self, step: &Step, scope: &Scope) -> Result<(), IcedError> {
        let callee = |index: &Index| {
            let later = &self.starts[scope.number + 1..];
            (!later.is_empty()).then(|| *index.get(later))
        };
        match step {
            Step::Compute(0) => self.spot()?.cdq(),
            Step::Compute(1) => self.spot()?.inc(eax),
            Step::Compute(2) => self.spot()?.rol(eax, 5),
            Step::Compute(3) => self.spot()?.lea(eax, ptr(rax + rax * 2 + 1)),
            Step::Compute(4) => self.spot()?.xor(eax, 0x1234_5677),
            Step::Compute(_) => self.spot()?.adc(eax, edi),
            Step::Load => self.spot()?.add(eax, dword_ptr(rsi)),
            Step::Store => self.spot()?.mov(dword_ptr(rsi), eax),
            Step::LoadConstant => self.relative(Code::Add_r32_rm32, Register::EAX, END - 8),
            Step::AddReturnAddress => {
                self.spot()?.mov(r10, qword_ptr(rsp + if scope.has_frame { 8 } else { 0 }))?;
                self.spot()?.lea(r9, ptr(r9 + r10))
            }
            Step::Branch(to) | Step::Jump(to) => {
                let to = *to.get(scope.ahead);
                self.targets.push(to);
                if matches!(step, Step::Jump(_)) {
                    self.spot()?.jmp(to)
                } else {
                    self.spot()?.jp(to)
                }
            }
            Step::Switch(cases) => self.switch(cases.map(|case| *case.get(scope.ahead))),
            Step::Loop if scope.has_frame => Ok(()),
            Step::Loop => {
                self.spot()?.dec(r8d)?;
                self.spot()?.jg(scope.top)
            }
            Step::Call(to) | Step::CallRegister(to) | Step::CallMemory(to) | Step::TailCall(to) => {
                callee(to).map_or(Ok(()), |callee| self.call(step, callee, scope))
            }
            Step::Return { padding } => {
                self.leave(scope)?.ret()?;
                self.code.db(&vec![0x90; *padding])
            }
        }
    }

    fn call(&mut self, step: &Step, callee: CodeLabel, scope: &Scope) -> Result<(), IcedError> {
        match step {
            Step::TailCall(_) => self.leave(scope)?.jmp(callee),
            Step::CallRegister(_) => {
                self.spot()?.lea(rcx, ptr(callee))?;
                self.spot()?.call(rcx)
            }
            Step::CallMemory(_) => {
                self.spot()?.lea(rcx, ptr(callee))?;
                self.spot()?.mov(qword_ptr(rsi + 24), rcx)?;
                self.spot()?.call(qword_ptr(rsi + 24))
            }
            _ => self.spot()?.call(callee),
        }
    }

    fn leave(&mut self, scope: &Scope) -> Result<&mut CodeAssembler, IcedError> {
        if scope.has_frame {
            self.spot()?.pop(rbx)?;
        }
        self.spot()
    }

    fn switch(&mut self, cases: [CodeLabel; CASES]) -> Result<(), IcedError> {
        self.spot()?.mov(ecx, eax)?;
        self.spot()?.and(ecx, CASES as i32 - 1)?;
        self.relative(Code::Lea_r64_m, Register::RDX, table_address(self.tables.len()))?;
        self.spot()?.movsxd(rcx, dword_ptr(rdx + rcx * 4))?;
        // `add` would make the flags depend on addresses.
        self.spot()?.lea(rcx, ptr(rcx + rdx))?;
        self.targets.extend(cases);
        self.tables.push(cases);
        self.spot()?.jmp(rcx)
    }

    fn relative(&mut self, code: Code, register: Register, address: u64) -> Result<(), IcedError> {
        let operand = MemoryOperand::with_base_displ(Register::RIP, address as i64);
        self.spot()?.add_instruction(Instruction::with2(code, register, operand)?)
    }
}
