//! Runs captures in the reference interpreter, for this crate's tests.

use callscope_arch::x86_64;
use callscope_model::interpret::Machine;
use callscope_model::{Capture, Readings, Value, decode};

/// The only code address that has a name, which is `handler`.
pub const HANDLER: u64 = 0xffff_ffff_8100_0000;

pub fn machine(arguments: &[u64], memory: &[(u64, &[u8])]) -> Machine {
    let memory = memory.iter().map(|(at, bytes)| (*at, bytes.to_vec())).collect();
    let mut all = arguments.to_vec();
    all.resize(6, 0);
    let registers = x86_64::ARGUMENTS.into_iter().zip(all.clone()).collect();
    Machine {
        memory,
        registers,
        context: all[0],
        arguments: all,
        results: vec![0],
        ..Machine::default()
    }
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
