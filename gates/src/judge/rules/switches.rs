//! Two arms of one binary must differ in their declared switches, and in nothing else.

use proofmark_protocol::Settings;

use super::{Checked, guard};
use crate::plan::differences;

pub fn alone_differ([a, b]: [&Settings; 2], switches: &[String]) -> Checked<()> {
    let differing = differences(a, b);
    guard(differing == switches.iter().collect(), || {
        format!("the arms resolved to differ in {differing:?}, not in {switches:?}")
    })
}

pub fn took_effect(counter: &str, [a, b]: [u64; 2]) -> Checked<()> {
    guard((a == 0) != (b == 0), || format!("the switch had no effect: `{counter}` was {a} and {b}"))
}
