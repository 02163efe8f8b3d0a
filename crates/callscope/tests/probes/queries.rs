//! `list`, `lines`, `vars` and `explain` on probes that can be placed.

use callscope_testkit::{Background, wait_until};
use serde_json::json;

use crate::{COMPILERS, Program, column, is_unavailable};

#[test]
fn list_gives_signatures_and_marks_what_is_only_inlined() {
    let program = Program::shop("gcc -O2");
    let [charge] = &program.rows("list", "charge")[..] else { panic!("not one row") };
    assert_eq!(charge["signature"], "int charge(struct item *item, int count)");
    assert_eq!(charge["line"], program.line("shop.c", "charge") - 1);
    assert_eq!((&charge["object"], &charge["probeable"]), (&json!("prog"), &json!(true)));
    let [discount] = &program.rows("list", "discount")[..] else { panic!("not one row") };
    assert_eq!(discount["signature"], "int discount(int amount, int percent)");
    assert_eq!((&discount["inlined"], &discount["probeable"]), (&json!(true), &json!(true)));
    let text = program.scratch.sh("callscope list half 'gr*' -x prog");
    assert_eq!(text.lines().count(), 3, "{text}");
    assert!(text.contains("int half(int amount)"), "{text}");
}

#[test]
fn every_line_that_is_offered_can_be_probed_and_no_other() {
    for compiler in COMPILERS {
        let program = Program::shop(compiler);
        let rows = program.rows("lines", "charge");
        let (offered, others): (Vec<_>, Vec<_>) =
            rows.iter().partition(|row| row["probeable"] == true);
        let probes: Vec<String> =
            offered.iter().map(|row| format!("charge:{}", row["offset"])).collect();
        let trace = program.trace(&Vec::from_iter(probes.iter().map(String::as_str)));
        assert_eq!(trace.summary()["skipped"], json!([]));
        for row in offered {
            assert!(trace.events.iter().any(|hit| hit["line"] == row["line"]), "{row}");
        }
        assert!(others.iter().any(|row| row["line"] == program.line("shop.c", "comment")));
        for row in others {
            assert_eq!(program.ask("explain", &format!("shop.c:{}", row["line"])).0, 1, "{row}");
        }
    }
}

#[test]
fn lines_shows_the_source_if_it_can_be_found() {
    let program = Program::shop("gcc -O0");
    let line = program.line("shop.c", "till");
    let expected = format!("    7 {line:>6}      till += total;");
    let text =
        |options: &str| program.scratch.sh(&format!("callscope lines charge -x prog {options}"));
    assert!(text("").contains(&expected), "{}", text(""));
    program.scratch.sh("mkdir moved && mv shop.c moved");
    assert!(text("").contains(&format!("    7 {line:>6}\n")), "{}", text(""));
    assert!(text("--debug-dir moved").contains(&expected));
}

#[test]
fn lines_takes_a_file_a_line_or_a_range() {
    let program = Program::shop("gcc -O0");
    assert_eq!(program.rows("lines", &program.at("comment")), program.rows("lines", "charge"));
    assert_eq!(column(&program.rows("lines", "charge:2-4"), "offset"), json!([2, 3, 4]));
    let whole = program.rows("lines", "shop.c");
    assert!(
        ["discount", "charge", "main"]
            .iter()
            .all(|name| whole.iter().any(|row| row["function"] == *name))
    );
}

#[test]
fn vars_agrees_with_what_a_probe_reads() {
    for compiler in COMPILERS {
        let program = Program::shop(compiler);
        let place = program.at("till");
        let rows = program.rows("vars", &place);
        assert_eq!(column(&rows, "name"), json!(["item", "count", "total"]));
        assert_eq!(column(&rows, "type"), json!(["struct item *", "int", "int"]));
        for args in program.args("hit", &format!("{place} $vars")) {
            for row in rows.iter().filter(|row| row["available"] == true) {
                assert!(!is_unavailable(&args[row["name"].as_str().expect("a name")]), "{row}");
            }
        }
        assert_eq!(
            column(&program.rows("vars", "half%return"), "name"),
            json!(["amount", "$retval"])
        );
    }
}

#[test]
fn explain_says_what_the_compiler_and_the_linker_did() {
    let notes =
        |program: &Program, probe| column(&program.rows("explain", probe), "notes").to_string();
    let linked = Program::linked("-g -O2");
    for (probe, words) in [
        ("twin", "twin@other.c chooses this one"),
        ("spl?t", "split.part.0 is a clone"),
        ("dispatched", "is an IFUNC"),
        ("in_library", "prog imports it from libown.so"),
        ("main", "The entry at 0x"),
    ] {
        assert!(notes(&linked, probe).contains(words), "{}", notes(&linked, probe));
    }
    let shop = Program::shop("gcc -O2");
    assert!(notes(&shop, "discount").contains(&shop.at("second")));
    assert!(notes(&Program::linked("-O2"), "main").contains("build it with -g"));
}

#[test]
fn a_running_process_can_be_asked_about() {
    let program = Program::shop("gcc -O0");
    program.scratch.write(
        "idle.c",
        "int in_library(int), puts(), getchar();\nint main() { return in_library(getchar()); }",
    );
    program
        .scratch
        .sh("gcc -g -shared -fPIC library.c -o libown.so && gcc idle.c ./libown.so -o idle");
    let idle = Background::start(&mut program.scratch.command(program.scratch.join("idle")));
    let maps = format!("/proc/{}/maps", idle.pid());
    wait_until("libc to load", || {
        std::fs::read_to_string(&maps).is_ok_and(|maps| maps.contains("libc.so"))
    });
    let text =
        program.scratch.sh(&format!("rm idle && callscope list main 'in_*' -p {}", idle.pid()));
    assert!(text.contains("int in_library(int n)") && text.contains("idle "), "{text}");
}

#[test]
fn text_from_the_files_cannot_drive_the_terminal() {
    let program = Program::shop("gcc -O0");
    program.scratch.sh(
        r"sed -i 's/@till/\x1b[2J\xc2\x9b/' shop.c && objcopy --redefine-sym rest=$'re\x1bst' prog",
    );
    for command in ["lines charge", "list 're*'", "explain 're*'"] {
        for format in ["tree", "json"] {
            let text =
                program.scratch.sh(&format!("callscope {command} -x prog --format {format}"));
            assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
        }
    }
}
