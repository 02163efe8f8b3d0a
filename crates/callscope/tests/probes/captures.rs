//! Every form of capture, read from a running program.

use serde_json::{Value, json};

use crate::{COMPILERS, Program, column, is_unavailable};

/// Checks what each capture gives in the first event of one kind.
#[track_caller]
fn check(program: &Program, kind: &str, place: &str, expected: &[(&str, Value)]) {
    let captures =
        expected.iter().enumerate().map(|(index, (capture, _))| format!(" c{index}={capture}"));
    let args = program.args(kind, &format!("{place}{}", captures.collect::<String>()));
    for (index, (capture, value)) in expected.iter().enumerate() {
        assert_eq!(&args[0][format!("c{index}")], value, "{capture}");
    }
}

#[test]
fn expressions_read_what_the_source_would() {
    for compiler in COMPILERS {
        let expected = [
            ("item->price", json!(40)),
            ("item->kind", json!("TOOL")),
            ("item->label.code", json!("S2")),
            ("item->next->label.text", json!("pear")),
            ("item->label", json!({"code": "S2", "text": "saw"})),
            ("item->small", json!(5)),
            ("item->delta", json!(-9)),
            ("item->weight", json!(0x0102_0304)),
            ("item->bytes[count]", json!(1)),
            ("item->sizes[1]", json!([4, 5, 6])),
            ("item->sizes[1][count-1]", json!(6)),
            ("*item->label.text", json!(115)),
            ("(*item).tax", json!("half")),
            ("item->next->next", json!(null)),
            ("(item->price * -2 + count)", json!(-77)),
            ("(&item->sizes[1][0] - &item->sizes[0][0])", json!(3)),
            ("*(item->sizes[0] + 2)", json!(3)),
            ("(unsigned char)item->delta", json!(247)),
            ("(enum kind)8", json!("BOOK")),
            ("till", json!(100)),
            ("*&till", json!(100)),
            ("$comm", json!("prog")),
        ];
        check(&Program::shop(compiler), "call", "charge", &expected);
    }
}

#[test]
fn definitions_for_perf_probe_work() {
    let expected = [
        ("item->delta:u16", json!(65527)),
        ("item->delta:s", json!(-9)),
        ("item->weight:u8", json!(4)),
        ("item->weight:x32", json!(0x0102_0304)),
        ("item->weight:b4@8/32", json!(3)),
        ("item->label.text:string", json!("saw")),
        ("item->label.code:string@user", json!("S2")),
        ("item->sizes:s16[2]", json!([1, 2])),
        ("%si:s32", json!(3)),
        ("%esi", json!(3)),
        ("$arg2:u8", json!(3)),
        ("+0(%di):s32", json!(40)),
        ("+8(%di):string", json!("S2")),
        ("+0(+16(%di)):string", json!("saw")),
        ("@till:s32", json!(100)),
        ("till@shop.c", json!(100)),
        (r"\7", json!(7)),
    ];
    check(&Program::shop("gcc -O2"), "call", "charge@shop.c", &expected);
}

#[test]
fn casts_and_slices_give_types_and_lengths() {
    let program = Program::shop("gcc -O2");
    let expected = [
        ("((struct item *)opaque)->label.text", json!("saw")),
        ("*(int *)opaque", json!(40)),
        ("buffer", json!("hello world")),
        ("buffer[:$retval]", json!("hello")),
        ("buffer[6:9]", json!("wor")),
        ("buffer[:2]:u8", json!([104, 101])),
    ];
    check(&program, "return", "fill%return", &expected);
    // A negative length is an empty buffer.
    let filled = program.args("return", "fill buffer[:$retval]");
    assert_eq!(column(&filled, "buffer[:$retval]"), json!(["hello", ""]));
    let greeted = program.args("call", "greet numbers[:count]");
    assert_eq!(column(&greeted, "numbers[:count]"), json!([[3, -1, 4, 1, 5], [3, -1], []]));
}

#[test]
fn a_pointer_is_shown_as_its_struct_and_an_address_as_a_pointer() {
    let args = &Program::shop("gcc -O0").args("call", "charge *item &item->price")[0];
    assert_eq!(args["*item"]["label"]["text"], "saw");
    assert_eq!(args["*item"]["delta"], -9);
    assert_eq!(args["&item->price"], args["item"]);
}

#[test]
fn an_unreadable_value_costs_only_itself() {
    let args = Program::shop("gcc -O2").args("call", "visit item->price item->next->price");
    assert_eq!(column(&args, "round"), json!([100, 200, 300]));
    assert_eq!(args[0]["item->next->price"], 10);
    assert!(is_unavailable(&args[1]["item->price"]));
    assert_eq!(args[2]["item->price"], 10);
    assert!(is_unavailable(&args[2]["item->next->price"]));
}

