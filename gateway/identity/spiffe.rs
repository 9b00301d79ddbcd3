//! SPIFFE IDs, and what the JWT-SVID standard asks beyond a valid JWT.

use std::fmt;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::Deserialize;
use serde_json::Value;

use super::issuer::Names;
use super::settings::{ConfigError, IssuerConfig};
use super::unidentified;
use crate::model::{Claims, Refusal};

const MAX_ID_BYTES: usize = 2048;

/// A workload's ID, so its path is never empty.
pub(super) struct SpiffeId {
    domain: String,
    /// Without its first `/`.
    pub path: String,
}

fn is_domain(domain: &str) -> bool {
    let allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'-' | b'_');
    !domain.is_empty() && domain.bytes().all(allowed)
}

fn is_segment(segment: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
    !matches!(segment, "" | "." | "..") && segment.bytes().all(allowed)
}

impl SpiffeId {
    pub(super) fn parse(id: &str) -> Result<Self, Refusal> {
        let parts = id.strip_prefix("spiffe://").and_then(|rest| rest.split_once('/'));
        parts
            .filter(|(domain, path)| is_domain(domain) && path.split('/').all(is_segment))
            .filter(|_| id.len() <= MAX_ID_BYTES)
            .map(|(domain, path)| Self { domain: domain.into(), path: path.into() })
            .ok_or_else(|| unidentified("The credential names no valid SPIFFE ID of a workload."))
    }

    pub(super) fn is_of(&self, domain_url: &str) -> bool {
        domain_url.strip_prefix("spiffe://") == Some(&self.domain)
    }
}

impl fmt::Display for SpiffeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "spiffe://{}/{}", self.domain, self.path)
    }
}

pub(super) fn domain_url(domain: &str) -> Result<String, ConfigError> {
    if !is_domain(domain) {
        let remedy = "Write it in lower case and without spiffe://, such as \"example.org\".";
        return Err(ConfigError(format!("{domain:?} is not a trust domain"), remedy));
    }
    Ok(format!("spiffe://{domain}"))
}

pub(super) fn names(settings: &IssuerConfig, id: &SpiffeId) -> Names {
    let kept = settings.agent_segments.map_or(usize::MAX, usize::from);
    let agent = id.path.split('/').take(kept).collect::<Vec<_>>().join("/");
    Names { actor: id.path.clone(), agent, groups: Vec::new(), person: None }
}

pub(super) fn token_names(
    settings: &IssuerConfig,
    token: &str,
    claims: &Claims,
) -> Result<Names, Refusal> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Header {
        alg: String,
        typ: Option<String>,
        #[serde(rename = "kid")]
        _kid: Option<String>,
    }
    let header = token.split('.').next().and_then(|part| BASE64_URL_SAFE_NO_PAD.decode(part).ok());
    let header = header.and_then(|json| serde_json::from_slice::<Header>(&json).ok());
    let permitted = |Header { alg, typ, .. }| {
        ["RS", "ES", "PS"].iter().any(|family| alg.starts_with(family))
            && matches!(typ.as_deref(), None | Some("JWT" | "JOSE"))
    };
    if !header.is_some_and(permitted) {
        return Err(unidentified("The token has a header or algorithm that a JWT-SVID may not."));
    }
    let id = SpiffeId::parse(claims.get("sub").and_then(Value::as_str).unwrap_or_default())?;
    Ok(names(settings, &id))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_standards_form_of_id_parses() {
        let longest = format!("spiffe://a/{}", "b".repeat(MAX_ID_BYTES - 11));
        for good in ["spiffe://example.org/ns/A_b-1.x", &longest] {
            assert_eq!(SpiffeId::parse(good).unwrap().to_string(), good);
        }
        let rests = [
            "a", "a/", "/b", "A/b", "a:1/b", "u@a/b", "a/b/", "a//b", "a/./b", "a/../b", "a/%62",
            "a/b?c", "a/b#c", "a/é",
        ];
        let bad = rests.map(|rest| format!("spiffe://{rest}"));
        for bad in bad.into_iter().chain(["https://a/b".into(), longest + "b"]) {
            assert!(SpiffeId::parse(&bad).is_err(), "{bad}");
        }
    }
}
