//! Each kind of stub, as a commented listing. `UPDATE_LISTINGS=1` rewrites the files.

use std::fmt::Write;
use std::path::Path;

use callscope_contract::{Awaiting, Block, Demand, Gate, Hook, Recipe, Setting};
use callscope_model::{Address, Bias, BinaryOp, Expr, FileAddress, Plan, Read, TextTest};
use iced_x86::{Code, Formatter, Instruction, IntelFormatter, Register};

use crate::stub::body;
use crate::stub::runtime::Runtime;
use crate::stub::writer::Writer;

const SETTING: Setting = Setting {
    notes_chunks: false,
    bias: Bias(0x5555_0000_0000),
    header: Address(0x7777_0000_0000),
    ring_bytes: 1 << 21,
};

macro_rules! fields {
    ($($field:ident)*) => { [$((offset!($field), stringify!($field)),)* (Block::BYTES, "ring")] };
}

/// The field of the block that an offset is in.
fn field_at(offset: u64) -> &'static str {
    let fields = fields!(
        magic open cursor in_stub limit address drops claimed lost lost_noted step expiries epoch
        comm committed requested demand consumed waiting answered triggers saved spilled awaited
        temporaries scratch kept readable
    );
    fields.iter().rfind(|(start, _)| *start <= offset).map_or("", |(_, name)| name)
}

/// The assembler numbers its labels, and a branch's target is such a number.
fn listing(writer: &Writer, from: usize) -> String {
    let all = writer.code.instructions();
    let mut text = String::new();
    let mut formatter = IntelFormatter::new();
    formatter.options_mut().set_hex_prefix("0x");
    formatter.options_mut().set_hex_suffix("");
    formatter.options_mut().set_uppercase_hex(false);
    formatter.options_mut().set_space_after_operand_separator(true);
    // A routine is known by its name, and any other label by its place in this listing.
    let name_of = |label: u64| {
        let index = all.iter().position(|it| it.ip() == label).unwrap();
        let comment = writer.comments.iter().find(|(at, _)| *at == index + 1);
        match comment.and_then(|(_, text)| text.strip_prefix("ROUTINE ")) {
            Some(routine) => routine.to_owned(),
            None => format!(".{}", all[from..index].iter().filter(|it| is_target(all, it)).count()),
        }
    };
    for (index, instruction) in all.iter().enumerate().skip(from) {
        for (_, comment) in writer.comments.iter().filter(|(at, _)| *at == index) {
            writeln!(text, "    ; {comment}").unwrap();
        }
        if instruction.code() == Code::Zero_bytes {
            if is_target(all, instruction) {
                writeln!(text, "{}:", name_of(instruction.ip())).unwrap();
            }
            continue;
        }
        let mut line = String::new();
        formatter.format(instruction, &mut line);
        if instruction.near_branch_target() != 0 {
            line.truncate(line.find(' ').unwrap());
            write!(line, " {}", name_of(instruction.near_branch_target())).unwrap();
        } else if instruction.is_ip_rel_memory_operand() {
            line.truncate(line.find('[').unwrap());
            write!(line, "[{}]", name_of(instruction.memory_displacement64())).unwrap();
        } else if instruction.segment_prefix() == Register::GS {
            let offset = instruction.memory_displacement64();
            if offset != 0 || instruction.memory_base() == Register::None {
                line = format!("{line:<44} ; {}", field_at(offset));
            }
        }
        writeln!(text, "    {line}").unwrap();
    }
    text
}

fn is_target(all: &[Instruction], label: &Instruction) -> bool {
    let leads_there = |it: &Instruction| {
        it.near_branch_target() == label.ip()
            || (it.is_ip_rel_memory_operand() && it.memory_displacement64() == label.ip())
    };
    label.ip() != 0 && all.iter().any(leads_there)
}

fn check(name: &str, listing: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/listings/{name}.s"));
    if std::env::var_os("UPDATE_LISTINGS").is_some() {
        std::fs::write(&path, listing).unwrap();
    }
    assert_eq!(std::fs::read_to_string(&path).unwrap(), listing, "{}", path.display());
}

fn check_body(name: &str, recipe: Recipe<'_>) {
    check_body_in(SETTING, name, recipe);
}

fn check_body_in(setting: Setting, name: &str, recipe: Recipe<'_>) {
    let mut writer = Writer::new(setting).unwrap();
    let runtime = Runtime::emit(&mut writer).unwrap();
    let from = writer.code.instructions().len();
    body::emit(&mut writer, &runtime, recipe).unwrap();
    check(name, &listing(&writer, from));
}

fn plan(reads: impl Into<Vec<Read>>) -> Plan {
    Plan { reads: reads.into(), ..Plan::default() }
}

fn at_boundary(plan: &Plan) -> Recipe<'_> {
    Recipe { at_boundary: true, ..Recipe::recording(plan) }
}

#[test]
fn the_shared_routines() {
    let mut writer = Writer::new(SETTING).unwrap();
    Runtime::emit(&mut writer).unwrap();
    check("routines", &listing(&writer, 0));
}

#[test]
fn entries_exits_and_lines() {
    let entry = plan([Read::Word(Expr::Argument(0)), Read::Word(Expr::ReturnAddress)]);
    check_body("entry", at_boundary(&entry));
    check_body_in(Setting { notes_chunks: true, ..SETTING }, "flight_entry", at_boundary(&entry));
    let result = plan([Read::Word(Expr::Result(0)), Read::Vector { register: 0, size: 8 }]);
    check_body("exit", Recipe { awaiting: Awaiting::Ends, ..at_boundary(&result) });
    check_body("line", Recipe { gate: Gate::Obeys, ..Recipe::recording(&result) });
    let hidden = Recipe { gate: Gate::ClosesInnermost, ..at_boundary(&result) };
    check_body("hidden_exit", Recipe { awaiting: Awaiting::Needed, ..hidden });
    let keeps = Plan { keeps_arguments: true, ..Plan::default() };
    let call = Recipe { gate: Gate::Opens, as_callee: true, ..at_boundary(&keeps) };
    check_body("trigger_library_call", Recipe { awaiting: Awaiting::Begins, ..call });
}

#[test]
fn reads_through_pointers() {
    let text = plan([Read::Text { address: Expr::Argument(0), limit: 64 }]);
    check_body("string", at_boundary(&text));
    let is_a = Expr::TextIs(Box::new(Expr::Argument(0)), TextTest { prefix: b"a\0".to_vec() });
    let condition = Expr::binary(BinaryOp::And, Expr::Argument(1).load(4), is_a);
    let bytes = Read::Bytes { address: Expr::Entry(1), length: Expr::Result(0), limit: 32 };
    let conditional = Plan { condition: Some(condition), ..plan([bytes]) };
    check_body("condition_and_buffer", at_boundary(&conditional));
    let context = plan([Read::Comm, Read::FloatStack(0), Read::Stack]);
    check_body("stack", Recipe { address: Some(FileAddress(0x1234)), ..at_boundary(&context) });
}

#[test]
fn hooks() {
    let nothing = Plan::default();
    for (name, hook) in [
        ("count", Hook::Count),
        ("hook_loader", Hook::Ask(Demand::Patches)),
        ("hook_sandbox", Hook::Sandbox),
        ("hook_unmap", Hook::UnmapRange),
        ("hook_clone", Hook::FollowChild(2)),
    ] {
        check_body(name, Recipe { hook: Some(hook), ..Recipe::recording(&nothing) });
    }
}
