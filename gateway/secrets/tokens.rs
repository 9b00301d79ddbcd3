//! Tollhouse tokens other than the one that the caller presented.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::Value;

use crate::model::Claims;

/// The gateway accepts no longer token.
const MAX_TOKEN_LENGTH: usize = 16 << 10;

/// The unverified claims of each JWT in `text`.
fn claims_in(text: &[u8]) -> impl Iterator<Item = Claims> {
    memchr::memmem::find_iter(text, ".eyJ").filter_map(move |dot| {
        let rest = text.get(dot + 1..)?;
        let payload =
            rest.get(..memchr::memchr(b'.', rest)?).filter(|all| all.len() <= MAX_TOKEN_LENGTH)?;
        serde_json::from_slice::<Claims>(&BASE64_URL_SAFE_NO_PAD.decode(payload).ok()?).ok()
    })
}

fn is_builtin(claims: &Claims) -> bool {
    claims.get("iss").and_then(Value::as_str) == Some("tollhouse")
}

/// Whether `text` holds a token of the built-in issuer that has yet to expire.
pub fn has_live_builtin(text: &[u8]) -> bool {
    claims_in(text).filter(is_builtin).any(|claims| {
        let expires = claims.get("exp").and_then(Value::as_i64);
        expires.is_some_and(|expires| expires > jiff::Timestamp::now().as_second())
    })
}

/// Whether `word` is a token of the built-in issuer, or has the issuer and audience of `own`.
pub fn is_for_gateway(word: &[u8], own: &Claims) -> bool {
    let is_jwt = word.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(byte));
    is_jwt
        && claims_in(word).any(|claims| {
            let same = |name: &str| own.contains_key(name) && own.get(name) == claims.get(name);
            is_builtin(&claims) || (same("iss") && same("aud"))
        })
}
