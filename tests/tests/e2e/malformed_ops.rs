//! Operations that the engine must refuse.

use proofmark_tests::malformed_ops::{ON_ANY_BACK_END, assert_refused, damaged, send, speaker};
use proofmark_tests::{command, root};
use serde_json::json;

#[test]
fn a_malformed_op_gets_an_error_that_names_its_fault() {
    assert_refused(&mut speaker("cpu"), ON_ANY_BACK_END);
}

#[test]
fn an_op_that_is_too_large_gets_an_error_before_anything_is_allocated() {
    let engine = speaker("cpu");
    let mut limited = command("sh");
    limited.args(["-c", "ulimit -c 0; ulimit -v 1000000; exec \"$@\"", "sh"]);
    limited.arg(engine.get_program()).args(engine.get_args()).current_dir(root());
    for (name, pointer, value) in [
        ("decode attend", "/tables/1/0", 500_000),
        ("decode rope", "/tables/1/0", 500_000),
        ("decode rope", "/rows/0/position", 16_000_000),
        ("decode delta", "/rows/0/state", 65_000),
    ] {
        let ran = send(&mut limited, damaged(name, pointer, value.into()));
        ran.exits(1).says("too little free memory");
    }
    let mut call = damaged("decode embed", "vocab", json!(1 << 20));
    call["operation"]["embed"]["width"] = json!(1 << 20);
    send(&mut limited, call).exits(2).says("needs a buffer of");
}
