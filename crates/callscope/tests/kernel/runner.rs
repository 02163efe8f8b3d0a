//! The guests are what the other tests take them for.

use callscope_testkit::{Guest, Scratch, on_every_kernel};

on_every_kernel! {
    fn a_script_runs_in_the_kernel_asked_for(guest) {
        let scratch = Scratch::empty();
        scratch.write("note", "from the host\n");
        let run = guest.shell(&scratch, "uname -r; cat note >&2; exit 3");
        let oldest = match guest {
            Guest::Linux6_1 | Guest::Newest => (6, 1),
            Guest::Linux6_16 => (6, 16),
            _ => (6, 12),
        };
        let (major, minor) = guest.version();
        assert!(run.stdout.starts_with(&format!("{major}.{minor}.")) && (major, minor) >= oldest, "{run:?}");
        assert_eq!((run.status, run.stderr.as_str()), (3, "from the host\n"));
    }
}
