//! Finds clang and the headers that libbpf needs, or names the packages to install.

use std::env;
use std::process::{Command, ExitCode, Stdio};

/// Each header, with its package on Debian and on Fedora.
const HEADERS: [(&str, &str, &str); 2] =
    [("libelf.h", "libelf-dev", "elfutils-libelf-devel"), ("zlib.h", "zlib1g-dev", "zlib-devel")];

fn runs(command: &mut Command) -> bool {
    command.stdout(Stdio::null()).stderr(Stdio::null()).status().is_ok_and(|end| end.success())
}

/// `$CLANG`, or else the plain name, or else the newest of Debian's versioned names.
fn find_clang() -> Option<String> {
    let versioned = (13..=30).rev().map(|version| format!("clang-{version}"));
    let mut names = env::var("CLANG").into_iter().chain(["clang".to_owned()]).chain(versioned);
    names.find(|name| runs(Command::new(name).arg("--version")))
}

fn main() -> ExitCode {
    println!("cargo::rerun-if-env-changed=CLANG");
    println!("cargo::rerun-if-env-changed=CPATH");
    let clang = find_clang();
    let compiler = clang.as_deref().unwrap_or("cc");
    let mut missing = Vec::from_iter(clang.is_none().then(|| "`clang`".to_owned()));
    for (header, debian, fedora) in HEADERS {
        if !runs(Command::new(compiler).args(["-E", "-xc", "-include", header, "/dev/null"])) {
            missing.push(format!("`{debian}` (`{fedora}` on Fedora)"));
        }
    }
    if !missing.is_empty() {
        println!("cargo::error=the BPF engine needs these packages: {}", missing.join(", "));
        println!(
            "cargo::error=or build with --no-default-features, which leaves out kernel probes"
        );
        return ExitCode::FAILURE;
    }
    println!("cargo::rustc-env=CALLSCOPE_CLANG={compiler}");
    ExitCode::SUCCESS
}
