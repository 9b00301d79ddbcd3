//! One running instance of an agent.

use std::time::Duration;

use jiff::Timestamp;
use secrecy::SecretString;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::unidentified;
use crate::refusal::Refusal;
use crate::text;

pub type Claims = serde_json::Map<String, Value>;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Actor {
    /// Bare from the built-in issuer, and `<issuer>:<id>` from any other.
    pub id: String,
    /// Like the groups, it has the same prefix unless its issuer is `bare`.
    pub agent: String,
    pub groups: Vec<String>,
    /// The person on whose behalf it acts.
    pub person: Option<String>,
    pub claims: Claims,
    pub expires: Timestamp,
    /// Kept only so that it can be stopped from going upstream.
    #[serde(skip)]
    pub token: Option<SecretString>,
}

impl Actor {
    pub fn check_unexpired(&self) -> Result<(), Refusal> {
        if Timestamp::now() < self.expires {
            Ok(())
        } else {
            let credential = if self.token.is_some() { "token" } else { "credential" };
            Err(unidentified(format!("The {credential} has expired.")))
        }
    }

    /// How long a tunnel that opens now should be kept for further calls. It ends before the
    /// credential does, so that the client comes back with a renewed one and is never refused.
    pub fn tunnel_life(&self) -> Duration {
        let left = self.expires.duration_since(Timestamp::now());
        let left = Duration::try_from(left).unwrap_or_default();
        left - (left / 2).min(Duration::from_secs(30))
    }
}

/// Names end up in logs, terminals and indexes, so they are short and hide nothing.
pub(super) fn check_name(what: &str, name: &str) -> Result<(), String> {
    if name.trim().is_empty() || name.len() > 512 || name.chars().any(text::is_hidden) {
        return Err(format!(
            "{what} must be 1 to 512 bytes, with no control or invisible character"
        ));
    }
    Ok(())
}

/// A claim by its name, or by a JSON pointer such as `/act/sub`.
fn find<'a>(claims: &'a Claims, name: &str) -> Option<&'a Value> {
    let Some(pointer) = name.strip_prefix('/') else { return claims.get(name) };
    let (first, rest) = pointer.split_at(pointer.find('/').unwrap_or(pointer.len()));
    claims.get(&first.replace("~1", "/").replace("~0", "~"))?.pointer(rest)
}

pub(super) fn optional_name(claims: &Claims, claim: &str) -> Result<Option<String>, Refusal> {
    let name = match find(claims, claim) {
        None | Some(Value::Null) => return Ok(None),
        Some(Value::String(name)) => name.clone(),
        Some(Value::Number(number)) if !number.is_f64() => number.to_string(),
        Some(_) => return Err(unidentified(format!("The token's `{claim}` claim is not text."))),
    };
    check_name(&format!("The token's `{claim}` claim"), &name).map_err(unidentified)?;
    Ok(Some(name))
}

pub(super) fn name(claims: &Claims, claim: &str) -> Result<String, Refusal> {
    optional_name(claims, claim)?
        .ok_or_else(|| unidentified(format!("The token has no `{claim}` claim.")))
}

/// A forbid may name a group, so a claim that cannot be read is refused rather than skipped.
pub(super) fn names(claims: &Claims, claim: &str) -> Result<Vec<String>, Refusal> {
    match find(claims, claim) {
        None | Some(Value::Null) => Ok(Vec::new()),
        Some(Value::String(name)) => Ok(vec![name.clone()]),
        Some(list) => Vec::deserialize(list).map_err(|_| {
            unidentified(format!("The token's `{claim}` claim is not a list of names."))
        }),
    }
}

pub(super) fn expiry(claims: &Claims) -> Result<Timestamp, Refusal> {
    let seconds = claims.get("exp").and_then(Value::as_f64);
    seconds
        .and_then(|seconds| Timestamp::from_second(seconds as i64).ok())
        .ok_or_else(|| unidentified("The token's `exp` claim is not a time."))
}
