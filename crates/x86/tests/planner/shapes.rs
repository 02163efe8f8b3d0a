//! Single functions, written out as bytes.

use callscope_arch::x86_64;
use callscope_code::module::{Bounds, Description, Module as _, Obstacle, Probe, Want};
use callscope_model::interpret::Machine;
use callscope_model::{Bias, FileAddress};
use callscope_x86::{Module, Planner};
use iced_x86::{Decoder, DecoderOptions};

use crate::Bytes;

const START: FileAddress = FileAddress(0x100);
const THUNKS: u64 = 0x1000;
const RET: u8 = 0xc3;

/// A module of one function, with padding after it.
fn function(code: &[u8], text_relocations: &[FileAddress]) -> Module {
    let bytes = [&[0; START.0 as usize], code, &[0xcc; 16]].concat();
    let all = START..FileAddress(bytes.len() as u64);
    let description = Description {
        extent: FileAddress::ZERO..FileAddress(THUNKS),
        code: vec![all],
        functions: vec![Bounds { range: START..START + code.len() as u64, parent: None }],
        entries: vec![START],
        text_relocations: text_relocations.to_vec(),
        ..Description::default()
    };
    Module::new(Box::new(Bytes(bytes)), description)
}

fn want(address: FileAddress) -> Want {
    Want { address, loops: Vec::new() }
}

/// The patch at the function's entry and then its thunk, in which a `nop` stands for the probe.
fn listing(code: &[u8], thunk_instructions: usize) -> Vec<String> {
    let module = function(code, &[]);
    let plan =
        Planner::new(&module, &[want(START)]).finish(&[Probe { address: START, is_entry: true }]);
    let emitted = plan.emit(Bias(0), THUNKS, &mut |_, code| code.push(0x90));
    let patch = emitted.patches.iter().find(|patch| patch.address.0 == START.0).expect("a patch");
    let door = Decoder::with_ip(64, &patch.replacement, START.0, DecoderOptions::NONE).decode();
    let thunk = Decoder::with_ip(64, &emitted.code, THUNKS, DecoderOptions::NONE).into_iter();
    std::iter::once(door).chain(thunk.take(thunk_instructions)).map(|it| it.to_string()).collect()
}

#[test]
fn a_window_that_ends_in_a_call_is_entered_by_a_call() {
    // push rbx; call 0x106; pop rbx; ret
    let expected = [
        "call 0000000000001000h",
        "lea rsp,[rsp+8]",        // back to the state at the entry
        "nop",                    // the probe
        "push rbx",               // displaced
        "push qword ptr [1012h]", // the original return address
        "jmp 0000000000000106h",
    ];
    assert_eq!(listing(&[0x53, 0xe8, 0, 0, 0, 0, 0x5b, RET], 5), expected);
}

#[test]
fn a_call_through_memory_reads_its_operand_first() {
    // call [rdi]; ret
    let expected = [
        "jmp short 0000000000000103h", // to the padding
        "nop",                         // the probe
        "push qword ptr [rdi]",        // if this faults, nothing has changed
        "pop qword ptr [rsp-10h]",
        "push qword ptr [1011h]", // the original return address
        "jmp qword ptr [rsp-8]",
    ];
    assert_eq!(listing(&[0xff, 0x17, RET], 5), expected);
}

#[test]
fn system_calls_and_relocated_bytes_stay_in_place() {
    // syscall; mov rax, ADDRESS; ret
    let module = function(&[0x0f, 0x05, 0x48, 0xb8, 0, 0, 0, 0, 0, 0, 0, 0, RET], &[START + 4]);
    let wants = [START, START + 2, START + 3, START + 12].map(want);
    let planner = Planner::new(&module, &wants);
    let obstacles = wants.each_ref().map(|want| planner.outcome(want).err());
    let immovable = Some(Obstacle::Immovable);
    let inside = Some(Obstacle::NotAnInstruction);
    assert_eq!(obstacles, [immovable, immovable, inside, None]);
}

#[test]
fn a_conditional_tail_call_is_an_exit_when_it_is_taken() {
    let flag_bits = [0, 2, 6, 7, 11];
    for (condition, setting) in (0..16).flat_map(|condition| (0..32).map(move |it| (condition, it)))
    {
        let [carry, parity, zero, sign, overflow] =
            [0, 1, 2, 3, 4].map(|bit| setting >> bit & 1 == 1);
        let less = sign != overflow;
        let tests = [overflow, carry, zero, carry || zero, sign, parity, less, less || zero];
        let is_taken = tests[usize::from(condition / 2)] != (condition % 2 == 1);

        let outline =
            function(&[0x70 | condition, 0x80, RET], &[]).outline(START, &[]).expect("code");
        let mut machine = Machine::default();
        let flags = flag_bits.iter().enumerate().map(|(index, bit)| (setting >> index & 1) << bit);
        machine.registers.insert(x86_64::FLAGS, flags.sum());
        let value = machine.evaluate(outline.exits[0].condition.as_ref().expect("a condition"));
        assert_eq!(value.map(|it| it != 0), Some(is_taken), "jcc {condition}, flags {setting:05b}");
    }
}

#[test]
fn a_uprobe_passes_vector_instructions_only_if_they_change_nothing_visible() {
    // vpor xmm0, xmm0, xmm1; vmovdqu [rdi], xmm0; lock inc dword [rdi]; vpor again; ret
    let vpor = [0xc5, 0xf9, 0xeb, 0xc1];
    let store = [0xc5, 0xfa, 0x7f, 0x07];
    let module = function(&[&vpor[..], &store, &[0xf0, 0xff, 0x07], &vpor, &[RET]].concat(), &[]);
    let placed = [0, 4, 8, 11].map(|offset| module.uprobe_address(START + offset).ok());
    assert_eq!(placed, [None, None, None, Some(START + 15)]);
}
