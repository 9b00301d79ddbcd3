//! State that an agent carries for the gateway, so that it outlives a restart and suits any replica.

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Context;
use crate::identity::Actor;
use crate::keys::Keys;

const PREFIX: &str = "tollhouse.";

/// Whether `text` claims to be the gateway's.
pub fn looks_signed(text: &str) -> bool {
    text.starts_with(PREFIX)
}

/// Signs for one actor at one server, or at `/mcp`.
#[derive(Clone, Copy)]
pub(super) struct Signer<'a> {
    pub keys: &'a Keys,
    pub actor: &'a Actor,
    /// Empty for `/mcp`.
    pub server: &'a str,
}

fn key(keys: &Keys) -> hmac::Key {
    keys.root().mac("mcp")
}

impl Signer<'_> {
    /// A ticket that is good for this purpose, server, actor, agent and person alone. It is not secret.
    pub fn sign(self, purpose: &str, content: &impl Serialize) -> String {
        sign(&key(self.keys), &(purpose, self.server, self.actor.subject()), content)
    }

    pub fn verify<T: DeserializeOwned>(self, purpose: &str, ticket: &str) -> Option<T> {
        let Self { keys, actor, server } = self;
        let whole = |content: &str| signed_bytes(&(purpose, server, actor.subject()), content);
        // Sessions and tasks outlast a restart, and those of 89fddcc name the actor alone.
        let first = |content: &str| json_bytes(&[purpose, &actor.id, server, content]);
        verify(&key(keys), whole, ticket).or_else(|| verify(&key(keys), first, ticket))
    }
}

impl<'a> Context<'a> {
    fn signer(self) -> Signer<'a> {
        Signer { keys: self.keys, actor: self.actor, server: &self.server.name }
    }

    pub(super) fn sign(self, purpose: &str, content: &impl Serialize) -> String {
        self.signer().sign(purpose, content)
    }

    pub(super) fn verify<T: DeserializeOwned>(self, purpose: &str, ticket: &str) -> Option<T> {
        self.signer().verify(purpose, ticket)
    }

    /// A cursor is the server's own text, so it is good for any actor, such as one in a playback.
    pub(super) fn sign_cursor(self, cursor: &str) -> String {
        sign(&key(self.keys), &("cursor", &self.server.name), &cursor)
    }

    pub(super) fn verify_cursor(self, ticket: &str) -> Option<String> {
        verify(
            &key(self.keys),
            |content| signed_bytes(&("cursor", &self.server.name), content),
            ticket,
        )
    }
}

fn sign(key: &hmac::Key, scope: &impl Serialize, content: &impl Serialize) -> String {
    let content = BASE64.encode(json_bytes(content));
    let tag = hmac::sign(key, &signed_bytes(scope, &content));
    format!("{PREFIX}{content}.{}", BASE64.encode(tag))
}

fn verify<T: DeserializeOwned>(
    key: &hmac::Key,
    signed: impl Fn(&str) -> Vec<u8>,
    ticket: &str,
) -> Option<T> {
    let (content, tag) = ticket.strip_prefix(PREFIX)?.split_once('.')?;
    hmac::verify(key, &signed(content), &BASE64.decode(tag).ok()?).ok()?;
    serde_json::from_slice(&BASE64.decode(content).ok()?).ok()
}

fn signed_bytes(scope: &impl Serialize, content: &str) -> Vec<u8> {
    json_bytes(&(scope, content))
}

fn json_bytes(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).unwrap_or_default()
}
