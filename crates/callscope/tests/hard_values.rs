//! Values that a plain reading of the debug info gets wrong. Each expected value is the source's.

use std::sync::Arc;

use callscope_elf::Elf;
use callscope_model::Read;
use callscope_probe::Inspection;
use callscope_testkit::{Scratch, Trace, current_go};
use serde_json::{Value, json};

const C_BUILDS: [&str; 4] = ["gcc -O0", "gcc -O2", "clang-19 -O0", "clang-19 -O2"];

fn built(build: &str) -> Scratch {
    println!("{build}");
    let scratch = Scratch::with_fixtures("values");
    scratch.sh(build);
    scratch
}

/// Traces `./prog`, which must succeed.
fn trace(scratch: &Scratch, probes: &[&str]) -> Trace {
    let trace = scratch.trace(&[probes, &["--", "./prog"]].concat());
    assert_eq!(trace.run.status, 0, "{}", trace.run.stderr);
    trace
}

/// One field of every event of a kind, for the functions whose names start so.
fn all(trace: &Trace, kind: &str, function: &str, field: &str) -> Vec<Value> {
    let is_wanted = |event: &&Value| {
        let name = event["function"].as_str().unwrap_or_default();
        let rest = name.strip_prefix(function);
        event["event"] == kind && rest.is_some_and(|it| it.is_empty() || it.starts_with(['<', '[']))
    };
    trace.events.iter().filter(is_wanted).map(|event| event[field].clone()).collect()
}

/// The arguments of the first call.
#[track_caller]
fn arguments(trace: &Trace, function: &str) -> Value {
    let calls = all(trace, "call", function, "args");
    calls.into_iter().next().unwrap_or_else(|| panic!("{function} in {:?}", trace.outline()))
}

#[track_caller]
fn result(trace: &Trace, function: &str) -> Value {
    all(trace, "return", function, "value").swap_remove(0)
}

#[track_caller]
fn assert_right_or_unavailable(value: &Value, right: Value) {
    assert!(*value == right || value["unavailable"].is_string(), "{value} is not {right}");
}

#[test]
fn unusual_numbers_and_wide_text_in_c() {
    for build in C_BUILDS {
        let scratch = built(&format!("{build} -g numbers.c -o prog"));
        let all_calls = trace(&scratch, &[]);
        let of = |function| arguments(&all_calls, function);
        assert_eq!(of("small_vector"), json!({"v": [1, -2, 3, 4], "n": 2}));
        assert_right_or_unavailable(&of("lone_double")["v"], json!([1.5]));
        assert_right_or_unavailable(&of("lone_double")["d"], json!(2.5));
        assert_eq!(of("complex_int"), json!({"z": {"re": 1, "im": 2}, "n": 3}));
        assert_right_or_unavailable(&of("complex_unsigned")["z"]["re"], json!(4_000_000_000_u32));
        assert_eq!(of("wide"), json!({"w": "wïde", "u": "😀 16"}));
        assert_eq!(of("wide_array"), json!({"label": {"text": "abc"}}));
        if scratch.sh("nm prog").contains("precise") {
            assert_eq!(of("precise")["a"], -3);
            assert_right_or_unavailable(&of("precise")["b"], json!(-5));
            // Clang 19 does not describe their widths.
            let has_widths = scratch.sh("readelf -wi prog").contains("_BitInt(37)");
            for value in [result(&all_calls, "precise"), of("precise_on_stack")["x"].clone()] {
                assert_right_or_unavailable(&value, json!(-8));
                assert_eq!(value.is_number(), has_widths);
            }
            assert_eq!(of("precise_on_stack")["h"], 9);
        } else {
            assert!(build.starts_with("gcc"), "only GCC before 14 lacks _BitInt");
        }

        let asked =
            trace(&scratch, &["wide text=w:string if w == \"other\"", "variable_length:3 row"]);
        assert_eq!(
            all(&asked, "call", "wide", "args"),
            [json!({"w": "other", "u": "", "text": "other"})]
        );
        let rows = all(&asked, "hit", "variable_length", "args");
        assert_right_or_unavailable(&rows[0]["row"], json!([1, 2, 3]));
    }
}

