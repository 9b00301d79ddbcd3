//! An issuer's public keys, fetched when needed and at most once for each cool-down.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{DecodingKey, Header, Validation};
use miette::{IntoDiagnostic, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use url::Url;

use super::{Claims, bad_token, unidentified};
use crate::refusal::{Code, Refusal};

/// Keys are fetched again at this age, so that a withdrawn one stops working.
const FRESH_FOR: Duration = Duration::from_mins(5);
/// An issuer may be down for this long before its keys are no longer trusted.
const USABLE_FOR: Duration = Duration::from_hours(24);
const FETCH_TIME: Duration = Duration::from_secs(10);
const LARGEST_DOCUMENT: usize = 1 << 20;

#[derive(Debug)]
pub(super) enum Source {
    Discovery(String),
    Url(Url),
    File(PathBuf),
}

#[derive(Clone)]
pub(super) struct KeySet(Arc<Shared>);

struct Shared {
    client: reqwest::Client,
    source: Source,
    cooldown: Duration,
    keys: ArcSwapOption<Fetched>,
    /// When the last fetch ended. Held during a fetch, so that callers share one.
    tried: tokio::sync::Mutex<Option<Instant>>,
}

struct Fetched {
    at: Instant,
    keys: Vec<(Option<String>, DecodingKey)>,
}

pub(super) fn is_secure(url: &Url) -> bool {
    let loopback = match url.host() {
        Some(url::Host::Domain(name)) => name == "localhost",
        Some(url::Host::Ipv4(address)) => address.is_loopback(),
        Some(url::Host::Ipv6(address)) => address.is_loopback(),
        None => false,
    };
    url.scheme() == "https" || url.scheme() == "http" && loopback
}

impl KeySet {
    pub(super) fn new(client: reqwest::Client, source: Source, cooldown: Duration) -> Self {
        let (keys, tried) = Default::default();
        Self(Arc::new(Shared { client, source, cooldown, keys, tried }))
    }

    pub(super) async fn decode(
        &self,
        token: &str,
        header: &Header,
        validation: &Validation,
    ) -> Result<Claims, Refusal> {
        if let Some(known) = self.usable()
            && let Some(verdict) = known.decode(token, header, validation)
        {
            if known.at.elapsed() > FRESH_FOR && self.0.tried.try_lock().is_ok() {
                tokio::spawn(self.clone().refresh());
            }
            return verdict;
        }
        self.clone().refresh().await;
        let Some(known) = self.usable() else {
            let reason = "The keys of the token's issuer cannot be fetched.";
            return Err(Refusal::new(Code::Unavailable, reason));
        };
        let verdict = known.decode(token, header, validation);
        verdict.unwrap_or_else(|| Err(unidentified("None of the issuer's keys signed the token.")))
    }

    fn usable(&self) -> Option<Arc<Fetched>> {
        self.0.keys.load_full().filter(|known| known.at.elapsed() < USABLE_FOR)
    }

    async fn refresh(self) {
        let mut tried = self.0.tried.lock().await;
        if tried.is_some_and(|at| at.elapsed() < self.0.cooldown) {
            return;
        }
        // Set before as well as after, so that a caller who hangs up cannot force more fetches.
        *tried = Some(Instant::now());
        match self.0.fetch().await {
            Ok(keys) => self.0.keys.store(Some(Arc::new(keys))),
            Err(error) => tracing::warn!("cannot fetch an issuer's keys: {error:#}"),
        }
        *tried = Some(Instant::now());
    }
}

impl Fetched {
    /// `None` if no key here signed the token.
    fn decode(
        &self,
        token: &str,
        header: &Header,
        validation: &Validation,
    ) -> Option<Result<Claims, Refusal>> {
        self.keys
            .iter()
            .filter(|(id, _)| header.kid.is_none() || *id == header.kid)
            .filter(|(_, key)| key.family() == header.alg.family())
            .map(|(_, key)| jsonwebtoken::decode(token, key, validation))
            .find(|result| !matches!(result, Err(e) if *e.kind() == ErrorKind::InvalidSignature))
            .map(|result| result.map(|token| token.claims).map_err(bad_token))
    }
}

impl Shared {
    async fn fetch(&self) -> Result<Fetched> {
        #[derive(Deserialize)]
        struct Document {
            keys: Vec<serde_json::Value>,
        }
        let document: Document = match &self.source {
            Source::Discovery(issuer) => self.get(self.discover(issuer).await?.as_str()).await?,
            Source::Url(url) => self.get(url.as_str()).await?,
            Source::File(path) => match tokio::fs::read(path).await {
                Ok(bytes) => serde_json::from_slice(&bytes).into_diagnostic()?,
                Err(error) => bail!("{}: {error}", path.display()),
            },
        };
        // A key of a kind that is not understood must not spoil the others.
        let keys =
            document.keys.into_iter().filter_map(|key| serde_json::from_value::<Jwk>(key).ok());
        let keys = keys
            .filter(|key| matches!(key.common.public_key_use, None | Some(PublicKeyUse::Signature)))
            .filter_map(|key| Some((key.common.key_id.clone(), DecodingKey::from_jwk(&key).ok()?)));
        Ok(Fetched { at: Instant::now(), keys: keys.collect() })
    }

    async fn discover(&self, issuer: &str) -> Result<Url> {
        #[derive(Deserialize)]
        struct Discovery {
            issuer: String,
            jwks_uri: Url,
        }
        let url = format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'));
        let found: Discovery = self.get(&url).await?;
        ensure!(found.issuer == issuer, "{url} names the issuer {:?}", found.issuer);
        ensure!(is_secure(&found.jwks_uri), "{url} names a jwks_uri that is not https");
        Ok(found.jwks_uri)
    }

    async fn get<T: DeserializeOwned>(&self, url: &str) -> Result<T> {
        let sent = self.client.get(url).timeout(FETCH_TIME).send().await;
        let mut response =
            sent.and_then(|response| response.error_for_status()).into_diagnostic()?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.into_diagnostic()? {
            body.extend(chunk);
            ensure!(body.len() <= LARGEST_DOCUMENT, "{url} is larger than 1 MiB");
        }
        serde_json::from_slice(&body).map_err(|error| miette::miette!("{url}: {error}"))
    }
}
