//! Upstream credentials: attached on the way out, masked on the way back, and kept from leaking.

mod apis;
mod aws;
mod config;
mod content_type;
mod credential;
mod files;
mod filter;
mod formats;
pub mod grant;
mod holdback;
mod inspect;
mod issued;
mod loans;
mod looks;
mod mask;
mod matcher;
mod own_token;
mod private_key;
mod redact;
mod scan;
mod scanned_stream;
mod scope;
mod server_keys;
mod sign_in;
mod source;
mod spellings;
#[cfg(test)]
mod tests;
mod tokens;
mod vault;
pub mod websocket;

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use http::header::{
    ACCEPT_ENCODING, AUTHORIZATION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, IF_RANGE,
    RANGE, WWW_AUTHENTICATE,
};
use http::{HeaderMap, HeaderValue};

use crate::base::coding::Coding;
use crate::identity::Actor;
use crate::model::{Host, HttpCall, Path, Refusal, Scheme};
use crate::net;
pub use config::CredentialConfig;
use content_type::framing;
pub use content_type::is_text;
use credential::Credential;
pub use files::mask_file_text;
pub use filter::Filter;
use filter::unreadable_reply;
pub use formats::whole_secrets;
use holdback::{Holdback, OnPause};
pub use inspect::finding_kinds;
pub use issued::assertion::Assertions;
pub use loans::Loan;
pub use looks::looks_secret;
use mask::{Masker, masked};
pub use redact::Redactor;
use scan::Scanner;
use scanned_stream::Side;
use secrecy::{ExposeSecret, SecretString};
pub use server_keys::{ServerKey, has_placeholder, placeholder};
pub use source::{expand, files as files_in};
use toml::Spanned;
use url::Url;
use vault::{Owner, Vault};

pub struct Secrets {
    credentials: Vec<Credential>,
    signers: Vec<aws::Signer>,
    /// Set once the store is open, if a credential needs them.
    assertions: Arc<OnceLock<Assertions>>,
    loans: loans::Loans,
    server_keys: Vec<ServerKey>,
    network: Arc<net::Settings>,
    vault: Arc<Vault>,
    tokens: Arc<own_token::TokenCaches>,
    /// How much of a compressed request is decoded before the decision.
    max_decoded: usize,
}

pub struct Settings<'a> {
    pub credentials: &'a [Spanned<CredentialConfig>],
    /// The URLs of routes and MCP servers.
    pub endpoints: Vec<&'a Url>,
    /// The secrets in stdio servers' environments.
    pub of_servers: Vec<SecretString>,
    /// Those of them that confined servers send to their hosts.
    pub server_keys: Vec<ServerKey>,
    pub network: &'a Arc<net::Settings>,
}

/// Where a request is about to go.
pub struct Destination<'a> {
    pub scheme: Scheme,
    pub host: &'a Host,
    pub port: u16,
    pub path: &'a Path,
    /// Whether the operator wrote this URL, as a route or an MCP endpoint.
    pub configured: bool,
    /// `None` for `tollhouse tools`.
    pub actor: Option<&'a Actor>,
}

impl<'a> Destination<'a> {
    fn of(call: &'a HttpCall, actor: &'a Actor) -> Self {
        let HttpCall { scheme, host, port, path, route, .. } = call;
        Self {
            scheme: *scheme,
            host,
            port: *port,
            path,
            configured: route.is_some(),
            actor: Some(actor),
        }
    }
}

impl Secrets {
    pub fn load(config: &Settings) -> miette::Result<Arc<Self>> {
        let vault = Arc::new(Vault::default());
        vault.learn(Owner::McpServers, config.of_servers.clone());
        let mut secrets = Self {
            credentials: Vec::new(),
            signers: Vec::new(),
            assertions: Arc::default(),
            loans: loans::Loans::default(),
            server_keys: config.server_keys.clone(),
            network: config.network.clone(),
            tokens: own_token::TokenCaches::new(),
            max_decoded: config.network.limits.body.0,
            vault,
        };
        for (index, entry) in config.credentials.iter().enumerate() {
            secrets.add(config, index, entry)?;
        }
        Ok(Arc::new(secrets))
    }

