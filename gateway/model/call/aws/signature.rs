//! The signature that an agent's SDK made with placeholder keys. Only its scope is of any use.

use aws_lc_rs::digest::{SHA256, digest};
use http::HeaderMap;
use http::header::AUTHORIZATION;

use crate::model::HttpCall;

/// The access key id in a sandbox.
pub const PLACEHOLDER_KEY: &str = "TOLLHOUSEPLACEHOLDER";
pub const CONTENT_HASH: &str = "x-amz-content-sha256";

pub struct Scope {
    pub region: String,
    pub service: String,
}

impl Scope {
    /// `None` for a request that its sender did not sign, which then goes unsigned.
    pub fn of(call: &HttpCall) -> Result<Option<Self>, String> {
        let query = call.query.as_deref().unwrap_or_default().as_bytes();
        let key = form_urlencoded::parse(query).find(|(name, _)| {
            ["x-amz-credential", "awsaccesskeyid"].iter().any(|it| name.eq_ignore_ascii_case(it))
        });
        if key.as_ref().is_some_and(|(_, key)| key.starts_with(PLACEHOLDER_KEY)) {
            return Err("A URL that was presigned with the placeholder key is of no use. Make the call itself.".into());
        }
        let value = match Vec::from_iter(call.headers.get_all(AUTHORIZATION)).as_slice() {
            [] => return Ok(None),
            [value] if key.is_none() => value.to_str().unwrap_or_default(),
            _ => return Err("The request is signed twice.".into()),
        };
        if value.starts_with("AWS4-ECDSA-") {
            return Err("SigV4a is not signed again. Use an endpoint in one region.".into());
        }
        let malformed = "The signature is malformed. It must be AWS4-HMAC-SHA256 \
            Credential=KEY/DATE/REGION/SERVICE/aws4_request, SignedHeaders=…, Signature=….";
        Self::parse(value).map(Some).ok_or_else(|| malformed.into())
    }

    fn parse(value: &str) -> Option<Self> {
        let parts = value.strip_prefix("AWS4-HMAC-SHA256 ")?.split(',');
        let mut parts = Vec::from_iter(parts.map(|part| part.trim().split_once('=')));
        parts.sort_unstable();
        let [Some(("Credential", credential)), Some(("Signature", _)), Some(("SignedHeaders", _))] =
            parts[..]
        else {
            return None;
        };
        let [_, _, region, service, "aws4_request"] = Vec::from_iter(credential.split('/'))[..]
        else {
            return None;
        };
        let is_name = |name: &str| {
            (1..=40).contains(&name.len())
                && name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-')
        };
        (is_name(region) && is_name(service))
            .then(|| Self { region: region.into(), service: service.into() })
    }
}

/// These differ in each attempt, so with them no retry would find its hold.
pub fn remove_signature(headers: &mut HeaderMap) {
    for name in ["authorization", "x-amz-date", "x-amz-security-token"] {
        headers.remove(name);
    }
}

/// The gateway signs the hash that the agent states, so it must be that of what policy reads.
pub(super) fn check_content_hash(call: &HttpCall, is_for_s3: bool) -> Result<(), String> {
    let stated = match Vec::from_iter(call.headers.get_all(CONTENT_HASH)).as_slice() {
        [] => return Ok(()),
        [one] => one.to_str().unwrap_or_default(),
        _ => "",
    };
    let is_right = match stated {
        "UNSIGNED-PAYLOAD" => true,
        "STREAMING-UNSIGNED-PAYLOAD-TRAILER" => is_for_s3,
        _ if stated.starts_with("STREAMING-AWS4-") => {
            return Err("Chunks that each have a signature are not signed again. Turn off payload signing in the SDK.".into());
        }
        // The server checks the rest against it.
        _ if call.body.is_streamed() => hex::decode(stated).is_ok_and(|hash| hash.len() == 32),
        _ => hex::encode(digest(&SHA256, call.body.bytes())) == stated,
    };
    is_right.then_some(()).ok_or(format!("{CONTENT_HASH} is not the hash of the body."))
}
