//! Seeded random expressions: against the C compiler, and against the resolver for crashes.

use std::fmt::Write;

use callscope_model::record::{MAX_WORDS, max_words};
use callscope_probe::{Request, Resolver, Spec, objects_of};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use crate::Program;

fn sample(strategy: impl Strategy<Value = String>, count: usize) -> Vec<String> {
    let mut runner = TestRunner::deterministic();
    (0..count).map(|_| strategy.new_tree(&mut runner).expect("a value").current()).collect()
}

/// Expressions that C defines for all values, given `-fwrapv`. Precedence is left to the parsers.
fn arithmetic() -> impl Strategy<Value = String> {
    let leaves =
        ["c", "uc", "s", "i", "u", "l", "ul", "p->bits", "p->list[1]", "0", "3", "4000000000"];
    select(leaves.map(String::from).to_vec()).prop_recursive(4, 16, 2, |inner| {
        let infix = ["+", "-", "*", "&", "|", "^", "==", "!=", "<", "<=", ">", ">=", "&&", "||"];
        let prefix = ["-", "~", "!", "(unsigned char)", "(short)", "(unsigned)", "(long)"];
        let by_constant = ["/ 7", "% 7", ">> 3", "<< 3"];
        prop_oneof![
            3 => (inner.clone(), select(infix.to_vec()), inner.clone())
                .prop_map(|(left, infix, right)| format!("{left} {infix} {right}")),
            1 => (select(prefix.to_vec()), inner.clone())
                .prop_map(|(op, it)| format!("{op}({it})")),
            1 => (inner, select(by_constant.to_vec()))
                .prop_map(|(it, op)| format!("(({it}) {op})")),
        ]
    })
}

#[test]
fn arithmetic_gives_what_the_c_compiler_does() {
    let expressions = sample(arithmetic(), 300);
    let mut source = "#include <stdio.h>
        struct s { int bits : 5; short list[2]; };
        void f(signed char c, unsigned char uc, short s, int i, unsigned u, long l,
               unsigned long ul, struct s *p) {\n"
        .to_owned();
    for expression in &expressions {
        writeln!(source, "printf(\"%ld\\n\", (long)({expression}));").expect("write");
    }
    source +=
        "}\nint main(void) { f(-5, 200, -300, -70000, 3e9, -9e12, -2, &(struct s){-7, {1, -2}}); }";
    let program =
        Program::build(&format!("gcc -g -w -fwrapv -x c - -o prog <<'END'\n{source}\nEND"));
    let mut expected = program.output.lines();
    for batch in expressions.chunks(50) {
        let captures =
            batch.iter().enumerate().map(|(index, it)| format!(" e{index}=(long)({it})"));
        let args = &program.args("call", &format!("f{}", captures.collect::<String>()))[0];
        for ((index, expression), expected) in batch.iter().enumerate().zip(&mut expected) {
            assert_eq!(args[format!("e{index}")].to_string(), expected, "{expression}");
        }
    }
}

/// Well-formed expressions that mostly make no sense.
fn nonsense() -> impl Strategy<Value = String> {
    let leaves = "item count total till half TOOL $retval $comm $stack $caller %di @till 0 \"a*\" \
                  0xffffffffffffffff item->label item->sizes item->bytes item->delta";
    select(Vec::from_iter(leaves.split(' ').map(String::from))).prop_recursive(4, 12, 2, |inner| {
        let forms = "*A &A -A A->next A.text A.code A[B] A[:B] A[B:A] +8(A) (A+B) (A-B) (A/B) \
                     (A<<B) (A==B) (A~B) (A||B) (char*)A (void)A (u8)A \
                     (struct\titem)A ((struct\titem*)A)";
        (select(Vec::from_iter(forms.split(' '))), inner.clone(), inner)
            .prop_map(|(form, a, b)| form.replace('A', "\0").replace('B', &b).replace('\0', &a))
    })
}

#[test]
fn any_probe_is_placed_within_a_record_or_refused_with_a_remedy() {
    let program = Program::shop("gcc -O2");
    let elf =
        objects_of(&program.scratch.join("prog"), &Default::default()).expect("open").remove(0);
    let places = select(vec!["charge", "charge%return", "charge:7", "discount"]);
    let types =
        select(vec!["", "", ":string", ":u8", ":x", ":s64[4000000000]", ":b1@63/64", ":symbol"]);
    let probes = (places, nonsense(), types, any::<bool>()).prop_map(|(place, it, ty, is_test)| {
        if is_test { format!("{place} if {it}") } else { format!("{place} {it}{ty}") }
    });
    let mut placed = 0;
    let mut refused = 0;
    for spec in sample(probes, 800).iter().filter_map(|text| Spec::parse(text).ok()) {
        let mut resolver =
            Resolver::new(Request { probes: vec![spec.clone()], ..Request::default() });
        let targets = resolver.resolve(&elf, true).targets;
        match &resolver.unmatched()[..] {
            [refusal] => assert!(targets.is_empty() && !refusal.remedy.is_empty(), "{spec}"),
            _ => assert!(!targets.is_empty(), "{spec}"),
        }
        for plan in targets.iter().flat_map(|it| [&it.capture.plan, &it.function.exit.plan]) {
            assert!(max_words(plan) <= MAX_WORDS, "{spec}");
        }
        *if targets.is_empty() { &mut refused } else { &mut placed } += 1;
    }
    assert!(placed > 40 && refused > 40, "{placed} placed, {refused} refused");
}
