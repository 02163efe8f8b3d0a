//! What is placed in the other objects of a process.

use std::collections::BTreeSet;
use std::sync::Arc;

use callscope_arch::x86_64;
use callscope_elf::Elf;
use callscope_model::{Expr, Ids, Place, Read, Role, Target};
use callscope_sites::{Loaded, Mode, ObjectSites, Placer, Point};
use callscope_testkit::Scratch;

use crate::{call, open, target};

const LIBC: &str = "/lib/x86_64-linux-gnu/libc.so.6";

fn build(flags: &str) -> Arc<Elf> {
    let scratch = Scratch::with_fixtures("patching");
    scratch.sh(&format!("gcc -O2 {flags} library_calls.c -o prog"));
    open(scratch.join("prog"))
}

fn call_of(elf: &Elf, name: &str) -> Target {
    let symbol = elf.symbols_named(name).next().expect("the symbol");
    call(elf, elf.function_at(symbol.address).expect("its code"))
}

fn import(elf: &Elf, name: &str) -> Target {
    target(elf, name, Place::Import { symbol: name.into() })
}

fn loaded(elf: &Arc<Elf>, targets: &[Target]) -> Loaded {
    Loaded { elf: elf.clone(), targets: targets.into() }
}

fn with_role(sites: &ObjectSites, role: Role) -> Vec<&Point> {
    sites.points.iter().filter(|point| point.site.role == role).collect()
}

fn names_at(elf: &Elf, points: &[&Point]) -> BTreeSet<String> {
    let name = |point: &&Point| {
        Some(elf.symbols()[elf.function_at(point.address)?.symbol?].name.to_string())
    };
    points.iter().filter_map(name).collect()
}

#[test]
fn a_loader_is_hooked_even_without_targets() {
    for path in ["/lib64/ld-linux-x86-64.so.2", "/lib/ld-musl-x86_64.so.1"] {
        let loader = open(path);
        let placement =
            Placer::new(Mode::Patch).place(&[loaded(&loader, &[])], &mut Ids::default());
        let [point] = &placement.objects[0].points[..] else { panic!("{path}: not one point") };
        assert_eq!(point.site.role, Role::Loader);
        assert_eq!(
            loader.symbols_named("_dl_debug_state").next().map(|it| it.address),
            Some(point.address)
        );
        assert_eq!(point.site.capture.plan.condition.is_some(), !path.contains("musl"));
    }
}

#[test]
fn unwinders_and_longjmp_get_landings() {
    let program = build("");
    let libraries = [
        (LIBC, 3),
        ("/lib/x86_64-linux-gnu/libgcc_s.so.1", 4),
        ("/lib/ld-musl-x86_64.so.1", 1),
        ("/usr/lib/llvm-19/lib/libunwind.so.1", 1),
    ];
    for (path, jumps) in libraries {
        let process = [loaded(&program, &[call_of(&program, "main")]), loaded(&open(path), &[])];
        let placement = Placer::new(Mode::Patch).place(&process, &mut Ids::default());
        assert_eq!(with_role(&placement.objects[1], Role::Landing).len(), jumps, "{path}");
    }
}

#[test]
fn a_tail_call_to_an_ifunc_awaits_every_implementation() {
    let program = build("");
    let libc = open(LIBC);
    let mut find = call_of(&program, "find");
    let text = Read::Text { address: Expr::Reg(x86_64::RAX), limit: 64 };
    find.function.exit.plan.reads = vec![Read::Word(Expr::Reg(x86_64::RBX)), text.clone()];
    let process = [loaded(&program, &[find]), loaded(&libc, &[])];
    let placement = Placer::new(Mode::Patch).place(&process, &mut Ids::default());

    assert_eq!(with_role(&placement.objects[0], Role::Tail).len(), 1);
    let hidden = with_role(&placement.objects[1], Role::Return);
    assert!(
        hidden.iter().all(|it| it.only_if_awaited && it.site.capture.plan.reads == [text.clone()])
    );
    let names = names_at(&libc, &hidden);
    for implementation in ["__strchr_sse2", "__strchr_avx2", "__strchr_evex"] {
        assert!(names.contains(implementation), "{names:?}");
    }
}

#[test]
fn library_calls_are_seen_however_they_are_linked() {
    let libc = open(LIBC);
    for flags in ["", "-Wl,-z,now", "-fcf-protection -Wl,-z,ibtplt", "-fno-plt"] {
        let program = build(flags);
        let imports = ["strchr", "atoi", "__libc_start_main"].map(|name| import(&program, name));
        let process = [loaded(&program, &imports), loaded(&libc, &[])];
        let placement = Placer::new(Mode::Patch).place(&process, &mut Ids::default());

        assert_eq!(with_role(&placement.objects[0], Role::LibraryCall).len(), 1, "{flags}");
        let entries = with_role(&placement.objects[1], Role::LibraryEntry);
        assert_eq!(names_at(&libc, &entries), BTreeSet::from(["atoi".to_owned()]), "{flags}");
        let functions: Vec<_> =
            placement.functions.iter().map(|(_, it)| (&*it.name, &*it.object)).collect();
        assert_eq!(functions, [("strchr", "libc.so.6"), ("atoi", "libc.so.6")], "{flags}");
    }
}

#[test]
fn an_import_gives_way_to_its_probed_definition() {
    let program = build("");
    let libc = open(LIBC);
    let process =
        [loaded(&program, &[import(&program, "atoi")]), loaded(&libc, &[call_of(&libc, "atoi")])];
    let placement = Placer::new(Mode::Patch).place(&process, &mut Ids::default());
    assert_eq!(with_role(&placement.objects[1], Role::Entry).len(), 1);
    assert!(with_role(&placement.objects[1], Role::LibraryEntry).is_empty());
}

#[test]
fn placing_again_reports_only_what_is_new() {
    let program = build("");
    let libc = open(LIBC);
    let main = call_of(&program, "main");
    let find = call_of(&program, "find");
    let mut placer = Placer::new(Mode::Patch);
    let mut ids = Ids::default();
    let mut place = |targets: &[Target]| {
        placer.place(&[loaded(&program, targets), loaded(&libc, &[])], &mut ids)
    };

    let first = place(std::slice::from_ref(&main));
    let again = place(std::slice::from_ref(&main));
    assert!(again.functions.is_empty() && again.sites.is_empty());
    assert!(first.objects.iter().zip(&again.objects).all(|(a, b)| Arc::ptr_eq(a, b)));

    let more = place(&[main, find]);
    assert_eq!(more.functions.iter().map(|(_, it)| &*it.name).collect::<Vec<_>>(), ["find"]);
    assert!(first.objects[0].points.iter().all(|point| more.objects[0].points.contains(point)));
    assert_eq!(placer.probed(), 2);
}