    pub fn assert_with(&self, assertions: Assertions) {
        self.assertions.get_or_init(|| assertions);
    }

    pub fn assertions(&self) -> Option<&Assertions> {
        self.assertions.get()
    }

    /// For scanning calls where the gateway's own secrets are not at hand.
    pub fn without_credentials(network: &Arc<net::Settings>) -> miette::Result<Arc<Self>> {
        let (endpoints, of_servers) = (Vec::new(), Vec::new());
        Self::load(&Settings {
            credentials: &[],
            endpoints,
            of_servers,
            server_keys: Vec::new(),
            network,
        })
    }

    /// After the decision: puts the destination's credentials in place of the agent's, and
    /// adjusts whatever else masking the reply depends on.
    pub async fn attach(
        &self,
        to: &Destination<'_>,
        headers: &mut HeaderMap,
    ) -> Result<(), Refusal> {
        let mut attached = Vec::new();
        let lent = self.loans.to(to.actor);
        for credential in self.with_lent(&lent).filter(|credential| credential.covers(to)) {
            if attached.contains(&credential.header()) {
                continue;
            }
            headers.insert(credential.header(), credential.value(to).await?);
            attached.push(credential.header());
            // An echo that is fetched a few bytes at a time would match nothing.
            if !credential.allows_ranges() {
                headers.remove(RANGE);
                headers.remove(IF_RANGE);
            }
        }
        if self.fill_headers(to, headers) || !attached.is_empty() {
            accept_only_known_codings(headers);
        }
        Ok(())
    }

    /// Whether a credential gives requests to this place their `Authorization`.
    pub fn authorizes(&self, to: &Destination<'_>) -> bool {
        let lent = self.loans.to(to.actor);
        self.with_lent(&lent).any(|one| one.covers(to) && one.header() == AUTHORIZATION)
    }

    /// The header for an access token of the sign-in `name`. It and `others` are masked from now on.
    pub fn bearer(
        &self,
        name: &str,
        token: &str,
        others: impl Iterator<Item = String>,
    ) -> Result<HeaderValue, String> {
        let text = format!("Bearer {token}").into();
        let mut header =
            source::SecretHeader::header(source::Expanded { text, parts: Vec::new() })?;
        header.secrets.extend(others.map(Into::into));
        let lengths = header.secrets.iter().map(|it| it.expose_secret().len());
        if lengths.max() > Some(grant::LONGEST_TOKEN * 2) {
            return Err("its provider gave a secret that is too long".into());
        }
        // The provider chooses these, and a common word would stop every call that has it.
        let is_word = |it: &str| it.len() < 20 && !it.contains(|c: char| c.is_ascii_digit());
        header.secrets.retain(|it| !is_word(it.expose_secret()));
        self.vault.learn(Owner::Connection(blake3::hash(name.as_bytes()).into()), header.secrets);
        Ok(header.value)
    }

    /// Masks a response's headers or trailers.
    pub fn mask_headers(&self, headers: &mut HeaderMap) {
        let matcher = self.vault.matcher();
        let Some(matcher) = matcher.as_deref() else { return };
        for value in headers.values_mut() {
            if let Some(masked) = masked(matcher, value.as_bytes()) {
                *value = masked.try_into().unwrap_or(HeaderValue::from_static("*"));
            }
        }
        let revealing = headers.keys().filter(|name| matcher.is_match(name.as_str().as_bytes()));
        for name in revealing.cloned().collect::<Vec<_>>() {
            headers.remove(name);
        }
    }

