//! Unwinds a thread, and reads the parameters of its frames.

use callscope_model::interpret::Machine;
use callscope_model::{Address, Expr, Field, Plan, Read, Readings, Reg, StackFrame, Value, decode};
use callscope_sys::memory::Memory;
use callscope_sys::page_size;
use rustc_hash::FxHashMap;

use crate::Frame;
use crate::objects::Objects;
use crate::threads::Stopped;

const MAX_FRAMES: usize = 1024;

/// One frame of the machine's stack, which may hold several inlined calls.
pub struct Unwound {
    pc: Address,
    /// An address in the instruction that it is at.
    pub code: Address,
    registers: FxHashMap<Reg, u64>,
}

/// Innermost first, as far as there are unwind tables.
pub fn unwind(stopped: &mut Stopped, objects: &Objects) -> Vec<Unwound> {
    let Some(pc) = stopped.pc else { return Vec::new() };
    let machine = &mut stopped.machine;
    let mut frames = vec![Unwound { pc, code: pc, registers: machine.registers.clone() }];
    let mut code = pc;
    while frames.len() < MAX_FRAMES
        && let Some(object) = objects.at(code)
        && let Some(caller) = object.cfi.step_to_caller(machine, code, object.bias())
    {
        code = caller.code;
        frames.push(Unwound {
            pc: caller.return_address,
            code,
            registers: machine.registers.clone(),
        });
    }
    machine.registers = frames[0].registers.clone();
    frames
}

/// Copies the memory that the parameters of a thread's frames refer to, where it is already known
/// how to read those. The process must still be stopped.
pub fn copy_arguments(stopped: &mut Stopped, objects: &Objects, memory: &Memory) {
    let innermost = stopped.machine.registers.clone();
    for frame in unwind(stopped, objects) {
        enter(&mut stopped.machine, &frame, objects);
        for described in objects.recall(frame.code) {
            for (plan, _) in described.parameters.iter().flatten() {
                copy_for_plan(&mut stopped.machine, plan, memory);
            }
        }
    }
    stopped.machine.registers = innermost;
}

/// The frames of a thread, from what has been copied.
pub fn describe(stopped: &mut Stopped, objects: &mut Objects) -> Vec<Frame> {
    let mut frames = Vec::new();
    for frame in unwind(stopped, objects) {
        enter(&mut stopped.machine, &frame, objects);
        for described in objects.describe(frame.code).iter() {
            let read = |(plan, field): &(Plan, Field)| {
                (field.name.clone(), value_of(plan, field, &stopped.machine, objects))
            };
            frames.push(Frame {
                place: StackFrame { pc: frame.pc.0, ..described.place.clone() },
                inlined: described.inlined,
                args: described.parameters.as_ref().map(|all| all.iter().map(read).collect()),
            });
        }
    }
    frames
}

fn enter(machine: &mut Machine, frame: &Unwound, objects: &Objects) {
    machine.registers = frame.registers.clone();
    machine.bias = objects.at(frame.code).map(|object| object.bias()).unwrap_or_default();
}

fn value_of(plan: &Plan, field: &Field, machine: &Machine, objects: &Objects) -> Value {
    let is_unknown = |part: &Expr| match part {
        Expr::Reg(register) => !machine.registers.contains_key(register),
        Expr::ThreadPointer => true,
        _ => false,
    };
    if plan.expressions().any(|expr| expr.contains(&is_unknown)) {
        return Value::Unavailable("its register was not saved".to_owned());
    }
    // A thread may have come here just before the stop, so that its text was not copied. The
    // pointer is shown then.
    let mut plan = plan.clone();
    for read in &mut plan.reads {
        if let Read::Text { address, .. } = read
            && machine.evaluate(&address.clone().load(1)).is_none()
        {
            *address = Expr::fault();
        }
    }
    let payload = machine.run(&plan).unwrap_or_default();
    let mut name_code = |address| objects.function_name(Address(address));
    decode(field, &Readings::new(&plan, &payload), &mut name_code)
}

fn copy_for_plan(machine: &mut Machine, plan: &Plan, memory: &Memory) {
    for expr in plan.expressions() {
        copy_for_loads(machine, expr, memory);
    }
    for read in &plan.reads {
        if let Read::Text { address, limit } | Read::Bytes { address, limit, .. } = read {
            copy_pages(machine, address, (*limit).into(), memory);
        }
    }
}

fn copy_for_loads(machine: &mut Machine, expr: &Expr, memory: &Memory) {
    for operand in expr.operands() {
        copy_for_loads(machine, operand, memory);
    }
    if let Expr::Load(address, size) = expr {
        copy_pages(machine, address, (*size).into(), memory);
    }
}

/// Adds the pages that hold these bytes, unless they are there already or cannot be read.
fn copy_pages(machine: &mut Machine, address: &Expr, length: u64, memory: &Memory) {
    let Some(start) = machine.evaluate(address) else { return };
    let last = start.saturating_add(length.saturating_sub(1));
    for page in start / page_size()..=last / page_size() {
        let first_wanted = start.max(page * page_size());
        if machine.evaluate(&Expr::Const(first_wanted).load(1)).is_some() {
            continue;
        }
        let mut bytes = vec![0; page_size() as usize];
        if memory.read(Address(page * page_size()), &mut bytes).is_ok() {
            machine.memory.push((page * page_size(), bytes));
        }
    }
}
