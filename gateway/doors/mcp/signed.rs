//! State that an agent carries for the gateway, so that it outlives a restart and suits any replica.

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Caller;

const PREFIX: &str = "tollhouse.";

/// Whether `text` claims to be the gateway's.
pub fn looks_signed(text: &str) -> bool {
    text.starts_with(PREFIX)
}

impl Caller<'_> {
    /// A ticket that is good for this purpose, actor and server alone. It is not secret.
    pub fn sign(self, purpose: &str, content: &impl Serialize) -> String {
        let content = BASE64.encode(serde_json::to_vec(content).unwrap_or_default());
        let tag = hmac::sign(self.key, &self.bound(purpose, &content));
        format!("{PREFIX}{content}.{}", BASE64.encode(tag))
    }

    pub fn verify<T: DeserializeOwned>(self, purpose: &str, ticket: &str) -> Option<T> {
        let (content, tag) = ticket.strip_prefix(PREFIX)?.split_once('.')?;
        hmac::verify(self.key, &self.bound(purpose, content), &BASE64.decode(tag).ok()?).ok()?;
        serde_json::from_slice(&BASE64.decode(content).ok()?).ok()
    }

    fn bound(self, purpose: &str, content: &str) -> Vec<u8> {
        serde_json::to_vec(&[purpose, &self.actor.id, &self.server.name, content])
            .unwrap_or_default()
    }
}
