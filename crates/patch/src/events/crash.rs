//! Names the place at which a thread crashed, and its callers.

use std::cell::OnceCell;

use callscope_dwarf::{Cfi, Dwarf, Snapshot};
use callscope_keeper::protocol::Crashing;
use callscope_mapped::MappedObject;
use callscope_model::{Address, Bias, Crash, StackFrame, Thread};

use crate::space::Space;

struct Tables<'a> {
    object: &'a MappedObject,
    cfi: Cfi,
    dwarf: OnceCell<Option<Dwarf>>,
}

/// Unwinds the stack, as far as the objects of `space` have tables for it.
pub fn describe(crashing: Crashing, space: &Space) -> Crash {
    let tables_of = |object| Tables { object, cfi: Cfi::new(&object.elf), dwarf: OnceCell::new() };
    let all: Vec<Tables<'_>> = space.objects().map(tables_of).collect();
    let tables_at = |pc: Address| all.iter().find(|tables| tables.object.range().contains(&pc.0));
    let snapshot = Snapshot {
        pc: crashing.pc,
        stack_pointer: crashing.stack_pointer.0,
        frame_pointer: crashing.frame_pointer,
        link: crashing.link,
        stack: &crashing.stack,
    };
    let callers = callscope_dwarf::unwind(snapshot, |pc| {
        tables_at(pc).map(|tables| (&tables.cfi, Bias(tables.object.bias)))
    });
    let frame = |pc: Address, code: Address| StackFrame {
        pc: pc.0,
        ..tables_at(code).map(|tables| tables.place_of(code)).unwrap_or_default()
    };
    let mut stack = vec![frame(crashing.pc, crashing.pc)];
    // A return address may be on the line after its call.
    stack.extend(callers.into_iter().map(|pc| frame(pc, pc - 1)));
    Crash {
        thread: Thread { pid: crashing.pid, tid: crashing.tid },
        comm: crashing.comm,
        signal: crashing.signal,
        address: crashing.address.map(|address| address.0),
        stack,
    }
}

impl Tables<'_> {
    fn place_of(&self, code: Address) -> StackFrame {
        let elf = &self.object.elf;
        let address = Bias(self.object.bias).to_file(code);
        let symbol = elf.function_at(address).and_then(|code| elf.symbols().get(code.symbol?));
        // Damaged debug info only leaves the line out.
        let dwarf = self.dwarf.get_or_init(|| Dwarf::load(elf).ok().flatten());
        let source = dwarf.as_ref().and_then(|dwarf| {
            let lines = dwarf.lines_of(&dwarf.function_at(address)?)?;
            let row = lines.table.row_at(address).filter(|row| row.line != 0)?;
            Some((lines.file(row.file)?, row.line))
        });
        let (file, line) = source.unzip();
        StackFrame {
            pc: code.0,
            object: Some(elf.name().to_string().into()),
            function: symbol
                .map(|symbol| callscope_names::source_name(symbol.name.as_str()).into()),
            file,
            line,
        }
    }
}