#[test]
fn a_big_endian_struct_is_read_in_its_own_order() {
    let scratch = built("gcc -g -O1 numbers.c -o prog");
    let shown = arguments(&trace(&scratch, &["big_endian h.flags if h.port == 258"]), "big_endian");
    let header = &shown["h"];
    assert_eq!(header["port"], 258);
    assert_eq!(header["deltas"], json!([-2, 3]));
    assert_eq!(header["scale"], 1.5);
    assert_right_or_unavailable(&header["flags"], json!(5));
    assert_right_or_unavailable(&shown["h.flags"], json!(5));
    if header["kind"] != 1 {
        assert_right_or_unavailable(&header["kind"], json!("PONG"));
    }
}

#[test]
fn classes_are_read_as_they_are_passed() {
    for build in ["g++ -O0", "g++ -O2", "clang++-19 -O1 -stdlib=libc++ -fstandalone-debug"] {
        let scratch = built(&format!("{build} -std=c++20 -g passing.cpp -o prog"));
        let all_calls = trace(&scratch, &["--no-libcalls"]);
        let of = |function| arguments(&all_calls, function);
        assert_eq!(of("quiet"), json!({"h": {"v": "hello"}}));
        assert_eq!(of("noisy"), json!({"h": {"v": 7}}));
        for function in ["make_quiet", "make_noisy"] {
            assert_eq!(of(function), json!({"a": 1, "b": 2}));
            assert_eq!(result(&all_calls, function), json!({"v": 1}));
        }
        assert_eq!(of("defaulted"), json!({"d": {"v": 41}}));
        assert_eq!(of("required"), json!({"r": {"v": 42}}));
        assert_eq!(of("lookup"), json!({"key": "key"}));
        assert_eq!(result(&all_calls, "lookup"), 107);
        assert_eq!(of("fixed"), json!({"numbers": [1, -2, 3]}));
        assert_eq!(of("pooled"), json!({"text": "pool"}));
        let wide = json!({"brief": "ab", "lengthy": "more than fits in place", "view": "view"});
        assert_eq!(of("wide"), wide);
        let pack: Vec<Value> = of("add_all").as_object().unwrap().values().cloned().collect();
        assert_eq!(pack, [json!(1), json!(20), json!(300), json!(0.5)]);

        let by_name = trace(&scratch, &["twice", "Box::thrice"]);
        assert_eq!(result(&by_name, "twice"), 8);
        assert_eq!(result(&by_name, "Box<int>::thrice"), 12);
    }
}

#[test]
fn a_coroutine_has_its_arguments_only_when_it_is_called() {
    for build in ["g++ -O0", "clang++-19 -O0", "clang++-19 -O2"] {
        let scratch = built(&format!("{build} -std=c++20 -g coroutine.cpp -o prog"));
        let calls = all(&trace(&scratch, &["count_up"]), "call", "count_up", "args");
        assert_eq!(calls[0], json!({"from": 10, "step": 5}));
        assert!(calls.len() >= 5, "three resumptions and the destruction: {calls:?}");
        assert!(calls[1..].iter().all(|call| call.get("from").is_none()), "{calls:?}");
        if build.ends_with("-O0") {
            let hits =
                all(&trace(&scratch, &["coroutine.cpp:17 i step"]), "hit", "count_up", "args");
            assert_eq!(hits, [10, 15, 20].map(|i| json!({"i": i, "step": 5})));
        }
    }
}

