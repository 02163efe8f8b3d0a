//! Stubs as objdump reads them, with comments. `UPDATE_LISTINGS=1` rewrites the files.

use std::fmt::Write;
use std::path::Path;

use callscope_contract::{Demand, Gate, Hook, Recipe, Setting};
use callscope_model::{Address, Bias, Expr, Plan, Read};

use crate::objdump::disassemble;
use crate::stub::body::Body;
use crate::stub::runtime::Runtime;
use crate::stub::writer::Writer;

const SETTING: Setting = Setting {
    notes_chunks: false,
    bias: Bias(0x5555_0000_0000),
    header: Address(0x7777_0000_0000),
    ring_bytes: 1 << 21,
};

/// Lists the body for a recipe, or with none the routines.
fn check(name: &str, recipe: Option<Recipe<'_>>) {
    let mut writer = Writer::new(SETTING);
    let runtime = Runtime::emit(&mut writer);
    let start = recipe.map_or(0, |recipe| {
        let entry = Body::new(&mut writer, &runtime, recipe).emit().entry;
        writer.offset_of(entry) as usize / 4
    });
    let mut listing = String::new();
    for (index, text) in disassemble(&writer.finish().unwrap()).iter().enumerate().skip(start) {
        for (_, comment) in writer.comments.iter().filter(|(at, _)| *at == index) {
            writeln!(listing, "       // {comment}").unwrap();
        }
        writeln!(listing, "{:#05x}: {text}", 4 * index).unwrap();
    }
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/listings/{name}.s"));
    if std::env::var_os("UPDATE_LISTINGS").is_some() {
        std::fs::write(&path, &listing).unwrap();
    }
    assert_eq!(std::fs::read_to_string(&path).unwrap(), listing, "{}", path.display());
}

#[test]
fn the_listings_are_current() {
    let plan = |reads: &[Read]| Plan { reads: reads.to_vec(), ..Plan::default() };
    check("routines", None);
    let entry = plan(&[Read::Word(Expr::Argument(0)), Read::Word(Expr::ReturnAddress)]);
    check("entry", Some(Recipe::recording(&entry)));
    let text = plan(&[Read::Text { address: Expr::Argument(0), limit: 64 }]);
    check("trigger_with_string", Some(Recipe { gate: Gate::Opens, ..Recipe::recording(&text) }));
    let hook = Some(Hook::Ask(Demand::Patches));
    check("hook_loader", Some(Recipe { hook, ..Recipe::recording(&Plan::default()) }));
}
