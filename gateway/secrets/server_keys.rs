//! The keys of confined stdio servers. A server has a placeholder in its environment, and the
//! gateway puts the key in its place in the headers and query of what the server sends.

use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{IF_RANGE, RANGE};
use http::{HeaderMap, HeaderValue};
use secrecy::{ExposeSecret, SecretString};

use super::{Destination, Secrets};
use crate::base::random::random_id;
use crate::model::Scheme;
use crate::model::call::basic_credentials;

/// Part of every placeholder. An agent that knew one could have a server send the key as text,
/// in a search or a post.
static UNGUESSABLE: LazyLock<String> = LazyLock::new(random_id::<16>);

#[derive(Clone)]
pub struct ServerKey {
    pub server: String,
    pub variable: String,
    pub value: SecretString,
}

/// Some servers check how a key begins. Prefixes such as `xoxb-` say only what kind it is.
pub fn placeholder(variable: &str, key: &str) -> String {
    const KINDS: [&str; 10] = [
        "ghp_", "glpat-", "ntn_", "sk-", "sk_live_", "sk_test_", "rk_live_", "rk_test_", "xoxb-",
        "xoxp-",
    ];
    let kind = KINDS.into_iter().find(|kind| key.starts_with(kind)).unwrap_or_default();
    // Dots keep it from being taken for a real key of that kind.
    format!("{kind}x.tollhouse.{}.{}.placeholder", variable.to_ascii_lowercase(), *UNGUESSABLE)
}

pub fn has_placeholder(text: &str) -> bool {
    text.contains("x.tollhouse.") && text.contains(".placeholder")
}

impl Secrets {
    /// Servers quote their requests in errors.
    pub(super) fn mask_placeholders(&self, mut bytes: Bytes) -> Bytes {
        let part = UNGUESSABLE.as_bytes();
        if !self.server_keys.is_empty() && memchr::memmem::find(&bytes, part).is_some() {
            let text = String::from_utf8_lossy(&bytes);
            bytes = text.replace(&*UNGUESSABLE, &"*".repeat(part.len())).into();
        }
        bytes
    }

    /// Those of the server that makes the request. It can reach only the hosts that it was granted.
    pub(super) fn keys_for(&self, to: &Destination) -> impl Iterator<Item = &ServerKey> {
        let server =
            to.actor.and_then(|actor| actor.server()).filter(|_| to.scheme == Scheme::Https);
        self.server_keys.iter().filter(move |key| Some(&*key.server) == server)
    }

    fn filled(
        &self,
        to: &Destination,
        text: &str,
        spell: impl Fn(&str) -> String,
    ) -> Option<String> {
        self.keys_for(to).fold(None, |filled: Option<String>, ServerKey { variable, value, .. }| {
            let (text, key) = (filled.as_deref().unwrap_or(text), value.expose_secret());
            let placeholder = placeholder(variable, key);
            text.contains(&placeholder).then(|| text.replace(&placeholder, &spell(key))).or(filled)
        })
    }

    pub fn fill_query(&self, to: &Destination, query: &str) -> Option<String> {
        self.filled(to, query, |key| form_urlencoded::byte_serialize(key.as_bytes()).collect())
    }

    /// Says whether the request is one that may carry a key.
    pub(super) fn fill_headers(&self, to: &Destination, headers: &mut HeaderMap) -> bool {
        if self.keys_for(to).next().is_none() {
            return false;
        }
        for value in headers.values_mut() {
            let filled = match basic_credentials(value) {
                Some(pair) => self
                    .filled(to, &String::from_utf8_lossy(&pair), str::to_owned)
                    .map(|pair| format!("Basic {}", BASE64_STANDARD.encode(pair))),
                None => value.to_str().ok().and_then(|text| self.filled(to, text, str::to_owned)),
            };
            if let Some(Ok(filled)) = filled.map(HeaderValue::try_from) {
                *value = filled;
                value.set_sensitive(true);
            }
        }
        // An echo that is fetched a few bytes at a time would match nothing.
        headers.remove(RANGE);
        headers.remove(IF_RANGE);
        true
    }
}
