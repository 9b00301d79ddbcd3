//! Webhooks, signed as Standard Webhooks specifies, so that its libraries verify them.

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use reqwest::RequestBuilder;
use serde_json::json;

use crate::present::hold::View;
use crate::store::outbox::Notification;

const MIN_KEY_BYTES: usize = 24;

pub fn key(secret: &str) -> Option<hmac::Key> {
    let secret = secret.trim();
    let bytes = BASE64_STANDARD.decode(secret.strip_prefix("whsec_").unwrap_or(secret)).ok()?;
    (bytes.len() >= MIN_KEY_BYTES).then(|| hmac::Key::new(hmac::HMAC_SHA256, &bytes))
}

pub fn signed(
    request: RequestBuilder,
    key: &hmac::Key,
    notification: &Notification,
    view: &View,
    link: &str,
) -> RequestBuilder {
    let kind = format!("hold.{}", notification.event.as_str());
    let body =
        json!({ "type": kind, "timestamp": notification.happened, "url": link, "data": view });
    let body = body.to_string();
    let now = Timestamp::now().as_second();
    let signature = hmac::sign(key, format!("{}.{now}.{body}", notification.id).as_bytes());
    request
        .header("webhook-id", &notification.id)
        .header("webhook-timestamp", now)
        .header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(signature)))
        .body(body)
}
