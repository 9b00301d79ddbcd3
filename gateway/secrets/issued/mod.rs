//! Short-lived tokens, which the gateway fetches when a permitted call needs one.

pub mod assertion;
pub mod cache;
pub mod github_app;
pub mod google;
pub mod oauth;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::HeaderValue;
use jiff::Timestamp;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Destination;
use super::grant::{self, Grant};
use super::source::{Expanded, SecretHeader};
use super::vault::{Owner, Vault};
use crate::base::config::{ConfigFile, FilePath};
use crate::identity::Actor;
use assertion::Assertions;
use cache::Cache;

const DEFAULT_LIFETIME: Duration = Duration::from_mins(5);

#[derive(Clone)]
pub enum Source {
    ClientCredentials(oauth::ClientConfig),
    Exchange(oauth::ExchangeConfig),
    GithubApp(github_app::Config),
    Google(google::Config),
}

/// What it takes to ask for one credential's tokens.
pub struct Context {
    pub client: reqwest::Client,
    pub file: Arc<ConfigFile>,
    /// The credential's place in the config.
    pub index: usize,
    pub vault: Arc<Vault>,
    pub assertions: Arc<OnceLock<Assertions>>,
}

pub struct Tokens {
    source: Source,
    context: Context,
    cache: Cache<Headers>,
}

#[derive(Clone)]
struct Headers {
    bearer: HeaderValue,
    /// git takes a token only as a password.
    for_git: Option<HeaderValue>,
}

impl Source {
    /// Whether its tokens name the actor.
    pub fn needs_assertion(&self) -> bool {
        match self {
            Self::Exchange(_) => true,
            Self::Google(config) => config.is_federated(),
            Self::ClientCredentials(_) | Self::GithubApp(_) => false,
        }
    }
}

impl Tokens {
    /// Checks all that can be checked without asking anyone.
    pub fn new(source: Source, context: Context) -> Result<Self, String> {
        match &source {
            Source::ClientCredentials(config) => config.check(&context),
            Source::Exchange(config) => config.check(&context),
            Source::GithubApp(config) => config.check(&context),
            Source::Google(config) => config.check(&context),
        }?;
        Ok(Self { cache: Cache::new(&context.vault), source, context })
    }

    fn owner(&self, actor: Option<&Actor>) -> Owner {
        cache::owner(self.context.index, actor.filter(|_| self.source.needs_assertion()))
    }

    pub async fn value(&self, to: &Destination<'_>) -> Result<HeaderValue, String> {
        let Headers { bearer, for_git } =
            self.cache.get(self.owner(to.actor), self.fetch(to.actor)).await?;
        Ok(for_git.filter(|_| github_app::is_for_git(to)).unwrap_or(bearer))
    }

    pub fn renew_soon(&self, actor: Option<&Actor>) {
        self.cache.renew_soon(self.owner(actor));
    }

    async fn fetch(&self, actor: Option<&Actor>) -> Result<(Headers, Duration), String> {
        let context = &self.context;
        let (token, lifetime) = match &self.source {
            Source::ClientCredentials(config) => config.fetch(context).await,
            Source::Exchange(config) => config.fetch(context, actor).await,
            Source::GithubApp(config) => config.fetch(context).await,
            Source::Google(config) => config.fetch(context, actor).await,
        }?;
        let whole = |text: String| Expanded { text: text.into(), parts: Vec::new() };
        let mut bearer = SecretHeader::header(whole(format!("Bearer {token}")))?;
        let mut for_git = None;
        if matches!(self.source, Source::GithubApp(_)) {
            let basic = SecretHeader::basic(whole("x-access-token".into()), Some(whole(token)))?;
            bearer.secrets.extend(basic.secrets);
            for_git = Some(basic.value);
        }
        context.vault.learn(self.owner(actor), bearer.secrets);
        Ok((Headers { bearer: bearer.value, for_git }, lifetime))
    }
}

/// A token, and how long it lasts.
type Issued = Result<(String, Duration), String>;

impl Context {
    fn read(&self, file: &FilePath) -> Result<String, String> {
        let path: PathBuf = self.file.resolve(file);
        let text = std::fs::read_to_string(&path)
            .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        Ok(text.trim_start_matches('\u{feff}').into())
    }

    fn assertion(&self, actor: Option<&Actor>, audience: &str) -> Result<String, String> {
        self.assertions.get().ok_or("the key for assertions is not loaded")?.sign(actor, audience)
    }

    async fn grant(&self, request: Result<http::Request<Vec<u8>>, grant::GrantError>) -> Issued {
        let grant = async { Grant::ask(&self.client, request?).await }
            .await
            .map_err(|error| error.to_string())?;
        Ok((grant.access_token, grant.expires_in.unwrap_or(DEFAULT_LIFETIME)))
    }

    /// For endpoints that do not follow RFC 6749. An error never quotes the answer.
    async fn ask<T: DeserializeOwned>(
        &self,
        request: reqwest::RequestBuilder,
    ) -> Result<T, String> {
        let body = grant::successful_body(request).await.map_err(|error| error.to_string())?;
        serde_json::from_slice(&body).map_err(|_| grant::GrantError::NoToken.to_string())
    }
}

pub(super) fn time_until(expiry: Timestamp) -> Duration {
    expiry.duration_since(Timestamp::now()).try_into().unwrap_or_default()
}

pub(super) fn check_tls(name: &str, url: &url::Url) -> Result<(), String> {
    (url.scheme() == "https")
        .then_some(())
        .ok_or(format!("`{name}` does not use TLS, and a secret goes there"))
}

fn sign_with_rsa(pem: &str, key_id: Option<String>, claims: &Value) -> Result<String, String> {
    let header = Header { kid: key_id, ..Header::new(Algorithm::RS256) };
    let signed = EncodingKey::from_rsa_pem(pem.as_bytes())
        .and_then(|key| jsonwebtoken::encode(&header, claims, &key));
    signed.map_err(|_| "its key is not an unencrypted RSA private key in PEM".into())
}
