//! Checks the tables that are read from a file against binutils and the compiler's own labels.

use std::collections::{BTreeMap, BTreeSet};

use callscope_elf::{Elf, ImportKind};
use callscope_model::FileAddress;
use callscope_testkit::Scratch;

fn open(scratch: &Scratch, name: &str) -> Elf {
    Elf::open(&scratch.join(name)).unwrap()
}

/// Each name that `nm` lists, with its address.
fn nm(scratch: &Scratch, arguments: &str) -> BTreeMap<String, FileAddress> {
    let entry = |line: &str| {
        let [address, _, name] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { return None };
        Some((name.to_owned(), FileAddress(u64::from_str_radix(address, 16).ok()?)))
    };
    scratch.sh(&format!("nm --defined-only {arguments}")).lines().filter_map(entry).collect()
}

fn name_at(elf: &Elf, address: FileAddress) -> Option<&str> {
    Some(&elf.symbols()[elf.function_at(address)?.symbol?].name)
}

#[test]
fn a_stripped_program_keeps_its_functions_its_cold_parts_and_main() {
    let scratch = Scratch::with_fixtures("debug_info");
    for flags in ["", "-no-pie", "-static", "-Wl,-z,pack-relative-relocs"] {
        scratch.sh(&format!("gcc -O2 {flags} shapes.c -o whole && strip whole -o stripped"));
        let names = nm(&scratch, "whole");
        let whole = open(&scratch, "whole");
        let stripped = open(&scratch, "stripped");
        for elf in [&whole, &stripped] {
            let cold = elf.function_at(names["area.cold"]).unwrap();
            assert_eq!(
                elf.functions()[cold.cold_of.unwrap()].range.start,
                names["area"],
                "{flags}"
            );
            assert_eq!(name_at(elf, names["main"]), Some("main"), "{flags}");
            assert!(elf.functions().is_sorted_by(|a, b| a.range.end <= b.range.start));
        }
        let range = |elf: &Elf| elf.function_at(names["area"]).unwrap().range.clone();
        assert_eq!(range(&stripped), range(&whole));
        assert_eq!(name_at(&stripped, names["area"]), None);
        if whole.is_position_independent() {
            assert!(stripped.pointers().contains(&(names["measure"], names["area"])), "{flags}");
        }
    }
}

#[test]
fn a_warm_part_belongs_to_its_function() {
    let scratch = Scratch::with_fixtures("debug_info");
    scratch.sh("gcc -O2 shapes.c -o cold && objcopy --redefine-sym area.cold=area.warm cold warm");
    let names = nm(&scratch, "warm");
    let elf = open(&scratch, "warm");
    let parent = elf.function_at(names["area.warm"]).unwrap().cold_of.unwrap();
    assert_eq!(elf.functions()[parent].range.start, names["area"]);
}

#[test]
fn imports_match_readelf_even_without_a_section_table() {
    let scratch = Scratch::with_fixtures("debug_info");
    scratch.sh("gcc -O2 shapes.c -Wl,-rpath,'$ORIGIN/lib:/opt' -o shapes");
    let expected =
        scratch.sh("readelf -rW shapes | awk '/JUMP_SLOT/ { sub(/@.*/, \"\"); print $1, $5 }'");
    let mut bytes = std::fs::read(scratch.join("shapes")).unwrap();
    bytes[0x28..0x30].fill(0); // e_shoff
    let bare = Elf::from_bytes(bytes, "bare").unwrap();
    assert!(bare.sections().is_empty());
    for elf in [open(&scratch, "shapes"), bare] {
        let slots = elf.imports().iter().filter(|import| import.kind == ImportKind::JumpSlot);
        let listed: String = slots.map(|it| format!("{:016x} {}\n", it.slot, it.name)).collect();
        assert_eq!(listed, expected);
        assert_eq!(elf.needed().collect::<Vec<_>>(), ["libc.so.6"]);
        assert_eq!(elf.runpath().collect::<Vec<_>>(), ["$ORIGIN/lib", "/opt"]);
        assert_eq!(elf.symbols_named("main").count(), 1);
    }
}

#[test]
fn aliases_go_by_the_name_that_programs_use() {
    let libc = Elf::open("/lib/x86_64-linux-gnu/libc.so.6".as_ref()).unwrap();
    for name in ["malloc", "free", "puts", "write"] {
        let address = libc.symbols_named(name).next().unwrap().address;
        assert_eq!(name_at(&libc, address), Some(name));
    }
    assert_eq!(libc.symbols_named("memcpy").filter(|s| s.exported && s.default_version).count(), 1);
    assert!(!libc.is_program() && !libc.irelative().is_empty());
}

#[test]
fn landing_pads_are_the_labels_in_the_compilers_tables() {
    let scratch = Scratch::with_fixtures("debug_info");
    scratch.sh("g++ -O2 -S classes.cpp && g++ -Wa,-L classes.s -o classes");
    let labels = nm(&scratch, "classes");
    // A call site's landing pad is written as the distance from its function's start.
    let pads = scratch.sh(r"sed -n 's/^\t\.uleb128 \(\.L[0-9]*\)-\.L.*/\1/p' classes.s");
    let expected: BTreeSet<FileAddress> = pads.lines().map(|label| labels[label]).collect();
    assert!(expected.len() >= 2);
    assert_eq!(open(&scratch, "classes").landing_pads(), Vec::from_iter(expected));
}

