use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::term::{Format, Item, Style};
use super::*;

/// The parts of the place, separated by `|`.
fn place(text: &str) -> String {
    let spec = Spec::parse(text).unwrap_or_else(|error| panic!("{error}"));
    let [object, function, source] = [&spec.object, &spec.function, &spec.source]
        .map(|part| part.as_ref().map_or("", Pattern::as_str));
    let position = match &spec.position {
        Position::Call => String::new(),
        Position::Lines { first, last } => format!("{first}..{last}"),
        Position::Text(pattern) => format!(";{pattern}"),
        other => format!("{other:?}"),
    };
    format!("{:?}|{object}|{function}|{source}|{position}", spec.provider)
}

fn names(text: &str) -> Vec<String> {
    let name = |item| match item {
        Item::Value { name, .. } => name,
        other => format!("{other:?}"),
    };
    Spec::parse(text)
        .unwrap_or_else(|error| panic!("{error}"))
        .items
        .into_iter()
        .map(name)
        .collect()
}

#[test]
fn places_split_into_their_parts() {
    for (text, expected) in [
        ("parse_*", "User||parse_*||"),
        ("  user:main  ", "User||main||"),
        ("libsqlite3*!*", "User|libsqlite3*|*||"),
        ("libstdc++.so.6!*", "User|libstdc++.so.6|*||"),
        ("lib[!c]*!f", "User|lib[!c]*|f||"),
        ("t_[!a]", "User||t_[!a]||"),
        ("kernel:ext4!*", "Kernel|ext4|*||"),
        ("k:*@fs/ext4/namei.c", "Kernel||*|fs/ext4/namei.c|"),
        ("@a.c", "User||*|a.c|"),
        ("kernel:ext4_symlink:12 dentry->d_name.name:string", "Kernel||ext4_symlink||12..12"),
        ("server.c:214 $vars if req->size > 4096", "User|||server.c|214..214"),
        ("c++/lex.cpp:3-5", "User|||c++/lex.cpp|3..5"),
        ("@grammar.lemon:7+2", "User|||grammar.lemon|7..8"),
        ("f@a.c:3", "User||f|a.c|3..3"),
        ("f:3@a.c", "User||f|a.c|3..3"),
        ("f@a.c+4", "User||f|a.c|Offset(4)"),
        ("f+0x10", "User||f||Offset(16)"),
        ("f@a.c%return", "User||f|a.c|Return"),
        ("f:*", "User||f||0..4294967295"),
        ("main.*:*", "User||main.*||0..4294967295"),
        ("f;total+=*", "User||f||;total+=*"),
        ("prog!0x1130", "User|prog|||Address(4400)"),
        (r"memcpy\@GLIBC_2.14", "User||memcpy@GLIBC_2.14||"),
        ("syscall:openat who=$comm", "Syscall||openat||"),
        ("syscall:read%return", "Syscall||read||Return"),
        ("tracepoint:workqueue:workqueue_*", "Tracepoint||workqueue:workqueue_*||"),
        ("tp:sched_switch", "Tracepoint||*:sched_switch||"),
    ] {
        assert_eq!(place(text), expected);
    }
}

#[test]
fn names_of_other_languages_stay_whole() {
    for name in [
        "ns::Parser::*",
        "kernel::run",
        "(anonymous namespace)::f",
        "Map<std::pair<int, char const*> >::find",
        "V::operator()",
        "V::operator!=",
        "operator!",
        "operator<< <int>",
        "V::operator+",
        "V::operator%",
        "V::operator->",
        "V::operator unsigned long",
        "operator new[]",
        "V::~V",
        "V::get(int, char) const",
        "main::{lambda(int)#1}::operator()",
        "<prog::Guard as core::ops::drop::Drop>::drop",
        "<fn() -> [u8; 4] as F>::call::{{closure}}",
        "net/http.(*Server).Serve",
        "main.work",
    ] {
        assert_eq!(place(name), format!("User||{name}||"));
        assert_eq!(place(&format!("a.out!{name}:2 x")), format!("User|a.out|{name}||2..2"));
        assert_eq!(place(&format!("{name}%return if x")), format!("User||{name}||Return"));
    }
}

#[test]
fn captures_are_named_as_typed() {
    assert_eq!(
        names("f a->b.c[i]:u8 *p &x n=len buf[:len] ((struct s *) p)->x $comm $vars $params"),
        ["a->b.c[i]", "*p", "&x", "n", "buf[:len]", "((struct s *) p)->x", "$comm"]
            .into_iter()
            .chain(["Variables", "Parameters"])
            .collect::<Vec<_>>()
    );
    assert_eq!(
        names("f %ax +8(%di):b4@2/32 @jiffies+4:x s:string@user t@user:string n@a.c $stack2"),
        ["%ax", "+8(%di)", "@jiffies+4", "s", "t", "n@a.c", "$stack2"]
    );
    let Item::Value { format, .. } = Spec::parse("f x:s16[3]").unwrap().items.remove(0) else {
        panic!("not a value");
    };
    assert_eq!(
        format,
        Some(Format::Integer { style: Style::Signed, size: Some(2), count: Some(3) })
    );
}