    /// For a response body. If it must change the coding or length, it corrects `headers`.
    /// Not called for a response without a body.
    ///
    /// Only compressed text from a host that has a credential is changed: it is passed on
    /// decoded. Other compressed bodies keep their bytes, and are cut if they hold a secret.
    pub fn response_filter(
        &self,
        from: &Destination<'_>,
        headers: &mut HeaderMap,
    ) -> Result<Filter, Refusal> {
        if self.vault.matcher().is_none() {
            return Ok(Filter::default());
        }
        // RFC 6750's word for an access token that was revoked.
        let challenge = headers.get(WWW_AUTHENTICATE).and_then(|value| value.to_str().ok());
        if challenge.is_some_and(|challenge| challenge.contains("invalid_token")) {
            self.credentials
                .iter()
                .filter(|one| one.covers(from))
                .for_each(|one| one.rejected(from.actor));
        }
        let lent = self.loans.to(from.actor);
        let is_from_aws = self.signer(from).is_some();
        let has_credential = is_from_aws
            || self.with_lent(&lent).any(|one| one.host() == from.host)
            || self.keys_for(from).next().is_some();
        // A host with a credential may pause inside an echo of it.
        let on_pause = if has_credential { OnPause::Keep } else { OnPause::Release };
        let holdback = Holdback::new(framing(headers), on_pause);
        // Part of a compressed body cannot be decoded.
        let is_partial = headers.contains_key(CONTENT_RANGE);
        match Coding::of(headers) {
            None if has_credential => Err(unreadable_reply()),
            None | Some(Coding::Identity) => Ok(self.masking(Coding::Identity, holdback)),
            Some(coding) if is_partial || !has_credential => {
                Ok(self.scanning(Side::OtherReply, coding, holdback))
            }
            // An SDK checks an object's bytes against their checksum.
            Some(_) if is_text(headers) && !is_from_aws => self.decoding_filter(headers),
            Some(coding) => Ok(self.scanning(Side::CredentialedReply, coding, holdback)),
        }
    }

    /// For a response body that is wanted decoded as well as masked. It corrects `headers`.
    /// A pause releases nothing, so the body must be lines of text or end by itself.
    pub fn decoding_filter(&self, headers: &mut HeaderMap) -> Result<Filter, Refusal> {
        let coding = Coding::of(headers).ok_or_else(unreadable_reply)?;
        if coding != Coding::Identity {
            headers.remove(CONTENT_ENCODING);
            headers.remove(CONTENT_LENGTH);
            for checksum in ["content-digest", "content-md5", "digest", "repr-digest"] {
                headers.remove(checksum);
            }
        }
        Ok(self.masking(coding, Holdback::new(framing(headers), OnPause::Keep)))
    }

    /// The config's come first, and so win.
    fn with_lent<'a>(
        &'a self,
        lent: &'a Option<Arc<[Credential]>>,
    ) -> impl Iterator<Item = &'a Credential> {
        self.credentials.iter().chain(lent.as_deref().unwrap_or_default())
    }

    fn masking(&self, coding: Coding, holdback: Holdback) -> Filter {
        Filter::masking(coding, Masker::new(self.vault.clone(), holdback))
    }

    fn scanning(&self, side: Side, coding: Coding, holdback: Holdback) -> Filter {
        Filter::scanning(side, coding, Scanner::new(self.vault.clone()), holdback)
    }

    /// Masks the gateway's own secrets, and any of a well-known format.
    pub fn mask_text(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.mask(formats::masked(text).into())).into_owned()
    }

    /// Masks a whole message, such as a line from a stdio server.
    pub fn mask(&self, bytes: Bytes) -> Bytes {
        let bytes = self.mask_placeholders(bytes);
        let matcher = self.vault.matcher();
        matcher.as_deref().and_then(|matcher| masked(matcher, &bytes)).map_or(bytes, Bytes::from)
    }
}

fn accept_only_known_codings(headers: &mut HeaderMap) {
    let values = headers.get_all(ACCEPT_ENCODING).iter();
    let offers = values.flat_map(|value| value.to_str().unwrap_or("?").split(','));
    let (known, unknown): (Vec<_>, Vec<_>) =
        offers.partition(|offer| offer.split(';').next().and_then(Coding::named).is_some());
    if !unknown.is_empty() {
        let known = HeaderValue::from_str(known.join(",").trim()).ok().filter(|v| !v.is_empty());
        headers.insert(ACCEPT_ENCODING, known.unwrap_or(HeaderValue::from_static("identity")));
    }
}
