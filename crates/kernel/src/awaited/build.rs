//! One build of an awaited module, read from its file.

use std::path::Path;
use std::sync::Arc;

use callscope_elf::Elf;
use callscope_model::{BinaryOp, Expr, ModuleBuild, ModuleSection, Reason};

use crate::Error;
use crate::image::{Image, Origin, module_info};
use crate::symbols::Symbols;

/// Where the made-up addresses start. The processor has no such addresses, so nothing is there.
const FIRST_ADDRESS: u64 = 0xa5a5 << 48;
const ADDRESSES_PER_BUILD: u64 = 1 << 32;
/// The section with the module's `struct module`.
const OWN_DESCRIPTION: &str = ".gnu.linkonce.this_module";
const PER_CPU: &str = ".data..percpu";
/// How the sections start that hold functions and variables.
const SECTIONS: [&str; 7] = [".data", ".bss", ".rodata", ".text", ".init.", ".exit.", ".ref."];

/// Reads a module's file. `number` must differ for all the builds of a trace.
pub fn read(path: &Path, number: u32, vmlinux: &Arc<Image>) -> Result<Arc<Image>, Error> {
    let elf = Elf::open_copy(path, vmlinux.system.search()).map_err(|error| {
        Error::new(Reason::NotFound, error.to_string(), "build the module first, or check the path")
    })?;
    let unfit = |lack: &str, remedy: &str| {
        Error::new(Reason::Unsupported, format!("{} {lack}", path.display()), remedy)
    };
    let name = module_info(&elf, "name").filter(|_| elf.has_section(OWN_DESCRIPTION));
    let name: Arc<str> =
        name.ok_or_else(|| unfit("is not a kernel module", "name its .ko file"))?.into();
    let id = elf.build_id().and_then(short_id);
    let id =
        id.ok_or_else(|| unfit("has no build id", "link it with --build-id, as kbuild does"))?;

    let base = FIRST_ADDRESS + u64::from(number) * ADDRESSES_PER_BUILD;
    let unmoved = elf.sections().to_vec();
    let elf = elf.with_section_addresses(|name| {
        Some(base + unmoved.iter().find(|section| *section.name == *name)?.address.0)
    });
    let symbols = Symbols::from_elf(&elf);
    let unique = symbols.code().iter().filter(|code| symbols.named(&code.name).count() == 1);
    let homes = elf.symbol_homes();
    let build = ModuleBuild {
        name: name.clone(),
        id,
        addresses: base..base + ADDRESSES_PER_BUILD,
        functions: unique.map(|code| (code.range.start, code.name.clone())).collect(),
        sections: sections(&elf, &homes),
        symbol_count: homes.len() as u32,
    };
    if build.sections.first().is_none_or(|first| &*first.name != OWN_DESCRIPTION) {
        return Err(unfit("has no symbol table", "do not strip it of its symbols"));
    }
    let origin = Origin::Awaited(Arc::new(elf), Arc::new(build));
    Ok(Image::new(&name, origin, symbols, &vmlinux.system, Some(vmlinux)))
}

/// What stands for a build id in [`ModuleBuild::id`].
pub fn short_id(build_id: &[u8]) -> Option<u32> {
    Some(u32::from_le_bytes(*build_id.first_chunk()?))
}

/// `homes` has the section and the address of each symbol.
fn sections(elf: &Elf, homes: &[(usize, callscope_model::FileAddress)]) -> Vec<ModuleSection> {
    let mut sections = Vec::new();
    for start in [OWN_DESCRIPTION].iter().chain(&SECTIONS) {
        for (index, section) in elf.sections().iter().enumerate() {
            if section.allocated
                && section.name.starts_with(start)
                && let Some(symbol) = homes.iter().position(|(home, _)| *home == index)
            {
                sections.push(ModuleSection {
                    name: section.name.clone(),
                    addresses: section.range().start.0..section.range().end.0,
                    symbol: symbol as u32,
                    anchor: homes[symbol].1.0,
                });
            }
        }
    }
    sections.truncate(ModuleBuild::MAX_SECTIONS);
    sections
}

/// Is not zero while this build is loaded.
pub fn is_loaded(build: &ModuleBuild) -> Expr {
    Expr::Section { build: build.id, index: 0 }
}

/// What one of a build's made-up addresses is at run time. It faults if that is not known.
pub fn real_address(build: &ModuleBuild, address: u64) -> Expr {
    let index = build.sections.iter().position(|section| section.addresses.contains(&address));
    let Some(index) = index else { return Expr::fault() };
    let section = &build.sections[index];
    let anchor = Expr::Section { build: build.id, index: index as u8 };
    let mut real = anchor.clone().offset(address.wrapping_sub(section.anchor).cast_signed());
    if &*section.name == PER_CPU {
        real = Expr::binary(BinaryOp::Add, Expr::ThreadPointer, real);
    }
    Expr::select(anchor, real, Expr::fault())
}
