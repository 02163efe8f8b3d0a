use callscope_model::Value;

use super::*;
use crate::testing::{HANDLER, machine, shown, text};

const FORMAT: &str = r#"name: demo
ID: 269
format:
	field:unsigned short common_type;	offset:0;	size:2;	signed:0;

	field:void * function;	offset:8;	size:8;	signed:0;
	field:__data_loc char[] queue;	offset:16;	size:4;	signed:0;
	field:__rel_loc u8[] data;	offset:20;	size:4;	signed:0;
	field:char comm[TASK_COMM_LEN];	offset:24;	size:4;	signed:0;
	field:pid_t pid;	offset:28;	size:4;	signed:1;
	field:__u8 state;	offset:32;	size:1;	signed:0;
	field:__u8 mode;	offset:33;	size:1;	signed:0;
	field:__u16 ports[2];	offset:34;	size:4;	signed:0;

print fmt: "%.*s, 100%% \"%ps\" %s %s %x", 4, REC->comm, (void *)REC->function, __print_symbolic(REC->state, { 1, "UP, really" }, { -1, ((void *)0) }), __print_flags(REC->mode, "|", { (1UL << 1), "W" }, { 0x4, "R" }), REC->pid & 1
"#;

#[test]
fn every_layout_of_field_is_shown_as_the_format_says() {
    let tracepoint = Tracepoint::parse("work", "demo", FORMAT, &|_| None).unwrap();
    let record = [
        &[0; 8][..],
        &HANDLER.to_le_bytes(),
        &[38, 0, 3, 0, 17, 0, 2, 0],
        b"sh\0x",
        &(-1i32).to_le_bytes(),
        &[1, 6, 80, 0, 0, 1],
        b"ev\0\x07\x08",
    ];
    let list =
        |items: [u128; 2]| Value::List { items: items.map(Value::Unsigned).into(), cut: false };
    assert_eq!(
        shown(&tracepoint.captures().0, &machine(&[0x1000], &[(0x1000, &record.concat())])),
        [
            Value::Name("handler".into()),
            text("ev"),
            list([7, 8]),
            text("sh"),
            Value::Signed(-1),
            Value::Name("UP, really".into()),
            Value::Name("W|R".into()),
            list([80, 256]),
        ]
    );
    assert_eq!(
        tracepoint.signature(),
        "work:demo(void *function, char queue[], u8 data[], char comm[4], pid_t pid, __u8 state, \
         __u8 mode, __u16 ports[2])"
    );
}

#[test]
fn a_format_cut_anywhere_causes_no_panic() {
    let parsed =
        (0..FORMAT.len()).filter_map(|end| Tracepoint::parse("a", "b", &FORMAT[..end], &|_| None));
    let most_fields = parsed.map(|tracepoint| tracepoint.captures().0.args.len()).max();
    assert_eq!(most_fields, Some(8));
}

const COMPUTED: &str = r#"ID: 1
	field:long state;	offset:0;	size:8;	signed:1;
	field:unsigned int flags;	offset:8;	size:4;	signed:0;
	field:dev_t dev;	offset:12;	size:4;	signed:0;
	field:__u8 from[4];	offset:16;	size:4;	signed:0;

print fmt: "%s%s %s %d %pI4", (REC->state & ((0x3 + 1) - 1)) ? __print_flags(REC->state & 3, "|", { 1, "S" }, { 2, "D" }) : "R", REC->state & (2 << 1) ? "+" : "", (REC->flags) ? __print_flags(REC->flags, "|", {( unsigned long)((( gfp_t)(((1UL)) << (IO_BIT))) | 1), "BOTH"}, { 0, ((void *)0) } ) : "none", REC->dev >> 20, REC->from
"#;

#[test]
fn computed_names_are_shown_beside_the_numbers() {
    let enumerator = |name: &str| (name == "IO_BIT").then_some(6);
    let tracepoint = Tracepoint::parse("a", "b", COMPUTED, &enumerator).unwrap();
    let words = |state: u8, flags: u8| {
        let record = [state, 0, 0, 0, 0, 0, 0, 0, flags, 0, 0, 0, 3, 0, 0xe0, 0x0f, 127, 0, 0, 1];
        let values = shown(&tracepoint.captures().0, &machine(&[0x1000], &[(0x1000, &record)]));
        let word = |value: &Value| match value {
            Value::Described { shown, .. } if let Value::Name(name) = &**shown => name.clone(),
            other => panic!("{other:?}"),
        };
        values.iter().map(word).collect::<Vec<_>>()
    };
    assert_eq!(words(2, 0x41), ["D", "BOTH", "254,3", "127.0.0.1"]);
    assert_eq!(words(0, 0)[..2], ["R", "none"]);
    assert_eq!(words(4, 0)[0], "R+");
}
