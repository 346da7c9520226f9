//! Malformed `op` commands, each a sound call with one part replaced.

use std::process::Command;

use serde_json::{Value, json};

use crate::{Ran, engine, root, run};

const CALLS: &str = include_str!("../ops/calls.jsonl");

/// A case has the call's phase and operation, a JSON pointer, its new value, and what the error
/// must say. A pointer without a leading slash starts at the operation's own fields.
pub type Case = (&'static str, &'static str, &'static str, &'static str);

pub const ON_ANY_BACK_END: &[Case] = &[
    ("decode embed", "/rows", "[]", "number of `rows`"),
    ("decode embed", "/tables", "[]", "number of `tables`"),
    ("decode embed", "/rows/1/token", "16", "row 1 has a `token`"),
    ("decode embed", "width", "0", "`width` is 0"),
    ("decode embed", "width", "40", "`width` is 40"),
    ("decode embed", "vocab", "100000000000", "`vocab` is"),
    ("decode project", "product/inputs", "32", "quantised row is 32"),
    ("decode project", "product/outputs", "0", "`outputs` is 0"),
    ("decode project", "epsilon", "-1", "`epsilon`"),
    ("decode gated", "product/outputs", "24", "`outputs` is 24"),
    ("decode gated", "product/inputs", "9223372036854775808", "`inputs` is"),
    ("decode residual", "product/outputs", "8", "`outputs` is 8"),
    ("decode residual", "product/inputs", "0", "`inputs` is 0"),
    ("decode rope", "/rows/0/slot", "96", "row 0 has a `slot` outside"),
    ("decode rope", "/rows/1/slot", "1", "row 1 has the `slot`"),
    ("decode rope", "/rows/0/position", "4294967295", "row 0 has a `position`"),
    ("decode rope", "/tables/1/0", "4294967295", "table 1 reaches past"),
    ("decode rope", "hybrid", "34", "`hybrid` is 34"),
    ("decode rope", "hybrid", "15", "`hybrid` is 15"),
    ("decode rope", "heads/size", "288", "`heads.size` is 288"),
    ("decode rope", "theta", "0", "`theta`"),
    ("decode attend", "heads/kv", "0", "`heads.kv` is 0"),
    ("decode attend", "heads", r#"{"query":3,"kv":2,"size":32}"#, "`heads.query` is 3"),
    ("decode attend", "/rows/1/table", "2", "row 1 has a `table`"),
    ("decode attend", "/rows/1/length", "33", "row 1 has a `length`"),
    ("prefill attend", "/rows/2/length", "0", "row 2 has a `length` of 0"),
    ("prefill attend", "/rows/1/length", "2", "row 1 has a lower `length`"),
    ("decode delta", "heads/key", "0", "`heads.key` is 0"),
    ("decode delta", "heads/key", "4", "`heads.value` is 2"),
    ("decode delta", "heads/key_size", "288", "`heads.key_size` is 288"),
    ("decode delta", "heads/value_size", "8", "`heads.value_size` is 8"),
    ("decode delta", "heads/taps", "1", "`heads.taps` is 1"),
    ("decode delta", "/tables", "[[0],[1],[2]]", "as many `tables`"),
    ("decode delta", "/rows/0/state", "4294967295", "row 0 has a `state`"),
    ("decode delta", "/rows/1/state", "1", "row 1 has the `state`"),
    ("prefill delta", "/rows/0/table", "1", "row 1 has a lower `table`"),
    ("prefill delta", "/rows/2/table", "2", "row 2 has a `table`"),
    ("prefill delta", "/rows/1/position", "0", "row 1 does not go on"),
    ("prefill delta", "/rows/1/state", "2", "row 1 does not go on"),
    ("prefill delta", "/rows/2/state", "1", "row 2 has the `state`"),
    ("decode gather", "sources/0", "2", "names row 2"),
    ("decode gather", "sources", "[]", "number of `sources`"),
    ("decode gather", "width", "8", "`width` is 8"),
    ("decode pick", "vocab", "0", "`vocab` is 0"),
    ("decode pick", "/rows/0/token", "4294967295", "row 0 has a `token`"),
];

/// Returns the sound call that `name` stands for, with one part replaced.
pub fn damaged(name: &str, pointer: &str, value: Value) -> Value {
    let (phase, operation) = name.split_once(' ').expect("a name has two words");
    let mut calls = CALLS.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let is_it = |call: &Value| call["phase"] == phase && call["operation"][operation].is_object();
    let mut call = calls.find(is_it).expect("there is such a call");
    let own = format!("/operation/{operation}/{pointer}");
    let pointer = if pointer.starts_with('/') { pointer } else { &own };
    *call.pointer_mut(pointer).expect("the call has that part") = value;
    call
}

/// Returns an engine that speaks the protocol on a small model.
pub fn speaker(backend: &str) -> Command {
    let mut engine = engine();
    engine.args(["protocol", "--slots=1", "--kv-tokens=32", "--prefill-chunk=1", "--threads=1"]);
    engine
        .args(["--model=specs/fixtures/models/qwen3-micro", "--backend", backend])
        .current_dir(root());
    engine
}

pub fn send(engine: &mut Command, call: Value) -> Ran {
    run(engine, &json!({ "op": call }).to_string())
}

/// Asserts that each case gets an error reply which names its fault, and then exit code 2.
pub fn assert_refused(engine: &mut Command, cases: &[Case]) {
    let mut mishandled = Vec::new();
    for (name, pointer, value, says) in cases {
        let ran = send(engine, damaged(name, pointer, serde_json::from_str(value).unwrap()));
        let replies = ran.json_lines();
        assert!(
            !replies.is_empty() && replies[0]["hello"].is_object(),
            "it did not start: {ran:?}"
        );
        let message = replies[replies.len() - 1]["error"]["message"].as_str().unwrap_or_default();
        if ran.code != Some(2) || !message.contains(says) {
            mishandled.push(format!("{name}, {pointer} = {value}: {:?} {message}", ran.code));
        }
    }
    assert!(mishandled.is_empty(), "a malformed op was not refused:\n{}", mishandled.join("\n"));
}
