//! The types that give a number a notation of its own.

use callscope_testkit::Scratch;
use serde_json::{Value, json};

#[test]
fn errors_devices_and_addresses_are_spelled_out() {
    let scratch = Scratch::with_fixtures("probes");
    let probe = "pass error:errno device:dev to:ipv6 word:ipv4 host=word:be32 if host >> 24 == 127";
    let events = scratch.sh(&format!(
        "gcc -g -O2 notations.c -o notations && callscope trace --format json '{probe}' -- ./notations"
    ));
    let call: Value = events.lines().next().unwrap().parse().unwrap();
    let expected = json!({"error": "EEXIST", "device": "254,3", "to": "::1", "word": "127.0.0.1", "host": 0x7f00_0001});
    assert_eq!(call["args"], expected);
}
