//! Checks that debug info is found wherever builds and distributions put it, and never misapplied.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use callscope_testkit::{Background, Scratch, Trace, wait_until};
use serde_json::{Value, json};

const BUILD: &str = "gcc -g -O2 shapes.c -o shapes";
const SPLIT: &str = "objcopy --only-keep-debug shapes shapes.debug && strip shapes";
const LINK: &str = "objcopy --add-gnu-debuglink=shapes.debug shapes";
const OTHER_BUILD: &str = "-g -O1 -DLABEL='\"other\"' shapes.c -o other";

fn scratch_with(steps: &[&str]) -> Scratch {
    let scratch = Scratch::with_fixtures("debug_info");
    scratch.sh(&steps.join(" && "));
    scratch
}

/// Traces `./shapes` with some variables set and some options.
fn trace(scratch: &Scratch, environment: &str, options: &str) -> Trace {
    let command =
        format!("{environment} callscope trace {options} --format json -o events -- ./shapes");
    let run = scratch.shell(&command);
    assert_eq!((run.status, &*run.stdout), (0, "24\n"), "{}", run.stderr);
    Trace::new(&scratch.read("events"), run)
}

#[track_caller]
fn assert_has_values(trace: &Trace) {
    let calls: Vec<&Value> = trace.of("call", "area").iter().map(|call| &call["args"]).collect();
    let expected = json!({"box": {"width": 3, "height": 4}, "label": "first"});
    assert_eq!(calls, [&expected], "{}", trace.run.stderr);
}

#[track_caller]
fn assert_has_no_values(trace: &Trace) {
    assert_eq!(trace.of("call", "main").len(), 1);
    assert!(trace.events.iter().all(|event| event["args"]["label"].is_null()));
}

#[test]
fn debug_info_is_found_in_every_usual_place_and_form() {
    let by_build_id = r#"id=$(readelf -n shapes | awk '/Build ID/ { print $3 }') &&
        install -D shapes.debug "store/.build-id/${id:0:2}/${id:2}.debug" && rm shapes.debug"#;
    let dwz =
        format!("gcc {OTHER_BUILD} && dwz -m common.debug -M \"$PWD/common.debug\" shapes other");
    let dwp = "gcc -gdwarf-4 -gsplit-dwarf -O2 shapes.c -o shapes && dwp -e shapes && rm *.dwo";
    let layouts: [(&[&str], &str); 16] = [
        (&[BUILD, SPLIT, LINK], ""),
        (&[BUILD, SPLIT, LINK, "mkdir .debug && mv shapes.debug .debug"], ""),
        (
            &[BUILD, SPLIT, LINK, "mkdir -p \"store/$PWD\" && mv shapes.debug \"store/$PWD\""],
            "--debug-dir store",
        ),
        (&[BUILD, SPLIT, "mkdir store && mv shapes.debug store"], "--debug-dir store"),
        (&[BUILD, SPLIT, by_build_id], "--debug-dir store"),
        (&["gcc -g -O2 -Wl,--build-id=none shapes.c -o shapes", SPLIT, LINK], ""),
        (&[BUILD, "objcopy --compress-debug-sections=zlib shapes"], ""),
        (&[BUILD, "objcopy --compress-debug-sections=zlib-gnu shapes"], ""),
        (&[BUILD, "objcopy --compress-debug-sections=zstd shapes"], ""),
        (&[BUILD, &dwz], ""),
        (&[BUILD, &dwz, SPLIT, LINK, "mkdir store && mv common.debug store"], "--debug-dir store"),
        (&[BUILD, &format!("gcc {OTHER_BUILD} && dwz -5 -m common.debug shapes other")], ""),
        (&["gcc -gdwarf-4 -gsplit-dwarf -O2 shapes.c -o shapes"], ""),
        (
            &["gcc -g -gsplit-dwarf -O2 shapes.c -o shapes && mkdir store && mv *.dwo store"],
            "--debug-dir store",
        ),
        (&["clang-19 -g -gsplit-dwarf -O2 -c shapes.c && clang-19 shapes.o -o shapes"], ""),
        (&[dwp], ""),
    ];
    for (steps, options) in layouts {
        println!("{steps:?}");
        let trace = trace(&scratch_with(steps), "", &format!("area 'shapes.c:25 label' {options}"));
        assert_has_values(&trace);
        let hits = trace.of("hit", "area");
        assert_eq!(hits.iter().map(|hit| &hit["args"]["label"]).collect::<Vec<_>>(), ["first"; 4]);
    }
}

#[test]
fn debug_info_of_another_build_is_never_used() {
    for flags in ["", "-Wl,--build-id=none"] {
        let build = format!("{BUILD} {flags} && gcc {OTHER_BUILD} {flags}");
        let scratch =
            scratch_with(&[&build, SPLIT, LINK, "objcopy --only-keep-debug other shapes.debug"]);
        assert_has_no_values(&trace(&scratch, "", ""));
        let explained = scratch.callscope(&["explain", "shapes.c:25", "-x", "shapes"]);
        assert!(explained.stdout.contains("another build"), "{explained:?}");
    }

    let build = "gcc -g -gsplit-dwarf -O2 -c shapes.c";
    let rebuild = format!("sed -i s/height/depth/ shapes.c && {build}");
    let trace = trace(&scratch_with(&[build, "gcc shapes.o -o shapes", &rebuild]), "", "");
    assert_has_no_values(&trace);
    assert!(trace.summary().to_string().contains("shapes.dwo"), "{}", trace.summary());
}

