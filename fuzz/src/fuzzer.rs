//! libFuzzer on one parser. `fuzz/run` builds it, and runs it on each.

#![no_main]

use std::sync::LazyLock;

static PARSE: LazyLock<fn(&[u8]) -> bool> = LazyLock::new(|| {
    let name = std::env::var("PARSER").unwrap_or_default();
    proofmark_fuzz::parsers().find(|(own, _)| *own == name).expect("PARSER names a parser").1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    PARSE(bytes);
});
