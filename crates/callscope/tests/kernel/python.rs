//! Python functions above the kernel's, and markers on the uprobe engine.

use callscope_testkit::{Scratch, on_current_kernels, on_every_kernel};

use crate::{only, path_to};

on_current_kernels! {
    fn one_tree_goes_from_python_through_c_into_the_kernel(guest) {
        let trace = guest.trace(
            &Scratch::with_fixtures("python"),
            "mkdir /mnt/ext4/python && cp mixed.py /mnt/ext4/python && cd /mnt/ext4/python
            trace -t python:save sqlite3_step syscall:pwrite64 kernel:ext4_file_write_iter \
                -- /usr/bin/python3.11 -S mixed.py",
        );
        let path = path_to(&trace, "ext4_file_write_iter");
        assert_eq!(path, ["save", "sqlite3_step", "pwrite64", "ext4_file_write_iter"]);
        let outermost = trace.events.iter().filter(|event| event["depth"] == 0);
        assert_eq!(outermost.count(), 2, "nothing is shown outside the trigger");
    }
}

on_every_kernel! {
    fn a_uprobe_raises_a_markers_semaphore(guest) {
        let scratch = Scratch::with_fixtures("markers");
        scratch.sh("gcc -s -O2 store.c -o store");
        let trace = guest.trace(
            &scratch,
            "echo tea 3 | trace --engine uprobe 'usdt:sold name=$arg1:string' -- ./store
            echo cake 4 | ./store",
        );
        assert_eq!(trace.run.stdout, "semaphore 1\nsemaphore 0\n");
        let hit = &only(&trace, "hit", "store:sold")["args"];
        assert!(hit["name"] == "tea" && hit["arg2"] == 3, "{hit}");
    }
}
