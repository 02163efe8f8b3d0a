//! The probes file, as people save it.

use std::path::Path;

use callscope_probe::sets;

const SAMPLE: &str = include_str!("../../../tests/fixtures/probes/sets.toml");

/// Each set as `name: probe | probe`, or the error without its path.
fn load(contents: impl AsRef<[u8]>) -> Result<Vec<String>, String> {
    let file = tempfile::NamedTempFile::new().expect("a temporary file");
    std::fs::write(&file, contents).expect("write");
    let sets = sets::load(file.path());
    let sets = sets
        .map_err(|error| error.to_string().replace(&format!("{}: ", file.path().display()), ""))?;
    let describe = |(name, specs): (String, Vec<_>)| {
        format!("{name}: {}", Vec::from_iter(specs.iter().map(ToString::to_string)).join(" | "))
    };
    Ok(sets.into_iter().map(describe).collect())
}

#[test]
fn every_way_of_saving_the_sample_reads_the_same() {
    let expected = [r#"money: charge item->label.text | greet if name == "ada""#, "idle: rest"];
    let windows = format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n"));
    let utf16 =
        |text: &str, bytes: fn(u16) -> [u8; 2]| Vec::from_iter(text.encode_utf16().flat_map(bytes));
    for contents in [
        SAMPLE.into(),
        SAMPLE.trim_end().into(),
        SAMPLE.replace("    ", "\t").replace(" = ", "\t=\t").into(),
        SAMPLE.replace('\n', "\r").into(),
        windows.clone().into(),
        utf16(&windows, u16::to_le_bytes),
        utf16(&windows, u16::to_be_bytes),
        utf16(SAMPLE, u16::to_le_bytes),
        [b"# caf\xe9\n", SAMPLE.as_bytes()].concat(),
    ] {
        assert_eq!(load(contents), Ok(expected.map(String::from).into()));
    }
}

#[test]
fn an_error_names_its_line() {
    for (contents, expected) in [
        (
            &b"[sets.a]\r\nprobes = [\r\n  \"f\",\r\n  \"g x->\",\r\n]"[..],
            "line 4: in this probe, column 6",
        ),
        (b"[sets.a]\nprobes = [\"f\"\n", "line 2: "),
        (b"[sets.a]\nprobes = []\n[sets.a]\n", "line 3: duplicate"),
        (b"\n[set.a]\nprobes = []", "line 2: unknown key \"set\""),
        (b"[sets.a]\n\nprobe = [\"f\"]", "line 3: unknown key \"probe\""),
        (b"[sets.a]\nprobes = \"f\"", "line 2: a set is"),
        (b"[sets.a]\nprobes = [1]", "line 2: a probe must be a string"),
        (b"[sets.a]\n[sets.b]\nprobes = []", "line 1: set `a` has no probes"),
        (b"[sets.\"a,b\"]\nprobes = []", "line 1: a set's name"),
        (b"[sets.a]\nprobes = [\"caf\xe9\"]", "line 2: this probe is not valid text"),
        (b"# nothing\n", "there is no set"),
    ] {
        let error = load(contents).expect_err(expected);
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn input_past_the_limits_is_refused() {
    for nested in ["[".repeat(500_000), "{a=".repeat(300_000)] {
        let error = load(format!("[sets.a]\nprobes = {nested}")).expect_err("too deep");
        assert!(error.starts_with("line 2: ") && error.contains("80"), "{error}");
    }
    let error = load(format!("\n\n[sets{}]", ".a".repeat(400_000))).expect_err("too deep");
    assert_eq!(error, "line 3: a probes file may nest at most 80 deep");
    let endless = sets::load(Path::new("/dev/zero")).expect_err("too large").to_string();
    assert_eq!(endless, "/dev/zero: a probes file may be at most 1 MiB");
    let missing = sets::load(Path::new("/absent.toml")).expect_err("missing").to_string();
    assert_eq!(missing, "/absent.toml: No such file or directory");
}
