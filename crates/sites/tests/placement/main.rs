//! Places sites in real binaries, without running them.

mod coverage;
mod labels;
mod process;

use std::path::Path;
use std::sync::Arc;

use callscope_elf::{Code, Elf};
use callscope_model::{Call, Capture, Function, Layout, Place, Provider, Space, Target};

fn open(path: impl AsRef<Path>) -> Arc<Elf> {
    Arc::new(Elf::open(path.as_ref()).unwrap_or_else(|error| panic!("{error}")))
}

fn target(elf: &Elf, name: &str, place: Place) -> Target {
    let name = name.into();
    let object = elf.name().clone();
    let exit = Capture::default();
    let function = Function {
        name,
        object,
        provider: Provider::User,
        space: Space::User,
        file: None,
        line: None,
        exit,
    };
    Target {
        function,
        place,
        trigger: false,
        capture: Capture::default(),
        layout: Layout::default(),
    }
}

fn call(elf: &Elf, code: &Code) -> Target {
    let entry = code.range.start;
    let name = code.symbol.map_or(format!("{entry:#x}"), |it| elf.symbols()[it].name.to_string());
    let call = Call { entry, ranges: Vec::new(), compiled: false, exit_layout: Layout::default() };
    target(elf, &name, Place::Call(call))
}

fn every_call(elf: &Elf) -> Vec<Target> {
    let functions = elf.functions().iter().filter(|code| code.cold_of.is_none());
    functions.map(|code| call(elf, code)).collect()
}
