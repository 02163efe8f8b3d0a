//! Reads what version 1 stored differently, as today's model has it. Nothing here ever changes its
//! meaning. Every other type was stored as its first fields in [`super::schema`].

use callscope_model::{Expr, Function, Layout, Provider, Reg, Runtime, RuntimeFrame, Space};

use super::{Decoder, Malformed, Result};

/// Registers were numbered as in x86 machine code, and then came the flags. These are their
/// numbers in DWARF.
const DWARF_NUMBERS: [u16; 17] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15, 49];
/// The stored numbers of the registers that carry arguments, in order.
const ARGUMENTS: [u8; 6] = [7, 6, 2, 1, 8, 9];

pub fn expr(input: &mut Decoder<'_>) -> Result<Expr> {
    Ok(match input.get::<u8>()? {
        0 => Expr::Const(input.get()?),
        1 => Expr::Reg(Reg(*DWARF_NUMBERS.get(input.get::<usize>()?).ok_or(Malformed)?)),
        2 => Expr::Vector(input.get()?),
        3 => Expr::Address(input.get()?),
        4 => Expr::ThreadPointer,
        5 => {
            let register: u8 = input.get()?;
            let index = ARGUMENTS.iter().position(|argument| *argument == register);
            Expr::Entry(index.ok_or(Malformed)? as u8)
        }
        6 => Expr::Load(input.get()?, input.get()?),
        7 => Expr::Unary(input.get()?, input.get()?),
        8 => Expr::Binary(input.get()?, input.get()?, input.get()?),
        9 => Expr::Select(input.get()?),
        10 => Expr::TextIs(input.get()?, input.get()?),
        11 => Expr::CommIs(input.get()?),
        _ => return Err(Malformed),
    })
}

/// The provider was not stored, but two made-up names of objects stood for it.
pub fn function(input: &mut Decoder<'_>) -> Result<Function> {
    let mut function = Function {
        name: input.get()?,
        object: input.get()?,
        provider: Provider::User,
        space: input.get()?,
        file: input.get()?,
        line: input.get()?,
        exit: input.get()?,
    };
    function.provider = match (function.space, &*function.object) {
        (Space::User, _) => Provider::User,
        (Space::Kernel, "syscall") => Provider::Syscall,
        (Space::Kernel, "tracepoint") => Provider::Tracepoint,
        (Space::Kernel, _) => Provider::Kernel,
    };
    Ok(function)
}

/// Go was the only runtime, and its two reads were stored apart.
pub fn layout(input: &mut Decoder<'_>) -> Result<Layout> {
    let return_address = input.get()?;
    let goroutine: Option<usize> = input.get()?;
    let frame: Option<usize> = input.get()?;
    let runtime =
        goroutine.zip(frame).map(|(lane, key)| RuntimeFrame { runtime: Runtime::Go, lane, key });
    Ok(Layout { return_address, runtime, ..Layout::default() })
}
