//! Runs captures in the reference interpreter, for this crate's tests.

use callscope_model::interpret::Machine;
use callscope_model::{Capture, Readings, Reg, Value, decode};

/// The only code address that has a name, which is `handler`.
pub const HANDLER: u64 = 0xffff_ffff_8100_0000;

pub fn machine(arguments: &[u64], memory: &[(u64, &[u8])]) -> Machine {
    let memory = memory.iter().map(|(at, bytes)| (*at, bytes.to_vec())).collect();
    let mut machine = Machine { memory, ..Machine::default() };
    for (register, value) in Reg::ARGUMENTS.iter().zip(arguments) {
        machine.registers[*register as usize] = *value;
    }
    machine
}

/// The values of the arguments, and then of the result.
pub fn shown(capture: &Capture, machine: &Machine) -> Vec<Value> {
    let payload = machine.run(&capture.plan).unwrap();
    let readings = Readings::new(&capture.plan, &payload);
    let mut name_code = |address| (address == HANDLER).then(|| ("handler".to_owned(), 0));
    let fields = capture.args.iter().chain(&capture.value);
    fields.map(|field| decode(field, &readings, &mut name_code)).collect()
}

pub fn text(text: &str) -> Value {
    Value::Text { bytes: text.into(), cut: false }
}