#[test]
fn vars_and_params_stand_for_what_is_in_scope() {
    let program = Program::shop("gcc -O0");
    let names = |args: &Value| Vec::from_iter(args.as_object().expect("an object").keys().cloned());
    let all = program.args("hit", &format!("{} $vars", program.at("loop")));
    assert_eq!(names(&all[0]), ["item", "count", "i", "total"]);
    assert_eq!(column(&all, "total"), json!([0, 20, 40, 0]));
    let parameters = program.args("hit", &format!("{} $params", program.at("loop")));
    assert_eq!(names(&parameters[0]), ["item", "count"]);
}

#[test]
fn a_return_probe_sees_the_result_the_arguments_and_the_memory_as_it_now_is() {
    for compiler in COMPILERS {
        let args =
            Program::shop(compiler).args("return", "charge%return $retval count item->price till");
        let expected = [
            json!({"$retval": 61, "count": 3, "item->price": 40, "till": 161}),
            json!({"$retval": 5, "count": 1, "item->price": 10, "till": 166}),
        ];
        assert_eq!(args, expected);
    }
}

#[test]
fn the_caller_and_the_stack_are_named() {
    let program = Program::shop("gcc -O2");
    let function =
        |address: &Value| address.as_str()?.split_once("+0x").map(|(name, _)| name.to_owned());
    let call = &program.args("call", "half $caller $stack")[0];
    assert_eq!(function(&call["$caller"]).as_deref(), Some("charge"));
    let stack: Vec<_> =
        call["$stack"].as_array().expect("a list").iter().filter_map(function).collect();
    assert!(stack.windows(2).any(|pair| pair == ["charge", "main"]), "{stack:?}");
    let hit = &program.args("hit", &format!("{} $caller", program.at("till")))[0];
    assert_eq!(function(&hit["$caller"]).as_deref(), Some("main"));
}

#[test]
fn a_static_is_that_of_the_probed_file_unless_another_is_named() {
    let args = Program::linked("-g -O0").args("call", "twin counter other=counter@other.c");
    assert_eq!(
        (column(&args, "counter"), column(&args, "other")),
        (json!([1, 50]), json!([50, 50]))
    );
}

#[test]
fn cpp_references_members_and_containers_can_be_followed() {
    let program = Program::build("g++ -g -O0 shapes.cpp -o prog");
    let expected = [
        ("name", json!("short")),
        ("name[1]", json!(104)),
        ("lengths[1]", json!(2)),
        ("shape->sides", json!(4)),
        ("shape->id", json!(7)),
    ];
    check(&program, "call", "geo::measure", &expected);
    let expected = [("sides", json!(4)), ("this->id", json!(7)), ("other.sides", json!(4))];
    check(&program, "call", "geo::Shape::operator<", &expected);
}

#[test]
fn rust_slices_and_tuples_can_be_followed() {
    let program = Program::build("rustc -g --crate-name prog stock.rs -o prog");
    let place = format!("stock.rs:{}", program.line("stock.rs", "label"));
    let expected = [("name", json!("nails")), ("sizes[1]", json!(8)), ("pair.0", json!(5))];
    check(&program, "hit", &place, &expected);
    assert_eq!(program.args("hit", &format!("{place} if name == \"screws\"")).len(), 1);
}

#[test]
fn go_receivers_and_package_variables_can_be_read() {
    let program = Program::build("go build -gcflags='-N -l' -o prog stock.go");
    check(
        &program,
        "call",
        "main.(*Shelf).Restock",
        &[("shelf.count", json!(2)), ("limit", json!(99))],
    );
    let line = program.line("stock.go", "restock");
    let args = program.args("hit", &format!("stock.go:{line} shelf.count if name == \"screws\""));
    assert_eq!(args, [json!({"shelf.count": 20})]);
    let args = program.args("hit", "main.Shelf.Restock:2 shelf.count");
    assert_eq!(column(&args, "shelf.count"), json!([10, 20]));
}

#[test]
fn captures_too_large_for_one_record_are_unavailable_and_the_rest_are_kept() {
    let captures: String =
        (0..100).map(|start| format!(" buffer[{start}:{}]", start + 1)).collect();
    let args = &Program::shop("gcc -O0").args("return", &format!("fill%return room{captures}"))[0];
    assert_eq!((&args["room"], &args["buffer[1:2]"]), (&json!(16), &json!("e")));
    assert_eq!(args.as_object().expect("an object").len(), 101);
}