#[test]
fn merged_functions_of_one_name_are_counted() {
    let scratch = Scratch::empty();
    let twice = |ty| format!("__attribute__((noinline)) {ty} twice({ty} n) {{ return 2 * n; }}");
    let main = "int main(int n, char **) { return twice(n) - twice(1u * n); }";
    scratch.write("main.cpp", [&twice("int"), &twice("unsigned"), main].join("\n"));
    scratch.sh("clang++-19 -fuse-ld=lld -g -O2 -ffunction-sections -Wl,--icf=all main.cpp -o prog");
    let trace = scratch.trace(&["twice", "--", "./prog"]);
    let message = trace.summary()["skipped"][0]["message"].as_str().unwrap();
    assert!(message.starts_with("twice is merged with another function of its name,"), "{message}");
}

#[test]
fn merged_functions_keep_their_own_parameters_and_are_reported() {
    for build in ["gcc -fno-ipa-icf -fuse-ld=gold", "clang-19 -fuse-ld=lld"] {
        let scratch =
            built(&format!("{build} -g -O2 -ffunction-sections -Wl,--icf=all twins.c -o prog"));
        let debit = trace(&scratch, &["debit"]);
        assert_eq!(arguments(&debit, "debit"), json!({"balance": -5}));
        assert_eq!(result(&debit, "debit"), -6);
        let older = trace(&scratch, &["older"]);
        assert_eq!(all(&older, "call", "older", "args")[1], json!({"serial": 4_000_000_000_u32}));
        assert_eq!(all(&older, "return", "older", "value")[1], 3_999_999_999_u32);
        for (trace, other) in [(debit, "older"), (older, "debit")] {
            let warning = &trace.summary()["skipped"][0];
            assert_eq!(warning["reason"], "merged");
            assert!(warning["message"].as_str().unwrap().contains(other), "{warning}");
        }
        let alias = trace(&scratch, &["other_name"]);
        assert_eq!(arguments(&alias, "other_name"), json!({"n": 1}));
        assert_eq!(alias.summary()["skipped"], json!([]));
    }
}

#[test]
fn a_result_that_llvm_moved_to_the_caller_is_not_shown() {
    let scratch = built("clang-19 -g -O2 constant_result.c -o prog");
    assert_right_or_unavailable(&result(&trace(&scratch, &["pick"]), "pick"), json!(42));
}

#[test]
fn a_rust_float_that_is_handed_back_untouched_is_shown() {
    let scratch = built("rustc -g keep.rs -o prog");
    assert_eq!(result(&trace(&scratch, &["keep::keep"]), "keep::keep"), 1.5);
}

#[test]
fn lines_fire_once_a_run_under_link_time_optimisation() {
    let trace = trace(&built("gcc -g -O2 -flto statements.c -o prog"), &["work:*"]);
    let lines = all(&trace, "hit", "work", "line");
    let hits = |line: u32| lines.iter().filter(|hit| **hit == line).count();
    assert_eq!([4, 5, 6, 7, 8, 9].map(hits), [5, 5, 2, 15, 10, 5]);
}

#[test]
fn a_library_parameter_that_fits_no_register_is_captured_as_itself() {
    let scratch = Scratch::empty();
    scratch.write("main.c", "#include <math.h>\nint main(void) { return powl(2.5L, 2) < 0; }");
    scratch.sh("gcc -fno-builtin main.c -o prog -lm");
    assert_eq!(arguments(&trace(&scratch, &["powl base=x"]), "powl")["base"], 2.5);
}

#[test]
fn libc_reads_as_its_manual_says_though_it_has_debug_info() {
    let scratch = built("gcc -g system.c -o prog");
    let probes = [
        "write if nbytes == 5 && count == 5",
        "open if pathname ~ \"/dev/*\"",
        "connect if addr != 0",
    ];
    let named = trace(&scratch, &probes);
    let as_library_calls = trace(&scratch, &[]);
    for function in ["write", "open"] {
        assert_eq!(arguments(&named, function), arguments(&as_library_calls, function));
    }
    assert_eq!(arguments(&named, "write")["buf"], "hello");
    let address = json!({"family": "AF_UNIX", "path": "no such socket"});
    assert_eq!(named.of("call", "connect")[0]["decoded"]["addr"], address);
    let words = arguments(&trace(&scratch, &["execve words=argv[:2]"]), "execve");
    assert_eq!(words["words"], json!(["no such program", "word"]));
}

