//! The digest of a JSON value.

use proofmark_protocol::Digest;
use serde_json::Value;

/// Stored records hold such digests, so the keys are sorted, whatever order they were put in.
pub fn digest_of(mut value: Value) -> Digest {
    value.sort_all_objects();
    Digest::of(value.to_string())
}