#[test]
fn a_stripped_go_program_is_named_by_its_own_table() {
    let scratch = Scratch::with_fixtures("debug_info");
    for options in ["hello.go", "hello.go with_c.go", "-buildmode=pie hello.go with_c.go"] {
        scratch.sh(&format!("go build -o whole {options} && strip whole -o stripped"));
        let names = nm(&scratch, "whole");
        let stripped = open(&scratch, "stripped");
        for name in ["main.main", "main.divide", "runtime.mallocgc"] {
            assert_eq!(name_at(&stripped, names[name]), Some(name), "{options}");
        }
        let question = "python print(gdb.lookup_type('runtime.g')['goid'].bitpos // 8)";
        let in_gdb = scratch.sh(&format!("gdb -nx -batch -ex \"{question}\" whole"));
        let offset = in_gdb.lines().last().unwrap().parse().unwrap();
        assert_eq!(stripped.goroutine_id_offset(), Some(offset), "{options}");
    }
}

#[test]
fn a_go_table_that_does_not_fit_the_code_is_not_used() {
    let scratch = Scratch::with_fixtures("debug_info");
    scratch.sh("go build -ldflags='-s -w' -o stripped hello.go");
    let stripped = open(&scratch, "stripped");
    assert!(stripped.go_table().is_some());
    let text = stripped.section(".text").unwrap();
    let start = stripped.file_offset(text.address).unwrap() as usize;
    let mut bytes = std::fs::read(scratch.join("stripped")).unwrap();
    bytes[start..start + text.data.len()].rotate_right(256);
    scratch.write("shifted", bytes);
    let shifted = open(&scratch, "shifted");
    assert!(shifted.go_table().is_none() && shifted.symbols_named("main.main").next().is_none());
}

#[test]
fn a_file_that_is_shortened_keeps_its_names_and_reads_as_zeros() {
    let scratch = Scratch::with_fixtures("debug_info");
    scratch.sh("gcc -g shapes.c -o shapes");
    let read_early = open(&scratch, "shapes");
    let read_late = open(&scratch, "shapes");
    let main = read_early.symbols_named("main").next().unwrap();
    assert!(!read_early.has_changed());
    scratch.write("shapes", "");
    assert!(read_early.has_changed());
    assert_eq!(main.name, "main");
    assert_eq!(read_early.bytes_at(main.address, 4), Some(&[0; 4][..]));
    assert!(read_late.symbols().is_empty());
}

#[test]
fn each_version_of_a_symbol_is_where_nm_says() {
    let scratch = Scratch::empty();
    scratch.sh("cp \"$(gcc -print-file-name=libc.so.6)\" libc");
    let listed = nm(&scratch, "-D libc");
    let libc = open(&scratch, "libc");
    for (version, spelling) in
        [("GLIBC_2.3", "realpath@@GLIBC_2.3"), ("GLIBC_2.2.5", "realpath@GLIBC_2.2.5")]
    {
        assert_eq!(libc.address_of_version("realpath", version), Some(listed[spelling]));
    }
    assert_eq!(libc.address_of_version("realpath", "GLIBC_2.4"), None);
}

#[test]
fn a_compressed_module_is_read_and_placed() {
    let scratch = Scratch::with_fixtures("debug_info");
    scratch.sh("gcc -O2 -c shapes.c -o plain.o && ld -r --build-id=0x12345678 plain.o -o m.ko");
    scratch.sh("xz -k --check=crc32 m.ko && gzip -k m.ko && zstd -q m.ko");
    let offsets = nm(&scratch, "m.ko");
    for name in ["m.ko", "m.ko.xz", "m.ko.gz", "m.ko.zst"] {
        let base = 0xffff_ffff_c000_0000;
        let module =
            open(&scratch, name).with_section_addresses(|s| (s == ".text").then_some(base));
        assert_eq!(module.build_id(), Some(&[0x12, 0x34, 0x56, 0x78][..]));
        assert_eq!(name_at(&module, offsets["area"] + base), Some("area"));
        assert!(module.symbols_named("main").all(|main| main.address.0 < base));
    }
}

#[test]
fn an_unusable_file_is_refused_with_its_name_and_the_cause() {
    let scratch = Scratch::with_fixtures("debug_info");
    scratch.sh("gcc shapes.c -o whole && head -c 3000 whole > cut && head -c 20 whole > stub
        : > empty && mkfifo fifo && as --32 /dev/null -o narrow
        cp whole riscv && printf '\\363' | dd of=riscv bs=1 seek=18 conv=notrunc
        head -c 100000000 /dev/zero | zstd -q -o bomb");
    for (name, cause) in [
        ("absent", "no such file"),
        ("shapes.c", "not an ELF file"),
        ("empty", "not an ELF file"),
        ("fifo", "not a regular file"),
        ("cut", "truncated"),
        ("stub", "truncated"),
        ("narrow", "32-bit"),
        ("riscv", "another processor"),
        ("bomb", "implausibly large"),
    ] {
        let message = Elf::open(&scratch.join(name)).unwrap_err().to_string();
        assert!(message.contains(name) && message.contains(cause), "{message}");
    }
}