#[test]
fn perfs_spellings_are_accepted_or_refused_with_a_way_out() {
    let scratch = built("gcc -g system.c -o prog");
    let address = scratch.sh("nm prog | awk '/ first_letters/ { printf \"%s\", $1 }'");
    let at_return =
        format!("0x{address}%return sum=$retval all=words:string[2] two=*words:char[2]");
    let traced = trace(&scratch, &[&at_return, r"libc!realpath\@\@GLIBC_2.3"]);
    let expected = json!({"sum": 229, "all": ["no such program", "word"], "two": [110, 111]});
    assert_eq!(all(&traced, "return", "first_letters", "args"), [expected]);
    assert_eq!(arguments(&traced, "realpath")["path"], ".");
    assert!(trace(&scratch, &[r"libc!realpath\@GLIBC_2.2.5"]).of("call", "realpath").is_empty());
    assert!(
        arguments(&trace(&scratch, &["first_letters $arg*"]), "first_letters")["words"].is_string()
    );
    for (probe, advice) in
        [("main $arg7", "$stack1"), ("main @+0x4000", "@SYMBOL"), ("main %cs", "%ax")]
    {
        let run = scratch.callscope(&["trace", probe, "--", "./prog"]);
        assert!(run.status != 0 && run.stderr.contains(advice), "{run:?}");
    }
}

#[test]
fn thread_local_variables_of_libraries_and_errno() {
    for model in ["global-dynamic", "initial-exec"] {
        let scratch = built(&format!(
            "gcc -g -O1 -shared -fPIC -ftls-model={model} -DLIBRARY per_thread.c -o libper.so &&
             gcc -g per_thread.c -o prog -L. -lper -Wl,-rpath,$PWD"
        ));
        let trace =
            trace(&scratch, &["in_library theirs", "try_open error=$errno", "open%return errno"]);
        let expected = [json!({"n": 1, "theirs": 5}), json!({"n": 2, "theirs": 6})];
        assert_eq!(all(&trace, "call", "in_library", "args"), expected);
        assert_eq!(all(&trace, "return", "try_open", "args"), [0, 2].map(|n| json!({"error": n})));
        assert_eq!(all(&trace, "return", "open", "args"), [0, 2].map(|n| json!({"errno": n})));
    }
}

#[test]
fn a_string_that_a_capture_replaces_is_not_read() {
    let scratch = built("gcc -g unknown.c -o prog");
    let program = [Arc::new(Elf::open(&scratch.join("prog")).unwrap())];
    let reads_text = |probe: &str| {
        let inspection = Inspection::new(&probe.parse().unwrap(), &program);
        let reads = &inspection.objects[0].targets[0].capture.plan.reads;
        reads.iter().any(|read| matches!(read, Read::Text { .. }))
    };
    assert!(
        reads_text("text") && reads_text("text again=s s:x64") && reads_text("text s:x64 again=s")
    );
    assert!(!reads_text("text s:x64"));
    assert_eq!(arguments(&trace(&scratch, &["text s:x64"]), "text"), json!({"s": 16}));
}

#[test]
fn a_stack_in_a_stripped_program_has_addresses_of_its_file() {
    let scratch = built("gcc -s library.c -o prog -lm -fno-builtin");
    let trace = scratch.trace(&["qsort $stack", "--", "./prog", "3"]);
    let stack = arguments(&trace, "qsort")["$stack"].clone();
    assert!(
        stack.as_array().unwrap().last().unwrap().as_str().unwrap().starts_with("prog+0x"),
        "{stack}"
    );
}