#[test]
fn mini_debug_info_names_the_functions_of_a_stripped_program() {
    let embed = "strip -g shapes.debug && xz shapes.debug &&
        objcopy --add-section .gnu_debugdata=shapes.debug.xz shapes && rm shapes.debug.xz";
    let trace = trace(&scratch_with(&[BUILD, SPLIT, embed]), "", "area");
    assert_eq!(trace.outline(), [">area", "<area"]);
}

#[test]
fn the_distributions_debug_package_gives_libc_its_parameters() {
    let trace = Scratch::empty().trace(&["libc.so*!_int_malloc", "libc.so*!malloc", "--", "ls"]);
    let sizes = |function, name: &str| {
        let calls = trace.of("call", function);
        calls.iter().map(|call| call["args"][name].as_u64().unwrap()).collect::<Vec<_>>()
    };
    let requested = sizes("malloc", "size");
    assert!(
        sizes("_int_malloc", "bytes").iter().filter(|size| requested.contains(size)).count() > 5
    );
}

/// The variables that point callscope at a server on loopback, with a cache of its own.
fn server_at(port: u16) -> String {
    format!("no_proxy='*' DEBUGINFOD_URLS=http://127.0.0.1:{port} DEBUGINFOD_CACHE_PATH=$PWD/cache")
}

fn http_get(port: u16, path: &str) -> Option<String> {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).ok()?;
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").ok()?;
    let mut response = Vec::new();
    stream.read_to_end(&mut response).ok()?;
    Some(String::from_utf8_lossy(&response).into_owned())
}

#[test]
fn debuginfod_supplies_a_debug_file_which_is_then_cached() {
    let scratch = scratch_with(&[BUILD, SPLIT, "mkdir served && mv shapes.debug served"]);
    let id = scratch.sh("readelf -n shapes | awk '/Build ID/ { printf \"%s\", $3 }'");
    // This debuginfod has no option for its address, so a library confines it to loopback.
    scratch.sh("gcc -shared -fPIC loopback.c -o loopback.so");
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut command = scratch.command("debuginfod");
    command
        .env("LD_PRELOAD", scratch.join("loopback.so"))
        .env("DEBUGINFOD_CACHE_PATH", scratch.join("own"));
    let mut server =
        Background::start(command.args(["-d", "index", "-p", &port.to_string(), "-F", "served"]));
    wait_until("debuginfod to index the file", || {
        assert!(!server.has_ended(), "{}", server.stderr());
        http_get(port, &format!("/buildid/{id}/debuginfo"))
            .is_some_and(|reply| reply.contains("200 OK"))
    });

    assert_has_no_values(&trace(&scratch, "", ""));
    let patient = format!("{} DEBUGINFOD_TIMEOUT=200", server_at(port));
    let quiet = trace(&scratch, &patient, "");
    assert_has_values(&quiet);
    assert!(!quiet.run.stderr.contains("Downloading"));
    assert_eq!(scratch.sh("ls cache").trim(), id, "only the program's debug file is asked for");

    let at_terminal = format!(
        "rm -r cache && TERM=xterm {patient} script -qec 'stty cols 100; callscope list area -x shapes' /dev/null"
    );
    assert!(scratch.sh(&at_terminal).contains("Downloading debug info for shapes"));

    drop(server);
    assert_has_values(&trace(&scratch, &server_at(port), ""));
}

#[test]
fn a_silent_or_wrong_server_costs_only_the_values() {
    let scratch = scratch_with(&[BUILD, SPLIT, "rm shapes.debug", &format!("gcc {OTHER_BUILD}")]);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let silent =
        format!("{} DEBUGINFOD_TIMEOUT=1", server_at(listener.local_addr().unwrap().port()));
    let timed_out = trace(&scratch, &silent, "");
    assert_has_no_values(&timed_out);
    assert_eq!(timed_out.run.stderr.matches("timeout").count(), 1, "{}", timed_out.run.stderr);

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let wrong =
        format!("{} DEBUGINFOD_TIMEOUT=200", server_at(listener.local_addr().unwrap().port()));
    let other = std::fs::read(scratch.join("other")).unwrap();
    let server = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", other.len()).unwrap();
        stream.write_all(&other).unwrap();
        std::io::copy(&mut stream, &mut std::io::sink())
    });
    let refused = trace(&scratch, &wrong, "");
    assert_has_no_values(&refused);
    assert!(refused.run.stderr.contains("another build"), "{}", refused.run.stderr);
    assert_eq!(scratch.sh("find cache -type f"), "");
    assert!(server.join().is_ok());
}

#[test]
fn a_variable_in_a_frame_that_is_being_given_up_is_right_or_unavailable() {
    let scratch = Scratch::with_fixtures("debug_info");
    for compiler in ["gcc", "clang-19"] {
        for options in ["-O0", "-O2", "-O2 -fno-omit-frame-pointer"] {
            scratch.sh(&format!("{compiler} -g {options} epilogue.c -o epilogue"));
            let code = scratch.sh("gdb -nx -batch -ex 'disassemble work' epilogue");
            let after_call = code.lines().skip_while(|line| !line.contains("<fill>")).skip(1);
            let offsets = after_call.filter_map(|line| line.split_once("<+")?.1.split_once('>'));
            let shown: Vec<Value> = offsets
                .map(|(offset, _)| {
                    let probe = format!("work+{offset} first=deep[0]");
                    let trace = scratch.trace(&[&probe, "--", "./epilogue"]);
                    trace.of("hit", "work")[0]["args"]["first"].clone()
                })
                .collect();
            let right = shown.iter().take_while(|value| **value == 1000).count();
            let is_withheld = |value: &Value| value.get("unavailable").is_some();
            assert!(
                right >= 6 && shown[right..].iter().all(is_withheld),
                "{compiler} {options}: {shown:?}"
            );
        }
    }
}
