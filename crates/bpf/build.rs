//! Compiles the BPF programs, with a header generated from the definitions they share with Rust.

use std::fmt::{Debug, Display, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use callscope_arch::x86_64;
use callscope_bpf_tools::CLANG;
use callscope_contract::Block;
use callscope_model::BinaryOp;
use callscope_model::record::{self, Status};

/// Turns the declarations of `src/abi.rs` into C. The library turns them into Rust.
macro_rules! shared {
    (
        $($(#[doc = $_a:literal])* const $constant:ident: $_type:ty = $value:expr;)*
        ---
        $($(#[doc = $_b:literal])* enum $enum:ident {
            $($(#[doc = $_c:literal])* $variant:ident,)*
        })*
        ---
        $($(#[doc = $_d:literal])* struct $struct:ident {
            $($(#[doc = $_e:literal])* $field:ident: $field_type:ty,)*
        })*
    ) => {
        fn declare_abi(header: &mut Header) {
            $(header.define(stringify!($constant), $value as u64);)*
            $(for (value, variant) in [$(stringify!($variant)),*].into_iter().enumerate() {
                header.define(&format!("{}{variant}", stringify!($enum)), value as u64);
            })*
            $(
                header.line(format!("struct {} {{", stringify!($struct).to_lowercase()));
                $(header.line(concat!("\t", stringify!($field_type), " ", stringify!($field), ";"));)*
                header.line("};");
            )*
        }
    };
}
include!("src/abi.rs");

#[derive(Default)]
struct Header(String);

impl Header {
    fn line(&mut self, text: impl Display) {
        writeln!(self.0, "{text}").expect("a string takes any text");
    }

    /// Defines a macro. A name such as `OpLoad` becomes `OP_LOAD`.
    fn define(&mut self, name: &str, value: u64) {
        let mut spelled = String::new();
        let mut after_lowercase = false;
        for letter in name.chars() {
            if after_lowercase && letter.is_uppercase() {
                spelled.push('_');
            }
            after_lowercase = letter.is_lowercase();
            spelled.push(letter.to_ascii_uppercase());
        }
        self.line(format!("#define {spelled} {value:#x}"));
    }

    fn define_variant(&mut self, prefix: &str, variant: impl Debug, value: u64) {
        self.define(&format!("{prefix}_{variant:?}"), value);
    }
}

fn declare_model(header: &mut Header) {
    use BinaryOp::*;
    use Status::*;

    header.define("BLOCK_MAGIC", std::mem::offset_of!(Block, magic) as u64);
    header.define("BLOCK_MAGIC_WORD", Block::MAGIC);
    header.define("BLOCK_OPEN", std::mem::offset_of!(Block, open) as u64);
    header.define("BLOCK_HEAD", std::mem::offset_of!(Block, cursor) as u64);
    header.define("BLOCK_IN_STUB", std::mem::offset_of!(Block, in_stub) as u64);
    header.define("RECORD_HEADER_WORDS", record::HEADER_WORDS as u64);
    header.define("RECORD_MAX_WORDS", record::MAX_WORDS as u64);
    header.define("RECORD_STACK_LIMIT", record::STACK_LIMIT.into());
    let no_site = callscope_model::SiteId(0);
    header.define("RECORD_LENGTH_UNIT", record::header(no_site, 1, 0));
    header.define("RECORD_CONTEXT_UNIT", record::header(no_site, 0, 1));
    header.define("RECORD_HAS_CPU", record::HAS_CPU.into());
    for status in [Whole, Cut, Fault, NoAddress, RawStack] {
        header.define_variant("STATUS", status, status as u64);
    }
    let names = "RAX RCX RDX RBX RSP RBP RSI RDI R8 R9 R10 R11 R12 R13 R14 R15".split(' ');
    for (name, register) in names.zip(x86_64::GENERAL) {
        header.define(&format!("REG_{name}"), register.0.into());
    }
    let arithmetic = [Add, Sub, Mul, DivSigned, DivUnsigned, RemSigned, RemUnsigned];
    let bitwise = [And, Or, Xor, Shl, Shr, Sar];
    let comparisons = [Eq, Ne, LtSigned, LeSigned, LtUnsigned, LeUnsigned];
    for op in arithmetic.into_iter().chain(bitwise).chain(comparisons) {
        header.define_variant("BINARY", op, op as u64);
    }
}

fn build(out: &Path) -> Result<(), String> {
    let mut header = Header::default();
    header.line("#pragma once");
    declare_model(&mut header);
    declare_abi(&mut header);
    fs::write(out.join("abi.h"), header.0).map_err(|error| format!("abi.h: {error}"))?;

    let libbpf_headers = env::var_os("DEP_BPF_INCLUDE").ok_or("libbpf-sys names no headers")?;
    let mut compile = Command::new(CLANG);
    let processor = env::var("CARGO_CFG_TARGET_ARCH").map_err(|error| error.to_string())?;
    let known_as = if processor == "aarch64" { "arm64" } else { "x86" };
    compile.args(["-target", "bpf", "-mcpu=v3", "-O2", "-g", "-Wall"]);
    compile.arg(format!("-D__TARGET_ARCH_{known_as}"));
    compile.arg("-I").arg(out).arg("-I").arg(libbpf_headers);
    // Debian keeps the kernel's <asm/...> headers here, where a compiler for BPF does not look. The
    // second folder is that of a cross compiler.
    compile.arg(format!("-idirafter/usr/include/{processor}-linux-gnu"));
    compile.arg(format!("-idirafter/usr/{processor}-linux-gnu/include"));
    compile.args(["-c", "src/programs/engine.bpf.c", "-o"]).arg(out.join("engine.bpf.o"));
    match compile.status() {
        Ok(status) if status.success() => Ok(()),
        _ => Err(format!("{CLANG} could not compile the BPF programs")),
    }
}

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=src/programs");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    if let Err(message) = build(&out) {
        println!("cargo::error={message}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
