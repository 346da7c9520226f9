//! What a JSON schema admits at its edges. `tests/openai/schemas.py` checks whole answers.

use proofmark_tests::scripted::scripted_model;
use proofmark_tests::server::{COMPLETE, END, Server};
use serde_json::json;

const BOUNDS: [i64; 7] = [0, -7, 1000, 1 << 25, -(1 << 31), 1 << 40, -1_000_000_000_000_000];
/// Each keyword, and whether it admits the number below its bound, the bound, and the number above.
const KEYWORDS: [(&str, [bool; 3]); 4] = [
    ("minimum", [false, true, true]),
    ("exclusiveMinimum", [false, false, true]),
    ("maximum", [true, true, false]),
    ("exclusiveMaximum", [true, false, false]),
];

#[test]
fn a_bound_of_any_size_admits_just_the_numbers_within_it() {
    let lists = BOUNDS.map(|bound| [-1, 0, 1].map(|step| format!("[{}]", bound + step)));
    // The script's first piece outweighs any bias, so it is one that no schema here admits.
    let pieces = Vec::from_iter(["no"].into_iter().chain(lists.iter().flatten().map(|it| &**it)));
    let server = Server::on(scripted_model(">", &pieces), "--kv-tokens=4096");
    // Each list is one token, which the bias makes the answer if the schema admits it.
    let admits = |items: &serde_json::Value, list: &str| {
        let token = END + 1 + pieces.iter().position(|piece| *piece == list).unwrap() as u64;
        let schema = json!({"type": "array", "items": items});
        let body = json!({
            "prompt": "a", "temperature": 0, "max_tokens": 1, "logit_bias": {token.to_string(): 100},
            "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        });
        server.post(COMPLETE, &body)["choices"][0]["text"] == list
    };
    for (bound, lists) in BOUNDS.iter().zip(&lists) {
        for (keyword, expected) in KEYWORDS {
            for kind in ["integer", "number"] {
                let items = json!({"type": kind, keyword: bound});
                let admitted = lists.each_ref().map(|list| admits(&items, list));
                assert_eq!(admitted, expected, "a wrong bound: {items}");
            }
        }
    }
}