#[test]
fn conditions_bind_as_in_c() {
    let condition = |text: &str| Spec::parse(&format!("f n=a.b if {text}")).unwrap().condition;
    for (text, bracketed) in [
        ("a || b && c == 1", "a || (b && (c == 1))"),
        ("a - b - c * 2 < 1 << 3", "((a - b) - (c * 2)) < (1 << 3)"),
        ("!p->x & *q[1]", "(!(p->x)) & (*(q[1]))"),
        ("(int)x->y % 2", "((int)(x->y)) % 2"),
        ("(a)*b", "a * b"),
        ("n == 'A'", "a.b == 0x41"),
    ] {
        assert_eq!(condition(text), condition(bracketed), "{text}");
    }
}

#[test]
fn errors_point_at_the_column() {
    for (text, column, message) in [
        ("", 1, "expected a function"),
        ("kernel:", 8, "expected a function"),
        ("kernal:vfs_write", 1, "did you mean kernel?"),
        ("mine=f x", 1, "no event name"),
        ("group:mine=f x", 1, "no event name"),
        ("f:", 3, "a line number"),
        ("f:99999999999", 3, "too large"),
        ("f:5-2", 3, "no line"),
        ("f%ret", 3, "`return`"),
        ("f:3%return", 4, "a space"),
        ("Vec<int::push", 4, "never closed"),
        ("é a->", 6, "a member's name"),
        ("f a[1", 6, "`]`"),
        ("f x:u33", 6, "8, 16, 32 or 64"),
        ("f x:float", 5, "expected a type"),
        ("f x:b9@0/8", 5, "does not fit"),
        ("f $retvla", 3, "did you mean $retval?"),
        ("f %zz", 3, "a register"),
        ("f a=x a=y", 7, "two captures"),
        ("f if", 5, "a value"),
        ("f if a = 1", 8, "`==`"),
        ("f if a > 1.5", 10, "whole numbers"),
        ("f if s == \"abc", 11, "never closed"),
    ] {
        let error = Spec::parse(text).expect_err(text);
        assert_eq!(error.column, column, "{error}");
        assert!(error.message.contains(message), "{error}");
    }
    let error = Spec::parse("f a->").unwrap_err().to_string();
    assert!(error.ends_with("\n  f a->\n       ^"), "{error}");
}

#[test]
fn input_past_the_limits_is_refused() {
    for text in [
        "f".repeat(MAX_LENGTH + 1),
        format!("f if {}", "(".repeat(3000)),
        format!("f {}p", "*".repeat(3000)),
        format!("f {}p", r"\".repeat(3000)),
        format!("f p{}", "->a".repeat(1000)),
        format!("f if 1{}", "+1".repeat(1000)),
        format!("f{}", " a".repeat(1000)),
    ] {
        let error = Spec::parse(&text).unwrap_err();
        assert!(error.message.contains("at most"), "{error}");
        assert!(error.to_string().len() < 400);
    }
}

/// Pieces of the grammar, which reach much further into the parser than random characters do.
const FRAGMENTS: &str = "f|a.c|k:|tp:|syscall:|operator| | | if |:|::|!|@|+|-|%return|%ax|;|*|?|\
    [|]|(|)|<|>|{|}|->|.|=|==|&&|&|~|\\|\"|'|\\x|$vars|$retval|$stack|$arg|0|7|0x|\
    18446744073709551615|u8|b|/|string|@user|(int)|struct|const|é|\u{3000}|\0|\n";

proptest! {
    #![proptest_config(Config {
        cases: 20_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn any_text_parses_or_is_refused_at_a_column(
        start in prop::sample::select(vec!["", "f ", "f if "]),
        parts in prop::collection::vec(
            prop::sample::select(FRAGMENTS.split('|').collect::<Vec<_>>()),
            0..10,
        ),
    ) {
        let text = format!("{start}{}", parts.concat());
        match Spec::parse(&text) {
            Ok(spec) => {
                prop_assert_eq!(spec.to_string(), text.trim());
                if let Some(function) = &spec.function {
                    prop_assert!(function.matches(function.as_str()));
                }
            }
            Err(error) => {
                prop_assert!((1..=text.chars().count() + 1).contains(&error.column));
                prop_assert_eq!(error.to_string().lines().count(), 3);
            }
        }
    }
}
