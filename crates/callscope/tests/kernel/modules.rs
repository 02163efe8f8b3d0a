//! A module from its init to its exit.

use callscope_testkit::{Guest, Scratch, Trace, on_current_kernels};
use serde_json::{Value, json};

use crate::{AWAIT, only};

/// A folder with `demo.ko`, and with a later build of it in `rebuilt.ko`.
fn with_demo(guest: Guest) -> Scratch {
    let scratch = Scratch::with_fixtures("kernel");
    let make = format!("make -s -C '{}' M=$PWD/build modules", guest.headers().display());
    scratch.sh(&format!(
        "mkdir build && cp demo.c build && echo 'obj-m := demo.o' > build/Makefile
        {make} && mv build/demo.ko . &&
        {make} KCFLAGS=-DREBUILT && mv build/demo.ko rebuilt.ko && rm -r build"
    ));
    scratch
}

fn values<'a>(trace: &'a Trace, function: &str) -> Vec<&'a Value> {
    trace.of("return", function).iter().map(|end| &end["value"]).collect()
}

/// The file is rebuilt while the first build is still loaded, as it is in real life.
fn check_the_edit_insmod_rmmod_loop(guest: Guest) {
    let scratch = with_demo(guest);
    scratch.write(
        "work",
        format!(
            "{AWAIT}
            insmod demo.ko fail=1
            insmod demo.ko && echo a > /proc/demo
            cp rebuilt.ko demo.ko; await grep -q rebuilt log
            rmmod demo && insmod demo.ko && rmmod demo"
        ),
    );
    let trace = guest.trace(
        &scratch,
        "taskset -c 1 callscope trace --format json -o \"$events\" 'kernel:./demo.ko!*' \
            'kernel:demo_setup demo_setups demo_last_size' -- bash work 2> log
        echo status $?; cat log >&2",
    );
    assert_eq!(trace.run.stdout, "status 0\n", "{}", trace.run.stderr);
    let setup = |name: &str, size: u32, earlier: u32, last: u32| json!({"name": name, "size": size, "demo_setups": earlier, "demo_last_size": last});
    let expected = [
        setup("init", 200, 0, 0),
        setup("init", 7, 0, 0),
        setup("write", 2, 1, 7),
        setup("exit", 9, 2, 2),
        setup("init", 7, 0, 0),
        setup("exit", 9, 1, 7),
    ];
    let calls = trace.of("call", "demo_setup");
    assert_eq!(Vec::from_iter(calls.iter().map(|call| call["args"].clone())), expected);
    assert_eq!(values(&trace, "demo_init"), [-22, 0, 0]);
    assert_eq!(trace.outline()[..4], [">demo_init", " >demo_setup", " <demo_setup", "<demo_init"]);
    let skipped = trace.summary()["skipped"].as_array().unwrap();
    assert!(skipped.iter().all(|it| it["function"] == "demo_exit"), "{skipped:?}");
}

#[test]
fn a_module_is_traced_as_it_fails_loads_unloads_and_is_rebuilt() {
    check_the_edit_insmod_rmmod_loop(Guest::Linux6_12);
}

#[test]
#[ignore = "long"]
fn the_same_on_the_oldest_kernel() {
    check_the_edit_insmod_rmmod_loop(Guest::Linux6_1);
}

#[test]
fn a_loaded_module_is_found_by_its_name_and_another_build_is_admitted() {
    let guest = Guest::Linux6_12;
    let trace = guest.trace(
        &with_demo(guest),
        "insmod demo.ko; trace 'kernel:demo_setup demo_setups' -- \
            sh -c 'rmmod demo && insmod rebuilt.ko && rmmod demo'",
    );
    let expected = json!({"size": 9, "name": "exit", "demo_setups": 1});
    assert_eq!(only(&trace, "call", "demo_setup")["args"], expected);
    assert_eq!(trace.summary()["skipped"][0]["reason"], "calls-may-be-missed");
}

on_current_kernels! {
    /// One is mounted, and the other is known only by the name of a function.
    fn installed_modules_that_are_loaded_can_be_unloaded_and_loaded_again(guest) {
        let trace = guest.trace(
            &Scratch::empty(),
            "modprobe -a binfmt_misc dummy; mkdir formats; mount -t binfmt_misc none formats
            trace 'kernel:binfmt_misc!bm_fill_super' kernel:dummy_setup -- sh -ec '
                umount formats; rmmod binfmt_misc dummy; modprobe binfmt_misc
                mount -t binfmt_misc none formats; umount formats; modprobe dummy numdummies=1'
            echo status $?; rmmod binfmt_misc dummy",
        );
        assert_eq!(trace.run.stdout, "status 0\n", "{}", trace.run.stderr);
        assert_eq!(trace.outline(), [">bm_fill_super", "<bm_fill_super", ">dummy_setup", "<dummy_setup"]);
    }

    /// The second module finds no such processor, and fails.
    fn installed_modules_are_traced_from_their_init(guest) {
        let trace = guest.trace(
            &Scratch::empty(),
            "rmmod dummy; trace kernel:dummy_init_module 'kernel:dummy!dummy_setup' 'kernel:padlock_aes!*_init' -- \
                sh -c 'for n in 1 2; do modprobe dummy numdummies=1 && rmmod dummy; done; modprobe padlock_aes'",
        );
        let load = [">dummy_init_module", " >dummy_setup", " <dummy_setup", "<dummy_init_module"];
        let failure = [">padlock_init", "<padlock_init"];
        assert_eq!(trace.outline(), [&load[..], &load, &failure].concat(), "{}", trace.run.stderr);
        assert_eq!(trace.summary()["skipped"], json!([]));
    }
}
