//! Webhooks, signed as Standard Webhooks specifies, so that its libraries verify them.

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use reqwest::RequestBuilder;
use serde_json::json;

use crate::present::hold::View;
use crate::store::outbox::Letter;

const SHORTEST_KEY: usize = 24;

pub fn key(secret: &str) -> Option<hmac::Key> {
    let secret = secret.trim();
    let bytes = BASE64_STANDARD.decode(secret.strip_prefix("whsec_").unwrap_or(secret)).ok()?;
    (bytes.len() >= SHORTEST_KEY).then(|| hmac::Key::new(hmac::HMAC_SHA256, &bytes))
}

pub fn signed(
    request: RequestBuilder,
    key: &hmac::Key,
    letter: &Letter,
    view: &View,
    link: &str,
) -> RequestBuilder {
    let kind = format!("hold.{}", letter.event.as_str());
    let body = json!({ "type": kind, "timestamp": letter.happened, "url": link, "data": view });
    let (body, now) = (body.to_string(), Timestamp::now().as_second());
    let signature = hmac::sign(key, format!("{}.{now}.{body}", letter.id).as_bytes());
    request
        .header("webhook-id", &letter.id)
        .header("webhook-timestamp", now)
        .header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(signature)))
        .body(body)
}
