//! The guests are what the other tests take them for.

use callscope_testkit::{Guest, Scratch, on_both_kernels};

on_both_kernels! {
    fn a_script_runs_in_the_kernel_asked_for(guest) {
        let scratch = Scratch::empty();
        scratch.write("note", "from the host\n");
        let run = guest.shell(&scratch, "uname -r; cat note >&2; exit 3");
        let series = if guest == Guest::Linux6_1 { "6.1." } else { "6.12." };
        assert!(run.stdout.starts_with(series), "{run:?}");
        assert_eq!((run.status, run.stderr.as_str()), (3, "from the host\n"));
    }
}
