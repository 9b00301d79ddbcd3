//! The CBOR that newer services take in place of JSON.

use crate::model::HttpCall;

/// Each byte of it may take tens in memory.
const MAX_BYTES: usize = 1 << 20;

/// `None` for any other body, and for one that is too long or has more after its end.
pub fn body_as_json(call: &HttpCall) -> Option<String> {
    let reading =
        call.content_type().is_exactly("application/cbor").then(|| call.read_body(MAX_BYTES))?;
    let mut rest = &reading.whole(MAX_BYTES).ok().filter(|body| body.len() <= MAX_BYTES)?[..];
    let value: ciborium::Value =
        ciborium::de::from_reader_with_recursion_limit(&mut rest, 32).ok()?;
    serde_json::to_string(&value).ok().filter(|_| rest.is_empty())
}