#[test]
fn many_probes_get_a_short_refusal() {
    let scratch = built("gcc -g statements.c -o prog");
    let conditions = |count: u32, place: &str| {
        let probes: String = (0..count).map(|n| format!("'prog!{place} if n == {n}',\n")).collect();
        scratch.write("probes.toml", format!("[sets.all]\nprobes = [\n{probes}]\n"));
        scratch.callscope(&["record", "--probes", "probes.toml", "--", "./prog"])
    };
    assert_eq!(conditions(256, "work").status, 0);
    assert_eq!(scratch.sh("callscope replay | grep -c 'work('"), "5\n");
    for place in ["work", "work:1"] {
        let refused = conditions(300, place);
        assert_eq!((refused.status, refused.stderr.lines().count()), (125, 1), "{refused:?}");
        assert!(refused.stderr.contains("256"), "{refused:?}");
    }
}

#[test]
fn a_program_that_is_overwritten_after_its_end_does_not_end_the_trace() {
    let scratch = built(
        "seq -f 'int f%g(void) { return 1; }' 500 | cat - statements.c > big.c &&
         gcc -g big.c -o big && gcc -s statements.c -o small",
    );
    let script = "cp big p; ./p; cp small p; ./p";
    let trace = scratch.trace(&["work", "never_defined", "--", "sh", "-c", script]);
    assert_eq!((trace.run.status, trace.of("call", "work").len()), (0, 5));
}

fn assert_go_values(go: &str) {
    let scratch = built(&format!("{go} build -o prog generic.go"));
    let generic = trace(&scratch, &["main.*"]);
    let of = |part: &str| {
        let is_call = |event: &&Value| {
            event["event"] == "call" && event["function"].as_str().unwrap().ends_with(part)
        };
        generic.events.iter().find(is_call).unwrap()["args"].clone()
    };
    assert_eq!(arguments(&generic, "main.Larger"), json!({"a": 3, "b": 9}));
    assert_eq!(of(".Push")["times"], 2);
    assert_eq!(of(".Swap"), json!({"p": {"K": 1, "V": "one"}, "k": 2}));

    let failed = trace(&scratch, &["main.load first=$retval[0] if $retval[1] != nil"]);
    assert_eq!(all(&failed, "call", "main.load", "args"), [json!({"id": 2})]);
    assert_eq!(all(&failed, "return", "main.load", "args"), [json!({"first": 0})]);
}

fn assert_stripped_go_is_traced(go: &str) {
    for mode in ["exe", "pie"] {
        let scratch = built(&format!(
            "cp $ROOT/tests/fixtures/debug_info/with_c.go . &&
             CGO_ENABLED=1 CC=gcc {go} build -buildmode={mode} -ldflags='-s -w' -o prog generic.go with_c.go"
        ));
        let goroutines = all(&trace(&scratch, &["main.*"]), "call", "main.load", "goroutine");
        assert_eq!(goroutines, [1, 1, 1]);
    }
}

#[test]
fn go_generics_and_several_results() {
    assert_go_values("go");
}

#[test]
#[ignore = "long"]
fn stripped_go_with_cgo() {
    assert_stripped_go_is_traced("go");
}

#[test]
#[ignore = "long"]
fn a_current_go_has_the_same_values_and_can_be_stripped() {
    let Some(go) = current_go() else { return };
    assert_go_values(go.to_str().unwrap());
    assert_stripped_go_is_traced(go.to_str().unwrap());
}

#[test]
#[ignore = "long"]
fn fortran_arrays_count_from_one_and_lie_in_columns() {
    let scratch = built("gfortran -g arrays.f90 -o prog");
    let trace = trace(&scratch, &["arrays.f90:12 row grid shifted quad"]);
    let hit = trace.events.iter().find(|event| event["event"] == "hit").unwrap();
    let expected = json!({
        "row": [10, 20, 30], "grid": [[1, 2], [3, 4], [5, 6]], "shifted": [10, 20, 30], "quad": 1.5,
    });
    assert_eq!(hit["args"], expected);
}
