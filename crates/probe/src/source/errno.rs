//! Where `errno` is, as seen from code in any object that is linked with glibc.

use callscope_elf::{Elf, ImportKind};
use callscope_model::{BinaryOp, Expr, FileAddress};

use crate::libraries::libraries_of;

/// Start-up code in every program, or in every library, has the loader fill in one of these.
const ANCHORS: [&str; 2] = ["__libc_start_main", "__cxa_finalize"];
/// Where the id is in a `.note.gnu.build-id`.
const BUILD_ID_OFFSET: u64 = 16;

/// The address of the running thread's `errno`.
pub(super) fn address(elf: &Elf) -> Option<Expr> {
    elf.errno(Expr::Address).or_else(|| errno_of_libc(elf))
}

/// A plan can name only addresses of its own object, so it finds libc through a function that the
/// object imports. The libc on disk need not be the one that is loaded, so the plan compares their
/// build ids, and gives a null pointer if they differ.
fn errno_of_libc(elf: &Elf) -> Option<Expr> {
    let libraries = libraries_of(elf, elf.search());
    let libc = libraries.iter().find(|library| library.soname() == Some("libc.so.6"))?;
    let import = elf.imports().iter().find(|import| {
        import.kind == ImportKind::GlobalData && ANCHORS.contains(&import.name.as_str())
    })?;
    let anchor = libc.symbols_named(&import.name).find(|symbol| symbol.exported)?.address;
    let in_libc = |address: FileAddress| {
        Expr::Address(import.slot).load(8).offset(address.0.wrapping_sub(anchor.0) as i64)
    };
    let loaded_id = in_libc(libc.section(".note.gnu.build-id")?.address + BUILD_ID_OFFSET).load(8);
    let expected_id = Expr::Const(u64::from_le_bytes(*libc.build_id()?.first_chunk()?));
    let is_same_build = Expr::binary(BinaryOp::Eq, loaded_id, expected_id);
    Some(Expr::select(is_same_build, libc.errno(in_libc)?, Expr::Const(0)))
}
