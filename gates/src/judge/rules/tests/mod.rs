//! Each rule on made-up evidence: one edit of a healthy trial, and what the rule must find.

mod exact;
mod expected;
mod free_running;
mod guards;
mod identity;
mod oracle;
mod prefix;
mod sampler;
mod servers;
mod switches;

use super::Cause;
use crate::judge::fixtures::Wanted;
use crate::plan::Assertion;

fn fails(assertion: Assertion, words: &'static str) -> Wanted {
    Wanted::Broken(Cause::Assertion(assertion), words)
}
